"""A job's step under a thousand sets of scale factors at once, interpolated between a few runs of the engine.

Jitter and bookkeeping only stretch compute, and stretching compute and transfers alike stretches the step. So all the
factors come down to one ratio, of the time that transfers take to the time that compute takes, and the engine is run
at a few values of it. Every central prediction is the engine's own; this serves fits and intervals only.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from traincast.collectives.transfer import Transfer
from traincast.engine.program import INPUT, Program, counted_tasks
from traincast.engine.scale_factors import ScaleFactors, slowest_of
from traincast.engine.simulate import simulate
from traincast.network.cluster import Load
from traincast.network.traffic import Floats
from traincast.strategies.jitter import alone_s
from traincast.strategies.job import Job
from traincast.uncertainty.factors import FIELDS, RATES, Scales, parts_of

BACKWARD_SHARE = 2 / 3  # of compute: the most that transfers can hide behind
NEGLIGIBLE = 0.005  # of a step: not worth a run

# Ratios of transfer time to compute time at which a measured job is run; closest where transfers stop being hidden.
_ALL_RATIOS = (0.04, 0.15, 0.3, 0.5, 0.75, 1.1, 1.8, 4.0, 12.0)
_FAR = 1e9
_FIELD_OF_LINK = {"nic": "network", "fabric": "network", "tcp": "tcp"}


def as_draw(scales: ScaleFactors) -> Scales:
    return {field: np.array([getattr(scales, field, 1.0)]) for field in FIELDS}


class Response:
    def __init__(self, job: Job, program: Program) -> None:
        self.job, self.program = job, program
        self.alone_s = alone_s(job) * float(job.slowdowns.max())
        self.input_s = max(sum(task.seconds for task in one.streams.get(INPUT, ())) for one in program.classes)
        self._straggling = slowest_of(max(one.waits_for for one in program.classes), program.jitter) - 1
        self._latency_s = 0.0
        sent: dict[tuple[Load, float, float], float] = defaultdict(float)
        for transfer, count in _transfers_of_a_stage(program):
            for phase in transfer.phases:
                self._latency_s += count * phase.wait_s()
                for bundle in phase.bundles:
                    sent[bundle.load, bundle.efficiency, bundle.max_rate] += count * bundle.bytes
        self._sending = [
            (size / max_rate, _seconds_by_field(load, size / efficiency))
            for (load, efficiency, max_rate), size in sent.items()
        ]
        payload_share = job.allocation.cluster.nic_link.payload_share
        self.floor_s = payload_share * max(
            (size / load.limits.get("nic", math.inf) for (load, _, _), size in sent.items()), default=0.0
        )
        self._curve: dict[float, float] = {}  # by the ratio, the step over its compute time

    @cached_property
    def run_key(self) -> str:
        """Equal for two jobs only if they are the same run."""
        program, job, busy_s = self.program, self.job, float(self.busy_s(as_draw(ScaleFactors()))[0])
        figures = " ".join(f"{one:.6g}" for one in (self.alone_s, busy_s, self.input_s, program.jitter))
        tasks = sum(len(tasks) for one in program.classes for tasks in one.streams.values())
        model = parts_of(job)["compute"]
        return f"{model} {job.ranks} {job.allocation.node_count} {job.config.overlap} {tasks} {figures}"

    def stretch(self, scales: Scales) -> Floats:
        """Return the factor on compute time."""
        slowest = 1 + self._straggling * scales["jitter"]
        return scales["compute"] * (1 + self.program.bookkeeping * scales["bookkeeping"]) * slowest

    def busy_s(self, scales: Scales) -> Floats:
        """Return the time of all transfers, one after another."""
        total = self._latency_s * scales["latency"]
        for least_s, by_field in self._sending:
            seconds: Floats | float = least_s
            for field, nominal_s in by_field.items():
                seconds = np.maximum(seconds, nominal_s / scales[field])
            total = total + seconds
        return total

    def ratio(self, scales: Scales) -> Floats:
        return self.busy_s(scales) / (self.alone_s * self.stretch(scales))

    def at_ratio(self, centre: ScaleFactors, ratio: float) -> ScaleFactors:
        """Return `centre` with its transfers made slower or faster, by as much as gives about this ratio."""
        own = float(self.ratio(as_draw(centre))[0])
        return slower_transfers(centre, ratio / own) if own else centre

    def add_run(self, scales: ScaleFactors, step_s: float | None = None) -> None:
        """Add a point to the curve. The loader, which no factor scales, is left out of it."""
        if self.input_s or step_s is None:
            step_s = simulate(_without_input(self.program) if self.input_s else self.program, scales, rough=True).step_s
        draw = as_draw(scales)
        self._curve[round(float(self.ratio(draw)[0]), 9)] = step_s / self.alone_s / float(self.stretch(draw)[0])

    def cover_all(self) -> "Response":
        return self._cover(_ALL_RATIOS)

    def cover_near(self) -> "Response":
        """Three runs are enough where nothing can tell slow transfers from slow compute."""
        own = float(self.ratio(as_draw(ScaleFactors()))[0])
        return self._cover([own / 2, own, 3 * own])

    def _cover(self, ratios: Iterable[float]) -> "Response":
        for scales in dict.fromkeys(self.at_ratio(ScaleFactors(), ratio) for ratio in ratios):
            self.add_run(scales)
        return self

    def cover(self, centre: ScaleFactors, step_s: float, ratios: Iterable[float]) -> "Response":
        """Run the engine at those ratios at which the step can differ from the centre's, which takes `step_s`."""
        self.add_run(centre, step_s)
        ((own, length),) = self._curve.items()
        for ratio in ratios:
            # A step rises no faster than its transfers. Below the centre, the curve's slope above it often serves.
            most = ratio - own if ratio > own else min(own - ratio, length - 1) / 4
            if most > NEGLIGIBLE * length:
                self.add_run(self.at_ratio(centre, ratio))
        return self

    @cached_property
    def _knots(self) -> tuple[Floats, Floats]:
        """Beyond its ends, the curve goes straight on, though never to a step shorter than its compute."""
        ratios, lengths = np.array(sorted(self._curve.items())).T
        if len(ratios) == 1:
            return ratios, lengths
        first, last = (np.diff(lengths) / np.diff(ratios)).clip(1e-9)[[0, -1]]
        back = min(ratios[0], max(0.0, lengths[0] - 1) / first)
        return (
            np.array([ratios[0] - back, *ratios, ratios[-1] + _FAR]),
            np.array([lengths[0] - back * first, *lengths, lengths[-1] + _FAR * last]),
        )

    def step_s(self, scales: Scales) -> Floats:
        compute_s = self.alone_s * self.stretch(scales)
        ratio = self.busy_s(scales) / compute_s
        length = np.interp(ratio, *self._knots)
        return np.maximum(self.input_s, compute_s * (length + _unhidden(ratio, length, scales["overlap"])))

    def unhidden_s(self, scales: Scales, step_s: float) -> float:
        """Return what imperfect overlap adds to a step that the engine gave for this one draw."""
        compute_s = self.alone_s * self.stretch(scales)
        return float((compute_s * _unhidden(self.ratio(scales), step_s / compute_s, scales["overlap"]))[0])

    def lost_share(self, compute: float, step_s: float) -> float:
        """Return the share of a step that one device alone would not take."""
        return max(0.0, 1 - max(self.input_s, compute * self.alone_s) / step_s)


