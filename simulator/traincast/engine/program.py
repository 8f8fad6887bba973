"""One training step as the engine runs it: classes of ranks, each with streams of tasks that wait for one another.

A stream runs its tasks in order, step after step. A task that several classes hold, and that has a
transfer, is one collective: it starts when all of them have reached it. A task may also wait for
another class's, which is how pipeline stages are joined.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from traincast.collectives.mesh import Stride
from traincast.collectives.transfer import Transfer

Activity = Literal["forward", "backward", "optimizer", "other", "copy", "host", "input", "communication"]
Parallelism = Literal["tp", "cp", "ep", "pp", "dp"]  # what a transfer serves

DEVICE, HOST, INPUT, COMMUNICATION = "device", "host", "input", "communication"


class After(NamedTuple):
    """A moment: `delay_s` after the task `key` of `steps_back` steps ago ended, or started."""

    key: str
    steps_back: int = 0
    delay_s: float = 0.0  # of the host's work, so it stretches as compute does
    started: bool = False
    owner: str | None = None  # the class whose task it is; by default the waiting task's own
    fixed_s: float = 0.0  # a further delay, which nothing stretches
    via: Transfer | None = None  # and the time that this takes with its links to itself


@dataclass(eq=False, slots=True)
class Task:
    """Work of a fixed length; or a transfer, which takes as long as its links allow; or `repeats` of a segment."""

    key: str
    activity: Activity
    seconds: float = 0.0
    transfer: Transfer | None = None
    after: tuple[After, ...] = ()
    ends_after: After | None = None  # device work cannot end before the host has launched all of it
    serves: Parallelism = "dp"
    group: Stride | None = None  # the ranks of a collective
    to_stage: int | None = None  # the receiver of a pipeline's send
    sends: Transfer | None = None  # a pipeline's send that follows it, too short to be a task: see `After.via`
    ops: range = range(0)  # the workload's operations that it runs
    segment: "Segment | None" = None
    repeats: int = 1
    weight: float = 1.0  # in a shortened pipeline's steady round, the rounds that it stands for
    joins: "Task | None" = None  # another class's task, with which it is one collective

    @property
    def device_s(self) -> float:
        return self.segment.device_s * self.repeats if self.segment else self.seconds


Streams = Mapping[str, tuple[Task, ...]]


@dataclass(frozen=True, eq=False)
class Segment:
    """A layer or a pass, with its own transfers, that the engine simulates once and then reuses as one task.

    Its transfers are those of all pipeline stages at once, as in a full pipeline.
    """

    streams: Streams
    device_s: float  # the sum of its device work
    launch_s: float  # and of the host's
    cold_s: float  # its length with free transfers, if the host starts no sooner than the device


def counted_tasks(streams: Streams, count: float = 1.0, share: float = 1.0) -> Iterator[tuple[Task, float]]:
    """Yield each task, those in segments too, with how often it runs. A segment's count is multiplied by `share`."""
    segments: dict[Segment, float] = {}
    for tasks in streams.values():
        for task in tasks:
            if task.segment:
                segments[task.segment] = segments.get(task.segment, 0.0) + count * task.weight * task.repeats * share
            else:
                yield task, count * task.weight
    for segment, repeats in segments.items():
        yield from counted_tasks(segment.streams, repeats)


@dataclass(frozen=True)
class RankClass:
    """Ranks that run the same tasks and meet the same bottleneck, simulated once. Its device stream marks its steps."""

    name: str
    ranks: int
    streams: Streams
    slowdown: float = 1.0  # of its host and device
    waits_for: int = 1  # ranks whose slowest sets its pace
    start_s: float = 0.0

    @property
    def device_s(self) -> float:
        """A step's device work, undisturbed."""
        return sum(task.weight * task.device_s for task in self.streams[DEVICE])


@dataclass(frozen=True)
class Program:
    classes: tuple[RankClass, ...]
    samples: int | None = None  # that all ranks together take in a step, if the batch is known
    jitter: float = 0.0  # relative standard deviation of one rank's step
    synchronous: bool = True
    overlap_slowdown: float | None = None  # in place of each transfer's own
    notes: tuple[str, ...] = ()
    bookkeeping: float = 0.0  # the share by which the framework's hooks lengthen compute
    stages: int = 1
    skipped_microbatches: int = 0  # of a long pipeline: left out of the tasks, and counted through their weights
    flushes: bool = False  # every step starts with all ranks idle, so the first is like any other

    @property
    def ranks(self) -> int:
        return sum(rank_class.ranks for rank_class in self.classes)

    @cached_property
    def results(self) -> dict[Hashable, Any]:
        """The engine's results so far, by their conditions: a prediction, its interval and a decision share some."""
        return {}

    @cached_property
    def parties(self) -> dict[Task, int]:
        """The collectives that several classes take part in, and how many do."""
        if len(self.classes) == 1 or self.stages > 1:
            return {}
        held = Counter(task.joins or task for each in self.classes for tasks in each.streams.values() for task in tasks)
        return {task: count for task, count in held.items() if count > 1 and task.transfer}

    @cached_property
    def traffic(self) -> list[tuple[Task, Transfer, float]]:
        """Each task that has a transfer, and how often its flows cross their links in a step."""
        counts: dict[Task, float] = {}
        short: dict[int, Task] = {}
        for streams in {id(each.streams): each.streams for each in self.classes}.values():
            for task, count in counted_tasks(streams, share=1 / self.stages):
                if task.transfer and not task.joins:
                    counts[task] = counts.get(task, 0.0) + count
            for task in streams[DEVICE]:
                if task.sends:
                    if id(task.sends) not in short:
                        short[id(task.sends)] = Task("send", "communication", transfer=task.sends, serves="pp")
                    counts[short[id(task.sends)]] = counts.get(short[id(task.sends)], 0.0) + task.weight
        return [(task, task.transfer, count) for task, count in counts.items() if task.transfer]

    @cached_property
    def own_transfers(self) -> list[Transfer]:
        """The distinct transfers outside segments."""
        tasks = (task for each in self.classes for stream in each.streams.values() for task in stream)
        return list({id(task.transfer): task.transfer for task in tasks if task.transfer}.values())

    def transfers(self) -> Iterator[Transfer]:
        """Yield the transfer of each task; of a repeated one, once."""
        return (transfer for _, transfer, _ in self.traffic)
