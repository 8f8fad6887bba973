"""What each collective of a traced step is for, told by who asked for it, when, and how much it carries."""

from typing import Literal, NamedTuple

import numpy as np

from traincast.devices.op import Axis, Operation
from traincast.traces.trace import Collective, Step
from traincast.workloads.from_trace.axes import REDUCTIONS, axes_of
from traincast.workloads.from_trace.marks import Marks, is_large, issued_in, synchronising_from

# Gradients are those of the last pass. Shards are reduce-scattered gradients, all-reduced again under hybrid sharding.
Role = Literal["gradients", "earlier gradients", "shards", "buffers", "parameters", "exchange"]

# Parameters are at least this share of the gradients' bytes: 16 bits against 32, less what is not sharded.
LEAST_GATHERED = 0.4


class Use(NamedTuple):
    collective: Collective
    role: Role
    axis: Axis | None  # None where nothing says that it is another than that of all replicas

    @property
    def operation(self) -> Operation:
        """As it is simulated. ZeRO reduces each shard to its owner, which together is a reduce-scatter."""
        if self.collective.operation == "other":
            return "reduce-scatter" if self.role.endswith("gradients") else "broadcast"
        return "all-reduce" if self.collective.operation == "barrier" else self.collective.operation


def collectives_of(marks: Marks, step: Step) -> list[Use]:
    """Return the step's collectives in the order of issue, and what each is for."""
    own = issued_in(marks, step)
    axes = axes_of(marks, step, own)
    among_replicas = [c for c, axis in zip(own, axes, strict=True) if axis in (None, "dp", "expert_dp")]
    roles: dict[int, Role] = {}
    if passes := marks.passes(step):
        reductions, final = _reductions(marks, step, among_replicas), synchronising_from(marks, step)
        shards = _shards(marks, reductions)
        for c in reductions:
            roles[id(c)] = (
                "shards" if id(c) in shards else "gradients" if marks.issued(c) >= final else "earlier gradients"
            )
        if marks.ddp:
            early = [c for c in among_replicas if c.operation == "broadcast" and marks.issued(c) < passes[0][0]]
            roles |= {id(c): "buffers" for c in early}
        gradients = [c for c in reductions if roles[id(c)] == "gradients"]
        rest = [c for c in among_replicas if id(c) not in roles]
        roles |= {id(c): "parameters" for c in _gathers(marks, passes[-1][1], rest, gradients)}
    return [Use(c, roles.get(id(c), "exchange"), axis) for c, axis in zip(own, axes, strict=True)]


def _reductions(marks: Marks, step: Step, collectives: list[Collective]) -> list[Collective]:
    """Return those that carry gradients."""
    begin, final = marks.passes(step)[0][0], synchronising_from(marks, step)
    updates = marks.optimizer.start[marks.optimizer.start < step.host_end]
    update = float(updates[-1]) if len(updates) and updates[-1] > final else step.host_end
    by_deepspeed = marks.rank.facts is not None and marks.rank.facts.zero_stage is not None
    candidates = [
        c
        for c in collectives
        if c.operation in REDUCTIONS or (c.operation == "other" and (by_deepspeed or not marks.names_ddp))
        if begin <= marks.issued(c) < update and "int" not in c.dtype
    ]
    if by_fsdp := [c for c in candidates if marks.inside(marks.in_fsdp, c) and is_large(c)]:
        return by_fsdp
    hooked = any(marks.inside(marks.in_hook, c) for c in candidates)

    def carries_gradients(collective: Collective) -> bool:
        if marks.inside(marks.in_hook, collective):
            return True
        if marks.inside(marks.in_backward, collective):
            return marks.ddp and not hooked
        # A script or a library that averages gradients itself does so between backward and the next layer.
        in_forward = marks.forward.holds(np.array([marks.issued(collective)]))[0]
        return is_large(collective) and not in_forward and not (hooked and marks.names_ddp)

    found = [c for c in candidates if carries_gradients(c)]
    # A compiled graph holds FSDP's collectives among its own operations.
    return found or [c for c in candidates if c.operation == "reduce-scatter" and is_large(c)]


def _shards(marks: Marks, reductions: list[Collective]) -> set[int]:
    """Return the ids of the all-reduces of what an earlier reduce-scatter left on this rank."""
    sizes: set[int] = set()
    found = set()
    for c in reductions:
        if c.operation == "reduce-scatter":
            sizes.add((c.bytes or 0) // (c.group_size or marks.rank.world_size))
        elif c.operation == "all-reduce" and sizes and (c.bytes in sizes or marks.inside(marks.in_fsdp, c)):
            found.add(id(c))
    return found


def _gathers(
    marks: Marks, backward_end: float, collectives: list[Collective], gradients: list[Collective]
) -> list[Collective]:
    """Return those that bring sharded parameters together."""
    gathers = [c for c in collectives if c.operation == "all-gather"]
    if by_fsdp := [c for c in gathers if marks.inside(marks.in_fsdp, c)]:
        return by_fsdp
    gathers += [c for c in collectives if c.operation == "broadcast" and marks.issued(c) > backward_end]
    gathers = [c for c in gathers if is_large(c)]
    if marks.rank.facts and marks.rank.facts.strategy == "fsdp":
        return gathers
    if not any(c.operation != "all-reduce" for c in gradients):  # each rank has all gradients, and updates a part
        in_a_pass = (marks.forward | marks.backward).holds(np.array([marks.issued(c) for c in gathers]))
        gathers = [c for c, inside in zip(gathers, in_a_pass, strict=True) if not inside]
    reduced = sum(c.bytes or 0 for c in gradients)
    return gathers if gradients and sum(c.bytes or 0 for c in gathers) >= LEAST_GATHERED * reduced > 0 else []
