"""The shared-cluster study's figures in benchmarks/README.md. Exits 1 if the speed target is missed.

    python -m benchmarks.shared_cluster [speed|gain|fit|starts ...] [--write]

speed: 1,000 jobs over a month on 1,024 GPUs, against SimGrid's one ring on 1,024 hosts, in CPU time. It takes minutes.
gain: the shipped example's gain over equal share, over other draws of its arrivals and at other loads.
fit: how well a saturating curve fitted to the start of each shipped training foretells the rest.
starts: how far the mean of a few staggered starts is from that of many long ones.
"""

import sys
import time
from dataclasses import replace

import numpy as np
from benchmarks.doc_tables import show_table
from benchmarks.simgrid_ring import time_ring

from traincast.files.document import Document
from traincast.files.shipped import shipped_folder
from traincast.studies.experiment import read_experiment
from traincast.studies.shared_cluster.allocation import run_allocation
from traincast.studies.shared_cluster.contention import contested, rivals, slowdowns, staggered
from traincast.studies.shared_cluster.curves import read_curve
from traincast.studies.shared_cluster.interference import run_interference
from traincast.studies.shared_cluster.policies import POLICIES

LOGS = {path.stem: path for path in sorted((shipped_folder("experiments") / "curves").glob("*.csv"))}
NETWORKS = {
    "Non-blocking": {},
    "Leaf-spine 4:1": {"network.shape": "leaf-spine", "network.nodes_per_leaf": 16, "network.oversubscription": 4},
}
CONGESTED = NETWORKS["Leaf-spine 4:1"] | {"network.oversubscription": 8, "network.link": "roce-50g", "node.nics": 1}


def month(network: dict, **keys: object) -> Document:
    """Small, medium and large jobs of six models, which offer the cluster most of what it can do."""
    mix = [
        {"workload": workload, "min_devices": least, "max_devices": most, "weight": weight}
        | {"curve": {"file": str(log), "samples_per_unit": epoch}}
        for workload, log in zip(
            ["resnet50", "inception3", "vgg16", "resnet101", "alexnet", "resnet152"], [*LOGS.values()] * 2, strict=True
        )
        for least, most, epoch, weight in [(1, 8, 4e6, 5), (4, 64, 2e7, 4), (16, 256, 1e8, 1)]
    ]
    data = {
        "topology": "dgx1-v100",
        "nodes": 128,
        "defaults": {"acceptable": 0.9, "final": 0.95},
        "arrivals": {"count": 1000, "mean_interval": "43.2 min", "mix": mix},
    }
    return Document(data | network | keys, "month")


def timed(label: str, document: Document) -> float:
    """Return the CPU seconds of a study."""
    start = time.process_time()
    study = run_allocation(document)
    cpu_s, outcome = time.process_time() - start, next(iter(study.outcomes.values()))
    figures, lost = outcome.measures.iloc[0], outcome.jobs["network_s"].sum() / outcome.jobs["final_s"].sum()
    print(
        f"{label}: {cpu_s:.1f} CPU s ({figures['makespan_s'] / 86400:.0f} days, "
        f"{figures['utilisation']:.0%} utilised, {lost:.1%} lost on the network, {study.simulations:,} simulations)",
        flush=True,
    )
    return cpu_s


def speed() -> bool:
    """The target is for one schedule at the predicted speeds; the last two rows show what more costs."""
    ring_s = time_ring().cpu_s

    def row(network: str, policies: str, *seconds: float) -> list[str]:
        ends = sorted({min(seconds), max(seconds)})
        cells = " to ".join(f"{end:.1f}" for end in ends), " to ".join(f"{end / ring_s:.2f}" for end in ends)
        return [network, policies, *cells]

    single = {
        name: [timed(f"{name}, {policy}", month(network, policies=policy, intervals=False)) for policy in POLICIES]
        for name, network in NETWORKS.items()
    }
    congested_s = timed("Congested", month(CONGESTED, policies="equal-share", intervals=False))
    rows = [
        ["Network", "Policies", "CPU seconds", "Times SimGrid's ring"],
        *(row(name, "Each of the four", *seconds) for name, seconds in single.items()),
        row("Non-blocking", "All four with their ranges: twelve schedules", timed("All four", month({}))),
        row("Congested: 8:1, one 50 Gbit/s NIC a node", "`equal-share`", congested_s),
    ]
    show_table("schedules", rows, write="--write" in sys.argv)
    return max(map(max, single.values())) < ring_s


def gain() -> bool:
    example = read_experiment("shared-targets")

    def changes(**arrivals: object) -> list[float]:
        keys = {"arrivals": example.data["arrivals"] | arrivals, "intervals": False}
        keys["policies"] = ["equal-share", "target-based"]
        study = run_allocation(replace(example, data=example.data | keys))
        return [-study.gain("target-based", f"mean_{target}_s")[0] for target in ("acceptable", "final")]

    rows = [["Arrivals", "Mean time to acceptable", "Mean time to final"]]
    rows.append(["The example's", *(f"{change:+z.0%}" for change in changes())])
    for interval in ("45 min", "90 min", "180 min"):
        spans = np.quantile([changes(seed=seed, mean_interval=interval) for seed in range(20)], [0.5, 0, 1], axis=0).T
        rows.append([f"Every {interval}", *("{:+z.0%} ({:+z.0%} to {:+z.0%})".format(*span) for span in spans)])
    show_table("gain", rows, write="--write" in sys.argv)
    return True


def fit() -> bool:
    for name, log in LOGS.items():
        whole = read_curve(name, Document({"file": str(log), "samples_per_unit": 1}, name))
        for known in (10, 20):
            points = np.array([whole.samples, whole.values]).T[: known + 1].tolist()
            fitted = read_curve(name, Document({"points": points, "extend_to": whole.samples[-1]}, name))
            epochs = [curve.samples_to(0.95) for curve in (fitted, whole)]
            print(
                f"{name}, {known} of 60 epochs: ends at {fitted.values[-1]:.3f} (truly {whole.values[-1]:.3f}); "
                f"0.95 at epoch {epochs[0] and round(epochs[0])} (truly {epochs[1] and round(epochs[1])})"
            )
    return True


def starts() -> bool:
    errors = []
    for layout in run_interference(read_experiment("shared-network")).layouts:
        capacity = layout.jobs[0].tenant.job.allocation.cluster.fabric.capacity
        for group in rivals(contested(np.array([job.tenant.peak for job in layout.jobs]), capacity)):
            tenants = [layout.jobs[at].tenant for at in group]
            many = slowdowns(tenants, staggered(len(group), 16), tenants[0].uncertainty.centre, steps=48)
            errors += list(np.abs([layout.jobs[at].slowdown for at in group] * np.mean(1 / many, axis=0) - 1))
    print(
        f"against 16 starts of 48 steps, slowdowns are off by {np.mean(errors):.1%} (mean), {max(errors):.1%} at most"
    )
    return True


if __name__ == "__main__":
    parts = {"speed": speed, "gain": gain, "fit": fit, "starts": starts}
    met = [parts[name]() for name in [word for word in sys.argv[1:] if word != "--write"] or parts]
    sys.exit(not all(met))
