"""A group of ranks under one library: picks a method for each collective, routes it once, and keeps the routes."""

import math
from collections.abc import Callable
from dataclasses import replace

from traincast.collectives.algorithms.direct import direct
from traincast.collectives.algorithms.halving_doubling import halving_doubling
from traincast.collectives.algorithms.hierarchical import hierarchical
from traincast.collectives.algorithms.in_switch import nvls, sharp
from traincast.collectives.algorithms.pat import pat
from traincast.collectives.algorithms.ring import ring
from traincast.collectives.algorithms.round import Round
from traincast.collectives.algorithms.tree import tree
from traincast.collectives.group import Group
from traincast.collectives.library import Gloo, Ideal, Method, Mpi, Throughput
from traincast.collectives.nccl import Nccl
from traincast.collectives.transfer import Bundle, Phase, Transfer
from traincast.config.choices import AlgorithmName, LibraryName, ProtocolName
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.network.cluster import Cluster, Load
from traincast.network.independent_flows import route_independently
from traincast.network.node import NodeGraph

LIBRARIES: dict[LibraryName, type[Ideal]] = {"nccl": Nccl, "gloo": Gloo, "mpi": Mpi, "ideal": Ideal}
ALGORITHMS: dict[str, tuple[Callable[[Operation, Group, NodeGraph], list[Round]], tuple[Operation, ...]]] = {
    "ring": (ring, ("all-reduce", "reduce-scatter", "all-gather", "broadcast")),
    "tree": (tree, ("all-reduce",)),
    "hierarchical": (hierarchical, ("all-reduce", "reduce-scatter", "all-gather")),
    "halving-doubling": (halving_doubling, ("all-reduce",)),
    "nvls": (nvls, ("all-reduce",)),
    "sharp": (sharp, ("all-reduce",)),
    "pat": (pat, ("reduce-scatter", "all-gather")),
    "direct": (direct, ("all-to-all", "send-receive")),
}


