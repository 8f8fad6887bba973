"""Logs of the Deep Learning Benchmarking Suite: one training run each, as `__key__=value` lines among other output."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from traincast.config.choices import Precision, parse_precision
from traincast.devices.catalogue import match_device
from traincast.errors import InputError
from traincast.files.text import read_text

_SETTING = re.compile(r"^__((?:exp|results)\.\w{1,60})__=(.*)$", re.MULTILINE)
_TENSORFLOW_GPU = re.compile(r"\bname: ([^,\n]{2,60}?)(?:, pci bus id| major:)")
_FINISHED = ("ok", "success")
_MAX_COUNT = 2**31
_TIME_RANGE_MS = (1e-6, 1e12)


@dataclass(frozen=True)
class DlbsRun:
    model: str
    device: str | None  # the catalogue's name where it has one; None where the log does not say
    gpus: int  # over all nodes
    nodes: int
    batch: int  # per GPU
    precision: Precision
    step_s: float
    samples_per_s: float  # of all GPUs together
    framework: str
    path: Path


def read_dlbs_logs(paths: Iterable[Path]) -> list[DlbsRun]:
    """Read each log, and every `.log` file under each folder. Raises InputError for the first that is unusable."""
    runs = []
    for path in paths:
        logs = sorted(path.rglob("*.log")) if path.is_dir() else [path]
        if not logs:
            raise InputError(f"{path}: no .log files in this folder")
        runs += [read_dlbs(log) for log in logs]
    return runs


def read_dlbs(path: Path) -> DlbsRun:
    """Read one log of at most 64 MiB. Raises InputError unless it holds a finished training run."""
    text = read_text(path)
    log = _Log(path, text, {match[1]: match for match in _SETTING.finditer(text)})  # a later line overrides
    if "exp.model" not in log.settings:
        raise InputError(f'{path}: not a DLBS log; those have lines like __exp.model__="resnet50"')
    if (phase := log.word("exp.phase") or "training") != "training":
        raise log.error("exp.phase", f'this run is "{phase}", and only training runs can be used')
    if (status := log.word("exp.status") or "ok") not in _FINISHED:
        raise log.error("exp.status", f'the run ended with "{status}"; leave this log out')
    if "results.time" not in log.settings:
        raise InputError(f"{path}: no __results.time__ line, so the run did not finish; leave this log out")
    step_s = log.number("results.time", *_TIME_RANGE_MS) / 1e3
    nodes = log.count("exp.num_nodes", 1)
    listed = len(re.findall(r"\d+", log.word("exp.gpus"))) or 1
    gpus = log.count("exp.num_gpus", 0) or listed * nodes
    batch = log.count("exp.replica_batch", 0) or log.count("exp.device_batch", 0)  # its name before 2018
    if not batch or not nodes:
        raise InputError(f"{path}: __exp.replica_batch__ and __exp.num_nodes__ must be at least 1")
    try:
        precision = parse_precision(log.word("exp.dtype").replace("float", "fp") or "fp32")
    except InputError as error:
        raise log.error("exp.dtype", str(error)) from None
    samples = log.count("exp.effective_batch", 0) or batch * gpus
    framework = log.word("exp.framework_title") or log.word("exp.framework")
    model = log.word("exp.model")
    return DlbsRun(model, log.device(), gpus, nodes, batch, precision, step_s, samples / step_s, framework, path)


@dataclass(frozen=True)
class _Log:
    path: Path
    text: str
    settings: dict[str, re.Match[str]]

    def error(self, key: str, cause: str) -> InputError:
        line = self.text.count("\n", 0, self.settings[key].start()) + 1
        return InputError(f"{self.path}:{line}: {key}: {cause}")

    def word(self, key: str) -> str:
        raw = self.settings[key][2].strip()[:200] if key in self.settings else ""
        try:
            return str(json.loads(raw)) if raw.startswith('"') else raw
        except ValueError:
            raise self.error(key, "the quoted text is cut off") from None

    def number(self, key: str, least: float, most: float) -> float:
        word = self.word(key)
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise self.error(key, f'expected a number from {least:g} to {most:g}, not "{word}"')
        return value

    def count(self, key: str, default: int) -> int:
        return round(self.number(key, 0, _MAX_COUNT)) if key in self.settings else default

    def device(self) -> str | None:
        if self.word("exp.device_type") == "cpu":
            return "cpu"
        printed = _TENSORFLOW_GPU.search(self.text)
        name = self.word("exp.device_title") or (printed[1] if printed else "")
        known = match_device(name)
        return known.name if known else name or None
