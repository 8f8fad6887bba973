"""Predicts a case from its traces and two-node benchmarks. Nothing here reads a measured run."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from benchmarks.testbed.cases import RACK_NODES, Case, Job
from benchmarks.testbed.measure import TRAINCAST
from benchmarks.testbed.network import NODES, run
from benchmarks.testbed.store import Store

from traincast.config.settings import Settings
from traincast.engine.simulate import simulate_together
from traincast.network.cluster import Cluster
from traincast.network.load import load_topology, overridden, to_topology, topology_document
from traincast.network.topology import Topology
from traincast.predict.prediction import predict
from traincast.strategies.allocation import Allocation
from traincast.strategies.build import build_program, job_on
from traincast.uncertainty.posterior import prior
from traincast.units import MIB
from traincast.workloads.load import load_workload


@dataclass(frozen=True)
class Predicted:
    step_s: float
    silent_s: float  # alone, and with communication free


@cache
def calibrated(log: Path) -> str:
    run([*TRAINCAST, "calibrate", log, "-o", log.with_suffix(".yaml")])
    return str(log.with_suffix(".yaml"))


def topology_of(case: Case, store: Store) -> Topology:
    """Return the calibrated link in the case's racks. The uplink is known only by its stated rate."""
    changes: dict[str, object] = {"network.nodes": NODES}
    if case.uplink_gbit:
        thinning = RACK_NODES * case.gbit / case.uplink_gbit
        changes |= {"network.shape": "leaf-spine", "network.nodes_per_leaf": RACK_NODES}
        changes |= {"network.oversubscription": thinning}
    if case.slow_rank != 1:
        changes["slow_nodes"] = {"node": case.jobs[0].hosts[case.jobs[0].nodes - 1], "slowdown": case.slow_rank}
    if not case.jobs[0].paced:
        link = load_topology(calibrated(store.bench(None))).network.link
        changes["node.tcp_bandwidth"] = f"{link.bandwidth * link.payload_share:.0f} B/s"
    return to_topology(overridden(topology_document(calibrated(store.bench(case.gbit))), changes))


def settings_of(job: Job) -> Settings:
    given: dict[str, object] = {"strategy": job.strategy}
    if job.bucket_mib:
        given["bucket_size"] = job.bucket_mib * MIB
    if job.servers:
        given |= {"servers": job.servers, "server_placement": "dedicated"}
    if job.paced:  # a sleep, like a GPU, does not miss the CPU time that gloo takes
        given["overlap_slowdown"] = 1
    return Settings.model_validate(given)


def predicted(case: Case, store: Store, slow_trace: bool = False) -> list[Predicted]:
    """Return a prediction for each of the case's jobs."""
    cluster, jobs = Cluster(topology_of(case, store), NODES, sockets_only=True), []
    for job in case.jobs:
        workers, servers = np.split(np.array(job.hosts), [job.nodes])
        allocation = Allocation(cluster, workers, 1, servers)
        jobs.append(job_on(load_workload(store.trace(job, slow_trace)), settings_of(job), allocation))
    alone = [predict(job, with_interval=False) for job in jobs]
    together = (
        simulate_together([build_program(job, fold=False) for job in jobs], prior(jobs[0]).centre)
        if len(jobs) > 1
        else alone
    )
    return [
        Predicted(shared.step_s, own.step_s - own.breakdown.exposed_comm_s)
        for shared, own in zip(together, alone, strict=True)
    ]
