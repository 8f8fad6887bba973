"""Goodput: the share of a run's days that advances training, after checkpoints, failures and waiting for storage.

Nodes fail independently and at a steady rate. A failure stops the whole job, which restarts from its last complete
checkpoint. Loss spikes, planned maintenance and queueing for the cluster are left out.
"""

import math
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from traincast.config.settings import MAX_NODES
from traincast.files.schema import AnyCase, Bandwidth, Index, NotNegative, Seconds, SecondsOrZero, Section, Size
from traincast.predict.cost import Pricing
from traincast.strategies.buckets import item_bytes
from traincast.strategies.job import Job

DAY_S = 86400.0

# For nodes of 8 GPUs. The median of Llama 3 (3.8; arXiv:2407.21783), Meta's two research clusters (6.5 and 2.34;
# arXiv:2410.21680), OPT (16) and BLOOM (3) from their logbooks, and StepFun's fault trace (4.2).
FAILURES_PER_1000_NODE_DAYS = 4.0
GPUS_PER_PUBLISHED_NODE = 8
RESTART_S = 600.0  # the geometric middle of 5 to 20 minutes (arXiv:2410.21680)
REPAIR_S = 5.5 * DAY_S  # the mean in StepFun's trace: 2.3% of node time is lost to 4.2 faults in 1,000 node-days
# From one run: BLOOM's 48 nodes wrote 2.3 TB in 40 s. Fewer nodes get their share of that, and more get no more.
STORAGE_BANDWIDTH, STORAGE_NODES = 57e9, 48
ADAM_BYTES_PER_WEIGHT_BYTE = 2  # two moments, where a trace did not record the optimiser's state

# The factor between each default and the ends of its 80% interval: of the six failure rates above, as a log-normal;
# of the published restarts; and, for storage, assumed.
SPREADS = {"failures_per_s": 2.4, "restart_s": 2.0, "storage_bandwidth": 3.0}


class GoodputSettings(Section):
    failures_per_1000_node_days: Annotated[NotNegative, Field(le=1e6)] | None = None
    """By default 4 for a node of 8 GPUs, and in proportion for others."""
    restart: SecondsOrZero | None = None
    """From a failure until the job runs again, without reading the checkpoint. By default 10 minutes."""
    storage_bandwidth: Bandwidth | None = None
    """Of the shared storage, for the whole job. By default 1.2 GB/s for each node, up to 57 GB/s."""
    checkpoint: Annotated[Literal["blocking", "asynchronous"], AnyCase] = "blocking"
    """An asynchronous one stops training only while it is copied to the hosts' memory."""
    checkpoint_interval: Seconds | None = None
    """Training time between checkpoints. By default the best."""
    checkpoint_size: Size | None = None
    """By default the trainable weights and the optimiser's state."""
    spare_nodes: Annotated[Index, Field(le=MAX_NODES)] | None = None
    """Paid for, and idle until one fails. By default a rented node is replaced at once, and a buyer keeps the number
    that makes training cheapest."""
    repair: Seconds = REPAIR_S
    """The mean time that a failed node is out."""
    sample_size: Size | None = None
    """What each sample reads from the shared storage, whose bandwidth then caps the throughput."""


@dataclass(frozen=True)
class Reliability:
    """All that the goodput of one job depends on."""

    step_s: float
    failures_per_s: float  # of the whole job
    restart_s: float
    checkpoint_bytes: float
    storage_bandwidth: float
    staging_s: float | None = None  # the copy of an asynchronous checkpoint to the hosts; None if it blocks
    interval_s: float | None = None  # None is the best
    spare_nodes: int | None = None  # None where a failed node is replaced at once
    repair_s: float = REPAIR_S
    input_bytes: float = 0.0  # that a step reads from storage

    @property
    def write_s(self) -> float:
        """The time to write a checkpoint, or to read it back."""
        return self.checkpoint_bytes / self.storage_bandwidth

    @property
    def pause_s(self) -> float:
        """For how long a checkpoint stops training."""
        return self.write_s if self.staging_s is None else self.staging_s

    @property
    def recovery_s(self) -> float:
        """What a failure costs besides the work since the last checkpoint began. An unfinished one is of no use."""
        return self.restart_s + self.write_s + (0.0 if self.staging_s is None else self.write_s)

    @property
    def checkpoint_interval_s(self) -> float:
        """Training time between checkpoints: at least a step, and enough for an asynchronous one to be written."""
        wanted = self.interval_s or _best_interval_s(self.failures_per_s, self.pause_s)
        return max(wanted, self.step_s, self.write_s - self.pause_s)

    @property
    def input_share(self) -> float:
        """The share of the job's speed that the storage can feed."""
        return min(1.0, self.step_s * self.storage_bandwidth / self.input_bytes) if self.input_bytes else 1.0

    @property
    def waiting_share(self) -> float:
        """The share of the time in which more nodes are out than there are spares."""
        return 0.0 if self.spare_nodes is None else _erlang_b(self.spare_nodes + 1, self.failures_per_s * self.repair_s)

    @property
    def goodput(self) -> float:
        """Between two failures, the k-th checkpoint is complete after recovery + k (interval + pause).

        Summing over k the chance of lasting so long gives this, which for blocking checkpoints is Daly's formula.
        """
        rate, interval_s = self.failures_per_s, self.checkpoint_interval_s
        if not rate:
            return self.input_share / (1 + self.pause_s / interval_s)
        cycle = rate * (interval_s + self.pause_s)
        running = rate * interval_s * math.exp(-rate * self.recovery_s - cycle) / -math.expm1(-cycle)
        return running * (1 - self.waiting_share) * self.input_share

    def luck(self, run_s: float) -> float:
        """Return the relative standard deviation of a run's length that comes of when, and how often, nodes fail."""
        if not self.failures_per_s:
            return 0.0
        redone_s = min(self.checkpoint_interval_s + self.pause_s, run_s, 2 / self.failures_per_s)
        variance = self.failures_per_s * ((self.recovery_s + redone_s / 2) ** 2 + redone_s**2 / 12)
        variance += 2 * self.waiting_share * self.repair_s / ((self.spare_nodes or 0) + 1)
        return math.sqrt(variance / run_s)


