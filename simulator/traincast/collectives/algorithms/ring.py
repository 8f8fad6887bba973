"""Rings: each channel passes through every device of a node, then on to the next node by NVLink or by one NIC."""

import numpy as np

from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group, channels
from traincast.devices.op import Operation
from traincast.network.node import NodeGraph
from traincast.network.traffic import Flow, Ints


def ring(operation: Operation, group: Group, node_graph: NodeGraph, part: float = 1.0) -> list[Round]:
    """An all-reduce goes round twice, a reduce-scatter or all-gather once; a broadcast stops at the last rank.

    `part` is the share of the buffer that this ring handles.
    """
    ranks, domains = group.ranks, group.domains
    closed = operation != "broadcast"
    laps = 2 if operation == "all-reduce" else 1
    share = part * (laps * (ranks - 1) / ranks if closed else 1.0)
    rings = channels(group, node_graph)
    inside = [lane for channel in rings for lane in channel.chain(share)]
    onward = [Flow(channel.order[-1], channel.order[0], share * channel.share, channel.rail) for channel in rings]
    if group.node_count == 1 and closed:
        inside += onward

    def to_next(count: int) -> tuple[Ints, Ints]:
        sources = np.arange(count if closed else count - 1)
        return sources, (sources + 1) % count

    traffic = group.inside(inside) + group.within_domains(onward, closed=domains == 1)
    return [Round((traffic + group.across_domains(to_next, onward),), laps * (ranks - domains), laps * (domains - 1))]
