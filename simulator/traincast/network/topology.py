"""The topology file: the kinds of node, the network between nodes, and what is wrong with either."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from traincast.config.settings import MAX_NODES
from traincast.files.schema import (
    AnyCase,
    Bandwidth,
    Count,
    Fraction,
    Index,
    NotNegative,
    OneOrMany,
    Positive,
    Ratio,
    SecondsOrZero,
    Section,
    Size,
    invalid,
)
from traincast.network.links import NcclAlgorithm, NetworkLink, NodeLink

VERSION = 1
MAX_DEVICES_PER_NODE = 128
MAX_DEVICES = 2**22
MAX_GROUPS = 16

PerNode = Annotated[Count, Field(le=MAX_DEVICES_PER_NODE)]
NodeCount = Annotated[Count, Field(le=MAX_NODES)]
MessageBytes = Annotated[int, Field(ge=1)]
Shape = Literal["switch", "leaf-spine", "fat-tree", "rail", "torus", "dragonfly", "graph"]
Placement = Annotated[Literal["packed", "spread", "random"], AnyCase]

# The keys that each shape must have, and those that it may have.
_SHAPE_KEYS: dict[Shape, tuple[set[str], set[str]]] = {
    "switch": (set(), set()),
    "leaf-spine": ({"nodes_per_leaf"}, {"oversubscription"}),
    "fat-tree": ({"nodes_per_leaf", "leaves_per_pod"}, {"oversubscription", "core_oversubscription"}),
    "rail": ({"nodes_per_leaf"}, {"oversubscription", "leaves_per_pod", "core_oversubscription"}),
    "torus": ({"dimensions"}, set()),
    "dragonfly": ({"nodes_per_router", "routers_per_group"}, {"oversubscription"}),
    "graph": ({"hosts", "links"}, set()),
}
SIZE_KEYS = {shape: required | optional for shape, (required, optional) in _SHAPE_KEYS.items()}
ALL_SIZE_KEYS = set().union(*SIZE_KEYS.values())


class PcieSwitch(Section):
    """Devices and NICs that share one PCIe link to a socket. One alone stands for a slot on the socket itself."""

    socket: Annotated[Index, Field(lt=MAX_DEVICES_PER_NODE)] = 0
    devices: Annotated[tuple[Index, ...], OneOrMany] = ()
    nics: Annotated[tuple[Index, ...], OneOrMany] = ()


class Node(Section):
    device: str | None = None
    """A name from the catalogue, or a device file. Leave it out to keep the traced device and its times."""
    devices: PerNode
    link: NodeLink | None = None
    layout: Annotated[Literal["nvswitch", "cube-mesh", "all-pairs"], AnyCase] | None = None
    """How NVLinks join the devices. By default, as in the maker's boards of that generation and size."""
    nvlinks: tuple[tuple[Index, ...], ...] | None = None
    """Any other layout: the number of lanes between each pair of devices."""
    nvlink_domain: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    """The devices that NVLink joins, where that is not one node's: 72 in a GB200 NVL72 rack, 2 with bridged pairs."""
    nics: PerNode = 1
    pcie: NodeLink | None = None
    """The link from each device and NIC to its PCIe switch, and from there to the socket."""
    sockets: PerNode | None = None
    devices_per_switch: PerNode | None = None
    pcie_switches: tuple[PcieSwitch, ...] | None = None
    """An uneven PCIe tree, in place of `sockets` and `devices_per_switch`."""
    socket_bandwidth: Bandwidth | None = None
    peer_to_peer: bool | None = None
    """False where devices reach each other only through host memory. By default, only GeForce cards do."""
    gpu_direct: bool = True
    """False where RDMA passes through host memory, and not straight from device to NIC (GPUDirect RDMA)."""
    tcp_bandwidth: Bandwidth | None = None
    """What the whole host's TCP stack can send, and receive at the same time. It replaces the estimate by threads."""
    host_memory: Size | None = None
    """The host's own memory, which offloading fills. By default it is not checked."""
    price_per_hour: NotNegative | None = None

    @property
    def domain_nodes(self) -> int:
        """The nodes in one NVLink domain."""
        return max(1, (self.nvlink_domain or 0) // self.devices)

    @property
    def domain_devices(self) -> int:
        """The devices of one node that are in one NVLink domain."""
        return min(self.devices, self.nvlink_domain or self.devices)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices > 1 and not self.link:
            raise invalid("link", "required with more than one device, for example nvlink3 or pcie4")
        if (self.layout or self.nvlinks) and not (self.link and self.link.kind == "nvlink"):
            raise invalid("layout" if self.layout else "nvlinks", "needs an NVLink as the node's link")
        domain = self.nvlink_domain or self.devices
        if domain % self.devices and self.devices % domain:
            cause = f"counts devices, so must divide, or be a multiple of the node's {self.devices}"
            raise invalid("nvlink_domain", cause)
        if 1 < domain != self.devices and not (self.link and self.link.kind == "nvlink"):
            raise invalid("nvlink_domain", "needs an NVLink as the node's link")
        if self.domain_nodes > 1 and (self.nvlinks or self.layout not in (None, "nvswitch")):
            raise invalid("nvlink_domain", "spans nodes only through switches; leave out layout and nvlinks")
        if domain < self.devices and (self.nvlinks or self.layout not in (None, "all-pairs")):
            raise invalid("nvlink_domain", "within a node joins all its pairs; leave out layout and nvlinks")
        if domain == 1 < self.devices and self.link and self.link.kind == "nvlink":
            raise invalid("nvlink_domain", "of 1 leaves no NVLink; give a PCIe link as the node's link")
        if self.layout == "cube-mesh" and self.devices != 8:
            raise invalid("layout", f"a cube mesh has 8 devices, not {self.devices}")
        if self.nvlinks is not None and (
            len(self.nvlinks) != self.devices
            or any(len(row) != self.devices for row in self.nvlinks)
            or self.nvlinks != tuple(zip(*self.nvlinks, strict=True))
        ):
            raise invalid("nvlinks", f"must be a symmetric table of {self.devices} rows and columns")
        for key, count in (("devices", self.devices), ("nics", self.nics)) if self.pcie_switches is not None else ():
            listed = sorted(index for switch in self.pcie_switches or () for index in getattr(switch, key))
            if listed != list(range(count)):
                raise invalid("pcie_switches", f"must list {key} 0 to {count - 1} once each, but lists {listed}")
        return self


class GraphLink(Section):
    between: tuple[str, str]
    """Two names. One that is not under `hosts` is a switch."""
    bandwidth: Bandwidth | None = None
    """Line rate of one cable; by default that of the network's link."""
    count: Annotated[Count, Field(le=1024)] = 1
    latency: Annotated[SecondsOrZero, Field(le=2)] = 0.0
    """One way, besides that of the network's link: half of what ping shows between two sites."""


class Network(Section):
    shape: Annotated[Shape, AnyCase]
    link: NetworkLink
    nodes: NodeCount | None = None
    """The size of the whole cluster. By default it grows to fit the job."""
    routing: Annotated[Literal["adaptive", "ecmp"], AnyCase] = "adaptive"
    """Adaptive routing pools parallel paths; ECMP hashes each flow to one of them."""
    sharp: bool = False
    """The switches can add numbers."""
    nodes_per_leaf: NodeCount | None = None
    oversubscription: Ratio = 1.0
    """Bandwidth below a leaf (or in a dragonfly group) over the bandwidth out of it."""
    leaves_per_pod: NodeCount | None = None
    core_oversubscription: Ratio = 1.0
    dimensions: Annotated[tuple[NodeCount, ...], OneOrMany, Field(min_length=1, max_length=6)] | None = None
    """A torus: one number is how many dimensions it has, and it grows; several are its fixed sides."""
    nodes_per_router: NodeCount | None = None
    routers_per_group: NodeCount | None = None
    hosts: Annotated[tuple[str, ...], OneOrMany] | None = None
    """A graph's nodes, in the order that ranks fill them. Ranges such as gpu[01-16] are expanded."""
    links: tuple[GraphLink, ...] | None = None
    window: Annotated[Size, Field(ge=1024)] | None = None
    """The most that one connection has under way on a link with a latency. By default, Linux's and NCCL's own limit."""

    @model_validator(mode="after")
    def _fits_its_shape(self) -> Self:
        for key in sorted(_SHAPE_KEYS[self.shape][0]):
            if not getattr(self, key):
                raise invalid(key, f"required for the shape {self.shape}")
        for key in sorted(self.model_fields_set & ALL_SIZE_KEYS - SIZE_KEYS[self.shape]):
            owners = ", ".join(shape for shape, keys in SIZE_KEYS.items() if key in keys)
            raise invalid(key, f"has no meaning for the shape {self.shape}, only for {owners}")
        if self.shape in ("torus", "dragonfly") and self.routing == "ecmp":
            raise invalid("routing", f"a {self.shape} is routed adaptively; ECMP is for trees and graphs")
        if self.shape in ("torus", "dragonfly", "graph") and self.sharp:
            raise invalid("sharp", "in-switch reduction is modelled on switch, leaf-spine, fat-tree and rail only")
        if self.shape == "torus" and (self.dimensions or (0,))[0] > 6 and len(self.dimensions or ()) == 1:
            raise invalid("dimensions", "one number counts the dimensions (at most 6); give sides as [8, 8]")
        return self


Slowdown = Annotated[Positive, Field(ge=1, le=1000)]


class SlowNode(Section):
    node: Index
    device: Index | None = None
    """One device of `node`; by default all of them."""
    slowdown: Slowdown
    """How many times longer its compute takes."""


class DegradedLink(Section):
    node: Index | None = None
    nic: Index | None = None
    """One NIC of `node`; by default all of them."""
    leaf: Index | None = None
    """The uplinks of this leaf, or the global links of this dragonfly group."""
    factor: Fraction
    """The share of the bandwidth that is left."""

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.node is None) == (self.leaf is None) or (self.nic is not None and self.node is None):
            raise invalid("node", "give either a node (and perhaps its nic) or a leaf")
        return self


