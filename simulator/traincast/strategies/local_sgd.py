"""Local SGD, as in DiLoCo and PyTorch's periodic averaging: islands of replicas train apart, and meet now and then.

Inside an island, replicas synchronise in every step, by DDP or by sharding. Every `sync_every` steps all stop, average
the change in their weights, and take a step of an outer optimiser. The simulated step holds its share of that.
"""

from dataclasses import replace

from traincast.collectives.mesh import Stride
from traincast.network.traffic import Ints
from traincast.strategies.buckets import compressed_bytes, item_bytes
from traincast.strategies.chunks import Chunk
from traincast.strategies.copies import copy_s
from traincast.strategies.ddp import Ddp
from traincast.strategies.fsdp import Fsdp
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment, trainable_share
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy
from traincast.units import counted

FP32_BYTES = 4
OUTER_STATES = 2  # the weights as they were at the last meeting, and Nesterov's momentum
OUTER_PASSES = 3  # over those: to take the difference, to update, and to copy the result to the model


class LocalSgd(Strategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        kind = Fsdp if job.config.strategy == "fsdp" else Ddp
        self._inner = kind(job) if kind.applies(job) else Strategy(job)
        self._every, self.notes = job.config.sync_every or 1, self._inner.notes
        self.notes.append(self._note())

    @classmethod
    def applies(cls, job: Job) -> bool:
        return True

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        self._inner.begin(step, nodes)

    def forward(self, step: StepBuilder, chunk: Chunk, first: bool) -> None:
        self._inner.forward(step, chunk, first)

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        self._inner.backward(step, chunk, last)

    def update(self, step: StepBuilder, share: float) -> None:
        self._inner.update(step, share)
        shares = self._shares(step.stage or 0)
        for group, size in shares.items():
            transfer = step.communicator(group).collective(
                "all-reduce", compressed_bytes(self.job.config, size, "float32")
            )
            step.wait(step.send("average weights", transfer.repeated(1 / self._every), group=group))
        step.work("outer update", "optimizer", OUTER_PASSES * copy_s(step.workload, sum(shares.values())) / self._every)

    def shard_share(self, chunks: list[Chunk]) -> float:
        return self._inner.shard_share(chunks)

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        held = self._inner.memory(whole, stage, moment)
        outer = OUTER_STATES * sum(self._shares(stage).values())
        if held.optimizer is None:
            return replace(held, buffers=held.buffers + outer)
        return replace(held, optimizer=held.optimizer + outer)

    def _shares(self, stage: int) -> dict[Stride, float]:
        """Return the fp32 bytes of the weights that a rank averages, by the ranks that hold the same ones."""
        job, shares = self.job, dict[Stride, float]()
        part = trainable_share(job, stage) * FP32_BYTES
        for gradient in job.workload.gradients:
            shards = job.shard_groups[gradient.axis][0].size if job.config.strategy == "fsdp" else 1
            apart = job.mesh.stride(gradient.axis).step * shards
            group = Stride(job.mesh.stage_ranks // apart, apart)
            shares[group] = shares.get(group, 0.0) + gradient.bytes / item_bytes(gradient.dtype) * part / shards
        return shares

    def _note(self) -> str:
        islands = self.job.mesh.islands
        return (
            f"Local SGD: {counted(islands, 'island')} of {counted(self.job.ranks // islands, 'GPU')} average their "
            f"weights once in {counted(self._every, 'step')}, and the step is the mean. Convergence is not modelled: "
            "reaching the same loss may take more steps."
        )
