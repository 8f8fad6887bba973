"""Branch and bound over layouts: the most promising is always taken up next, and only what might win is simulated.

Recomputation only adds work, so each layout gets the least with which it fits in memory.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from traincast.engine.scale_factors import NOMINAL, ScaleFactors
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.predict.case import Case
from traincast.predict.request import Request, uncertainty_from
from traincast.strategies.build import build_program, memory_of
from traincast.strategies.job import Job
from traincast.studies.decision.what_if import speed_of
from traincast.studies.plan.bound import StepBounds
from traincast.studies.plan.space import AXES, Space
from traincast.studies.sweeps.choices import Choices, with_choices

FITTED_FINALISTS = 5  # at least so many are predicted in full, since a fit moves each layout by its own amount

# How far a layout has come: it has its mesh and micro-batch, its schedule, its strategy, and is known to fit.
Progress = Literal["split", "pipeline", "sharding", "fits"]
Mapper = Callable[[Callable[[Case], float], list[Case]], Iterable[float]]


@dataclass(frozen=True)
class SearchResult:
    best: list[Choices]  # fastest first; each is the best with its sizes of tp, cp, pp and ep
    smallest: Choices | None  # where none fits, the one that takes least memory
    refusal: str | None  # the commonest rule that layouts broke
    simulated: int


class _Branch(NamedTuple):
    """Layouts that share their first decisions."""

    bound_s: float  # for a sample
    order: int
    reached: Progress
    split: Choices
    choices: Choices
    recompute: int = 0


def sample_s(case: Case, scales: ScaleFactors = NOMINAL) -> float:
    """Return the step over its samples, or infinity if the job cannot be built."""
    try:
        job = case.job()
        return simulate(build_program(job), scales).step_s / _samples(job)
    except InputError:
        return math.inf


def _samples(job: Job) -> int:
    return job.samples or job.passes_per_step


def search(
    case: Case,
    max_global_batch: int | None = None,
    top: int = 1,
    *,
    scales: ScaleFactors = NOMINAL,
    mapper: Mapper = map,
    at_once: int = 1,
) -> SearchResult:
    """Return the `top` fastest layouts. The `mapper` simulates up to `at_once` at a time, which changes no result."""
    state = _Search(Space(case, max_global_batch), scales, top)
    while layouts := state.next_layouts(at_once):
        times = mapper(partial(sample_s, scales=scales), [with_choices(case, one) for one in layouts])
        for layout, seconds in zip(layouts, times, strict=True):
            state.record(layout, seconds)
    best = [layout for _, _, layout in sorted(state.best.values())[:top]]
    refusal = next((rule for rule, _ in state.refusals.most_common(1)), None)
    return SearchResult(best, None if best else state.smallest(), refusal, state.simulated)


def search_under_fit(
    request: Request, max_global_batch: int | None = None, top: int = 1, *, mapper: Mapper = map, at_once: int = 1
) -> SearchResult:
    """Search under the figures that the request's measured runs give. A measured layout is a candidate too."""
    case, evidence = request.case, request.evidence
    if not evidence:
        return search(case, max_global_batch, top, mapper=mapper, at_once=at_once)
    largest = max(evidence, key=lambda one: one.case.devices).case.job()
    scales = uncertainty_from(evidence)(largest).centre
    found = search(case, max_global_batch, max(top, FITTED_FINALISTS), scales=scales, mapper=mapper, at_once=at_once)
    space, speeds = Space(case, max_global_batch), dict[float, Choices]()
    for choices in (*filter(None, (space.choices_of(one.case) for one in evidence)), *found.best):
        with suppress(InputError):  # a layout that ran on other nodes may not divide these
            own = replace(request, case=with_choices(case, choices))
            if own.case.fits(own.case.job()) is not False or any(_same_run(own.case, one.case) for one in evidence):
                speeds.setdefault(round(speed_of(own), 9), choices)  # the search may have found a measured one
    return replace(found, best=[speeds[speed] for speed in sorted(speeds, reverse=True)[:top]])


