"""A timeline's operations as a workload holds them: named, classed, and with their FLOPs and bytes where known."""

import re
from collections import Counter
from functools import cache

import numpy as np

from traincast.config.choices import Precision
from traincast.devices.op import Op
from traincast.devices.roofline import ARITHMETIC
from traincast.traces.trace import RankTrace
from traincast.workloads.from_trace.marks import Marks
from traincast.workloads.from_trace.operator_costs import Cost, cost_of, kind_of
from traincast.workloads.from_trace.timeline import HOST, TracedTimeline

MAX_NAME = 80  # characters; a kernel's template arguments run to thousands

_PRECISIONS: tuple[tuple[Precision, str], ...] = (
    ("bf16", r"bf16|bfloat16|nvjet_t"),
    ("fp16", r"fp?16|half|h884|h1688|h16816|hgemm|nvjet_h"),
    ("tf32", r"tf32|s1688gemm"),
)
MAIN_KERNEL = 0.8  # of an operator's time: such a kernel has the operator's shape


def build_ops(timeline: TracedTimeline) -> tuple[Op, ...]:
    """Return the operations. An operator that launched several kernels shares its cost among them by their times."""
    marks, rank = timeline.marks, timeline.marks.rank
    parameters = _parameter_shapes(marks)

    @cache
    def cost(name: str, inputs: int) -> Cost | None:
        given = rank.inputs[inputs]
        return cost_of(name, given.shapes, given.dtypes, given.scalars, parameters)

    _, group, counts = np.unique(timeline.operator, return_inverse=True, return_counts=True)
    totals = np.bincount(group, timeline.seconds)[group]
    shares = np.where(totals > 0, timeline.seconds / np.maximum(totals, 1e-30), 1 / counts[group])
    phases = marks.phases(timeline.step, timeline.issued)
    ops = []
    for index, (operator, kernel) in enumerate(timeline.signature):
        span, share = timeline.operator[index], float(shares[index])
        known = cost(operator, int(rank.host.inputs[span])) if operator and rank.host.inputs[span] >= 0 else None
        ops.append(
            Op(
                (operator or kernel.removeprefix("void ") or HOST)[:MAX_NAME],
                phases[index],
                kind_of(operator, kernel) if operator or kernel else "host",
                _rounded(timeline.seconds[index]),
                _rounded(timeline.launch_s[index]),
                bool(timeline.sync[index]),
                known.flops * share if known else None,
                known.bytes * share if known else None,
                known.fixed_bytes * share if known else 0.0,
                known.shape if known and share >= MAIN_KERNEL else None,
            )
        )
    return tuple(ops)


def _rounded(seconds: float) -> float:
    """To the nanosecond, which is all that a trace resolves."""
    return max(0.0, round(float(seconds), 9))


def _parameter_shapes(marks: Marks) -> frozenset[tuple[int, ...]]:
    if marks.rank.facts and marks.rank.facts.parameters:
        return frozenset(parameter.shape for parameter in marks.rank.facts.parameters)
    return frozenset(shape for span in marks.accumulations for shape in marks.rank.inputs_of(span).shapes[:1])


def precision_of(timeline: TracedTimeline, ops: tuple[Op, ...]) -> Precision:
    """Return the precision in which most of the time of convolutions and matrix products was spent."""
    rank = timeline.marks.rank
    seconds: Counter[Precision] = Counter()
    for op, span, (_, kernel) in zip(ops, timeline.operator.tolist(), timeline.signature, strict=True):
        if op.kind in ARITHMETIC:
            text = " ".join([kernel[:400], *rank.inputs_of(span).dtypes[:2]]).lower()
            found = next((name for name, pattern in _PRECISIONS if re.search(pattern, text)), None)
            seconds[found or "fp32"] += round(op.seconds * 1e9)
    # Kernels that name no type are common beside those of a lower precision, but not the other way round.
    lower = [name for name, _ in seconds.most_common() if name != "fp32" and seconds[name] > 0.2 * seconds.total()]
    return lower[0] if lower else "fp32"


def image_batch(rank: RankTrace, timeline: TracedTimeline, ops: tuple[Op, ...]) -> tuple[int, int] | None:
    """Return the images in a pass and their side, where the first layer is a convolution with recorded shapes."""
    first = next((index for index, op in enumerate(ops) if op.kind in (*ARITHMETIC, "embedding")), None)
    if first is None or ops[first].kind != "conv":
        return None
    match rank.inputs_of(int(timeline.operator[first])).shapes[:1]:
        case ((int(images), 1 | 3, int(height), int(width)),) if (
            min(images, height) > 0 and max(images, height) < 2**20
        ):
            return (images, height) if height == width else (images, 0)
    return None