class Library(Section):
    """How the collective library behaves on this cluster, where that is not its default."""

    launch_latency: SecondsOrZero = 0.0
    """Added to every collective."""
    tree_efficiency: Positive = 1.0
    """The bandwidth of trees, relative to NCCL's own estimate."""
    ring_latency: Positive = 1.0
    """The time of a hop in a ring between nodes, relative to NCCL's own estimate."""
    tree_latency: Positive = 1.0
    """Likewise in a tree."""
    pipeline_fill: Positive = 1.0
    """The time that a pipeline between nodes takes to fill, relative to the usual. It shows at middling sizes."""
    algorithms: Annotated[tuple[NcclAlgorithm, ...], OneOrMany] = ()
    """Those that NCCL may choose from, as NCCL_ALGO sets them. By default, all."""
    protocols: Annotated[tuple[Annotated[Literal["ll", "ll128", "simple"], AnyCase], ...], OneOrMany] = ()
    """Likewise for NCCL_PROTO."""
    tuned: bool = False
    """NCCL picks by this cluster's own figures, as with a tuner plugin, and not by its built-in table."""


RIVAL_SIZES = tuple(2**power for power in range(20, 31, 2))


class Calibration(Section):
    """What `traincast calibrate` fitted this topology to."""

    source: str
    measured: tuple[Literal["node", "network"], ...]
    error: NotNegative
    """Standard deviation of the logarithm of a collective's time."""
    library: Literal["nccl", "gloo", "mpi", "ideal"] = "nccl"
    """The library that was measured; `ideal` stands for MPI."""
    nodes: NodeCount | None = None
    """The most nodes that a measurement spanned."""
    devices_per_node: Annotated[tuple[PerNode, ...], OneOrMany] = ()
    """The numbers of ranks that a measured group had on a node."""
    operations: Annotated[tuple[str, ...], OneOrMany] = ()
    """The collectives that were fitted."""
    sizes: tuple[MessageBytes, MessageBytes] | None = None
    """The smallest and the largest message that was fitted."""
    rival_ratios: tuple[Positive, ...] = Field((), max_length=len(RIVAL_SIZES))
    """By what factor other fits that are as good differ on many more nodes: at 1 MiB, 4 MiB, and so on to 1 GiB."""

    def rival_distance(self, nodes: int, size: float) -> float:
        """Return the logarithm of that factor for one collective. It counts in full from four times the nodes."""
        if not self.rival_ratios:
            return 0.0
        at_size = np.interp(
            np.log(max(1, size)), np.log(RIVAL_SIZES[: len(self.rival_ratios)]), np.log(self.rival_ratios)
        )
        return float(abs(at_size) * np.clip(np.log2(nodes / (self.nodes or 2)) / 2, 0, 1))


