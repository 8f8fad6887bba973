"""The traced step rerun on the engine, each collective taking the time that it took.

A replay checks the reader and the distilling. It predicts nothing: the network is not modelled, and the
profiler's overhead stays in.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from traincast.collectives.transfer import Phase, Transfer
from traincast.config.settings import Settings
from traincast.engine.simulate import simulate
from traincast.predict.given_network import job_with
from traincast.strategies.build import build_program
from traincast.traces.trace import RankTrace, Trace
from traincast.workloads.from_trace.delays import held_up_backward, start_delays
from traincast.workloads.from_trace.gradients import as_buckets
from traincast.workloads.from_trace.ops import build_ops, precision_of
from traincast.workloads.from_trace.renumber import renumbered
from traincast.workloads.from_trace.roles import collectives_of
from traincast.workloads.from_trace.stalls import with_gaps_apart
from traincast.workloads.from_trace.steady_step import MAX_RANKS, how_traced, steady_step, with_fetch
from traincast.workloads.from_trace.timeline import TracedTimeline
from traincast.workloads.workload import UNNAMED_GPU, Exchange, Provenance, Workload


@dataclass(frozen=True)
class Recording:
    """One rank's step. Its gradients are DDP's traced buckets; every other collective is an exchange."""

    workload: Workload  # sizes that were not recorded are placeholders
    gradient_s: tuple[float, ...]  # how long the all-reduce of each gradient took
    exchange_s: tuple[float, ...]
    gradient_delay_s: tuple[float, ...]  # how long after it could have each one started
    exchange_delay_s: tuple[float, ...]

    @property
    def takes_time(self) -> bool:
        return any(op.seconds or op.launch_s for op in self.workload.ops)


def replayed_step(recorded: Sequence[Recording]) -> float | None:
    """Return the simulated step, the median over the ranks, to compare with `trace.step_s`; None with no steps."""
    return float(np.median([rerun(recording) for recording in recorded])) if recorded else None


def rerun(recording: Recording) -> float:
    """Return the steady step of one recording. Waiting for other ranks is in its times, so there is no jitter."""
    workload = recording.workload
    places = [exchange.issued_after for exchange in workload.exchanges] + [g.ready_after for g in workload.gradients]
    taken = np.add(recording.exchange_s + recording.gradient_s, recording.exchange_delay_s + recording.gradient_delay_s)
    seconds = iter(taken[np.argsort(places, kind="stable")].tolist())
    slowdown = (workload.traced.overlap_slowdown or 1) - 1

    def as_traced(operation: str, size: float) -> Transfer:
        """The builder asks for a step's collectives in the order that they are issued."""
        return Transfer(operation, size, "as traced", (Phase(0.0, (), fixed_s=next(seconds)),), slowdown)

    job = job_with(workload, Settings(strategy="ddp", jitter=0, bookkeeping=0), 2, as_traced)
    return simulate(build_program(job)).step_s


def recordings(trace: Trace) -> list[Recording]:
    """Return a recording for each rank that has steps, or for an even sample of them."""
    ranks = [rank for rank in trace.ranks if rank.steps and not rank.lacks_kernels]
    found = (_recording(trace, rank) for rank in ranks[:: max(1, -(-len(ranks) // MAX_RANKS))])
    return [recording for recording in found if recording.takes_time]


def _recording(trace: Trace, rank: RankTrace) -> Recording:
    steady = steady_step([rank], profiled=True)
    timeline = with_fetch(steady.timeline, steady.fetch_s)
    alike = [times for times in map(_times, steady.sources) if len(times) == len(steady.collectives)]
    buckets, bucket_times, exchanges, exchange_times = [], [], [], []
    for use, times in zip(steady.collectives, np.mean(alike, axis=0).tolist(), strict=True):
        collective, is_bucket = use.collective, use.role == "gradients" and timeline.marks.ddp
        overlaps = is_bucket and not held_up_backward(timeline, collective)
        if is_bucket:  # one that backward waited for keeps its copies here, and its time as an exchange
            buckets.append(collective)
            bucket_times.append(times if overlaps else (0.0, 0.0))
        if not overlaps:
            exchanges.append(Exchange(use.operation, collective.bytes or 0, *timeline.place(collective)))
            exchange_times.append(times)
    ops = build_ops(timeline)
    workload = Workload(
        name=f"rank {rank.rank}",
        device=(rank.device_name or UNNAMED_GPU) if len(rank.device) else "cpu",
        ops=ops,
        gradients=tuple(replace(bucket, bytes=bucket.bytes or 1) for bucket in as_buckets(timeline, buckets)),
        provenance=Provenance("measured", f"Replay of {trace.path.name}."),
        gradients_are_buckets=True,
        exchanges=tuple(exchanges),
        input=steady.input,
        precision=rank.facts.precision if rank.facts else precision_of(timeline, ops),
        traced=replace(how_traced(trace, steady, timeline), ranks=1),  # or a shard's update would be made whole
    )
    (gradient_s, gradient_delay_s), (exchange_s, exchange_delay_s) = (
        map(tuple, np.reshape(times, (-1, 2)).T.tolist()) for times in (bucket_times, exchange_times)
    )
    workload = renumbered(workload, with_gaps_apart(ops, timeline))
    return Recording(workload, gradient_s, exchange_s, gradient_delay_s, exchange_delay_s)


def _times(timeline: TracedTimeline) -> list[tuple[float, float]]:
    """Return each collective's length and its delay, as on one stream: time shared with an earlier one counts once."""
    uses = collectives_of(timeline.marks, timeline.step)
    collectives = [use.collective for use in uses]
    starts = [timeline.marks.issued(c) if c.work < 0 and c.end > c.start else c.start for c in collectives]
    seconds, free = [0.0] * len(collectives), -np.inf
    for index in np.argsort(starts, kind="stable"):
        seconds[index] = max(0.0, collectives[index].end - max(starts[index], free))
        free = max(free, collectives[index].end)
    return list(zip(seconds, start_delays(timeline, uses), strict=True))
