"""The timeline of a step on an accelerator: what the host spent launching, and what the device spent running.

Concurrent streams are flattened into one: the busiest keeps its times, and the others keep what they ran outside it.
A wait for one stream while others go on is taken out of the host's time. It is kept as a synchronisation only if the
others had nearly finished by its end, since the host had then lost its lead over the device.
"""

from dataclasses import dataclass

import numpy as np

from traincast.traces.trace import DeviceWork, Floats, HostKind, Ints, Mask, RankTrace, Step, WorkKind, at
from traincast.workloads.from_trace.cpu import host_waits
from traincast.workloads.from_trace.intervals import Intervals, latest, union
from traincast.workloads.from_trace.marks import Marks, issued_in
from traincast.workloads.from_trace.timeline import CLOCK_S, TracedTimeline, in_flight

WAKE_S = 100e-6  # work that starts this soon after a collective or another stream ends was waiting for it
LONG_CALL_S = 50e-6  # a call into the runtime that does not block takes 5 to 20 microseconds
NEARLY_DRAINED = 0.5  # work that a wait for one stream leaves on the others, as a share of the wait
DEEP_QUEUE = 128  # CUDA blocks a launch at about 1,024 entries, of which a trace shows only kernels and copies

_ENQUEUES = r".*(Launch|Memset|EventRecord|StreamWaitEvent)"
_MAY_WAIT = r".*(Synchronize|Memcpy|Free)"
_ALWAYS_WAITS = r".*(Device|Stream|Ctx|Thread)Synchronize|(?!.*Async).*Memcpy"


@dataclass(frozen=True, eq=False)
class _Host:
    blocked: Intervals
    syncs: Ints  # calls that returned only once the device had done all before them
    syncing_work: Mask  # per piece of device work: its launch was such a call


def gpu_timelines(marks: Marks, steps: list[Step]) -> list[TracedTimeline]:
    rank, host, device = marks.rank, marks.rank.host, marks.rank.device
    launched = rank.launched
    seconds, unexplained = _device_seconds(marks, launched)
    stalled = unexplained / np.maximum(seconds, 1e-12)
    calls, waits = _blocking(rank, launched), host_waits(marks)
    absent = calls.blocked | waits
    removed = absent | marks.input | marks.copy_in | marks.copy_out
    flying = union(*in_flight(marks, on_host=False))
    overlapped = flying.within(device.start, device.end) / np.maximum(device.end - device.start, 1e-9)
    operators, main = at(marks.operator, device.launch), on_main_stream(device)

    def timeline(step: Step) -> TracedTimeline:
        work = step.work[device.kind[step.work] != WorkKind.COMMUNICATION]
        parts = (marks.copy_in, marks.copy_out)
        copying = [part.holds(launched[work]) for part in parts]
        copies = [seconds[work[chosen]].sum() for chosen in copying]
        window, own = (step.host_start, step.host_end), absent.between(step.host_start, step.host_end)
        copies += [max(0.0, (part | absent).between(*window) - own) for part in parts]
        work = work[~(copying[0] | copying[1])]

        # Host time that launches nothing: up to each synchronisation, each collective, and the end of the step.
        syncs = marks.during(calls.syncs, *window)
        issues = [marks.issued(collective) for collective in issued_in(marks, step) if collective.issue >= 0]
        pauses = np.concatenate([host.start[syncs], issues, [step.host_end]])
        returns = np.append(host.end[syncs], np.full(len(issues) + 1, np.nan))
        issued = np.append(np.where(device.launch[work] >= 0, launched[work], device.start[work]), pauses)
        order = np.argsort(issued, kind="stable")
        edges = np.clip(np.append(step.host_start, issued[order]), *window)
        launch_s = np.diff(edges) - removed.within(edges[:-1], edges[1:])

        def column(values: np.ndarray, rest: np.ndarray | float) -> np.ndarray:
            return np.append(values[work], np.broadcast_to(np.asarray(rest, values.dtype), pauses.shape))[order]

        return TracedTimeline(
            marks,
            step,
            operator=column(operators, -1),
            kernel=column(device.name, -1),
            issued=issued[order],
            start=column(device.start, returns),
            end=column(device.end, np.nan),
            seconds=column(seconds, 0),
            launch_s=np.maximum(launch_s, 0) * (device.launch[work] >= 0).any(),
            sync=column(calls.syncing_work, np.isfinite(returns)),
            overlapped=column(overlapped, 0),
            stalled=column(stalled, 0),
            copies=np.array(copies),
            waits=waits,
            on_main=column(main, True),
        )

    return [timeline(step) for step in steps]


def on_main_stream(device: DeviceWork) -> Mask:
    """Return which work, other than communication, ran on the stream that computes most."""
    computes = device.kind != WorkKind.COMMUNICATION
    streams, index = np.unique(device.stream, return_inverse=True)
    seconds = (device.end - device.start) * (device.kind == WorkKind.KERNEL) + 1e-15 * computes
    main: Mask = computes & (device.stream == streams[np.bincount(index, seconds).argmax()])
    return main


