"""What each chunk of a pipeline hands to its neighbours on other stages, and whether that can delay anything else."""

from dataclasses import dataclass

from traincast.collectives.transfer import Transfer
from traincast.strategies.job import Job
from traincast.strategies.timeline import timeline_of

# As shares of a forward pass, which is about a third of a micro-batch's time on a stage. A pass is folded if its
# stage's sends could delay its exchanges by no more than the first; and a send within the second is timed only once.
NEGLIGIBLE_SHARING, SHORT_SEND = 0.05, 0.1


@dataclass(frozen=True)
class Handover:
    to_stage: int
    transfer: Transfer
    is_short: bool  # sharing its links could not matter
    delays_exchanges: bool  # on links that the model's own exchanges use
    swap: Transfer | None  # where it is slower when the neighbour sends back at the same time, as in 1F1B


def handovers_of(job: Job) -> dict[tuple[int, int], Handover]:
    """Return them by the chunk that sends and the one that receives."""
    timeline, chunks, found = timeline_of(job.workload), job.chunks, {}
    forward_s = float(timeline.device_s[timeline.backward_start]) / len(chunks)
    for at in range(len(chunks) - 1):
        for sender, receiver in ((at, at + 1), (at + 1, at)):
            if (source := chunks[sender].stage) != (target := chunks[receiver].stage):
                size = chunks[at].blocks[-1].output_bytes
                pair = job.between_stages(source, target)
                transfer, efficiency = pair.collective("send-receive", size), pair.library.swap_efficiency
                swap = transfer.at_efficiency(efficiency) if efficiency < 1 and not job.config.pp_overlap else None
                busy = transfer.link_seconds()
                shared_s = max((seconds for kind, seconds in busy.items() if kind in job.model_links), default=0.0)
                is_short = not swap and max(busy.values(), default=0.0) <= SHORT_SEND * forward_s
                found[sender, receiver] = Handover(
                    target, transfer, is_short, shared_s > NEGLIGIBLE_SHARING * forward_s, swap
                )
    return found
