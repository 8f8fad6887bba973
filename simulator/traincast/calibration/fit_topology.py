"""From evidence to a verdict on the cluster's health, and a topology fitted to its healthy runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

from traincast.calibration.evidence import TRAINING_BYTES, TRAINING_OPERATIONS, Evidence, LinkTest, SizeSweep
from traincast.calibration.health import ClusterHealth, check_health, without_fall_backs, without_humps
from traincast.calibration.nvlink_domain import with_domains
from traincast.calibration.parameters import Parameter, parameters
from traincast.calibration.read import read_evidence, settled
from traincast.calibration.solve import NOISE, Solution, solve
from traincast.calibration.spread import rival_ratios
from traincast.calibration.start import device_of, starts
from traincast.calibration.timing import predict, with_values
from traincast.errors import InputError
from traincast.network.generations import generation_of
from traincast.network.topology import Calibration, Topology
from traincast.progress import progress
from traincast.units import counted

MAX_SIZES = 40  # of one sweep that are compared; a finer one is thinned
LEAST_ERROR = 0.02
OUTLIER = 2.0  # a row this many times off the fit is reported

RunUse = Literal["fitted", "not fitted", "left out"]


@dataclass(frozen=True)
class FittedFigure:
    parameter: Parameter
    value: float
    spread: float | None  # of its logarithm; None if the logs do not determine it, and it keeps its nominal value

    @property
    def determined(self) -> bool:
        return self.spread is not None


@dataclass(frozen=True)
class FittedCurve:
    """A sweep beside the simulator's times for it."""

    sweep: SizeSweep
    before: tuple[float, ...]
    after: tuple[float, ...]
    use: RunUse

    @property
    def fitted(self) -> bool:
        return self.use == "fitted"

    def errors(self, seconds: tuple[float, ...]) -> list[float]:
        """Return the logarithms of simulated over measured time, at the sizes of training if there are any."""
        rows = [(size, math.log(ours / real)) for (size, real), ours in zip(self.sweep.times, seconds, strict=True)]
        return [error for size, error in rows if size >= min(TRAINING_BYTES, rows[-1][0])]


@dataclass(frozen=True)
class TopologyFit:
    topology: Topology
    health: ClusterHealth
    estimates: tuple[FittedFigure, ...]
    curves: tuple[FittedCurve, ...]
    links: tuple[LinkTest, ...]
    warnings: tuple[str, ...]

    def figures(self) -> list[dict[str, object]]:
        """Return a row for each figure, in bytes a second and seconds; `uncertainty` is a share of the value."""
        return [
            {
                "figure": each.parameter.key,
                "prior": each.parameter.nominal,
                "value": each.value,
                "determined": each.determined,
                "uncertainty": None if each.spread is None else math.expm1(each.spread),
            }
            for each in self.estimates
        ]

    def findings(self) -> list[dict[str, str]]:
        return [{"log": each.log, "problem": each.problem} for each in self.health.findings]


def calibrate_logs(
    logs: Sequence[Path],
    given: Topology | None = None,
    name: str = "cluster",
    nodes: int | None = None,
    devices_per_node: int | None = None,
) -> TopologyFit:
    """Read logs, folders of logs and traces, check the cluster's health, and fit it. Raises InputError."""
    for flag, count in (("--nodes", nodes), ("--devices-per-node", devices_per_node)):
        if count is not None and count < 1:
            raise InputError(f"{flag}: must be at least 1; got {count}")
    if given and given.node_groups:
        cause = 'calibrate each kind of node by itself, and name its file in the group\'s "extends"'
        raise InputError(f"{given.name} has node_groups: {cause}")
    with progress("Calibrating"):
        return calibrate(settled(read_evidence(logs), given, nodes, devices_per_node), given, name)


def calibrate(evidence: Evidence, given: Topology | None = None, name: str = "cluster") -> TopologyFit:
    """Return the topology that best explains settled evidence. Raises InputError if `given` cannot hold its runs."""
    evidence, fell_back = without_fall_backs(with_domains(evidence, given), given)
    stated = {"node", "network"} if given else {"node"} if generation_of(device_of(evidence)).sxm else set()
    health = check_health(evidence, starts(evidence, given, name)[0].nominal, stated)
    healthy = [sweep for sweep in evidence.sweeps if sweep not in health.left_out]
    fitted = [sweep for sweep in healthy if _counts(sweep, healthy) and sweep not in health.flattering]
    used = replace(evidence, sweeps=tuple(map(without_humps, fitted)))
    solution, spreads, rivals = solve(starts(used, given, name), used)
    start = replace(solution.start, notes=(*solution.start.notes, *_explanations(solution, rivals)))
    values = {key: float(f"{value:.4g}") for key, value in solution.values.items()}
    topology = with_values(start.topology, values)
    curves = tuple(
        _curve(
            sweep,
            start.nominal,
            topology,
            "fitted" if sweep in fitted else "not fitted" if sweep in healthy else "left out",
        )
        for sweep in (*evidence.sweeps, *fell_back)
        if sweep.devices <= topology.node.devices
    )
    if rejection := _worse_than_start([curve for curve in curves if curve.fitted]):
        start, topology, values, spreads = replace(start, notes=(*start.notes, rejection)), start.nominal, {}, {}
        curves = tuple(replace(curve, after=curve.before) for curve in curves)
    estimates = tuple(
        FittedFigure(each, values.get(each.key, each.nominal), spreads.get(each.key))
        for each in parameters(start, used)
    )
    calibration = _record(used, set(values), start.rate_key, curves)
    others = [with_values(rival.start.topology, rival.values) for rival in rivals]
    calibration = calibration.model_copy(update={"rival_ratios": rival_ratios(topology, others, used)})
    notes = tuple(dict.fromkeys((*topology.notes, *start.notes)))
    topology = topology.model_copy(update={"name": name, "notes": notes, "calibration": calibration})
    warnings = (*evidence.warnings, *_warnings(calibration, estimates, [curve for curve in curves if curve.fitted]))
    health = replace(health, left_out=(*health.left_out, *fell_back))
    return TopologyFit(topology, health, estimates, curves, used.links, warnings)


