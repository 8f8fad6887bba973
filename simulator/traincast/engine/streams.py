"""One program at work on SimPy: a process for each stream of each rank class."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import simpy

from traincast.collectives.transfer import Transfer
from traincast.engine.compute_stream import ComputeStream
from traincast.engine.link_scheduler import LinkScheduler
from traincast.engine.program import DEVICE, INPUT, After, Parallelism, Program, RankClass, Segment, Task
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.transfers import Process, run_transfer

Moment = tuple[str, str, int, bool]  # a class, its task, the step, and whether it is the task's start or its end


class Span(NamedTuple):
    owner: str
    stream: str
    task: Task
    step: int
    start_s: float
    end_s: float


class Surroundings(NamedTuple):
    """What the programs of one simulation share."""

    env: simpy.Environment
    links: LinkScheduler
    scales: ScaleFactors
    free: Collection[Parallelism]  # transfers that serve these take no time
    segment_s: Callable[[Segment, float, Program], float]  # its length, given the factor on its compute
    alone_s: Callable[[Transfer], float]
    record: bool


class ProgramRun:
    """One program under way. Each class is `done` after `steps`, and goes on to `max_steps` while others run."""

    def __init__(
        self, around: Surroundings, program: Program, stretch: dict[str, float], steps: int, max_steps: int
    ) -> None:
        self.around, self.program, self.stretch = around, program, stretch
        self._env, self._steps, self._max_steps = around.env, steps, max_steps
        self.step_ends: dict[str, list[float]] = {each.name: [] for each in program.classes}
        self.done = {each.name: around.env.event() for each in program.classes}
        self.spans: list[Span] = []
        self.skipped_s: dict[tuple[str, int], float] = defaultdict(float)  # by class and step: what weights stand for
        self._devices = {each.name: ComputeStream(around.env) for each in program.classes}
        self._times: dict[Moment, float] = {}
        self._awaited: dict[Moment, simpy.Event] = {}
        self._blocked: dict[tuple[str, str], tuple[Task, Moment]] = {}  # each stream's latest wait
        self._arrived: dict[tuple[Task, int], tuple[simpy.Event, list[str]]] = {}
        for each in program.classes:
            for stream in each.streams:
                around.env.process(self._stream(each, stream))

    def _stream(self, rank_class: RankClass, stream: str) -> Process:
        env, owner = self._env, rank_class.name
        scale = 1.0 if stream == INPUT else self.stretch[owner] * self.around.scales.compute
        work = self._devices[owner].work if stream == DEVICE else env.timeout
        yield env.timeout(rank_class.start_s)
        end_s = 0.0
        for step in range(self._max_steps):
            for task in rank_class.streams[stream]:
                while wait := self._next_wait(owner, stream, task, task.after, step, scale):
                    yield wait
                start_s = self._reach((owner, task.key, step, True))
                if task.transfer:
                    yield from self._collective(owner, task.joins or task, task.transfer, step)
                elif task.segment:
                    yield work(task.repeats * self.around.segment_s(task.segment, self.stretch[owner], self.program))
                elif task.seconds:
                    yield work(task.seconds * scale)
                while task.ends_after and (
                    wait := self._next_wait(owner, stream, task, (task.ends_after,), step, scale)
                ):
                    yield wait
                free_s, end_s = end_s, self._reach((owner, task.key, step, False))
                if task.weight != 1.0 and stream == DEVICE:
                    self.skipped_s[owner, step] += (task.weight - 1) * (end_s - free_s)
                if self.around.record:
                    self.spans.append(Span(owner, stream, task, step, start_s, end_s))
            if stream == DEVICE:
                self._end_step(owner)

    def _next_wait(
        self, owner: str, stream: str, task: Task, moments: tuple[After, ...], step: int, scale: float
    ) -> simpy.Event | None:
        """Return an event to wait for, or None once all these moments have passed."""
        due_s = 0.0
        for key, steps_back, delay_s, started, whose, fixed_s, via in moments:
            if step >= steps_back:
                moment = (whose or owner, key, step - steps_back, started)
                if (time_s := self._times.get(moment)) is None:
                    self._blocked[owner, stream] = task, moment
                    return self._awaited.get(moment) or self._awaited.setdefault(moment, self._env.event())
                if via and "pp" not in self.around.free:
                    time_s += self.around.alone_s(via)
                if (time_s := time_s + delay_s * scale + fixed_s) > due_s:
                    due_s = time_s
        left_s = due_s - self._env.now
        return self._env.timeout(left_s) if left_s > due_s * 1e-14 else None

    def _reach(self, moment: Moment) -> float:
        now = self._times[moment] = self._env.now
        if moment in self._awaited:
            self._awaited.pop(moment).succeed()
        return now

    def _end_step(self, owner: str) -> None:
        self.step_ends[owner].append(self._env.now)
        if len(self.step_ends[owner]) == self._steps:
            self.done[owner].succeed()

    def _collective(self, owner: str, task: Task, transfer: Transfer, step: int) -> Process:
        """The last class to arrive moves the bytes; the others wait for it."""
        owners, done, around = [owner], None, self.around
        if task in self.program.parties:
            done, owners = self._arrived.setdefault((task, step), (self._env.event(), []))
            owners.append(owner)
            if len(owners) < self.program.parties[task]:
                yield done
                return
        if task.serves not in around.free:
            override = self.program.overlap_slowdown
            slowdown = (transfer.slowdown if override is None else override) * around.scales.slowdown
            devices = [self._devices[name] for name in owners] if slowdown else []
            for device in devices:
                device.overlap(slowdown, starts=True)
            yield from run_transfer(self._env, around.links, transfer, around.scales)
            for device in devices:
                device.overlap(slowdown, starts=False)
        if done:
            done.succeed()

    def blocked(self) -> list[str]:
        """Describe each wait that has not ended, those of the device first."""
        waits = sorted(self._blocked.items(), key=lambda item: item[0][1] != DEVICE)
        return [
            f'"{task.key}" ({owner}, {stream}) waits for "{moment[1]}" ({moment[0]})'
            for (owner, stream), (task, moment) in waits
            if moment not in self._times
        ]
