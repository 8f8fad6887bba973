"""Throughputs that a user measured, from CSV tables or logs, as the cases that they were measured on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.table import read_table
from traincast.models.counts import parameter_count
from traincast.models.named import architecture_of
from traincast.predict.case import Case
from traincast.predict.request import MeasuredCase
from traincast.runs.cells import SYNONYMS, Cells
from traincast.runs.columns import stated_keys
from traincast.runs.hardware import shape_of
from traincast.runs.job_files import JobFiles, is_job_file, read_job
from traincast.runs.log_steps import read_log
from traincast.strategies.job import Job
from traincast.uncertainty.verdict import check_possible
from traincast.units import counted
from traincast.workloads.dlbs import read_dlbs_logs
from traincast.workloads.load import squashed

_REQUIRED = ("nodes", "gpus")
_FIGURES = ("samples_per_s", "tokens_per_s", "step_s")  # the first that a row has counts
_BATCHES = {"batch", "global_batch"}
SAME_MODEL = 0.05  # two spellings of a model differ by less in their parameters, as with a padded vocabulary


@dataclass(frozen=True)
class Measurement:
    place: str  # file and line
    model: str | None
    values: dict[str, Any]  # keys of a case
    value: float
    figure: str = "samples_per_s"  # what the value is
    unread: tuple[str, ...] = ()  # columns in which its row has something
    log: JobFiles | None = None  # in place of the values and the figure, which depend on the cluster and the model

    def is_of(self, *names: str) -> bool:
        """Whether it is of a workload that goes by one of these names. One that names no model is of any."""
        return self.model is None or squashed(self.model) in map(squashed, names)


def read_measurements(paths: Sequence[Path], swept: Sequence[str] = ()) -> list[Measurement]:
    """A table needs nodes, gpus and one of the figures; it takes `extrapolate`'s other columns, and any `swept` key."""
    found: list[Measurement] = []
    for path in paths:
        if is_job_file(path) and (log := _training_log(path, path.stat().st_mtime_ns)):
            found.append(Measurement(str(path), None, {}, 0.0, log=log))
        else:
            found += _from_logs(path) if path.is_dir() or path.suffix.lower() == ".log" else _from_table(path, swept)
    return found


@lru_cache(maxsize=64)
def _training_log(path: Path, _changed_ns: int) -> JobFiles | None:
    return read_job([path]) if path.is_dir() or path.suffix.startswith(".json") or read_log(path).timed else None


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
    for log, place in ((one.log, one.place) for one in measurements if one.log):
        if not log.job.gpus:
            lines.append(f"{place} does not say how many GPUs ran, so it is taken to be of one node.")
        lines += [f"{place}: {line}" for line in log.job.assumed]
    return lines


def evidence_of(measurement: Measurement, case_with: Callable[[dict[str, Any]], Case]) -> MeasuredCase:
    """Raises InputError, at the measurement's place, if the study's cluster cannot have run it, or not that fast."""
    try:
        log = measurement.log
        case = _logged_case(log, case_with) if log else _case_of(measurement.values, case_with)
        job = case.job()
        samples_per_s = (job.samples or 0) / log.step_s(job) if log else _samples_per_s(measurement, job)
        check_possible(job, case.device(job), (job.samples or 0) / samples_per_s)
        return MeasuredCase(case, samples_per_s)
    except InputError as error:
        raise InputError(f"{measurement.place}: {error}") from None


def _logged_case(log: JobFiles, case_with: Callable[[dict[str, Any]], Case]) -> Case:
    """What the log does not state is as in the study."""
    if not log.run:
        raise InputError("it times no step")
    asked = case_with({})
    own = architecture_of(log.job.model) if log.job.model else None
    if own and asked.architecture and abs(parameter_count(own) / parameter_count(asked.architecture) - 1) > SAME_MODEL:
        raise InputError(f"this run is of {log.job.model}, not of {asked.workload_name[0]}")
    values = {"nodes": 1} | log.settings_under({}, asked.topology.node.devices)
    values.pop("year", None)  # the same job is asked about, on the software that it has
    if not log.job.gpus and "global_batch" in values:
        raise InputError("it does not say how many GPUs ran; give its nodes, gpus and step_s in a table")
    replaced = ("global_batch", "accumulation") if values.keys() & {"global_batch", "accumulation"} else ()
    return case_with(dict.fromkeys((*replaced, "devices_per_node")) | values)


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
    return measurement.value / job.workload.model.tokens
