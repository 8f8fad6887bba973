"""NCCL's own estimate of a collective's time, by which it picks an algorithm and a protocol.

The figures are those of NCCL 2.30 (src/graph/tuning.cc and search.cc). Like NCCL, the estimate knows the inside of a
node and the NICs' line rate, and nothing of the fabric or of a link's efficiency. It treats an NVLink domain as one
node. benchmarks/README.md lists where it departs from the source.
"""

import math
from functools import cached_property
from typing import NamedTuple

from traincast.collectives.algorithms.in_switch import has_nvls
from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group, channels, nics_used
from traincast.collectives.library import Method
from traincast.devices.op import Operation
from traincast.network.cluster import Cluster
from traincast.network.traffic import Flow
from traincast.traces.bus import bus_factor

US, GB = 1e-6, 1e9
PROTOCOLS = ("ll", "ll128", "simple")


class Latencies(NamedTuple):
    """Microseconds to start, and for a hop over NVLink, over PCIe and over the network."""

    start: float
    nvlink: float
    pcie: float
    network: float


class Hops(NamedTuple):
    """Seconds to start, for all the hops inside NVLink domains or nodes, and for all those between them."""

    start_s: float
    local_s: float
    network_s: float


class Rates(NamedTuple):
    """One GPU generation's limits in GB/s. A triple is for one node, two nodes, and more."""

    ll: tuple[float, float, float]  # all channels together; the rest are for one channel
    ring_ll128: float
    tree_ll128: tuple[float, float, float]
    tree: tuple[float, float, float]
    nvls_tree: tuple[float, float, float]
    nvls_efficiency: float
    fastest_channel: float
    nvlink_channels: int


# By protocol.
_RING = (Latencies(6.6, 0.6, 1.0, 2.7), Latencies(14.0, 1.9, 2.5, 4.0), Latencies(8.4, 3.4, 5.7, 14.0))
_TREE = (Latencies(6.8, 0.6, 1.0, 5.0), Latencies(14.0, 1.25, 1.9, 8.5), Latencies(8.4, 4.0, 4.0, 14.0))
_RING_EFFICIENCY = (0.5, 0.92, 1.0)
_TREE_EFFICIENCY = (0.92 / 3.8, 0.92 * 120 / 128, 0.92)
_ONE_NODE_TREE_LL128 = 0.92 * 7 / 9
_NVLS = Latencies(0.0, 25.0, 25.0, 20.9)
_SHARP = Latencies(0.0, 2.8, 2.8, 30.0)
_NVLS_SHARP = Latencies(0.0, 25.0, 25.0, 18.0)
_PAT = Latencies(8.0, 0.0, 0.0, 14.0 / 3.5)
_PAT_RANK_US, _PAT_EFFICIENCY = 2.8, 0.75
# The estimate marks trees down at middling sizes: by protocol, for each power of two from 64 B to 256 MiB.
_TREE_BY_SIZE = (
    (1, 1, 1, 1, .9, .8, .7, .7, .7, .7, .6, .5, .4, .4, .5, .6, .7, .8, .9, 1, 1, 1, 1, 1),
    (1, 1, 1, 1, 1, .9, .8, .8, .8, .7, .6, .6, .6, .6, .6, .6, .8, .9, .9, .9, .9, 1, 1, 1),
    (.9, .9, .9, .9, .9, .9, .9, .8, .7, .6, .6, .5, .5, .5, .5, .6, .7, .8, .7, .7, .8, .9, .9, 1),
)  # fmt: skip
# By the compute capability that each begins at: Volta and older, Ampere, Hopper, Blackwell.
_RATES = {
    0: Rates((39, 39, 20.4), 20, (20, 20, 20), (26.5, 18.5, 10), (0, 18.5, 10), 0.85, 40, 12),
    80: Rates((87.7, 22.5, 19), 20, (20, 20, 20), (24, 23.6, 17.8), (0, 23.6, 17.8), 0.85, 40, 12),
    90: Rates((141, 39, 20.4), 36.7, (36.7, 36.7, 29), (38.7, 41.4, 36), (0, 57.7, 45.5), 0.85, 60, 12),
    100: Rates((282, 39, 20.4), 34.5, (55.6, 31.67, 20), (70, 42.8, 24), (0, 96, 43.8), 0.74, 90, 16),
}
_MAX_CHANNELS = 32  # that the search finds; each then runs twice
RCCL_CHANNELS = 28  # four for each link of an MI300X; assumed
_SPLIT_ABOVE = 25.5 * GB  # the search splits a faster channel in two
# Inside nodes the search gives a tree the fastest of its speeds below twice the NIC's, such as 20 GB/s beside 12.
_TREE_INSIDE = 5 / 3


