"""Which axis of a pipelined job crosses the link between sites: the one that keeps it busy for less time.

Tensor, context and expert parallelism come first among the ranks, so they stay inside a site wherever they fit.
"""

from dataclasses import replace

from traincast.collectives.transfer import Transfer
from traincast.strategies.allocation import with_stages_in_each_site
from traincast.strategies.buckets import sent_bytes
from traincast.strategies.job import Job


def placed_on_sites(job: Job) -> Job:
    """Return the job with its pipeline across the sites, as it is given; or with whole pipelines in each."""
    if job.pipeline.stages == 1 or len(job.allocation.site_edges) == 2:
        return job
    gradients = sum(sent_bytes(job.config, one.bytes, one.dtype) for one in job.workload.gradients)
    return placement(job, job.chunks[0].blocks[-1].output_bytes, gradients)


def placement(job: Job, activation_bytes: float, gradient_bytes: float) -> Job:
    """Return the same, given what a rank hands on for a micro-batch, and what it would reduce with no pipeline."""

    def crossing_s(placed: Job) -> float:
        stages, virtual, microbatches = placed.pipeline
        laps = 2 * virtual - 1 if placed.config.schedule == "interleaved" else virtual
        sends = (placed.between_stages(at, at + 1) for at in range(stages - 1))
        send_s = max(_far_s(pair.collective("send-receive", activation_bytes)) for pair in sends)
        reduce = placed.communicator(placed.mesh.stride("dp")).collective("all-reduce", gradient_bytes / stages)
        return send_s * laps * microbatches + _far_s(reduce)

    if allocation := with_stages_in_each_site(job.allocation, job.pipeline.stages):
        other = replace(job, allocation=allocation)
        if job.config.sync_every or crossing_s(other) < crossing_s(job):
            return other
    return job


def least_crossing_s(job: Job, gradient_bytes: float) -> float:
    """Return the least time for which all stages' gradients fill the links between sites: half of an all-reduce's."""
    size = gradient_bytes / job.pipeline.stages
    reduce = job.communicator(job.mesh.stride("dp")).collective("all-reduce", size)
    loads = (bundle.load for phase in reduce.phases for bundle in phase.bundles)
    return max((size / load.limits["fabric"] / 2 for load in loads if load.longest_delay_s), default=0.0)


def _far_s(transfer: Transfer) -> float:
    return transfer.link_seconds().get("fabric", 0.0) if transfer.longest_delay_s else 0.0
