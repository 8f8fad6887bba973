"""The figures of a topology that a fit may move, and each one's prior.

Priors are log-normal: `spread` is the standard deviation of the figure's logarithm, so 0.7 is a factor of two.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from traincast.calibration.evidence import TRAINING_BYTES, Evidence
from traincast.calibration.nvlink_domain import PCIE_RAW
from traincast.calibration.start import Start
from traincast.network.links import LATENCY_S, NodeLink
from traincast.network.node import TCP_BANDWIDTH

LAUNCH_S = 5e-6  # of a kernel
LOCAL_HOP = {"nvlink": (0.2e-6, 0.7), "pcie": (0.5e-6, 1.0)}  # seconds beyond NCCL's own figure, and their spread
NVLINK_RAW = 25 / 20  # an NVLink lane's data-sheet rate over the usable rate that the catalogue lists
MOST_PAYLOAD = 0.99  # of a line rate: 4 KiB InfiniBand packets and jumbo frames both spend about 1% on headers


@dataclass(frozen=True)
class Parameter:
    key: str  # in the topology file
    unit: Literal["bytes/s", "bits/s", "seconds", "factor"]
    nominal: float  # its value in the topology that the fit starts from
    spread: float
    remedy: str  # the measurement that would determine it
    first: float | None = None  # where the search starts, if not at the prior
    most: float = math.inf  # what the hardware, or the quickest row, allows
    typical: float = 0.0  # the middle of the prior, where the nominal value is smaller
    observable: bool = True  # False if no row could show it

    @property
    def prior(self) -> float:
        return max(self.nominal, self.typical)


def parameters(start: Start, evidence: Evidence) -> list[Parameter]:
    """Return those that bear on this evidence. Latencies show only in small messages, and rates in large ones."""
    topology, sweeps = start.topology, evidence.sweeps
    node, link, fitted = topology.node, topology.network.link, topology.collectives
    gloo = any(sweep.library == "gloo" for sweep in sweeps)
    crossing = [sweep for sweep in sweeps if sweep.crosses_network]
    inside = [sweep for sweep in sweeps if not sweep.crosses_network]
    small = {sweep.crosses_network for sweep in sweeps if sweep.times[0][0] <= TRAINING_BYTES}
    large = {sweep.crosses_network for sweep in sweeps if sweep.shows_bandwidth}
    more_sizes = "small messages at more numbers of ranks"
    # gloo wakes a thread at every hop, so a fixed cost that two ranks cannot place is put down to the hops.
    hop_spread, launch_spread = (2.0, 0.5) if gloo else (1.0, 1.0)
    streamed = True in large or any(test.quantity == "bandwidth" for test in evidence.links)
    found = [replace(_rate(start), observable=streamed)] if start.rate_key else []
    pinged = any(test.quantity == "latency" for test in evidence.links)
    if crossing or gloo or pinged:
        seen, typical = pinged or True in small or (gloo and bool(small)), LATENCY_S["tcp"] if gloo else 1e-7
        key = "network.link.latency"
        found.append(
            Parameter(key, "seconds", link.latency_s, hop_spread, more_sizes, typical=typical, observable=seen)
        )
    if not sweeps:
        return found
    found.append(
        Parameter(
            "collectives.launch_latency",
            "seconds",
            fitted.launch_latency,
            launch_spread,
            more_sizes,
            most=min(seconds for sweep in sweeps for _, seconds in sweep.times),
            typical=0.0 if fitted.launch_latency else LAUNCH_S,
            observable=bool(small),
        )
    )
    if inside and gloo and start.rate_key != "node.tcp_bandwidth":
        rate = max(sweep.peak_bus_bandwidth * sweep.devices for sweep in inside)
        nominal = node.tcp_bandwidth or TCP_BANDWIDTH
        found.append(Parameter("node.tcp_bandwidth", "bytes/s", nominal, 1.5, "large messages on one node", rate))
    if inside and not gloo and node.link:
        found += _inside(node.link, False in small, False in large)
    if crossing and sweeps[0].library == "nccl":
        remedy = "a full sweep of sizes on more nodes"
        found += [
            Parameter("collectives.ring_latency", "factor", fitted.ring_latency, 0.2, remedy, observable=True in small),
            Parameter("collectives.tree_latency", "factor", fitted.tree_latency, 0.2, remedy, observable=True in small),
            Parameter(
                "collectives.pipeline_fill", "factor", fitted.pipeline_fill, 0.8, remedy, observable=True in small
            ),
            Parameter(
                "collectives.tree_efficiency", "factor", fitted.tree_efficiency, 0.15, remedy, observable=True in large
            ),
        ]
        if link.message_gap:
            gap = Parameter("network.link.message_gap", "seconds", link.message_gap, 0.7, remedy)
            found.append(replace(gap, observable=True in small))
    return found


def _rate(start: Start) -> Parameter:
    """Return the figure that sets the speed between nodes."""
    key, node, link = start.rate_key, start.topology.node, start.topology.network.link
    remedy = "large messages on four or more nodes"
    if key == "network.link.efficiency":
        return Parameter(
            key, "factor", link.payload_share, 0.3, remedy, start.rate, max(MOST_PAYLOAD, link.payload_share)
        )
    if key == "network.link.bandwidth":
        return Parameter(key, "bits/s", link.bandwidth, 1.0, remedy, start.rate, typical=start.rate)
    if key == "network.link.flow_bandwidth":
        return Parameter(key, "bits/s", link.flow_bandwidth or link.bandwidth, 0.7, remedy)
    if key == "network.link.thread_bandwidth":
        return Parameter(key, "bytes/s", link.rank_tcp_bandwidth() / link.socket_threads, 1.0, remedy, start.rate)
    return Parameter(key, "bytes/s", node.tcp_bandwidth or TCP_BANDWIDTH, 1.5, remedy, start.rate)


def _inside(link: NodeLink, has_small_messages: bool, has_large: bool) -> list[Parameter]:
    spread, raw = (0.3, NVLINK_RAW) if link.kind == "nvlink" else (0.7, PCIE_RAW)
    hop_s, hop_spread = LOCAL_HOP[link.kind]
    most = raw * link.bandwidth if link.name else math.inf
    return [
        Parameter(
            "node.link.bandwidth",
            "bytes/s",
            link.bandwidth,
            spread,
            "large messages on one node",
            most=most,
            observable=has_large,
        ),
        Parameter(
            "node.link.latency",
            "seconds",
            link.latency,
            hop_spread,
            "small messages on one node, at two numbers of devices,",
            typical=0.0 if link.latency else hop_s,
            observable=has_small_messages,
        ),
    ]
