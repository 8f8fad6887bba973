"""One collective on an idle cluster: every method that the library could use, and why it takes the one it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, get_args

from traincast.calibration.spread import calibrated_spread
from traincast.calibration.timing import communicator
from traincast.collectives.communicator import ALGORITHMS, LIBRARIES, Communicator
from traincast.collectives.library import Method
from traincast.collectives.transfer import Transfer
from traincast.config.choices import AlgorithmName, LibraryName, ProtocolName
from traincast.devices.op import Operation
from traincast.engine.simulate import transfer_s
from traincast.errors import InputError, suggest
from traincast.fitted import FITTED, under
from traincast.network.topology import Topology
from traincast.predict.prediction import LINK_WORDS
from traincast.progress import tracked
from traincast.traces.bus import bus_factor
from traincast.uncertainty.interval import log_normal_interval
from traincast.uncertainty.priors import DEVIATIONS
from traincast.units import format_seconds

MAX_ROWS = 10_000

# Standard deviations of the logarithm of a time from a data sheet alone, on the fast side and on the slow side: real
# clusters fall short of their data sheets more often than they pass them. Set on benchmarks/collectives.py.
DATA_SHEET_SPREADS = {
    **{link: (fast, FITTED[f"data-sheet/slow/{link}"]) for link, fast in under("data-sheet/fast").items()},
    "mpi": (0.4, 0.5),  # assumed; an MPI that sends straight from the device is far faster
}
LATENCY_SPREAD = FITTED["data-sheet/latency"]
MESSAGE_GAP_SPREAD = 0.5  # the steps of rings on two Slingshot systems differ by a factor of two
SPREAD_PER_DOUBLING = FITTED["data-sheet/doubling"]
# NCCL's figures for NVLink and PCIe are at most this share of their signalling rates.
_NODE_PAYLOAD_SHARE = 0.83

NameT = TypeVar("NameT", bound=str)


@dataclass(frozen=True)
class Candidate:
    method: Method
    estimate_s: float | None  # the library's own
    seconds: float  # simulated


@dataclass(frozen=True)
class CollectiveTiming:
    operation: Operation
    library: LibraryName
    nodes: int
    ranks: int
    bytes: int
    seconds: float
    algorithm: str
    bus_bandwidth: float
    candidates: tuple[Candidate, ...] = ()  # the chosen one first
    limit: str = ""
    reason: str = ""
    interval: tuple[float, float] = (0.0, 0.0)  # 80%
    basis: str = "projected"
    notes: tuple[str, ...] = ()  # assumptions about the cluster

    def figures(self) -> dict[str, object]:
        candidates = [
            {
                "algorithm": c.method.algorithm,
                "protocol": c.method.protocol,
                "estimate_s": c.estimate_s,
                "seconds": c.seconds,
            }
            for c in self.candidates
        ]
        return {
            "nodes": self.nodes,
            "ranks": self.ranks,
            "bytes": self.bytes,
            "seconds": self.seconds,
            "low_seconds": self.interval[0],
            "high_seconds": self.interval[1],
            "algorithm": self.algorithm,
            "protocol": self.candidates[0].method.protocol if self.candidates else None,
            "bus_bandwidth": self.bus_bandwidth,
            "basis": self.basis,
            "limit": self.limit,
            "reason": self.reason,
            "candidates": candidates,
        }


def time_collectives(
    operation: str,
    topology: Topology,
    nodes: Sequence[int],
    sizes: Sequence[int],
    devices_per_node: int | None = None,
    library: str | None = None,
    algorithm: str = "auto",
    protocol: str = "auto",
) -> list[CollectiveTiming]:
    """Return a timing for each number of nodes and each size. Raises InputError for a name or size that cannot be."""
    operations = list(dict.fromkeys(name for _, names in ALGORITHMS.values() for name in names))
    kind = _one_of("send-receive" if operation.lower() == "sendrecv" else operation, operations, "the collective")
    forced = _one_of(algorithm, get_args(AlgorithmName), "--algorithm")
    carrier = _one_of(protocol, get_args(ProtocolName), "--protocol")
    calibrated = topology.calibration.library if topology.calibration else "nccl"
    name = _one_of(library or calibrated, [*LIBRARIES], "--library")
    able = [each for each, (_, runs) in ALGORITHMS.items() if kind in runs]
    if forced not in ("auto", *able):
        raise InputError(f"--algorithm: {kind} cannot run as {forced}, only as {' or '.join(able)}")
    if len(nodes) * len(sizes) > MAX_ROWS:
        raise InputError(f"--nodes and --bytes make more than the limit of {MAX_ROWS:,} rows")
    if devices_per_node is not None and devices_per_node < 1:
        raise InputError(f"--devices-per-node: must be at least 1; got {devices_per_node}")
    timings = []
    for count in tracked(nodes, "Simulating"):
        ranks = communicator(topology, count, devices_per_node, name, forced, carrier)
        timings += [outcome(ranks, name, kind, size) for size in sizes]
    return timings


def _one_of(word: str, known: Sequence[NameT], what: str) -> NameT:
    plain = word.lower().replace("-", "").replace("_", "")
    if name := next((name for name in known if name.replace("-", "") == plain), None):
        return name
    raise InputError(f'{what}: "{word}" is not known; {suggest(word, known)}')


def outcome(ranks: Communicator, library: LibraryName, operation: Operation, size: int) -> CollectiveTiming:
    """Raises InputError if the hardware lacks what a forced algorithm or protocol needs."""
    group = ranks.group
    if group.ranks == 1:
        return CollectiveTiming(operation, library, 1, 1, size, 0.0, "none", 0.0, reason="One rank has no peer.")
    chosen = ranks.choose(operation, size)
    transfers = {method: ranks.by_method(operation, size, method) for method in ranks.methods(operation)}
    candidates = [
        Candidate(method, ranks.estimate_s(operation, size, method), *transfer_s(transfer))
        for method, transfer in transfers.items()
    ]
    candidates.sort(key=lambda each: (each.method != chosen, each.estimate_s or 0.0))
    seconds = candidates[0].seconds
    spreads, basis = _spreads(ranks, library, operation, size, seconds)
    return CollectiveTiming(
        operation=operation,
        library=library,
        nodes=group.node_count,
        ranks=group.ranks,
        bytes=size,
        seconds=seconds,
        algorithm=chosen.algorithm,
        bus_bandwidth=size / seconds * bus_factor(operation, group.ranks),
        candidates=tuple(candidates),
        limit=_limit(transfers[chosen], library, seconds),
        reason=_reason(candidates),
        interval=log_normal_interval(seconds, *spreads, floor=min(map(_line_rate_s, transfers.values()))),
        basis=basis,
        notes=(*ranks.cluster.topology.notes, *ranks.cluster.node_graph.assumptions),
    )


def _wait_s(transfer: Transfer) -> float:
    return sum(phase.wait_s() for phase in transfer.phases)


def _line_rate_s(transfer: Transfer) -> float:
    """Return the time of a transfer's data on its busiest links, with no overhead of any kind."""
    seconds = 0.0
    for phase in transfer.phases:
        link = phase.bundles[0].load.cluster.nic_link
        shares = {"nic": link.share_in(transfer.operation), "fabric": link.payload_share}
        shares |= {"nvlink": _NODE_PAYLOAD_SHARE, "pcie": _NODE_PAYLOAD_SHARE}
        limits = (limit for bundle in phase.bundles for limit in bundle.load.limits.items())
        seconds += max((transfer.bytes * shares.get(kind, 0.0) / rate for kind, rate in limits), default=0.0)
    return seconds


