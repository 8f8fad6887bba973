"""What Trainer leaves in its output folder. `training_args.bin` is a pickle, so it is never opened."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.text import read_text
from traincast.launch.read.files import Sources, parse_json
from traincast.launch.read.options import GivenOptions
from traincast.runs.log_steps import LoggedRun, Series

STATE = "trainer_state.json"
_BESIDE = ("README.md", "adapter_config.json", "args.json", "training_args.yaml", "trainer_log.jsonl")


def output_files(folder: Path) -> list[Path]:
    """Return the files that describe the run in an output folder, or else in its last checkpoint."""
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name), reverse=True)
    found = [
        next((one / name for one in (folder, *checkpoints) if (one / name).is_file()), None)
        for name in (STATE, *_BESIDE)
    ]
    return [path for path in found if path] if found[0] or found[-1] else []


def read_state(path: Path, sources: Sources) -> LoggedRun:
    """Read `trainer_state.json`, or LLaMA-Factory's `trainer_log.jsonl`. Raises InputError if it is damaged."""
    text = read_text(path)
    state = parse_json(text, path) if '"log_history"' in text else {}
    history = state.get("log_history") or []
    for line in text.split("\n") if not state else ():
        with suppress(ValueError, RecursionError):  # the last may be cut off
            history.append(json.loads(line))
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise InputError(f"{path}: log_history: expected a list of Trainer's entries")
    totals = GivenOptions()
    totals.add(state, path)
    if batch := totals.count("train_batch_size"):
        sources.options["trainer"].add({"per_device_train_batch_size": batch}, path)
    if (steps := totals.count("global_step")) and (flops := state.get("total_flos")) and isinstance(flops, int | float):
        sources.options["trainer"].add({"flops_per_step": flops / steps}, path)
    return timed_entries(history, path, sources)


def _seconds(elapsed: object) -> int:
    """Read `1 day, 2:03:04`."""
    clock = re.fullmatch(r"(?:(\d{1,4}) days?, )?(\d{1,4}):(\d\d):(\d\d)", str(elapsed))
    parts = clock.groups("0") if clock else ()
    return sum(int(part) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False))


def timed_entries(history: list[dict[str, Any]], path: Path, sources: Sources) -> LoggedRun:
    """Return the steps between entries that state the time so far; with none, the mean of the final summary."""
    run, series, times = LoggedRun(), Series(), [(0, 0.0, False)]
    last, evaluating_s, paused = GivenOptions(), 0.0, False
    for entry in history:
        last.add(entry, path)
        paused |= "eval_runtime" in entry or entry.get("eval_loss") is not None
        if "eval_runtime" in entry and not last.has("train_runtime"):
            evaluating_s += last.number("eval_runtime") or 0
        so_far = last.number("train_runtime") if "train_runtime" in entry else _seconds(entry.get("elapsed_time"))
        if so_far and (step := last.count("step", "current_steps")) and step != times[-1][0]:
            times.append((step, so_far, paused))
            paused = False
    for (before, then, _), (step, now, paused) in pairwise(times):
        if paused:
            series.pause()
        series.add(step, (now - then - (evaluating_s if len(times) == 2 else 0)) / (step - before))
    if not series.kept and (rate := last.number("train_steps_per_second")):
        series.add(1, 1 / rate)
    if series.kept:
        run.series["trainer", ""] = series
    trainer, steps = sources.options["trainer"], last.count("step", "current_steps")
    if (rate := last.number("train_samples_per_second")) and (step_rate := last.number("train_steps_per_second")):
        per_step = rate * (last.number("train_runtime") or 0) / steps if steps else rate / step_rate
        trainer.add({"samples_per_step": per_step}, path)
    if steps and (tokens := last.count("num_input_tokens_seen", "total_tokens", "num_tokens")):
        trainer.add({"tokens_per_step": tokens / steps}, path)
    return run
