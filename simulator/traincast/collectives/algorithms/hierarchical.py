"""Reduce-scatter inside each node, all-reduce each device's shard between nodes, then all-gather; none overlap."""

from dataclasses import replace

from traincast.collectives.algorithms.ring import ring
from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group
from traincast.devices.op import Operation
from traincast.network.node import NodeGraph


def hierarchical(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    each_node = Group(group.nodes.reshape(-1, 1), group.device_sets)
    each_shard = replace(group, device_sets=tuple((device,) for devices in group.device_sets for device in devices))
    inside = ring("reduce-scatter", each_node, node_graph) if group.per_node > 1 else []
    between = ring(operation, each_shard, node_graph, 1 / group.per_node) if group.node_count > 1 else []
    return inside * (operation != "all-gather") + between + inside * (operation != "reduce-scatter")
