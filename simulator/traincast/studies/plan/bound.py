"""Lower bounds on a layout's step and memory, from its sketch. They tell a search what it need not build.

The step counts the passes' kernels and their launches, the filling and draining of a pipeline, and transfers as if each
had the links to itself. All that it leaves out (the optimiser, contention, jitter) can only
lengthen a step. Memory counts the state and the saved activations of a few stages, and the weights that stay gathered.
"""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from traincast.collectives.mesh import Stride
from traincast.config.resolve import JobConfig
from traincast.config.settings import ABOUT
from traincast.devices.op import Operation
from traincast.engine.scale_factors import ScaleFactors, slowest_of
from traincast.fitted import FITTED
from traincast.network.traffic import Floats
from traincast.predict.case import Case
from traincast.strategies.across_sites import least_crossing_s, placement
from traincast.strategies.build import bookkeeping_of, strategy_of
from traincast.strategies.chunks import cuts_among
from traincast.strategies.jitter import jitter_of
from traincast.strategies.job import Job
from traincast.strategies.long_pipelines import passes_of
from traincast.strategies.memory import Memory, outside_bytes
from traincast.strategies.offload import update_rate
from traincast.strategies.schedules.schedule import Pipeline, Schedule
from traincast.strategies.schedules.table import SCHEDULES
from traincast.studies.plan.sketch import Sketch, alone_s
from traincast.studies.plan.stand_in import stand_in
from traincast.studies.sweeps.choices import Choices, with_choices
from traincast.units import GIB

# A sample may take this share of its time in a larger micro-batch, whose products' tiles fill the GPU less evenly.
TILING = 0.98
# A stage may need this share of the memory that is worked out for it from the whole model's mix of dense and experts.
UNEVEN_SHARDS = 0.995

_SKETCHED = ("tp", "cp", "ep", "ep_dispatch", "cp_method", "loss", "cuda_graphs")
_CUT = ("schedule", "virtual_stages", "embedding_slots", "balance_stages")
_OUTLINED = (*_SKETCHED, *_CUT, "pp", "batch", "global_batch")
_SHARED = ("tp", "cp", "ep", "pp", "strategy", "zero_stage", "shard_gpus")
_NO_PIPELINE = {key: None for key, about in ABOUT.items() if about.topic == "Pipelines"} | {
    "global_batch": None,
    "accumulation": 1,
    "recompute_share": None,
    "offload": None,
}


