"""NCCL as it runs: the methods that it may use, and how far each falls short of its links.

The latencies and channel rates are those of NCCL's own estimate (nccl_tuning.py). The figures here add what that
estimate leaves out. They were fitted to published nccl-tests runs; `python -m benchmarks.collectives fit`
does that again, and scores each cluster with the figures fitted without it.
"""

import math

from traincast.collectives.algorithms.in_switch import has_nvls
from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group, channels
from traincast.collectives.library import Ideal, Method, Throughput
from traincast.collectives.nccl_tuning import GB, PROTOCOLS, RCCL_CHANNELS, Tuning
from traincast.devices.op import Operation
from traincast.devices.roofline import OVERLAP_SLOWDOWN
from traincast.fitted import FITTED
from traincast.network.cluster import Cluster, Load
from traincast.network.node import LinkKind

_OVERHEAD = {"ll": 2.0, "ll128": 128 / 120, "simple": 1.0}  # LL sends a flag with every word, LL128 with 120 bytes


HOPS_HIDE_FROM = FITTED["hops-hide-from"]
# The share of NCCL's figure for a PCIe link that carries data between devices.
PCIE_EFFICIENCY = 0.9
# Bytes/s that a device sends to one peer on another node. From one cluster, of H100s with 400 Gbit/s NICs.
DIRECT_PEER_BANDWIDTH = 25 * GB
TCP_VARIATION = FITTED["tcp/variation"]
# A ring enters a node by one rank and leaves by another. A thread that both sends and receives moves these shares of
# that rate: in an all-to-all (from one cluster, Polaris), and in a tree on two nodes (from that and three jobs).
TCP_ALL_TO_ALL, TCP_TWO_NODE_TREE = 0.5, 0.65

# NCCL halves a tree's chunks, down to this many bytes, until it has enough for each level (its src/enqueue.cc).
_LEAST_TREE_CHUNK, _TREE_CHUNKS_PER_LEVEL = 32 * 1024, 4

# A channel holds a fixed number of a GPU's cores, so fewer channels than this slow compute less.
_CHANNELS_FOR_FULL_SLOWDOWN = 4


