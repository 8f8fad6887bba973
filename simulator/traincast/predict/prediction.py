"""One job, predicted: the path from a Workload through a Program and the engine that every command takes."""

from dataclasses import dataclass

from traincast.engine.breakdown import Breakdown, LinkUse, break_down, busiest_links
from traincast.engine.simulate import simulate
from traincast.predict.baseline import one_replica, per_gpu_rate
from traincast.predict.cluster_notes import cluster_notes, window_bound_s
from traincast.predict.traced_traffic import traffic_notes
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.interval import Interval, interval_of
from traincast.uncertainty.posterior import Uncertainty, prior
from traincast.workloads.workload import Basis

# A loss below this share of the step is not called the bottleneck.
NOTABLE_SHARE = 0.05

LINK_WORDS = {
    "nvlink": "NVLink bandwidth",
    "pcie": "PCIe bandwidth",
    "socket": "the link between sockets",
    "tcp": "the hosts' TCP stack",
    "nic": "NIC bandwidth",
    "fabric": "the links between switches",
}


@dataclass(frozen=True)
class Prediction:
    nodes: int
    devices: int
    samples_per_step: int | None  # over all devices; None where the batch is not known
    step_s: float
    efficiency: float  # a GPU's throughput, over that in the baseline
    baseline_devices: int
    interval: Interval
    breakdown: Breakdown
    links: tuple[LinkUse, ...]
    bottleneck: str
    methods: tuple[str, ...]  # the collectives and algorithms that ran
    basis: Basis
    notes: tuple[str, ...]  # the likeliest to change a decision first
    background: tuple[str, ...] = ()  # those of the notes that change none

    @property
    def samples_per_s(self) -> float | None:
        return self.samples_per_step / self.step_s if self.samples_per_step else None

    def figures(self) -> dict[str, object]:
        """Return the keys of `predict --json`, which are also columns of results.csv."""
        (fast, slow), samples, parts = self.interval.step, self.samples_per_s, self.breakdown
        return {
            "nodes": self.nodes,
            "devices": self.devices,
            "step_s": self.step_s,
            "low_step_s": self.step_s * fast,
            "high_step_s": self.step_s * slow,
            "samples_per_s": samples,
            "low_samples_per_s": samples and samples / slow,
            "high_samples_per_s": samples and samples / fast,
            "efficiency": self.efficiency,
            "low_efficiency": self.efficiency * self.interval.efficiency[0],
            "high_efficiency": max(self.efficiency, min(1.0, self.efficiency * self.interval.efficiency[1])),
            "compute_s": parts.compute_s,
            "copy_s": parts.copy_s,
            "straggler_s": parts.straggler_s,
            "input_s": parts.input_s,
            "host_s": parts.host_s,
            "bubble_s": parts.bubble_s,
            "exposed_comm_s": parts.exposed_comm_s,
            "hidden_comm_s": parts.hidden_comm_s,
            "bottleneck": self.bottleneck,
            "busiest_link": self.links[0].name if self.links else None,
            "busiest_link_utilisation": self.links[0].utilisation if self.links else None,
            "basis": self.basis,
        }


def predict(
    job: Job, uncertainty: Uncertainty | None = None, *, with_interval: bool = True, baseline: Job | None = None
) -> Prediction:
    """Return a job's steady step. Raises InputError if the hardware cannot run it as asked.

    Efficiency is measured against `baseline`, by default one replica.
    """
    baseline = baseline or one_replica(job)
    uncertainty = uncertainty or prior(job)
    program, scales = build_program(job), uncertainty.centre
    result = simulate(program, scales, record=True)
    breakdown = break_down(result, scales)
    links = busiest_links(result, scales)
    used = {f"{one.operation} by {one.algorithm}": None for one in program.transfers() if one.phases}
    efficiency = per_gpu_rate(job, result.step_s) / per_gpu_rate(
        baseline, simulate(build_program(baseline), scales).step_s
    )
    background = _baseline_note(job, baseline, efficiency)
    return Prediction(
        nodes=len(job.allocation.nodes),
        devices=job.ranks,
        samples_per_step=program.samples,
        step_s=result.step_s,
        efficiency=efficiency,
        baseline_devices=baseline.ranks,
        interval=interval_of(program, uncertainty, result.step_s) if with_interval else Interval(),
        breakdown=breakdown,
        links=tuple(links),
        bottleneck=bottleneck(breakdown, links, result.step_s, window_bound_s(job, program)),
        methods=tuple(used),
        basis=uncertainty.basis,
        notes=(
            *cluster_notes(job, program),
            *job.allocation.cluster.topology.notes,
            *program.notes,
            *traffic_notes(job, program),
            *dict.fromkeys(note for part in job.parts or (job,) for note in part.workload.provenance.notes),
            *background,
        ),
        background=tuple(background),
    )


def _baseline_note(job: Job, baseline: Job, efficiency: float) -> list[str]:
    notes = []
    if baseline.ranks > 1:
        notes.append(f"Efficiency is against the same layout on {baseline.ranks:,} GPUs.")
    if efficiency > 1.005 and job.config.strategy == "fsdp":
        notes.append("On more GPUs each updates a smaller shard of the model, so efficiency can pass 100%.")
    return notes


def bottleneck(parts: Breakdown, links: list[LinkUse], step_s: float, window_s: float = 0.0) -> str:
    """Name what costs the step most besides its own compute."""
    through = "latency" if parts.latency_share > 0.5 or not links else LINK_WORDS[links[0].kind]
    if window_s > parts.exposed_comm_s / 2:
        through = "the window between sites"
    losses = {
        f"communication: {through}": parts.exposed_comm_s,
        "pipeline bubble": parts.bubble_s,
        "input pipeline": parts.input_s,
        "host: launching work": parts.host_s,
        "waiting for the slowest rank": parts.straggler_s,
    }
    worst = max(losses, key=lambda name: losses[name])
    return worst if losses[worst] >= NOTABLE_SHARE * step_s else "compute"
