"""A pass through many like layers repeats itself, so one layer in the middle, stretched in time, stands for most.

All that is issued during that layer is stretched with it: its work, its exchanges, the next layer's gather and the
last one's reduction. So each stream has its true load, and a queue grows or drains as it would layer by layer.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

EDGE_LAYERS = 2  # at each end of a run, in which prefetching starts and the last transfers finish
MAX_PERIOD = 6  # layers in a pattern that repeats, such as five windowed ones and a full one


class Stretch(NamedTuple):
    """The operations from `start` to `end` stand for those up to `resume`, which are `times` as many."""

    start: int
    end: int
    resume: int
    times: int


def stretches(starts: Sequence[int], kinds: Sequence[Hashable]) -> list[Stretch]:
    """Return the stretches of a pass, given the first operation and the kind of each of its blocks."""
    return [
        Stretch(starts[at], starts[at + period], starts[at + period * times], times)
        for at, period, times in _repeats(tuple(kinds))
    ]


@lru_cache(maxsize=256)
def _repeats(kinds: tuple[Hashable, ...]) -> list[tuple[int, int, int]]:
    """Return the first block, the period and the count of each pattern that repeats, less the edges of its run."""
    found, at = [], 0
    while at < len(kinds):
        for period in range(1, MAX_PERIOD + 1):
            pairs = zip(kinds[at:], kinds[at + period :], strict=False)
            length = period + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            if (times := (length - 2 * EDGE_LAYERS) // period) > 1:
                found.append((at + EDGE_LAYERS, period, times))
                at += length - 1
                break
        at += 1
    return found
