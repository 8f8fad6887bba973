"""A model cut into the chunks that pipeline stages hold. Without a pipeline, the whole model is one chunk."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from traincast.config.resolve import JobConfig
from traincast.errors import InputError
from traincast.strategies.timeline import timeline_of
from traincast.workloads.workload import Block, Gradient, Workload

_TIE = 1 + 1e-9  # two cuts within this factor are as near, whatever the rounding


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
    block_s = block_seconds(workload) if layout.balance_stages or speeds is not None else []
    return cuts_among(workload.name, [block.is_layer for block in workload.blocks], block_s, count, layout, speeds)


def block_seconds(workload: Workload) -> list[float]:
    """Return the device's time for each block, forward and backward."""
    clock = timeline_of(workload).device_s
    return [sum(clock[end] - clock[at] for at, end in (one.forward, one.backward)) for one in workload.blocks]


def cuts_among(
    name: str,
    is_layer: Sequence[bool],
    block_s: Iterable[float],
    count: int,
    layout: JobConfig,
    speeds: Sequence[float] | None = None,
) -> list[int]:
    """Return the same for any blocks. A chunk may start at a layer, and if need be at the embedding and the head."""
    by_time = layout.balance_stages or speeds is not None
    slots = [at for at, layer in enumerate(is_layer) if layer]
    layers = len(slots)
    if slots and (layout.embedding_slots or by_time or count > layers):
        slots = sorted({0, *slots, min(slots[-1] + 1, len(is_layer) - 1)})
    if len(slots) < count:
        raise InputError(f"pp x virtual_stages is {count}, more than the {layers} layers of {name}")
    return _by_time(block_s, slots, speeds or [1.0] * count) if by_time else _by_count(slots, count)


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


def _by_time(block_s: Iterable[float], slots: list[int], speeds: Sequence[float]) -> list[int]:
    """Return the same. From the last chunk back, each comes as near as it can to its share of what is left."""
    clock, shares = [0.0, *accumulate(block_s)], [0.0, *accumulate(speeds)]
    before_s = [clock[at] for at in (*slots, -1)]
    cuts, end = [], len(slots)
    for earlier in range(len(speeds) - 1, 0, -1):
        left_s = before_s[end] * shares[earlier] / shares[earlier + 1]
        end = bisect_left(before_s, left_s, earlier, end - 1)
        if end > earlier and left_s - before_s[end - 1] <= (before_s[end] - left_s) * _TIE:
            end -= 1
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
