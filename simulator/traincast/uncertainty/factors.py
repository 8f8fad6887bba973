"""The unknowns behind a job's step, and which of them related jobs have in common.

Each is a standard normal variable with a key; above zero, the job is slower than expected. A latent factor scales one
of the engine's figures. A residual scales the step itself, for what no figure explains. Jobs that share a key, such as
that of their hosts' TCP rate, learn from one another's measurements and are compared under the same value of it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from traincast.devices.catalogue import match_device
from traincast.fitted import FITTED
from traincast.network.topology import Calibration
from traincast.network.traffic import Floats
from traincast.strategies.buckets import BUCKET_BYTES
from traincast.strategies.jitter import loading_share
from traincast.strategies.job import Job
from traincast.strategies.table import STRATEGIES
from traincast.strategies.timeline import timeline_of
from traincast.uncertainty.priors import (
    CALIBRATED_RESIDUAL,
    DEVIATIONS,
    GUESSED_SETTING_SPREAD,
    GUESSED_SPREAD,
    GUESSED_TCP_FAST_SPREAD,
    HOST_RESIDUAL,
    KNOWN_FRAMEWORK_SHARE,
    KNOWN_JITTER_SPREAD,
    LAYOUT_RESIDUAL,
    OWN_SHARE,
    STATED_RATE_SPREAD,
    UNTRIED_NETWORK,
    Priors,
)
from traincast.workloads.workload import Basis

TRACE_IT = 'trace the job on one device of the kind asked about ("traincast trace")'
TIME_A_STEP = "time a step on as few of these GPUs as the job fits on, and give that as a measured run"
TRACE_LONGER = 'trace more steps of the job ("traincast trace --steps")'
BENCH_NETWORK = 'run "traincast bench" on two or more nodes, and "traincast calibrate" its log'
BENCH_NODE = 'run "traincast bench" on one whole node, and "traincast calibrate" its log'
TIME_A_NODE = "measure the job's throughput on one whole node"
TIME_MORE = "measure the job's throughput on as many of these nodes as you can get"

# The fields of ScaleFactors that are varied, and `overlap`: a job hides only 1 / overlap of what the engine hides.
FIELDS = {
    "compute": "compute speed",
    "node": "the bandwidth inside a node",
    "network": "the network's real bandwidth",
    "tcp": "the hosts' TCP rate",
    "latency": "the latency of a transfer",
    "jitter": "the unevenness of the ranks' steps",
    "bookkeeping": "the framework's overhead",
    "overlap": "how well transfers overlap with compute",
}
RATES = ("node", "network", "tcp")  # of which less is slower
FAST_SIDE = 0.15  # of a one-sided unknown's spread, which it keeps on its other side

Scales = dict[str, Floats]  # for each of FIELDS, a factor in each draw


class LatentFactor(NamedTuple):
    key: str
    field: str
    fast: float  # the spread of its logarithm on each side
    slow: float
    remedy: str  # the measurement that would settle it
    figure: str = ""  # its name among the Priors, if it comes from there
    loading: float = 1.0

    @property
    def name(self) -> str:
        return FIELDS[self.field]


def logarithms(factors: Sequence[LatentFactor], values: Floats) -> Floats:
    """Return the logarithm of how many times slower each factor is. Its values are a column, with a row for each draw.

    The normal variable's tails are stretched, as real clusters' are, and its middle 80% is left as wide.
    """
    fast, slow = np.array([(one.fast, one.slow) for one in factors]).T * (DEVIATIONS / math.sinh(DEVIATIONS / 2))
    return np.asarray(np.where(values > 0, slow, fast) * np.sinh(values.clip(-12, 12) / 2))


def loadings_of(factors: Sequence[LatentFactor], keys: Sequence[str]) -> Floats:
    """Return the matrix that turns the `logarithms` of these keys into those of the FIELDS."""
    loadings, fields = np.zeros((len(FIELDS), len(keys))), list(FIELDS)
    for one in factors:
        loadings[fields.index(one.field), keys.index(one.key)] += one.loading * (-1 if one.field in RATES else 1)
    return loadings


def scales_from(loadings: Floats, slower: Floats) -> Scales:
    return dict(zip(FIELDS, np.exp((loadings @ slower.T).clip(-14, 14)), strict=True))


def scales_of(factors: Sequence[LatentFactor], values: Callable[[LatentFactor], Floats]) -> Scales:
    distinct = {one.key: one for one in factors}
    slower = logarithms(list(distinct.values()), np.array([values(one) for one in distinct.values()]).T)
    return scales_from(loadings_of(factors, list(distinct)), slower)


def latent_factors(job: Job, priors: Priors) -> list[LatentFactor]:
    """Return a job's latent factors. The first is the compute speed that all its batches and layouts share."""
    workload, parts = job.workload, parts_of(job)
    remedy = TRACE_LONGER if workload.provenance.basis == "measured" else TRACE_IT
    if _framework_known(job):  # it may not run on one GPU
        remedy = TIME_A_STEP
    shared, own = (workload.provenance.error * share for share in (math.sqrt(1 - OWN_SHARE**2), OWN_SHARE))
    factors = [
        LatentFactor(parts["compute"], "compute", shared, shared, remedy),
        LatentFactor(f"{parts['compute']} {workload.compute_s:.6g}", "compute", own, own, remedy),
    ]
    if job.ranks > 1:
        factors += _software(job, priors)
    if "node" in parts:
        factors += _node(job, priors, parts["node"])
    if "network" in parts:
        factors += _network(job, priors, parts["network"])
    cluster = job.allocation.cluster
    if (
        _framework_known(job)
        and cluster.nic_link.transport != "tcp"
        and (cluster.node_graph.nvlink or "node" not in parts)
    ):
        factors[2:] = [one._replace(loading=one.loading * KNOWN_FRAMEWORK_SHARE) for one in factors[2:]]
    if job.workload.is_counted:
        factors += _slow_sides(job, parts["compute"], remedy)
    if "setting" in job.guessed:
        factors.append(_assumed(f"settings of {factors[1].key}", "compute", GUESSED_SETTING_SPREAD, remedy))
    # How many bytes are sent, or how well, is a guess.
    if job.guessed & {"model", "strategy"} or job.config.trainer.caution:
        factors += [_assumed(f"traffic of {_model_key(job)}", field, GUESSED_SPREAD, TIME_MORE) for field in RATES]
    return factors


