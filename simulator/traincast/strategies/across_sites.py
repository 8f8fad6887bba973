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
    return placement(job, job.chunks[0].blocks[-1].output_bytes, gradients)[0]


def placement(job: Job, activation_bytes: float, gradient_bytes: float) -> tuple[Job, float]:
    """Return the job as it is placed, and how long a step's activations then keep the links between sites busy.

    The sizes are those that one rank hands on for a micro-batch, and that it would reduce with no pipeline.
    """

    def crossing_s(placed: Job) -> tuple[float, float]:
        stages, virtual, microbatches = placed.pipeline
        laps = 2 * virtual - 1 if placed.config.schedule == "interleaved" else virtual
        sends = (placed.between_stages(at, at + 1) for at in range(stages - 1))
        send_s = max(_far_s(pair.collective("send-receive", activation_bytes)) for pair in sends)
        reduce = placed.communicator(placed.mesh.stride("dp")).collective("all-reduce", gradient_bytes / stages)
        return send_s * laps * microbatches, _far_s(reduce)

    own_s = crossing_s(job)
    if allocation := with_stages_in_each_site(job.allocation, job.pipeline.stages):
        other = replace(job, allocation=allocation)
        if job.config.sync_every or sum(crossing_s(other)) < sum(own_s):
            return other, 0.0
    return job, own_s[0]


def _far_s(transfer: Transfer) -> float:
    return transfer.link_seconds().get("fabric", 0.0) if transfer.longest_delay_s else 0.0
