"""How uneven a rank's steps are, where no trace or setting says."""

import math

from traincast.fitted import FITTED
from traincast.strategies.job import Job
from traincast.strategies.timeline import timeline_of

REFERENCE_STEP_S = 0.25  # the fitted shares are those of a step this long
SHORTEST_STEP_S = 0.01
NODE_INDEPENDENCE = FITTED["node-independence"]


def pass_s(job: Job) -> float:
    """Return about how long one micro-batch and the update take through the whole model, with free transfers."""
    timeline = timeline_of(job.workload)
    return float(max(timeline.device_s[-1], timeline.host_s[-1]))


def alone_s(job: Job) -> float:
    """Return about how long a stage's step takes with free transfers: all its micro-batches, and one update."""
    if job.parts:
        return max(map(alone_s, job.parts))
    timeline = timeline_of(job.workload)
    repeated_s = float(max(timeline.device_s[timeline.backward_end], timeline.host_s[timeline.backward_end]))
    return (pass_s(job) + repeated_s * (job.config.accumulation - 1)) / job.config.pp


def shortness(job: Job) -> float:
    """Return the factor on a share of the step that is lost to small delays.

    They add up independently, so their share falls with the square root of the step's length.
    """
    return math.sqrt(REFERENCE_STEP_S / max(SHORTEST_STEP_S, alone_s(job)))


def loading_share(job: Job) -> float:
    """Return the share of the step in which a data loader is busy."""
    loader = job.workload.input
    return min(1.0, loader.batch_s / pass_s(job)) if loader else float(job.config.data == "real")


def jitter_of(job: Job) -> float:
    """Return the relative standard deviation of one rank's step: the device's own, and its loader's while busy."""
    settings, workload = job.config, job.workload
    if (known := workload.jitter if settings.jitter is None else settings.jitter) is not None:
        return known
    jitter = math.hypot(FITTED["jitter/synthetic"], FITTED["jitter/real"] * loading_share(job)) * shortness(job)
    # The engine waits for the slowest of all ranks, at a cost in proportion to the logarithm of their number.
    return jitter * (1 - (1 - NODE_INDEPENDENCE) * math.log(job.allocation.per_node, max(2, job.ranks)))
