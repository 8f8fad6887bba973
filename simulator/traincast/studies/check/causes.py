"""The usual faults of a slow run. Each is simulated from a mild case to a severe one, to see if it reaches the gap."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log
from typing import Any, NamedTuple

from traincast.calibration.readers.nccl_debug import VARIABLE, setup_of, uneven_nics
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import overridden, to_topology
from traincast.predict.case import Case
from traincast.strategies.build import build_program
from traincast.uncertainty.verdict import Verdict

UNEVEN = 0.1  # steps whose quartiles are further apart than this share of the median point to something that varies
SLOWEST_LOADER = 30.0  # times the step; a loader can be as slow as it likes, which makes any one gap less likely


class _Fault(NamedTuple):
    name: str
    test: str
    mild: dict[str, Any]  # keys of the topology, or settings
    severe: dict[str, Any]
    seen: bool | None = None  # in the log; None where it does not tell
    odds: float = 1.0  # against those of the other faults, before the gap is known
    steady: bool = True  # it slows every step alike


@dataclass(frozen=True)
class Cause:
    name: str
    test: str  # that would settle it
    steps_s: tuple[float, float] | None  # in a mild and a severe case; None where there is no bound
    explains: bool  # it can account for the whole gap
    in_log: bool = False

    def figures(self) -> dict[str, object]:
        mild, severe = self.steps_s or (None, None)
        words = {"cause": self.name, "can_explain": self.explains, "seen_in_log": self.in_log, "test": self.test}
        return words | {"mild_step_s": mild, "severe_step_s": severe}


def step_of(case: Case) -> float:
    return simulate(build_program(case.job())).step_s


def _faults(case: Case, messages: str) -> Iterator[_Fault]:
    setup, link = setup_of(messages, dict(VARIABLE.findall(messages))), case.topology.network.link
    bench = 'run nccl-tests or "traincast bench" on these nodes, and give the log to "traincast calibrate"'
    if case.settings.nodes > 1 and link.transport == "rdma":
        yield _Fault(
            "NCCL has fallen back to TCP sockets",
            'Run with NCCL_DEBUG=INFO. "Using network Socket" confirms it; a healthy job names IB or a plugin.',
            {"network.link": {"transport": "tcp", "bandwidth": f"{link.bandwidth} B/s"}},
            {"network.link": "ethernet-10g", "node.nics": 1, "node.pcie_switches": None},  # the management network
            setup.transport and setup.transport == "tcp",
            odds=3.0,  # a missing driver or plugin is enough, and NCCL goes on without a word
        )
        yield _Fault(
            "GPUDirect RDMA is off",
            'Run with NCCL_DEBUG=INFO. Connections "via NET" should end in GDRDMA; if not, load nvidia_peermem.',
            {},
            {"node.gpu_direct": False},
            None if setup.gpu_direct is None else not setup.gpu_direct and setup.transport != "tcp",
        )
    if case.settings.nodes > 1:
        yield _Fault(
            "One node's network is slow, or a NIC is down",
            f"Compare ibstat or ethtool on all nodes; then {bench}.",
            {},
            {"degraded_links": [{"node": 0, "factor": 1 / 8}]},
            bool(uneven_nics(messages)) or None,
        )
    if case.devices > case.settings.nodes and case.topology.node.link and case.topology.node.link.kind == "nvlink":
        unlinked = dict.fromkeys(("node.layout", "node.nvlinks", "node.nvlink_domain"))
        yield _Fault(
            "The GPUs exchange through the host, not over NVLink",
            'Look at "nvidia-smi topo -m" and NCCL_P2P_DISABLE. With NCCL_DEBUG=INFO, "via SHM" confirms it.',
            unlinked | {"node.link": "pcie5"},
            unlinked | {"node.link": "pcie3", "node.peer_to_peer": False},
            None if setup.peer_to_peer is None else not setup.peer_to_peer,
            odds=0.3,  # it takes a wrong setting, or a container that hides the links
        )
    yield _Fault(
        "A GPU is slow (heat, a power cap, or another job on it)",
        'Run "nvidia-smi -q -d CLOCK,POWER,PERFORMANCE" on every node during the job, and look for a low clock.',
        {},
        {"slow_nodes": [{"node": 0, "slowdown": 2.5}]},
    )
    if case.architecture:
        yield _Fault(
            "The host cannot launch work fast enough",
            'Watch "top": a core at 100% for each rank while its GPU idles. "traincast trace" measures the gaps.',
            {},
            {"launch_cost": 4 * case.config.launch_cost},
            steady=False,
        )


def _with(case: Case, cluster: Document, changes: dict[str, Any]) -> Case:
    if "launch_cost" in changes:
        return case.changed(**changes)
    return replace(case, topology=to_topology(overridden(cluster, changes)))


def slow_causes(case: Case, cluster: Document, verdict: Verdict, messages: str, spread: float) -> list[Cause]:
    """Return the causes, likeliest first: those that the log shows, then those whose range holds the measured step.

    Of those, a narrow range counts for more than a wide one, and uneven steps count against a steady fault.
    """
    tolerance = verdict.high_s / verdict.expected_s  # the healthy step is itself known only so well
    ranked = []
    for fault in _faults(case, messages):
        if fault.seen is False:
            continue
        try:
            steps = [step_of(_with(case, cluster, one)) if one else verdict.expected_s for one in fault[2:4]]
        except InputError:  # this cluster cannot have the fault
            continue
        mild, severe = sorted(steps)
        explains = mild / tolerance <= verdict.measured_s <= severe * tolerance and severe > verdict.high_s
        if fault.seen or severe > verdict.expected_s * 1.02:
            width = log(severe * tolerance / mild) / fault.odds * (4 if fault.steady and spread > UNEVEN else 1)
            cause = Cause(fault.name, fault.test, (mild, severe), explains, bool(fault.seen))
            within = mild <= verdict.measured_s <= severe
            ranked.append((width * (1 if within else 3) if explains else -severe, cause))
    loader = Cause(
        "The data loader or the storage cannot keep up",
        "Run a few steps on synthetic data (in Megatron, --mock-data). If they are fast, it is the loader.",
        None,
        explains=True,
    )
    ranked.append((log(SLOWEST_LOADER) * (1 if spread > UNEVEN else 3), loader))
    ranked.sort(key=lambda one: (not one[1].in_log, not one[1].explains, one[0]))
    return [cause for _, cause in ranked]
