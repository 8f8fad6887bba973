"""Where a fit starts: the user's topology, or the few that the logs' devices and speeds make likely.

Logs cannot show the fabric, so a guessed cluster is one switch. Nor can they tell two NICs from one twice
as fast, except by small differences; each likely split is a start of its own.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from traincast.calibration.evidence import SMALL_BYTES, Evidence, SizeSweep
from traincast.calibration.nvlink_domain import PCIE_RAW
from traincast.calibration.timing import predict, with_values
from traincast.devices.catalogue import match_device
from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.network.generations import generation_of
from traincast.network.links import EFFICIENCY, NetworkLink, NodeLink, Transport, catalogue
from traincast.network.node import TCP_BANDWIDTH
from traincast.network.topology import Topology
from traincast.units import GBIT, counted, format_bit_rate

_RDMA_GBITS = (10, 25, 50, 100, 200, 400, 800)
_TCP_GBITS = (10, 25, 40, 50, 100, 200, 400)
_SLOWEST_HOST = 0.5e9  # bytes/s over TCP; below this it is the link that limits
_NIC_COUNTS = (1, 2, 4, 8)
# A network is taken to be TCP if it is slower than the first, or than the second with slow hops as well.
_TCP_BELOW, _SLOW_TCP_BELOW, _TCP_HOP_S = 20 * GBIT, 64 * GBIT, 20e-6
_HOST_BOUND_BELOW = 0.8  # of a TCP link's payload rate: slower than this, the host is the limit and not the link
# Sites and network plugins turn parts of NCCL off. Each such setting, and how surprising it is in standard deviations.
_TUNED, _NO_LL128 = {"collectives.tuned": True}, {"network.link.ll128": False}
_GAP = {"network.link.message_gap": NetworkLink.model_validate("slingshot-11").message_gap}
_SETTINGS: tuple[tuple[dict[str, Any], float, str], ...] = (
    (_NO_LL128, 1.5, "does not use LL128 between nodes"),
    (_NO_LL128 | _TUNED, 2.0, "does not use LL128 between nodes, and picks the fastest other method"),
    (_NO_LL128 | _GAP, 2.5, "sends through a plugin that is slow to post each message, as on Slingshot"),
    (_TUNED, 3.0, "picks the fastest method, whatever its table says"),
    ({"collectives.protocols": ("simple",)} | _TUNED, 4.0, "uses only the Simple protocol"),
    ({"collectives.algorithms": ("ring",)}, 6.0, "uses only rings"),
)
# The keys of a link that describe its transport and its plugin, and not its NIC.
_OF_A_TRANSPORT = (
    *("name", "efficiency", "latency"),
    *("plugin_latency", "simple_only", "ll128", "message_gap", "algorithms", "all_to_all_efficiency"),
)
_GLOO_LAUNCH_S = 100e-6  # a hand-over to gloo's thread
_VARIABLES = {"algorithms": "NCCL_ALGO", "protocols": "NCCL_PROTO"}


@dataclass(frozen=True)
class Start:
    nominal: Topology  # the data sheet, or the guess at it
    topology: Topology  # the same, less any limit that the logs contradict
    rate_key: str = ""  # the figure that sets the speed between nodes
    rate: float = 0.0  # a first guess at it
    surprise: float = 0.0  # how unusual this hardware is, in standard deviations
    notes: tuple[str, ...] = ()
    setting: str = ""  # what NCCL does here that it does not by default


def starts(evidence: Evidence, given: Topology | None, name: str) -> list[Start]:
    """Raises InputError if the logs come from different kinds of device."""
    clusters = [_from_given(evidence, given)] if given else _guessed(evidence, name)
    return [_with_hand_over(_as_the_logs_state(start, evidence), evidence) for start in clusters]


def with_other_settings(start: Start, evidence: Evidence) -> list[Start]:
    """Return the start with parts of NCCL turned off, where nothing states them and a whole sweep could show them."""
    sweeps = [sweep for sweep in _crossing(evidence) if sweep.library == "nccl" and sweep.operation == "all-reduce"]
    library = start.topology.collectives
    stated = library.algorithms or library.protocols or library.tuned
    if stated or not any(sweep.times[0][0] <= SMALL_BYTES and len(sweep.times) >= 8 for sweep in sweeps):
        return []
    link = start.topology.network.link
    return [
        replace(start, topology=topology, surprise=math.hypot(start.surprise, surprise), setting=setting)
        for changes, surprise, setting in _SETTINGS
        if (topology := with_values(start.topology, changes)) != start.topology
        and not (_GAP.items() <= changes.items() and (link.message_gap or link.transport == "tcp"))
    ]


def device_of(evidence: Evidence) -> Device | None:
    """Raises InputError if the logs come from different kinds of device."""
    found = {sweep.device: (match_device(sweep.device), sweep.source) for sweep in evidence.sweeps if sweep.device}
    kinds = {device.speed if device else name: (name, source) for name, (device, source) in found.items()}
    if len(kinds) > 1:
        (one, here), (other, there), *_ = kinds.values()
        raise InputError(f"{here} ran on {one} and {there} on {other}; give the logs of one cluster")
    return next((device for device, _ in found.values()), None)


def _as_the_logs_state(start: Start, evidence: Evidence) -> Start:
    """Carry over the settings that every run shares."""
    for key, variable in _VARIABLES.items():
        values = {getattr(sweep.setup, key) for sweep in evidence.sweeps}
        if len(values) == 1 and (names := values.pop()):
            note = f"Every run set {variable} to allow {', '.join(names)}, so collectives.{key} does too."
            topology = with_values(start.topology, {f"collectives.{key}": names})
            start = replace(start, topology=topology, notes=(*start.notes, note))
    crossing = _crossing(evidence)
    if crossing and all(sweep.setup.gpu_direct is False and sweep.setup.transport == "rdma" for sweep in crossing):
        note = "No run used GPUDirect RDMA, so node.gpu_direct is false."
        start = replace(
            start, topology=with_values(start.topology, {"node.gpu_direct": False}), notes=(*start.notes, note)
        )
    return start


def _with_hand_over(start: Start, evidence: Evidence) -> Start:
    """No data sheet has gloo's fixed cost, and without it a fit would put that down to the hops."""
    times = [seconds for sweep in evidence.sweeps if sweep.library == "gloo" for _, seconds in sweep.times]
    if not times or start.topology.collectives.launch_latency:
        return start
    launch_s = min(_GLOO_LAUNCH_S, min(times) / 2)
    return replace(start, topology=with_values(start.topology, {"collectives.launch_latency": launch_s}))


