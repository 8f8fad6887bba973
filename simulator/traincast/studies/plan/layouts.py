"""`traincast plan`: the fastest layouts of one model on one cluster, each with its full prediction."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, TypeVar

import numpy as np
from pydantic import Field

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.schema import Count
from traincast.predict.case import KEYS, Case, check_one_batch
from traincast.predict.caveats import caveats
from traincast.predict.prediction import Prediction
from traincast.predict.request import (
    MeasuredCase,
    Request,
    Row,
    details,
    misfits,
    predict_row,
    surprises,
)
from traincast.predict.shortfall import shortfall
from traincast.progress import progress, tracked
from traincast.studies.decision.decide import Decision, Option, decide
from traincast.studies.decision.rule import Rule
from traincast.studies.experiment import Experiment, Grid, settings_of
from traincast.studies.plan.nearby import better_sizes
from traincast.studies.plan.search import SearchResult, search_under_fit
from traincast.studies.plan.uneven import Alternative, search_all
from traincast.studies.sweeps.choices import Choices, with_choices
from traincast.units import counted
from traincast.workers import Options, workers_for

MAX_TOP = 50
MOST_AT_ONCE = 64  # so few layouts are simulated that processes are started only if they are asked for

T = TypeVar("T")


class LayoutSearch(Experiment):
    top: Annotated[Count, Field(le=MAX_TOP)] = 3


@dataclass(frozen=True)
class Finalist:
    request: Request
    prediction: Prediction
    row: Row  # that of `predict --json`, with its `settings` and the time and cost of training


@dataclass(frozen=True)
class LayoutPlan:
    experiment: LayoutSearch
    finalists: list[Finalist]  # fastest first
    decision: Decision | None  # among those, where there are several
    search: SearchResult
    surprises: list[str]  # measured runs that are far from what was expected; the answer opens with them
    warnings: list[str]
    training: str | None  # what the time of training counts
    nearby: list[Finalist]  # the best of other batches and counts of nodes, where those are much better
    present: Finalist | None = None  # the layout in the user's own files
    read: tuple[str, ...] = ()  # what those files were taken to say
    alternatives: tuple[Alternative, ...] = ()  # on mixed nodes or several sites

    @property
    def shown(self) -> list[Finalist]:
        return [*self.finalists, *filter(None, [self.present])]


def plan_layouts(document: Document, options: Options) -> LayoutPlan:
    """`document` is an experiment of one point. Raises InputError, also if no layout fits."""
    for key in ("sweep", "fit_to_measured", "study"):
        if key in document.data:
            raise document.error((key,), 'is a key of experiment files; write one with "study: plan"')
    experiment = settings_of(LayoutSearch, document)
    grid = Grid(document, experiment)
    case = next(grid.points()).case
    if not case.settings.global_batch:
        raise document.error(("global_batch",), "required: the samples in a step, over all GPUs")
    if not case.settings.batch:
        check_one_batch([case])
    evidence, doubts = _evidence(grid, experiment)
    request = Request(case, experiment.pricing, evidence)
    with workers_for(options, MOST_AT_ONCE) as workers, progress("Searching the layouts") as advance:
        search = partial(
            search_under_fit,
            mapper=lambda work, cases: _counted(workers.map(work, cases), advance),
            at_once=workers.count,
        )
        found, alternatives = search_all(request, experiment.top, lambda asked, top: search(asked, top=top))
    if not found.best:
        parts = filter(None, (one.subcluster for one in alternatives))
        fewer = next((f" It can run on {part.words}: {part.flags}" for part in parts), "")
        raise InputError(_why_none(request, found) + fewer)
    given = {key: value for key, value in document.data.items() if key.partition(".")[0] in KEYS and key != "nodes"}

    def finalist(sized: Case, choices: Choices) -> Finalist:
        own = replace(request, case=with_choices(sized, choices))
        return finalist_of(own, {**given, "global_batch": sized.settings.global_batch, **choices}, experiment)

    finalists = [finalist(case, choices) for choices in tracked(found.best, "Predicting the best")]
    nearby = [finalist(*one) for one in better_sizes(case, found)]
    best = finalists[0]
    rivals = [Option("", [one.request], [one.row], np.array([one.row["step_s"]])) for one in finalists]
    decision = decide(rivals, Rule(), scatter=False) if rivals[1:] else None
    training = experiment.training.assumptions(best.request, best.row) if experiment.training else None
    warnings = caveats([one.request.case for one in finalists]) + doubts
    plan = LayoutPlan(experiment, finalists, decision, found, surprises(evidence), warnings, training, nearby)
    return replace(plan, alternatives=tuple(alternatives))


def finalist_of(request: Request, settings: Mapping[str, object], experiment: LayoutSearch) -> Finalist:
    prediction, row = predict_row(request)
    row |= details(request.case.job(), prediction) | {"settings": dict(settings)}
    row |= experiment.training.figures(request, row) if experiment.training else {}
    return Finalist(request, prediction, row)


def _evidence(grid: Grid, experiment: LayoutSearch) -> tuple[tuple[MeasuredCase, ...], list[str]]:
    """Return the measured runs, and warnings about them."""
    if not experiment.measured:
        return (), []
    from traincast.runs.measured import left_out, read_measurements  # their libraries load only when they are needed
    from traincast.studies.sweeps.sweep import measured_by_workload

    runs = read_measurements([grid.document.folder / name for name in experiment.measured])
    (matched,), (entry,) = measured_by_workload(grid, runs).values(), grid.entries
    evidence = tuple(one for _, one in matched)
    return evidence, left_out(runs, [entry.name, *entry.workload]) + misfits(evidence)


def _counted(results: Iterator[T], advance: Callable[[int], None]) -> Iterator[T]:
    for result in results:
        advance(1)
        yield result


def _why_none(request: Request, found: SearchResult) -> str:
    case = request.case
    if found.smallest is not None:
        layout = ", ".join(f"{key} {value}" for key, value in found.smallest.items())
        smallest = with_choices(case, found.smallest)
        if smallest.fits(smallest.job()) is not False:
            return f"no layout fits in memory with room to spare. One that may just fit has {layout}; try predict"
        needs = shortfall(smallest)
        return f"no layout fits in memory. One of the smallest has {layout}. {needs}"
    whole = f"a global batch of {case.settings.global_batch:,}"
    cause = found.refusal or "the replicas that a layout leaves must divide the global batch"
    return f"no layout can run {whole} on {counted(case.devices, 'GPU')}: {cause}"
