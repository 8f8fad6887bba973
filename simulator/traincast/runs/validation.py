"""Predicts published runs from a part of each series, and scores the predictions against the rest."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from traincast.errors import InputError
from traincast.files.table import Row
from traincast.runs.series import Estimate, answer_all, tasks_of
from traincast.uncertainty.priors import PRIORS, Priors

PUBLISHED = Path(__file__).parent / "data" / "measurements.csv"
TRANSFORMER_RUNS = PUBLISHED.with_name("transformer_runs.csv")
EVERYDAY_RUNS = PUBLISHED.with_name("everyday_runs.csv")

Split = tuple[list[Row], list[Row]]  # the rows shown, and those held back


class Protocol(NamedTuple):
    shown: str  # in words
    table: Path
    group: str  # the column that joins the rows that are split
    split: Callable[[list[Row]], Split]


def measured_rate(row: Row) -> float:
    return row.optional_number("samples_per_s") or row.count("global_batch") / row.number("step_s")


def _up_to(column: str, most: int) -> Callable[[list[Row]], Split]:
    return lambda rows: _showing(rows, [row for row in rows if row.count(column) <= most])


def _showing(rows: list[Row], shown: list[Row]) -> Split:
    return shown, [row for row in rows if row not in shown] if shown else []


def _slowest_network(rows: list[Row]) -> Split:
    slowest = min(rows, key=lambda row: (row.optional_number("network_gbps") or 0, row.text("network")))
    shown, held = _showing(rows, [row for row in rows if row.text("series") == slowest.text("series")])
    return shown, [row for row in held if row.count("nodes") > 1]


def _nothing(rows: list[Row]) -> Split:
    return [], rows


def _smallest_run(rows: list[Row]) -> Split:
    """Show, of the runs on the fewest GPUs, the one of median throughput."""
    least = min(row.count("gpus") for row in rows)
    runs = sorted((row for row in rows if row.count("gpus") == least), key=measured_rate, reverse=True)
    return _showing(rows, [runs[(len(runs) - 1) // 2]])


PROTOCOLS = {
    "one-gpu": Protocol("one GPU", PUBLISHED, "series", _up_to("gpus", 1)),
    "one-node": Protocol("one node", PUBLISHED, "series", _up_to("nodes", 1)),
    "two-nodes": Protocol("up to two nodes", PUBLISHED, "series", _up_to("nodes", 2)),
    "new-network": Protocol("the job on a slower network", PUBLISHED, "job", _slowest_network),
    "transformer-cold": Protocol("a transformer's shape alone", TRANSFORMER_RUNS, "series", _nothing),
    "transformer-one-run": Protocol("one run of a transformer", TRANSFORMER_RUNS, "series", _smallest_run),
    "everyday-cold": Protocol("an everyday job's settings alone", EVERYDAY_RUNS, "series", _nothing),
    "everyday-one-run": Protocol("one run of an everyday job", EVERYDAY_RUNS, "series", _smallest_run),
}
DATA_PARALLEL_PROTOCOLS = [name for name, protocol in PROTOCOLS.items() if protocol.table == PUBLISHED]


@dataclass(frozen=True)
class HeldBackRun:
    """A measured point that was held back, and its prediction."""

    protocol: str
    row: Row
    estimate: Estimate | None  # a run that could not be predicted counts as 100% off
    linear: float | None  # samples/s if each GPU were as fast as in the largest job shown

    @property
    def measured(self) -> float:
        return measured_rate(self.row)

    @property
    def rates(self) -> tuple[float, float, float]:
        """The predicted samples/s, and the ends of its interval."""
        return (one.samples_per_s, one.low, one.high) if (one := self.estimate) else (0.0, 0.0, 0.0)

    @property
    def error(self) -> float:
        return self.rates[0] / self.measured - 1

    @property
    def covered(self) -> bool:
        return self.rates[1] <= self.measured <= self.rates[2]

    @property
    def width(self) -> float:
        return (self.rates[2] - self.rates[1]) / self.measured


@dataclass(frozen=True)
class Score:
    """All but the first are shares, found for each source and then averaged, so that each source counts once."""

    points: int
    median_error: float
    within_tenth: float
    coverage: float
    median_width: float
    linear_error: float | None


def source_of(row: Row) -> str:
    """Return who published a row: its `source_group`, or `owner/name` of `owner/name@commit:path`."""
    return row.text("source_group") or row.text("source").partition("@")[0].removeprefix("https://github.com/")


def cases(rows: Iterable[Row], protocol: str) -> Iterator[Split]:
    """Yield the rows shown and those held back, for each series that has any to hold back."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.text("samples_per_s") or row.text("step_s"):  # the others ran out of memory
            groups[row.text(PROTOCOLS[protocol].group)].append(row)
    return (split for split in map(PROTOCOLS[protocol].split, groups.values()) if split[1])


def trials(
    rows: Sequence[Row], protocol: str, priors: Priors = PRIORS, workers: int | None = None
) -> Iterator[HeldBackRun]:
    tasks = [task for shown, held in cases(rows, protocol) for task in tasks_of(shown, held)]
    for task, answers in zip(tasks, answer_all(tasks, priors, workers), strict=True):
        largest = max(task.measured, key=lambda row: row.count("gpus"), default=None)
        for row, answer in zip(task.asked, answers, strict=True):
            linear = measured_rate(largest) / largest.count("gpus") * row.count("gpus") if largest else None
            yield HeldBackRun(protocol, row, None if isinstance(answer, InputError) else answer, linear)


def score(some: Sequence[HeldBackRun]) -> Score:
    sources = _grouped(some, lambda trial: source_of(trial.row)).values()

    def over_sources(within: Callable[[Iterable[float]], float], figure: Callable[[HeldBackRun], float]) -> float:
        return statistics.fmean(within(map(figure, own)) for own in sources)

    linear_error = over_sources(statistics.median, lambda one: abs((one.linear or 0) / one.measured - 1))
    return Score(
        points=len(some),
        median_error=over_sources(statistics.median, lambda one: abs(one.error)),
        within_tenth=over_sources(statistics.fmean, lambda one: abs(one.error) <= 0.1),
        coverage=over_sources(statistics.fmean, lambda one: one.covered),
        median_width=over_sources(statistics.median, lambda one: one.width),
        linear_error=linear_error if some[0].linear else None,
    )


def scores_by(some: Iterable[HeldBackRun], key: Callable[[HeldBackRun], str]) -> dict[str, Score]:
    return {name: score(group) for name, group in _grouped(some, key).items()}


def _grouped(some: Iterable[HeldBackRun], key: Callable[[HeldBackRun], str]) -> dict[str, list[HeldBackRun]]:
    groups: dict[str, list[HeldBackRun]] = defaultdict(list)
    for trial in some:
        groups[key(trial)].append(trial)
    return groups
