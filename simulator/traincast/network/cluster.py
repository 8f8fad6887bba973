"""A topology built at one size: its links, where a job's nodes sit, and the load that flows put on the links."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError
from traincast.network.links import SWITCH_S
from traincast.network.node import LinkKind, NodeGraph
from traincast.network.node_groups import NodeGroup, groups_of, plainest, side_by_side
from traincast.network.shapes.dragonfly import Dragonfly
from traincast.network.shapes.fabric import Fabric
from traincast.network.shapes.graph import Graph
from traincast.network.shapes.torus import Torus
from traincast.network.shapes.tree import Tree
from traincast.network.topology import MAX_DEVICES, Shape, Topology
from traincast.network.traffic import (
    HOST,
    AllToAll,
    Floats,
    Flow,
    InSwitchReduce,
    IntraNode,
    Ints,
    PointToPoint,
    Traffic,
    tally,
)
from traincast.units import counted

SHAPES: dict[Shape, Callable[[Topology, int, float], Fabric]] = {
    "switch": Tree,
    "leaf-spine": Tree,
    "fat-tree": Tree,
    "rail": Tree,
    "torus": Torus,
    "dragonfly": Dragonfly,
    "graph": Graph,
}
KINDS: tuple[LinkKind, ...] = ("nvlink", "pcie", "socket", "tcp", "nic", "fabric")

_Routed = Callable[[NodeGraph, tuple[Flow, ...]], Sequence[Floats]]  # the bytes that flows put on a node's links


@dataclass(frozen=True, eq=False)
class Load:
    """Flows that advance in lockstep, as the bytes on each link for one byte of their collective.

    Inside nodes it is kept as a short sum: node n carries `counts[:, n] @ templates`.
    """

    cluster: "Cluster"
    counts: Floats
    templates: Floats
    fabric: Floats
    flow_share: float  # of one typical flow: links are shared per flow, not per collective
    hop_s: float  # the mean latency of a flow between nodes
    mean_delay_s: float = 0.0  # what links with a latency of their own add to that
    longest_delay_s: float = 0.0

    @cached_property
    def limits(self) -> dict[LinkKind, float]:
        """For each kind of link that it uses: the most bytes of the collective a second that those links allow."""
        links = self.cluster.node_links([self])
        busy = links.load[0] / links.capacity
        most = {KINDS[kind]: float(busy[links.kind == kind].max()) for kind in set(links.kind[busy > 0].tolist())}
        most["fabric"] = float((self.fabric / self.cluster.fabric.capacity).max(initial=0.0))
        return {kind: 1 / share for kind, share in most.items() if share}

    def using(self, efficiency: Mapping[LinkKind, float]) -> "Load":
        """Return the load of software that fills only these shares of some kinds of link inside a node."""
        costs = np.array([1 / efficiency.get(link.kind, 1.0) for link in self.cluster.inner_links])
        return replace(self, templates=self.templates * costs)

    @property
    def rate(self) -> float:
        """Bytes of the collective a second, with the links to itself."""
        return min(self.limits.values(), default=np.inf)


@dataclass(frozen=True)
class Links:
    """Some of a cluster's links, and what each of several loads puts on them."""

    ids: Ints
    kind: Ints  # index into KINDS
    capacity: Floats
    load: Floats  # one row for each load