def _device_seconds(marks: Marks, launched: Floats) -> tuple[Floats, Floats]:
    """Return how long each piece of work held the device, and the long gap before it that nothing explains.

    A piece holds the device from when it could have started, so the gap between back-to-back kernels is part of it.
    """
    device = marks.rank.device
    seconds, unexplained = np.zeros(len(device)), np.zeros(len(device))
    computes = device.kind != WorkKind.COMMUNICATION
    if not computes.any():
        return seconds, unexplained
    main = on_main_stream(device)
    start, end, launch = device.start[main], device.end[main], launched[main]
    free = np.append(start[0], np.maximum.accumulate(end)[:-1])

    idle = launch > free
    latency = float(np.median((start - launch)[idle])) if idle.any() else 0.0
    other = latest(np.append(device.end[~main], in_flight(marks, on_host=True)[1]), start + CLOCK_S)
    awaited = np.where(start - other < np.maximum(WAKE_S, 0.05 * (start - free)), other, -np.inf)
    ready = np.maximum(free, np.minimum(start, np.maximum(launch + latency, awaited)))
    seconds[main] = np.maximum(end - ready, 0)
    unexplained[main] = np.where(start - ready > WAKE_S, start - ready, 0)

    side = computes & ~main
    side_end = device.end[side]
    side_start = np.minimum(
        np.maximum(device.start[side], np.append(-np.inf, np.maximum.accumulate(side_end))[:-1]), side_end
    )
    beside = union(ready, end) | union(*in_flight(marks, on_host=False))
    # A side stream's copy that hid behind a collective costs nothing; its kernels there are still compute.
    hidden = np.where(
        device.kind[side] == WorkKind.KERNEL,
        union(ready, end).within(side_start, side_end),
        beside.within(side_start, side_end),
    )
    seconds[side] = side_end - side_start - hidden
    return seconds, unexplained


def _blocking(rank: RankTrace, launched: Floats) -> _Host:
    """Find where the host stood in the runtime, waiting for the device or for room in its queue."""
    host, device = rank.host, rank.device
    runtime = host.kind == HostKind.RUNTIME
    launching = np.isin(host.thread, host.thread[device.launch[device.launch >= 0]])
    may_wait = rank.spans(_MAY_WAIT)
    calls = np.flatnonzero(runtime & launching & (may_wait | rank.spans(_ENQUEUES)))
    start, end, may_wait = host.start[calls], host.end[calls], may_wait[calls]
    own = np.full(len(host) + 1, -1)
    own[device.launch] = np.arange(len(device))
    own = own[calls]

    computes = device.kind != WorkKind.COMMUNICATION
    order = np.flatnonzero(computes)[np.argsort(launched[computes], kind="stable")]
    before = np.searchsorted(launched[order], start)
    backlog_end = np.append(-np.inf, np.maximum.accumulate(device.end[order]))[before]
    depth = before - np.searchsorted(np.sort(device.end[order]), start)

    usual, long = np.zeros(len(calls)), end - start > LONG_CALL_S
    for name in np.unique(host.name[calls]):
        same = host.name[calls] == name
        unhindered = same & (depth < DEEP_QUEUE)
        lengths = (end - start)[unhindered if unhindered.sum() >= 10 else same]
        usual[same] = min(LONG_CALL_S, np.quantile(lengths, 0.5 if unhindered.sum() >= 10 else 0.25))

    finish = np.maximum(latest(device.end, end + CLOCK_S), np.minimum(at(device.end, own, -np.inf), end))
    drained = backlog_end <= end + np.where(long, NEARLY_DRAINED * (end - start), CLOCK_S)
    pageable = at(rank.named(".*Pageable")[device.name], own, False)
    crosses = (own < 0) | np.isin(at(device.kind, own), [WorkKind.COPY_TO_DEVICE, WorkKind.COPY_TO_HOST])
    waited = long & (finish > start + LONG_CALL_S) & (end - finish < np.maximum(WAKE_S, 0.1 * (end - start)))
    syncs = may_wait & crosses & drained & (rank.spans(_ALWAYS_WAITS)[calls] | pageable | waited)
    held = np.where(may_wait, long & ~drained, False) | ((depth >= DEEP_QUEUE) & (end - start > 2 * usual))
    # What the host did while the other streams finished is hidden by the synchronisation, so it is taken out too.
    synced = np.maximum(np.minimum(finish, end), backlog_end)
    blocked = union(np.where(syncs, start, start + usual), np.where(syncs, synced, np.where(held, end, -np.inf)))

    syncing_work = np.zeros(len(device), bool)
    syncing_work[own[syncs & (own >= 0)]] = True
    return _Host(blocked, calls[syncs & (own < 0)], syncing_work)
