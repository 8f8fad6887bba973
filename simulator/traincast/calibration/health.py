"""Whether a cluster is healthy: each run against the data sheet and against the other runs, before anything is fitted.

A run that is much slower than its like is left out of the fit. If all are slow, they describe the cluster as it is.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from traincast.calibration.evidence import (
    LARGE_BYTES,
    TRAINING_BYTES,
    TRAINING_OPERATIONS,
    Evidence,
    HealthFinding,
    SizeSweep,
)
from traincast.calibration.timing import predict
from traincast.devices.catalogue import match_device
from traincast.network.topology import Topology
from traincast.traces.bus import bus_factor
from traincast.units import counted, format_bit_rate, format_bytes, format_seconds

# A run is out of line below these shares of another's bandwidth. They are a judgement: repeats differ by
# about 5%, and bandwidth may fall as nodes are added, but should not rise.
OF_A_REPEAT, OF_A_LARGER_RUN, OF_A_SMALLER_RUN = 0.8, 0.7, 0.5
OF_ITS_OWN_PEAK = 0.5  # a run's largest message should get at least this share of its best bandwidth
# A cluster is slow below this share of its data sheet. The data sheet says less about TCP and PCIe.
OF_THE_DATA_SHEET, OF_A_LOOSE_DATA_SHEET = 0.7, 0.4
OVER_THE_DATA_SHEET = 2.0  # no tuning gains this much: the topology is another machine's
# A row is stray if it takes a tenth longer than a message at least four times its size.
HUMP, HUMP_SPAN = 1.1, 4

# What becomes of a run that is far below its data sheet.
_AS_IT_IS = "No run of its kind does better, so the fit describes the cluster as it is."
_AT_SCALE = "Smaller runs do not show it, so the network is fitted without them, as it is at this size."
_LONE = "Other runs of this size do better."


@dataclass(frozen=True)
class RunCheck:
    """A run's bus bandwidth on its largest messages, beside the data sheet's."""

    sweep: SizeSweep
    measured: float
    expected: float
    has_data_sheet: bool  # False if the hardware was guessed from these same logs

    @property
    def share(self) -> float:
        return self.measured / self.expected


@dataclass(frozen=True)
class ClusterHealth:
    checks: tuple[RunCheck, ...]
    findings: tuple[HealthFinding, ...]
    left_out: tuple[SizeSweep, ...]
    flattering: tuple[SizeSweep, ...] = ()  # healthy runs, too small to show a fault that all larger ones have


def without_fall_backs(evidence: Evidence, given: Topology | None) -> tuple[Evidence, list[SizeSweep]]:
    """Return the evidence without the runs in which NCCL fell back to sockets, and those runs."""
    crossing = [sweep for sweep in evidence.sweeps if sweep.crosses_network and sweep.library == "nccl"]
    sockets = [sweep for sweep in crossing if sweep.setup.transport == "tcp"]
    if not sockets:
        return evidence, []
    fastest = max(sweep.node_bandwidth for sweep in sockets)
    rdma = [
        sweep
        for sweep in crossing
        if sweep.setup.transport == "rdma" or (sweep.setup.transport is None and sweep.node_bandwidth > 2 * fastest)
    ]
    cure = "Check the NICs' driver, the container's access to /dev/infiniband, NCCL_IB_HCA and NCCL_IB_DISABLE."
    if rdma:
        best = max(rdma, key=lambda sweep: sweep.node_bandwidth)
        outcome = f"against {_gb(best.node_bandwidth)} in {Path(best.source).name}. {cure} Left out of the fit."
    elif given and given.network.link.transport == "rdma":
        outcome = f"on NICs of {given.network.link.label}. {cure} The fit describes the cluster as it ran, on TCP."
    else:
        warning = f"{sockets[0].source}: NCCL used TCP sockets. If the cluster has InfiniBand or RoCE, that is a fault."
        return evidence + Evidence(warnings=(warning,)), []
    findings = {
        sweep.source: HealthFinding(
            sweep.source, f"NCCL fell back to TCP sockets: {_gb(sweep.node_bandwidth)} a node, {outcome}"
        )
        for sweep in reversed(sockets)
    }
    left_out = sockets if rdma else []
    kept = tuple(sweep for sweep in evidence.sweeps if sweep not in left_out)
    return replace(evidence, sweeps=kept) + Evidence(findings=tuple(findings.values())), left_out


def check_health(evidence: Evidence, nominal: Topology, stated: set[str]) -> ClusterHealth:
    """`stated` holds `node` and `network` where `nominal` is that part's data sheet, and no guess from the logs."""
    checks = [_check(sweep, nominal, stated) for sweep in evidence.sweeps]
    large = [check for check in checks if check.sweep.times[-1][0] >= LARGE_BYTES]
    alike: dict[object, list[RunCheck]] = {}
    for check in large:
        sweep, setup = check.sweep, check.sweep.setup
        kind = sweep.operation, sweep.crosses_network, sweep.per_node, sweep.groups, setup.algorithms, setup.protocols
        alike.setdefault(kind, []).append(check)
    findings: dict[tuple[str, str], str] = {}
    left_out = []
    own = match_device(nominal.node.device or "")
    for sweep in evidence.sweeps[:1]:
        if own and (ran_on := match_device(sweep.device)) and ran_on.architecture != own.architecture:
            findings[sweep.source, "device"] = (
                f"It ran on {ran_on.name}, and the topology has {own.name}; check --topology."
            )
    for peers in alike.values():
        best_by_nodes = {check.sweep.nodes: check for check in sorted(peers, key=lambda check: check.measured)}
        for check in peers:
            if problem := _out_of_line(check, list(best_by_nodes.values()), nominal):
                findings.setdefault((check.sweep.source, "out of line"), problem)
                left_out.append(check.sweep)
    comparable = [check for check in large if check.has_data_sheet and check.sweep.operation in TRAINING_OPERATIONS]
    comparable = sorted((check for check in comparable if check.sweep not in left_out), key=lambda one: one.share)
    flattering = []
    for check in comparable:
        width = [one for one in comparable if _width(one.sweep) == _width(check.sweep)]
        is_lone = any(one.sweep.nodes >= check.sweep.nodes and not _is_slow(one, nominal) for one in width)
        smaller = [one.sweep for one in width if check.share < OF_THE_DATA_SHEET * one.share and not is_lone]
        smaller = [sweep for sweep in smaller if sweep.nodes < check.sweep.nodes and _is_slow(check, nominal)]
        if problem := _against_data_sheet(check, nominal):
            outcome = _LONE if is_lone else _AT_SCALE if smaller else _AS_IT_IS
            problem += f" {outcome}" if _is_slow(check, nominal) else ""
            findings.setdefault((check.sweep.source, f"slow {_width(check.sweep)}"), problem)
            flattering += smaller
    for sweep in evidence.sweeps:
        if problem := _hump(sweep):
            findings.setdefault((sweep.source, "hump"), problem)
        if problem := _collapse(sweep):
            findings.setdefault((sweep.source, "collapse"), problem)
    line = nominal.network.link.bandwidth
    for test in evidence.links:
        if "network" in stated and test.quantity == "bandwidth" and test.value < OF_THE_DATA_SHEET * line:
            reach = f"One NIC reaches {test.value / line:.0%} of its rate, {format_bit_rate(line)}."
            findings[test.source, "slow link"] = f"{reach} Check the port's speed, and its PCIe slot's width."
    found = (HealthFinding(log, problem) for (log, _), problem in findings.items())
    return ClusterHealth(tuple(checks), (*evidence.findings, *found), tuple(left_out), tuple(flattering))


