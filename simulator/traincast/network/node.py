"""The inside of one node: NVLinks, the PCIe tree, sockets, the TCP stack and NICs, as directed links.

Routes follow NCCL's: NVLink where there is one, or through one neighbour; otherwise PCIe. RDMA goes
straight from device to NIC, relayed over NVLink by the NIC's own device if it is far (PXN). TCP goes
through the host, at the rate of the threads that copy it. Host memory itself is taken to be no bottleneck.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, permutations
from typing import Literal

import numpy as np

from traincast.devices.catalogue import match_device
from traincast.fitted import FITTED
from traincast.network.generations import GENERATIONS, Generation, generation_of
from traincast.network.links import NetworkLink, NodeLink
from traincast.network.topology import Node, PcieSwitch
from traincast.network.traffic import HOST, NVSWITCH, Floats, Flow

LinkKind = Literal["nvlink", "pcie", "socket", "tcp", "nic", "fabric"]

# Bytes/s between sockets, by the PCIe bandwidth of their generation: NCCL's figures for Skylake, AMD EPYC
# and Sapphire Rapids.
SOCKET_BANDWIDTH = ((12e9, 10e9), (24e9, 16e9), (48e9, 22e9))
# NCCL charges this much for device traffic that passes through a CPU.
THROUGH_CPU = 1.2
FROM_HOST_MEMORY = FITTED["pcie/from-host"]
TCP_BANDWIDTH = FITTED["tcp/host"]

# The DGX-1's hybrid cube mesh; the pairs of the second list have two lanes on V100 boards.
_CUBE_SINGLE = ((0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7))
_CUBE_DOUBLE = ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7))

Path = list[tuple[int, float]]  # links, and the bytes on each for one byte sent


@dataclass(frozen=True)
class Link:
    name: str
    kind: LinkKind
    bandwidth: float


class NodeGraph:
    """One node's links, and the routes between its ends. With `sockets_only`, as gloo, all goes through TCP."""

    def __init__(self, node: Node, nic_link: NetworkLink, sockets_only: bool) -> None:
        self.node, self.nic_link, self.sockets_only = node, nic_link, sockets_only
        self.links: list[Link] = []
        self._index: dict[tuple[str, str], int] = {}
        self.generation = _generation(node, nic_link)
        self.peer_to_peer = self.generation.peer_to_peer if node.peer_to_peer is None else node.peer_to_peer
        self.gpu_direct = nic_link.transport == "rdma" and node.gpu_direct and self.peer_to_peer
        # NCCL's ranks each drive their own connections, unless the rate of the whole host is stated.
        self.has_tcp_threads = nic_link.transport == "tcp" and not sockets_only and not node.tcp_bandwidth
        self.rank_tcp_bandwidth = nic_link.rank_tcp_bandwidth(new_host=self.generation.pcie >= "pcie5")
        self.nvlink = _nvlink(node, self.generation)
        self.lanes = _lane_table(node, self.nvlink) if self.nvlink else None
        self.has_nvswitch = self.nvlink is not None and self.lanes is None
        self.switches = node.pcie_switches or _even_tree(node)
        self._device_switch = {device: at for at, switch in enumerate(self.switches) for device in switch.devices}
        self._nic_switch = {nic: at for at, switch in enumerate(self.switches) for nic in switch.nics}
        self.pcie_bandwidth = _pcie_bandwidth(node, nic_link)
        self._add_nvlinks()
        self._add_pcie()
        self._add_network()
        self.capacity: Floats = np.array([link.bandwidth for link in self.links])
        self.nics_of = self._share_out_nics()

    @property
    def assumptions(self) -> list[str]:
        """What the device implies of its links, where the topology does not say."""
        notes, node = [], self.node
        if node.peer_to_peer is None and not self.peer_to_peer:
            notes.append(f"The {node.device} has no peer-to-peer, so its transfers pass through host memory.")
        if self.nvlink and node.link and self.nvlink.lanes < node.link.lanes:
            notes.append(f"The {node.device} uses {self.nvlink.lanes} of its link's {node.link.lanes} NVLink lanes.")
        return notes

    def _add(self, source: str, target: str, kind: LinkKind, bandwidth: float, name: str = "") -> None:
        self._index[source, target] = len(self.links)
        self.links.append(Link(name or f"{source} to {target}", kind, bandwidth))

    def _add_both(self, one: str, other: str, kind: LinkKind, bandwidth: float) -> None:
        self._add(one, other, kind, bandwidth)
        self._add(other, one, kind, bandwidth)

    def _add_nvlinks(self) -> None:
        if self.nvlink and self.lanes:
            for one, other in permutations(range(self.node.devices), 2):
                if lanes := self.lanes[one][other]:
                    bandwidth = self.nvlink.bandwidth * lanes / self.nvlink.lanes
                    self._add(f"device {one}", f"device {other}", "nvlink", bandwidth)
        elif self.nvlink:
            for device in range(self.node.devices):
                self._add_both(f"device {device}", "NVSwitch", "nvlink", self.nvlink.bandwidth)

    def _add_pcie(self) -> None:
        pcie = self.pcie_bandwidth
        for at, switch in enumerate(self.switches):
            for end in [f"device {device}" for device in switch.devices] + [f"NIC {nic}" for nic in switch.nics]:
                self._add_both(end, f"PCIe switch {at}", "pcie", pcie)
            self._add_both(f"PCIe switch {at}", f"socket {switch.socket}", "pcie", pcie)
        by_pcie, usual = zip(*SOCKET_BANDWIDTH, strict=True)
        between = self.node.socket_bandwidth or float(np.interp(pcie, by_pcie, usual))
        for one, other in permutations(sorted({switch.socket for switch in self.switches}), 2):
            self._add(f"socket {one}", f"socket {other}", "socket", between)

    def _add_network(self) -> None:
        self._add("host", "TCP", "tcp", self.node.tcp_bandwidth or TCP_BANDWIDTH, "TCP stack, sending")
        self._add("TCP", "host", "tcp", self.node.tcp_bandwidth or TCP_BANDWIDTH, "TCP stack, receiving")
        for device in range(self.node.devices if self.has_tcp_threads else 0):
            threads, name = self.rank_tcp_bandwidth, f"TCP threads of device {device}"
            self._add(f"device {device}", "TCP", "tcp", threads, f"{name}, sending")
            self._add("TCP", f"device {device}", "tcp", threads, f"{name}, receiving")
        payload = self.nic_link.bandwidth * self.nic_link.payload_share
        for nic in range(self.node.nics):
            self._add(f"NIC {nic}", "network", "nic", payload, f"NIC {nic}, sending")
            self._add("network", f"NIC {nic}", "nic", payload, f"NIC {nic}, receiving")

    def _distance(self, device: int, nic: int) -> int:
        one, other = self._device_switch[device], self._nic_switch[nic]
        return 0 if one == other else 1 if self.switches[one].socket == self.switches[other].socket else 2

    def _share_out_nics(self) -> list[tuple[int, ...]]:
        """Give each device its nearest NICs; devices with the same nearest NICs divide them."""
        neighbours: dict[tuple[int, ...], list[int]] = {}
        for device in range(self.node.devices):
            distances = [self._distance(device, nic) for nic in range(self.node.nics)]
            nearest = tuple(nic for nic, distance in enumerate(distances) if distance == min(distances))
            neighbours.setdefault(nearest, []).append(device)
        own: dict[int, tuple[int, ...]] = {}
        for nics, devices in neighbours.items():
            for turn, device in enumerate(devices):
                first = turn * len(nics) // len(devices)
                own[device] = nics[first : max(first + 1, (turn + 1) * len(nics) // len(devices))]
        return [own[device] for device in range(self.node.devices)]

    def nic_links(self, nic: int) -> list[int]:
        return [self._index[f"NIC {nic}", "network"], self._index["network", f"NIC {nic}"]]

    def is_direct(self, nic: int) -> bool:
        """Whether a device reaches this NIC without crossing a CPU."""
        return self.gpu_direct and bool(self.switches[self._nic_switch[nic]].devices)

    def in_pcie_order(self, devices: Iterable[int]) -> tuple[int, ...]:
        """Return the devices by socket and switch, so that a ring crosses each link between those once."""
        switch = self._device_switch
        return tuple(sorted(devices, key=lambda one: (self.switches[switch[one]].socket, switch[one], one)))

    def _along(self, *stops: str, cost: float = 1.0) -> Path:
        return [(self._index[hop], cost) for hop in pairwise(stops) if hop[0] != hop[1]]

    def _over_nvlink(self, source: int, target: int) -> list[str] | None:
        if self.has_nvswitch:
            return [f"device {source}", "NVSwitch", f"device {target}"]
        if (lanes := self.lanes) is None:
            return None
        if lanes[source][target]:
            return [f"device {source}", f"device {target}"]
        relay = max(range(self.node.devices), key=lambda by: lanes[source][by] * lanes[by][target])
        linked = lanes[source][relay] and lanes[relay][target]
        return [f"device {device}" for device in (source, relay, target)] if linked else None

    def _to_socket(self, end: str, at: int) -> list[str]:
        return [end, f"PCIe switch {at}", f"socket {self.switches[at].socket}"]

    def _device_to_socket(self, device: int) -> list[str]:
        return [] if device == HOST else self._to_socket(f"device {device}", self._device_switch[device])

    def _inside(self, source: int, target: int) -> Path:
        if NVSWITCH in (source, target):
            return self._along(*("NVSwitch" if end == NVSWITCH else f"device {end}" for end in (source, target)))
        if source == target:
            return []
        up, down = self._device_to_socket(source), self._device_to_socket(target)[::-1]
        if HOST in (source, target):
            return self._along(*up, *down)
        if self.sockets_only:
            return self._along(*up, *down) + self._along("host", "TCP", "host")
        if stops := self._over_nvlink(source, target):
            return self._along(*stops)
        if self.peer_to_peer and up[1] == down[1]:
            return self._along(up[0], up[1], down[2])
        last_hop = self._along(*down[1:], cost=THROUGH_CPU if self.peer_to_peer else FROM_HOST_MEMORY)
        return self._along(*up, *down[:2], cost=THROUGH_CPU) + last_hop

    def _to_network(self, end: int, nic: int) -> list[str]:
        from_socket = self._to_socket(f"NIC {nic}", self._nic_switch[nic])[::-1]
        near = self.switches[self._nic_switch[nic]].devices
        if end != HOST and self.gpu_direct and near:
            own = next((device for device in near if nic in self.nics_of[device]), near[0])
            if end == own or (end in near and not self.has_nvswitch):
                return [f"device {end}", *from_socket[1:], "network"]
            if relay := self._over_nvlink(end, own):
                return [*relay, *from_socket[1:], "network"]
        return [*self._device_to_socket(end), *from_socket, "network"]

    def _sum(self, paths: Iterable[tuple[Path, float]]) -> Floats:
        load = [0.0] * len(self.links)
        for path, share in paths:
            for link, cost in path:
                load[link] += cost * share
        return np.array(load)

    @lru_cache(maxsize=4096)  # noqa: B019  # node graphs are few, and cached themselves
    def inside(self, lanes: tuple[Flow, ...]) -> Floats:
        """Return the bytes on each link for flows that stay in the node."""
        return self._sum((self._inside(lane.source, lane.target), lane.share) for lane in lanes)

    @lru_cache(maxsize=4096)  # noqa: B019
    def outside(self, lanes: tuple[Flow, ...]) -> tuple[Floats, Floats]:
        """Return the bytes on each link of the node that sends these flows, and of the node that receives them."""
        out = ((self._leaving(lane.source, lane.rail), lane.share) for lane in lanes)
        back = ((self._leaving(lane.target, lane.rail, direction=-1), lane.share) for lane in lanes)
        return self._sum(out), self._sum(back)

    def _leaving(self, end: int, nic: int, direction: int = 1) -> Path:
        path = self._along(*self._to_network(end, nic)[::direction])
        if self.nic_link.transport == "tcp":
            sender = f"device {end}" if self.has_tcp_threads and end != HOST else "host"
            path += self._along(*(sender, "TCP")[::direction])
        return path

    @lru_cache(maxsize=4096)  # noqa: B019
    def within_domain(self, lanes: tuple[Flow, ...]) -> tuple[Floats, Floats]:
        """Return the same for two nodes of one NVLink domain."""
        out = ((self._inside(lane.source, NVSWITCH), lane.share) for lane in lanes)
        back = ((self._inside(NVSWITCH, lane.target), lane.share) for lane in lanes)
        return self._sum(out), self._sum(back)


@lru_cache(maxsize=256)
def node_graph_of(node: Node, nic_link: NetworkLink, sockets_only: bool) -> NodeGraph:
    return NodeGraph(node, nic_link, sockets_only)


def _generation(node: Node, nic_link: NetworkLink) -> Generation:
    """Return the generation of the node's device; if it names none from the catalogue, that of its links."""
    device = match_device(node.device) if node.device else None
    if not (node.link and node.link.kind == "nvlink"):
        return generation_of(device, nic_gbits=nic_link.bandwidth * 8e-9)
    by_link = "nvlink5" if node.link.bandwidth > GENERATIONS["hopper"].link_bandwidth else ""
    return generation_of(device, link=by_link, lanes=max(node.link.lanes, GENERATIONS["volta"].lanes))


def _nvlink(node: Node, generation: Generation) -> NodeLink | None:
    """Return the node's NVLink. A cut-down device, such as an H800, uses only some lanes of its generation's link."""
    link = node.link
    if link is None or link.kind != "nvlink" or node.devices * node.domain_nodes == 1:
        return None
    usual = GENERATIONS.get(generation.architecture, generation)
    if not node.nvlinks and 0 < generation.lanes < link.lanes == usual.lanes:
        bandwidth = link.bandwidth * generation.lanes / link.lanes
        return link.model_copy(update={"lanes": generation.lanes, "bandwidth": bandwidth})
    return link


def _lane_table(node: Node, link: NodeLink) -> tuple[tuple[int, ...], ...] | None:
    """Return the lanes between each pair of devices, or None for an NVSwitch."""
    if node.nvlinks:
        return node.nvlinks
    layout = node.layout or _usual_layout(node, link)
    if layout == "nvswitch":
        return None
    table = np.zeros((node.devices, node.devices), dtype=int)
    if layout == "all-pairs":
        domain = np.arange(node.devices) // node.domain_devices
        table[domain[:, None] == domain] = max(1, link.lanes // (node.domain_devices - 1))
        np.fill_diagonal(table, 0)
    else:
        for pairs, lanes in ((_CUBE_SINGLE, 1), (_CUBE_DOUBLE, 2 if link.lanes >= 6 else 1)):
            for one, other in pairs:
                table[one, other] = table[other, one] = lanes
    return tuple(map(tuple, table.tolist()))


def _usual_layout(node: Node, link: NodeLink) -> str:
    """Boards of four devices have no switch up to Hopper, and boards of eight none up to Volta."""
    if node.domain_devices < node.devices:
        return "all-pairs"
    if link.switched or node.domain_nodes > 1:
        return "nvswitch"
    if link.switched is False or node.devices in (3, 4) or (node.devices == 2 and link.lanes <= 6):
        return "all-pairs"
    return "cube-mesh" if node.devices == 8 and link.lanes <= 6 else "nvswitch"


def _even_tree(node: Node) -> tuple[PcieSwitch, ...]:
    """Two devices to a switch and two sockets from four devices up, as in most servers; NICs spread evenly."""
    size = node.devices_per_switch or 2
    count = -(-node.devices // size)
    sockets = min(count, node.sockets or (2 if node.devices >= 4 else 1))
    return tuple(
        PcieSwitch(
            socket=at * sockets // count,
            devices=tuple(range(at * size, min(node.devices, (at + 1) * size))),
            nics=tuple(nic for nic in range(node.nics) if nic * count // node.nics == at),
        )
        for at in range(count)
    )


def _pcie_bandwidth(node: Node, nic_link: NetworkLink) -> float:
    """Unless stated: the node's own PCIe link, or the generation of its NVLink, or one that keeps up with its NICs."""
    stated = node.pcie or (node.link if node.link and node.link.kind == "pcie" else None)
    if stated:
        return stated.bandwidth
    by_nvlink = 48e9 if not node.link or node.link.bandwidth > 300e9 else 24e9 if node.link.bandwidth > 150e9 else 12e9
    return max(by_nvlink, -(-node.nics // node.devices) * nic_link.bandwidth * nic_link.payload_share)
