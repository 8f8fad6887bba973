"""What one device holds: the peak of the tensors that are alive together, and what the GPU needs around them.

The peak falls where a block's backward pass starts or ends, or in the update. Saved activations shrink through
backward while gradients grow, and each block and the update have temporaries of their own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from traincast.devices.catalogue import match_device
from traincast.fitted import FITTED
from traincast.strategies.chunks import Chunk
from traincast.strategies.job import Job
from traincast.units import MIB
from traincast.workloads.workload import Block, Workload

DRIVER_SHARE = 550 / 81_559  # of a GPU's memory, as on an H100 (vllm issue 27508)
CONTEXT_BYTES = 512 * MIB  # kernels and the libraries' workspaces; a typical figure
# NCCL's buffers for one communicator: 0.5 to 0.7 GB with NVLink's many channels (nccl issue 964), and less with few.
COMMUNICATOR_BYTES = {"nvlink": 6e8, "other": 1.5e8}
# All-to-all has buffers for each peer. With this many more, a job split every way takes 8 GB; one took 7 to 10 (verl
# issue 6266).
EXPERT_COMMUNICATORS = 4
PARTS = ("parameters", "gradients", "optimizer", "activations", "logits", "temporaries", "buffers")

# A kernel of backward reads a saved tensor and a gradient, and writes a gradient: two of the three are temporary.
TEMPORARY_SHARE = 2 / 3
_FOREACH_ROOT = re.compile(r"(foreach|multi_tensor).*sqrt", re.IGNORECASE)


@dataclass(frozen=True)
class Memory:
    """Bytes. What the trace did not record is None, and the total is then a lower bound."""

    parameters: float
    gradients: float
    optimizer: float | None
    activations: float | None  # saved for backward
    logits: float = 0.0  # all that the output layer and the loss hold
    temporaries: float = 0.0  # of the layer at work, or of the update
    buffers: float = 0.0  # buckets, fusion buffers and gathered parameters
    slack: float = 0.0  # that the allocator reserves besides
    outside: float = 0.0  # no tensors: the context and the communicators

    @property
    def parts(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def total(self) -> float:
        """The allocated peak, as `torch.cuda.max_memory_allocated` gives it."""
        return sum(size or 0.0 for size in self.parts.values())

    @property
    def device(self) -> float:
        """What the job needs of the GPU, as nvidia-smi shows it when memory is short."""
        return self.total + self.slack + self.outside

    @property
    def low(self) -> float:
        """The lower end of an 80% interval around `device`."""
        return self.total - FITTED["memory/below"] * self.transient + self.outside / FITTED["memory/outside-spread"]

    @property
    def high(self) -> float:
        return (
            self.total
            + self.slack
            + FITTED["memory/above"] * self.transient
            + self.outside * FITTED["memory/outside-spread"]
        )

    @property
    def transient(self) -> float:
        """The tensors that come and go, and so leave gaps. Weights and the optimiser's state are allocated once."""
        return self.total - self.parameters - (self.optimizer or 0.0)

    def fits(self, device_bytes: int) -> bool | None:
        """Return None where it cannot be told."""
        if self.device > device_bytes:
            return False
        return None if self.optimizer is None or self.activations is None else True

    def most_shown(self, device_bytes: int) -> float:
        """Return the high end of what nvidia-smi shows. While there is room, the allocator keeps what it has freed."""
        cached = self.total + FITTED["memory/cached"] * self.transient + self.outside
        return max(self.high, min(cached, device_bytes))

    def is_tight(self, device_bytes: int) -> bool:
        """Tell whether the job is expected to fit, but does not at the high end of its interval."""
        return self.device <= device_bytes < self.high

    def usable_bytes(self, device_bytes: int) -> float:
        """Return how much of a GPU's memory is left for this job's tensors."""
        return device_bytes - (self.device - self.total)


class Moment(NamedTuple):
    """A point of the step at which memory may peak."""

    at: Literal["start", "end", "update"]  # of a block's backward pass
    block: Block | None = None  # None where the blocks are not known, and all is taken to be alive at once
    made: float = 1.0  # the share of the gradients that backward has made by then
    activations: float | None = 0.0
    logits: float = 0.0
    temporaries: float = 0.0