def without_humps(sweep: SizeSweep) -> SizeSweep:
    """Return the sweep without its rows that are slower than a much larger message."""
    strays = {size for size, _, _ in _strays(sweep)}
    return replace(sweep, times=tuple(row for row in sweep.times if row[0] not in strays))


def _strays(sweep: SizeSweep) -> list[tuple[int, float, tuple[int, float]]]:
    """Return each stray row's size and time, with the quickest much larger row."""
    strays, larger, quickest = [], list(sweep.times), (0, float("inf"))
    for size, seconds in reversed(sweep.times):
        while larger and larger[-1][0] >= HUMP_SPAN * size:
            quickest = min(quickest, larger.pop(), key=lambda row: row[1])
        if seconds > HUMP * quickest[1]:
            strays.append((size, seconds, quickest))
    return strays


def _hump(sweep: SizeSweep) -> str:
    """Below 1 MiB, humps are usual where NCCL changes protocol, and so is a slow first row."""
    strays = [row for row in _strays(sweep) if row[0] >= TRAINING_BYTES and row[0] != sweep.times[0][0]]
    if not strays:
        return ""
    size, seconds, (larger, quicker) = max(strays, key=lambda row: row[1] / row[2][1])
    return (
        f"{format_bytes(size)} takes {format_seconds(seconds)}, longer than {format_bytes(larger)} at "
        f"{format_seconds(quicker)}. Likely causes: NCCL picks a poor protocol there (try NCCL_PROTO), or other "
        "traffic disturbed the run. Such rows are left out of the fit."
    )