class Communicator:
    """Runs one group's collectives. An `algorithm` or `protocol` other than auto is used wherever it applies."""

    def __init__(
        self,
        cluster: Cluster,
        group: Group,
        library: LibraryName = "nccl",
        algorithm: AlgorithmName = "auto",
        protocol: ProtocolName = "auto",
    ) -> None:
        cluster, group = cluster.seen_by(group.nodes), replace(group, domain_nodes=cluster.domain_nodes)
        self.cluster, self.group, self.library = cluster, group, LIBRARIES[library](cluster, group)
        self._library_name, self._algorithm, self._protocol = library, algorithm, protocol
        self._has_sharp = cluster.topology.network.sharp and cluster.nic_link.transport == "rdma"
        self._rounds: dict[tuple[Operation, str], list[Round]] = {}
        self._loads: dict[Round, list[Load]] = {}
        self._chosen: dict[tuple[Operation, float], Transfer] = {}

    def rounds(self, operation: Operation, algorithm: str) -> list[Round]:
        """Return a collective's rounds. Raises InputError if the hardware lacks what the algorithm needs."""
        if (operation, algorithm) not in self._rounds:
            topology = self.cluster.topology
            if algorithm == "sharp" and not self._has_sharp:
                raise InputError(f'{topology.name}: the algorithm sharp needs RDMA and "network.sharp: true"')
            try:
                rounds = ALGORITHMS[algorithm][0](self.library.runs_as(operation), self.group, self.cluster.node_graph)
            except InputError as error:
                raise InputError(f"{topology.name}: {error}") from None
            self._rounds[operation, algorithm] = rounds
        return self._rounds[operation, algorithm]

    def methods(self, operation: Operation) -> list[Method]:
        """Return the methods that the library may pick from."""
        forced = self._algorithm != "auto" and operation in ALGORITHMS[self._algorithm][1]
        if self._algorithm in ("nvls", "sharp"):  # missing hardware is refused, whichever operation comes first
            self.rounds("all-reduce", self._algorithm)
        usable = [name for name in self.library.algorithms(operation) if name != "sharp" or self._has_sharp]
        algorithms = [self._algorithm] if forced else usable
        methods = [Method(name, protocol) for name in algorithms for protocol in self.library.protocols(name)]
        allowed = [method for method in methods if self._protocol in ("auto", method.protocol)]
        if not allowed and algorithms != ["direct"]:
            cause = f"{self._library_name} cannot use the protocol {self._protocol} for {' or '.join(algorithms)} here"
            why = "; LL128 needs NVLink and RDMA straight to the NIC" if self._protocol == "ll128" else ""
            raise InputError(f"{self.cluster.topology.name}: {cause}{why}")
        return allowed or methods

    def estimate_s(self, operation: Operation, size: float, method: Method) -> float | None:
        return self.library.estimate_s(operation, method, size, self.rounds(operation, method.algorithm)[0])

    def choose(self, operation: Operation, size: float) -> Method:
        return min(self.methods(operation), key=lambda method: self.estimate_s(operation, size, method) or 0.0)

    def collective(self, operation: Operation, size: float) -> Transfer:
        """Return a collective of `size` bytes, the whole buffer as nccl-tests counts it, by the library's choice."""
        if self.group.ranks == 1:
            return Transfer(operation, size, "none", ())
        if (operation, size) not in self._chosen:
            self._chosen[operation, size] = self.by_method(operation, size, self.choose(operation, size))
        return self._chosen[operation, size]

    def by_method(self, operation: Operation, size: float, method: Method) -> Transfer:
        rate = self.library.throughput(operation, method, size)
        phases, launch_s = [], self.cluster.topology.collectives.launch_latency
        for round_ in self.rounds(operation, method.algorithm):
            if round_ not in self._loads:
                self._loads[round_] = self._route(operation, method.algorithm, round_)
            loads = self._loads[round_]
            hops_s = self.library.latency_s(operation, method, size, round_, max(load.hop_s for load in loads))
            exposed = self.library.exposed_latency_share(operation, method, size, hops_s)
            bundles = tuple(self._bundle(operation, size, load, rate) for load in loads)
            if size and any(load.longest_delay_s for load in loads):
                wait_s, bundles = self._over_distance(operation, size, round_, bundles)
                launch_s += wait_s
            phases.append(Phase(launch_s, bundles, hops_s, exposed))
            launch_s = 0.0
        return Transfer(operation, size, str(method), tuple(phases), self.library.slowdown(loads[-1]))

    def _bundle(self, operation: Operation, size: float, load: Load, rate: Throughput) -> Bundle:
        by_flow = self.library.flow_limit(operation) / load.flow_share if "nic" in load.limits else math.inf
        return Bundle(load, size * rate.overhead, rate.efficiency, min(rate.max_rate * rate.overhead, by_flow))

    def _over_distance(
        self, operation: Operation, size: float, round_: Round, bundles: tuple[Bundle, ...]
    ) -> tuple[float, tuple[Bundle, ...]]:
        """Return the wait that links with a latency of their own add, and the bundles at the rates that they allow."""
        longest_s, slowed = 0.0, list(bundles)
        for at, bundle in enumerate(bundles):
            if bundle.load.longest_delay_s:
                wait_s, rate = self.library.over_distance(operation, size, round_, bundle.load)
                longest_s, slowed[at] = max(longest_s, wait_s), replace(bundle, max_rate=min(bundle.max_rate, rate))
        return longest_s, tuple(slowed)

    def _route(self, operation: Operation, algorithm: str, round_: Round) -> list[Load]:
        if round_.independent:
            loads = [load for traffic in round_.bundles for load in route_independently(self.cluster, traffic)]
        else:
            loads = [self.cluster.route(traffic) for traffic in round_.bundles]
        efficiency = self.library.link_efficiency(operation, algorithm)
        return [load.using(efficiency) for load in loads] if efficiency else loads
