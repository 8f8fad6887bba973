"""NCCL's double binary tree: two trees over the NVLink domains carry half the data each; inside one, a chain."""

import math

import numpy as np

from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group, channels
from traincast.devices.op import Operation
from traincast.network.node import NodeGraph
from traincast.network.traffic import Flow, Ints, Traffic


def tree(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    traffic = chains(group, node_graph) + between_nodes(group, node_graph)
    return [Round((traffic,), 2 * (group.per_domain - 1), 2 * math.log2(group.domains))]


def chains(group: Group, node_graph: NodeGraph) -> list[Traffic]:
    """Return the flows that add a node's data up to the device by each NIC, and bring the sum back."""
    down = [lane for channel in channels(group, node_graph) for lane in channel.chain(1.0)]
    inside = group.inside(down + [Flow(lane.target, lane.source, lane.share) for lane in down])
    # Between the nodes of a domain, what matters on a switch is that both ends of a chain send and receive once more.
    ends = [(order[-1], order[0], share) for order, _, share in channels(group, node_graph)]
    onward = [Flow(*pair, share) for last, first, share in ends for pair in ((last, first), (first, last))]
    return inside + group.within_domains(onward, closed=False)


def heads(group: Group, node_graph: NodeGraph, share: float) -> list[Flow]:
    """Return a flow for each channel, from and to the device by its NIC."""
    return [Flow(order[0], order[0], share * part, rail) for order, rail, part in channels(group, node_graph)]


def between_nodes(group: Group, node_graph: NodeGraph) -> list[Traffic]:
    return group.across_domains(_edges, heads(group, node_graph, 0.5))


def _edges(count: int) -> tuple[Ints, Ints]:
    """A node's parent is found from the lowest set bit of its number. The second tree is mirrored, or shifted."""
    child = np.arange(1, count)
    bit = child & -child
    above = (child ^ bit) | (bit << 1)
    parent = np.where(above < count, above, child ^ bit)
    second = [(end + 1) % count if count % 2 else count - 1 - end for end in (child, parent)]
    children, parents = np.concatenate([child, second[0]]), np.concatenate([parent, second[1]])
    return np.concatenate([children, parents]), np.concatenate([parents, children])