class Cluster:
    """At least `nodes` nodes of a topology. With `sockets_only` the library speaks nothing but TCP.

    Every node is given the links of all kinds of node, and carries bytes only on its own kind's. `node_graph` and
    `nic_link` are those for which the job's collectives are laid out.
    """

    def __init__(self, topology: Topology, nodes: int, sockets_only: bool = False) -> None:
        network = topology.network
        if nodes > MAX_NODES or nodes * topology.node.devices > MAX_DEVICES:
            raise InputError(f"{nodes:,} nodes pass the limit of {MAX_NODES:,} nodes or {MAX_DEVICES:,} devices")
        self.topology = topology
        link = network.link.over_tcp() if sockets_only else network.link
        try:
            payload = link.bandwidth * link.payload_share
            self.fabric = SHAPES[network.shape](_with_most_nics(topology), network.nodes or nodes, payload)
        except InputError as error:
            raise InputError(f"{topology.name}: {error}") from None
        self.size = self.fabric.nodes
        if topology.node_groups and self.size != network.nodes and (network.hosts or len(network.dimensions or ()) > 1):
            cause = f"their counts add up to {network.nodes}, and the network has {counted(self.size, 'node')}"
            raise InputError(f"{topology.name}: node_groups: {cause}")
        if nodes > (has := min(self.size, network.nodes or self.size)):
            raise InputError(f"{topology.name}: the cluster has {counted(has, 'node')}, and {nodes:,} were asked for")
        self._check_faults(has)
        per_domain = 1 if sockets_only else topology.node.domain_nodes
        self._segment = _segment(nodes, per_domain)
        # A cluster that grows to fit the job holds only the nodes of each domain that the job takes.
        self.domain_nodes = per_domain if network.nodes or network.shape == "graph" else self._segment
        self._job_nodes = nodes
        taken = self.placement()[:nodes] if topology.node_groups or topology.only else np.arange(0)
        if topology.only and len(taken) < nodes:
            cause = f"{' and '.join(topology.only)} has {counted(len(taken), 'node')}, and {nodes:,} were asked for"
            raise InputError(f"{topology.name}: {cause}")
        self.groups = groups_of(topology, self.size, taken, sockets_only)
        self._lay_out_for(plainest(self.groups_among(taken)))
        self.inner_links = [link for group in self.groups for link in group.graph.links]
        self._capacity = np.concatenate([group.graph.capacity for group in self.groups])
        self._kinds = np.array([KINDS.index(link.kind) for link in self.inner_links])
        self._degraded: dict[int, Floats] = {}
        for fault in topology.degraded_links:
            if fault.node is not None and fault.node < self.size:
                (group,) = self.groups_among(np.array([fault.node]))
                lost = np.zeros(len(group.graph.links))
                for nic in range(group.kind.node.nics) if fault.nic is None else [fault.nic]:
                    lost[group.graph.nic_links(nic)] = 1.0
                capacity = self._degraded.setdefault(fault.node, self._capacity.copy())
                capacity[side_by_side(self.groups, group, lost) > 0] *= fault.factor

    def _lay_out_for(self, group: NodeGroup) -> None:
        self.node_graph, self.nic_link = group.graph, group.graph.nic_link

    def groups_among(self, nodes: Ints) -> list[NodeGroup]:
        return [group for group in self.groups if len(self.groups) == 1 or group.holds(nodes).any()]

    def group_numbers(self, nodes: Ints) -> Ints:
        return np.searchsorted([group.numbers.stop for group in self.groups], nodes, side="right")

    def seen_by(self, nodes: Ints) -> "Cluster":
        """Return the same cluster, laid out for a collective among these nodes."""
        if len(self.groups) == 1:
            return self
        view = copy(self)
        view._lay_out_for(plainest(self.groups_among(nodes)))
        return view

    def _check_faults(self, nodes: int) -> None:
        """A cluster that grows reaches any node in the end; one of a fixed size does not."""
        topology, network = self.topology, self.topology.network
        if network.nodes or network.shape == "graph" or len(network.dimensions or ()) > 1:
            places = [("slow_nodes", "node", slow.node, nodes) for slow in topology.slow_nodes]
            for fault in topology.degraded_links:
                places.append(("degraded_links", "node", fault.node or 0, nodes))
                places.append(("degraded_links", "leaf", fault.leaf or 0, int(self.fabric.leaf_of.max()) + 1))
            for key, what, at, count in places:
                if at >= count:
                    raise InputError(f"{topology.name}: {key}: there is no {what} {at}; they are 0 to {count - 1}")

    def placement(self) -> Ints:
        """Return all the nodes that jobs may take, in the order that they take them."""
        nodes = np.arange(min(self.size, self.topology.network.nodes or self.size))
        order = self._ordered(nodes)
        if self.topology.only:
            order = order[np.isin(order, np.concatenate([self._named(name) for name in self.topology.only]))]
        sites = self.fabric.sites
        return sites.in_job_order(order, self._job_nodes) if sites and self.topology.placement == "packed" else order

    def _named(self, name: str) -> Ints:
        """Return the nodes of a group or a site. Raises InputError if there is none of that name."""
        kinds, sites = self.topology.node_groups, self.fabric.sites
        if sites and name in sites.names:
            return np.flatnonzero(sites.of_node == sites.names.index(name))
        if name not in (names := [kind.name for kind in kinds]):
            known = [*names, *(sites.names if sites else ())]
            hint = f"there are {', '.join(known[:8])}" if known else "the topology has neither"
            raise InputError(f'{self.topology.name}: only: "{name}" is no node group or site; {hint}')
        return np.flatnonzero(np.repeat([kind.name == name for kind in kinds], [kind.count for kind in kinds]))

    def _ordered(self, nodes: Ints) -> Ints:
        if self.topology.placement == "random":
            return np.random.default_rng(self.topology.seed).permutation(nodes)
        if self.topology.placement == "spread":
            leaves = self.fabric.leaf_of[nodes]
            by_leaf = np.argsort(leaves, kind="stable")
            turn = nodes - np.searchsorted(leaves[by_leaf], leaves[by_leaf])
            return by_leaf[np.argsort(turn, kind="stable")]
        is_spare = nodes % self.domain_nodes >= self._segment
        fits = np.count_nonzero(~is_spare) >= self._job_nodes
        return np.argsort(is_spare, kind="stable") if fits and is_spare.any() else nodes

    def route(self, traffic: Iterable[Traffic]) -> Load:
        """Return the load of flows that advance together. Raises InputError if two of their nodes are not joined."""
        # For each pattern of bytes on a node's links, how many times each node carries it.
        terms: dict[bytes, tuple[Floats, Floats]] = {}
        fabric = np.zeros(len(self.fabric.capacity))
        flows, shares = [0.0, 0.0], [0.0, 0.0]  # by the node's own links, and by the network
        longest_delay_s = 0.0

        def add(lanes: tuple[Flow, ...], counts: Sequence[Floats], routed: _Routed, by_nic: bool) -> None:
            for count, template in self._by_group(lanes, counts, routed):
                total = terms.setdefault(template.tobytes(), (np.zeros(self.size), template))[0]
                total += count
            senders = float(counts[0].sum())
            flows[by_nic] += senders * len(lanes)
            shares[by_nic] += senders * sum(lane.share for lane in lanes)

        for part in traffic:
            if isinstance(part, IntraNode):
                add(part.lanes, [tally(part.nodes, self.size)], _inside, by_nic=False)
                continue
            sent, received, on_fabric = self._between(part)
            if local := self._within_domains(part):
                local_sent, local_received, spared = self._between(local)
                add(part.lanes, [local_sent, local_received], NodeGraph.within_domain, by_nic=False)
                sent, received = sent - local_sent, received - local_received
                on_fabric = np.where(on_fabric > spared * (1 + 1e-9), on_fabric - spared, 0.0)
            add(part.lanes, [sent, received], NodeGraph.outside, by_nic=True)
            fabric += on_fabric
            if not isinstance(part, InSwitchReduce):
                longest_delay_s = max(longest_delay_s, self.fabric.longest_delay_s(part))
        crosses = flows[1] > 0
        further_switches = max(0.0, fabric.sum() / shares[1] - self.fabric.first_hops) if crosses else 0.0
        return Load(
            self,
            np.array([counts for counts, _ in terms.values()]).reshape(len(terms), self.size),
            np.array([template for _, template in terms.values()]).reshape(len(terms), len(self.inner_links)),
            fabric,
            shares[crosses] / flows[crosses] if flows[crosses] else 1.0,
            self.nic_link.latency_s + further_switches * SWITCH_S[self.nic_link.transport],
            float(fabric @ self.fabric.delay_s) / shares[1] if crosses and self.fabric.delay_s is not None else 0.0,
            longest_delay_s,
        )

    def _by_group(
        self, lanes: tuple[Flow, ...], counts: Sequence[Floats], routed: _Routed
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield how many times each node carries a pattern of bytes on its links, and that pattern."""
        if len(self.groups) == 1:
            yield from zip(counts, routed(self.node_graph, lanes), strict=True)
            return
        for group in self.groups_among(np.flatnonzero(np.sum(counts, axis=0))):
            own = group.holds(np.arange(self.size))
            for count, template in zip(counts, routed(group.graph, group.own(lanes)), strict=True):
                yield count * own, side_by_side(self.groups, group, template)

    def _within_domains(self, part: PointToPoint | AllToAll | InSwitchReduce) -> PointToPoint | None:
        """Return those flows between nodes that NVLink carries in place of the network."""
        size = self.domain_nodes
        if size == 1 or isinstance(part, InSwitchReduce) or any(HOST in lane[:2] for lane in part.lanes):
            return None
        sources, targets = part.sources, part.targets
        if isinstance(part, AllToAll):
            targets = (sources[:, None] // size * size + np.arange(size)).ravel()
            sources = np.repeat(sources, size)
            local = np.isin(targets, part.targets) & (sources != targets)
        else:
            local = sources // size == targets // size
        return PointToPoint(sources[local], targets[local], part.lanes) if local.any() else None

    def _between(self, part: PointToPoint | AllToAll | InSwitchReduce) -> tuple[Floats, Floats, Floats]:
        """Return how many times each node sends and receives the lanes, and the load on the fabric."""
        if isinstance(part, InSwitchReduce):
            return tally(part.nodes, self.size), tally(part.nodes, self.size), self.fabric.reduced(part)
        sent, received = tally(part.sources, self.size), tally(part.targets, self.size)
        try:
            if isinstance(part, PointToPoint):
                return sent, received, self.fabric.pairs(part)
            return sent * (received.sum() - received), received * (sent.sum() - sent), self.fabric.everyone(part)
        except InputError as error:
            raise InputError(f"{self.topology.name}: {error}") from None

    def distinct_links(self, loads: Sequence[Load], among: Ints | None = None) -> Links:
        """Return one of each set of links that these loads use alike. The rest would only repeat their limits.

        Of the fabric's links, only those `among` count; by default all do.
        """
        among = np.arange(len(self.fabric.capacity)) if among is None else among
        mixers = _mixers(len(loads))
        alike = sum(mixer * load.fabric[among] for mixer, load in zip(mixers, loads, strict=True))
        among = among[_one_of_each(alike / self.fabric.capacity[among])]
        links = self.links(loads, self._distinct_nodes(loads), among)
        keep = _one_of_each((mixers[:, None] * links.load).sum(axis=0) / links.capacity * (np.pi + links.kind))
        return Links(links.ids[keep], links.kind[keep], links.capacity[keep], links.load[:, keep])

    def node_links(self, loads: Sequence[Load]) -> Links:
        """Return the links of one of each set of nodes that these loads use alike."""
        return self.links(loads, self._distinct_nodes(loads), np.zeros(0, dtype=np.int64))

    def _distinct_nodes(self, loads: Sequence[Load]) -> Ints:
        signature = np.zeros(self.size)
        mixers = iter(_mixers(sum(len(load.counts) for load in loads)))
        for load in loads:
            for counts in load.counts:
                signature += next(mixers) * counts
        signature[list(self._degraded)] = -1 - np.arange(len(self._degraded))
        return _one_of_each(signature)

    def links(self, loads: Sequence[Load], nodes: Ints, fabric: Ints | None = None) -> Links:
        """Return every link of these nodes, and these of the `fabric`; by default all."""
        per_node, in_fabric = len(self.inner_links), len(self.fabric.capacity)
        fabric = np.arange(in_fabric) if fabric is None else fabric
        capacity = [self._degraded.get(node, self._capacity) for node in nodes.tolist()]
        rows = [
            np.concatenate([load.fabric[fabric], (load.counts[:, nodes].T @ load.templates).ravel()]) for load in loads
        ]
        return Links(
            np.concatenate([fabric, (in_fabric + nodes[:, None] * per_node + np.arange(per_node)).ravel()]),
            np.concatenate([np.full(len(fabric), KINDS.index("fabric")), np.tile(self._kinds, len(nodes))]),
            np.concatenate([self.fabric.capacity[fabric], *capacity]),
            np.array(rows).reshape(len(loads), len(fabric) + per_node * len(nodes)),
        )

    def link_name(self, link: int) -> str:
        if link < len(self.fabric.capacity):
            return self.fabric.link_name(link)
        node, local = divmod(link - len(self.fabric.capacity), len(self.inner_links))
        return f"node {node}: {self.inner_links[local].name}"


def _inside(node_graph: NodeGraph, lanes: tuple[Flow, ...]) -> tuple[Floats]:
    return (node_graph.inside(lanes),)


def _with_most_nics(topology: Topology) -> Topology:
    """Return the topology that the fabric is built for: it has a rail, and uplinks, for every NIC of any node."""
    nodes = [kind.node for kind in topology.node_groups]
    return topology.model_copy(update={"node": max(nodes, key=lambda node: node.nics)}) if nodes else topology


def _segment(nodes: int, per_domain: int) -> int:
    """Return the nodes that a job takes of each NVLink domain: equal parts, as Slurm's --segment gives them.

    32 nodes take 16 of each of two racks of 18, so that groups of 16 do not straddle racks. Where no equal parts fill
    half of each domain, the job fills the domains in turn.
    """
    sizes = range(per_domain, (per_domain - 1) // 2, -1) if nodes > per_domain else ()
    return next((size for size in sizes if nodes % size == 0), per_domain)


def _one_of_each(values: Floats) -> Ints:
    """Return where each value but zero first occurs. Neighbours are mostly equal, which spares most of the sorting."""
    changes = np.flatnonzero((np.diff(values, prepend=0.0) != 0) & (values != 0))
    first: Ints = changes[np.unique(values[changes], return_index=True)[1]]
    return first


@lru_cache(maxsize=256)
def _mixers(count: int) -> Floats:
    """Return fixed, unrelated weights: a weighted sum then tells rows of numbers apart."""
    return np.random.default_rng(0).uniform(1.0, 2.0, count)
