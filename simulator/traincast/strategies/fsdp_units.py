"""The parameters that FSDP gathers together, and the operations at which forward and backward need them."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from traincast.config.resolve import JobConfig
from traincast.devices.op import Axis, Operation
from traincast.strategies.buckets import BUCKET_BYTES, Bucket, bucket_of, ddp_buckets, item_bytes, sent_bytes
from traincast.strategies.chunks import Chunk
from traincast.strategies.timeline import timeline_of
from traincast.workloads.workload import Gradient, ShardUnit, Workload

REUSE_ELEMENTS = 1e9  # DeepSpeed's max_reuse_distance: it keeps a weight that is needed again within so many others

_BLOCK = re.compile(r".*?\.\d+(?=\.)")  # `encoder.layers.3` of `encoder.layers.3.mlp.weight`


@dataclass(frozen=True)
class Unit:
    weights: dict[Axis, float]  # trainable bytes as they are computed with, by the ranks that hold the same ones
    frozen_bytes: float
    dtype: str
    gradients: dict[Axis, float]  # bytes as they are stored
    gradient_dtype: str
    forward_at: int
    backward_at: int
    ready_at: int
    regathered_share: float = 1.0  # of its bytes, that stage 3 gathers again for backward
    gathered_by: Operation = "all-gather"
    reduced_by: Operation = "reduce-scatter"

    @property
    def bytes(self) -> float:
        return sum(self.weights.values()) + self.frozen_bytes

    @property
    def gradient_bytes(self) -> float:
        return sum(self.gradients.values())

    def reduced_bytes(self, config: JobConfig) -> dict[Axis, float]:
        """Return its gradients' size on the wire."""
        as_stored = config.reduce_precision == "stored"
        sizes, dtype = (self.gradients, self.gradient_dtype) if as_stored else (self.weights, self.dtype)
        return {axis: sent_bytes(config, size, dtype) for axis, size in sizes.items()}


def units_of(workload: Workload, chunk: Chunk, config: JobConfig) -> list[Unit]:
    """Return a chunk's units in backward's order: as traced, or one for each block where blocks are known."""
    if workload.traced.units and len(chunk.blocks) == len(workload.blocks):
        return [_as_traced(unit) for unit in workload.traced.units]
    if not chunk.blocks:
        return _inferred_units(workload)
    gradients, units = chunk.own(workload.gradients), []
    places = [gradient.ready_after for gradient in gradients]
    for block in reversed(chunk.blocks):
        own = gradients[bisect_left(places, block.backward[0]) : bisect_left(places, block.backward[1])]
        if own or block.frozen_bytes:
            units.append(_unit(workload, own, block.frozen_bytes, (block.forward[0], *block.backward)))
    return _with_reuse(units, config) if workload.model and config.pp == 1 else units


def _with_reuse(units: list[Unit], config: JobConfig) -> list[Unit]:
    """The units that backward needs first stay gathered after forward: the head, and under DeepSpeed some layers."""
    distance, most = 0.0, REUSE_ELEMENTS * config.trainer.deepspeed
    for at, unit in enumerate(units):
        distance += unit.bytes / item_bytes(unit.dtype)
        if at and distance >= most:
            break
        units[at] = replace(unit, regathered_share=0.0)
        distance += unit.bytes / item_bytes(unit.dtype)  # those between pass twice
    return units


def _as_traced(unit: ShardUnit) -> Unit:
    gathered = unit.weight_bytes + unit.frozen_bytes
    return Unit(
        {unit.axis: unit.weight_bytes},
        unit.frozen_bytes,
        unit.weight_dtype,
        {unit.axis: unit.gradient_bytes},
        unit.gradient_dtype,
        unit.forward_at,
        unit.backward_at,
        unit.ready_at,
        unit.regathered_bytes / gathered if gathered else 0.0,
        unit.gathered_by,
        unit.reduced_by,
    )


def _unit(workload: Workload, gradients: Sequence[Gradient | Bucket], frozen: float, at: tuple[int, int, int]) -> Unit:
    stored: dict[Axis, float] = {}
    for gradient in gradients:
        stored[gradient.axis] = stored.get(gradient.axis, 0.0) + gradient.bytes
    dtype = gradients[0].dtype if gradients else "float32"
    if workload.precision in ("fp32", "tf32") or workload.gradients_are_buckets:
        return Unit(stored, frozen, dtype, stored, dtype, *at)
    halved = {axis: size * 2 / item_bytes(dtype) for axis, size in stored.items()}
    return Unit(halved, frozen, "float16", stored, dtype, *at)


def _inferred_units(workload: Workload) -> list[Unit]:
    """Return a unit for each traced bucket, or each numbered module, or else by size. Frozen weights are spread evenly.

    Forward is taken to mirror backward: a unit that backward has finished after a tenth of its time
    is first needed a tenth before forward ends.
    """
    timeline, gradients = timeline_of(workload), workload.gradients
    if workload.gradients_are_buckets:
        buckets = [bucket_of([gradient]) for gradient in gradients]
    elif any(_BLOCK.match(gradient.name) for gradient in gradients):
        modules = groupby(gradients, lambda gradient: (match := _BLOCK.match(gradient.name)) and match[0])
        buckets = [bucket_of(list(module)) for _, module in modules]
    else:
        buckets = ddp_buckets(gradients, BUCKET_BYTES)
    clock, start = timeline.device_s, timeline.backward_start
    backward_s = max(clock[timeline.backward_end] - clock[start], 1e-12)
    units, previous = [], start
    for bucket in buckets:
        left = 1 - (clock[bucket.ready_at] - clock[start]) / backward_s
        forward_at = min(start, int(np.searchsorted(clock, left * clock[start])))
        frozen = workload.frozen_bytes / len(buckets)
        units.append(_unit(workload, [bucket], frozen, (forward_at, previous, bucket.ready_at)))
        previous = bucket.ready_at
    return units
