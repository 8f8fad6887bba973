"""Predicts a case as a user would: from a one-rank trace, and a topology of the stated rates. Nothing reads a run."""

from benchmarks.testbed.cases import Job
from benchmarks.testbed.sites.cases import MODEL, SiteCase
from benchmarks.testbed.store import Store

from traincast.files.document import Document
from traincast.predict.case import case_of
from traincast.predict.prediction import predict


def topology_of(case: SiteCase) -> Document:
    half = case.nodes // 2
    between = {"bandwidth": f"{case.site_gbit or 100} Gbit/s", "latency": f"{case.delay_ms} ms"}
    network = {
        "shape": "graph",
        "link": {"transport": "tcp", "bandwidth": f"{case.gbit} Gbit/s"},
        "hosts": f"node[1-{case.nodes}]",
        "links": [
            {"between": [f"node[1-{half}]", "near"]},
            {"between": [f"node[{half + 1}-{case.nodes}]", "far"]},
            {"between": ["near", "far"], **between},
        ],
    }
    groups = [{"count": half}, {"count": half, "slowdown": case.slowdown}] if case.slowdown > 1 else []
    return Document({"node": {"devices": 1}, "network": network, "node_groups": groups}, case.name)


def predicted(case: SiteCase, store: Store) -> dict[str, float]:
    """Return the step, and the micro-batches that the faster and the slower nodes are to take."""
    settings = {
        "nodes": case.nodes,
        "accumulation": case.passes,
        "balance_work": case.balanced,
        "bucket_size": case.bucket_mib and f"{case.bucket_mib} MiB",
        "strategy": "local-sgd" if case.sync_every else "ddp",
        "sync_every": case.sync_every,
        "overlap_slowdown": 1,  # a sleep does not miss the CPU time that gloo takes
    }
    job = case_of((str(store.trace(Job(MODEL))),), topology_of(case), Document(settings, case.name)).job()
    fast, slow = (part.config.accumulation for part in job.parts or (job, job))
    return {"predicted_s": predict(job, with_interval=False).step_s, "fast_passes": fast, "slow_passes": slow}
