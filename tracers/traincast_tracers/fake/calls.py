"""A step as kernel calls and the buffers that they make, read and free; and the memory that follows from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Launch = Literal["eager", "compiled", "graph"]


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor's storage."""

    bytes: int
    fixed: bool  # a weight, or like one: it does not grow with the batch
    is_gradient: bool = False


class Access(NamedTuple):
    buffer: Buffer
    bytes: int


@dataclass(eq=False, slots=True)
class Call:
    row: dict[str, Any]  # as it is written, without its traffic
    reads: list[Access]
    writes: list[Access]
    made: list[Buffer]
    launch: Launch = "eager"
    fusable: bool = False
    differentiates: bool = False  # it is of backward itself, and not a recomputation
    freed: list[Buffer] = field(default_factory=list)  # before the next call
    ready: list[int] = field(default_factory=list)  # parameters whose gradients it finishes
    ends_backward: bool = False

    def describe(self) -> dict[str, Any]:
        moved = [*self.reads, *self.writes]
        fixed = sum(each.bytes for each in moved if each.buffer.fixed)
        row = self.row | {"bytes": sum(each.bytes for each in moved) - fixed, "fixed_bytes": fixed}
        return row if self.launch == "eager" else row | {"launch": self.launch}


class Held(NamedTuple):
    total: int = 0
    fixed: int = 0  # of that

    @classmethod
    def of(cls, buffers: Iterable[Buffer]) -> "Held":
        held = cls()
        for buffer in buffers:
            held = held.plus(buffer.bytes, buffer.fixed)
        return held

    def plus(self, size: int, fixed: bool) -> "Held":
        return Held(self.total + size, self.fixed + size * fixed)


def alive(calls: Sequence[Call]) -> list[Held]:
    """Return what these calls made and still hold as each one runs, without the weights' gradients."""
    live, now, series = set[Buffer](), Held(), []
    for call in calls:
        for buffer in call.made:
            if not buffer.is_gradient and buffer not in live:
                live.add(buffer)
                now = now.plus(buffer.bytes, buffer.fixed)
        series.append(now)
        for buffer in call.freed:
            if buffer in live:
                live.remove(buffer)
                now = now.plus(-buffer.bytes, buffer.fixed)
    return series


def pass_memory(calls: Sequence[Call], blocks: int) -> list[dict[str, int]]:
    """Return for each block what it keeps for backward, and the most that is held besides while it runs.

    A block runs with all that the blocks before it keep. With no blocks, the whole model is one.
    """
    numbers = [min(call.row["block"], max(blocks - 1, 0)) for call in calls]
    turn = next((at for at, call in enumerate(calls) if call.row["backward"]), len(calls))
    freed = {buffer for call in calls[:turn] for buffer in call.freed}
    kept: list[list[Buffer]] = [[] for _ in range(max(blocks, 1))]
    last_user = {access.buffer: numbers[at] for at in range(turn, len(calls)) for access in calls[at].reads}
    for number, call in zip(numbers, calls[:turn], strict=False):
        for buffer in (each for each in call.made if each not in freed):
            kept[max(number, last_user.get(buffer, number))].append(buffer)
    peaks = [Held()] * len(kept)
    for number, held in zip(numbers, alive(calls), strict=True):
        peaks[number] = max(peaks[number], held)
    memory, below = [], Counter[str]()
    for saved, peak in zip(map(Held.of, kept), peaks, strict=True):
        below.update(saved._asdict())
        working = max(0, peak.total - below["total"])
        fixed = min(working, max(0, peak.fixed - below["fixed"]))
        memory.append({"saved": saved.total, "fixed_saved": saved.fixed, "working": working, "fixed_working": fixed})
    return memory