def _explanations(solution: Solution, rivals: list[Solution]) -> list[str]:
    notes = [f"The logs fit best if NCCL {solution.start.setting}."] if solution.start.setting else []
    if rivals:
        settings = "; or if it ".join(rival.start.setting for rival in rivals)
        notes.append(f"The logs fit about as well if NCCL {settings}. Intervals on more nodes allow for that.")
    return notes


def _worse_than_start(curves: list[FittedCurve]) -> str:
    """Return why the fit is not kept, if it misses the sizes of training by more than its start does."""
    if not curves:
        return ""
    before = median(abs(math.expm1(error)) for curve in curves for error in curve.errors(curve.before))
    after = median(abs(math.expm1(error)) for curve in curves for error in curve.errors(curve.after))
    if after <= max(before, LEAST_ERROR):
        return ""
    return f"The fit ({after:.1%} off) was worse than its start ({before:.1%} off), so the prior figures are kept."


def _counts(sweep: SizeSweep, sweeps: list[SizeSweep]) -> bool:
    """Other collectives stand in only where there is none of those that data-parallel training spends its time in."""
    alike = {other.operation for other in sweeps if other.crosses_network == sweep.crosses_network}
    return sweep.operation in TRAINING_OPERATIONS or not alike.intersection(TRAINING_OPERATIONS)


def _curve(sweep: SizeSweep, before: Topology, after: Topology, use: RunUse) -> FittedCurve:
    keep = np.unique(np.linspace(0, len(sweep.times) - 1, MAX_SIZES).round().astype(int))
    sweep = replace(sweep, times=tuple(sweep.times[at] for at in keep))
    return FittedCurve(sweep, tuple(predict(before, sweep)), tuple(predict(after, sweep)), use)


def _record(evidence: Evidence, known: set[str], rate_key: str, curves: tuple[FittedCurve, ...]) -> Calibration:
    sweeps = evidence.sweeps
    crossing = [sweep for sweep in sweeps if sweep.crosses_network]
    measured: list[Literal["node", "network"]] = []
    if len(crossing) < len(sweeps) and known & {"node.link.bandwidth", "node.tcp_bandwidth"}:
        measured.append("node")
    if (crossing or not sweeps) and rate_key in known:
        measured.append("network")
    errors = np.abs([error for curve in curves if curve.fitted for error in curve.errors(curve.after)])
    # The 68th percentile is one standard deviation of a normal distribution, and strays do not move it.
    error = float(np.percentile(errors, 68)) if len(errors) else 0.15
    paths = [sweep.source for sweep in sweeps] + [test.source for test in evidence.links]
    sources = list(dict.fromkeys(Path(path).name for path in paths))
    sizes = [size for sweep in crossing or sweeps for size, _ in sweep.times]
    return Calibration(
        source=", ".join(sources[:6]) + (f" and {len(sources) - 6} more" if len(sources) > 6 else ""),
        measured=tuple(measured),
        error=round(max(LEAST_ERROR, error), 3),
        library=sweeps[0].library if sweeps else "nccl",
        nodes=max((sweep.nodes for sweep in sweeps), default=2),
        devices_per_node=tuple(sorted({sweep.per_node or 1 for sweep in crossing or sweeps})),
        operations=tuple(dict.fromkeys(sweep.operation for sweep in crossing or sweeps)),
        sizes=(min(sizes), max(sizes)) if sizes else None,
    )


def _warnings(calibration: Calibration, estimates: tuple[FittedFigure, ...], curves: list[FittedCurve]) -> list[str]:
    loose: dict[str, list[str]] = {}
    for each in estimates:
        if not each.determined:
            loose.setdefault(each.parameter.remedy, []).append(each.parameter.key)
    warnings = [
        f"The logs do not determine {' or '.join(keys)} (left at the prior); {remedy} would help."
        for remedy, keys in loose.items()
    ]
    crossing = [curve.sweep for curve in curves if curve.sweep.crosses_network]
    if not curves:
        warnings.append("A single flow says little about collectives; add an all-reduce log.")
    elif not crossing:
        more = "beyond one NVLink domain" if (calibration.nodes or 1) > 1 else "on two or more nodes"
        warnings.append(f"No run crosses the network, so nothing of it was measured; add a run {more}.")
    elif calibration.nodes == 2 and calibration.library == "nccl" and max(sweep.devices for sweep in crossing) > 1:
        warnings.append("Two nodes can overstate the NICs, since a tree then sends half as much; add a run on four.")
    if len(crossing) == len(curves) and any(sweep.devices > 1 for sweep in crossing):
        warnings.append("No run stays in one node, so the links inside it keep their nominal figures.")
    if calibration.library == "ideal":
        warnings.append("These are MPI's collectives, fitted as plain rings. NCCL is often several times faster.")
    strays = sum(abs(error) > math.log(OUTLIER) for curve in curves for error in curve.errors(curve.after))
    if strays:
        warnings.append(
            f"{counted(strays, 'row')} off the fit by more than {OUTLIER:g} times counted for almost nothing."
        )
    if calibration.error > 3 * NOISE and curves:
        warnings.append("The fit is poor: the runs may disagree, or the topology be wrong.")
    return warnings
