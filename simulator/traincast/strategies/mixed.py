"""A job on several kinds of node: a part for each run of like nodes, with its own GPU's times and its share of work.

By default all take equal work. With `balance_work`, a pipeline's faster stages take more layers; without a pipeline,
faster replicas take more micro-batches, or larger ones where all must pass through the same collectives.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from traincast.config.resolve import JobConfig
from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.network.topology import Node
from traincast.network.traffic import Floats, Ints
from traincast.strategies.allocation import RankSpan
from traincast.strategies.chunks import block_seconds, cuts_of
from traincast.strategies.jitter import alone_s
from traincast.strategies.job import Job
from traincast.workloads.workload import Workload

Pricing = Callable[[Node, JobConfig], tuple[Workload, Device | None]]
MOST_GROWTH = 64  # times the slowest replica's samples

# A part, with so many samples or micro-batches for each of its replicas.
_Sized = Callable[[Job, int], Job]


def with_parts(job: Job, priced: Pricing) -> Job:
    """Return the job with its parts. `priced` gives its workload on a kind of node. Raises InputError."""

    def part_on(span: RankSpan, config: JobConfig) -> Job:
        workload, device = priced(span.group.kind.node, config)
        return replace(job, workload=workload, config=config, span=span, device=device)

    @cache
    def with_passes(part: Job, count: int) -> Job:
        return replace(part, config=_changed(job.config, accumulation=count))

    @cache
    def with_batch(part: Job, batch: int) -> Job:
        assert part.span
        return part_on(part.span, _changed(job.config, batch=batch))

    parts = [part_on(span, job.config) for span in job.allocation.spans]
    usual_s = alone_s(job)
    job = replace(job, mean_speed=sum(part.own_ranks * usual_s / pace_s(part) for part in parts) / job.ranks)
    if job.pipeline.stages > 1:
        whole = replace(job, cuts=_cuts(job, parts))
        return replace(whole, parts=tuple(replace(part, cuts=whole.cuts, whole=whole) for part in parts))
    if job.config.balance_work and len(parts) > 1 and all(part.replicas for part in parts):
        ways: list[tuple[_Sized, int]] = [] if _in_lockstep(job) else [(with_passes, job.config.accumulation)]
        ways += [(with_batch, job.workload.batch)] if job.workload.batch else []
        parts = _balanced(parts, ways, may_grow=not job.config.global_batch)
    return replace(job, parts=tuple(parts))


def _changed(config: JobConfig, **changes: int) -> JobConfig:
    changed = config.changed(**changes)
    changed.origins.update(config.origins)
    return changed


def pace_s(part: Job) -> float:
    """Return about how long a part computes in a step."""
    return alone_s(part) * part.slowdown


def _cuts(job: Job, parts: list[Job]) -> tuple[int, ...]:
    """Return the first block of each chunk after the first. A stage is as fast as its slowest GPUs."""
    slowest = [max((part for part in parts if stage in part.stages), key=pace_s) for stage in job.stages]
    owners = [chunk.stage for chunk in job.chunks]
    if not job.config.balance_work or len(set(map(pace_s, slowest))) == 1:
        return tuple(cuts_of(job.workload, len(owners), job.config))
    cuts = cuts_of(job.workload, len(owners), job.config, [1 / pace_s(slowest[stage]) for stage in owners])
    clocks = {part: part.slowdown * np.cumsum([0.0, *block_seconds(part.workload)]) for part in set(slowest)}
    edges = np.array([0, *cuts, len(job.workload.blocks)])
    return tuple(
        _evened(edges, np.array(owners), np.array([clocks[slowest[stage]] for stage in owners]))[1:-1].tolist()
    )


def _evened(edges: Ints, owners: Ints, clocks: Floats) -> Ints:
    """Move single blocks from the slowest stage's chunks to others, for as long as that shortens the slowest stages.

    Chunk i holds the blocks from `edges[i]` to `edges[i + 1]`, and `clocks[i]` sums their times on its GPUs.
    """
    chunks, places = np.arange(len(owners)), np.arange(len(edges))
    holds = owners[:, None] == np.arange(owners.max() + 1)
    while True:
        busiest = ((clocks[chunks, edges[1:]] - clocks[chunks, edges[:-1]]) @ holds).argmax()
        givers = chunks[(owners == busiest) & (np.diff(edges) > 1)]
        moves = (places > chunks[:, None]).astype(int) - (places > givers[:, None, None])
        trials = np.concatenate([edges[None], edges + moves.reshape(-1, len(edges))])
        chunk_s = clocks[chunks, trials[:, 1:]] - clocks[chunks, trials[:, :-1]]
        # The slowest stage counts first, then the next slowest; and last, that chunks are alike.
        stage_s = np.sort(np.round(chunk_s @ holds, 9), axis=1)
        if not (best := np.lexsort([np.round((chunk_s**2).sum(axis=1), 12), *stage_s.T])[0]):
            return edges
        edges = trials[best]


def _in_lockstep(job: Job) -> bool:
    """Tell whether every micro-batch has collectives that join the parts, so that all need equally many."""
    config = job.config
    strides = [job.mesh.stride(axis) for axis in {exchange.axis for exchange in job.workload.exchanges}]
    if config.strategy == "fsdp":
        for shards, replicas in job.shard_groups.values():
            if config.zero_stage == 3 or config.gather_each_pass or config.reduce_each_pass:
                strides.append(shards)
            if config.reduce_each_pass:
                strides.append(replicas)
    return not all(span.holds(stride) for span in job.allocation.spans for stride in strides)


def _balanced(parts: list[Job], ways: list[tuple[_Sized, int]], may_grow: bool) -> list[Job]:
    """Return the parts with the same samples shared out by speed; or if those are too few, more on the faster GPUs."""
    options = [parts]
    for sized, each in ways:
        with suppress(InputError):  # a trace may not be known at another batch
            options.append(_shared_out(parts, sized, each))
    best = min(options, key=_slowest_s)
    if best is parts and may_grow and ways:
        with suppress(InputError):
            return [_filled_up(part, *ways[0], _slowest_s(parts)) for part in parts]
    return best


def _slowest_s(parts: list[Job]) -> float:
    return max(map(pace_s, parts))


def _shared_out(parts: list[Job], sized: _Sized, each: int) -> list[Job]:
    """Return the sizes that end soonest. Where the total does not divide, some replicas of a part take one less."""
    total, speeds = each * sum(part.replicas for part in parts), {part: 1 / pace_s(part) for part in parts}
    together = sum(part.replicas * speed for part, speed in speeds.items())

    def completed(counts: dict[Job, int], among: list[Job]) -> dict[Job, int]:
        while sum(part.replicas * count for part, count in counts.items()) < total:
            counts[min(among, key=lambda part: pace_s(sized(part, counts[part] + 1)))] += 1
        return counts

    counts = completed({part: max(1, int(total * speed / together)) for part, speed in speeds.items()}, parts)
    while True:  # time is not quite in proportion to the batch, so the slowest may still hand some on
        best = [sized(part, count) for part, count in counts.items()]
        slowest = parts[max(range(len(parts)), key=lambda at: pace_s(best[at]))]
        if counts[slowest] == 1:
            return best
        counts = completed(counts | {slowest: counts[slowest] - 1}, [part for part in parts if part is not slowest])
        if _slowest_s([sized(part, count) for part, count in counts.items()]) >= _slowest_s(best):
            return best


def _filled_up(part: Job, sized: _Sized, each: int, limit_s: float) -> Job:
    count = each
    while count < MOST_GROWTH * each and pace_s(sized(part, count + 1)) <= limit_s:
        count += 1
    return sized(part, count) if count > each else part