def reliability_of(job: Job, step_s: float, samples: int, settings: GoodputSettings, pricing: Pricing) -> Reliability:
    """`samples` are those of one step."""
    allocation, size = job.allocation, settings.checkpoint_size or checkpoint_bytes(job)
    nodes, per_node = allocation.node_count, settings.failures_per_1000_node_days
    if per_node is None:
        per_node = FAILURES_PER_1000_NODE_DAYS * allocation.per_node / GPUS_PER_PUBLISHED_NODE
    reliability = Reliability(
        step_s=step_s,
        failures_per_s=nodes * per_node / 1000 / DAY_S,
        restart_s=RESTART_S if settings.restart is None else settings.restart,
        checkpoint_bytes=size,
        storage_bandwidth=settings.storage_bandwidth or STORAGE_BANDWIDTH * min(1.0, nodes / STORAGE_NODES),
        staging_s=size / _staging_bandwidth(job) if settings.checkpoint == "asynchronous" else None,
        interval_s=settings.checkpoint_interval,
        spare_nodes=settings.spare_nodes,
        repair_s=settings.repair,
        input_bytes=samples * (settings.sample_size or 0),
    )
    if settings.spare_nodes is None and pricing == "buy":
        return replace(reliability, spare_nodes=_cheapest_spares(nodes, reliability.failures_per_s * settings.repair))
    return reliability


def goodputs_at_ends(reliability: Reliability, settings: GoodputSettings) -> list[tuple[float, float]]:
    """Return, for each figure that was left at its default, the goodput at both ends of its 80% interval."""
    stated = {
        "failures_per_s": settings.failures_per_1000_node_days,
        "restart_s": settings.restart,
        "storage_bandwidth": settings.storage_bandwidth,
    }

    def scaled(key: str, factor: float) -> float:
        return replace(reliability, **{key: getattr(reliability, key) * factor}).goodput

    return [(scaled(key, 1 / spread), scaled(key, spread)) for key, spread in SPREADS.items() if stated[key] is None]


def checkpoint_bytes(job: Job) -> float:
    """Return one copy of the whole model's trainable weights and optimiser state."""
    workload, split = job.workload, job.workload.sharding
    weights = workload.weight_bytes - workload.frozen_bytes
    state = workload.optimizer_bytes if workload.optimizer_bytes is not None else ADAM_BYTES_PER_WEIGHT_BYTE * weights
    if workload.model and not workload.frozen_bytes:  # GPUs may hold copies, as of a tied embedding
        held = sum(gradient.bytes / item_bytes(gradient.dtype) for gradient in workload.gradients)
        return (weights + state) * workload.model.parameters / held
    ways = {"dp": split.tp, "expert_dp": split.expert_tp * split.ep}
    whole = sum(gradient.bytes * ways[gradient.axis] for gradient in workload.gradients)
    return (weights + state) * split.pp * whole / max(1, workload.gradient_bytes)


def _staging_bandwidth(job: Job) -> float:
    """All nodes copy their share of a checkpoint at once, each through the uplinks of its PCIe switches."""
    graph = job.allocation.cluster.node_graph
    uplink = min(rate for link, rate in zip(graph.links, graph.capacity.tolist(), strict=True) if link.kind == "pcie")
    switches = sum(any(device < job.allocation.per_node for device in one.devices) for one in graph.switches)
    return float(len(job.allocation.nodes) * switches * uplink)


def _best_interval_s(failures_per_s: float, pause_s: float) -> float:
    """Solve 1 - x = exp(-x - pause), in units of the time between failures, by iterating from Young's square root."""
    if not failures_per_s:
        return math.inf
    pause = failures_per_s * pause_s
    best = min(1.0, math.sqrt(2 * pause))
    for _ in range(6 if pause > 1e-12 else 0):  # Newton's method; below that, the root is exact
        survives = math.expm1(-best - pause)
        best += (best + survives) / survives
    return best / failures_per_s


def _erlang_b(servers: int, load: float) -> float:
    """Return the share of the time that all servers of a loss system are busy, whatever the service's distribution."""
    blocked = 1.0
    for server in range(1, servers + 1):
        blocked = load * blocked / (server + load * blocked)
    return blocked


def _cheapest_spares(nodes: int, load: float) -> int:
    """Return the spares that give the most running time for each node bought. `load` is the mean number in repair."""
    blocked = _erlang_b(1, load)
    for spares in count():
        with_one_more = load * blocked / (spares + 2 + load * blocked)
        if (1 - with_one_more) / (nodes + spares + 1) <= (1 - blocked) / (nodes + spares) or spares == MAX_NODES:
            break
        blocked = with_one_more
    return spares
