"""NCCL's parallel aggregated trees (PAT): all-gather and reduce-scatter among one device a node, in log N hops.

A rank sends what a ring would: half to the rank 1 ahead, a quarter to the rank 2 ahead, an eighth to that 4 ahead, ...
"""

import math

import numpy as np

from traincast.collectives.algorithms.round import Round
from traincast.collectives.algorithms.tree import heads
from traincast.collectives.group import Group
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.network.node import NodeGraph
from traincast.network.traffic import Traffic


def pat(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    if group.per_domain > 1:
        raise InputError("the algorithm pat needs groups with one device in each node or NVLink domain")
    count, nodes = group.ranks, np.arange(group.ranks)
    hops = math.ceil(math.log2(count))
    traffic: list[Traffic] = []
    for distance in (2**hop for hop in range(hops)):
        shards = len(range(distance, count, 2 * distance))
        traffic += group.between(nodes, (nodes + distance) % count, heads(group, node_graph, shards / count))
    return [Round((traffic,), 0, hops)]