def _same_run(one: Case, other: Case) -> bool:
    return (one.devices, one.job().mesh, one.job().workload) == (other.devices, other.job().mesh, other.job().workload)


class _Search:
    def __init__(self, space: Space, scales: ScaleFactors, top: int) -> None:
        self.space, self.scales, self.top = space, scales, top
        self.bounds, self.order = StepBounds(), count()
        self.queue: list[_Branch] = []
        self.best: dict[Hashable, tuple[float, str, Choices]] = {}  # of each family
        self.refusals: Counter[str] = Counter()
        self.too_big: list[tuple[float, Choices]] = []
        self.simulated = 0
        self.limit_s = math.inf  # what a layout must beat to be among the top
        for split in space.splits():
            self._push("split", split, {**split, **space.recomputations()[0]})

    def next_layouts(self, most: int) -> list[Choices]:
        """Return the most promising layouts that fit and might still win, or none when the search is over."""
        layouts: list[Choices] = []
        while self.queue and len(layouts) < most and self.queue[0].bound_s < self.limit_s:
            branch = heapq.heappop(self.queue)
            family = self.best.get(self._family(branch.choices))
            if family and branch.bound_s >= family[0]:
                continue
            if branch.reached == "split":
                for pipeline in self.space.pipelines(branch.split):
                    self._push("pipeline", branch.split, {**branch.choices, **pipeline})
            elif branch.reached == "pipeline":
                for sharding in self.space.shardings(branch.split):
                    choices = {**branch.choices, **sharding}
                    heapq.heappush(
                        self.queue, branch._replace(order=next(self.order), reached="sharding", choices=choices)
                    )
            elif branch.reached == "sharding":
                self._check_memory(branch)
            else:
                layouts.append(branch.choices)
        return layouts

    def record(self, layout: Choices, seconds: float) -> None:
        self.simulated += 1
        family, result = self._family(layout), (seconds, repr(layout), layout)
        if math.isfinite(seconds) and (family not in self.best or result < self.best[family]):
            self.best[family] = result
            if len(self.best) >= self.top:
                self.limit_s = sorted(self.best.values())[self.top - 1][0]

    def smallest(self) -> Choices | None:
        return min(self.too_big, key=lambda one: one[0])[1] if self.too_big else None

    def _family(self, choices: Choices) -> Hashable:
        """Runners-up differ in their mesh, where that is searched: the winner's near twins would tell nothing."""
        return tuple(choices[axis] for axis in AXES if axis in choices) or tuple(choices.items())

    def _push(
        self, reached: Progress, split: Choices, choices: Choices, recompute: int = 0, job: Job | None = None
    ) -> None:
        bound = {"split": self.bounds.of_split, "fits": self.bounds.of_job}.get(reached, self.bounds.of_pipeline)
        try:
            job = job or with_choices(self.space.case, choices).job()
            branch = _Branch(
                bound(job, self.scales) / _samples(job), next(self.order), reached, split, choices, recompute
            )
        except InputError as error:
            self.refusals[str(error)] += 1
        else:
            heapq.heappush(self.queue, branch)

    def _check_memory(self, branch: _Branch) -> None:
        """A layout that does not fit goes back into the queue with more recomputation, if that could be enough."""
        case = with_choices(self.space.case, branch.choices)
        try:
            memory, device = memory_of(job := case.job()), case.device(job)
        except InputError as error:
            self.refusals[str(error)] += 1
            return
        more, state = self.space.recomputations()[branch.recompute + 1 :], replace(memory, activations=0.0)
        if not (device and device.memory_bytes) or memory.fits(device.memory_bytes) is not False:
            self._push("fits", branch.split, branch.choices, job=job)
        elif not more:
            self.too_big.append((memory.total, branch.choices))
        elif state.fits(device.memory_bytes) is False:
            self.too_big.append((state.total, {**branch.choices, **more[-1]}))
        else:
            self._push("sharding", branch.split, {**branch.choices, **more[0]}, branch.recompute + 1)