def _slow_sides(job: Job, compute: str, remedy: str) -> list[LatentFactor]:
    """Return what a job's description cannot tell, and what makes it slower far more often than faster."""
    config, workload = job.config, job.workload
    device, trainer = match_device(workload.device), config.trainer
    causes = {
        "untuned": trainer.plain_modules,
        "experts": not trainer.tuned
        and (job.mesh.ep > 1 or any(one.axis == "expert_dp" for one in workload.gradients)),
        "offload": config.offload != "none",
        "blackwell": not trainer.tuned and device and device.architecture == "blackwell",
    }
    slow = math.hypot(*(FITTED[f"error/{cause}"] for cause, holds in causes.items() if holds))
    if not slow:
        return []
    shared, own = slow * math.sqrt(1 - OWN_SHARE**2), slow * OWN_SHARE
    return [
        LatentFactor(f"software of {compute}", "compute", shared * FAST_SIDE, shared, remedy),
        LatentFactor(f"software of {compute} {workload.compute_s:.6g}", "compute", own * FAST_SIDE, own, remedy),
    ]


def parts_of(job: Job) -> dict[str, str]:
    """Describe what the step depends on: its `compute`, and the `node`'s and the `network`'s links if it uses them."""
    workload, allocation = job.workload, job.allocation
    node, link = allocation.cluster.topology.node, allocation.cluster.nic_link
    software = job.config.strategy if _has_servers(job) else job.config.library
    parts = {"compute": f"{_model_key(job)} on {workload.device}, {workload.precision}, {workload.image_size}"}
    if allocation.per_node > 1 and node.link:
        parts["node"] = f"{software} on {node.link.kind} of {node.link.bandwidth:.4g}"
    if allocation.node_count > 1:
        parts["network"] = f"{software} on {node.nics} x {link.transport} of {link.bandwidth:.4g}"
    return parts


def basis_of(job: Job, measured: Iterable[str] = ()) -> Basis:
    """Return the weakest source of the job's figures. `measured` holds the `parts_of` the jobs that were timed."""
    parts, timed, own = parts_of(job), set(measured), job.workload.provenance.basis
    if own == "projected" and parts["compute"] not in timed:
        return "projected"
    if any(parts[side] not in timed and not _calibration(job, side) for side in parts.keys() - {"compute"}):
        return "projected"
    return own if len(parts) == 1 and parts["compute"] not in timed else "calibrated"


