"""A model cut into the chunks that pipeline stages hold. Without a pipeline, the whole model is one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from traincast.config.resolve import JobConfig
from traincast.errors import InputError
from traincast.strategies.timeline import timeline_of
from traincast.workloads.workload import Block, Gradient, Workload


@dataclass(frozen=True, eq=False)
class Chunk:
    stage: int
    forward: tuple[int, int]  # its first operation, and the one after its last
    backward: tuple[int, int]
    blocks: tuple[Block, ...]
    weight_bytes: float  # trainable and frozen
    frozen_bytes: float
    activation_bytes: float | None  # that one micro-batch saves

    def own(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        start, end = self.backward
        return [gradient for gradient in gradients if start <= gradient.ready_after < end]


def chunks_of(
    workload: Workload, stages: Sequence[int], layout: JobConfig, cuts: Sequence[int] | None = None
) -> list[Chunk]:
    """Return a chunk for each of `stages`. Raises InputError if the model cannot be cut so often."""
    if len(stages) == 1:
        start, end = timeline_of(workload).backward_start, timeline_of(workload).backward_end
        memory = workload.weight_bytes, workload.frozen_bytes, workload.activation_bytes
        return [Chunk(0, (0, start), (start, end), workload.blocks, *memory)]
    if not workload.blocks:
        raise InputError(f"pp: the layers of {workload.name} are not known, so it supports only data parallelism")
    spans = pairwise([0, *(cuts or cuts_of(workload, len(stages), layout)), len(workload.blocks)])
    return [_chunk(stage, workload.blocks[start:end]) for stage, (start, end) in zip(stages, spans, strict=True)]


def cuts_of(workload: Workload, count: int, layout: JobConfig, speeds: Sequence[float] | None = None) -> list[int]:
    """Return the first block of each chunk after the first. With `speeds`, each chunk's work is in proportion."""
    by_time = layout.balance_stages or speeds is not None
    slots = _slots(workload, count, layout.embedding_slots or by_time)
    return _by_time(workload, slots, speeds or [1.0] * count) if by_time else _by_count(slots, count)


def _slots(workload: Workload, count: int, with_ends: bool) -> list[int]:
    """Return the blocks at which a chunk may start: the layers, and if need be the embedding and the head."""
    slots = [at for at, block in enumerate(workload.blocks) if block.is_layer]
    layers = len(slots)
    if slots and (with_ends or count > layers):
        slots = sorted({0, *slots, min(slots[-1] + 1, len(workload.blocks) - 1)})
    if len(slots) < count:
        raise InputError(f"pp x virtual_stages is {count}, more than the {layers} layers of {workload.name}")
    return slots


def _by_count(slots: list[int], count: int) -> list[int]:
    """Return the first block of each chunk after the first.

    Where layers do not divide evenly, the last chunk and the first, which also hold the head and the embedding, get
    fewer; then those next to them.
    """
    short = -len(slots) % count
    sizes = np.full(count, -(-len(slots) // count))
    sizes[: short // 2] -= 1
    sizes[count - (short - short // 2) :] -= 1
    return [slots[at] for at in np.cumsum(sizes[:-1])]


def _by_time(workload: Workload, slots: list[int], speeds: Sequence[float]) -> list[int]:
    """Return the same. From the last chunk back, each comes as near as it can to its share of what is left."""
    clock = timeline_of(workload).device_s
    block_s = [sum(clock[end] - clock[start] for start, end in (one.forward, one.backward)) for one in workload.blocks]
    before_s = np.cumsum([0.0, *block_s])[[*slots, len(block_s)]]
    cuts, end = [], len(slots)
    for earlier in range(len(speeds) - 1, 0, -1):
        left_s = before_s[end] * sum(speeds[:earlier]) / sum(speeds[: earlier + 1])
        end = earlier + int(np.abs(before_s[earlier:end] - left_s).argmin())
        cuts.append(slots[end])
    return cuts[::-1]


def _chunk(stage: int, blocks: tuple[Block, ...]) -> Chunk:
    first, last, frozen = blocks[0], blocks[-1], sum(block.frozen_bytes for block in blocks)
    return Chunk(
        stage,
        (first.forward[0], last.forward[1]),
        (last.backward[0], first.backward[1]),
        blocks,
        sum(block.parameter_bytes for block in blocks) + frozen,
        frozen,
        sum(block.activation_bytes for block in blocks),
    )
