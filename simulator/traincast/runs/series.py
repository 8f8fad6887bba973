"""Fills the empty measurements of a table of runs: each series is fitted to its measured rows, and simulated."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from traincast.engine.program import Program
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.files.output import start_of
from traincast.files.table import Row, Table, column_name, csv_text
from traincast.progress import tracked
from traincast.runs.cells import Cells
from traincast.runs.hardware import shape_of
from traincast.runs.table_runs import TRANSFORMER, TableRun, format_of, read_runs, run_of
from traincast.strategies.build import build_program, memory_of
from traincast.strategies.job import Job
from traincast.uncertainty.factors import BENCH_NETWORK, BENCH_NODE, TIME_A_NODE, TIME_MORE, TRACE_IT, parts_of
from traincast.uncertainty.fit_throughput import fit_uncertainty
from traincast.uncertainty.interval import interval_of
from traincast.uncertainty.posterior import Posterior
from traincast.uncertainty.priors import PRIORS, Priors
from traincast.uncertainty.verdict import check_possible, judge
from traincast.units import GIB
from traincast.workers import local_workers
from traincast.workloads.load import squashed

# A table takes neither traces nor benchmark logs, so the same unknowns have other remedies.
_AS_ROWS = {TRACE_IT: "measure the job's throughput on one such GPU", BENCH_NODE: TIME_A_NODE, BENCH_NETWORK: TIME_MORE}
ADDED_COLUMNS = (
    *(f"{bound}_{figure}" for figure in ("samples_per_s", "step_s") for bound in ("predicted", "low", "high")),
    "predicted_memory_gib",
    "fits",
    "prediction_notes",
)
SHORT = 1 / 16  # of a transformer's usual sequence: the least that a row which states none may have run with
ROW_COST = 5  # a row, with its share of a fit, takes about as long as this many points of a sweep
ROWS_PER_TASK = 40  # a longer series is fitted again in each of the processes that share it


@dataclass(frozen=True)
class Estimate:
    """A row's throughput, and its 80% interval."""

    samples_per_s: float
    low: float
    high: float
    step_s: float
    memory_bytes: float  # the fullest device's allocated peak
    fits: bool | None
    remedy: str  # the one measurement that would narrow it most
    notes: tuple[str, ...]
    surprise: str = ""  # of a measured row that is outside its expected interval

    @property
    def step_range(self) -> tuple[float, float]:
        samples = self.step_s * self.samples_per_s
        return samples / self.high, samples / self.low


Answer = Estimate | InputError


@dataclass(frozen=True)
class BuiltRun:
    run: TableRun
    job: Job
    program: Program

    @property
    def samples(self) -> float:
        """Those of a step, on the row's own number of GPUs."""
        return (self.program.samples or 0) * self.run.load


class SeriesTask(NamedTuple):
    measured: list[Row]
    asked: list[Row]
    series: list[Row]


def series_of(rows: Sequence[Row]) -> list[list[Row]]:
    series: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        columns = format_of(row.table).same_series
        series[row.text("series") or tuple(squashed(row.text(column)) for column in columns)].append(row)
    return list(series.values())


def extrapolate(rows: Sequence[Row], priors: Priors = PRIORS, workers: int | None = None) -> list[Answer]:
    """Return each row's estimate, or else why it has none. A large table is shared out among processes."""
    tasks = []
    for series in series_of(rows):
        measured = [row for row in series if row.text(format_of(row.table).measurement)]
        tasks += tasks_of(measured, series)
    answers: dict[Row, Answer] = {}
    for (_, asked, _), own in zip(tasks, answer_all(tasks, priors, workers), strict=True):
        answers |= zip(asked, own, strict=True)
    return [answers[row] for row in rows]