def residuals_of(job: Job, priors: Priors, run: str, lost_share: float) -> dict[str, tuple[str, float]]:
    """Return each residual's figure and scale, by key. `run` tells the job from others of its size."""
    scales, allocation = priors.residuals, job.allocation
    host = {"host's launches": ("", HOST_RESIDUAL * _host_bound_share(job))} if job.workload.is_counted else {}
    if job.ranks == 1:
        return host
    medium = allocation.cluster.nic_link.transport if allocation.node_count > 1 else "node"
    scale = scales[medium]
    if calibration := _calibration(job, "node" if medium == "node" else "network"):
        scale = min(scale, math.hypot(calibration.error, CALIBRATED_RESIDUAL))
    doublings, layout = math.log2(job.ranks), f"{job.pipeline} {job.config.schedule} {job.config.strategy}"
    split = {layout: ("", LAYOUT_RESIDUAL)} if job.mesh.dp < job.ranks else {}
    return (
        split
        | host
        | {
            run: (medium, scale * lost_share),
            f"{job.ranks} ranks on {allocation.node_count} nodes": ("size", scales["size"]),
            "several ranks": ("distributed", scales["distributed"]),
        }
        | {
            f"doubling {at}": ("doubling", scales["doubling"] * min(1.0, doublings - at))
            for at in range(math.ceil(doublings))
        }
    )


def widening_after_runs(job: Job, measured: Iterable[str]) -> float:
    """Return the factor on the interval of a language model whose trainer was timed in another layout or size."""
    is_trainers = job.workload.is_counted and (_framework_known(job) or not job.config.trainer.general)
    return FITTED["widening/after-runs"] if is_trainers and parts_of(job)["compute"] in measured else 1.0


def untried_network(job: Job, measured: Iterable[str], lost_share: float) -> LatentFactor | None:
    """Return the residual of the step on a network that no run and no benchmark has crossed."""
    links = parts_of(job).get("network")
    if links is None or links in measured or _calibration(job, "network") or _framework_known(job):
        return None
    if "model" in job.guessed:  # how much is sent, and so how much is lost, is not known
        lost_share = 1.0
    lost, root = UNTRIED_NETWORK["lost"] * lost_share, math.sqrt(math.log2(job.allocation.node_count))
    fast, slow = (math.hypot(lost, UNTRIED_NETWORK[side] * root) for side in ("fast", "slow"))
    # Until a whole node is measured too, the spreads of the framework and the node are still open, and hold part of it.
    share = 1.0 if parts_of(job).get("node", links) in (*measured, links) else UNTRIED_NETWORK["with-node"]
    return LatentFactor("untried network", "network", share * fast, share * slow, TIME_MORE)


def _model_key(job: Job) -> str:
    """Tell models apart by their size where it is known: a key seeds its draws, which a file's name must not move."""
    workload = job.workload
    if "model" in job.guessed:
        return workload.name
    if workload.model:
        return f"{workload.model.parameters:.3g} parameters"
    return f"{workload.gradient_bytes:.3g} bytes of gradients"


def _host_bound_share(job: Job) -> float:
    """Return about how much of a change in the host's launch cost would show in the step."""
    timeline = timeline_of(job.workload)
    host, device = (float(clock[timeline.backward_end]) ** 2 for clock in (timeline.host_s, timeline.device_s))
    return host / (host + device)


def _framework_known(job: Job) -> bool:
    """Whether it is a split or sharded language model, whose stated error was measured on whole clusters."""
    return job.workload.is_counted and (job.mesh.dp < job.ranks or job.config.strategy == "fsdp")


def _has_servers(job: Job) -> bool:
    return not STRATEGIES[job.config.strategy].uses_collectives


def _calibration(job: Job, side: str) -> Calibration | None:
    """A benchmark says nothing of another library, or of a parameter server's messaging unless that is gloo's too."""
    calibration = job.allocation.cluster.topology.calibration
    if not calibration or side not in calibration.measured or calibration.library != job.config.library:
        return None
    return calibration if job.config.library == "gloo" or not _has_servers(job) else None


def _two_node_tree(job: Job) -> bool:
    if (
        job.allocation.node_count != 2
        or job.config.algorithm != "auto"
        or job.config.strategy not in ("ddp", "horovod")
    ):
        return False
    ranks = job.communicator(job.mesh.stride("dp"))
    return ranks.group.node_count == 2 and ranks.choose("all-reduce", BUCKET_BYTES).algorithm == "tree"


