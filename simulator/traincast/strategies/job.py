"""A workload, the configuration that it trains with, and the nodes that it was given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from traincast.collectives.communicator import Communicator
from traincast.collectives.group import Group
from traincast.collectives.mesh import Mesh, Stride, group_of, neighbours
from traincast.config.resolve import JobConfig
from traincast.devices.op import Axis
from traincast.errors import InputError
from traincast.network.cluster import Cluster, NodeGroup
from traincast.network.node import LinkKind
from traincast.network.topology import Topology
from traincast.network.traffic import Ints
from traincast.strategies.chunks import Chunk, chunks_of
from traincast.strategies.long_pipelines import passes_of, shortened
from traincast.strategies.schedules.schedule import Pass, Pipeline, Schedule
from traincast.strategies.schedules.table import SCHEDULES
from traincast.units import counted
from traincast.workloads.workload import Workload

Guess = Literal["setting", "model", "device", "network", "strategy", "overlap"]


@dataclass(frozen=True, eq=False)
class Allocation:
    """Nodes of a cluster, and the first `per_node` devices of each. It keeps the routes worked out for them."""

    cluster: Cluster
    nodes: Ints
    per_node: int
    server_nodes: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # dedicated parameter servers
    communicators: dict[object, Communicator] = field(default_factory=dict, repr=False)

    @property
    def ranks(self) -> int:
        return len(self.nodes) * self.per_node

    @property
    def node_count(self) -> int:
        """Its workers' nodes, and its dedicated servers'."""
        return len(self.nodes) + len(self.server_nodes)

    @cached_property
    def nodes_by_group(self) -> dict[NodeGroup, int]:
        """How many nodes of each kind it takes."""
        taken = np.concatenate([self.nodes, self.server_nodes])
        counts = {
            one: int(((taken >= one.numbers.start) & (taken < one.numbers.stop)).sum()) for one in self.cluster.groups
        }
        return {group: count for group, count in counts.items() if count}


@dataclass(frozen=True, eq=False)
class Job:
    workload: Workload
    config: JobConfig
    allocation: Allocation
    guessed: frozenset[Guess] = frozenset()  # what only stands in for the real thing; intervals are wider for it

    @property
    def ranks(self) -> int:
        return self.allocation.ranks

    @property
    def passes_per_step(self) -> int:
        """Micro-batches that all replicas together take in a step."""
        return self.config.accumulation * self.mesh.dp

    @property
    def samples(self) -> int | None:
        """That all ranks together take in a step, if the batch is known."""
        return self.workload.batch and self.workload.batch * self.passes_per_step

    @cached_property
    def mesh(self) -> Mesh:
        """Raises InputError if the layout does not divide the ranks."""
        split, ranks = self.workload.sharding, self.ranks
        pp = self.config.pp * split.pp
        for names, size in (("tp x cp", split.tp * split.cp), ("expert_tp x ep", split.expert_tp * split.ep)):
            if ranks % (size * pp):
                raise InputError(f"{names} x pp is {size * pp:,}, which must divide the {counted(ranks, 'GPU')}")
        return Mesh(ranks, split.tp, split.cp, pp, split.ep, split.expert_tp)

    @cached_property
    def schedule(self) -> Schedule:
        """Raises InputError if the workload cannot run under it."""
        name = self.config.schedule
        if self.config.splits_backward and not any(block.weight_ops for block in self.workload.blocks):
            cause = f"which operations of {self.workload.name} compute only the weights' gradients is not known"
            raise InputError(f"schedule: {name} splits backward, and {cause}; use 1f1b or interleaved")
        return SCHEDULES[name]

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.config.pp, self.config.virtual_stages, self.config.accumulation)

    @cached_property
    def shard_groups(self) -> dict[Axis, tuple[Stride, Stride]]:
        """For dense and for expert weights: the ranks that share one copy, and those that hold the same shard.

        Raises InputError if the data-parallel ranks cannot be grouped so.
        """
        config, dense, experts = self.config, self.mesh.stride("dp"), self.mesh.stride("expert_dp")
        shards = config.shard_gpus or dense.size
        if config.shard_nodes:
            shards = max(1, config.shard_nodes * self.allocation.per_node // self.mesh.tp)
        if dense.size % (shards := min(shards, dense.size)):
            nodes = len(self.allocation.nodes)
            raise InputError(
                f"shard_nodes: {nodes} nodes cannot be divided into groups of {config.shard_nodes}"
                if config.shard_nodes
                else f"shard_gpus: {dense.size} data-parallel GPUs cannot be divided into groups of {shards}"
            )
        return {"dp": dense.split(shards), "expert_dp": experts.split(max(1, experts.size * shards // dense.size))}

    @cached_property
    def chunks(self) -> list[Chunk]:
        """Raises InputError if the model cannot be cut so."""
        stages, virtual, _ = self.pipeline
        owners = [self.schedule.stage_of(chunk, stages) for chunk in range(stages * virtual)]
        return chunks_of(self.workload, owners, self.config)

    @cached_property
    def shortened(self) -> Pipeline:
        return shortened(self.schedule, self.pipeline)

    def passes(self, pipeline: Pipeline, stage: int) -> list[Pass]:
        """Return a stage's passes, in the order that it runs them."""
        return passes_of(self.schedule, pipeline, stage)

    def communicator(self, stride: Stride, stage: int | None = None) -> Communicator:
        """Return the collectives of an axis's groups on one pipeline stage, or on all at once."""
        nodes, per_node = self.allocation.nodes, self.allocation.per_node
        ranks = self.mesh.stage(stage if stride.size * stride.step <= self.mesh.stage_ranks else None)
        return self._communicator((ranks, stride), lambda: group_of(nodes, per_node, ranks, stride))

    def between_stages(self, sender: int, receiver: int) -> Communicator:
        ends = self.mesh.stage(sender), self.mesh.stage(receiver)
        return self._communicator(ends, lambda: neighbours(self.allocation.nodes, self.allocation.per_node, *ends))

    def _communicator(self, members: object, group: Callable[[], Group]) -> Communicator:
        known, choice = (
            self.allocation.communicators,
            (self.config.library, self.config.algorithm, self.config.protocol),
        )
        if (members, choice) not in known:
            known[members, choice] = Communicator(self.allocation.cluster, group(), *choice)
        return known[members, choice]

    @cached_property
    def model_links(self) -> frozenset[LinkKind]:
        """The kinds of link that the model's own exchanges use."""
        exchanges = {(one.axis, one.operation): one.bytes for one in self.workload.exchanges}
        return frozenset(
            kind
            for (axis, operation), size in exchanges.items()
            for kind in self.communicator(self.mesh.stride(axis)).collective(operation, size).link_seconds()
        )

    @cached_property
    def slowdowns(self) -> np.typing.NDArray[np.float64]:
        """How many times longer compute takes on each of the job's nodes."""
        slowdown = np.ones(self.allocation.cluster.size)
        for slow in self.allocation.cluster.topology.slow_nodes:
            if slow.node < len(slowdown):
                slowdown[slow.node] = max(slowdown[slow.node], slow.slowdown)
        return slowdown[self.allocation.nodes]

    @cached_property
    def nodes_by_slowdown(self) -> dict[float, Ints]:
        return {float(factor): self.allocation.nodes[self.slowdowns == factor] for factor in np.unique(self.slowdowns)}


@lru_cache(maxsize=64)
def allocate(
    topology: Topology, nodes: int, per_node: int | None = None, servers: int = 0, sockets_only: bool = False
) -> Allocation:
    installed = topology.node.devices
    if per_node and per_node > installed:
        raise InputError(f"{topology.name}: a node has {counted(installed, 'device')}, and {per_node} were asked for")
    cluster = Cluster(topology, nodes + servers, sockets_only)
    order = cluster.placement()
    return Allocation(cluster, order[:nodes], per_node or installed, order[nodes : nodes + servers])
