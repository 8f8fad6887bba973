"""A torus: each node has a router with one link to each neighbour, at one NIC's line rate.

Flows go one dimension after another, the short way round; a tie is split evenly. Nodes are numbered
along the first dimension first.
"""

from math import prod

import numpy as np

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError
from traincast.network.shapes.fabric import Fabric
from traincast.network.topology import Topology
from traincast.network.traffic import AllToAll, Floats, Ints, PointToPoint, tally


class Torus(Fabric):
    first_hops = 1

    def __init__(self, topology: Topology, nodes: int, payload: float) -> None:
        given = topology.network.dimensions or ()
        self.sides = _near_cube(nodes, given[0]) if len(given) == 1 else given
        self.nodes = prod(self.sides)
        if self.nodes > 2 * MAX_NODES:
            raise InputError(f"network.dimensions: {self.nodes:,} nodes pass the limit of {MAX_NODES:,}")
        self.leaf_of = np.arange(self.nodes) // self.sides[0]
        self.capacity = np.full(len(self.sides) * 2 * self.nodes, payload)  # by dimension, direction, node left

    def _axes(self) -> list[tuple[int, int]]:
        """Return each dimension's side, and the step in node number along it."""
        return [(side, prod(self.sides[:axis])) for axis, side in enumerate(self.sides)]

    def pairs(self, flows: PointToPoint) -> Floats:
        loads = []
        for side, stride in self._axes():
            # Earlier dimensions are already the target's, and later ones still the source's.
            line = flows.sources // (stride * side) * stride + flows.targets % stride
            start, end = flows.sources // stride % side, flows.targets // stride % side
            for first, hops in ((start, (end - start) % side), ((end + 1) % side, (start - end) % side)):
                load = _arcs(line, first, hops, self.nodes // side, side)
                loads.append(load.reshape(-1, stride, side).transpose(0, 2, 1).ravel())
        return np.concatenate(loads) * sum(lane.share for lane in flows.lanes)

    def everyone(self, flows: AllToAll) -> Floats:
        senders, receivers = tally(flows.sources, self.nodes), tally(flows.targets, self.nodes)
        loads = []
        for side, stride in self._axes():
            starts = senders.reshape(-1, side, stride).sum(axis=2)[:, None, :]  # by the later coordinates
            ends = receivers.reshape(-1, side, stride).sum(axis=0).T[None, :, :]  # by the earlier ones
            forward, back = _one_way(starts, ends), _one_way(starts[..., ::-1], ends[..., ::-1])[..., ::-1]
            loads += [forward.transpose(0, 2, 1).ravel(), back.transpose(0, 2, 1).ravel()]
        return np.concatenate(loads) * sum(lane.share for lane in flows.lanes)

    def link_name(self, link: int) -> str:
        axis, back, node = np.unravel_index(link, (len(self.sides), 2, self.nodes))
        return f"node {node}: torus link {'-' if back else '+'}{'xyzuvw'[axis]}"


def _near_cube(nodes: int, dimensions: int) -> tuple[int, ...]:
    sides: list[int] = []
    for left in range(dimensions, 0, -1):
        sides.append(int(np.ceil(nodes ** (1 / left) - 1e-9)))
        nodes = -(-nodes // sides[-1])
    return tuple(sides)


def _arcs(line: Ints, first: Ints, hops: Ints, lines: int, side: int) -> Floats:
    """Count, on rings of `side` links, the arcs of `hops` links from `first` that are the short way."""
    weight = (hops > 0) * ((2 * hops < side) + 0.5 * (2 * hops == side))
    at, size = line * 2 * side + first, lines * 2 * side
    unrolled = (np.bincount(at, weight, size) - np.bincount(at + hops, weight, size)).reshape(lines, -1).cumsum(axis=1)
    return np.asarray(unrolled[:, :side] + unrolled[:, side:], dtype=np.float64)


def _one_way(starts: Floats, ends: Floats) -> Floats:
    """Return the flows on each forward link of a ring, where each start sends to each end that is nearer forwards.

    A link carries what the one before it did, plus the flows that start at its node, less those that end there.
    """
    side = starts.shape[-1]
    reach = np.arange(side)
    weight = (reach > 0) * ((2 * reach < side) + 0.5 * (2 * reach == side))

    def around(values: Floats, kernel: Floats) -> Floats:
        turned = np.fft.irfft(np.fft.rfft(values) * np.fft.rfft(kernel), side)
        return np.round(2 * turned) / 2  # counts are whole or halves

    leaving = starts * around(ends, np.roll(weight[::-1], 1))
    arriving = ends * around(starts, weight)
    change = (leaving - arriving).cumsum(axis=-1)
    flow_hops = (ends * around(starts, weight * reach)).sum(axis=-1, keepdims=True)
    load: Floats = np.maximum(change + (flow_hops - change.sum(axis=-1, keepdims=True)) / side, 0.0)
    return load
