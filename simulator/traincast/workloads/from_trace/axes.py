"""Which of a trace's collectives join the parts of a split model, and so which axis of the mesh each runs on.

A group's own name decides. Failing that, what it does: tensor parallelism reduces activations during forward, expert
parallelism exchanges all-to-all among some of the ranks, and pipeline stages send and receive.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from traincast.devices.op import Axis
from traincast.traces.facts import Facts
from traincast.traces.trace import Collective, Step
from traincast.workloads.from_trace.marks import Marks, is_large

MODEL_AXES: tuple[Axis, ...] = ("tp", "cp", "ep", "expert_tp", "pp")
REDUCTIONS = ("all-reduce", "reduce-scatter")

# As Megatron's parallel_state and DeviceMesh's usual dimensions name their groups. The first that matches holds.
_NAMES: dict[Axis, str] = {
    "world": r" and ",
    "expert_dp": r"expert (data|dp)| e(fs)?dp | mod ep ",
    "expert_tp": r"expert (tensor|tp)| etp ",
    "dp": r"data parallel| (fs|hs)?dp | shard | replicate ",
    "ep": r" expert| ep ",
    "tp": r" tensor | tp ",
    "cp": r" context | cp ",
    "pp": r" pipeline | pp |^ embedding group",
}
# The axes that an operation can be on, the likeliest first.
_USUAL_AXES: dict[str, tuple[Axis, ...]] = {"send-receive": ("pp", "cp"), "all-to-all": ("ep", "cp", "tp")}


def recorded_sizes(facts: Facts | None) -> dict[Axis, int]:
    """Return the sizes above one of the model's axes, as our tracer recorded them."""
    sizes = {group.axis: len(group.ranks) for group in facts.groups} if facts else {}
    return {axis: sizes[axis] for axis in MODEL_AXES if sizes.get(axis, 1) > 1}


def axes_of(marks: Marks, step: Step, collectives: Sequence[Collective]) -> list[Axis | None]:
    """Return each collective's axis; None where nothing says that it is another than that of all replicas."""
    facts, passes = marks.rank.facts, marks.passes(step)
    names = {group.name: group.axis for group in facts.groups if group.axis} if facts else {}
    axes = [_named(names.get(c.group) or c.group_description) for c in collectives]
    if sizes := recorded_sizes(facts):
        end = passes[-1][1] if passes else step.host_end
        times = np.array([marks.issued(c) for c in collectives])
        in_a_pass = ((marks.forward | marks.backward).holds(times) & (times <= end)).tolist()
        rows = zip(collectives, axes, in_a_pass, strict=True)
        return [axis or _usual_axis(marks, c, sizes, inside) for c, axis, inside in rows]
    groups: dict[tuple[str, int], list[Collective]] = defaultdict(list)
    for collective, axis in zip(collectives, axes, strict=True):
        if axis is None:
            groups[_group(marks, collective)].append(collective)
    shown = {group: _by_behaviour(marks, own, collectives) for group, own in groups.items()}
    return [
        axis or ("pp" if c.operation == "send-receive" else shown[_group(marks, c)])
        for c, axis in zip(collectives, axes, strict=True)
    ]


def _named(description: str) -> Axis | None:
    words = f" {re.sub(r'[^a-z]+', ' ', description.lower())} "
    return next((axis for axis, pattern in _NAMES.items() if re.search(pattern, words)), None)


def _group(marks: Marks, collective: Collective) -> tuple[str, int]:
    """A profile that names no groups gives the size of only some collectives' groups."""
    return collective.group, collective.group_size or marks.rank.world_size


def _usual_axis(marks: Marks, collective: Collective, sizes: dict[Axis, int], in_a_pass: bool) -> Axis | None:
    """Gloo's profile names no groups, so the operation and its place choose among the recorded axes."""
    fitting = [axis for axis in _USUAL_AXES.get(collective.operation, ("tp",)) if axis in sizes]
    if collective.operation not in _USUAL_AXES and sizes.get("tp", 1) * sizes.get("pp", 1) < marks.rank.world_size:
        by_wrapper = marks.inside(marks.in_fsdp, collective) or marks.inside(marks.in_hook, collective)
        if by_wrapper or not in_a_pass:
            return None
    if collective.operation != "send-receive":
        fitting = [axis for axis in fitting if collective.group_size in (None, sizes[axis])]
    return fitting[0] if fitting else None


def _by_behaviour(marks: Marks, own: list[Collective], everything: Sequence[Collective]) -> Axis | None:
    world, (_, size) = marks.rank.world_size, _group(marks, own[0])
    if size == 1 or world % size or any(marks.inside(marks.in_fsdp, c) for c in own):
        return None
    reductions = [c for c in everything if c.operation in REDUCTIONS and is_large(c) and c.bytes]
    times = np.array([marks.issued(c) for c in reductions])
    in_forward, in_backward = marks.forward.holds(times), marks.backward.holds(times)
    members = set(map(id, own))
    activations = [c.bytes or 0 for c, early in zip(reductions, in_forward, strict=True) if early and id(c) in members]
    sizes = set(activations)
    # Gradients that are averaged among more ranks than would hold one part show that each rank is a whole replica.
    averaged = sum(
        c.bytes or 0
        for c, early, late in zip(reductions, in_forward, in_backward, strict=True)
        if marks.inside(marks.in_hook, c) or marks.inside(marks.in_fsdp, c) or not (early or late)
        if _group(marks, c)[1] * size > world and (id(c) not in members or (size == world and c.bytes not in sizes))
    )
    if len(activations) > (size == world) and averaged < 0.1 * sum(activations):
        return "tp"
    return "ep" if size < world and any(c.operation == "all-to-all" and is_large(c) for c in own) else None
