"""All-reduce by switches that add: an NVSwitch inside the node (NVLS), or the network's (SHARP)."""

import math

from traincast.collectives.algorithms import tree
from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.network.node import NodeGraph
from traincast.network.traffic import NVSWITCH, Flow, InSwitchReduce, Traffic


def has_nvls(group: Group, node_graph: NodeGraph) -> bool:
    usable = node_graph.has_nvswitch and not node_graph.sockets_only
    return bool(usable and node_graph.nvlink and node_graph.nvlink.reduces and group.per_domain > 1)


def _through_nvswitch(group: Group) -> list[Traffic]:
    """The switch reads each device's whole buffer, and each device sends its summed shard to be copied to all."""
    share = 1 + 1 / group.per_domain
    devices = [device for devices in group.device_sets for device in devices]
    return group.inside([Flow(*ends, share) for one in devices for ends in ((one, NVSWITCH), (NVSWITCH, one))])


def nvls(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    """Between nodes a double binary tree joins the switches' sums (NCCL's NVLSTree)."""
    if not has_nvls(group, node_graph):
        raise InputError("the algorithm nvls needs several devices on an NVSwitch that can reduce (nvlink4 or later)")
    traffic = _through_nvswitch(group) + tree.between_nodes(group, node_graph)
    return [Round((traffic,), 1, 2 * math.log2(group.domains))]


def sharp(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    """Each node sends its sum once, and receives the total once."""
    on_nvswitch = has_nvls(group, node_graph)
    traffic = _through_nvswitch(group) if on_nvswitch else tree.chains(group, node_graph)
    for nodes, starts, sizes in group.by_domain:
        if len(starts) > 1:
            lanes = tuple(tree.heads(group, node_graph, 1 / int(sizes.min())))
            traffic += [InSwitchReduce(row[starts + at], lanes) for row in nodes for at in range(sizes.min())]
    return [Round((traffic,), 1 if on_nvswitch else 2 * (group.per_domain - 1), group.domains > 1)]
