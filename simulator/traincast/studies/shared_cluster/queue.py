"""The jobs of an allocation study: listed in YAML or CSV, or drawn from a seeded Poisson process."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from traincast.errors import InputError, suggest
from traincast.files.document import Document, key_name, scalar
from traincast.files.schema import (
    Count,
    Index,
    NotNegative,
    OneOrMany,
    Positive,
    Seconds,
    SecondsOrZero,
    Section,
    invalid,
)
from traincast.files.table import Row, read_table
from traincast.predict.case import Case
from traincast.predict.prediction import Prediction, predict
from traincast.strategies.build import extra_nodes
from traincast.studies.experiment import Named, part
from traincast.studies.shared_cluster.curves import LearningCurve, read_curve
from traincast.studies.shared_cluster.device_sets import sizes_between
from traincast.studies.shared_cluster.request import JobRequest
from traincast.studies.shared_cluster.setup import JOB_KEYS, Cases, names_of, with_defaults
from traincast.units import counted, parse_seconds

MAX_JOBS = 10_000
MAX_HORIZON_S = parse_seconds("100 years")

_SET_BY_THE_SCHEDULER = ("nodes", "devices_per_node")
_COUNTS = ("devices", "min_devices", "max_devices", "batch", "global_batch")
# Passing over one of these would change a job's size or its arrival.
_NEAR_KEYS = re.compile(r"((min|max|num|n)_)?(nodes|gpus)$|batch_size$|arriv|submit(ted)?(_time|_at)?$")
_ARRIVAL_UNITS = {"arrival_s": "s", "arrival_min": "min", "arrival_h": "h", "arrival_d": "d"}


class TrainingJob(Named):
    devices: Count | None = None
    """A fixed size, in place of the next two."""
    min_devices: Count = 1
    max_devices: Count | None = None
    """By default the whole cluster."""
    curve: str | dict[str, Any]
    """A name under `curves`, or a curve written in place."""
    acceptable: NotNegative | None = None
    """The quality at which a model is delivered while training goes on. By default the final one."""
    final: NotNegative

    @model_validator(mode="after")
    def _one_range(self) -> Self:
        if self.devices and {"min_devices", "max_devices"} & self.model_fields_set:
            raise invalid("devices", "give this, or min_devices and max_devices, but not both")
        if self.max_devices and self.max_devices < self.min_devices:
            raise invalid("max_devices", f"is below min_devices ({self.min_devices})")
        return self


class Listed(TrainingJob):
    arrival: Annotated[SecondsOrZero, Field(le=MAX_HORIZON_S)] = 0.0


class Drawn(TrainingJob):
    weight: Positive = 1.0
    """How often it is drawn, relative to the others."""


TrainingT = TypeVar("TrainingT", bound=TrainingJob)


class Arrivals(Section):
    count: Annotated[Count, Field(le=MAX_JOBS)]
    mean_interval: Annotated[Seconds, Field(le=MAX_HORIZON_S / MAX_JOBS * 10)]
    """The first job comes at once, and each gap after it is exponential."""
    seed: Index = 0
    mix: Annotated[tuple[dict[str, Any], ...], OneOrMany, Field(min_length=1, max_length=MAX_JOBS)]
    """The kinds of job."""


class Queue:
    """Turns a file's jobs into Requests, and keeps what they share: curves, and a prediction for each size."""

    def __init__(self, document: Document, cases: Cases, nodes: int, intervals: bool) -> None:
        self.document, self.cases, self.nodes, self.intervals = document, cases, nodes, intervals
        self.curves: dict[str, LearningCurve] = {}
        self.predictions: dict[tuple[int, int], Prediction] = {}  # by id(case) and devices
        self.job_file: Path | None = None
        self.unread: dict[str, None] = {}  # that file's other columns
        self._refusals: dict[tuple[int, int], str] = {}

    def requests(self, arrivals: Arrivals | None) -> list[JobRequest]:
        """Return the listed and the drawn jobs in order of arrival. Raises InputError."""
        listed = [(*self._read(Listed, entry), entry) for entry in self._listed()]
        names = names_of([(job, entry) for job, _, entry in listed])
        requests = [
            replace(request, name=name, arrival_s=job.arrival)
            for (job, request, _), name in zip(listed, names, strict=True)
        ]
        requests += self._drawn(arrivals, set(names)) if arrivals else []
        if not 1 <= len(requests) <= MAX_JOBS:
            raise self.document.error(("jobs",), f'give 1 to {MAX_JOBS:,} jobs, here or by "arrivals"')
        return sorted(requests, key=lambda request: request.arrival_s)

    def _listed(self) -> Iterator[Document]:
        jobs = self.document.data.get("jobs") or []
        if isinstance(jobs, str):
            self.job_file = self.document.folder / jobs
            required = [
                key for key in ("workload", "curve", "final") if key not in self.document.data.get("defaults", {})
            ]
            rows = read_table(self.job_file, required).rows
            entries = (_row_document(row, self.unread) for row in rows)
        else:
            entries = (part(self.document, "jobs", at) for at in range(len(jobs)))
        for count, entry in enumerate(entries):
            if count == MAX_JOBS:
                raise entry.error((), f"more jobs than the limit of {MAX_JOBS:,}")
            yield with_defaults(entry, self.document)

    def _drawn(self, arrivals: Arrivals, taken: set[str]) -> list[JobRequest]:
        mix = part(self.document, "arrivals")
        places = [("mix", at) for at in range(len(arrivals.mix))] if isinstance(mix.data["mix"], list) else [("mix",)]
        kinds = [self._read(Drawn, with_defaults(part(mix, *place), self.document)) for place in places]
        random, weights = np.random.default_rng(arrivals.seed), np.array([job.weight for job, _ in kinds])
        requests, now_s = [], 0.0
        for number in range(1, arrivals.count + 1):  # one at a time, so that a longer run starts as a shorter one does
            job, request = kinds[random.choice(len(kinds), p=weights / weights.sum())]
            if (name := f"{job.name or Path(job.workload[0]).name} #{number}") in taken:
                raise mix.error(("mix",), f'"{name}" is also the name of a listed job')
            requests.append(replace(request, name=name, arrival_s=now_s))
            now_s += float(random.exponential(arrivals.mean_interval))
        return requests

    def _read(self, model: type[TrainingT], entry: Document) -> tuple[TrainingT, JobRequest]:
        job, case = self.cases.read(model, entry, barred=_SET_BY_THE_SCHEDULER)
        if extra_nodes(case.settings, 1):
            raise entry.error(("server_placement",), "dedicated servers cannot be scheduled; use colocated")
        curve, acceptable = self._curve(job, entry), job.final if job.acceptable is None else job.acceptable
        if curve.sign * acceptable > curve.sign * job.final:
            better = "higher" if curve.sign > 0 else "lower"
            cause = f"{acceptable:g} is beyond the final target, {job.final:g}; {better} {curve.metric} is better here"
            raise entry.error(("acceptable",), cause)
        if curve.samples_to(acceptable) == 0:
            cause = f"{acceptable:g} is met before any training: the curve {curve.name} starts at {curve.values[0]:g}"
            raise entry.error(("final" if job.acceptable is None else "acceptable",), cause)
        return job, JobRequest("", 0.0, case, self._rates(job, case, entry), curve, acceptable, job.final)

    def _curve(self, job: TrainingJob, entry: Document) -> LearningCurve:
        if isinstance(job.curve, dict):
            if (key := repr(job.curve)) not in self.curves:
                name = Path(str(job.curve.get("file", f"curve {len(self.curves) + 1}"))).stem
                self.curves[key] = read_curve(name, part(entry, "curve"))
        elif (key := key_name(job.curve)) not in self.curves:
            if key not in (named := self.document.data.get("curves", {})):
                hint = suggest(key, named) if named else 'describe it under "curves"'
                raise entry.error(("curve",), f'"{job.curve}" is not one of the curves; {hint}')
            self.curves[key] = read_curve(job.curve, part(self.document, "curves", key))
        return self.curves[key]

    def _rates(self, job: TrainingJob, case: Case, entry: Document) -> dict[int, float]:
        """A size that cannot run, or is no faster than a smaller one, is never given."""
        per_node = case.topology.node.devices
        least, has = job.devices or job.min_devices, self.nodes * per_node
        key = "devices" if job.devices else "min_devices"
        if least > has:
            cause = f"the job is larger than the cluster: it needs {counted(least, 'device')}, and there are {has:,}"
            raise entry.error((key,), cause)
        sizes = sizes_between(least, min(has, job.devices or job.max_devices or has), per_node)
        if not sizes:
            some = ", ".join(map(str, sizes_between(1, 3 * per_node, per_node)))
            raise entry.error((key,), f"a job takes an even share of a node, or whole nodes: {some}, ... devices")
        rates: dict[int, float] = {}
        for size in sizes:
            if (rate := self._rate(case, size)) > max(rates.values(), default=0.0):
                rates[size] = rate
        if not rates:
            raise entry.error((), f"on {counted(sizes[-1], 'device')}: {self._refusals[id(case), sizes[-1]]}")
        return rates

    def _rate(self, case: Case, size: int) -> float:
        key, per_node = (id(case), size), min(size, case.topology.node.devices)
        if key not in self.predictions and key not in self._refusals:
            try:
                job = case.changed(nodes=size // per_node, devices_per_node=per_node).job()
                prediction = predict(job, with_interval=self.intervals)
                if not prediction.samples_per_s:
                    raise InputError('the trace does not state its batch size; give the job a "batch"')
                if case.fits(job) is False:
                    raise InputError("the job would not fit in memory; lower its batch, or shard it with fsdp")
                self.predictions[key] = prediction
            except InputError as error:
                self._refusals[key] = str(error)
        return float(self.predictions[key].samples_per_s or 0.0) if key in self.predictions else 0.0


def _row_document(row: Row, unread: dict[str, None]) -> Document:
    """Columns that are not a job's keys are added to `unread`, unless they look like a misspelling of one."""
    known = (JOB_KEYS - set(_SET_BY_THE_SCHEDULER)) | set(Listed.model_fields)
    data: dict[str, Any] = {}
    if len(arrivals := list(filter(row.text, ("arrival", *_ARRIVAL_UNITS)))) > 1:
        raise row.error(arrivals[1], f"the job's arrival is also under {arrivals[0]}; keep one column")
    for column in filter(row.text, row.table.columns):
        if column in _ARRIVAL_UNITS:
            data["arrival"] = f"{row.number(column, zero=True)} {_ARRIVAL_UNITS[column]}"
        elif column in _COUNTS:
            data[column] = row.count(column)
        elif column in ("acceptable", "final"):
            data[column] = row.number(column, zero=True)
        elif column in known:
            data[column] = row.text(column) if column in ("name", "workload", "curve") else scalar(row.text(column))
        elif _NEAR_KEYS.match(column) or "did you mean" in suggest(column, Listed.model_fields):
            raise row.error(
                column, f"unknown column; {suggest(column, [*Listed.model_fields, *_ARRIVAL_UNITS, 'batch'])}"
            )
        else:
            unread[column] = None
    return Document(data, row.where, folder=row.table.path.parent)
