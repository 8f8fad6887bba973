"""How many nodes to take: the largest size that keeps an efficiency, and what that answer hangs on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from traincast.predict.request import Request, Row
from traincast.studies.decision.decide import much_faster
from traincast.studies.decision.unknowns import Unknown, dominant_unknown, draws_of

NEAR_MISS = 0.02  # of efficiency, under the floor


@dataclass(frozen=True, eq=False)
class Reach:
    """One workload and option, over the sizes that fit in memory."""

    rows: Sequence[Row]
    row: Row | None  # of the largest size that keeps the efficiency
    beyond: Row | None  # of the next size
    near_miss: Row | None  # of the largest size beyond that almost keeps it
    much_faster: Row | None  # of a larger size that costs only a little more
    chance: float | None = None  # that `row` really keeps it
    unknown: Unknown | None = None  # where the answer differs between its ends
    nodes_at_ends: tuple[int, ...] = ()

    @property
    def nodes(self) -> int:
        return int(self.row["nodes"]) if self.row else 0

    @property
    def open_range(self) -> tuple[int, int] | None:
        """The fewest and the most nodes that it may turn out to be, where an unknown decides between sizes."""
        sizes = [max(1, nodes) for nodes in (self.nodes, *self.nodes_at_ends)]
        return (min(sizes), max(sizes)) if self.unknown and len(set(sizes)) > 1 else None


def reach_of(curve: Sequence[tuple[Request, Row]], floor: float, *, with_chance: bool) -> Reach:
    """`curve` is in order of size. Only sizes whose interval holds the `floor` are simulated again."""
    rows = [row for _, row in curve]
    last = max((at for at, row in enumerate(rows) if row["efficiency"] >= floor), default=-1)
    row, beyond = rows[last] if last >= 0 else None, rows[last + 1 :]
    near = [one for one in beyond if one["efficiency"] >= floor - NEAR_MISS]
    sure = max((at for at, one in enumerate(rows) if one["low_efficiency"] >= floor), default=-1)
    open_sizes = [at for at in range(sure + 1, len(rows)) if rows[at]["high_efficiency"] >= floor]
    asked = {*open_sizes, last} if with_chance and row else set(open_sizes)
    draws = {at: draws_of(curve[at][0], rows[at]["step_s"]) for at in asked}
    efficiency = {at: rows[at]["efficiency"] * one.efficiency for at, one in draws.items()}
    chance = float((efficiency[last] >= floor).mean()) if last in efficiency else None
    unknown = dominant_unknown(efficiency[open_sizes[-1]], [draws[open_sizes[-1]]]) if open_sizes else None
    ends = []
    for factors in unknown.effects(np.array([efficiency[at] for at in open_sizes])) if unknown else ():
        kept = max(
            [sure, *(at for at, by in zip(open_sizes, factors, strict=True) if rows[at]["efficiency"] * by >= floor)]
        )
        ends.append(int(rows[kept]["nodes"]) if kept >= 0 else 0)
    return Reach(
        rows,
        row,
        beyond[0] if beyond else None,
        near[-1] if near else None,
        _much_faster(rows[last:]) if row else None,
        chance,
        unknown if len(set(ends)) > 1 else None,
        tuple(ends),
    )


def _much_faster(rows: Sequence[Row]) -> Row | None:
    if not all(row["cost_per_million_samples"] > 0 for row in rows):
        return None
    costs = np.array([[row["cost_per_million_samples"]] for row in rows])
    at = much_faster(costs / np.array([[row["cost_per_hour"]] for row in rows]), costs, 0)
    return None if at is None else rows[at]
