"""Which of traincast's ways to cut a pipeline a user's own list of stages is."""

from collections.abc import Sequence
from itertools import pairwise

from traincast.config.resolve import JobConfig
from traincast.launch.read.options import UsersJob
from traincast.strategies.chunks import cuts_among


def set_cut(layers: Sequence[int], job: UsersJob) -> None:
    """`layers` counts those of each chunk; it is empty if they are known only to be uneven."""
    count = sum(layers)
    is_layer = [False, *[True] * count, False]
    for slots in (False, True) if 0 < len(layers) <= len(is_layer) and count else ():
        cuts = cuts_among("", is_layer, (), len(layers), JobConfig.of_checked({"embedding_slots": slots}))
        if [sum(is_layer[start:end]) for start, end in pairwise([0, *cuts, len(is_layer)])] == list(layers):
            job.set(embedding_slots=slots or None)
            return
    job.set(balance_stages=True)
    job.assumed.append("The uneven stages are taken to be of equal compute time.")
