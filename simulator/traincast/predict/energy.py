"""The power that a job's nodes draw while it trains. Cooling is not counted."""

from traincast.predict.case import Case
from traincast.predict.cost import stated_watts
from traincast.strategies.job import Job

# CPUs, memory, NICs and fans, as a share of the GPUs' rated power. A node of eight 700 W H100s drew at most 8.4 kW in
# training (Latif et al., "Empirical Measurements of AI Training Power Demand on a GPU-Accelerated Node", 2024).
HOST_SHARE = 0.5


def power_w(case: Case, job: Job) -> float | None:
    """Return the watts that `purchase` states, or else an estimate from the GPUs; None if their power is not known."""
    if stated := stated_watts(job.allocation):
        return stated
    total = 0.0
    for part in job.parts or (job,):
        if not ((device := case.device(part)) and device.power_w):
            return None
        total += part.own_ranks * device.power_w * (1 + HOST_SHARE / device.power_share)
    return total


def energy_note(case: Case) -> str:
    if stated_watts(case.job().allocation):
        return "Energy is at the watts that purchase states, without cooling."
    return (
        f"Energy takes each GPU at its power limit, and {HOST_SHARE:.0%} of its rated power more for its host, without "
        "cooling. A job that often waits draws less; purchase.node_watts gives your own figure."
    )