class Trial(NamedTuple):
    """A layout, as far as it is decided. Resolving each would take longer than bounding it."""

    choices: Choices
    split: JobConfig  # with only the mesh, the kernels and the micro-batch chosen
    sketched: int | None  # the micro-batch from whose sketch its figures are scaled: its own, or a larger one
    is_cut: bool = True  # into chunks; until then its stages are taken to be equal

    def value(self, key: str) -> Any:
        return self.choices[key] if key in self.choices else getattr(self.split, key)

    def adding(self, choices: Choices) -> "Trial":
        return Trial({**self.choices, **choices}, self.split, self.sketched, self.is_cut)

    def chosen(self, keys: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(map(self.choices.get, keys))


class Sharing(NamedTuple):
    """How long a stage's data-parallel collectives take, each alone; and the share of the state that a GPU keeps."""

    config: JobConfig
    gather_s: float = 0.0
    regather_s: float = 0.0
    reduce_s: float = 0.0
    replicas_s: float = 0.0  # the all-reduce among copies of the same shard
    share: float = 1.0
    slowdown: float = 0.0  # of compute beside them
    gathered_ratio: float = 0.0  # the whole gathered weights, to the trained weights as they are stored
    reduced_ratio: float = 0.0  # and the whole gradients as they are sent
    outside: float = 0.0  # bytes of the context and the communicators

    @property
    def stage(self) -> int:
        return self.config.sharded_stage

    @property
    def once_s(self) -> float:
        return self.gather_s + self.reduce_s + self.replicas_s


class _Stage(NamedTuple):
    trained: float
    frozen: float
    saved: float  # by the passes that wait for backward
    working: float


class Outline(NamedTuple):
    """A sketch cut into a pipeline's chunks, for all the micro-batches of a step. Sizes are at the sketch's batch."""

    sketch: Sketch
    step_s: float
    stages: tuple[_Stage, ...]  # the first, the one with most weights, and that of the head
    # The chunk that begins and ends the step: its share of the trained weights, and its forward and backward times.
    first: tuple[float, float, float] = (0.0, 0.0, 0.0)


class Bounds:
    """For the layouts of one case. Methods raise InputError if the model or the GPUs cannot be split so."""

    def __init__(self, case: Case, scales: ScaleFactors) -> None:
        self.stand_in = stand_in(case, scales)
        self.case, self.scales = self.stand_in.case, self.stand_in.scales
        self._sketches: dict[Hashable, Sketch] = {}
        self._outlines: dict[Hashable, Outline] = {}
        self._sharings: dict[Hashable, Sharing] = {}
        self._sends: dict[Hashable, Floats] = {}
        # FSDP casts no weights, so it takes the least time and activations.
        shards = case.architecture and "strategy" not in case.settings.stated
        self._unpiped = self.case.changed(**_NO_PIPELINE, **({"strategy": "fsdp"} if shards else {}))

    def sketch(self, choices: Choices, batch: int | None, recompute: str = "none") -> Sketch:
        if (key := (batch, recompute, *map(choices.get, _SKETCHED))) not in self._sketches:
            own = {key: choices[key] for key in _SKETCHED if key in choices}
            case = self._unpiped.changed(**own, batch=batch, recompute=recompute if self.case.architecture else None)
            self._sketches[key] = Sketch(case, self.scales)
        return self._sketches[key]

    def outline(self, trial: Trial, recompute: str = "none") -> Outline:
        sketch, split = self.sketch(trial.choices, trial.sketched, recompute), trial.split
        if (key := (sketch, split.pp, split.accumulation, trial.is_cut, *trial.chosen(_CUT))) not in self._outlines:
            if split.pp == 1 or not trial.is_cut or self.stand_in.balanced:
                self._outlines[key] = _even_outline(sketch, split)
            else:
                config = self.case.changed(
                    **{key: trial.choices[key] for key in _OUTLINED if key in trial.choices}
                ).config
                self._outlines[key] = _outline(
                    sketch, config, self._send_s(sketch, config), self.stand_in.of_stages(config.pp)
                )
        return self._outlines[key]

    def _send_s(self, sketch: Sketch, config: JobConfig) -> Floats:
        """Return the time for a byte from each stage to the next."""
        job = _placed(sketch, config)
        if (key := (config.pp, job.allocation)) not in self._sends:
            pairs = (job.between_stages(at, (at + 1) % config.pp) for at in range(config.pp))
            busy = (pair.collective("send-receive", GIB).link_seconds() for pair in pairs)
            slowest = [max(one[kind] / self.scales.bandwidth(kind) for kind in one) if one else 0.0 for one in busy]
            self._sends[key] = np.array(slowest) / GIB
        return self._sends[key]

    def sharing(self, trial: Trial) -> Sharing:
        if (key := trial.chosen(_SHARED)) not in self._sharings:
            sketch, config = self.sketch(trial.choices, trial.sketched), with_choices(self.case, trial.choices).config
            job = Job(sketch.workload, config, sketch.job.allocation)
            known = config.strategy in ("ddp", "fsdp") and job.mesh.stride("dp").size > 1
            self._sharings[key] = _sharing(sketch, job, self.scales) if known else Sharing(config)
            self._sharings[key] = self._sharings[key]._replace(outside=outside_bytes(job))
        return self._sharings[key]

    def _mix(self, trial: Trial) -> list[tuple[Outline, float]]:
        """Return the outlines of a layout's layers, and the share of each. Some layers may be recomputed."""
        if (recompute := trial.value("recompute")) != "full" or (share := trial.value("recompute_share")) == 1:
            return [(self.outline(trial, recompute), 1.0)]
        return [(self.outline(trial), 1 - share), (self.outline(trial, "full"), share)]

    def sample_s(self, trial: Trial, *, with_traffic: bool = True, stretch: float = 1.0) -> float:
        """Return no more than the step takes, over its samples."""
        mix, split = self._mix(trial), trial.split
        sketch, passes = mix[0][0].sketch, split.accumulation
        batch = split.batch or sketch.batch
        scale = stretch if batch == sketch.batch else TILING * batch / sketch.batch
        if self.stand_in.balanced or (split.pp > 1 and not trial.is_cut):
            scale *= self.stand_in.shared_out
        step_s = scale * sum(outline.step_s * part for outline, part in mix)
        if with_traffic and split.pp > 1:
            sharing, (share, forward_s, backward_s) = self.sharing(trial), mix[-1][0].first
            step_s += max(0.0, sharing.gather_s * share * split.pp - scale * forward_s)
            step_s += max(0.0, sharing.reduce_s * share * split.pp - scale * backward_s)
            step_s = max(step_s, sharing.gather_s + sharing.reduce_s)  # the fullest stage has at least the mean
            if len(sketch.job.allocation.site_edges) > 2:
                job = _placed(sketch, with_choices(self.case, trial.choices).config)
                sent = sum(count * sum(unit.reduced_bytes(job.config).values()) for unit, count in sketch.units)
                step_s = max(step_s, least_crossing_s(job, sent) / self.scales.network)
        elif with_traffic:
            forward_s, backward_s = (scale * sum(one.sketch.both_s[at] * part for one, part in mix) for at in (0, 1))
            step_s = max(step_s, _with_traffic_s(forward_s, backward_s, passes, self.sharing(trial), sketch.busy_share))
        if with_traffic:
            step_s += (
                self.stand_in.shared_out * _update_s(sketch, self.sharing(trial), trial.value("offload")) / split.pp
            )
        return step_s * split.pp / (sketch.job.mesh.dp * passes * batch)

    def with_stragglers_s(self, trial: Trial, job: Job) -> float:
        """Return a bound on a sample's time that counts the job's jitter and bookkeeping, which stretch its kernels."""
        if job.parts or not job.workload.model:
            return 0.0
        stretch = 1 + bookkeeping_of(job, strategy_of(job)) * self.scales.bookkeeping
        stretch *= slowest_of(job.ranks, jitter_of(job) * self.scales.jitter)
        busy_share = min(outline.sketch.busy_share for outline, _ in self._mix(trial))
        return self.sample_s(trial, stretch=1 + (stretch - 1) * busy_share)

    def memory(self, trial: Trial) -> float:
        """Return no more than the high end of what the fullest GPU needs."""
        mix, sharing, offload = self._mix(trial), self.sharing(trial), trial.value("offload")
        sketch, stage, share = mix[0][0].sketch, sharing.stage, sharing.share
        weights = share if stage == 3 or (stage == 2 and not trial.split.trainer.deepspeed) else 1.0
        gradients, optimizer = sketch.gradient_ratio * (share if stage > 1 else 1.0), sketch.optimizer_ratio * share
        if offload in ("optimizer", "parameters"):
            optimizer, gradients, weights = 0.0, gradients * (stage < 2), weights * (offload == "optimizer")
        is_fsdp = stage > 1 and not trial.split.trainer.deepspeed
        if is_fsdp and trial.split.accumulation > 1 and not sharing.config.reduce_each_pass:
            gradients = sharing.reduced_ratio  # they add up unsharded
        stays_gathered = sharing.gathered_ratio * (is_fsdp and (trial.split.pp > 1 or stage == 2))
        keeps_gradients = trial.split.accumulation > 1 or trial.split.flat_buffers
        scale, most = (trial.split.batch or sketch.batch) / sketch.batch, (0.0, 0.0, 0.0, 0.0)
        for at, own in enumerate(mix[0][0].stages):
            saved = 0.0 if offload == "activations" else sum(one.stages[at].saved * part for one, part in mix)
            passing = scale * (saved + min(own.working, mix[-1][0].stages[at].working))
            passing += own.trained * stays_gathered
            held = own.trained * gradients
            passing = held + passing if keeps_gradients else max(held, passing)
            most = max(most, ((own.trained + own.frozen) * weights, 0.0, own.trained * optimizer, passing), key=sum)
        moving = most[3] - max(own.trained for own in mix[0][0].stages) * gradients  # gradients may have their buffers
        return (
            UNEVEN_SHARDS * Memory(*most, slack=FITTED["memory/slack"] * max(0.0, moving), outside=sharing.outside).high
        )


def _update_s(sketch: Sketch, sharing: Sharing, offload: str) -> float:
    """Return the time of the update, if the CPU makes it. On the GPU it is short."""
    if offload not in ("optimizer", "parameters") or not sketch.workload.blocks:
        return 0.0
    traffic = sketch.bytes[:, 0].sum() * sharing.share * (2 * sketch.optimizer_ratio + 2 + sketch.gradient_ratio)
    return float(traffic) * sketch.scales.compute / update_rate(sketch.job.allocation)


def _placed(sketch: Sketch, config: JobConfig) -> Job:
    job = Job(sketch.workload, config, sketch.job.allocation)
    if config.pp == 1 or len(job.allocation.site_edges) == 2:
        return job
    sent = sketch.workload.blocks[0].output_bytes * (config.batch or sketch.batch) / sketch.batch
    return placement(job, sent, sketch.gradient_ratio * float(sketch.bytes[:, 0].sum()))


def _with_traffic_s(forward_s: float, backward_s: float, passes: int, sharing: Sharing, busy_share: float) -> float:
    """Each pass takes as long as the collectives that it waits for, or as its compute, which they slow."""
    config, stage = sharing.config, sharing.stage
    gathers = passes if stage == 3 or (config.gather_in_forward and config.gather_each_pass) else 1
    reduces = passes if stage and config.reduce_each_pass else 1
    again_s = sharing.regather_s * (stage == 3)
    lost = busy_share * sharing.slowdown / (1 + sharing.slowdown)

    def pass_s(compute_s: float, traffic_s: float) -> float:
        return max(compute_s + lost * traffic_s, traffic_s)

    forwards_s = gathers * pass_s(forward_s, sharing.gather_s) + (passes - gathers) * forward_s
    earlier_s = (reduces - 1) * pass_s(backward_s, again_s + sharing.reduce_s)
    earlier_s += (passes - reduces) * pass_s(backward_s, again_s)
    return forwards_s + earlier_s + pass_s(backward_s, max(again_s + sharing.reduce_s, sharing.replicas_s))


def _even_outline(sketch: Sketch, split: JobConfig) -> Outline:
    """However a pipeline is cut, its mean stage holds the activations of half as many micro-batches as stages."""
    stages, microbatches, step_s = split.pp, split.accumulation, sketch.pass_s * split.accumulation / split.pp
    if not sketch.workload.blocks:
        return Outline(sketch, step_s, ())
    trained, frozen, saved, _ = (sketch.bytes.sum(axis=0) / stages).tolist()
    if stages == 1:
        return Outline(sketch, step_s, (_Stage(trained, frozen, saved, sketch.bytes[-1, 3]),))
    saved = sketch.bytes[:-1, 2].sum() / stages * min(microbatches, stages / 2)
    return Outline(sketch, step_s, (_Stage(trained, frozen, saved, 0.0),))


def _outline(sketch: Sketch, config: JobConfig, byte_s: Floats, paces: Floats) -> Outline:
    stages, virtual, microbatches = pipeline = Pipeline(config.pp, config.virtual_stages, config.accumulation)
    schedule = SCHEDULES[config.schedule]
    owners = np.array([schedule.stage_of(chunk, stages) for chunk in range(stages * virtual)])
    firsts = [0, *cuts_among(sketch.workload.name, sketch.is_layer, sketch.kernel_s.sum(axis=1), len(owners), config)]
    passes = np.maximum(np.add.reduceat(sketch.device_s, firsts), np.add.reduceat(sketch.host_s, firsts))
    passes *= paces[owners, None]
    first_s, around = passes[0].tolist(), passes[: stages - 1].copy()
    neighbours = np.where(abs(np.diff(owners)) == 1, np.minimum(owners[1:], owners[:-1]), stages - 1)
    sends_s = byte_s[neighbours] * (np.diff(owners) != 0) * sketch.workload.blocks[0].output_bytes
    if not config.pp_overlap:
        passes[:-1, 0] += sends_s
        passes[1:, 1] += sends_s
    work_s = microbatches * np.bincount(owners, passes.sum(axis=1))
    if schedule.flushes:
        # Stage s holds chunk s. It starts after the chunks before it have run forward, and they end after it.
        around[:, 0] += sends_s[: stages - 1]
        around[1:, 1] += sends_s[: stages - 2]
        work_s[1:] += around[:, : 1 if config.splits_backward else 2].sum(axis=1).cumsum()
    step_s = max(work_s.max(), microbatches * np.bincount(neighbours, sends_s).max())
    sizes = np.add.reduceat(sketch.bytes, firsts)
    ends = []
    working = float(sketch.bytes[sketch.is_layer, 3].min())
    heaviest = int(np.bincount(owners, sizes[:, :2].sum(axis=1)).argmax())
    for stage in (0, heaviest):  # early stages run forward for longest before any backward pass
        trained, frozen, _, _ = sizes[owners == stage].sum(axis=0).tolist()
        few = min(microbatches, 2 * stages) if virtual == 1 or microbatches % stages == 0 else microbatches
        held = _first_forwards(schedule, pipeline._replace(microbatches=few), stage)
        saved = sum(sizes[chunk, 2] * count for chunk, count in held.items())
        if len(owners) - 1 in held:  # the head's are freed before any layer works
            saved -= sketch.bytes[-1, 2]
        ends.append(_Stage(trained, frozen, saved, working))
    trained, frozen, saved, _ = sizes[owners == owners[-1]].sum(axis=0).tolist()
    ends.append(_Stage(trained, frozen, saved, sketch.bytes[-1, 3]))
    share = sizes[0, 0] / (sizes[:, 0].sum() or 1) if schedule.flushes and not config.splits_backward else 0.0
    return Outline(sketch, float(step_s), tuple(ends), (share, first_s[0], first_s[1]))


@lru_cache(maxsize=1024)
def _first_forwards(schedule: Schedule, pipeline: Pipeline, stage: int) -> Counter[int]:
    """Return how often a stage runs each chunk forward before its first backward pass."""
    passes = passes_of(schedule, pipeline, stage)
    return Counter(one.chunk for one in takewhile(lambda one: one.kind == "forward", passes))


def _sharing(sketch: Sketch, job: Job, scales: ScaleFactors) -> Sharing:
    """Plain data parallelism's buckets are taken as one message, which is no slower."""
    config, sharded = job.config, job.config.strategy == "fsdp"

    def seconds(group: Stride, operation: Operation, size: float) -> float:
        if not size or group.size == 1:
            return 0.0
        return alone_s(job.communicator(group, 0).collective(operation, size), scales) / job.mesh.pp

    if not sharded:
        sizes: Counter[Stride] = Counter()
        for unit, count in sketch.units:
            for axis, size in unit.reduced_bytes(config).items():
                sizes[job.mesh.stride(axis)] += round(count * size)
        return Sharing(config, reduce_s=sum(seconds(group, "all-reduce", size) for group, size in sizes.items()))
    gather_s = regather_s = reduce_s = replicas_s = kept = whole = 0.0
    for unit, count in sketch.units:
        for axis, size in unit.reduced_bytes(config).items():
            shards, replicas = job.shard_groups[axis]
            frozen = unit.frozen_bytes if axis == "dp" and config.zero_stage == 3 else 0.0
            own_s = count * seconds(shards, "all-gather", unit.weights[axis] + frozen)
            gather_s, regather_s = gather_s + own_s, regather_s + own_s * unit.regathered_share
            reduce_s += count * seconds(shards, "reduce-scatter", size)
            replicas_s += count * seconds(replicas, "all-reduce", size / shards.size)
            kept, whole = kept + count * unit.weights[axis] / shards.size, whole + count * unit.weights[axis]
    slowdown = 0.0
    if sketch.workload.model and not config.overlap_slowdown:
        slowdown = (
            job.communicator(job.shard_groups["dp"][0], 0).collective("all-gather", GIB).slowdown * scales.slowdown
        )
    sent = sum(count * sum(unit.reduced_bytes(config).values()) for unit, count in sketch.units)
    trained = float(sketch.bytes[:, 0].sum()) if sketch.workload.blocks else 0.0
    ratios = (whole / trained, sent / trained) if trained else (0.0, 0.0)
    return Sharing(config, gather_s, regather_s, reduce_s, replicas_s, kept / (whole or 1), slowdown, *ratios)
