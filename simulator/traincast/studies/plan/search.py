"""Branch and bound over layouts: the most promising is always taken up next, and only what might win is simulated.

A layout is judged ever more closely: from the sketch of its mesh at the largest micro-batch, from its own sketch, by
its real memory, and last by the engine. Recomputation only adds work, so each layout gets the least with which it fits.
"""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from traincast.engine.scale_factors import NOMINAL, ScaleFactors
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.predict.case import Case
from traincast.predict.request import Request, uncertainty_from
from traincast.predict.runnable import rules_broken_by
from traincast.strategies.build import build_program, memory_of
from traincast.studies.decision.what_if import speed_of
from traincast.studies.plan.bound import TILING, Bounds, Trial
from traincast.studies.plan.space import AXES, Space
from traincast.studies.sweeps.choices import Choices, with_choices

FITTED_FINALISTS = 5  # at least so many are predicted in full, since a fit moves each layout by its own amount
NOT_WORTH = 0.005  # a gain below this share of the step is not looked for
WORTH_OFFLOADING = 0.1  # the share of a GPU's memory that offloading must free
CARRIED = 0.8  # of the memory that a bound was seen to leave out, which it will also with more recomputation

Mapper = Callable[[Callable[[Case], float], list[Case]], Iterable[float]]


@dataclass(frozen=True)
class SearchResult:
    best: list[Choices]  # fastest first; each is the best with its sizes of tp, cp, pp and ep
    smallest: Choices | None  # where none fits, one of those that take least memory
    refusal: str | None  # the commonest rule that layouts broke
    simulated: int
    sample_s: float  # of the fastest
    least_s: float  # that a sample would take on the best mesh, if memory and data-parallel traffic were free
    scales: ScaleFactors


class _Branch(NamedTuple):
    """Layouts that share their first decisions."""

    bound_s: float  # for a sample
    order: int
    choices: Choices
    expand: Callable[[], None] | None  # None for a whole layout that fits


def sample_s(case: Case, scales: ScaleFactors = NOMINAL) -> float:
    """Return the step over its samples, or infinity if the job cannot be built."""
    try:
        job = case.job()
        return simulate(build_program(job), scales).step_s / job.work_per_step
    except InputError:
        return math.inf


def family_of(choices: Choices) -> Hashable:
    """Return what a runner-up must differ in: its mesh, where that is searched. Near twins would tell nothing."""
    mesh = tuple(choices[axis] for axis in AXES if axis in choices)
    return mesh or tuple(choices.get(key) for key in ("batch", "strategy", "zero_stage", "shard_gpus", "bucket_size"))


def refusal_of(case: Case, choices: Choices) -> str | None:
    """Return why the framework could not run a case, if other `choices` could have avoided that."""
    return next((rule.sentence for rule in rules_broken_by(case) if not choices.keys().isdisjoint(rule.keys)), None)


def fits_safely(case: Case) -> bool:
    """Tell whether a case fits at the high end of its memory's interval, or its memory is not known."""
    job = case.job()
    return case.fits(job) is not False and not case.is_tight(job)


def search(
    case: Case,
    max_global_batch: int | None = None,
    top: int = 1,
    *,
    scales: ScaleFactors = NOMINAL,
    mapper: Mapper = map,
    at_once: int = 1,
    limit_s: float = math.inf,
) -> SearchResult:
    """Return the `top` fastest layouts, of those that take less than `limit_s` for a sample.

    The `mapper` simulates up to `at_once` at a time. Activations are offloaded only if nothing else fits.
    """
    for last_resort in (False, True):
        state = _Search(Space(case, max_global_batch, last_resort=last_resort), scales, top, limit_s)
        while layouts := state.next_layouts(at_once):
            times = mapper(partial(sample_s, scales=scales), [with_choices(case, one) for one in layouts])
            for layout, seconds in zip(layouts, times, strict=True):
                state.record(layout, seconds)
        if state.best or limit_s < math.inf or "activations" not in state.space.offloads:
            break
    ranked = [one for one in sorted(state.best.values())[:top] if one[0] < limit_s]
    return SearchResult(
        [layout for _, _, layout in ranked],
        min(state.too_big, key=lambda one: one[0])[1] if state.too_big and not ranked else None,
        next((rule for rule, _ in state.refusals.most_common(1)), None),
        state.simulated,
        ranked[0][0] if ranked else math.inf,
        state.least_s,
        scales,
    )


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
    measured = {repr(choices): choices for one in evidence if (choices := space.choices_of(one.case))}
    for choices in (*measured.values(), *found.best):
        with suppress(InputError):  # a layout that ran on other nodes may not divide these
            own = replace(request, case=with_choices(case, choices))
            if fits_safely(own.case) or any(_same_run(own.case, one.case) for one in evidence):
                speeds.setdefault(round(speed_of(own), 9), choices)  # the search may have found a measured one
    return replace(found, best=[speeds[speed] for speed in sorted(speeds, reverse=True)[:top]])


