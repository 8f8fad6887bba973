"""Sizes near the one that was asked for which train much better: a batch that the GPUs share evenly, or fewer nodes."""

from collections.abc import Iterator
from math import ceil, gcd

from traincast.predict.case import Case
from traincast.studies.plan.search import SearchResult, search
from traincast.studies.sweeps.choices import Choices

NEAR = 1.25  # a batch or a count of nodes within this ratio is near
MUCH_BETTER = 1.1  # in a GPU's throughput
MOST_TRIED = 100_000
ROUND_PASSES = 16  # a batch is round if each GPU's samples divide this


def better_sizes(case: Case, found: SearchResult) -> Iterator[tuple[Case, Choices]]:
    """Yield each other size whose GPUs do much more, or whose fewer nodes are faster, with its best layout."""
    if case.topology.node_groups:  # a count of nodes does not say which kinds they are
        return
    for other, limit_s in _candidates(case, found):
        if best := search(other, scales=found.scales, limit_s=limit_s).best:
            yield other, best[0]


def _candidates(case: Case, found: SearchResult) -> Iterator[tuple[Case, float]]:
    """Yield sizes that may be better, each with the time for a sample that it must beat."""
    nodes, batch, devices = case.settings.nodes, case.settings.global_batch or 1, case.devices
    per_node, replicas = devices // nodes, gcd(batch, devices)
    for others, roundest in zip(_near(batch, replicas), (devices, devices * ROUND_PASSES), strict=True):
        other = max(others, key=lambda one: (gcd(one, devices), gcd(one, roundest)), default=batch)
        if gcd(other, devices) > replicas:
            yield case.changed(global_batch=other), found.sample_s / MUCH_BETTER
    for others in _near(nodes, 1):
        other = max(others, key=lambda one: gcd(batch, one * per_node), default=nodes)
        if gcd(batch, other * per_node) > replicas:
            ratio = nodes / other / MUCH_BETTER
            yield case.changed(nodes=other), found.sample_s * (max(1.0, ratio) if other < nodes else ratio)
    for fewer in sorted({nodes // 2, 1} - {0, nodes}, reverse=True):
        if found.least_s * nodes / fewer < found.sample_s:  # so much is lost to the links between nodes
            yield case.changed(nodes=fewer), found.sample_s


def _near(size: int, step: int) -> tuple[range, range]:
    """Return the smaller sizes and the larger ones, each from the nearest."""
    below, above = range(size - step, ceil(size / NEAR) - 1, -step), range(size + step, int(size * NEAR) + 1, step)
    return below[:MOST_TRIED], above[:MOST_TRIED]