class Purchase(Section):
    """What owning the cluster costs, besides the prices of the network's link."""

    node_price: Positive
    """With its devices, and without its NICs."""
    node_watts: NotNegative
    port_watts: NotNegative = 0.0
    """For each NIC and switch port."""
    price_per_kwh: NotNegative
    years: Positive = 4.0
    """The hardware is written off over this long."""
    utilisation: Fraction = 1.0
    """The share of that time in which it does useful work."""


class GroupNetwork(Section):
    link: NetworkLink
    """The NICs of a group's nodes."""


class NodeKind(Section):
    """Consecutive nodes that are alike. What it leaves out is as in the topology that it `extends`, or in its own."""

    count: NodeCount
    name: str = ""
    """By default, that of its device."""
    extends: str | None = None
    node: Node
    network: GroupNetwork
    slowdown: Slowdown = 1.0
    """How many times longer its compute takes than that of its device, or than the trace."""
    purchase: Purchase | None = None


class Topology(Section):
    version: Literal[1] = 1
    name: str = "cluster"
    description: str = ""
    notes: Annotated[tuple[str, ...], OneOrMany] = ()
    """Assumptions to show with every result."""
    node: Node
    network: Network
    node_groups: Annotated[tuple[NodeKind, ...], Field(max_length=MAX_GROUPS)] = ()
    """Several kinds of node, in the order that jobs take them."""
    only: Annotated[tuple[str, ...], OneOrMany] = ()
    """Jobs keep to these node groups or sites."""
    placement: Placement = "packed"
    seed: Index = 0
    """For random placement and ECMP's hash."""
    slow_nodes: Annotated[tuple[SlowNode, ...], OneOrMany] = ()
    degraded_links: Annotated[tuple[DegradedLink, ...], OneOrMany] = ()
    purchase: Purchase | None = None
    collectives: Library = Library()
    calibration: Calibration | None = None

    def settled(self) -> "Topology":
        """Return it with its groups named, its size theirs, and `node` that of the first group that jobs take."""
        if not self.node_groups:
            return self
        kinds: list[NodeKind] = []
        for at, kind in enumerate(self.node_groups):
            name = kind.name or (kind.node.device and Path(kind.node.device).name.removesuffix(".yaml"))
            others = [one.name for one in (*kinds, *self.node_groups[at + 1 :])]
            name = name if name and name not in others else f"{name or 'group'}-{at}"
            kinds.append(kind.model_copy(update={"name": name}))
        first = next((kind for kind in kinds if kind.name in self.only), kinds[0])
        network = self.network.model_copy(update={"nodes": sum(kind.count for kind in kinds)})
        return self.model_copy(update={"node_groups": tuple(kinds), "node": first.node, "network": network})

    def _node_at(self, number: int) -> Node:
        for kind in self.node_groups:
            if (number := number - kind.count) < 0:
                return kind.node
        return self.node

    @model_validator(mode="after")
    def _groups_agree(self) -> Self:
        kinds = self.node_groups
        total, names = sum(kind.count for kind in kinds), [kind.name for kind in kinds if kind.name]
        if kinds and self.network.nodes not in (None, total):
            raise invalid(
                "node_groups", f"their counts add up to {total:,}, and network.nodes is {self.network.nodes:,}"
            )
        if total > MAX_NODES:
            raise invalid("node_groups", f"{total:,} nodes pass the limit of {MAX_NODES:,}")
        if len(set(names)) < len(names):
            raise invalid("node_groups", "two of them have the same name")
        if any(
            kind.node.domain_nodes != kinds[0].node.domain_nodes or kind.count % kind.node.domain_nodes
            for kind in kinds
        ):
            raise invalid("node_groups", "all must have NVLink domains of equally many nodes, and whole ones")
        return self

    @model_validator(mode="after")
    def _faults_exist(self) -> Self:
        for slow in self.slow_nodes:
            if slow.device is not None and slow.device >= (devices := self._node_at(slow.node).devices):
                raise invalid("slow_nodes", f"there is no device {slow.device}; they are 0 to {devices - 1}")
        for fault in self.degraded_links:
            if fault.leaf is not None and "oversubscription" not in SIZE_KEYS[self.network.shape]:
                raise invalid("degraded_links", f"the shape {self.network.shape} has no leaf with uplinks")
            if fault.nic is not None and fault.nic >= (nics := self._node_at(fault.node or 0).nics):
                raise invalid("degraded_links", f"there is no nic {fault.nic}; they are 0 to {nics - 1}")
        return self
