"""What one device holds. The libraries' workspaces are left out."""

from dataclasses import dataclass

from traincast.fitted import FITTED
from traincast.strategies.job import Job
from traincast.units import GIB

# Bytes of a GPU that the CUDA context and the libraries take before any tensor. A typical figure.
RESERVED_BYTES = GIB // 2
FRAGMENTATION = FITTED["fragmentation"]


@dataclass(frozen=True)
class Memory:
    """Bytes. What the trace did not record is None, and the total is then a lower bound."""

    parameters: float
    gradients: float
    optimizer: float | None
    activations: float | None
    buffers: float = 0.0  # buckets, fusion buffers and gathered parameters

    @property
    def total(self) -> float:
        return self.parameters + self.gradients + (self.optimizer or 0) + (self.activations or 0) + self.buffers

    def fits(self, device_bytes: int) -> bool | None:
        """Return None where it cannot be told."""
        if self.total > usable_bytes(device_bytes):
            return False
        return None if self.optimizer is None or self.activations is None else True


def usable_bytes(device_bytes: int) -> float:
    """Return how much of a GPU's memory tensors can take."""
    return (device_bytes - RESERVED_BYTES) / FRAGMENTATION


def trainable_share(job: Job, stage: int) -> float:
    """Return the share of the trainable weights that a stage holds."""
    trainable = [(chunk.stage, chunk.weight_bytes - chunk.frozen_bytes) for chunk in job.chunks]
    total = sum(size for _, size in trainable)
    return sum(size for owner, size in trainable if owner == stage) / total if total else 1 / job.pipeline.stages


def unsharded_memory(job: Job, stage: int) -> Memory:
    """Return what a stage would hold with no data parallelism."""
    workload, share = job.workload, trainable_share(job, stage)
    weights = sum(chunk.weight_bytes for chunk in job.chunks if chunk.stage == stage)
    optimizer = workload.optimizer_bytes and workload.optimizer_bytes * share
    return Memory(weights, workload.gradient_bytes * share, optimizer, _peak_activations(job, stage))


def _peak_activations(job: Job, stage: int) -> float | None:
    """A micro-batch's activations are held from its forward pass until its weights' gradients are done."""
    if job.workload.activation_bytes is None:
        return None
    held = peak = 0.0
    frees = "weights" if job.config.splits_backward else "backward"
    own = {at: chunk for at, chunk in enumerate(job.chunks) if chunk.stage == stage}
    working = {at: max((block.working_bytes for block in chunk.blocks), default=0.0) for at, chunk in own.items()}
    for kind, chunk, _ in job.passes(job.shortened, stage):
        saved = own[chunk].activation_bytes or 0.0
        if kind == "forward":
            held += saved
        peak = max(peak, held + working[chunk])
        if kind == frees:
            held -= saved
    return peak
