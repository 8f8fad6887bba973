"""Any network, given cable by cable. Flows take shortest paths, and hosts do not forward.

A host's cables are its NICs, in the order listed; where it has fewer cables than NICs, they take
turns. Adaptive routing splits a flow at each switch in proportion to bandwidth; ECMP hashes it.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations

import numpy as np

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError
from traincast.network.hostlist import expand_hosts
from traincast.network.shapes.fabric import Fabric, flow_hash, is_few, with_collisions
from traincast.network.sites import SITE_LATENCY_S, Sites
from traincast.network.topology import Network, Topology
from traincast.network.traffic import AllToAll, Floats, Flow, Ints, PointToPoint, tally

MAX_SWITCHES = 2048
MAX_CABLES = 2**18
_HOP_S = 1e4  # longer than the latencies of any route together


@dataclass(frozen=True)
class Wiring:
    """A graph with its host lists expanded: one entry for each cable."""

    hosts: list[str]
    switches: list[str]
    ports: list[list[tuple[int, float]]]  # for each host: the switch and line rate of each cable
    trunks: list[tuple[int, int, float]]  # between switches
    host_delay_s: list[float]  # the stated latency of each host's cables
    trunk_delay_s: dict[tuple[int, int], float]  # and of those between two switches, in both orders


@lru_cache(maxsize=8)
def wiring_of(network: Network) -> Wiring:
    hosts: list[str] = []
    for text in network.hosts or ():
        hosts += expand_hosts(text, MAX_NODES - len(hosts))
    ports: dict[str, list[tuple[int, float]]] = {}
    for host in hosts:
        if host in ports:
            raise InputError(f'network.hosts: "{host}" is listed twice')
        ports[host] = []
    switches: dict[str, int] = {}
    trunks, cables = [], 0
    host_delay_s, trunk_delay_s = dict.fromkeys(hosts, 0.0), dict[tuple[int, int], float]()
    for link in network.links or ():
        ones, others = map(expand_hosts, link.between)
        cables += len(ones) * len(others) * link.count
        if cables > MAX_CABLES:
            raise InputError(f"network.links: more than the limit of {MAX_CABLES:,} cables; use a regular shape")
        rate = link.bandwidth or network.link.bandwidth
        for ends in [(one, other) for one in ones for other in others if one != other] * link.count:
            names = [end for end in ends if end not in ports] or [" to ".join(sorted(ends))]  # a cable between hosts
            at = [switches.setdefault(name, len(switches)) for name in names]
            trunks += [(at[0], at[1], rate)] if len(at) == 2 else []
            for pair in permutations(at, 2) if link.latency else ():
                trunk_delay_s[pair] = max(trunk_delay_s.get(pair, 0.0), link.latency)
            for host in (on_hosts := [end for end in ends if end in ports]):
                ports[host].append((at[0], rate))
                host_delay_s[host] = max(host_delay_s[host], link.latency / len(on_hosts))
    if len(switches) > MAX_SWITCHES:
        raise InputError(f"network.links: more than the limit of {MAX_SWITCHES:,} switches; use a regular shape")
    if loose := [host for host in hosts if not ports[host]]:
        raise InputError(f'network.links: no link reaches the host "{loose[0]}"')
    return Wiring(hosts, list(switches), list(ports.values()), trunks, list(host_delay_s.values()), trunk_delay_s)


class Graph(Fabric):
    first_hops = 2

    def __init__(self, topology: Topology, nodes: int, payload: float) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import shortest_path

        self.wiring = wiring = wiring_of(topology.network)
        self.nodes, self.seed, self.ecmp = len(wiring.hosts), topology.seed, topology.network.routing == "ecmp"
        self.port_count = np.array([len(ports) for ports in wiring.ports])
        self.first_port = np.cumsum(self.port_count) - self.port_count
        self.port_switch = np.array([switch for ports in wiring.ports for switch, _ in ports])
        self.leaf_of = self.port_switch[self.first_port]
        trunks = sorted(wiring.trunks + [(other, one, rate) for one, other, rate in wiring.trunks])
        self.tail, self.head = (np.array([trunk[end] for trunk in trunks], dtype=np.int64) for end in (0, 1))
        self.trunk_rate = np.array([rate for *_, rate in trunks])
        port_rate = np.array([rate for ports in wiring.ports for _, rate in ports])
        self.capacity = np.concatenate([port_rate, port_rate, self.trunk_rate])
        self.capacity *= payload / topology.network.link.bandwidth
        self.size = len(wiring.switches)
        joined = csr_array((np.ones(len(trunks)), (self.tail, self.head)), shape=(self.size, self.size))
        self.distance: Floats = shortest_path(joined, unweighted=True)
        if wiring.trunk_delay_s or any(wiring.host_delay_s):
            self._add_delays()

    def _add_delays(self) -> None:
        from scipy.sparse.csgraph import connected_components, shortest_path

        wiring, self._host_delay_s = self.wiring, np.array(self.wiring.host_delay_s)
        joined, delay_s = self.distance == 1, np.zeros((self.size, self.size))
        for pair, seconds in wiring.trunk_delay_s.items():
            delay_s[pair] = seconds
        by_port = np.repeat(self._host_delay_s, self.port_count)
        self.delay_s = np.concatenate([by_port, by_port, delay_s[self.tail, self.head]])
        # Routes have the fewest hops, so the latency is carried in the small digits of their number.
        hops = np.nan_to_num(shortest_path(joined + delay_s / _HOP_S), posinf=0.0)
        self._switch_delay_s: Floats = np.round(hops % 1 * _HOP_S, 9)
        is_long = delay_s >= SITE_LATENCY_S
        site_of_switch = connected_components(joined & ~is_long)[1]
        gateways = {site_of_switch[at]: wiring.switches[at] for at in np.flatnonzero(is_long.any(axis=1))[::-1]}
        names = [
            host if far else gateways.get(site_of_switch[leaf], f"site {site_of_switch[leaf]}")
            for host, leaf, far in zip(
                wiring.hosts, self.leaf_of, self._host_delay_s >= SITE_LATENCY_S / 2, strict=True
            )
        ]
        if len(numbers := {name: at for at, name in enumerate(dict.fromkeys(names))}) > 1:
            self.sites = Sites(list(numbers), np.array([numbers[name] for name in names]))

    def longest_delay_s(self, flows: PointToPoint | AllToAll) -> float:
        if self.delay_s is None:
            return 0.0
        if isinstance(flows, AllToAll):  # one node stands for those of its switch with the same cable
            alike = self.leaf_of + self._host_delay_s / _HOP_S
            sources, targets = (
                ends[np.unique(alike[ends], return_index=True)[1]] for ends in (flows.sources, flows.targets)
            )
            sources = sources[:, None]
        else:
            sources, targets = flows.sources, flows.targets
        between = self._switch_delay_s[self.leaf_of[sources], self.leaf_of[targets]]
        return float((between + self._host_delay_s[sources] + self._host_delay_s[targets]).max(initial=0.0))

    def _port(self, nodes: Ints, rail: int) -> Ints:
        ports: Ints = self.first_port[nodes] + rail % self.port_count[nodes]
        return ports

    def _check_joined(self, sources: Ints, targets: Ints, rail: int) -> None:
        starts, ends = (self.port_switch[self._port(nodes, rail)] for nodes in (sources, targets))
        if len(apart := np.flatnonzero(np.isinf(self.distance[starts, ends]))):
            one, other = self.wiring.hosts[sources[apart[0]]], self.wiring.hosts[targets[apart[0]]]
            raise InputError(f'network.links: no path joins "{one}" and "{other}" by their NIC {rail}')

    def pairs(self, flows: PointToPoint) -> Floats:
        ports, demand = np.zeros((2, len(self.port_switch))), np.zeros((self.size, self.size))
        trunks = np.zeros(len(self.tail))
        for lane in flows.lanes:
            self._check_joined(flows.sources, flows.targets, lane.rail)
            out, into = self._port(flows.sources, lane.rail), self._port(flows.targets, lane.rail)
            ports += lane.share * np.stack([tally(out, ports.shape[1]), tally(into, ports.shape[1])])
            if self.ecmp:
                trunks += lane.share * self._hashed(flows, lane, self.port_switch[out], self.port_switch[into])
            else:
                np.add.at(demand, (self.port_switch[out], self.port_switch[into]), lane.share)
        return np.concatenate([ports.ravel(), trunks + self._spread(demand)])

    def everyone(self, flows: AllToAll) -> Floats:
        if self.ecmp and is_few(flows):
            return self.pairs(flows.pairs())
        ports, demand = np.zeros((2, len(self.port_switch))), np.zeros((self.size, self.size))
        both = np.intersect1d(flows.sources, flows.targets)
        for rail in {lane.rail for lane in flows.lanes}:
            everyone = np.union1d(flows.sources, flows.targets)
            self._check_joined(everyone, np.roll(everyone, 1), rail)
            share = sum(lane.share for lane in flows.lanes if lane.rail == rail)
            out, into, own = (self._port(nodes, rail) for nodes in (flows.sources, flows.targets, both))
            ports[0, out] += share * len(into)
            ports[1, into] += share * len(out)
            ports[:, own] -= share
            demand += share * np.outer(
                tally(self.port_switch[out], self.size), tally(self.port_switch[into], self.size)
            )
        trunks = self._spread(demand)
        return np.concatenate([ports.ravel(), with_collisions(trunks, flows, self.seed) if self.ecmp else trunks])

    def _towards(self, target: int) -> Ints:
        """Return the trunks that lead one hop nearer to a switch, sorted by the switch they leave."""
        return np.flatnonzero(self.distance[self.head, target] < self.distance[self.tail, target])

    def _spread(self, demand: Floats) -> Floats:
        load = np.zeros(len(self.tail))
        np.fill_diagonal(demand, 0.0)
        for target in np.flatnonzero(demand.any(axis=0)).tolist():
            useful, waiting = self._towards(target), demand[:, target].copy()
            tails, heads, rates = self.tail[useful], self.head[useful], self.trunk_rate[useful]
            split = rates / np.bincount(tails, rates, self.size)[tails]
            while (moving := waiting[tails] * split).any():
                load[useful] += moving
                waiting = np.bincount(heads, moving, self.size).astype(np.float64)
        return load

    def _hashed(self, flows: PointToPoint, lane: Flow, starts: Ints, ends: Ints) -> Floats:
        load = np.zeros(len(self.tail))
        salt = ((lane.source * 256 + lane.target) * 256 + lane.rail) * MAX_SWITCHES
        for target in np.unique(ends):
            useful, mine = self._towards(target), ends == target
            choices = np.bincount(self.tail[useful], minlength=self.size)
            first = np.cumsum(choices) - choices
            at, sources, targets = starts[mine], flows.sources[mine], flows.targets[mine]
            for hop in range(int(self.distance[at, target].max())):
                going = at != target
                pick = flow_hash(self.seed, sources[going], targets[going], salt + hop) % choices[at[going]]
                taken = useful[first[at[going]] + pick]
                np.add.at(load, taken, 1.0)
                at[going] = self.head[taken]
        return load

    def link_name(self, link: int) -> str:
        switches, ports = self.wiring.switches, len(self.port_switch)
        if link >= 2 * ports:
            return f"{switches[self.tail[link - 2 * ports]]} to {switches[self.head[link - 2 * ports]]}"
        host = self.wiring.hosts[int(np.searchsorted(self.first_port, link % ports, side="right")) - 1]
        ends = (host, switches[self.port_switch[link % ports]])
        return " to ".join(ends if link < ports else ends[::-1])
