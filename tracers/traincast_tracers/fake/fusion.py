"""What torch.compile does to a pass: neighbouring pointwise operations and reductions become one kernel.

A value that only such kernels read is never stored: backward computes it again from what is. The compiler's own
choice is a minimum cut, which this follows for norms, gates, activations and losses. Matrix products and attention
stay as they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from traincast_tracers.fake.calls import Access, Buffer, Call

REDUCES = 4  # a result so many times smaller than its input is cheaper to store than to compute again


def fused(calls: Sequence[Call]) -> list[Call]:
    """Return the calls with each run of fusable ones as one."""
    if not any(call.fusable for call in calls):
        return list(calls)
    runs = groupby(calls, lambda call: (call.row["backward"], call.row["block"]) if call.fusable else call)
    kernels = [list(run) for _, run in runs]
    sources = _unstored(kernels)
    merged = [_merged(kernel, sources) for kernel in kernels]
    last_read = {access.buffer: at for at, call in enumerate(merged) for access in call.reads}
    for at, kernel in enumerate(kernels):  # what a value is computed from must live until then
        for buffer in (each for call in kernel for each in call.freed):
            merged[max(at, last_read.get(buffer, at))].freed.append(buffer)
    kept = merged[:1]
    for call in merged[1:]:
        if call.fusable and not call.writes and not call.ready:  # all of it went into later kernels
            kept[-1].made = kept[-1].made + call.made
            kept[-1].freed += call.freed
        else:
            kept.append(call)
    return kept


def _unstored(kernels: list[list[Call]]) -> dict[Buffer, list[Access]]:
    """Return each buffer that is never stored, with the stored ones that it is computed from."""
    readers: defaultdict[Buffer, list[tuple[int, Call]]] = defaultdict(list)
    for at, kernel in enumerate(kernels):
        for call in kernel:
            for access in call.reads:
                readers[access.buffer].append((at, call))
    freed = {buffer for kernel in kernels for call in kernel for buffer in call.freed}
    sources: dict[Buffer, list[Access]] = {}
    for at, call in ((at, call) for at, kernel in enumerate(kernels) for call in kernel if call.fusable):
        largest = max((access.bytes for access in call.reads), default=0)
        for buffer in call.made:
            places = {place for place, one in readers[buffer] if one.differentiates == call.differentiates}
            is_cheap = buffer.bytes * REDUCES > largest and len(places) <= 1
            inlined = all(place == at or (is_cheap and _may_repeat(call, one)) for place, one in readers[buffer])
            if inlined and buffer in freed and not buffer.is_gradient:
                sources[buffer] = _distinct(_stored(call.reads, sources))
    return sources


def _may_repeat(maker: Call, reader: Call) -> bool:
    return reader.fusable and maker.row["block"] == reader.row["block"]


def _stored(accesses: list[Access], sources: dict[Buffer, list[Access]]) -> Iterator[Access]:
    for access in accesses:
        yield from sources.get(access.buffer, [access])


def _distinct(accesses: Iterator[Access]) -> list[Access]:
    """Several parts of one buffer may be read, but no more than all of it."""
    sizes: defaultdict[Buffer, int] = defaultdict(int)
    for buffer, size in accesses:
        sizes[buffer] = min(sizes[buffer] + size, max(buffer.bytes, size))
    return [Access(*item) for item in sizes.items()]


def _merged(kernel: list[Call], sources: dict[Buffer, list[Access]]) -> Call:
    if not kernel[0].fusable:
        return replace(kernel[0], freed=[])
    made = [buffer for call in kernel for buffer in call.made if buffer not in sources]
    reads = _stored([access for call in kernel for access in call.reads], sources)
    return replace(
        kernel[0],
        row=kernel[0].row | {"name": "inductor::fused", "shapes": [], "dtypes": [], "scalars": []},
        reads=_distinct(access for access in reads if access.buffer not in made),
        writes=_distinct(access for call in kernel for access in call.writes if access.buffer not in sources),
        made=made,
        freed=[],
        ready=[index for call in kernel for index in call.ready],
    )