def outside_bytes(job: Job) -> float:
    """Return the context and the communicators: one for the world, and one for each group that it is split into."""
    if job.workload.on_cpu:
        return 0.0
    device = match_device(job.workload.device)
    context = CONTEXT_BYTES + DRIVER_SHARE * (device.memory_bytes if device else 0)
    if job.ranks == 1 or job.config.library == "gloo":
        return context
    mesh, link = job.mesh, job.allocation.cluster.topology.node.link
    sizes = [mesh.tp, mesh.cp, mesh.pp, mesh.ep, *(part.size for part in job.shard_groups["dp"])]
    sizes += [mesh.expert_tp, mesh.stride("expert_dp").size] if mesh.ep > 1 else []
    count = 1 + sum(1 < size < job.ranks for size in sizes)
    count += 2 * (mesh.pp > 1) + EXPERT_COMMUNICATORS * (mesh.ep > 1)  # sends to each neighbour have their own
    return context + count * COMMUNICATOR_BYTES["nvlink" if link and link.kind == "nvlink" else "other"]


def trainable_share(job: Job, stage: int) -> float:
    """Return the share of the trainable weights that a stage holds."""
    trainable = [(chunk.stage, chunk.weight_bytes - chunk.frozen_bytes) for chunk in job.chunks]
    total = sum(size for _, size in trainable)
    return sum(size for owner, size in trainable if owner == stage) / total if total else 1 / job.pipeline.stages


def peak_memory(job: Job, stage: int, distributed: Callable[[Memory, int, Moment], Memory]) -> Memory:
    """Return a stage's fullest moment. `distributed` turns what one device would hold alone into its part."""
    state, keeps_gradients = _unsharded_state(job, stage), _keeps_gradients(job)

    def held(moment: Moment) -> Memory:
        temporaries = state.temporaries if moment.at == "update" else moment.temporaries
        alone = replace(state, activations=moment.activations, logits=moment.logits, temporaries=temporaries)
        own = distributed(alone, stage, moment)
        return own if keeps_gradients else replace(own, gradients=own.gradients * moment.made)

    fullest = [held(moment) for moment in _moments(job, stage)]
    peak = max(fullest, key=lambda memory: memory.total)
    reserved = max(one.total + _slack(job, one) for one in fullest)
    return replace(peak, slack=reserved - peak.total)


def _slack(job: Job, memory: Memory) -> float:
    moving = memory.transient - memory.gradients * _gradients_have_buffers(job)
    return max(memory.slack, FITTED["memory/slack"] * moving)


def _keeps_gradients(job: Job) -> bool:
    """Tell whether gradients are there when backward starts. PyTorch frees them after each update."""
    return _gradients_have_buffers(job) or job.config.accumulation > 1 or job.config.pp > 1


def _gradients_have_buffers(job: Job) -> bool:
    config = job.config
    if config.strategy == "fsdp":
        return config.flat_buffers or (config.trainer.deepspeed and config.zero_stage == 3)
    return config.accumulate_in_buckets or config.gradient_as_bucket_view


def _unsharded_state(job: Job, stage: int) -> Memory:
    """Return what a stage would hold in the update, with no data parallelism."""
    workload, share = job.workload, trainable_share(job, stage)
    return Memory(
        parameters=sum(chunk.weight_bytes + _weight_copies(job, chunk) for chunk in job.chunks_on(stage)),
        gradients=workload.gradient_bytes * share,
        optimizer=workload.optimizer_bytes and workload.optimizer_bytes * share,
        activations=0.0,
        temporaries=_update_bytes(workload) * share,
        outside=outside_bytes(job),
    )


def _weight_copies(job: Job, chunk: Chunk) -> float:
    """Return what weights take besides the 16 bits in which they are computed with, and sent."""
    config = job.config
    if job.workload.precision == "fp8" and config.trainer.caches_fp8:  # two copies in 8 bits
        return sum(block.parameter_bytes + block.frozen_bytes for block in chunk.blocks if block.is_layer)
    is_widened = config.trainer.widens_frozen and config.state_precision == "fp32"
    return chunk.frozen_bytes if is_widened and not config.frozen_precision else 0.0


def _update_bytes(workload: Workload) -> float:
    """PyTorch's default Adam takes the roots of all second moments at once, into a copy of them."""
    if workload.update_bytes is not None:
        return workload.update_bytes
    copies = any(op.phase == "optimizer" and _FOREACH_ROOT.search(op.name) for op in workload.ops)
    return workload.weight_bytes - workload.frozen_bytes if copies else 0.0