def _collapse(sweep: SizeSweep) -> str:
    (size, seconds), (best, quickest) = sweep.times[-1], max(sweep.times, key=lambda row: row[0] / row[1])
    share = size / seconds / (best / quickest)
    if size < LARGE_BYTES or share >= OF_ITS_OWN_PEAK or sweep.library != "nccl":
        return ""
    return (
        f"Its {sweep.operation} of {format_bytes(size)} gets only {share:.0%} of the bandwidth of {format_bytes(best)}"
        ". Likely causes: congestion with lost packets or pause frames, or other traffic during the run."
    )


def _check(sweep: SizeSweep, nominal: Topology, stated: set[str]) -> RunCheck:
    last = sweep.times[-1]
    half = [row for row in sweep.times if row[0] <= last[0] / 1.9][-1:]
    top = replace(sweep, times=(*half, last))
    simulated = replace(top, times=tuple(zip((size for size, _ in top.times), predict(nominal, top), strict=True)))
    has_data_sheet = ("network" if sweep.crosses_network else "node") in stated and sweep.library == "nccl"
    return RunCheck(sweep, max(_sustained(top), sweep.peak_bus_bandwidth), _sustained(simulated), has_data_sheet)


def _sustained(top: SizeSweep) -> float:
    """Return the bus bandwidth of the bytes that the last row adds, which leaves out most of the latency.

    A change of algorithm between the two rows can inflate that, so it counts for at most a quarter more.
    """
    (small, short), (size, seconds) = top.times[0], top.times[-1]
    added = (size - small) / (seconds - short) if seconds > short else 0.0
    return min(max(added, size / seconds), 1.25 * size / seconds) * bus_factor(top.operation, top.ranks or 2)


def _out_of_line(check: RunCheck, peers: list[RunCheck], nominal: Topology) -> str:
    """A run counts as slower only if it is so both in bus bandwidth and beside what the model expects of the two."""
    sweep = check.sweep

    def share(other: RunCheck) -> float:
        return check.measured / other.measured * max(1.0, other.expected / check.expected)

    def least(other: RunCheck) -> float:
        if other.sweep.nodes >= sweep.nodes:
            return OF_A_REPEAT if other.sweep.nodes == sweep.nodes else OF_A_LARGER_RUN
        # A tree on two nodes sends half the bytes, and TCP slows down as nodes are added.
        flattered = other.sweep.nodes == 2 or nominal.network.link.transport == "tcp"
        return OF_A_SMALLER_RUN / (2 if flattered else 1)

    other = min(peers, key=lambda other: share(other) / least(other))
    if share(other) >= least(other):
        return ""
    here, there = counted(sweep.nodes, "node"), Path(other.sweep.source).name
    rates = f"{_gb(check.measured)} against {_gb(other.measured)} in {there}"
    if other.sweep.nodes == sweep.nodes:
        return f"Slower than another run on {here}: {rates}. {_cause(sweep, other.sweep)} Left out of the fit."
    if other.sweep.nodes > sweep.nodes:
        slower = f"{here} are slower than {other.sweep.nodes}" if sweep.nodes > 1 else "One node is slower than several"
        return f"{slower}: {rates}. {_cause(sweep, other.sweep)} Left out of the fit."
    return (
        f"{here} are far slower than {other.sweep.nodes}: {rates}. {_cause(sweep, other.sweep)} Left out of the fit; "
        "if every run of this size is as slow, state the fabric's oversubscription in --topology."
    )