def _guessed(evidence: Evidence, name: str) -> list[Start]:
    device = device_of(evidence)
    node, notes = _node(evidence, device)
    rate, transport, usual = _node_rate(evidence), _transport(evidence), generation_of(device).nic_gbits

    def start(nics: int, line: float, key: str = "", guess: float = 0.0, surprise: float = 0.0) -> Start:
        network = {"shape": "switch", "link": {"transport": transport, "bandwidth": f"{line} B/s"}}
        topology = Topology.model_validate({"name": name, "node": node | {"nics": nics}, "network": network})
        link = topology.network.link
        nic_link = "one TCP NIC" if key == "network.link.bandwidth" else f"{counted(nics, 'NIC')} of {link.label}"
        assumed = f"The logs do not show the fabric: it is taken to be one switch, with {nic_link} on each node."
        return Start(topology, topology, key, guess, surprise, (*notes, assumed))

    if transport == "tcp":
        if not rate:
            return [start(1, 10 * GBIT)]
        line, fastest = rate / EFFICIENCY["tcp"], _fastest(evidence)
        if fastest and fastest.library == "nccl" and rate > _SLOWEST_HOST:
            guess = start(1, next((gbits * GBIT for gbits in _TCP_GBITS if gbits * GBIT >= 0.98 * line), line))
            return [replace(_network_limit(evidence, guess.topology, rate), notes=guess.notes)]
        guess = start(1, line, "network.link.bandwidth", line)
        return [replace(guess, topology=_without_host_limits(guess.topology, fastest, rate))]
    if "nvlink_domain" in node:  # bus bandwidth says little of one node's NICs, and such racks have one for each GPU
        return [start(node["devices"], usual * GBIT, "network.link.efficiency" if rate else "")]
    if rate is None:
        return [start(1, 100 * GBIT)]
    key = "network.link.efficiency"
    return [
        start(nics, gbits * GBIT, key, min(0.98, rate / (nics * gbits * GBIT)), abs(math.log2(gbits / usual)))
        for nics, gbits in _likely_nics(evidence, rate, usual)
    ]


def _crossing(evidence: Evidence) -> list[SizeSweep]:
    return [sweep for sweep in evidence.sweeps if sweep.crosses_network]


def _fastest(evidence: Evidence) -> SizeSweep | None:
    """Return the run that shows the NICs best. Trees on two nodes overstate them."""
    sweeps = [sweep for sweep in _crossing(evidence) if sweep.operation == "all-reduce"] or _crossing(evidence)
    return max([sweep for sweep in sweeps if sweep.nodes > 2] or sweeps, key=lambda s: s.node_bandwidth, default=None)


def _node_rate(evidence: Evidence) -> float | None:
    """Return the bytes a second that a node's NICs seem to move."""
    if sweep := _fastest(evidence):
        return sweep.node_bandwidth
    return max((link.value for link in evidence.links if link.quantity == "bandwidth"), default=None)


