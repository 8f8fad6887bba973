"""What a collective library adds to an algorithm's flows. `ideal` adds nothing; gloo and MPI work on the CPU."""

import math
from dataclasses import dataclass

from traincast.collectives.algorithms.round import Round
from traincast.collectives.group import Group
from traincast.devices.op import Operation
from traincast.network.cluster import Cluster, Load
from traincast.network.links import Transport
from traincast.network.node import LinkKind
from traincast.traces.bus import bus_factor
from traincast.units import MIB

CPU_BANDWIDTH = 10e9  # bytes/s read and written by one thread
# Bytes that one connection has under way. Linux's send buffer grows to 4 MiB, of which a connection keeps this much in
# flight (measured on the testbed, at 100 ms); over RDMA it is NCCL's buffer for a channel (NCCL_BUFFSIZE).
WINDOW_BYTES: dict[Transport, float] = {"tcp": 2.75 * MIB, "rdma": 4 * MIB}
GLOO_PIECE_BYTES = 1 * MIB  # the largest that a ring sends at a time (allreduce.cc)
# Bytes/s of a copy between a device and pageable host memory: about half of PCIe 3's. Assumed.
STAGING_BANDWIDTH = 6e9
# Bytes/s that one MPI rank sends, receives and adds. With the copies, this is between the OSU all-reduces of CUDA
# buffers on ABCI (1.5 to 1.8 GB/s) and Horovod over MPI on Azure (about 1.1); benchmarks/README.md cites both.
MPI_RANK_BANDWIDTH = 1.4e9
MPI_LAUNCH_S = 20e-6  # the two copies of a small message, from the same OSU logs


@dataclass(frozen=True, slots=True)
class Method:
    """An algorithm, and the protocol that carries it."""

    algorithm: str
    protocol: str = "simple"

    def __str__(self) -> str:
        return self.algorithm if self.protocol == "simple" else f"{self.algorithm}/{self.protocol.upper()}"


@dataclass(frozen=True, slots=True)
class Throughput:
    overhead: float = 1.0  # bytes on the wire for each byte of data
    efficiency: float = 1.0
    max_rate: float = math.inf  # bytes of data a second


def window_bytes(cluster: Cluster) -> float:
    return cluster.topology.network.window or WINDOW_BYTES[cluster.nic_link.transport]


def connection_rate(cluster: Cluster, load: Load) -> float:
    """Return the most bytes a second that a window lets one connection send over the load's longest route."""
    return window_bytes(cluster) / (2 * (load.longest_delay_s + load.hop_s))


class Ideal:
    """The textbook: each hop costs its link's latency, and every byte moves at the rate of the links."""

    at_once = 1  # collectives of one communicator that run side by side
    swap_efficiency = 1.0  # of a send to a rank that sends back at the same time

    def __init__(self, cluster: Cluster, group: Group) -> None:
        self.cluster, self.node_graph, self.group = cluster, cluster.node_graph, group
        link = cluster.node_graph.node.link
        self.local_hop_s = link.latency if link else 0.0

    def runs_as(self, operation: Operation) -> Operation:
        return operation

    def algorithms(self, operation: Operation) -> list[str]:
        """Return those that the library chooses among by itself."""
        return ["direct"] if operation in ("all-to-all", "send-receive") else ["ring"]

    def protocols(self, algorithm: str) -> list[str]:
        return ["simple"]

    def exposed_latency_share(self, operation: Operation, method: Method, size: float, hops_s: float) -> float:
        """Return the fraction of hop latency that is not overlapped with sending; one or more means all of it."""
        return math.inf

    def latency_s(self, operation: Operation, method: Method, size: float, round_: Round, hop_s: float) -> float:
        return round_.local_hops * self.local_hop_s + round_.network_hops * hop_s

    def throughput(self, operation: Operation, method: Method, size: float) -> Throughput:
        return Throughput()

    def link_efficiency(self, operation: Operation, algorithm: str) -> dict[LinkKind, float]:
        """Return the share that the library can use of some kinds of link inside a node."""
        return {}

    def flow_limit(self, operation: Operation) -> float:
        """Return the most bytes a second that one flow between nodes carries, over all its connections."""
        return self.cluster.nic_link.flow_bandwidth or math.inf

    @property
    def connections(self) -> int:
        """That carry one flow between nodes."""
        return 1

    def over_distance(self, operation: Operation, size: float, round_: Round, load: Load) -> tuple[float, float]:
        """Return the wait that links with a latency of their own add, and the most bytes a second that they allow.

        Data crosses them as often as its hops do on average, and at least once; a sum has to come back. A connection
        sends one window for each round trip.
        """
        least = min(round_.network_hops, 2 if operation == "all-reduce" else 1)
        wait_s = max(round_.network_hops * load.mean_delay_s, least * load.longest_delay_s)
        return wait_s, self.connections * connection_rate(self.cluster, load) / load.flow_share

    def estimate_s(self, operation: Operation, method: Method, size: float, round_: Round) -> float | None:
        """Return the time that the library itself expects, if it compares methods that way."""
        return None

    def slowdown(self, load: Load) -> float:
        """Return how much longer compute takes while this load runs."""
        return 0.0


