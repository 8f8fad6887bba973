"""A lower bound on a job's step, which tells a search what it need not simulate.

It counts the passes' kernels and their launches, the filling and draining of a pipeline, and the exchanges of a split
or sharded model as if each had the links to itself. All that it leaves out (sends between stages, the last gradients'
traffic, the optimiser, contention, jitter) can only lengthen a step.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from traincast.collectives.transfer import Transfer
from traincast.config.resolve import JobConfig
from traincast.devices.op import Axis, Operation
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import transfer_s
from traincast.network.traffic import Floats
from traincast.strategies.build import bookkeeping_of, strategy_of
from traincast.strategies.fsdp_units import units_of
from traincast.strategies.job import Job
from traincast.workloads.workload import Exchange, Workload

_Collective = tuple[Axis, Operation, int]


@dataclass(frozen=True)
class _BlockTimes:
    """A row for each block; columns for forward, backward, and the weights' gradients where they are put off."""

    device_s: Floats  # with its waits for exchanges
    host_s: Floats


class _Model:
    """One way to split the model. Its blocks' times are kept for each speed of its exchanges."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.issued: dict[int, list[Exchange]] = defaultdict(list)
        for exchange in workload.exchanges:
            self.issued[exchange.issued_after].append(exchange)
        self.collectives = list({(one.axis, one.operation, one.bytes): None for one in workload.exchanges})
        self.known: dict[object, _BlockTimes] = {}

    def times(self, job: Job, scale: float, seconds: Mapping[_Collective, float]) -> _BlockTimes:
        split, ops = job.config.splits_backward, self.workload.ops
        if (key := (split, scale, *seconds.values())) not in self.known:
            spans = [(one.forward, one.backward, one.weight_ops * split) for one in self.workload.blocks]
            alike: dict[object, list[tuple[float, float]]] = {}
            rows = []
            for forward, (start, end), late in spans or [(job.chunks[0].forward, job.chunks[0].backward, 0)]:
                # A counted model's like layers share their operations.
                kind = (id(ops[forward[0]]), id(ops[end - 1]), end - start) if self.workload.model else start
                if kind not in alike:
                    ranges = forward, (start, end - late), (end - late, end)
                    alike[kind] = [self._pass_s(*span, scale, seconds) for span in ranges]
                rows.append(alike[kind])
            self.known[key] = _BlockTimes(*np.array(rows).transpose(2, 0, 1))
        return self.known[key]

    def _pass_s(self, start: int, end: int, scale: float, seconds: Mapping[_Collective, float]) -> tuple[float, float]:
        ops, now_s, arrivals = self.workload.ops, 0.0, dict[int, float]()
        for at in range(start, end):
            now_s = max(now_s, arrivals.get(at, 0.0)) + ops[at].seconds * scale
            for one in self.issued.get(at, ()):
                arrived_s = now_s + seconds[one.axis, one.operation, one.bytes]
                arrivals[one.awaited_before] = max(arrivals.get(one.awaited_before, 0.0), arrived_s)
        return max(now_s, arrivals.get(end, 0.0)), sum(op.launch_s for op in ops[start:end]) * scale


class StepBounds:
    """Three bounds, each at least as high as the one before, for jobs on one allocation."""

    def __init__(self) -> None:
        self._models: dict[int, _Model] = {}  # each holds its workload, so the id stays that workload's
        self._alone_s = cache(lambda transfer, scales: transfer_s(transfer, scales=scales)[0])

    def of_split(self, job: Job, scales: ScaleFactors) -> float:
        """It holds for any schedule and strategy, and any further recomputation."""
        times, (stages, _, microbatches) = self._times(job, scales), job.pipeline
        return float(max(times.device_s.sum(), times.host_s.sum())) * microbatches / stages

    def of_pipeline(self, job: Job, scales: ScaleFactors) -> float:
        """It holds for any strategy, and any further recomputation."""
        stages, _, microbatches = job.pipeline
        if stages == 1:
            return self.of_split(job, scales)
        times = self._times(job, scales)
        firsts = np.cumsum([0, *(len(chunk.blocks) for chunk in job.chunks[:-1])])
        passes = np.maximum(np.add.reduceat(times.device_s, firsts), np.add.reduceat(times.host_s, firsts))
        work_s = microbatches * np.bincount([chunk.stage for chunk in job.chunks], passes.sum(axis=1))
        if not job.schedule.flushes:
            return float(work_s.max())
        # Stage s holds chunk s. It starts after the chunks before it have run forward, and they end after it.
        around = passes[: stages - 1, : 1 if job.config.splits_backward else 2].sum(axis=1)
        return float((work_s + np.cumsum([0.0, *around])).max())

    def of_job(self, job: Job, scales: ScaleFactors) -> float:
        bookkeeping = bookkeeping_of(job, strategy_of(job)) * scales.bookkeeping
        stretched, settings = replace(scales, compute=scales.compute * (1 + bookkeeping)), job.config
        bound_s = self.of_pipeline(job, stretched)
        each_pass = settings.strategy == "fsdp" and settings.zero_stage > 1 and settings.reduce_each_pass
        if not each_pass or job.pipeline.stages > 1 or job.mesh.stride("dp").size == 1:
            return bound_s
        forward_s, backward_s, _ = self._times(job, stretched).device_s.sum(axis=0).tolist()
        gathers_s, later_s = self._sharding_s(job, settings, scales)
        pass_s = max(forward_s, gathers_s) + max(backward_s, later_s)
        return max(bound_s, float(pass_s) * job.pipeline.microbatches)

    def _sharding_s(self, job: Job, settings: JobConfig, scales: ScaleFactors) -> tuple[float, float]:
        """Return how long forward gathers the weights for, and how long backward gathers and reduces for."""
        groups = {axis: shards for axis, (shards, _) in job.shard_groups.items()}

        @cache
        def seconds(axis: Axis, operation: Operation, size: float) -> float:
            return self._alone_s(job.communicator(groups[axis], 0).collective(operation, size), scales) if size else 0.0

        gathers_s = later_s = 0.0
        for unit in units_of(job.workload, job.chunks[0], settings):
            for axis, size in unit.reduced_bytes(settings).items():
                later_s += seconds(axis, "reduce-scatter", size)
                if settings.zero_stage == 3:
                    frozen = unit.frozen_bytes if axis == "dp" else 0.0
                    gathers_s += seconds(axis, "all-gather", unit.weights[axis] + frozen)
                    later_s += seconds(axis, "all-gather", (unit.weights[axis] + frozen) * unit.regathered_share)
        return gathers_s, later_s

    def _times(self, job: Job, scales: ScaleFactors) -> _BlockTimes:
        if not (model := self._models.get(id(job.workload))):
            model = self._models[id(job.workload)] = _Model(job.workload)
        seconds = {}
        for axis, operation, size in model.collectives:
            transfer = job.communicator(job.mesh.stride(axis), 0).collective(operation, size)
            alike = _alike_on_all_stages(job, transfer)
            seconds[axis, operation, size] = self._alone_s(transfer, replace(scales, compute=1.0)) if alike else 0.0
        return model.times(job, scales.compute, seconds)


def _alike_on_all_stages(job: Job, transfer: Transfer) -> bool:
    """The first stage's exchange stands for the others', unless their nodes may be better connected."""
    topology = job.allocation.cluster.topology
    uneven = topology.degraded_links or topology.placement != "packed" or topology.network.routing == "ecmp"
    return job.pipeline.stages == 1 or not uneven or transfer.link_seconds().keys().isdisjoint({"nic", "fabric"})