class Nccl(Ideal):
    def __init__(self, cluster: Cluster, group: Group) -> None:
        super().__init__(cluster, group)
        self.tuning, self.settings = Tuning(cluster, group), cluster.topology.collectives

    def algorithms(self, operation: Operation) -> list[str]:
        if operation in ("all-to-all", "send-receive"):
            return ["direct"]
        group, reduces = self.group, operation == "all-reduce"
        has_channels = self.tuning.domain_nics > 1 or not self.tuning.crosses
        possible = {
            "ring": True,
            "tree": reduces,
            "nvls": reduces and has_nvls(group, self.node_graph) and group.per_domain > 2 and has_channels,
            "sharp": reduces and self.cluster.topology.network.sharp and self.tuning.crosses,
            "pat": operation in ("all-gather", "reduce-scatter") and group.per_domain == 1,
        }
        by_plugin = self.cluster.nic_link.algorithms if self.tuning.crosses else ()
        enabled = self.settings.algorithms or by_plugin or possible
        return [name for name in possible if possible[name] and name in enabled] or ["ring"]

    def protocols(self, algorithm: str) -> list[str]:
        link = self.cluster.nic_link
        # AWS's plugin also allows only Simple without GPUDirect.
        plugin_forbids = link.simple_only or (link.plugin_latency and not self.node_graph.gpu_direct)
        if algorithm not in ("ring", "tree") or (plugin_forbids and self.tuning.crosses):
            return ["simple"]
        usable = [protocol for protocol in PROTOCOLS if protocol != "ll128" or self.tuning.allows_ll128]
        return [name for name in usable if name in (self.settings.protocols or usable)] or ["simple"]

    def link_efficiency(self, operation: Operation, algorithm: str) -> dict[LinkKind, float]:
        efficiency: dict[LinkKind, float] = {} if self.node_graph.nvlink else {"pcie": PCIE_EFFICIENCY}
        if operation == "all-to-all" and (share := self.cluster.nic_link.all_to_all_efficiency) < 1:
            efficiency["nic"] = share
        if self.node_graph.has_tcp_threads:
            slowest = 1 + TCP_VARIATION * math.sqrt(6) / math.pi * math.log(self.group.domains)
            efficiency["tcp"] = 1 / slowest
            if operation == "all-to-all":
                efficiency["tcp"] *= TCP_ALL_TO_ALL
            elif algorithm in ("tree", "nvls") and self.tuning.favours_trees:
                efficiency["tcp"] *= TCP_TWO_NODE_TREE
        return efficiency

    @property
    def connections(self) -> int:
        """Each flow runs on two channels, and over TCP each channel on all its sockets."""
        link = self.cluster.nic_link
        return 2 * link.socket_threads * link.sockets_per_thread

    def flow_limit(self, operation: Operation) -> float:
        limit = self.connections * super().flow_limit(operation)
        return min(limit, DIRECT_PEER_BANDWIDTH) if operation in ("all-to-all", "send-receive") else limit

    def over_distance(self, operation: Operation, size: float, round_: Round, load: Load) -> tuple[float, float]:
        """A ring or a tree has a window for each of NCCL's channels, however many flows stand for those here."""
        wait_s, rate = super().over_distance(operation, size, round_, load)
        if round_.independent:
            return wait_s, rate
        flows = len(channels(self.group, self.node_graph)) / len(self.group.device_sets)
        return wait_s, rate * self.tuning.channels / flows

    def latency_s(self, operation: Operation, method: Method, size: float, round_: Round, hop_s: float) -> float:
        start_s, local_s, network_s = self.tuning.hops(method, round_)
        hops_s = self._local_latency_s(start_s, local_s) + round_.local_hops * self.local_hop_s
        hops_s += network_s + round_.network_hops * hop_s * (2 if method.protocol == "simple" else 1)
        if self.tuning.crosses:
            hops_s *= {"ring": self.settings.ring_latency, "tree": self.settings.tree_latency}.get(method.algorithm, 1)
        bytes_s = self._bytes_s(operation, method, size)
        if method.algorithm == "ring":  # only the links inside nodes fill, since its nodes all send from the start
            bytes_s *= self.tuning.bandwidth / self.tuning.node_bandwidth
        fill = _fill(method) * (self.settings.pipeline_fill if self.tuning.crosses else 1.0)
        return hops_s + fill * math.sqrt(hops_s * bytes_s)

    def _local_latency_s(self, start_s: float, hops_s: float) -> float:
        """Return what NCCL's figures for the start and the hops inside a node come to on this GPU."""
        if not self.node_graph.nvlink or self.group.per_domain == 1:
            return start_s + hops_s
        by_gpu = {
            80: (FITTED["nccl/ampere_start"], FITTED["nccl/ampere_hop"]),
            100: (FITTED["nccl/blackwell_start"], FITTED["nccl/blackwell_hop"]),
        }
        start, hop = by_gpu.get(self.tuning.generation, (1.0, 1.0))
        return FITTED["nccl/nvlink_latency"] * (start * start_s + hop * hops_s)

    def exposed_latency_share(self, operation: Operation, method: Method, size: float, hops_s: float) -> float:
        bytes_s = self._bytes_s(operation, method, size) if method == Method("ring") else 0.0
        return HOPS_HIDE_FROM * hops_s / bytes_s if bytes_s else math.inf

    def _bytes_s(self, operation: Operation, method: Method, size: float) -> float:
        """Return about how long the bytes take on the node's own links."""
        tuning, rate = self.tuning, self.throughput(operation, method, size)
        network = tuning.line_rate * self.cluster.nic_link.payload_share
        if method.algorithm == "ring":  # hops hide behind the TCP stack's time, too
            network = min(network, tuning.tcp_bandwidth)
        elif method.algorithm in ("tree", "nvls") and self.group.domains == 2:
            network *= 2
        links = min(math.inf if method.algorithm == "nvls" else tuning.node_bandwidth, network)
        return size / min(rate.max_rate, links * rate.efficiency / rate.overhead / tuning.sent(operation, method))

    def throughput(self, operation: Operation, method: Method, size: float) -> Throughput:
        efficiency, max_rate = self.tuning.limits(operation, method)
        if method.algorithm == "tree":
            efficiency, max_rate = efficiency * self.settings.tree_efficiency, max_rate * self.settings.tree_efficiency
        if method.algorithm == "direct":
            max_rate = FITTED["nccl/direct_rate"]
        if self.tuning.crosses and (gap_s := self.cluster.nic_link.message_gap):
            max_rate = min(max_rate, size / (gap_s * self._messages(operation, method, size)))
        overhead = _OVERHEAD[method.protocol]
        efficiency = min(1.0, efficiency * overhead)
        copies = method == Method("ring") or (operation == "all-to-all" and self.node_graph.nvlink)
        # A NIC goes on sending meanwhile, so this counts only where the node's own links are the limit.
        if copies and operation != "broadcast" and self.tuning.bandwidth == self.tuning.node_bandwidth:
            efficiency *= self._sending_share(operation)
        return Throughput(overhead, efficiency, max_rate)

    def _messages(self, operation: Operation, method: Method, size: float) -> float:
        """Return the fewest messages that one channel sends between nodes."""
        group = self.group
        if operation == "all-to-all":
            return group.ranks - group.per_domain
        if method.algorithm == "ring" and operation != "broadcast":  # one in every step
            return group.ranks * self.tuning.sent(operation, method)
        if method.algorithm == "tree":  # each chunk goes up, and comes down
            depth = group.per_domain - 1 + math.log2(group.domains)
            channels = RCCL_CHANNELS if self.node_graph.generation.link == "xgmi" else self.tuning.channels
            return 2 * min(_TREE_CHUNKS_PER_LEVEL * depth, size / (channels * _LEAST_TREE_CHUNK))
        return 1

    def _sending_share(self, operation: Operation) -> float:
        """Return the share of its time in which a rank sends. Its channels also copy one shard locally."""
        tuning, ranks = self.tuning, self.group.ranks
        copy_rate = max(FITTED["nccl/least_copy_rate"], 2 * tuning.channels * tuning.rates.ring_ll128 * GB)
        shards_sent = (2 if operation == "all-reduce" else 1) * (ranks - 1)
        return 1 / (1 + tuning.bandwidth / (shards_sent * copy_rate))

    def estimate_s(self, operation: Operation, method: Method, size: float, round_: Round) -> float | None:
        if not (self.settings.tuned and method.algorithm in ("ring", "tree")):
            return self.tuning.estimate_s(operation, method, size, round_)
        hops_s = self.latency_s(operation, method, size, round_, self.cluster.nic_link.latency_s)
        exposed = min(1.0, self.exposed_latency_share(operation, method, size, hops_s))
        return hops_s * exposed + self._bytes_s(operation, method, size)

    def slowdown(self, load: Load) -> float:
        return OVERLAP_SLOWDOWN * min(1.0, self.tuning.channels / _CHANNELS_FOR_FULL_SLOWDOWN)


def _fill(method: Method) -> float:
    by_protocol = {
        "tree": (FITTED["nccl/tree_ll_fill"], FITTED["nccl/tree_ll128_fill"], FITTED["nccl/tree_simple_fill"]),
        "ring": (0.0, FITTED["nccl/ring_ll128_fill"], FITTED["nccl/ring_simple_fill"]),
    }
    if method.algorithm in by_protocol:
        return by_protocol[method.algorithm][PROTOCOLS.index(method.protocol)]
    return {"nvls": FITTED["nccl/nvls_fill"], "direct": FITTED["nccl/direct_fill"]}.get(method.algorithm, 0.0)
