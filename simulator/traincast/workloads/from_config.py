"""A model that no mapping covers, built by transformers from its config and recorded on fake tensors.

The tracers do that in a process of their own. Recordings are kept in the user's cache, under a digest of the config's
keys, the settings that change the step, and the software.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from traincast.config.settings import Settings
from traincast.errors import InputError
from traincast.files.confined import is_confined
from traincast.files.output import write_files
from traincast.files.text import file_digest
from traincast.models.dimensions import LIMITS
from traincast.progress import progress
from traincast.workloads.from_fake.recording import FILE_NAME
from traincast.workloads.from_fake.step import FakeStep, read_step

RECORDED_SETTINGS = ("sequence", "recompute", "lora_rank")  # the model is recorded again for each value of these
LONGEST_RECORDING_S = 900
_PACKAGES = ("torch", "transformers", "peft")
_ASSUMED_FILE = "assumed.json"


@dataclass(frozen=True)
class Unmapped:
    """A config that no list of layers describes."""

    path: Path
    label: str
    reason: str
    keys: str  # as JSON


def recorded_step(model: Unmapped, given: Settings) -> FakeStep:
    """Return the model's step under those of the settings that a recording can take. Raises InputError."""
    if given.recompute == "selective":
        raise InputError(f"recompute: {model.label} is recorded on fake tensors, which takes none or full")
    request = {"config": json.loads(model.keys), "sequence": given.sequence, "image_size": given.image_size}
    request |= {"recompute": given.recompute == "full", "lora_rank": given.lora_rank}
    refusal = 'this page runs no model\'s code, but "traincast predict" records it on fake tensors'
    step = refusal if is_confined() else _step(model, json.dumps(request, sort_keys=True))
    if isinstance(step, str):
        raise InputError(f"{model.path}: {model.reason}, which traincast has no list of layers for; {step}")
    return step


@lru_cache(maxsize=8)
def _step(model: Unmapped, request: str) -> FakeStep | str:
    """Return the step, or why there is none, so that a sweep tries only once."""
    if not all(map(find_spec, _PACKAGES)):
        command = shlex.join([sys.executable, "-m", "pip", "install", "traincast[trace]"])
        return f"it can be recorded on fake tensors once you have run: {command}"
    if any(float(count) > LIMITS["layers"] for count in re.findall(r'(?:layers|n_layer)": (\d+)', request)):
        return f"it is not recorded, since it has more than {LIMITS['layers']:,} layers"
    digest = hashlib.sha256(f"{_software()} {request}".encode()).hexdigest()[:32]
    kept = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "traincast", "models", digest).expanduser()
    try:
        return _read(kept, model)
    except (InputError, OSError, ValueError):  # not there, or damaged
        pass
    with tempfile.TemporaryDirectory(prefix="traincast-") as name, progress(f"Recording {model.label}"):
        if failure := _record(folder := Path(name), request):
            return f"recording it on fake tensors failed: {failure}"
        files = {kept / file: (folder / file).read_bytes() for file in (FILE_NAME, _ASSUMED_FILE)}
        step = _read(folder, model)
    try:
        write_files(files, marks=None)
    except InputError as error:
        return FakeStep(step.workload.noted(f"The recording is not cached: {error}."), step.calls, step.memory)
    return step


@cache
def _software() -> list[str]:
    from importlib.metadata import version

    tracers = find_spec("traincast_tracers")
    assert tracers and tracers.origin
    return [*map(version, _PACKAGES), *map(file_digest, sorted(Path(tracers.origin).parent.rglob("*.py")))]


def _record(folder: Path, request: str) -> str | None:
    """Write the recording into `folder`, or return why that failed."""
    command = [sys.executable, "-P", "-m", "traincast_tracers.fake.from_config", str(folder)]
    try:
        run = subprocess.run(command, input=request, capture_output=True, text=True, timeout=LONGEST_RECORDING_S)
    except subprocess.TimeoutExpired:
        return f"it took more than {LONGEST_RECORDING_S // 60} minutes"
    if run.returncode or not (folder / FILE_NAME).is_file():
        return (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1][:300]
    (folder / _ASSUMED_FILE).write_text(run.stdout.splitlines()[-1])
    return None


def _read(folder: Path, model: Unmapped) -> FakeStep:
    assumed, step = json.loads((folder / _ASSUMED_FILE).read_bytes()), read_step(folder / FILE_NAME)
    workload = replace(step.workload, name=model.label).noted(
        f"This is transformers' own {assumed['model']} ({assumed['parameters'] / 1e6:,.0f} million parameters), "
        f"in plain PyTorch, with AdamW and autocast. A sample is {assumed['sample']}."
    )
    if assumed["unused"]:
        workload = workload.noted(
            f"Such a sample does not use {assumed['unused'] / 1e6:,.1f} million of the parameters, as text does not "
            "use a vision tower. They count in memory, but not in time."
        )
    if '"quantization_config": {' in model.keys:
        workload = workload.noted("The checkpoint is quantised, but its weights are counted here as if they were not.")
    return FakeStep(workload, step.calls, step.memory)
