"""Horovod: once a cycle, the gradients that have become ready are fused, up to a threshold, and all-reduced.

The ranks agree on each cycle's gradients through the response cache. Fusion copies run on the
communication stream. Buffers are not broadcast.
"""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np

from traincast.collectives.transfer import Phase
from traincast.engine.program import After
from traincast.errors import InputError
from traincast.network.traffic import Ints
from traincast.strategies.buckets import Bucket, bucket_of, piece_bytes_of, sent_bytes, single_gradients
from traincast.strategies.chunks import Chunk
from traincast.strategies.copies import copy_s
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy
from traincast.strategies.timeline import Timeline
from traincast.workloads.workload import Gradient


class Horovod(Strategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.settings = job.config
        if job.mesh.ep > 1:
            raise InputError("strategy: horovod is simulated without expert parallelism; use ddp or fsdp")

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        self._reduced: list[After] = []

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        if not last:
            return
        workload, settings, allocation = step.workload, self.settings, self.job.allocation
        gradients, notes = single_gradients(workload, piece_bytes_of(workload))
        self.notes += notes
        cycle_s = settings.cycle_time if settings.overlap else math.inf
        agreement_s = 2 * math.log2(len(allocation.nodes)) * allocation.cluster.nic_link.latency_s
        for number, bucket in enumerate(fused(chunk.own(gradients), step.timeline, cycle_s, settings.fusion_threshold)):
            step.run(bucket.ready_at if settings.overlap else None)
            transfer = step.communicator("dp").collective(
                "all-reduce", sent_bytes(settings, bucket.bytes, bucket.dtype)
            )
            if bucket.tensors > 1 or settings.compression != "none":
                fusion = Phase(0.0, (), fixed_s=2 * copy_s(workload, bucket.bytes))
                transfer = replace(transfer, phases=(fusion, *transfer.phases))
            picked_up = step.here()[0]._replace(fixed_s=settings.cycle_time / 2 + agreement_s)
            self._reduced = [
                step.send(f"all-reduce {number}", transfer, (picked_up,), group=self.job.mesh.stride("dp"))
            ]

    def update(self, step: StepBuilder, share: float) -> None:
        step.wait(*self._reduced)
        super().update(step, share)

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        return replace(whole, buffers=self.settings.fusion_threshold)


def fused(gradients: list[Gradient], timeline: Timeline, cycle_s: float, threshold: int) -> list[Bucket]:
    """A gradient joins a group only if the total stays within the threshold."""
    done_s = timeline.device_s[1:] + np.maximum.accumulate(timeline.host_s[1:] - timeline.device_s[:-1])

    def cycle(gradient: Gradient) -> tuple[float, str]:
        ready_s = done_s[gradient.ready_after]
        return ready_s // cycle_s if cycle_s else ready_s, gradient.dtype

    groups: list[list[Gradient]] = []
    for _, ready in groupby(gradients, cycle):
        size = math.inf
        for gradient in ready:
            size += gradient.bytes
            if size > threshold:
                groups.append([])
                size = gradient.bytes
            groups[-1].append(gradient)
    return [bucket_of(group) for group in groups]
