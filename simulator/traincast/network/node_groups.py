"""The kinds of node in a cluster, each with its own links inside and its own NICs."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from traincast.network.node import NodeGraph, node_graph_of
from traincast.network.topology import GroupNetwork, NodeKind, Topology
from traincast.network.traffic import Floats, Flow, Ints


@dataclass(frozen=True, eq=False)
class NodeGroup:
    """Consecutive nodes of one kind."""

    kind: NodeKind
    graph: NodeGraph
    numbers: range

    def holds(self, nodes: Ints) -> np.typing.NDArray[np.bool_]:
        return (nodes >= self.numbers.start) & (nodes < self.numbers.stop)

    def own(self, lanes: tuple[Flow, ...]) -> tuple[Flow, ...]:
        """Return flows that were laid out for another kind of node, on this kind's NICs."""
        return tuple(lane._replace(rail=lane.rail % self.kind.node.nics) for lane in lanes)


def groups_of(topology: Topology, size: int, taken: Ints, sockets_only: bool) -> tuple[NodeGroup, ...]:
    """Return the groups of a cluster of `size` nodes. If a job has `taken` any without RDMA, all speak TCP."""
    kinds = topology.node_groups or (
        NodeKind.model_construct(
            count=size, node=topology.node, network=GroupNetwork(link=topology.network.link), purchase=topology.purchase
        ),
    )
    ends = list(accumulate(kind.count for kind in kinds))
    used = set(np.searchsorted(ends, taken, side="right").tolist()) if kinds[1:] else set()
    over_tcp = sockets_only or any(kinds[at].network.link.transport == "tcp" for at in used)
    return tuple(
        NodeGroup(
            kind,
            node_graph_of(kind.node, kind.network.link.over_tcp() if over_tcp else kind.network.link, sockets_only),
            range(end - kind.count, end),
        )
        for kind, end in zip(kinds, ends, strict=True)
    )


def plainest(groups: list[NodeGroup]) -> NodeGroup:
    """Return the group for which a collective among them all is laid out. NCCL, too, takes what every node can do."""

    def abilities(group: NodeGroup) -> tuple[float, ...]:
        graph = group.graph
        has = graph.nvlink is not None, graph.has_nvswitch, bool(graph.nvlink and graph.nvlink.reduces)
        return (*has, graph.node.nics * graph.nic_link.bandwidth, graph.nvlink.bandwidth if graph.nvlink else 0.0)

    return min(groups, key=abilities)


def side_by_side(groups: tuple[NodeGroup, ...], group: NodeGroup, template: Floats) -> Floats:
    """Return one group's bytes on its links, in a row that holds the links of all groups."""
    return np.concatenate([template if one is group else np.zeros(len(one.graph.links)) for one in groups])
