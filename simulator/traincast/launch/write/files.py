"""The launch of a job for its own framework, and the folder that holds it."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from traincast.config.settings import ABOUT, Settings
from traincast.errors import InputError
from traincast.files.output import sealed, start_of, write_files
from traincast.launch.write import megatron, torchtitan, trainer
from traincast.launch.write.launch import Launch
from traincast.predict.case import Case
from traincast.predict.runnable import rules_broken_by

# Each framework's writer, and the settings that its files pass on.
WRITERS: dict[str, tuple[Callable[[Case], Launch], str]] = {
    **dict.fromkeys(("megatron", "megatron-bridge", "nemo"), (megatron.megatron_launch, megatron.WRITTEN)),
    "torchtitan": (torchtitan.torchtitan_launch, torchtitan.WRITTEN),
    "huggingface": (trainer.trainer_launch, f"{trainer.WRITTEN} bucket_size"),
    "deepspeed": (trainer.trainer_launch, trainer.WRITTEN_BY_DEEPSPEED),
}
# What every launch passes on; and what describes the data or the hardware, which no file sets.
_COMMON = """sequence tp cp ep pp strategy zero_stage shard_gpus shard_nodes algorithm protocol
    document_length padding routing expert_imbalance launch_cost"""
_TOPICS = ("A transformer's operations", "Pipelines", "Data parallelism")
LAUNCH_FOLDER = "launch"
_CHECKSUM = "traincast_checksum"


def launch_of(case: Case) -> Launch | None:
    """Return the launch of a transformer under one of WRITERS' frameworks; for any other job, None."""
    if not case.architecture or (config := case.config).framework not in WRITERS:
        return None
    write, written = WRITERS[config.framework]
    launch, passed_on = write(case), f"{written} {_COMMON}".split()
    launch.differences += [f"It will not run as timed: {rule.sentence}." for rule in rules_broken_by(case)]
    usual = {key: declared.default for key, declared in Settings.model_fields.items()} | dict(config.trainer.defaults)
    unwritten = [
        key
        for key, value in case.settings.stated.items()
        if ABOUT[key].topic in _TOPICS and ABOUT[key].applies(config) and key not in passed_on and value != usual[key]
    ]
    if unwritten:
        launch.differences.append(f"The files do not set {', '.join(unwritten)}, which the timing assumed.")
    return launch


def options_by_framework(case: Case) -> dict[str, list[str]]:
    """Return a transformer's layout in its own framework's words, and in Megatron-LM's and torchtitan's."""
    launches = [launch_of(case)]
    if (model := case.architecture) and not case.settings.lora_rank:
        launches.append(megatron.megatron_launch(case))
        launches.append(torchtitan.torchtitan_launch(case) if model.family == "decoder" else None)
    return {launch.title: launch.lines for launch in launches if launch}


def _sealed(name: str, text: str) -> str:
    """JSON has no comments, so its checksum is a key, which DeepSpeed passes over."""
    if not name.endswith(".json"):
        return sealed(text)
    values = {key: value for key, value in json.loads(text).items() if key != _CHECKSUM}
    checksum = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
    return json.dumps(values | {_CHECKSUM: checksum}, indent=2) + "\n"


def _is_unedited(path: Path) -> bool:
    text = start_of(path)
    try:
        return text == _sealed(path.name, text if path.suffix == ".json" else text[: text[:-1].rfind("\n") + 1])
    except (ValueError, AttributeError, RecursionError):
        return False


def write_launch(launch: Launch | None, folder: Path) -> None:
    """Write the files, and remove those of an earlier plan that nobody has edited.

    An edited script or YAML file is kept beside the new one. Raises InputError for edited JSON.
    """
    contents = {folder / name: _sealed(name, text) for name, text in launch.files.items()} if launch else {}
    for path in contents:
        if path.suffix == ".json" and path.exists() and not _is_unedited(path):
            raise InputError(f"{path}: was edited, or is not an earlier plan's; move it or choose another output")
    write_files(contents, marks=None)
    for name in ("launch.sh", "recipe.py", "train.py", "training_args.yaml", "accelerate.yaml", trainer.DEEPSPEED):
        if folder / name not in contents and _is_unedited(folder / name):
            (folder / name).unlink()