def slower_transfers(scales: ScaleFactors, times: float) -> ScaleFactors:
    return replace(scales, latency=scales.latency * times, **{rate: getattr(scales, rate) / times for rate in RATES})


def _unhidden(ratio: Floats, length: Floats, overlap: Floats) -> Floats:
    hidden: Floats = (ratio - (length - 1)).clip(0.0, BACKWARD_SHARE)
    return hidden * (1 - 1 / overlap)


def _transfers_of_a_stage(program: Program) -> list[tuple[Transfer, float]]:
    """Return each transfer, and how often the average pipeline stage waits for it in a step."""
    distinct = {id(one.streams): one.streams for one in program.classes}.values()
    tasks = (counted for streams in distinct for counted in counted_tasks(streams, 1 / program.stages))
    return [(task.transfer, count) for task, count in tasks if task.transfer]


def _seconds_by_field(load: Load, size: float) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for kind, rate in load.limits.items():
        field = _FIELD_OF_LINK.get(kind, "node")
        seconds[field] = max(seconds.get(field, 0.0), size / rate)
    return seconds


def _without_input(program: Program) -> Program:
    instant = {
        id(one.streams): {**one.streams, INPUT: tuple(replace(task, seconds=0.0) for task in one.streams[INPUT])}
        for one in program.classes
        if INPUT in one.streams
    }
    classes = tuple(replace(one, streams=instant.get(id(one.streams), one.streams)) for one in program.classes)
    return replace(program, classes=classes)