def tasks_of(measured: list[Row], asked: list[Row]) -> list[SeriesTask]:
    size, series = max(ROWS_PER_TASK, 4 * len(measured), len(asked) // 32), list(dict.fromkeys([*measured, *asked]))
    return [SeriesTask(measured, asked[start : start + size], series) for start in range(0, len(asked), size)]


def answer_all(tasks: Sequence[SeriesTask], priors: Priors, workers: int | None) -> list[list[Answer]]:
    with local_workers(workers, ROW_COST * sum(len(task.asked) for task in tasks)) as pool:
        answer = partial(_answer, priors)  # each chunk is sent with a copy of the whole table
        done = pool.map(answer, tasks, chunksize=1 + len(tasks) // 256) if pool else map(answer, tasks)
        return [next(done) for _ in tracked(tasks, "Predicting")]


def _answer(priors: Priors, task: SeriesTask) -> list[Answer]:
    return list(estimate_series(task.measured, task.asked, builder(task.series), priors))


def builder(series: Sequence[Row]) -> Callable[[Row], BuiltRun]:
    """Return a function that builds the step of any row of a series, or raises InputError."""
    fullest = 1
    for row in series:
        with contextlib.suppress(InputError):  # reported when that row is built
            fullest = max(fullest, shape_of(Cells(row))[1])

    def build(row: Row) -> BuiltRun:
        run = run_of(row, fullest)
        try:
            job = run.case.job()
            return BuiltRun(run, job, build_program(job))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None

    return build


def measured_step_s(row: Row, built: BuiltRun) -> float:
    """Raises InputError."""
    column = format_of(row.table).measurement
    return row.number(column) if column == "step_s" else built.samples / row.number(column)


def estimate_series(
    measured: Sequence[Row], asked: Sequence[Row], build: Callable[[Row], BuiltRun], priors: Priors = PRIORS
) -> Iterator[Answer]:
    """Yield the estimate of each row `asked`, from the measurements of those `measured`."""
    shown: dict[Row, BuiltRun] = {}
    points, faults = [], {}
    for row in measured:
        try:
            step_s = measured_step_s(row, built := build(row))
            _check_possible(row, built, step_s)
            shown[row] = built
            points.append((built.job, (built.program.samples or 0) / step_s))
        except InputError as error:
            faults[row] = error
    posterior, places = fit_uncertainty(points, priors), {row: at for at, row in enumerate(shown)}
    for row in asked:
        try:
            answer = faults.get(row) or _estimate(row, shown.get(row) or build(row), posterior)
        except InputError as error:
            answer = error
        if row in places and isinstance(answer, Estimate):
            cause = posterior.objection(places[row], measured_step_s(row, shown[row]) / answer.step_s)
            answer = replace(answer, notes=(f"line {row.line} {cause}", *answer.notes)) if cause else answer
            if not shown[row].run.stands_in:
                answer = replace(answer, surprise=judge(shown[row].job, measured_step_s(row, shown[row])).surprise())
        yield answer


def _check_possible(row: Row, built: BuiltRun, step_s: float) -> None:
    """Raise InputError for a row that passes a physical limit, however its empty cells are filled."""
    job, case = built.job, built.run.case
    device = None if built.run.stands_in else case.device(job)
    least_work = SHORT if job.workload.model and not (row.text("sequence") or case.settings.sequence) else 1.0
    if device and not row.text("precision"):
        least_work *= min(1.0, device.peak_flops(job.workload.precision) / device.peak_flops("fp16"))
    try:
        check_possible(job, device, step_s, least_work)
    except InputError as error:
        raise InputError(f"{row.where}: {error}. It was left out") from None


def _estimate(row: Row, built: BuiltRun, posterior: Posterior) -> Estimate:
    run, job, notes = built.run, built.job, built.run.notes
    if parts_of(job)["compute"] not in posterior.measured:
        if run.stands_in:
            cause = f'"{row.text("model")[:60]}" is not built in, so its series needs a measured row on this GPU'
            raise row.error("model", cause)
        notes = ("no row of this series measures this model on this GPU, so its step time is projected", *notes)
    if format_of(row.table) is TRANSFORMER:
        notes += job.workload.provenance.notes
    uncertainty = posterior(job, built.program)
    step_s = simulate(built.program, uncertainty.centre).step_s
    interval = interval_of(built.program, uncertainty, step_s)
    rate, (fast, slow) = built.samples / step_s, interval.step
    memory_bytes, fits = (0.0, None) if run.stands_in else (memory_of(job).total, run.case.fits(job))
    remedy = _AS_ROWS.get(interval.remedy, interval.remedy)
    return Estimate(rate, rate / slow, rate / fast, step_s, memory_bytes, fits, remedy, notes)


def filled_csv(table: Table, answers: Sequence[Answer]) -> str:
    """Return the table with its empty measurements left empty, and the estimates in columns of their own."""
    kept = [at for at, heading in enumerate(table.header) if column_name(heading) not in ADDED_COLUMNS]
    rows = []
    for row, answer in zip(table.rows, answers, strict=True):
        if isinstance(answer, InputError):
            cause = str(answer).removeprefix(f"{row.where}: ")
            added: list[object] = [*[None] * (len(ADDED_COLUMNS) - 1), f"not predicted: {cause}"]
        else:
            rates, memory_gib = (answer.samples_per_s, answer.low, answer.high), answer.memory_bytes / GIB
            added = [float(f"{one:.6g}") or None for one in (*rates, answer.step_s, *answer.step_range, memory_gib)]
            added += [
                {True: "yes", False: "no", None: ""}[answer.fits],
                " | ".join(filter(None, (answer.surprise, *answer.notes))),
            ]
        rows.append([*(row.cells[at] for at in kept), *added])
    return csv_text([*(table.header[at] for at in kept), *ADDED_COLUMNS], rows)


def holds_more(path: Path, table: Table) -> bool:
    """Tell whether an earlier `filled_csv` has entries that the table lacks, such as measurements typed into it."""
    if ADDED_COLUMNS[0] not in start_of(path):
        return False
    try:
        earlier = read_runs(path)
    except InputError:
        return True
    own = [column for column in earlier.columns if column not in ADDED_COLUMNS]
    entries = defaultdict(set)  # by the columns that a row fills
    for row in earlier.rows:
        filled = tuple(filter(row.text, own))
        entries[filled].add(tuple(map(row.text, filled)))
    return any(rows - {tuple(map(row.text, filled)) for row in table.rows} for filled, rows in entries.items())