def _least_rate(evidence: Evidence, rate: float) -> float:
    """Return the bytes a second that a node's NICs must have moved, whatever the algorithm."""
    sweep = _fastest(evidence)
    if sweep is None or sweep.nodes > 2:
        return rate
    return rate / 2 if sweep.per_node != 1 and sweep.operation != "all-to-all" else rate


def _transport(evidence: Evidence) -> Transport:
    stated = [sweep.setup.transport for sweep in _crossing(evidence) or evidence.sweeps]
    if known := next(filter(None, stated + [link.transport for link in evidence.links]), None):
        return known
    hops = [min(s for _, s in sweep.times) / (2 * math.log2(sweep.nodes)) for sweep in _crossing(evidence)]
    hops += [link.value for link in evidence.links if link.quantity == "latency"]
    slow = min(hops, default=0.0) > _TCP_HOP_S
    rate = _node_rate(evidence)
    return "tcp" if (slow if rate is None else rate < (_SLOW_TCP_BELOW if slow else _TCP_BELOW)) else "rdma"


def _likely_nics(evidence: Evidence, rate: float, usual: int) -> list[tuple[int, int]]:
    """Return the counts and line rates of NICs that come nearest to `rate` without falling short of it."""
    sweeps = _crossing(evidence)
    stated = max((sweep.setup.nics or 0 for sweep in sweeps), default=0)
    most = max((sweep.devices for sweep in sweeps), default=1)
    counts = [min(stated, most)] if stated else [count for count in _NIC_COUNTS if count <= most]

    def misfit(nics: tuple[int, int]) -> float:
        spare = nics[0] * nics[1] * GBIT * EFFICIENCY["rdma"] / rate
        return abs(math.log2(spare)) + abs(math.log2(nics[1] / usual))

    def likeliest(carried: float) -> tuple[int, int]:
        enough = [(count, gbits) for count in counts for gbits in _RDMA_GBITS if count * gbits * GBIT >= carried]
        fastest = _RDMA_GBITS[-1]
        return min(enough, key=misfit, default=(min(16 * most, math.ceil(carried / GBIT / fastest)), fastest))

    return list(dict.fromkeys([likeliest(rate), likeliest(_least_rate(evidence, rate))]))


def _domain(evidence: Evidence) -> int:
    """Return the devices that NVLink joins across nodes, or 0."""
    return max((sweep.setup.nvlink_domain or 0 for sweep in evidence.sweeps if sweep.nodes > 1), default=0)


def _spans_nodes(domain: int) -> str:
    return f"NVLink spans the nodes: it is taken to join {domain} devices (node.nvlink_domain)."


def _node(evidence: Evidence, device: Device | None) -> tuple[dict[str, Any], tuple[str, ...]]:
    count, domain = max((sweep.devices for sweep in evidence.sweeps), default=1), _domain(evidence)
    node: dict[str, Any] = {"device": device.name if device else None, "devices": count}
    named = next((sweep.device for sweep in evidence.sweeps if sweep.device not in ("", "cpu")), "")
    notes: tuple[str, ...] = (
        (f'"{named}" is not in the catalogue, so the topology names no device.',) if named and not device else ()
    )
    if count == 1 and not domain:
        return node, (
            *notes,
            "The logs show one device on each node; set node.devices and node.link if there are more.",
        )
    name = _link_name(evidence, device)
    notes += (f"The devices of a node are taken to be joined by {name}.",)
    if domain > count and catalogue("node")[name]["kind"] == "nvlink":
        return node | {"link": name, "nvlink_domain": domain}, (*notes, _spans_nodes(domain))
    return node | {"link": name}, notes


def _link_name(evidence: Evidence, device: Device | None) -> str:
    """Return the board's own link; on a PCIe card, its bridge only if the logs outrun PCIe."""
    generation = generation_of(device)
    if generation.sxm and generation.link:
        return generation.link
    nccl = [
        sweep for sweep in evidence.sweeps if sweep.library == "nccl" and (sweep.per_node != 1 or sweep.in_one_domain)
    ]
    fastest = max((sweep.peak_bus_bandwidth for sweep in nccl), default=0.0)
    possible = (
        [generation.pcie, generation.link] if device else ["pcie3", "pcie4", "nvlink2", "nvlink3", "nvlink4", "nvlink5"]
    )
    names = [name for name in possible if name]
    return next((name for name in names if fastest <= PCIE_RAW * NodeLink.model_validate(name).bandwidth), names[-1])


