"""What a data-parallel strategy is: hooks on the step builder, and the memory that it takes."""

from typing import ClassVar

from traincast.config.settings import Settings
from traincast.fitted import FITTED
from traincast.network.traffic import Ints
from traincast.strategies.chunks import Chunk
from traincast.strategies.jitter import shortness
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment
from traincast.strategies.step import StepBuilder


class Strategy:
    """How replicas synchronise. This base does nothing, as one replica needs; a subclass overrides some hooks.

    A hook may `run` its pass up to any operation; the builder then adds the rest.
    """

    uses_collectives: ClassVar[bool] = True
    bookkeeping_figure: ClassVar[str] = "bookkeeping/collectives"

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: list[str] = []

    @property
    def bookkeeping(self) -> float:
        """The share by which the framework's hooks and waits lengthen a GPU's step on two or more ranks.

        It is about level in short steps, where the host is busy throughout, and falls in long ones.
        """
        return FITTED[self.bookkeeping_figure] * min(1.0, shortness(self.job))

    @classmethod
    def applies(cls, job: Job) -> bool:
        return job.mesh.stride("dp").size > 1

    @classmethod
    def extra_nodes(cls, settings: Settings, nodes: int) -> int:
        """Return how many nodes a job takes besides those of its workers."""
        return 0

    def drifting_groups(self) -> list[tuple[float, Ints]]:
        """Return the slowdown and nodes of each group of workers that does not wait for the others, if any."""
        return []

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        """Start the step of a stage, or of the drifting group on `nodes`."""

    def forward(self, step: StepBuilder, chunk: Chunk, first: bool) -> None:
        """A forward pass starts; the chunk's `first` of the step, or a later one."""

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        """A pass that computes the weights' gradients starts; the chunk's `last` of the step, or an earlier one."""

    def update(self, step: StepBuilder, share: float) -> None:
        """All passes are done. The stage holds this `share` of the optimiser's work."""
        step.run(optimizer_share=share)

    def shard_share(self, chunks: list[Chunk]) -> float:
        """Return the share of these chunks' trainable state that one rank keeps."""
        return 1.0

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        """Return what a device holds, given what it would hold of this stage by itself."""
        return whole
