"""The kinds of link that a topology can name, and what each transport leaves of a line rate."""

from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import model_validator

from traincast.errors import InputError, suggest
from traincast.files.document import read_document
from traincast.files.schema import AnyCase, Bandwidth, Count, Fraction, NotNegative, OneOrMany, SecondsOrZero, Section
from traincast.files.shipped import shipped_folder
from traincast.files.text import hyphenated
from traincast.units import format_bit_rate

Transport = Literal["tcp", "rdma"]
NcclAlgorithm = Annotated[Literal["ring", "tree", "nvls", "sharp", "pat"], AnyCase]

# Share of the line rate that a large collective gets. TCP: 1,448 bytes of payload in a 1,514-byte frame.
# RDMA: the middle of what nccl-tests reaches on six published clusters (64% to 98%), which is also
# ib_write_bw's 92.4% on 100 Gbit/s RoCE.
EFFICIENCY: dict[Transport, float] = {"tcp": 1448 / 1514, "rdma": 0.92}
# Seconds for a small message to cross one switch, from process to process. Typical figures, not measured here.
LATENCY_S: dict[Transport, float] = {"tcp": 25e-6, "rdma": 1.5e-6}
# Seconds for each further switch on the way: store-and-forward Ethernet, and cut-through. Also typical figures.
SWITCH_S: dict[Transport, float] = {"tcp": 1e-6, "rdma": 0.3e-6}
# Bytes/s that one thread of NCCL sends over TCP, and receives at the same time, by the NIC's line rate: faster NICs
# come with faster hosts, larger frames and more offloads. Published hosts reach 0.5 to 1.7 GB/s on up to 50 Gbit/s,
# mostly in clouds, and 2.3 to 4.5 GB/s on 100 Gbit/s and more (benchmarks/README.md).
THREAD_BANDWIDTH = ((50e9 / 8, 1.45e9), (100e9 / 8, 3.6e9))


@cache
def catalogue(side: str) -> dict[str, dict[str, Any]]:
    """Return the named links of the `node` or the `network`."""
    links: dict[str, dict[str, Any]] = read_document(shipped_folder("topologies") / "parts/links.yaml").data[side]
    return {key.replace("_", "-"): link for key, link in links.items()}


class _Named(Section):
    """A link given by name, by its figures, or by a name and the figures that differ."""

    side: ClassVar[str]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _look_up(cls, data: Any) -> Any:
        if data is None or isinstance(data, list | int | float):
            raise InputError(f"expected one link: its figures, or a name such as {next(iter(catalogue(cls.side)))}")
        given = {"name": data} if isinstance(data, str) else data
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            return data
        name, known = hyphenated(given["name"]), catalogue(cls.side)
        if name in known:
            return known[name] | given | {"name": name if "bandwidth" not in given else None}
        if "bandwidth" in given:
            return given
        raise InputError(f'unknown link "{given["name"]}"; {suggest(name, known)}')


class NodeLink(_Named):
    """The link between the devices of a node."""

    side = "node"
    kind: Annotated[Literal["nvlink", "pcie"], AnyCase] = "nvlink"
    bandwidth: Bandwidth
    """What one device can send, and receive at the same time, over all its lanes."""
    lanes: Count = 12
    latency: SecondsOrZero = 0.0
    """Added to the collective library's own cost of a hop."""
    reduces: bool = False
    """Its switch can add numbers (NVLS)."""
    switched: bool | None = None
    """Whether its boards have switches, or join the devices directly. By default, by the lanes and the devices."""


class NetworkLink(_Named):
    """One NIC and its cable."""

    side = "network"
    transport: Annotated[Transport, AnyCase]
    bandwidth: Bandwidth
    """Line rate in each direction."""
    latency: SecondsOrZero | None = None
    """One way, through one switch."""
    efficiency: Fraction | None = None
    """The share of the line rate that is payload."""
    flow_bandwidth: Bandwidth | None = None
    """The most that one connection carries, as clouds cap it. By default, the line rate."""
    thread_bandwidth: Bandwidth | None = None
    """What one thread of NCCL sends over TCP, and receives at the same time."""
    socket_threads: Count = 1
    """The threads that drive a rank's TCP connections (NCCL_SOCKET_NTHREADS)."""
    sockets_per_thread: Count = 1
    """The connections that each of them opens for a channel (NCCL_NSOCKS_PERTHREAD)."""
    plugin_latency: SecondsOrZero = 0.0
    """The latency that a network plugin reports to NCCL. It enters only the choice of algorithm."""
    simple_only: bool = False
    """The plugin turns off NCCL's low-latency protocols, as it does where the NIC may reorder the bytes of a write."""
    ll128: bool = True
    """Whether NCCL may use LL128 between nodes. It does not where a NIC is reached through the CPU."""
    message_gap: SecondsOrZero = 0.0
    """The least time between a channel's messages, which the plugin posts from the CPU. NCCL's choice ignores it."""
    algorithms: Annotated[tuple[NcclAlgorithm, ...], OneOrMany] = ()
    """Those that the plugin's own NCCL_ALGO allows between nodes. By default, all."""
    all_to_all_efficiency: Fraction = 1.0
    """The share of its payload rate that a NIC keeps in an all-to-all."""
    price_per_hour: NotNegative | None = None
    """Rented: what each NIC adds to the node's price."""
    nic_price: NotNegative | None = None
    port_price: NotNegative | None = None
    """Bought: a switch's price over its number of ports."""
    cable_price: NotNegative | None = None

    @property
    def payload_share(self) -> float:
        return self.efficiency or EFFICIENCY[self.transport]

    def share_in(self, operation: str) -> float:
        """Return the share of the line rate that NCCL fills with this collective's data."""
        return self.payload_share * (self.all_to_all_efficiency if operation == "all-to-all" else 1.0)

    @property
    def latency_s(self) -> float:
        return LATENCY_S[self.transport] if self.latency is None else self.latency

    def rank_tcp_bandwidth(self, *, new_host: bool = False) -> float:
        """Return what the threads of one NCCL rank send over TCP, in bytes/s. A new host is fast behind any NIC."""
        lines, threads = zip(*THREAD_BANDWIDTH, strict=True)
        usual = threads[-1] if new_host else float(np.interp(self.bandwidth, lines, threads))
        return self.socket_threads * (self.thread_bandwidth or usual)

    @property
    def label(self) -> str:
        return self.name or f"{format_bit_rate(self.bandwidth)} {self.transport.upper()}"

    def over_tcp(self) -> "NetworkLink":
        """Return this link as a library without RDMA sees it."""
        tcp = {"transport": "tcp", "efficiency": None, "latency": max(self.latency_s, LATENCY_S["tcp"])}
        return self if self.transport == "tcp" else self.model_copy(update=tcp)
