"""The nodes and devices of a cluster that a job was given."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from traincast.collectives.communicator import Communicator
from traincast.collectives.group import Group
from traincast.collectives.mesh import Stride, group_of
from traincast.errors import InputError
from traincast.network.cluster import Cluster
from traincast.network.node_groups import NodeGroup
from traincast.network.topology import Topology
from traincast.network.traffic import Ints
from traincast.units import counted


class RankSpan(NamedTuple):
    """Consecutive ranks on one kind of node."""

    group: NodeGroup
    places: slice  # of its nodes, among the job's
    ranks: range
    per_node: int

    def holds(self, stride: Stride) -> bool:
        """Tell whether no group of an axis reaches beyond it."""
        length = stride.size * stride.step
        return stride.size == 1 or self.ranks.start % length == self.ranks.stop % length == 0


@dataclass(frozen=True, eq=False)
class Allocation:
    """Nodes of a cluster, and the first `per_node` devices of each. It keeps the routes worked out for them."""

    cluster: Cluster
    nodes: Ints
    per_node: int
    server_nodes: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # dedicated parameter servers
    uneven: bool = False  # some nodes have more devices than that, and the job takes those too
    communicators: dict[object, Communicator] = field(default_factory=dict, repr=False)

    @property
    def ranks(self) -> int:
        return self.spans[-1].ranks.stop if self.uneven else len(self.nodes) * self.per_node

    def ranks_on(self, nodes: Ints) -> int:
        if not self.uneven:
            return len(nodes) * self.per_node
        return sum(int(group.holds(nodes).sum()) * group.kind.node.devices for group in self.cluster.groups)

    @property
    def node_count(self) -> int:
        """Its workers' nodes, and its dedicated servers'."""
        return len(self.nodes) + len(self.server_nodes)

    @cached_property
    def nodes_by_group(self) -> dict[NodeGroup, int]:
        """How many nodes of each kind it takes."""
        taken = np.concatenate([self.nodes, self.server_nodes])
        return {group: int(group.holds(taken).sum()) for group in self.cluster.groups_among(taken)}

    @cached_property
    def spans(self) -> list[RankSpan]:
        spans: list[RankSpan] = []
        kinds = self.cluster.group_numbers(self.nodes)
        for start, end in pairwise(_run_edges(kinds)):
            group, first = self.cluster.groups[kinds[start]], spans[-1].ranks.stop if spans else 0
            per_node = group.kind.node.devices if self.uneven else self.per_node
            spans.append(RankSpan(group, slice(start, end), range(first, first + (end - start) * per_node), per_node))
        return spans

    @cached_property
    def site_edges(self) -> list[int]:
        """The places among its nodes at which a site begins, and their number."""
        sites = self.cluster.fabric.sites
        return _run_edges(sites.of_node[self.nodes]) if sites else [0, len(self.nodes)]

    def group(self, ranks: range, stride: Stride) -> Group:
        """Return the groups of an axis among `ranks`. Raises InputError if nodes of unequal size cannot hold them."""
        if not self.uneven:
            return group_of(self.nodes, self.per_node, ranks, stride)
        if span := next((span for span in self.spans if span.ranks == ranks), None):
            return group_of(self.nodes[span.places], span.per_node, range(len(ranks)), stride)
        # A node's further devices add nothing to what its NICs carry, so all are taken to be as small as the smallest.
        fewer, whole = len(self.nodes) * self.per_node, stride.size * stride.step == self.ranks
        if stride.size > 1 and any(
            span.per_node % (stride.step if whole else stride.size * stride.step) for span in self.spans
        ):
            raise self.needs_even_nodes()
        return group_of(
            self.nodes, self.per_node, range(fewer), Stride(fewer // stride.step, stride.step) if whole else stride
        )

    def needs_even_nodes(self) -> InputError:
        return InputError(
            f"{self.cluster.topology.name}: this layout needs equally many GPUs on every node; "
            f"set devices_per_node to {self.per_node}, or split the model only inside nodes"
        )


def _run_edges(values: Ints) -> list[int]:
    return [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]


@lru_cache(maxsize=64)
def allocate(
    topology: Topology, nodes: int, per_node: int | None = None, servers: int = 0, sockets_only: bool = False
) -> Allocation:
    cluster = Cluster(topology, nodes + servers, sockets_only)
    order = cluster.placement()
    workers = order[:nodes]
    if topology.node_groups and not cluster.fabric.sites:  # ranks of one kind are neighbours
        workers = workers[np.argsort(cluster.group_numbers(workers), kind="stable")]
    installed = {group.kind.node.devices for group in cluster.groups_among(workers)}
    if per_node and per_node > min(installed):
        has = counted(min(installed), "device")
        raise InputError(f"{topology.name}: a node has {has}, and {per_node} were asked for")
    uneven = not per_node and len(installed) > 1
    return Allocation(cluster, workers, per_node or min(installed), order[nodes : nodes + servers], uneven)


@lru_cache(maxsize=16)
def with_stages_in_each_site(allocation: Allocation, stages: int) -> Allocation | None:
    """Return the nodes reordered so that every site holds whole pipelines, if each site's can be divided so."""
    sites = np.split(allocation.nodes, allocation.site_edges[1:-1])
    if any(len(site) % stages for site in sites):
        return None
    nodes = np.concatenate([site.reshape(stages, -1) for site in sites], axis=1).ravel()
    return replace(allocation, nodes=nodes, communicators={})
