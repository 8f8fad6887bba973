"""A workload's operations, arranged so that any run of them is summed at once."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Generic, TypeVar

import numpy as np

from traincast.engine.program import Activity
from traincast.errors import InputError
from traincast.network.traffic import Floats
from traincast.workloads.workload import Exchange, Workload

T = TypeVar("T")
_TIMES = attrgetter("seconds", "launch_s")


@dataclass(frozen=True, eq=False)
class Timeline:
    """Entry i of a running sum is the time before operation i."""

    device_s: Floats
    host_s: Floats
    activities: list[Activity]
    breaks: list[int]  # a task ends before these operations, whatever the strategy
    backward_start: int
    backward_end: int
    exchanges: dict[int, list[Exchange]]  # by the operation that they follow
    block_ends: dict[int, int]  # by its first operation, the end of each pass of a block that has exchanges of its own
    # Equal for passes that run the same operations and exchanges; by first operation.
    block_kinds: dict[int, int]
    self_contained: bool  # no pass makes the host wait, or leaves an exchange unfinished


class ByIdentity(Generic[T]):
    """A cache's key for a value that is slow to hash, as a workload is with all its operations."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def timeline_of(workload: Workload) -> Timeline:
    return _timeline(ByIdentity(workload))


@lru_cache(maxsize=256)
def _timeline(key: ByIdentity[Workload]) -> Timeline:
    workload, ops = key.value, key.value.ops
    device_s = np.cumsum([0.0, *(op.seconds for op in ops)])
    host_s = np.cumsum([0.0, *(op.launch_s for op in ops)])
    if device_s[-1] + host_s[-1] <= 0:
        raise InputError(f"{workload.name}: its step takes no time")
    activities: list[Activity] = []
    for op in ops:
        activities.append(activities[-1] if activities and op.phase == "other" else op.phase)
    breaks = {len(ops)} | {at for at in range(1, len(ops)) if activities[at] != activities[at - 1] or ops[at - 1].sync}
    exchanges: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in workload.exchanges:
        breaks |= {exchange.issued_after + 1, exchange.awaited_before}
        exchanges[exchange.issued_after].append(exchange)
    start, end = _backward(workload)
    contained = not any(op.sync for op in ops[:end])
    contained &= not any(one.issued_after < start < one.awaited_before for one in workload.exchanges)
    ends, kinds = _repeats(workload, exchanges) if contained else ({}, {})
    return Timeline(device_s, host_s, activities, sorted(breaks), start, end, dict(exchanges), ends, kinds, contained)


def _backward(workload: Workload) -> tuple[int, int]:
    """Return where the last backward pass starts and ends."""
    ops, gradients = workload.ops, workload.gradients
    if workload.blocks:
        return workload.blocks[-1].backward[0], workload.blocks[0].backward[1]
    backward = [at for at, op in enumerate(ops) if op.phase == "backward"]
    end = max([at + 1 for at in backward[-1:]] + [one.ready_after + 1 for one in gradients], default=len(ops))
    first_ready = min((gradient.ready_after for gradient in gradients), default=0)
    return max((at + 1 for at in range(first_ready) if ops[at].phase == "forward"), default=0), end


def _repeats(workload: Workload, exchanges: dict[int, list[Exchange]]) -> tuple[dict[int, int], dict[int, int]]:
    """Find the passes of blocks that begin and finish exchanges, and which of the passes are alike."""
    ends, kinds, issuing = {}, {}, sorted(exchanges)
    known: dict[object, int] = {}
    for block in workload.blocks:
        for start, end in (block.forward, (block.backward[0], block.backward[1] - block.weight_ops)):
            places = issuing[bisect_left(issuing, start) : bisect_left(issuing, end)]
            own = [one for at in places for one in exchanges[at]]
            pattern = tuple(
                (e.operation, e.bytes, e.axis, e.issued_after - start, e.awaited_before - start) for e in own
            )
            times = tuple(map(_TIMES, workload.ops[start:end]))
            if end > start:
                kinds[start] = known.setdefault((pattern, times), len(known))
            if own and all(one.awaited_before <= end for one in own):
                ends[start] = end
    return ends, kinds
