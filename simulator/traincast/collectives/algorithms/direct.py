"""Point-to-point flows: all-to-all, and each rank sending to the next."""

import math

import numpy as np

from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group, over_nics
from traincast.devices.op import Operation
from traincast.network.node import NodeGraph
from traincast.network.traffic import AllToAll, Flow, PointToPoint, Traffic

# Peers that a rank talks to at once in an all-to-all; each further round costs a hop. An assumption.
PEERS_AT_ONCE = 16


def direct(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    crosses = group.domains > 1
    if operation == "send-receive":
        ranks = np.arange(group.ranks - 1 if group.one_way else group.ranks)
        traffic = group.between_ranks(node_graph, ranks, (ranks + 1) % group.ranks, 1.0)
        return [Round((traffic,), not crosses, crosses, independent=True)]
    share = 1 / group.ranks
    ends = [(one, other) for devices in group.device_sets for one in devices for other in devices]
    inside = group.inside([Flow(one, other, share) for one, other in ends if one != other])
    # A flow leaves on the rail of the device that it is for, so that it need not change rails (PXN).
    lanes = tuple(lane for one, other in ends for lane in over_nics(one, other, share, node_graph.nics_of[other]))
    between = _all_pairs(group, lanes) if group.node_count > 1 else []
    rounds = math.ceil((group.ranks - 1) / PEERS_AT_ONCE)
    bundles = tuple(part for part in (inside, between) if part) if crosses else (inside + between,)
    return [Round(bundles, rounds * (not crosses), rounds * crosses, independent=True)]


def _all_pairs(group: Group, lanes: tuple[Flow, ...]) -> list[Traffic]:
    """Routing an AllToAll costs as much as the cluster has nodes, so many small groups are listed pair by pair."""
    if len(group.nodes) < group.node_count:
        return [AllToAll(nodes, nodes, lanes) for nodes in group.nodes]
    sources, targets = np.nonzero(~np.eye(group.node_count, dtype=bool))
    return [PointToPoint(group.nodes[:, sources].ravel(), group.nodes[:, targets].ravel(), lanes)]
