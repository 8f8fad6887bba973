"""Tells a framework's files apart by their content, gathers their options, and joins them into one job."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.confined import reachable
from traincast.files.document import read_document
from traincast.files.text import read_text
from traincast.launch.read.megatron import read_megatron
from traincast.launch.read.options import Dialect, GivenOptions, UsersJob, flattened
from traincast.launch.read.torchtitan import read_torchtitan, recipe_options
from traincast.launch.read.trainer import BATCH_KEYS, MODEL_KEYS, read_accelerate, read_deepspeed, read_trainer
from traincast.units import MIB

MAX_CONFIGURATION_BYTES = 4 * MIB
# A key that only one dialect has, in the order in which they are tried.
_SIGNS: dict[Dialect, str] = {
    "accelerate": "distributed_type|compute_environment",
    "megatron": "num_layers|encoder_num_layers|tensor_model_parallel_size",
    "torchtitan": r"parallelism\..*|training\.(seq_len|local_batch_size|num_tokens.*)|model\.flavor|recipe",
    "trainer": "|".join((*MODEL_KEYS[:3], *BATCH_KEYS, "cutoff_len", "output_dir", "deepspeed", "lora_r")),
    "deepspeed": r"zero_optimization\..*|train_(micro_)?batch_size(_per_gpu)?|(bf|fp)16\.enabled",
}
_READERS: dict[Dialect, Callable[[GivenOptions, UsersJob], None]] = {
    "accelerate": read_accelerate,
    "deepspeed": read_deepspeed,
    "trainer": read_trainer,
    "torchtitan": read_torchtitan,
    "megatron": read_megatron,
}
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed|deepspeed|accelerate|llamafactory|axolotl|trl|run_train|\.py$")
_CONFIGURATION = r"\S+\.(json|ya?ml|toml)"
_NAMING_FILES = ("deepspeed", "deepspeed_config", "deepspeed_config.deepspeed_config_file", "fsdp_config")
_SLURM = re.compile(r"(?<!\S)(--nodes|-N|--gpus-per-node|--gres)[= ]*(?:[a-z]\w*:)*(\d{1,7})\b")
_SLURM_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "gpus_per_node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}


class Sources:
    """The options of all of a job's files, by dialect. A later file's replace an earlier one's."""

    def __init__(self) -> None:
        self.options: dict[Dialect, GivenOptions] = defaultdict(GivenOptions)
        self.files: list[Path] = []
        self.environment: dict[str, str] = {}

    def add_file(self, path: Path) -> bool:
        """Take in a configuration or a script, and return whether it is one. Raises InputError if it is damaged."""
        text = read_text(path, MAX_CONFIGURATION_BYTES)
        if path not in self.files:
            self.files.append(path)
        bare = re.sub(r"^[ \t]*(//|#).*", "", text, flags=re.MULTILINE)  # DeepSpeed allows comments in its JSON
        if bare.lstrip().startswith("{"):
            return self.add_mapping(parse_json(bare, path), path)
        with suppress(ValueError, RecursionError):
            if self.add_mapping(tomllib.loads(text), path):
                return True
        if re.match(r"(\s*(#.*|---|%.*)\n)*\s*[\w.-]+:\s", text):
            return self.add_mapping(read_document(path).data, path)
        return self.add_mapping(dict(recipe_options(text)), path) or self.add_script(text, path)

    def add_mapping(self, data: Mapping[str, Any], path: Path, dialect: Dialect | None = None) -> bool:
        values = {key.lower(): value for key, value in flattened(data)}
        told = (one for one, sign in _SIGNS.items() if any(re.fullmatch(sign, key) for key in values))
        if not (dialect := dialect or next(told, None)):
            return False
        for key in _NAMING_FILES:
            self._follow(str(values.get(key)), path, within=key if key == "fsdp_config" else None)
        self.options[dialect].add(values, path)
        if isinstance(inline := data.get("deepspeed"), dict):
            self.add_mapping(inline, path, "deepspeed")
        return True

    def add_script(self, text: str, path: Path) -> bool:
        """Take in the script's training command: the last of those with the most flags."""
        from traincast.launch.read.shell import Shell

        header = " ".join(re.findall(r"^#SBATCH(.*)", text, re.MULTILINE))
        slurm = {"nodes" if flag in ("--nodes", "-N") else "gpus_per_node": n for flag, n in _SLURM.findall(header)}
        variables = {name: [count] for key, count in slurm.items() for name in _SLURM_VARIABLES[key]}
        shell = Shell(variables, lambda name: _sourced(name, path))
        try:
            shell.follow(text)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        commands = [words for words in shell.commands if any(map(_LAUNCHERS.search, words))]
        if not commands:
            return False
        self.environment |= {name: "".join(value) for name, value in shell.variables.items()}
        if devices := re.fullmatch(r"[\d,]+", self.environment.get("CUDA_VISIBLE_DEVICES", "")):
            slurm["gpus_per_node"] = devices[0].count(",") + 1
        stated = {key: self.environment[key] for key in ("NGPU", "NNODES", "NPROC_PER_NODE") if key in self.environment}
        self.options["launcher"].add(stated | slurm, path)
        for document in shell.here_documents:
            with suppress(ValueError, AttributeError, RecursionError):
                self.add_mapping(json.loads(re.sub(r"\$\{[^{}]*\}", "null", document)), path)
        return self._add_command(max(commands[::-1], key=lambda words: sum(w.startswith("--") for w in words)), path)

    def _add_command(self, words: list[str], path: Path) -> bool:
        program = max((at for at, word in enumerate(words) if word.endswith(".py")), default=0)
        before, flags = _flags(words[:program] if program else words), _flags(words[program:])
        named = [word for last, word in pairwise(words) if not last.startswith("--")]  # and not a data set's JSON
        named += [str(value) for key, value in (before | flags).items() if re.search("config|deepspeed", key)]
        found = [self._follow(word.rpartition("=")[2], path) for word in named if not word.startswith("--")]
        found.append(self._follow(self.environment.get("CONFIG_FILE", ""), path))
        if isinstance(module := flags.get("module", self.environment.get("MODULE")), str):
            found.append(self._follow(f"{module.replace('.', '/')}.py", path, pattern=r"\S+"))
        self.options["launcher"].add(before, path)
        if any("accelerate" in word for word in words[: program or None]):
            self.options["accelerate"].add(before, path)
        if self.options["torchtitan"] or "torchtitan" in " ".join(words) or "run_train" in " ".join(words):
            flags = {"config": self.environment.get("CONFIG")} | flags
            return self.add_mapping(flags, path, "torchtitan")
        flags |= {key: value for key, _, value in (w.partition("=") for w in words[program:] if re.match(r"\w+=", w))}
        flags["program"] = Path(words[program]).name
        return self.add_mapping(flags, path) or (any(found) and self.add_mapping(flags, path, "trainer"))

    def _follow(self, name: str, path: Path, within: str | None = None, pattern: str = _CONFIGURATION) -> bool:
        """Take in a configuration that another file names, if it is at hand."""
        file = _beside(name, path) if re.fullmatch(pattern, name) else None
        if not file or file.stat().st_size > MAX_CONFIGURATION_BYTES or any(map(file.samefile, self.files)):
            return False
        if within:
            self.files.append(file)
            return self.add_mapping({within: read_document(file).data}, file, "trainer")
        if not (taken := self.add_file(file)):
            self.files.remove(file)
        return taken

    def job(self) -> UsersJob:
        job, launcher = UsersJob(), self.options["launcher"]
        per_node = launcher.word("nproc_per_node", "num_gpus")
        job.gpus_per_node = int(per_node[:9]) if per_node.isdigit() else launcher.count("gpus_per_node", "ngpu")
        nodes = launcher.text("nnodes", "num_nodes", "nodes").rpartition(":")[2]  # an elastic job gives MIN:MAX
        if job.gpus_per_node and (nodes.isdigit() or not launcher.unknown):
            job.gpus = job.gpus_per_node * int(nodes[:9] if nodes.isdigit() else 1)
        elif nodes.isdigit():
            job.set(nodes=int(nodes[:9]))
        job.gpus = launcher.count("world_size") or job.gpus
        for dialect, read in _READERS.items():
            if options := self.options[dialect]:
                read(options, job)
                if options.unknown and not job.missing:
                    job.assumed.append(
                        f"Only running the script would give {', '.join(options.unknown)}; each has its default."
                    )
        return job


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {str(error).lower()}") from None


def _beside(name: str, path: Path) -> Path | None:
    """Return the file that `path` names: from its own folder, from the current one, or copied beside it."""
    with suppress(OSError, ValueError):
        places = (path.parent / name, Path(name), path.parent / Path(name).name)
        return next(filter(Path.is_file, map(reachable, places)), None)
    return None


def _sourced(name: str, path: Path) -> str:
    with suppress(InputError):
        return read_text(file, MAX_CONFIGURATION_BYTES) if (file := _beside(name, path)) else ""
    return ""


def _flags(words: list[str]) -> dict[str, Any]:
    """Return `--a-b 1 --c` as `{"a_b": "1", "c": True}`. Only options that list things take several words."""
    flags: dict[str, Any] = {}
    key = ""
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            key = name.replace("-", "_")
            flags[key] = value if equals else True
        elif key and flags[key] is True:
            flags[key] = word
        elif re.search("modules|converters|^fsdp$", key):
            flags[key] += f" {word}"
    return flags
