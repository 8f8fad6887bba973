"""PyTorch's DistributedDataParallel in its steady state.

Buffers are broadcast before forward. Gradients are copied into buckets, each all-reduced as soon as
it is full, and copied back after backward. `find_unused_parameters`, which leaves the buckets in
definition order, is not modelled.
"""

from dataclasses import replace

from traincast.engine.program import COMMUNICATION, After
from traincast.network.traffic import Ints
from traincast.strategies import copies
from traincast.strategies.buckets import (
    BUCKET_BYTES,
    Bucket,
    bucket_of,
    ddp_buckets,
    piece_bytes_of,
    sent_bytes,
    single_gradients,
)
from traincast.strategies.chunks import Chunk
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy
from traincast.workloads.workload import Workload


class Ddp(Strategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.settings = job.config

    @classmethod
    def applies(cls, job: Job) -> bool:
        """A job of one replica is not wrapped, unless it was traced so."""
        return super().applies(job) or job.workload.traced.strategy == "ddp"

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        self._reduced: list[tuple[Bucket, After]] = []
        streams = range(step.communicator("dp").library.at_once)
        self._queued = {f"{COMMUNICATION} {at + 1}" if at else COMMUNICATION: 0.0 for at in streams}
        if self.settings.broadcast_buffers and (sizes := step.workload.buffer_bytes):  # by dtype, but close together
            step.wait(step.collective("broadcast buffers", "dp", "broadcast", sum(sizes)))

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        if not last:
            return
        workload, settings, traced = step.workload, self.settings, step.workload.traced
        buckets, notes = buckets_of(workload, settings.bucket_size, chunk)
        self.notes += notes
        for number, bucket in enumerate(buckets, len(self._reduced)):
            step.run(bucket.ready_at if settings.overlap else None)
            if not settings.accumulate_in_buckets:
                seconds, launch_s = _copy(workload, bucket, traced.copy_in_s, traced.copy_in_launch_s)
                casts_s = (
                    0.0
                    if settings.compression == "none" or settings.sync_every
                    else copies.copy_s(workload, 1.5 * bucket.bytes, 2)
                )
                step.work(f"copy into bucket {number}", "copy", seconds + casts_s, launch_s)
            # Each bucket takes the stream that has had the fewest bytes, which is the first to come free.
            stream, size = (
                min(self._queued, key=self._queued.__getitem__),
                sent_bytes(settings, bucket.bytes, bucket.dtype),
            )
            self._queued[stream] += size
            done = step.collective(f"all-reduce bucket {number}", bucket.axis, "all-reduce", size, stream=stream)
            self._reduced.append((bucket, done))

    def update(self, step: StepBuilder, share: float) -> None:
        traced = step.workload.traced
        for number, (bucket, done) in enumerate(self._reduced):
            step.wait(done)
            if self._keeps_copies:
                cost = _copy(step.workload, bucket, traced.copy_out_s, traced.copy_out_launch_s)
                step.work(f"copy out of bucket {number}", "copy", *cost)
        super().update(step, share)

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        return replace(whole, buffers=whole.gradients if self._keeps_copies and self.job.ranks > 1 else 0)

    @property
    def _keeps_copies(self) -> bool:
        return not (self.settings.gradient_as_bucket_view or self.settings.accumulate_in_buckets)


def buckets_of(
    workload: Workload, limit: int | None, chunk: Chunk | None = None
) -> tuple[list[Bucket], tuple[str, ...]]:
    """Return DDP's buckets for a `limit` on their size, by default the traced one, and any note on them."""
    own = chunk.own if chunk else list
    if workload.gradients_are_buckets and limit is None:
        return [bucket_of([gradient]) for gradient in own(workload.gradients)], ()
    piece_bytes = min(piece_bytes_of(workload), limit or BUCKET_BYTES) if workload.gradients_are_buckets else 0
    gradients, notes = single_gradients(workload, piece_bytes)
    return ddp_buckets(own(gradients), limit or workload.traced.bucket_bytes), notes


def _copy(workload: Workload, bucket: Bucket, step_s: float | None, step_launch_s: float) -> tuple[float, float]:
    """Return the device and host time of one bucket's copy: modelled, or its share of the traced step's."""
    if step_s is None:
        return copies.copy_s(workload, bucket.bytes, bucket.tensors), copies.launch_s(workload, bucket.tensors)
    tensors = max(bucket.tensors, len(workload.gradients))
    by_bytes = bucket.bytes / max(1, workload.gradient_bytes)
    return step_s * by_bytes, step_launch_s * (by_bytes if workload.gradients_are_buckets else bucket.tensors / tensors)