class Mpi(Ideal):
    """An MPI that stages device buffers through the host: copy out, exchange and add on one core, copy back.

    None of these overlap. Small messages take a logarithmic number of hops, and large ones move a ring's bytes.
    """

    def latency_s(self, operation: Operation, method: Method, size: float, round_: Round, hop_s: float) -> float:
        ranks = self.group.ranks
        hops = min(round_.network_hops, 2 * math.log2(ranks))
        host_s = size * (2 / STAGING_BANDWIDTH + bus_factor(operation, ranks) / MPI_RANK_BANDWIDTH)
        return MPI_LAUNCH_S + hops * hop_s + host_s


class Gloo(Ideal):
    """PyTorch's CPU library, after its allreduce.cc, allgather.cc, alltoall.cc and broadcast.cc.

    A rank sends a piece only once its peer has asked for it. The wait for a core to do that on is left out.
    """

    at_once = 2  # PyTorch gives it two worker threads
    swap_efficiency = 0.5  # the later rank's request for data queues behind its own data, so the two take turns

    def runs_as(self, operation: Operation) -> Operation:
        return "all-reduce" if operation == "reduce-scatter" else operation

    def latency_s(self, operation: Operation, method: Method, size: float, round_: Round, hop_s: float) -> float:
        ranks, hops = self.group.ranks, round_.local_hops + round_.network_hops
        if operation == "broadcast":  # a binomial tree
            return math.ceil(math.log2(ranks)) * hop_s
        fixed_s = round_.local_hops * self.local_hop_s
        if operation in ("all-gather", "reduce-scatter"):  # PyTorch copies the buffer, and a shard, to run them
            fixed_s += 2 * size * (1 + 1 / ranks) / CPU_BANDWIDTH
        if method.algorithm != "ring":
            return fixed_s + hops * hop_s
        # Two pieces are in flight, so one's time on the wire hides the other's latency, except at each lap's start.
        laps = 2 if self.runs_as(operation) == "all-reduce" else 1
        piece_s = min(size / (2 * ranks), GLOO_PIECE_BYTES) / self.cluster.nic_link.bandwidth
        return fixed_s + max(laps * hop_s, hops * (hop_s - piece_s))

    def throughput(self, operation: Operation, method: Method, size: float) -> Throughput:
        group = self.group
        if operation == "broadcast":  # each round of the tree sends whole copies from the root's node
            senders, reached = (group.per_node, group.node_count) if group.node_count > 1 else (1, group.ranks)
            return Throughput(overhead=senders * math.ceil(math.log2(reached)))
        if operation == "all-gather" and group.ranks == 2:
            # On their one connection, the later rank's request for each half queues behind a half that it sends:
            # two halves take the time of three.
            return Throughput(efficiency=2 / 3)
        if operation == "all-to-all":  # likewise, the last rank's last request: one part comes after all the others
            return Throughput(efficiency=1 - 1 / group.ranks)
        return Throughput()

    def over_distance(self, operation: Operation, size: float, round_: Round, load: Load) -> tuple[float, float]:
        """A ring asks for two pieces at a time, and each request has to cross before its piece can.

        On a busy link a request also queues behind a piece, and on the one connection of two ranks behind both.
        """
        wait_s, rate = super().over_distance(operation, size, round_, load)
        ranks, delay_s = self.group.ranks, load.longest_delay_s
        if operation == "broadcast":
            return 2 * delay_s, rate
        if operation in ("all-to-all", "send-receive"):
            return wait_s, rate
        laps = 1 if operation == "all-gather" else 2
        pieces = 2 if operation == "all-gather" else max(2, math.ceil(size / ranks / GLOO_PIECE_BYTES))  # of a rank
        pairs, wire_s = laps * math.ceil((ranks - 1) * pieces / 2), size / load.rate
        wait_s = (pairs + laps) * delay_s
        whole_s = 2 * pairs * delay_s + wire_s * (1.0 if ranks == 2 else (pairs + laps) / (2 * pairs))
        return wait_s, min(rate, size / max(wire_s, whole_s - wait_s))

    def slowdown(self, load: Load) -> float:
        """Its threads take the CPU from training in proportion to the bytes they move, up to an equal share."""
        busy = min(0.5, load.rate / load.limits.get("tcp", math.inf))
        return busy / (1 - busy)