def _same_run(one: Case, other: Case) -> bool:
    return (one.devices, one.job().mesh, one.job().workload) == (other.devices, other.job().mesh, other.job().workload)


class _Search:
    """Each step of expanding a branch is a method, which pushes the next."""

    def __init__(self, space: Space, scales: ScaleFactors, top: int, limit_s: float) -> None:
        self.space, self.top, self.bounds, self.order = space, top, Bounds(space.case, scales), count()
        self.capacity = self.bounds.stand_in.capacity
        self.queue: list[_Branch] = []
        self.best: dict[Hashable, tuple[float, str, Choices]] = {}  # of each family
        self.refusals: Counter[str] = Counter()
        self.too_big: list[tuple[float, Choices]] = []
        self.simulated, self.limit_s = 0, limit_s  # what a layout must beat to be among the top
        meshes: dict[Hashable, list[Choices]] = {}
        for split in space.splits():
            alike = ("pp", "batch", "global_batch") if space.model else ()
            meshes.setdefault(tuple(item for item in split.items() if item[0] not in alike), []).append(split)
        for splits in meshes.values():
            self._attempt(partial(self._add_mesh, splits))
        self.least_s = self.queue[0].bound_s if self.queue else math.inf

    def next_layouts(self, most: int) -> list[Choices]:
        """Return the most promising layouts that fit and might still win, or none when the search is over."""
        layouts: list[Choices] = []
        while self.queue and len(layouts) < most and self.queue[0].bound_s < self.limit_s * (1 - NOT_WORTH):
            bound_s, _, choices, expand = heapq.heappop(self.queue)
            family = self.best.get(family_of(choices))
            if family and bound_s >= family[0] * (1 - NOT_WORTH):
                continue
            if expand:
                self._attempt(expand)
            else:
                layouts.append(choices)
        return layouts

    def record(self, layout: Choices, seconds: float) -> None:
        self.simulated += 1
        family, result = family_of(layout), (seconds, repr(layout), layout)
        if math.isfinite(seconds) and (family not in self.best or result < self.best[family]):
            self.best[family] = result
            if len(self.best) >= self.top:
                self.limit_s = min(self.limit_s, sorted(self.best.values())[self.top - 1][0])

    def _attempt(self, expand: Callable[[], None]) -> None:
        try:
            expand()
        except InputError as error:
            self.refusals[str(error)] += 1

    def _push(self, bound_s: float, choices: Choices, expand: Callable[[], None] | None) -> None:
        heapq.heappush(self.queue, _Branch(bound_s, next(self.order), choices, expand))

    def _add_mesh(self, splits: list[Choices]) -> None:
        """These splits differ only in their stages and their micro-batch, and so share the largest one's sketch."""
        case = self.space.case
        batches = [int(split.get("batch") or with_choices(case, split).config.batch or 0) for split in splits]
        sketch = self.bounds.sketch(splits[0], max(batches) or None)
        least_s = self.bounds.stand_in.shared_out * sketch.pass_s / (sketch.batch * sketch.job.mesh.dp)
        for split, batch in zip(splits, batches, strict=True):
            bound_s = least_s * (1 if batch == max(batches) else TILING)
            self._push(bound_s, split, partial(self._add_split, split, max(batches) or None))

    def _add_split(self, split: Choices, sketched: int | None) -> None:
        """Bound it by the recomputation that it needs even with its state sharded and offloaded as far as can be."""
        trial = Trial(split, self.space.case.changed(**split).config, sketched, is_cut=False)
        lean = trial.adding(self.space.shardings(split, hybrid=False)[-1])
        lean = [lean, *self._offloaded(lean)][-1]
        none, *ladders = self.space.savings(1)
        fitting = [self._first_within(self.capacity, lean, none)]
        fitting = fitting if fitting[0] else [self._first_within(self.capacity, lean, one) for one in ladders]
        if times := [self.bounds.sample_s(lean.adding(one[0]), with_traffic=False) for one in fitting if one]:
            self._push(min(times), split, partial(self._add_pipelines, min(times), trial._replace(is_cut=True)))

    def _add_pipelines(self, bound_s: float, split: Trial) -> None:
        for pipeline in self.space.pipelines(split.choices, split.split.accumulation):
            self._attempt(partial(self._add_pipeline, bound_s, split.adding(pipeline)))

    def _add_pipeline(self, bound_s: float, trial: Trial) -> None:
        by_count = trial.adding({"balance_stages": False})
        if "balance_stages" not in trial.choices or self.bounds.outline(trial) != self.bounds.outline(by_count):
            bound_s = max(bound_s, self.bounds.sample_s(trial, with_traffic=False))
            self._push(bound_s, trial.choices, partial(self._add_shardings, trial))

    def _add_shardings(self, trial: Trial) -> None:
        for sharding in self.space.shardings(trial.choices):
            self._attempt(partial(self._add_sharding, trial.adding(sharding)))

    def _add_sharding(self, trial: Trial) -> None:
        """Hybrid ZeRO-1 takes more memory than the plain kind, so it is tried only where it sends in less time."""
        if "shard_gpus" in trial.choices and (hybrid := self.bounds.sharing(trial)).stage == 1:
            plain = trial._replace(choices={key: one for key, one in trial.choices.items() if key != "shard_gpus"})
            step_s = self.bounds.outline(trial).step_s * (trial.split.batch or 1) / (trial.sketched or 1)
            if self.bounds.sharing(plain).once_s - hybrid.once_s < NOT_WORTH * step_s:
                return
        self._add_layout(trial, self._savings(trial)[0], is_first=True)

    def _savings(self, trial: Trial) -> list[list[Choices]]:
        return self.space.savings(trial.split.pp * trial.value("virtual_stages"))

    def _add_layout(self, trial: Trial, ladder: list[Choices], *, is_first: bool) -> None:
        """`ladder` holds the recomputations that are left to try. After the first ladder come all the others."""
        layout = trial.adding(ladder[0])
        bound_s = self.bounds.sample_s(layout)
        self._push(bound_s, layout.choices, partial(self._fit, bound_s, trial, ladder, is_first=is_first))

    def _fit(self, bound_s: float, trial: Trial, ladder: list[Choices], *, is_first: bool) -> None:
        """A layout that does not fit goes back into the queue with more recomputation, or with offloading."""
        layout = trial.adding(ladder[0])
        needed = least = self._least_bytes(layout)
        if least <= self.capacity:
            case = with_choices(self.space.case, layout.choices)
            if refusal := refusal_of(case, layout.choices):
                raise InputError(refusal)
            if trial.sketched != trial.split.batch:
                self._add_layout(trial._replace(sketched=trial.split.batch), ladder, is_first=is_first)
                return
            if fits_safely(case):
                self._push(max(bound_s, self.bounds.with_stragglers_s(layout, case.job())), layout.choices, None)
                return
            needed = memory_of(case.job()).high
        self.too_big.append((needed, layout.choices))
        for rest in self._savings(trial)[1:] if is_first else [ladder[1:]]:
            if rest := self._first_within(self.capacity - CARRIED * (needed - least), trial, rest):
                self._add_layout(trial, rest, is_first=False)
        for offloaded in self._offloaded(trial) if is_first and "offload" not in trial.choices else ():
            self._add_layout(offloaded, ladder, is_first=True)

    def _least_bytes(self, trial: Trial) -> float:
        return self.bounds.memory(trial) if self.capacity < math.inf else 0.0

    def _first_within(self, room: float, trial: Trial, ladder: list[Choices]) -> list[Choices]:
        """Return the ladder from the first recomputation that may fit."""
        if ladder and (needed := self._least_bytes(leanest := trial.adding(ladder[-1]))) > room:
            self.too_big.append((needed + self.capacity - room, leanest.choices))
            return []
        return ladder[bisect_left(ladder[:-1], True, key=lambda one: self._least_bytes(trial.adding(one)) <= room) :]

    def _offloaded(self, trial: Trial) -> list[Trial]:
        """Return a layout with each kind of offloading that frees enough of its memory."""
        most = self._least_bytes(trial) - WORTH_OFFLOADING * self.capacity
        return [one for one in map(trial.adding, self.space.offloadings()) if self._least_bytes(one) < most]