def _cause(sweep: SizeSweep, healthy: SizeSweep) -> str:
    if stated := _stated_cause(sweep, healthy.setup.nics):
        return stated
    if not sweep.crosses_network:
        return "Likely causes: an NVLink that is down, or peer-to-peer turned off by PCIe ACS or the IOMMU."
    if sweep.setup.transport is None and sweep.node_bandwidth < healthy.node_bandwidth / 4:
        return "Likely cause: a fall-back to TCP sockets; NCCL_DEBUG=INFO would show it."
    return "Likely causes: a bad placement, over a busy or oversubscribed spine, or a node with a slow or missing NIC."


def _stated_cause(sweep: SizeSweep, nics: int | None) -> str:
    setup = sweep.setup
    if sweep.crosses_network and setup.nics and nics and setup.nics < nics:
        return f"Likely cause: a missing NIC, since NCCL used {setup.nics} of {nics}."
    if sweep.crosses_network and setup.gpu_direct is False and setup.transport != "tcp":
        return "Likely cause: no GPUDirect RDMA, since NCCL did not use it; load nvidia-peermem, or enable DMA-BUF."
    if setup.peer_to_peer is False and sweep.devices > 1:
        return "Likely cause: no peer-to-peer, since NCCL went through host memory between the GPUs of a node."
    return ""


def _width(sweep: SizeSweep) -> tuple[bool, int]:
    return sweep.crosses_network, sweep.devices


def _is_slow(check: RunCheck, nominal: Topology) -> bool:
    inside, between = nominal.node.link, nominal.network.link
    firm = between.transport == "rdma" if check.sweep.crosses_network else inside and inside.kind == "nvlink"
    return check.share < (OF_THE_DATA_SHEET if firm else OF_A_LOOSE_DATA_SHEET)


def _against_data_sheet(check: RunCheck, nominal: Topology) -> str:
    sweep, node, link = check.sweep, nominal.node, nominal.network.link
    if check.measured > OVER_THE_DATA_SHEET * check.expected and sweep.crosses_network:
        rates = f"{_gb(check.measured)} is far more than the {_gb(check.expected)} that the network should give"
        return f"{rates}: check node.nics and network.link in the topology, and that the log is this cluster's."
    if check.measured > OVER_THE_DATA_SHEET * check.expected:
        rates = f"{_gb(check.measured)} is far more than the {_gb(check.expected)} that the node's link should give"
        return f"{rates}: check node.link in the topology, and that the log is this cluster's."
    if not _is_slow(check, nominal):
        return ""
    expected = f"{check.measured / check.expected:.0%} of the {_gb(check.expected)} expected"
    rates = f"{_gb(check.measured)} of bus bandwidth, {expected}"
    if not sweep.crosses_network:
        return f"The links between GPUs are slow: {rates}. {_cause(sweep, sweep)}"
    nics = max(1, round(node.nics * sweep.devices / node.devices))
    reach = check.measured * max(1, len(sweep.groups)) / (nics * link.bandwidth)
    usual = "Likely causes: no GPUDirect RDMA, NICs that NCCL does not use, PCIe ACS, or a busy fabric."
    if link.transport == "tcp":
        usual = "Likely causes: too few sockets (NCCL_SOCKET_NTHREADS, NCCL_NSOCKS_PERTHREAD), or the wrong interface."
    cause = _stated_cause(sweep, nics) or usual
    return f"The links reach {reach:.0%} of their rate ({nics} x {link.label}): {rates}. {cause}"


def _gb(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.3g} GB/s"
