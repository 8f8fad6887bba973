"""Where a simulated step's time goes, and how busy it keeps the links."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from traincast.engine.link_scheduler import shared_links
from traincast.engine.program import DEVICE, INPUT, Parallelism, RankClass, counted_tasks
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import ALL_TRANSFERS, Result, simulate, transfer_s
from traincast.network.cluster import KINDS, Load
from traincast.network.node import LinkKind


@dataclass(frozen=True)
class Breakdown:
    """All but the last two add up to the step."""

    compute_s: float
    copy_s: float  # into and out of communication buffers, and the framework's other bookkeeping
    straggler_s: float  # waiting for the slowest rank
    input_s: float
    host_s: float  # the device idles until the host has launched its work
    bubble_s: float  # a pipeline stage idles until its neighbours have work for it
    exposed_by_axis: dict[Parallelism, float]  # what the step would save with free transfers, slowed compute included
    hidden_comm_s: float  # the rest of the time that transfers were running
    latency_share: float  # of the transfers' time, the part that does not depend on their size

    @property
    def exposed_comm_s(self) -> float:
        return sum(self.exposed_by_axis.values(), 0.0)


@dataclass(frozen=True)
class LinkUse:
    name: str
    kind: LinkKind
    utilisation: float  # of its payload bandwidth, over the whole step
    bytes: float  # that it carries in a step, one way


def slowest_class(result: Result) -> RankClass:
    """Return the class whose compute takes longest."""
    return max(result.program.classes, key=lambda rank_class: result.stretch[rank_class.name] * rank_class.device_s)


def break_down(result: Result, scales: ScaleFactors) -> Breakdown:
    """Return the parts of the slowest class's step, or of asynchronous workers' mean step. The result needs spans.

    An axis's exposed communication is what the step saves when its transfers, too, take no time. In the step that is
    left when none does, each stall of the device is put down to what it waited for.
    """
    program = result.program
    exposed: dict[Parallelism, float] = {}
    free, used = result, {task.serves for task, _, _ in program.traffic}
    for axis in (axis for axis in ALL_TRANSFERS if axis in used):
        before, free = free, simulate(program, scales, free=[*exposed, axis], record=len(exposed) + 1 == len(used))
        exposed[axis] = before.step_s - free.step_s
    slowest = slowest_class(result)
    classes = [slowest] if program.synchronous else program.classes
    parts = np.array([_own_parts(free, each, scales) for each in classes])
    steps_per_s = np.array([each.ranks for each in classes]) / parts.sum(axis=1)
    compute_s, copy_s, straggler_s, input_s, host_s, bubble_s = np.average(parts, axis=0, weights=steps_per_s).tolist()
    running_s, latency_share = _transfer_time(result, slowest, scales)
    hidden_s = max(0.0, running_s - sum(exposed.values()))
    return Breakdown(compute_s, copy_s, straggler_s, input_s, host_s, bubble_s, exposed, hidden_s, latency_share)


def _own_parts(free: Result, rank_class: RankClass, scales: ScaleFactors) -> tuple[float, ...]:
    """Return the first six parts of a Breakdown, for one class."""
    program = free.program
    stretch, busy_s = free.stretch[rank_class.name], rank_class.device_s * scales.compute
    copy_s = sum(task.seconds * count for task, count in counted_tasks(rank_class.streams) if task.activity == "copy")
    stalls = _stalls(free, rank_class, stretch * scales.compute)
    host_s = stalls.host_s / max(1.0, stretch)  # the slowest rank's host is slow too
    straggler_s = busy_s * (stretch - 1) + stalls.host_s - host_s + stalls.peers_s
    bookkeeping_s = min(straggler_s, (busy_s + host_s) * program.bookkeeping * scales.bookkeeping)
    copy_s *= scales.compute
    return busy_s - copy_s, copy_s + bookkeeping_s, straggler_s - bookkeeping_s, stalls.input_s, host_s, stalls.bubble_s


@dataclass
class _Stalls:
    host_s: float = 0.0
    input_s: float = 0.0
    bubble_s: float = 0.0  # for another pipeline stage
    peers_s: float = 0.0  # for the other ranks of a collective


def _stalls(free: Result, rank_class: RankClass, scale: float) -> _Stalls:
    """Return why the device idles in a step whose transfers take no time. `scale` is the factor on its compute."""
    owner, stalls, skipped_s = rank_class.name, _Stalls(), 0.0
    step, now_s, end_s = free.last_step(owner)
    spans = [span for span in free.spans if span.step == step]
    ends = {(span.owner, span.task.key): span.end_s for span in spans if span.task.transfer or span.task.sends}
    for span in (span for span in spans if span.owner == owner and span.stream == DEVICE):
        task, idle_s = span.task, span.start_s - now_s
        arrived_s = max((ends.get((one.owner or owner, one.key), 0.0) for one in task.after), default=0.0)
        waited_s = min(idle_s, max(0.0, arrived_s - now_s))
        launching_s = idle_s - waited_s + span.end_s - span.start_s - scale * task.device_s
        if free.program.stages > 1:
            stalls.bubble_s += task.weight * waited_s
        elif len(free.program.classes) > 1 and free.program.synchronous:
            stalls.peers_s += waited_s
        else:  # its own collective, which the host or a strategy's cycle started late
            launching_s += waited_s
        stalls.host_s += task.weight * launching_s
        skipped_s += (task.weight - 1) * (span.end_s - now_s)
        now_s = span.end_s
    stalls.bubble_s += end_s - now_s + free.skipped_s - skipped_s  # it waits for the other stages to finish
    stalls.input_s = max(0.0, min(stalls.host_s, _input_wait_s(free, rank_class)))
    stalls.host_s = max(0.0, stalls.host_s - stalls.input_s)
    return stalls


def _input_wait_s(result: Result, rank_class: RankClass) -> float:
    """Return how long a step's batch comes after the host was done with the step before."""
    if INPUT not in rank_class.streams:
        return 0.0
    step = result.last_step(rank_class.name)[0]
    own = [span for span in result.spans if span.owner == rank_class.name]
    loaded_s = max(span.end_s for span in own if span.stream == INPUT and span.step == step)
    asked_s = max(span.end_s for span in own if span.task.activity == "host" and span.step == step - 1)
    return max(0.0, loaded_s - asked_s)


