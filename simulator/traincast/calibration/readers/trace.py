"""The collectives of a multi-rank trace. A rank's time includes its wait for the others; the shortest is the transfer.

Collectives that overlap, as gloo's do, share the links, so they count as one of their summed size.
Those of a part of the ranks are left out. A training step also slows its collectives, which a benchmark does not.
"""

from collections.abc import Iterator
from statistics import median

from traincast.calibration.evidence import Evidence, RunSetup, SizeSweep
from traincast.config.choices import LibraryName
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.traces.trace import Collective, Trace


def from_trace(trace: Trace) -> Evidence:
    """Raises InputError if the trace has one rank, or its ranks' collectives do not match."""
    source = str(trace.path)
    if len(trace.ranks) < 2:
        cause = "one rank's trace cannot tell a transfer from the wait for other ranks"
        raise InputError(f"{source}: {cause}; give a folder with every rank's file, or run traincast bench")
    ranks = [[each for each in rank.collectives if each.group_size in (None, trace.world_size)] for rank in trace.ranks]
    if len({tuple(each.operation for each in rank) for rank in ranks}) > 1:
        raise InputError(f"{source}: its ranks recorded different collectives; record the same steps on each")
    seconds: dict[Operation, dict[int, list[float]]] = {}
    for burst in _bursts(ranks):
        parts = ranks[0][burst]
        operation = parts[0].operation
        if operation in ("barrier", "other") or any(part.operation != operation or not part.bytes for part in parts):
            continue
        spans = (max(each.end for each in rank[burst]) - min(each.start for each in rank[burst]) for rank in ranks)
        if (shortest := min(spans)) > 0:
            size = sum(part.bytes or 0 for part in parts)
            seconds.setdefault(operation, {}).setdefault(size, []).append(shortest)
    first = trace.ranks[0]
    library: LibraryName = "gloo" if trace.backend == "gloo" or first.device_name == "cpu" else "nccl"
    per_node = first.facts.local_world_size if first.facts else None
    sweeps = tuple(
        SizeSweep(
            source,
            library,
            operation,
            tuple((size, median(times)) for size, times in sorted(by_size.items())),
            trace.world_size,
            per_node,
            first.device_name,
            RunSetup("tcp" if library == "gloo" else None),
        )
        for operation, by_size in seconds.items()
    )
    if not sweeps:
        raise InputError(f"{source}: holds no collective of known size; record with shapes, or run traincast bench")
    partial = f"{source}: holds {len(ranks)} of {trace.world_size} ranks, so its times may include waiting."
    return Evidence(sweeps, (), (partial,) * (len(ranks) < trace.world_size))


def _bursts(ranks: list[list[Collective]]) -> Iterator[slice]:
    """Yield the runs of collectives that overlap one another on every rank."""
    first, ends = 0, [0.0] * len(ranks)
    for at, parts in enumerate(zip(*ranks, strict=True)):
        if at and any(part.start >= end for part, end in zip(parts, ends, strict=True)):
            yield slice(first, at)
            first = at
        ends = [part.end if first == at else max(end, part.end) for part, end in zip(parts, ends, strict=True)]
    if ranks[0]:
        yield slice(first, len(ranks[0]))
