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
    stages = job.pipeline.stages
    if stages == 1 or len(job.allocation.site_edges) == 2:
        return job
    if not (allocation := with_stages_in_each_site(job.allocation, stages)):
        return job
    other = replace(job, allocation=allocation)
    return other if job.config.sync_every or _crossing_s(other) < _crossing_s(job) else job


def _crossing_s(job: Job) -> float:
    """Return about how long a step's activations and gradients keep the links between sites busy."""
    stages, virtual, microbatches = job.pipeline
    size = job.chunks[0].blocks[-1].output_bytes
    sends = (job.between_stages(at, at + 1).collective("send-receive", size) for at in range(stages - 1))
    gradients = sum(sent_bytes(job.config, one.bytes, one.dtype) for one in job.workload.gradients) / stages
    reduce = job.communicator(job.mesh.stride("dp")).collective("all-reduce", gradients)
    return max(map(_far_s, sends)) * virtual * microbatches + _far_s(reduce)


def _far_s(transfer: Transfer) -> float:
    return transfer.link_seconds()["fabric"] if transfer.longest_delay_s else 0.0
