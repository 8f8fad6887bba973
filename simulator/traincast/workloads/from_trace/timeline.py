"""One traced step of one rank as a list of operations, with its waiting and DDP's copies taken out."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from traincast.traces.trace import Collective, Floats, Ints, Mask, Step
from traincast.workloads.from_trace.intervals import Intervals
from traincast.workloads.from_trace.marks import Marks

CLOCK_S = 3e-6  # what rounding to microseconds and the skew between host and device clocks can put out of order
LATE_END_S = 3e-3  # gloo's thread closes its span up to a scheduler's time slice after it woke the waiting thread
TYPICAL = 0.1  # steps within this share of the median step are averaged

HOST = "host"  # the name of time in which nothing is launched


@dataclass(frozen=True, eq=False)
class TracedTimeline:
    """Columns are per operation, in the order the host issued them."""

    marks: Marks
    step: Step
    operator: Ints  # the host span of its operator, or -1
    kernel: Ints  # index of its kernel's name, or -1
    issued: Floats  # when the host issued it
    start: Floats  # when it ran; NaN for host time, which the device does not run
    end: Floats
    seconds: Floats
    launch_s: Floats
    sync: Mask
    overlapped: Floats  # the share of it that ran beside a collective
    stalled: Floats  # the share of it that is a long gap before it, which no launch or collective explains
    copies: Floats  # DDP's: device time in and out, then host time in and out
    waits: Intervals  # where the training thread stood waiting for collectives that the host ran
    on_main: Mask | bool = True  # on the stream that computes most

    @property
    def signature(self) -> tuple[tuple[str, str], ...]:
        names, name = self.marks.rank.names, self.marks.name
        pairs = zip(self.operator.tolist(), self.kernel.tolist(), strict=True)
        return tuple((name(span) if span >= 0 else "", names[kernel] if kernel >= 0 else "") for span, kernel in pairs)

    def last_issued(self, time: float) -> int:
        """Return the last operation that the host had issued by `time`."""
        return max(0, int(np.searchsorted(self.issued, time, side="right")) - 1)

    def next_issued(self, time: float) -> int:
        """Return the first operation that the host issued after `time`."""
        return int(np.searchsorted(self.issued, time, side="right"))

    def place(self, collective: Collective) -> tuple[int, int]:
        """Return the last operation that a collective waited for, and the first that can have waited for it.

        A trace does not show a wait that was not needed, so this is the earliest that agrees with the times.
        """
        issued = self.last_issued(self.marks.issued(collective))
        end = collective.end
        if collective.work < 0:
            woken = self.waits.end[(self.waits.end > end - LATE_END_S) & (self.waits.end > collective.start)]
            end = min(end, woken[0]) if len(woken) else end
        later = np.flatnonzero(self.start[issued + 1 :] >= end - CLOCK_S)
        awaited = issued + 1 + int(later[0]) if len(later) else len(self.issued)
        # One that was issued on a side stream did not wait for the main stream's backlog.
        running = np.flatnonzero(((self.end > collective.start + CLOCK_S) & self.on_main)[: issued + 1])
        running = running if collective.work >= 0 else running[:0]
        return (max(0, int(running[0]) - 1) if len(running) else issued), awaited


def typical(timelines: list[TracedTimeline]) -> list[TracedTimeline]:
    """Return the steps that ran the commonest sequence of operations in about the median time, the nearest first.

    Where no sequence has half of the steps, it is that of the step nearest to the median.
    """
    signatures = [timeline.signature for timeline in timelines]
    counts = Counter({one: count for one, count in Counter(signatures).items() if 2 * count >= len(signatures)})
    median = float(np.median([timeline.step.seconds for timeline in timelines]))
    distance = [abs(timeline.step.seconds - median) for timeline in timelines]
    order = sorted(range(len(timelines)), key=lambda index: (-counts[signatures[index]], distance[index]))
    alike = [index for index in order if signatures[index] == signatures[order[0]]]
    return [timelines[index] for index in alike if index == order[0] or distance[index] <= TYPICAL * median]


def averaged(timelines: list[TracedTimeline]) -> TracedTimeline:
    """Return the first of several like steps, with the mean times of all."""
    seconds = np.mean([timeline.seconds for timeline in timelines], axis=0)
    stalled_s = np.mean([timeline.seconds * timeline.stalled for timeline in timelines], axis=0)
    return replace(
        timelines[0],
        seconds=seconds,
        stalled=np.minimum(stalled_s / np.maximum(seconds, 1e-12), 1),
        launch_s=np.mean([timeline.launch_s for timeline in timelines], axis=0),
        copies=np.mean([timeline.copies for timeline in timelines], axis=0),
        sync=np.mean([timeline.sync for timeline in timelines], axis=0) >= 0.5,
    )


def in_flight(marks: Marks, *, on_host: bool) -> tuple[Floats, Floats]:
    """Return the starts and ends of the collectives that the host ran, from their issue, or that the device ran."""
    chosen = [c for c in marks.rank.collectives if c.end > c.start and (c.work < 0) == on_host]
    return np.array([marks.issued(c) if on_host else c.start for c in chosen]), np.array([c.end for c in chosen])