def _fitted(priors: Priors, figure: str, field: str, remedy: str, of: str = "", loading: float = 1.0) -> LatentFactor:
    fast, slow = priors.spreads[figure]
    return LatentFactor(f"{figure} {of}", field, fast, slow, remedy, figure, loading)


def _assumed(key: str, field: str, spread: float, remedy: str) -> LatentFactor:
    return LatentFactor(key, field, spread, spread, remedy)


def _software(job: Job, priors: Priors) -> list[LatentFactor]:
    workload, settings, allocation = job.workload, job.config, job.allocation
    remedy = TIME_MORE if allocation.node_count > 1 else TIME_A_NODE
    data = "real" if loading_share(job) > 0.1 else "synthetic" if settings.data or workload.input else "unstated"
    factors = [
        _fitted(priors, f"jitter/{data}", "jitter", remedy)
        if settings.jitter is None and workload.jitter is None
        else _assumed("known jitter", "jitter", KNOWN_JITTER_SPREAD, remedy),
        _fitted(priors, STRATEGIES[job.config.strategy].bookkeeping_figure, "bookkeeping", remedy),
        # The ranks of a node compete for its cores and memory, by as much again with each doubling.
        _fitted(priors, "crowding", "bookkeeping", remedy, loading=math.log2(allocation.per_node / 4)),
    ]
    # A trace of several ranks shows how a job overlaps, and so does a language model's framework.
    if workload.traced.ranks == 1 and job.config.library != "gloo" and not _framework_known(job):
        factors.append(_fitted(priors, "overlap", "overlap", remedy))
    return factors


def _node(job: Job, priors: Priors, links: str) -> list[LatentFactor]:
    if calibration := _calibration(job, "node"):
        return [_assumed(f"calibrated {links}", "node", calibration.error, TIME_A_NODE)]
    if _has_servers(job):  # gradients are staged in host memory
        return [_fitted(priors, "node/servers", "node", TIME_A_NODE, links)]
    if not job.allocation.cluster.node_graph.nvlink:
        return [_fitted(priors, "node/pcie", "node", BENCH_NODE, links)]
    # Between nodes the network is the bottleneck, and a factor on the node would also slow the way to its NICs.
    spans_network = job.allocation.node_count > job.allocation.cluster.domain_nodes and job.mesh.dp == job.ranks
    return [] if spans_network else [_fitted(priors, "node/nvlink", "node", BENCH_NODE, links)]


def _network(job: Job, priors: Priors, links: str) -> list[LatentFactor]:
    cluster, strategy = job.allocation.cluster, job.config.strategy
    transport, calibration = cluster.nic_link.transport, _calibration(job, "network")
    rates, remedy = ("network", "tcp") if transport == "tcp" else ("network",), BENCH_NETWORK
    if calibration or _has_servers(job):
        remedy = TIME_MORE
    doublings = max(0.0, math.log2(job.allocation.node_count / max(2, (calibration and calibration.nodes) or 2)))
    factors = [_fitted(priors, f"growth/{transport}", rates[-1], TIME_MORE, loading=doublings)]
    if calibration:
        rivals = calibration.rival_distance(job.allocation.node_count, BUCKET_BYTES) / DEVIATIONS
        spread = math.hypot(calibration.error, rivals)
        return factors + [_assumed(f"calibrated {links}", field, spread, remedy) for field in (*rates, "latency")]
    factors += [
        _fitted(priors, f"network/{'byteps' if strategy == 'byteps' else transport}", "network", remedy, links),
        _fitted(priors, f"latency/{transport}", "latency", remedy),
    ]
    if transport == "tcp" and strategy == "parameter-server" and job.config.library != "gloo":
        factors.append(_fitted(priors, "tcp/remote-calls", "tcp", remedy))
    elif transport == "tcp" and cluster.topology.node.tcp_bandwidth:
        factors.append(_assumed("stated tcp", "tcp", STATED_RATE_SPREAD, remedy))
    elif transport == "tcp":
        factors.append(_fitted(priors, "tcp/sockets", "tcp", remedy))
    if _two_node_tree(job):  # it sends half of a ring's bytes, which not every release or job achieves
        factors += [_fitted(priors, "two-node tree", field, remedy) for field in rates]
    if "network" in job.guessed:
        fast = GUESSED_TCP_FAST_SPREAD if transport == "tcp" else GUESSED_SPREAD
        factors += [LatentFactor(f"guessed {links}", field, fast, GUESSED_SPREAD, remedy) for field in rates]
    return factors
