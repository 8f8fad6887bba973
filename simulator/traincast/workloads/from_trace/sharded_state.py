"""How a traced job sharded its state (FSDP, ZeRO, a distributed optimiser): its units, and the settings that repeat it.

All is read from the collectives. Parameters that are gathered again for backward mean stage 3; gathered for forward
only, stage 2; and after the update, stage 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from traincast.devices.op import Operation
from traincast.traces.tensors import element_type
from traincast.traces.trace import Floats, Ints
from traincast.workloads.from_trace.marks import Marks
from traincast.workloads.from_trace.passes import Passes
from traincast.workloads.from_trace.roles import Use
from traincast.workloads.from_trace.timeline import TracedTimeline
from traincast.workloads.from_trace.traced_mesh import TracedMesh
from traincast.workloads.workload import ShardUnit

PADDING = 0.02  # a gather this much larger than its gradients holds padding, not frozen weights


@dataclass(frozen=True)
class ShardedState:
    units: tuple[ShardUnit, ...]
    shards: int  # ranks that share one copy
    settings: dict[str, bool | int | str]
    explained: tuple[Use, ...]  # the collectives of the first forward and the last backward pass that the units send
    note: str


def is_sharded(marks: Marks, uses: Sequence[Use]) -> bool:
    if any(use.role == "parameters" or (use.role == "gradients" and use.operation != "all-reduce") for use in uses):
        return True
    if marks.rank.facts:
        return marks.rank.facts.strategy == "fsdp"
    return bool(marks.in_fsdp.any()) and not any(use.role == "gradients" for use in uses)


def find_sharded_state(timeline: TracedTimeline, uses: Sequence[Use], passes: Passes, mesh: TracedMesh) -> ShardedState:
    """`uses` must all have sizes."""
    marks, facts = timeline.marks, timeline.marks.rank.facts
    repeated = [use for use in uses if passes.is_between(use)]
    kept = [use for use in uses if not passes.is_between(use)]
    reductions, shards = ([use for use in kept if use.role == role] for role in ("gradients", "shards"))
    gathers = [(marks.issued(use.collective), use) for use in kept if use.role == "parameters"]
    forward = [use for time, use in gathers if time < passes.last[0]]
    backward = [use for time, use in gathers if passes.last[0] <= time <= passes.last[1]]
    last_layer = marks.layers[marks.layers < passes.first[0]].max(initial=-np.inf)
    if backward and forward[1:] and np.isfinite(last_layer) and marks.issued(forward[-1].collective) > last_layer:
        backward.insert(0, forward.pop())  # asked for just ahead of backward's first function
    first = forward or [use for time, use in gathers if time > passes.last[1]]

    each_pass = any(use.role == "earlier gradients" for use in repeated)
    by_fsdp = bool(marks.in_fsdp.any())
    stage = 3 if backward else (facts and facts.zero_stage) or (2 if by_fsdp or each_pass else 1)
    if not (reductions or gathers):  # on one rank
        stage = (facts and facts.zero_stage) or 3
        return ShardedState((), 1, {"zero_stage": stage}, (), f"The job shards its state as ZeRO stage {stage} does.")
    settings: dict[str, bool | int | str] = {"zero_stage": stage, "reduce_precision": "stored"}
    if stage < 3:
        settings["gather_in_forward"] = bool(forward)
        settings["gather_each_pass"] = (
            any(use.role == "parameters" for use in repeated) if passes.count > 1 else by_fsdp
        )
    if passes.count > 1:
        settings["reduce_each_pass"] = each_pass and passes.alike
    dense = [use.collective.group_size or 0 for use in (*reductions, *first) if mesh.replica_axis(use) == "dp"]
    size = min(mesh.dp_ranks, (facts and facts.shard_ranks) or max(dense, default=0) or mesh.dp_ranks)
    if shards:
        settings["shard_gpus"] = size

    units = []
    for axis in ("dp", "expert_dp"):
        own = [[use for use in some if mesh.replica_axis(use) == axis] for some in (first, backward, reductions)]
        units += _units(timeline, passes, axis, stage, *own)
    within = f"within groups of {size:,} ranks" if shards else "over all replicas"
    note = f"The job shards its state {within} as ZeRO stage {stage} does; its units stay as they were traced."
    explained = (*reductions, *shards, *first, *backward)
    return ShardedState(tuple(sorted(units, key=lambda unit: unit.ready_at)), size, settings, explained, note)


def _units(
    timeline: TracedTimeline,
    passes: Passes,
    axis: Literal["dp", "expert_dp"],
    stage: int,
    gathers: list[Use],
    regathers: list[Use],
    reductions: list[Use],
) -> list[ShardUnit]:
    """A unit is a gather of forward where those are the finer, and otherwise a reduction."""
    if not (gathers or reductions):
        return []
    start, end = passes.backward
    clock = np.append(0, np.cumsum(timeline.seconds))
    forward_s, backward_s = clock[[0, passes.forward_end]], clock[[start, end]]

    def places(some: list[Use]) -> Ints:
        return np.array([timeline.next_issued(timeline.marks.issued(use.collective)) for use in some], np.int64)

    gathers, ready = gathers[::-1], np.maximum(places(reductions), start)
    gathered, reduced = _sizes(gathers), _sizes(reductions)
    if len(gathers) >= len(reductions) and (not reductions or places(gathers).max() <= passes.forward_end):
        forward_at = np.minimum(places(gathers), passes.forward_end)
        if len(gathers) > len(reductions):  # backward is taken to mirror forward
            done = np.searchsorted(clock, np.interp(clock[forward_at], forward_s, backward_s[::-1])).clip(start, end)
            reduced = np.bincount(np.searchsorted(done[:-1], ready), reduced, len(done)).astype(float)
            ready = np.append(done[:-1], max(end, ready.max(initial=0)))
    else:
        forward_at = np.searchsorted(clock, np.interp(clock[ready], backward_s, forward_s[::-1]))
        gathered = gathered.sum() * reduced / max(reduced.sum(), 1)
    weight_type, gradient_type = (some[0].collective.dtype if some else "" for some in (gathers, reductions))
    widths = 1.0 if "int" in weight_type else element_type(weight_type)[1] / element_type(gradient_type)[1]
    has_frozen = stage > 1 and gathered.sum() > (1 + PADDING) * widths * reduced.sum()
    weights = np.minimum(gathered, widths * reduced) if has_frozen else gathered
    again = _regathered(gathered, _sizes(regathers)) if stage == 3 else gathered
    return [
        ShardUnit(
            float(weights[at]),
            float(gathered[at] - weights[at]),
            float(again[at]),
            float(reduced[at]),
            int(min(forward_at[at], passes.forward_end)),
            int(ready[at - 1]) if at else start,
            int(ready[at]),
            weight_type or "float32",
            gradient_type or "float32",
            axis,
            _main_operation(gathers) or "all-gather",
            _main_operation(reductions) or "reduce-scatter",
        )
        for at in range(len(ready))
    ]


def _sizes(uses: list[Use]) -> Floats:
    return np.array([use.collective.bytes or 0 for use in uses], float)


def _main_operation(uses: list[Use]) -> Operation | None:
    """Return the operation of the largest."""
    return max(uses, key=lambda use: use.collective.bytes or 0).operation if uses else None


def _regathered(gathered: Floats, regathers: Floats) -> Floats:
    """Return what backward gathers of each unit: all or nothing if the sizes match in order, or else an even share."""
    again, left = np.zeros(len(gathered)), regathers.tolist()[::-1]
    for at, size in enumerate(gathered.tolist()):
        if left and left[-1] == size:
            again[at] = left.pop()
    return gathered * regathers.sum() / max(gathered.sum(), 1) if left else again