def _limit(transfer: Transfer, library: LibraryName, seconds: float) -> str:
    phases = transfer.phases
    if _wait_s(transfer) > seconds / 2:
        return "latency and the hosts' copies" if library == "mpi" else "latency"
    bundle = min((bundle for phase in phases for bundle in phase.bundles), key=lambda each: each.load.rate)
    if bundle.max_rate < bundle.load.rate * bundle.efficiency:
        return "the library's channels"
    return LINK_WORDS[min(bundle.load.limits, key=lambda kind: bundle.load.limits[kind])]


def _reason(candidates: list[Candidate]) -> str:
    chosen, *others = candidates
    if not others:
        return f"{chosen.method} is the only method allowed."
    if chosen.estimate_s is None or others[0].estimate_s is None:
        return f"{chosen.method} is the library's default."
    estimates = f"{format_seconds(chosen.estimate_s)}, against {format_seconds(others[0].estimate_s)}"
    reason = f"NCCL's estimate is lowest for {chosen.method}: {estimates} for {others[0].method}."
    fastest = min(others, key=lambda each: each.seconds)
    if fastest.seconds < 0.95 * chosen.seconds:
        saving = 1 - fastest.seconds / chosen.seconds
        reason += f" Simulated, {fastest.method} takes {saving:.0%} less: the estimate knows only the nominal links."
    return reason


def _gap_spread(ranks: Communicator, operation: Operation, size: int) -> float:
    """Return the spread of a plugin's gap between messages, as far as those and not the links set the time."""
    bundles = [bundle for phase in ranks.collective(operation, size).phases for bundle in phase.bundles]
    is_bound = any(bundle.max_rate < bundle.load.rate * bundle.efficiency for bundle in bundles)
    return MESSAGE_GAP_SPREAD if ranks.cluster.nic_link.message_gap and is_bound else 0.0


def _spreads(
    ranks: Communicator, library: LibraryName, operation: Operation, size: int, seconds: float
) -> tuple[tuple[float, float], str]:
    """Return the standard deviations of the logarithm of the time, below and above it, and what they rest on."""
    cluster, group = ranks.cluster, ranks.group
    medium = "nvlink" if cluster.node_graph.nvlink else "pcie pair" if group.ranks == 2 else "pcie"
    if group.domains > 1 or cluster.node_graph.sockets_only:
        medium = cluster.nic_link.transport
    if library == "mpi":
        medium = "mpi"
    latency = LATENCY_SPREAD * _wait_s(ranks.collective(operation, size)) / seconds
    fast, slow = (math.hypot(spread, latency) for spread in DATA_SHEET_SPREADS[medium])
    if medium == "rdma":
        fast, slow = (math.hypot(spread, _gap_spread(ranks, operation, size)) for spread in (fast, slow))
        # A plugin that left much of the line idle on one cluster may do better on the next.
        fast = max(fast, -math.log(cluster.nic_link.share_in(operation)) / 2)
    slow = math.hypot(slow, SPREAD_PER_DOUBLING * math.log2(group.node_count))
    calibration, needed = cluster.topology.calibration, "network" if group.domains > 1 else "node"
    if calibration is None or needed not in calibration.measured or calibration.library != library:
        return (fast, slow), "projected"
    spread = calibrated_spread(calibration, operation, group.node_count, group.per_node, size)
    spread = min(spread, max(slow, calibration.error))  # far from its logs, a calibration is as good as a data sheet
    spread = max(spread, calibration.rival_distance(group.node_count, size) / DEVIATIONS)
    return (spread, spread), "calibrated"
