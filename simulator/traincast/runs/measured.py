"""Throughputs that a user measured, from CSV tables or DLBS logs, as the cases that they were measured on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.table import read_table
from traincast.predict.case import Case
from traincast.predict.request import MeasuredCase
from traincast.runs.cells import SYNONYMS, Cells
from traincast.runs.columns import stated_keys
from traincast.runs.hardware import shape_of
from traincast.strategies.job import Job
from traincast.uncertainty.verdict import check_possible
from traincast.units import counted
from traincast.workloads.dlbs import read_dlbs_logs
from traincast.workloads.load import squashed

_REQUIRED = ("nodes", "gpus")
_FIGURES = ("samples_per_s", "tokens_per_s", "step_s")  # the first that a row has counts
_BATCHES = {"batch", "global_batch"}


@dataclass(frozen=True)
class Measurement:
    place: str  # file and line
    model: str | None
    values: dict[str, Any]  # keys of a case
    value: float
    figure: str = "samples_per_s"  # what the value is
    unread: tuple[str, ...] = ()  # columns in which its row has something

    def is_of(self, *names: str) -> bool:
        """Whether it is of a workload that goes by one of these names. One that names no model is of any."""
        return self.model is None or squashed(self.model) in map(squashed, names)


def read_measurements(paths: Sequence[Path], swept: Sequence[str] = ()) -> list[Measurement]:
    """A table needs nodes, gpus and one of the figures; it takes `extrapolate`'s other columns, and any `swept` key."""
    found: list[Measurement] = []
    for path in paths:
        found += _from_logs(path) if path.is_dir() or path.suffix.lower() == ".log" else _from_table(path, swept)
    return found


def _layout(place: str, nodes: int, gpus: int) -> dict[str, Any]:
    if gpus % nodes:
        raise InputError(f"{place}: {gpus} GPUs cannot be spread evenly over {nodes} nodes")
    return {"nodes": nodes, "devices_per_node": gpus // nodes}


def _from_logs(path: Path) -> Iterator[Measurement]:
    for run in read_dlbs_logs([path]):
        values = _layout(str(run.path), run.nodes, run.gpus) | {"batch": run.batch, "precision": run.precision}
        yield Measurement(
            str(run.path), run.model, values | ({"device": run.device} if run.device else {}), run.samples_per_s
        )


def _from_table(path: Path, swept: Sequence[str]) -> Iterator[Measurement]:
    table = read_table(path, _REQUIRED, SYNONYMS | {"micro_batch": "batch_per_gpu"})
    if not (figures := [name for name in _FIGURES if name in table.columns]):
        raise InputError(f"{path}: needs a column samples_per_s, tokens_per_s or step_s, each over the whole job")
    batches = [name for name in table.columns if re.search("batch(?!_time)", name)]
    if batches and {"batch_per_gpu", "global_batch"}.isdisjoint(batches):
        raise InputError(f"{path}: {batches[0]}: rename this column batch_per_gpu or global_batch, whichever it holds")
    for row in table.rows:
        cells = Cells(row, read={"model", *figures})
        values = stated_keys(cells, swept) | _layout(row.where, shape_of(cells)[0], row.count("gpus"))
        values |= cells.settings(but=("gpu", "network"))  # words that are not known are refused here
        figure = next(filter(row.text, figures), figures[0])
        yield Measurement(row.where, row.text("model") or None, values, row.number(figure), figure, cells.unread())


def left_out(measurements: Sequence[Measurement], names: Sequence[str]) -> list[str]:
    """Return warnings of runs that are of none of the workloads with these names, and of columns that were not read."""
    lines = []
    if others := [str(one.model) for one in measurements if not one.is_of(*names)]:
        models = ", ".join(list(dict.fromkeys(others))[:5])
        lines.append(f"Left out, as not of a workload asked about: {counted(len(others), 'measured run')} of {models}.")
    if unread := dict.fromkeys(column for one in measurements if one.is_of(*names) for column in one.unread):
        taken = "Those runs are taken to have had the topology and settings asked about"
        lines.append(f"Not read from the measured runs: {', '.join(list(unread)[:20])}. {taken}.")
    return lines


def evidence_of(measurement: Measurement, case_with: Callable[[dict[str, Any]], Case]) -> MeasuredCase:
    """Raises InputError, at the measurement's place, if the study's cluster cannot have run it, or not that fast."""
    try:
        case = _case_of(measurement.values, case_with)
        job = case.job()
        samples_per_s = _samples_per_s(measurement, job)
        check_possible(job, case.device(job), (job.samples or 0) / samples_per_s)
        return MeasuredCase(case, samples_per_s)
    except InputError as error:
        raise InputError(f"{measurement.place}: {error}") from None


def _case_of(values: dict[str, Any], case_with: Callable[[dict[str, Any]], Case]) -> Case:
    """A run's batch replaces the study's global batch, or the reverse, unless the study fixes both.

    A transformer's batch is its micro-batch, so there the study's global batch stays.
    """
    case, stated = case_with(values), _BATCHES & values.keys()
    if len(stated) != 1 or (case.architecture and stated == {"batch"}):
        return case
    asked = case_with({key: value for key, value in values.items() if key not in stated}).settings
    return case if asked.batch and asked.global_batch else case.changed(**dict.fromkeys(_BATCHES - stated))


def _samples_per_s(measurement: Measurement, job: Job) -> float:
    if not job.samples:
        raise InputError("the batch size is not known; add a batch_per_gpu column")
    if measurement.figure == "step_s":
        return job.samples / measurement.value
    if measurement.figure == "samples_per_s":
        return measurement.value
    if not job.workload.model:
        raise InputError(f"tokens_per_s: the sequence length of {job.workload.name} is not known; give step_s")
    return measurement.value / job.workload.model.sequence
