"""Recursive halving, then doubling: partners 1, 2, 4, ... ranks apart swap a half, a quarter, an eighth, ...

Ranks beyond a power of two first hand their data to a partner, and get the result back at the end. All pairs
finish a round before any starts the next; benchmarks/README.md gives the error of that.
"""

import numpy as np

from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group
from traincast.devices.op import Operation
from traincast.network.node import NodeGraph
from traincast.network.traffic import IntraNode, Ints


def halving_doubling(operation: Operation, group: Group, node_graph: NodeGraph) -> list[Round]:
    def send(sources: Ints, targets: Ints, share: float) -> Round:
        traffic = group.between_ranks(node_graph, sources, targets, share)
        local = all(isinstance(part, IntraNode) for part in traffic)
        return Round((traffic,), local, not local, independent=True)

    rounds = group.ranks.bit_length() - 1
    core, extra = np.arange(2**rounds), np.arange(2**rounds, group.ranks)
    halving = [send(core, core ^ 2**turn, 0.5 ** (turn + 1)) for turn in range(rounds)]
    if not len(extra):
        return halving + halving[::-1]
    return [send(extra, extra - len(core), 1.0), *halving, *halving[::-1], send(extra - len(core), extra, 1.0)]
