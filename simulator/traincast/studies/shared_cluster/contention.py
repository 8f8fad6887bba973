"""Jobs on separate nodes of one cluster, and what sharing the links between switches does to their steps.

Two jobs slow each other only where they send at the same moment, so the result depends on how their steps line up.
Real jobs drift through all alignments; here a few evenly staggered starts are simulated, and their speeds averaged.
Sharing is max-min fair for each flow. Congestion that spreads upstream, and loss, are not modelled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import connected_components

from traincast.engine.program import Program
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import DRIFTING_STEPS, MAX_LEAD, simulate, simulate_together
from traincast.errors import InputError
from traincast.network.traffic import Floats
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.posterior import Uncertainty, prior
from traincast.units import format_seconds

MAX_STEP_RATIO = 1000  # the faster job must be simulated for as long as the slower one's steps take
NEGLIGIBLE_DELAY = 0.005  # of a step, on one link
MAX_SCREENED = 10  # jobs on a link; every combination of them is weighed

Flags = np.typing.NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Tenant:
    job: Job
    _steps: dict[ScaleFactors, float] = field(default_factory=dict, repr=False)

    @cached_property
    def program(self) -> Program:
        return build_program(self.job, fold=False)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        return prior(self.job)

    @property
    def alone_s(self) -> float:
        return self.step_s(self.uncertainty.centre)

    def step_s(self, scales: ScaleFactors) -> float:
        """Return its step with the cluster to itself."""
        if scales not in self._steps:
            self._steps[scales] = float(simulate(self.program, scales).step_s)
        return self._steps[scales]

    @property
    def samples_per_step(self) -> int:
        """Zero where the batch is not known."""
        return self.program.samples or 0

    @cached_property
    def sent(self) -> Floats:
        """Bytes a step, on each link between switches."""
        bundles = (bundle for one in self.program.transfers() for phase in one.phases for bundle in phase.bundles)
        return sum((bundle.bytes * bundle.load.fabric for bundle in bundles), self._no_load)

    @cached_property
    def peak(self) -> Floats:
        """The most bytes a second that it can put on each link between switches. A stream runs a phase at a time."""
        peak = self._no_load
        for tasks in dict.fromkeys(tasks for one in self.program.classes for tasks in one.streams.values()):
            phases = (phase for task in tasks if task.transfer for phase in task.transfer.phases)
            most = self._no_load
            for loads in dict.fromkeys(tuple(bundle.load for bundle in phase.bundles) for phase in phases):
                most = np.maximum(most, sum(load.fabric * load.rate for load in loads if load.fabric.any()))
            peak = peak + most
        return peak

    @property
    def _no_load(self) -> Floats:
        return np.zeros(len(self.job.allocation.cluster.fabric.capacity))


def contested(peaks: Floats, capacity: Floats) -> Flags:
    """Return, for each job and link, whether the job is one of several that can together ask too much of the link."""
    uses: Flags = peaks > 0
    overloaded: Flags = (uses.sum(axis=0) > 1) & (peaks.sum(axis=0) > capacity * (1 + 1e-9))
    return uses & overloaded


def costly(peaks: Floats, means: Floats, capacity: Floats) -> Flags:
    """Return `contested`, less the links overloaded too seldom, or too slightly, to be worth simulating.

    Each job is taken to send at its peak for the share of the time that its mean rate needs, independently of the
    others, and all the delay to its transfers is counted as if none could hide behind compute.
    """
    links = contested(peaks, capacity)
    for link in np.flatnonzero(links.any(axis=0)).tolist():
        users = np.flatnonzero(links[:, link]).tolist()
        if len(users) <= MAX_SCREENED:
            peak = peaks[users, link]
            duty = np.minimum(1.0, means[users, link] / peak)
            sending = np.arange(2 ** len(users))[:, None] >> np.arange(len(users)) & 1
            chance = np.where(sending, duty, 1 - duty).prod(axis=1)
            excess = np.maximum(0.0, sending @ peak / capacity[link] - 1)
            links[:, link] &= ((chance * excess) @ sending).max() >= NEGLIGIBLE_DELAY
    return links


def rivals(links: Flags) -> list[list[int]]:
    """Return the groups of two or more jobs that are joined by these links. All others run as if alone."""
    if not links.any():
        return []
    labels = connected_components(links @ links.T, directed=False)[1]
    return [np.flatnonzero(labels == label).tolist() for label in np.flatnonzero(np.bincount(labels) > 1)]


def staggered(jobs: int, starts: int) -> Floats:
    """Return, for each start and job, the share of its step by which the job starts late. The first is never late."""
    shares, random = (np.arange(starts) + 0.5) / starts, np.random.default_rng(0)
    if starts == 1:
        return np.arange(jobs)[None] * (5**0.5 - 1) / 2 % 1  # multiples of the golden ratio keep apart
    return np.array([np.zeros(starts), *(random.permutation(shares) for _ in range(jobs - 1))]).T


def slowdowns(tenants: Sequence[Tenant], lateness: Floats, scales: ScaleFactors, steps: int = DRIFTING_STEPS) -> Floats:
    """Return each job's step among the others over its step alone, for each row of `lateness`.

    Raises InputError if their steps are too unlike.
    """
    fastest, *_, slowest = sorted(tenants, key=lambda one: one.alone_s)
    if (ratio := slowest.alone_s / fastest.alone_s) > MAX_STEP_RATIO:
        both = " and ".join(f"{one.job.workload.name} ({format_seconds(one.alone_s)})" for one in (fastest, slowest))
        raise InputError(f"{both} share links, and their steps differ by more than the limit of {MAX_STEP_RATIO} times")
    steps = max(steps, math.ceil(steps * ratio / MAX_LEAD))  # or the faster job would stop before the slower
    alone_s = [one.step_s(scales) for one in tenants]
    runs = (
        [_delayed(one.program, late_s) for one, late_s in zip(tenants, row, strict=True)]
        for row in (lateness * alone_s).tolist()
    )
    together_s = [[one.step_s for one in simulate_together(run, scales, steps=steps)] for run in runs]
    return np.asarray(np.maximum(1.0, np.array(together_s) / alone_s), dtype=np.float64)


def _delayed(program: Program, by_s: float) -> Program:
    return replace(program, classes=tuple(replace(one, start_s=one.start_s + by_s) for one in program.classes))