def _from_given(evidence: Evidence, given: Topology) -> Start:
    device, notes = device_of(evidence), []
    own = match_device(given.node.device) if given.node.device else None
    if own and device and own.architecture != device.architecture:
        notes.append(f"The logs ran on {device.name}, and the topology that they were fitted to has {own.name}.")
    if (domain := _domain(evidence)) > given.node.devices and given.node.domain_nodes == 1:
        if not given.node.link or given.node.link.kind != "nvlink":
            raise InputError(f"{given.name}: the logs show NVLink between nodes, and this topology has no NVLink")
        given = with_values(given, {"node.nvlink_domain": domain, "node.layout": None, "node.nvlinks": None})
        notes.append(_spans_nodes(domain))
    sweeps, link = _crossing(evidence), given.network.link
    transports = {sweep.setup.transport for sweep in sweeps if sweep.library == "nccl"}
    if len(transports) == 1 and (ran_on := transports.pop()) and ran_on != link.transport:
        defaults = {key: NetworkLink.model_fields[key].default for key in _OF_A_TRANSPORT}
        link = link.model_copy(update=defaults | {"transport": ran_on})
        given = with_values(given, {"network.link": link})
        notes.append(f"Every run between nodes used {ran_on.upper()}, so network.link does too.")
    rate = _node_rate(evidence)
    start = _network_limit(evidence, given, rate) if rate else Start(given, given)
    return replace(start, notes=(*notes, *start.notes))


def _network_limit(evidence: Evidence, given: Topology, rate: float) -> Start:
    """Return the start whose free figure is what held the logs back: the hosts, a cap on a flow, or the links."""
    fastest, link = _fastest(evidence), given.network.link
    gloo = fastest is not None and fastest.library == "gloo"
    nics = 1 if gloo or not fastest else max(1, round(given.node.nics * fastest.devices / given.node.devices))
    nics *= given.node.domain_nodes
    line, least = nics * link.bandwidth, _least_rate(evidence, rate)
    if (gloo or link.transport == "tcp") and (
        rate < _HOST_BOUND_BELOW * line * EFFICIENCY["tcp"] or link.transport == "rdma"
    ):
        if fastest and fastest.library == "nccl" and not given.node.tcp_bandwidth:
            return _thread_limit(given, fastest)
        return Start(given, given, "node.tcp_bandwidth", rate)
    if link.transport == "rdma" and link.flow_bandwidth and fastest and rate < line * link.payload_share:
        uncapped = with_values(given, {"network.link.flow_bandwidth": None})
        if _is_faster(uncapped, given, fastest):
            return Start(given, given, "network.link.flow_bandwidth")
    topology = _without_host_limits(given, fastest, rate) if gloo or link.transport == "tcp" else given
    if least > 1.02 * line and not given.network.sharp:
        note = (
            f"The logs moved {format_bit_rate(least / nics)} through a NIC of {format_bit_rate(link.bandwidth)}, "
            "so its line rate was raised: check node.nics and network.link."
        )
        return Start(given, topology, "network.link.bandwidth", least / nics / link.payload_share, notes=(note,))
    return Start(given, topology, "network.link.efficiency", min(0.98, rate / line))


def _without_host_limits(topology: Topology, sweep: SizeSweep | None, rate: float) -> Topology:
    """Return a TCP topology whose hosts keep up with `rate`, for logs that reached the line rate."""
    node, link, ample = topology.node, topology.network.link, round(2 * rate, -8)
    if node.tcp_bandwidth or not sweep or sweep.library == "gloo":
        enough = 1.2 * rate <= (node.tcp_bandwidth or TCP_BANDWIDTH)
        return topology if enough else with_values(topology, {"node.tcp_bandwidth": ample})
    changes = {"network.link.thread_bandwidth": ample / link.socket_threads, "network.link.flow_bandwidth": None}
    lifted = with_values(topology, changes)
    return lifted if _is_faster(lifted, topology, sweep) else topology


def _is_faster(one: Topology, other: Topology, sweep: SizeSweep) -> bool:
    top = replace(sweep, times=sweep.times[-1:])
    return predict(one, top)[0] < 0.99 * predict(other, top)[0]


def _thread_limit(given: Topology, sweep: SizeSweep) -> Start:
    """Time is in proportion to the rate of a very slow thread, which gives the rate that the log shows."""
    key, slow = "network.link.thread_bandwidth", 1e6
    top = replace(sweep, times=(max(sweep.times, key=lambda row: row[0] / row[1]),))
    measured_s = top.times[0][1]
    guess = slow * predict(with_values(given, {key: slow}), top)[0] / measured_s
    if given.network.link.flow_bandwidth and predict(with_values(given, {key: 100 * guess}), top)[0] > measured_s:
        note = "The logs are faster than network.link.flow_bandwidth allows, so that cap was taken out."
        return Start(given, with_values(given, {"network.link.flow_bandwidth": None}), key, guess, notes=(note,))
    return Start(given, given, key, guess)