def _moments(job: Job, stage: int) -> Iterator[Moment]:
    """Yield the moments at which a stage's memory may peak."""
    workload = job.workload
    if workload.activation_bytes is None:
        yield Moment("start", activations=None)
        return
    for chunk, (activations, logits) in _held_for_other_passes(job, stage).items():
        if chunk.blocks:
            yield from _through_backward(job, chunk, activations, logits)
        else:
            working = _largest_temporaries(workload, chunk.backward)
            yield Moment("start", activations=activations + workload.activation_bytes, temporaries=working)
    yield Moment("update")


def _is_head(workload: Workload, block: Block) -> bool:
    return block is workload.blocks[-1] and not block.is_layer


def _held_for_other_passes(job: Job, stage: int) -> dict[Chunk, tuple[float, float]]:
    """Return the most activations, and the logits with them, that wait while each chunk runs backward.

    A micro-batch's are held from its forward pass until its weights' gradients are done.
    """
    frees = "weights" if job.config.splits_backward else "backward"
    chunks, workload = job.chunks, job.workload
    head = workload.blocks[-1].activation_bytes if workload.blocks and _is_head(workload, workload.blocks[-1]) else 0.0
    held, heads = 0.0, 0
    most: dict[int, tuple[float, int]] = {}
    for kind, at, _ in job.passes(job.shortened, stage):
        saved, has_head = chunks[at].activation_bytes or 0.0, int(at == len(chunks) - 1)
        if kind == "forward":
            held, heads = held + saved, heads + has_head
        if kind == "backward":
            most[at] = max(most.get(at, (0.0, 0)), (held - saved, heads - has_head))
        if kind == frees:
            held, heads = held - saved, heads - has_head
    return {chunks[at]: (size - count * head, count * head) for at, (size, count) in most.items()}


def _through_backward(job: Job, chunk: Chunk, others: float, logits: float) -> Iterator[Moment]:
    """Memory changes evenly along a run of like layers, so only the ends of each run are looked at."""
    workload, blocks, saved, made = job.workload, chunk.blocks, others + (chunk.activation_bytes or 0.0), 0.0
    sizes = [(block.activation_bytes, block.working_bytes, block.parameter_bytes) for block in blocks]
    trained = sum(block.parameter_bytes for block in blocks) or 1
    for at, block in reversed(list(enumerate(blocks))):
        before, made = made, min(1.0, made + (block.parameter_bytes or block.tied_bytes) / trained)
        saved -= block.activation_bytes
        if 0 < at < len(blocks) - 1 and sizes[at - 1] == sizes[at] == sizes[at + 1]:
            continue
        own, working = block.activation_bytes, block.working_bytes
        if not working and workload.update_bytes is None:  # a trace
            working = _largest_temporaries(workload, block.backward)
        if _is_head(workload, block):
            yield Moment("start", block, before, saved, logits + own + working)
        else:
            yield Moment("start", block, before, saved + own, logits, working)
        yield Moment("end", block, made, saved, logits, _second_gradient(job, block))


def _second_gradient(job: Job, block: Block) -> float:
    """Return a table's new gradient, which is held whole until it has been added to one that is there."""
    workload, config = job.workload, job.config
    is_head = _is_head(workload, block)
    if block.is_layer or (is_head and config.trainer.fused_accumulation):
        return 0.0
    is_tied = not is_head and workload.blocks[-1].tied_bytes
    if is_tied and config.pp == 1 and not config.trainer.fused_accumulation:
        # Autograd holds the head's part, the embedding's and their sum. In a first pass, one of them is the gradient.
        return block.parameter_bytes * (3 if _keeps_gradients(job) else 2)
    goes_to_bucket = config.strategy == "fsdp" and config.zero_stage > 1
    return block.parameter_bytes or block.tied_bytes if is_tied or goes_to_bucket or _keeps_gradients(job) else 0.0


def _largest_temporaries(workload: Workload, span: tuple[int, int]) -> float:
    """Return the temporaries of operations for which none were recorded, from their largest kernel."""
    return TEMPORARY_SHARE * max((op.bytes or 0.0 for op in workload.ops[slice(*span)] if op.kernels == 1), default=0.0)