class Tuning:
    """What NCCL works out about one communicator when it sets it up."""

    def __init__(self, cluster: Cluster, group: Group) -> None:
        self.node_graph, self.nic_link, self.group = cluster.node_graph, cluster.nic_link, group
        self.crosses = group.domains > 1
        self.over_tcp = self.crosses and self.nic_link.transport == "tcp"
        self.nics = list(nics_used(self.node_graph, group.device_sets[0]))
        generation = self.node_graph.generation
        # AMD's RCCL has tables of its own, for which Hopper's stand in.
        capability = generation.compute_capability or (90 if generation.link else 0)
        self.generation = max(first for first in _RATES if first <= capability)
        self.rates = _RATES[self.generation]

    @cached_property
    def node_bandwidth(self) -> float:
        """What rings inside one node or NVLink domain carry together."""
        if self.group.per_domain == 1:
            return math.inf
        if self.node_graph.nvlink and self.node_graph.has_nvswitch:
            return self.node_graph.nvlink.bandwidth
        rings = channels(Group(self.group.nodes[:1, :1], self.group.device_sets[:1]), self.node_graph)
        lanes = [lane for ring in rings for lane in (*ring.chain(1), Flow(ring.order[-1], ring.order[0], ring.share))]
        return 1 / float((self.node_graph.inside(tuple(lanes)) / self.node_graph.capacity).max())

    @cached_property
    def domain_nics(self) -> int:
        return len(self.nics) * min(int(rows.sizes.min()) for rows in self.group.by_domain)

    @cached_property
    def line_rate(self) -> float:
        """That of all the NICs that one domain uses, or of their PCIe links if those are slower."""
        each = min(self.nic_link.bandwidth, self.node_graph.pcie_bandwidth / self.nic_link.payload_share)
        return self.domain_nics * each if self.crosses else math.inf

    @cached_property
    def tcp_bandwidth(self) -> float:
        return (self.node_graph.node.tcp_bandwidth or self.node_graph.rank_tcp_bandwidth) if self.over_tcp else math.inf

    @cached_property
    def bandwidth(self) -> float:
        return min(self.line_rate, self.tcp_bandwidth, self.node_bandwidth)

    @cached_property
    def channels(self) -> int:
        """The rings or trees that the search finds."""
        nvlink = self.node_graph.nvlink
        if nvlink and not self.crosses:
            if self.node_graph.generation.link == "xgmi":
                return RCCL_CHANNELS
            return min(nvlink.lanes, self.rates.nvlink_channels)
        needed = math.ceil(self.bandwidth / (self.rates.fastest_channel * GB))
        found = max(self.domain_nics if self.crosses else 1, needed)
        splits = self.bandwidth / found > _SPLIT_ABOVE and (self.generation < 90 or found <= 4)
        return min(_MAX_CHANNELS, 2 * found if splits else found)

    @cached_property
    def favours_trees(self) -> bool:
        """A tree on two nodes sends the buffer once, not twice. Logs of Volta and older on RDMA show no such gain."""
        has_nvlink = self.node_graph.nvlink is not None and self.group.per_domain > 1
        return self.group.domains == 2 and has_nvlink and (self.generation >= 80 or self.over_tcp)

    @cached_property
    def allows_ll128(self) -> bool:
        nvlink = self.node_graph.nvlink
        inside = self.group.per_domain == 1 or (nvlink is not None and nvlink.lanes >= 6)
        between = self.nic_link.ll128 and all(map(self.node_graph.is_direct, self.nics))
        return inside and (between or not self.crosses)

    def uses_nvls(self, method: Method) -> bool:
        return method.algorithm == "nvls" or (method.algorithm == "sharp" and has_nvls(self.group, self.node_graph))

    def hops(self, method: Method, round_: Round) -> Hops:
        """Return the latency in NCCL's own table."""
        protocol = PROTOCOLS.index(method.protocol)
        if method.algorithm == "pat":
            network_us = round_.network_hops * _PAT.network + self.group.ranks * _PAT_RANK_US
            return Hops(_PAT.start * US, 0.0, network_us * US)
        sharp = _NVLS_SHARP if self.uses_nvls(method) else _SHARP
        table = {"tree": _TREE[protocol], "nvls": _NVLS, "sharp": sharp}.get(method.algorithm, _RING[protocol])
        local, network = table.nvlink if self.node_graph.nvlink else table.pcie, table.network
        if method.algorithm == "ring" and self.crosses:
            local = max(local, 3.0 if method.protocol == "simple" else 1.0)
            network = _TREE[protocol].network if self.group.per_domain == 1 else network
        return Hops(table.start * US, round_.local_hops * local * US, round_.network_hops * network * US)

    def sent(self, operation: Operation, method: Method) -> float:
        """Return the bytes that a rank sends for each byte of the collective."""
        return 2.0 if method.algorithm == "tree" else bus_factor(operation, self.group.ranks)

    def limits(self, operation: Operation, method: Method) -> tuple[float, float]:
        """Return the share of its links that a method fills with data, and the most bytes a second of its channels."""
        protocol, nodes = PROTOCOLS.index(method.protocol), min(self.group.domains, 3) - 1
        rates, per_channel = self.rates, GB * self.channels / self.sent(operation, method)
        if self.uses_nvls(method):
            return (1.0 if self.crosses else rates.nvls_efficiency), self._nvls_rate(method)
        if method.algorithm == "pat":
            return _PAT_EFFICIENCY, math.inf
        ll_cap = rates.ll[nodes] * GB / self.sent(operation, method)
        if method.algorithm != "tree":
            return _RING_EFFICIENCY[protocol], (ll_cap, rates.ring_ll128 * per_channel, math.inf)[protocol]
        efficiency = _ONE_NODE_TREE_LL128 if (protocol, nodes) == (1, 0) else _TREE_EFFICIENCY[protocol]
        cap = rates.tree[nodes] * per_channel * efficiency / _TREE_EFFICIENCY[2]
        return efficiency, min(cap, (ll_cap, rates.tree_ll128[nodes] * per_channel, math.inf)[protocol])

    def _nvls_rate(self, method: Method) -> float:
        """Return the bytes a second of an all-reduce in the NVSwitch, in which each device heads one channel."""
        rates, heads = self.rates, self.group.per_domain
        inside = min(self.node_bandwidth / (1 + 1 / heads), heads * rates.fastest_channel * GB) * rates.nvls_efficiency
        if method.algorithm == "sharp" or not self.crosses:
            return inside
        cap = rates.nvls_tree[min(self.group.domains, 3) - 1] * GB * min(heads, _MAX_CHANNELS)
        return min(inside, cap / bus_factor("all-reduce", self.group.ranks))

    def estimate_s(self, operation: Operation, method: Method, size: float, round_: Round) -> float | None:
        """Return None for an algorithm that is not NCCL's to choose."""
        efficiency, cap = self.limits(operation, method)
        bandwidth, sent, plateau, by_size = self.bandwidth, self.sent(operation, method), 1.0, 1.0
        if method.algorithm == "ring":
            full = self.crosses and size >= 128 * self.channels * self.group.ranks
            if full and method.protocol == "simple" and operation == "all-reduce":
                plateau = 1.4 if self.generation else 1.9
        elif method.algorithm == "tree":
            if self.favours_trees:
                fastest = self.domain_nics * self.rates.fastest_channel * GB
                bandwidth = max(bandwidth, min(_TREE_INSIDE * bandwidth, fastest, self.node_bandwidth))
            table = _TREE_BY_SIZE[PROTOCOLS.index(method.protocol)]
            by_size = table[min(int(math.log2(max(size, 64) / 64)), len(table) - 1)]
        elif method.algorithm == "nvls":
            bandwidth = min(self.line_rate, self.tcp_bandwidth) * (2 if self.group.domains == 2 else 1)
        elif method.algorithm == "sharp":
            bandwidth, sent = min(self.line_rate, math.inf if self.uses_nvls(method) else self.node_bandwidth / 2), 1.0
        elif method.algorithm != "pat":
            return None
        hop_s = self.nic_link.latency_s if self.over_tcp else self.nic_link.plugin_latency
        links_s = round_.network_hops * hop_s * (2 if method.protocol == "simple" else 1)  # Simple also flushes
        rate = min(bandwidth * efficiency / sent, cap) * by_size
        return (sum(self.hops(method, round_)) + links_s) * plateau + size / rate
