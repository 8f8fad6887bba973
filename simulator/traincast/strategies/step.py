"""Lays a rank's step out on its host, device and input streams, for a strategy to add its communication to.

All the operations between two points where something is sent or awaited become one task. It ends no
sooner than the host's launches allow, so the result is that of running them one by one.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from traincast.collectives.communicator import Communicator
from traincast.collectives.mesh import Stride
from traincast.collectives.transfer import Transfer
from traincast.devices.op import Axis, Operation
from traincast.engine.program import (
    COMMUNICATION,
    DEVICE,
    HOST,
    INPUT,
    Activity,
    After,
    Parallelism,
    Segment,
    Streams,
    Task,
)
from traincast.errors import InputError
from traincast.strategies.job import Job
from traincast.strategies.long_passes import Stretch
from traincast.strategies.timeline import timeline_of
from traincast.workloads.workload import Exchange

# Steps that the host may queue ahead of its device, and batches that a loader of a stated rate keeps ready.
STEPS_AHEAD = 2
# Blocks stay folded while the strategy's transfers are expected to delay their exchanges by less than this share of
# the step.
NEGLIGIBLE_DELAY = 0.003
# Transfers that wait for one another overlap the next layer's, which a stretched layer cannot show. It stands for the
# others only while they take less than this share of the compute.
LIGHT_CHAINS = 0.3
# Nor does it where they delay the exchanges by more than this share of the compute: which meet then matters.
HEAVY_SHARING = 0.5

SERVES: dict[Axis, Parallelism] = {
    "world": "dp", "dp": "dp", "expert_dp": "dp", "tp": "tp", "expert_tp": "tp", "cp": "cp", "ep": "ep", "pp": "pp",
}  # fmt: skip

Segments = dict[Hashable, Segment]


class StepBuilder:
    """Built front to back: `start_pass`, `run` operations, `send` what they made, `wait` for it, and `finish`.

    `segments` holds the repeats that were built so far; with None, nothing is folded into one. The builder of a
    segment has no host, and its `stage` is None: its collectives are those of all stages.
    """

    def __init__(self, job: Job, stage: int | None, segments: Segments | None) -> None:
        self.job, self.stage, self.segments = job, stage, segments
        self.workload, self.timeline = job.workload, timeline_of(job.workload)
        self._streams: dict[str, list[Task]] = {DEVICE: []}
        self.weight = 1.0  # of the tasks that are added
        self._names: Counter[str] = Counter()
        self._host = Task("launch", "host")
        self._device_s = self._cold_s = 0.0
        self._passes = 0
        self._ranges: list[tuple[int, int]] = []  # what is left of the pass
        self._awaited: list[After] = []
        self._exchanges: dict[int, list[After]] = {}  # under way, by the operation that needs them
        self._links_shared = False  # the strategy has put a transfer on links that the model's exchanges use
        self._delay_s = 0.0  # by which such transfers are expected to have delayed the exchanges
        self._stretches: list[Stretch] = []  # what is left of the pass's
        self._times = 1  # the layers that each new task stands for; none, in those that a stretched one stood for
        self._stretch_launch_s = 0.0  # the host's clock when the stretch began
        self._sent_s, self._chained, self._pass_began_s = 0.0, False, 0.0  # of the strategy's transfers in this pass
        self._link_seconds: dict[int, tuple[Transfer, float, float]] = {}
        if stage is not None:
            self._streams = {HOST: [], DEVICE: []}
            self.start_host()
            self._add_input()

    def communicator(self, axis: Axis | Stride) -> Communicator:
        return self.job.communicator(axis if isinstance(axis, Stride) else self.job.mesh.stride(axis), self.stage)

    def _add(self, stream: str, task: Task) -> After:
        self._names[task.key] += 1
        if (count := self._names[task.key]) > 1:
            task.key = f"{task.key} ({count})"
        task.weight = self.weight
        self._streams.setdefault(stream, []).append(task)
        return After(task.key)

    def start_host(self, *after: After) -> None:
        """Make the host wait for these moments before it launches anything more."""
        self._host = Task("launch", "host", after=after)
        self._add(HOST, self._host)

    def _add_input(self) -> None:
        settings, source = self.job.config, self.workload.input
        batch_s, prefetch = (source.batch_s, source.prefetch) if source else (0.0, 0)
        if settings.input_samples_per_s:
            if not self.workload.batch:
                raise InputError(f"{self.workload.name}: input_samples_per_s needs the batch size; set batch")
            readers = max(1, self.job.allocation.per_node // self.job.mesh.tp)
            batch_s = self.workload.batch * readers / settings.input_samples_per_s
            prefetch = prefetch if source else STEPS_AHEAD
        if batch_s and self.stage == 0:
            self._input = Task("load batch", "input", batch_s * settings.accumulation)
            self._host.after += (self._add(INPUT, self._input),)
            self._input.after = (After(self._host.key, prefetch, started=True),) if prefetch else ()

    def here(self) -> tuple[After, ...]:
        """Return the moment when the device has done, and waited for, all that was added so far."""
        if device := self._streams[DEVICE]:
            return (After(device[-1].key), *self._awaited)
        return (After("end", 1), *self._launched(0.0), *self._awaited)

    def _launched(self, later_s: float) -> tuple[After, ...]:
        if self.stage is None:
            return ()
        return (After(self._host.key, delay_s=self._host.seconds + later_s, started=True),)

    def work(
        self, name: str, activity: Activity, seconds: float, launch_s: float = 0.0, floor_s: float | None = None
    ) -> None:
        """Add device work. It cannot end sooner than `floor_s` after the host starts on its launches."""
        floor_s = max(seconds, launch_s) if floor_s is None else floor_s
        if self._times:
            self._add_work(Task(name, activity, seconds * self._times), seconds * self._times, launch_s, floor_s)

    def _add_work(self, task: Task, seconds: float, launch_s: float, floor_s: float) -> None:
        task.after, task.ends_after = (*self._launched(0.0), *self._awaited), next(iter(self._launched(floor_s)), None)
        self._add(DEVICE, task)
        self._cold_s = max(self._cold_s + seconds, self._host.seconds + floor_s)
        self._device_s += seconds
        self._host.seconds += launch_s
        self._awaited = []

    def segment(self, key: Hashable, build: Callable[["StepBuilder"], None]) -> Segment:
        """Return what `build` adds to an empty step, built once for each key."""
        assert self.segments is not None
        if key not in self.segments:
            inner = StepBuilder(self.job, None, self.segments)
            build(inner)
            inner.await_exchanges()
            if inner._awaited or not inner._streams[DEVICE]:
                inner.work("end", "other", 0.0)
            streams = {name: tuple(tasks) for name, tasks in inner._streams.items()}
            self.segments[key] = Segment(streams, inner._device_s, inner._host.seconds, inner._cold_s)
        return self.segments[key]

    def repeat(self, name: str, activity: Activity, segment: Segment, count: int) -> None:
        floor_s = segment.cold_s + (count - 1) * max(segment.device_s, segment.launch_s)
        task = Task(name, activity, segment=segment, repeats=count * self._times)
        self._add_work(task, task.device_s, count * segment.launch_s, floor_s)

    def run_from_idle(self, name: str, activity: Activity, segment: Segment, sends: Transfer | None) -> None:
        """Add a segment that the host does not start to launch until the device is ready for it."""
        after = tuple(self._awaited) if self._streams[DEVICE] else self.here()
        task = Task(name, activity, after=after, segment=segment, sends=sends)
        self._add(DEVICE, task)
        if segment.cold_s > segment.device_s:
            task.ends_after = After(task.key, delay_s=segment.cold_s, started=True)
        self._awaited = []

    def start_pass(self, ranges: Sequence[tuple[int, int]], stretches: Sequence[Stretch] = ()) -> None:
        """Make these runs of operations the next that `run` goes through.

        A stretch is used if the strategy stops at its start, and so does the same for each of its layers.
        """
        self._stretches = list(stretches)
        self._sent_s, self._chained, self._pass_began_s = 0.0, False, self._device_s
        self._ranges = [span for span in ranges if span[1] > span[0]]
        self._links_shared &= self._passes == 0  # what was sent before the first pass is still under way
        self._passes += 1

    def run(self, stop: int | None = None, optimizer_share: float = 1.0) -> None:
        """Add the pass's operations before `stop`, by default all. A folded block is added whole.

        A sharded optimiser does only a share of its device work.
        """
        stop = len(self.workload.ops) if stop is None else stop
        while self._ranges and self._ranges[0][0] < stop:
            start, end = self._ranges[0]
            self._awaited += self._exchanges.pop(start, [])
            self._follow_stretch()
            limit = min(stop, self._stretches[0].end) if self._times > 1 else stop
            if not self._times:
                reached = min(stop, self._stretches[0].resume)
            elif self._folds(start, end):
                reached = self._run_blocks(start, end, limit)
            else:
                reached = self._run_operations(start, min(end, limit), optimizer_share)
            self._ranges[:1] = [(reached, end)] if reached < end else []

    def _follow_stretch(self) -> None:
        """Set what new tasks stand for, from where the pass is. A copy stays with the layer whose result it packs."""
        if not self._stretches or not self._ranges:
            return
        (start, end, resume, times), at = self._stretches[0], self._ranges[0][0]
        if self._times == 1 and at == start and self._may_stretch():
            self._times, self._stretch_launch_s = times, self._host.seconds
        elif self._times > 1 and at >= end:
            self._times = 0
            self._host.seconds += (times - 1) * (self._host.seconds - self._stretch_launch_s)
        elif at >= resume or (self._times == 1 and at >= start):
            self._times, self._awaited = 1, list(dict.fromkeys(self._awaited))
            del self._stretches[0]

    def _may_stretch(self) -> bool:
        forward_s = self.timeline.device_s[self.timeline.backward_start] / self.job.pipeline.stages
        if self._links_shared and self._delay_s > HEAVY_SHARING * max(self._device_s, forward_s):
            return False
        return not self._chained or self._sent_s < LIGHT_CHAINS * (self._device_s - self._pass_began_s)

    def _folds(self, start: int, end: int) -> bool:
        if self.segments is None or self._links_shared or self._exchanges:
            return False
        return self.timeline.block_ends.get(start, end + 1) <= end

    def _run_blocks(self, start: int, end: int, stop: int) -> int:
        """Add the block at `start`, and the like ones that follow it, as one task. Returns where they end."""
        ends, kinds = self.timeline.block_ends, self.timeline.block_kinds
        reached, count = start, 0
        while reached < stop and ends.get(reached, end + 1) <= end and kinds[reached] == kinds[start]:
            reached, count = ends[reached], count + 1

        def build(block: StepBuilder) -> None:
            block.segments = None
            block.start_pass([(start, ends[start])])
            block.run()

        activity = self.timeline.activities[start]
        self.repeat(activity, activity, self.segment(("block", kinds[start]), build), count)
        return reached

    def _run_operations(self, start: int, stop: int, optimizer_share: float) -> int:
        """Add operations from `start` up to the next break, as one task. Returns where they end."""
        timeline = self.timeline
        end = min(stop, timeline.breaks[bisect_right(timeline.breaks, start)])
        if self.segments is not None and timeline.block_ends:
            end = next((at for at in range(start + 1, end) if at in timeline.block_ends), end)
        activity = timeline.activities[start]
        share = optimizer_share if activity == "optimizer" else 1.0
        launched = timeline.host_s[start + 1 : end + 1] - timeline.host_s[start]
        left = (timeline.device_s[end] - timeline.device_s[start:end]) * share
        self.work(activity, activity, float(left[0]), float(launched[-1]), float((launched + left).max()))
        self._streams[DEVICE][-1].ops = range(start, end)
        for exchange in timeline.exchanges.get(end - 1, ()):
            self._issue(exchange)
        if self.workload.ops[end - 1].sync:
            self.start_host(After(self._streams[DEVICE][-1].key))
        return end

    def _issue(self, exchange: Exchange) -> None:
        axis, name = exchange.axis, f"{exchange.operation} ({'model' if exchange.axis == 'world' else exchange.axis})"
        transfer = self.communicator(axis).collective(exchange.operation, exchange.bytes).repeated(self._times)
        task = Task(
            name, "communication", 0.0, transfer, self.here(), serves=SERVES[axis], group=self.job.mesh.stride(axis)
        )
        done = self._add(COMMUNICATION if axis == "world" else f"{axis} {COMMUNICATION}", task)
        self._exchanges.setdefault(max(exchange.awaited_before, exchange.issued_after + 1), []).append(done)

    def await_exchanges(self) -> None:
        self._awaited += [done for waiting in self._exchanges.values() for done in waiting]
        self._exchanges = {}

    def send(
        self,
        name: str,
        transfer: Transfer,
        after: tuple[After, ...] | None = None,
        stream: str = COMMUNICATION,
        group: Stride | None = None,
        to_stage: int | None = None,
    ) -> After:
        """Queue a transfer, by default for when the device gets here. Returns the moment that it ends."""
        serves: Parallelism = "dp" if to_stage is None else "pp"
        self._follow_stretch()
        if not self._times:
            return After(self._streams[stream][-1].key)
        if serves == "dp" and (self._stretches or self.timeline.block_ends):
            self._count_load(transfer)
            self._chained |= after is not None
        after, transfer = self.here() if after is None else after, transfer.repeated(self._times)
        return self._add(
            stream, Task(name, "communication", 0.0, transfer, after, serves=serves, group=group, to_stage=to_stage)
        )

    def _count_load(self, transfer: Transfer) -> None:
        """Note how long a transfer keeps its links busy, and whether that now matters to the model's exchanges."""
        if id(transfer) not in self._link_seconds:
            busy = transfer.link_seconds()
            shared_s = max((seconds for kind, seconds in busy.items() if kind in self.job.model_links), default=0.0)
            latency_s = sum(phase.wait_s() for phase in transfer.phases)
            self._link_seconds[id(transfer)] = transfer, latency_s + max(busy.values(), default=0.0), shared_s
        _, busy_s, shared_s = self._link_seconds[id(transfer)]
        self._sent_s += busy_s
        if shared_s and self.timeline.block_ends:
            pass_s, exchanges_s = float(self.timeline.device_s[self.timeline.backward_end]), _exchange_link_s(self.job)
            stages, _, microbatches = self.job.pipeline
            self._delay_s += self._times * busy_s * exchanges_s / (pass_s + exchanges_s)
            step_s = pass_s / stages * (1 if self.stage is None else microbatches)
            self._links_shared |= self._delay_s > NEGLIGIBLE_DELAY * step_s

    def collective(
        self,
        name: str,
        axis: Axis | Stride,
        operation: Operation,
        size: float,
        after: tuple[After, ...] | None = None,
        stream: str = COMMUNICATION,
    ) -> After:
        """Queue a collective among the groups of an axis, as `send` does."""
        group = axis if isinstance(axis, Stride) else self.job.mesh.stride(axis)
        return self.send(name, self.communicator(group).collective(operation, size), after, stream, group=group)

    def wait(self, *moments: After) -> None:
        """Hold the device's next work back. The host goes on."""
        self._follow_stretch()
        self._awaited += moments

    def await_collectives(self) -> None:
        """Hold the device's next work back until the strategy's collectives so far have ended."""
        queues = (tasks for tasks in self._streams.values() if tasks and tasks[-1].group and tasks[-1].serves == "dp")
        self.wait(*(After(tasks[-1].key) for tasks in queues))

    def finish(self) -> Streams:
        self.await_exchanges()
        self.work("end", self._streams[DEVICE][-1].activity, 0.0)
        self._streams[HOST][0].after += (After("end", STEPS_AHEAD),)
        if INPUT in self._streams and not self._input.after:  # the loop makes each batch itself
            self._input.after = (After(self._host.key, 1), After("end", 1 if self.workload.on_cpu else STEPS_AHEAD))
        return {name: tuple(tasks) for name, tasks in self._streams.items()}


@lru_cache(maxsize=4)
def _exchange_link_s(job: Job) -> float:
    """Return how long the model's own exchanges keep their busiest links busy, for one micro-batch."""
    counts = Counter((one.axis, one.operation, one.bytes) for one in job.workload.exchanges)
    total_s = 0.0
    for (axis, operation, size), count in counts.items():
        transfer = job.communicator(job.mesh.stride(axis)).collective(operation, size)
        total_s += count * max(transfer.link_seconds().values(), default=0.0)
    return total_s
