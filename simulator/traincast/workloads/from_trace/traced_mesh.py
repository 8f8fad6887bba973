"""How a traced job divided its ranks: the sizes of the model's axes, and the replicas that remain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from traincast.devices.op import Axis
from traincast.traces.trace import RankTrace
from traincast.units import counted
from traincast.workloads.from_trace.axes import MODEL_AXES, recorded_sizes
from traincast.workloads.from_trace.roles import Use
from traincast.workloads.workload import Sharding


@dataclass(frozen=True)
class TracedMesh:
    ranks: int
    sharding: Sharding
    notes: tuple[str, ...] = ()

    @property
    def dp_ranks(self) -> int:
        """The ranks that hold the same dense weights."""
        return self.ranks // (self.sharding.tp * self.sharding.pp)

    @property
    def expert_dp_ranks(self) -> int:
        return self.ranks // (self.sharding.ep * self.sharding.expert_tp * self.sharding.pp)

    def replica_axis(self, use: Use) -> Literal["dp", "expert_dp"]:
        """Return the ranks that share a collective's gradients or parameters."""
        only_experts = self.sharding.ep > 1 and use.collective.group_size == self.expert_dp_ranks != self.dp_ranks
        return "expert_dp" if use.axis == "expert_dp" or (use.axis is None and only_experts) else "dp"

    def axis(self, use: Use) -> Axis:
        if use.axis in MODEL_AXES and getattr(self.sharding, use.axis) > 1:
            return use.axis
        among_replicas = use.role != "exchange" or use.axis in ("dp", "expert_dp")
        if self.sharding != Sharding() and (among_replicas or use.collective.group_size == self.dp_ranks):
            return self.replica_axis(use)
        return "world"


def find_mesh(rank: RankTrace, uses: Sequence[Use]) -> TracedMesh:
    world, notes = rank.world_size, []
    sizes: dict[str, int] = dict.fromkeys(MODEL_AXES, 1)
    for collective, _, axis in uses:
        if axis in MODEL_AXES and axis != "pp":
            sizes[axis] = max(sizes[axis], collective.group_size or 1)
    if sizes["tp"] == 1 and not recorded_sizes(rank.facts) and any(use.axis == "tp" for use in uses):
        sizes["tp"] = max(use.collective.group_size or world for use in uses if use.axis == "tp")
    for axis, size in recorded_sizes(rank.facts).items():
        sizes[axis] = size

    replicas = _replicas(uses) or (None if any(use.role == "gradients" for use in uses) else sizes["cp"])
    rest = world // (sizes["tp"] * sizes["pp"] * replicas) if replicas else 1
    if rest > 1 and sizes["pp"] == 1 and any(use.axis == "pp" for use in uses):
        sizes["pp"] = rest
    elif rest > 1 and replicas and replicas > 1 and sizes["ep"] == 1:
        sizes["tp"] *= rest
        notes.append(
            f"Gradients are averaged among {replicas:,} of the {world:,} ranks, and no collective shows how the others "
            "divide the model; they are taken as tensor-parallel."
        )
    split = Sharding(**sizes)
    if world % (split.tp * split.cp * split.pp) or world % (split.ep * split.expert_tp * split.pp):
        return TracedMesh(
            world, Sharding(), ("The trace's groups make no even mesh, so each rank is taken as a replica.",)
        )
    if split != Sharding():
        axes = ", ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
        copies = counted(world // (split.tp * split.cp * split.pp), "replica")
        notes.append(
            f"The traced job was split ({axes}) into {copies}. That split is kept, with ranks placed in Megatron's "
            "order; more GPUs add replicas, and the batch is one replica's."
        )
    if split.pp > 1:
        notes.append(
            f"Times and memory are those of rank {rank.rank}'s pipeline stage. Its traced wait for the other stages, "
            "the bubble, counts as compute."
        )
    return TracedMesh(world, split, tuple(notes))


def _replicas(uses: Sequence[Use]) -> int | None:
    """Return how many ranks average the dense gradients, if the trace says."""
    first = [use.collective.group_size for use in uses if use.role == "gradients"]
    second = [use.collective.group_size for use in uses if use.role == "shards"] or [1]
    if not first or None in first or None in second:
        return None
    return max(size or 1 for size in first) * max(size or 1 for size in second)
