"""Sharded data parallelism: PyTorch's FSDP, and the three stages of ZeRO.

Each unit's gradients are reduce-scattered, and the optimiser updates one shard. Stage 1 gathers the
new parameters after the update. Stage 2 gathers each unit ahead of its forward pass, and stage 3
again ahead of its backward pass. With hybrid sharding, each shard is all-reduced among its replicas
once a step. Under 16-bit precision, parameters travel in 16 bits, and by default gradients do too.
DeepSpeed's stages 1 and 2 all-reduce whole buckets, and each rank keeps its part.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from math import ceil

from traincast.devices.op import Axis, Operation
from traincast.engine.program import After
from traincast.fitted import FITTED
from traincast.network.traffic import Ints
from traincast.strategies.buckets import item_bytes
from traincast.strategies.chunks import Chunk
from traincast.strategies.copies import copy_s, launch_s
from traincast.strategies.fsdp_units import Unit, units_of
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment
from traincast.strategies.sharded_memory import DEEPSPEED_BUCKET_ELEMENTS, ShardedMemory
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy


class Fsdp(Strategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = self.settings = job.config
        # In a pipeline a stage keeps its gathered parameters and whole gradients through the step, as in torchtitan.
        self._stage = min(settings.zero_stage, 2) if settings.pp > 1 else settings.zero_stage
        # FSDP overlaps by giving blocking collectives streams of their own, and a CPU has no streams.
        self._overlaps = settings.overlap and not job.workload.on_cpu
        self._all_reduces = settings.trainer.deepspeed and self._stage < 3

    @cached_property
    def _units(self) -> dict[Chunk, list[Unit]]:
        return {chunk: units_of(self.job.workload, chunk, self.settings) for chunk in self.job.chunks}

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        """Flat buffers have room for all parameters, so all their gathers are queued at once."""
        self._reducing: list[After] = []
        self._queued: dict[Chunk, list[list[After]]] = {}
        if self.settings.flat_buffers and self.settings.gather_in_forward and self._overlaps and self._stage < 3:
            own = self.job.chunks_on(step.stage)
            self._queued = {chunk: [self._gather(step, unit) for unit in self._units[chunk][::-1]] for chunk in own}

    def forward(self, step: StepBuilder, chunk: Chunk, first: bool) -> None:
        if self._stage == 3 or (self.settings.gather_in_forward and (first or self.settings.gather_each_pass)):
            units = self._units[chunk][::-1]
            gathers = self._queued.pop(chunk, [])
            for at, unit in enumerate(units):
                step.run(unit.forward_at)
                self._use(step, units, gathers, at)

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        units, reduces = self._units[chunk], last or self.settings.reduce_each_pass
        if not reduces and self._stage < 3:
            return
        if self._all_reduces and not self._overlaps:
            return self._reduce_in_buckets(step, units)
        gathers: list[list[After]] = []
        reduced: list[After] = []
        for at, unit in enumerate(units):
            step.run(unit.backward_at)
            if self._stage == 3:
                self._use(step, units, gathers, at, again=True)
            step.run(unit.ready_at)
            if reduces and unit.gradient_bytes:
                reduced = self._reduce(step, unit, last)
                if not self._overlaps:
                    step.wait(*reduced)
        step.run()
        if last:
            self._reducing += reduced
        else:
            step.wait(*reduced)

    def update(self, step: StepBuilder, share: float) -> None:
        step.wait(*self._reducing)
        chunks = self.job.chunks_on(step.stage)
        step.run(optimizer_share=share * self.shard_share(chunks))
        if self._stage < 3 and not self.settings.gather_in_forward:
            units = [unit for chunk in chunks for unit in self._units[chunk]]
            if self._all_reduces and units:  # all trained weights lie in one buffer
                units = [replace(units[0], weights=_summed(unit.weights for unit in units), frozen_bytes=0.0)]
            step.wait(*[done for unit in units for done in self._gather(step, unit)])

    def _gather(self, step: StepBuilder, unit: Unit, share: float = 1.0) -> list[After]:
        """Frozen weights never change, so they travel only where they are sharded."""
        frozen = 0.0 if self.settings.zero_stage == 1 else unit.frozen_bytes
        sizes: dict[Axis, float] = {**unit.weights, "dp": unit.weights.get("dp", 0.0) + frozen}
        return [
            step.collective(unit.gathered_by, self.job.shard_groups[axis][0], unit.gathered_by, size * share)
            for axis, size in sizes.items()
            if size * share
        ]

    def _use(
        self, step: StepBuilder, units: list[Unit], gathers: list[list[After]], at: int, again: bool = False
    ) -> None:
        """Wait for unit `at` and unpack it, having asked for it and for those that are prefetched."""
        ahead = self.settings.prefetch if self._overlaps else 0
        for unit in units[len(gathers) : at + 1 + ahead]:
            gathers.append(self._gather(step, unit, unit.regathered_share if again else 1.0))
        step.wait(*gathers[at])
        self._copy(step, "unpack parameters", units[at].bytes * (units[at].regathered_share if again else 1.0))

    def _reduce(self, step: StepBuilder, unit: Unit, last: bool) -> list[After]:
        sizes = unit.reduced_bytes(self.settings)
        self._copy(step, "pack gradients", sum(sizes.values()))
        operation = "all-reduce" if self._all_reduces else unit.reduced_by
        return [self._send_gradients(step, operation, axis, size, last) for axis, size in sizes.items()]

    def _reduce_in_buckets(self, step: StepBuilder, units: list[Unit]) -> None:
        """Nothing runs beside these, so they take as long after the pass as within it."""
        step.run()
        for axis, size in _summed(unit.reduced_bytes(self.settings) for unit in units).items():
            elements = sum(unit.weights.get(axis, 0.0) / item_bytes(unit.dtype) for unit in units)
            self._copy(step, "pack gradients", size)
            for _ in range(count := ceil(elements / DEEPSPEED_BUCKET_ELEMENTS)):
                step.wait(self._send_gradients(step, "all-reduce", axis, size / count, last=True))

    def _send_gradients(self, step: StepBuilder, operation: Operation, axis: Axis, size: float, last: bool) -> After:
        shards, replicas = self.job.shard_groups[axis]
        done = step.collective(operation, shards, operation, size)
        if replicas.size > 1 and last:
            return step.collective("all-reduce shard", replicas, "all-reduce", size / shards.size, (done,), "replicas")
        return done

    def _copy(self, step: StepBuilder, name: str, size: float) -> None:
        if step.workload.traced.strategy != "fsdp" and not self.settings.flat_buffers:  # such a trace holds its own
            hooks_s = FITTED["launch/zero-3"] if self.settings.trainer.deepspeed and self._stage == 3 else 0.0
            step.work(name, "copy", copy_s(step.workload, size), launch_s(step.workload, 1) + hooks_s)

    def shard_share(self, chunks: list[Chunk]) -> float:
        parts = [part for chunk in chunks for unit in self._units[chunk] for part in unit.weights.items()]
        total = sum(size for _, size in parts)
        kept = sum(size / self.job.shard_groups[axis][0].size for axis, size in parts)
        return kept / total if total else 1 / self.job.shard_groups["dp"][0].size

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        return self._memories[stage].held(whole, moment)

    @cached_property
    def _memories(self) -> list[ShardedMemory]:
        stages = [self.job.chunks_on(at) for at in range(self.job.pipeline.stages)]
        return [
            ShardedMemory(self.job, [unit for chunk in own for unit in self._units[chunk]], self.shard_share(own))
            for own in stages
        ]


def _summed(parts: Iterable[dict[Axis, float]]) -> dict[Axis, float]:
    total: dict[Axis, float] = defaultdict(float)
    for part in parts:
        for axis, size in part.items():
            total[axis] += size
    return total