def _transfer_time(result: Result, rank_class: RankClass, scales: ScaleFactors) -> tuple[float, float]:
    """Return how long some transfer of a class is running in a step, and the share of latency in their times."""
    step = result.last_step(rank_class.name)[0]
    spans = [span for span in result.spans if (span.owner, span.step) == (rank_class.name, step) and span.task.transfer]
    running_s, covered_s = 0.0, 0.0
    for span in sorted(spans, key=lambda span: span.start_s):
        running_s += span.task.weight * max(0.0, span.end_s - max(covered_s, span.start_s))
        covered_s = max(covered_s, span.end_s)
    own = {span.task for span in spans}
    sent = [(task, task.transfer, count) for task, count in counted_tasks(rank_class.streams) if task.transfer]
    alone = cache(lambda transfer: transfer_s(transfer, scales=scales)[0])
    in_segments_s = sum(count * alone(transfer) for task, transfer, count in sent if task not in own)
    latency_s = sum(count * phase.wait_s() for _, transfer, count in sent for phase in transfer.phases)
    total_s = in_segments_s + sum(span.task.weight * (span.end_s - span.start_s) for span in spans)
    return running_s + in_segments_s, latency_s * scales.latency / total_s if total_s else 0.0


def busiest_links(result: Result, scales: ScaleFactors) -> list[LinkUse]:
    """Return the busiest link of each kind, busiest first."""
    sent: dict[Load, float] = defaultdict(float)
    for _, transfer, count in result.program.traffic:
        for bundle in (bundle for phase in transfer.phases for bundle in phase.bundles):
            sent[bundle.load] += bundle.bytes * count
    if not sent:
        return []
    links, cluster = shared_links(tuple(sent)), next(iter(sent)).cluster
    carried = np.array(list(sent.values())) @ links.load
    busy = carried / links.capacity / result.step_s
    uses: dict[LinkKind, LinkUse] = {}
    for at in np.argsort(-busy, kind="stable").tolist():
        if (kind := KINDS[links.kind[at]]) not in uses:
            share = float(busy[at]) / scales.bandwidth(kind)
            uses[kind] = LinkUse(cluster.link_name(int(links.ids[at])), kind, share, float(carried[at]))
    return sorted(uses.values(), key=lambda use: -use.utilisation)
