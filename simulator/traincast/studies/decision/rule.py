"""The rule that picks one option for several workloads, each of which counts equally.

With prices, the lowest cost for the same training wins. A tie goes to the lower price, unless another is clearly faster
or there is a deadline. Without prices, the option whose worst workload is nearest to its best time wins; among
networks, the slowest that comes within NEAR_BEST of that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traincast.network.traffic import Floats
from traincast.predict.request import Row

TIE = 0.01  # figures that are this close are called equal
NEAR_BEST = 0.05  # a network this close to the best one's speed is as good
_FREE = 1e-12  # stands for a price of zero, so that free options are told apart by their speed


@dataclass(frozen=True, eq=False)
class Rule:
    """Its methods take `seconds` for the same work by option and workload, after any axes of draws."""

    per_hour: Floats | None = None  # prices, by option and workload
    grades: Floats | None = None  # by option, where all are networks: higher is faster
    outlay: Floats | None = None  # by option, where all are bought
    hurried: bool = False  # whether there is a deadline

    @property
    def tolerance(self) -> float:
        return NEAR_BEST if self.per_hour is None and self.grades is not None else TIE

    @property
    def prices(self) -> Floats | None:
        """Return what each option costs to buy, or for an hour."""
        return self.outlay if self.outlay is not None or self.per_hour is None else self.per_hour[:, 0]

    def for_workload(self, at: int) -> "Rule":
        return self if self.per_hour is None else replace(self, per_hour=self.per_hour[:, [at]])

    def regrets(self, seconds: Floats) -> Floats:
        """Return each option's cost, or time, over the best option's."""
        if self.per_hour is None:
            scores = (seconds / seconds.min(axis=-2, keepdims=True)).max(axis=-1)
        else:
            scores = geometric_mean(seconds * np.maximum(self.per_hour, _FREE))
        return np.asarray(scores / scores.min(axis=-1, keepdims=True))

    def wins(self, seconds: Floats) -> np.typing.NDArray[np.bool_]:
        """Return whether each option is the best, or as good."""
        return self.regrets(seconds) <= 1 + self.tolerance

    def pick(self, seconds: Floats, holder: int | None = None) -> int:
        """Return the winner. A `holder` keeps its place in a tie, unless a slower network would do."""
        regrets = self.regrets(seconds)
        if holder is not None and self.grades is None and self.wins(seconds)[holder]:
            return holder
        tied, times = np.flatnonzero(self.wins(seconds)), geometric_mean(seconds)
        if (prices := self.prices) is None:
            order = regrets if self.grades is None else self.grades
            return int(min(tied, key=lambda at: (order[at], regrets[at])))
        fast = tied[times[tied] <= times[tied].min() * (1 if self.hurried else 1 + NEAR_BEST)]
        return int(min(fast, key=lambda at: (prices[at], times[at])))


def priced_rule(rows: Sequence[Sequence[Row]], *, hurried: bool = False) -> Rule:
    """Return the rule for rows, by option and workload, that all have a cost."""
    outlay = np.array([own[0].get("purchase_cost") for own in rows], dtype=float)
    per_hour = np.array([[row["cost_per_hour"] for row in own] for own in rows], dtype=float)
    return Rule(per_hour, outlay=outlay if (outlay > 0).all() else None, hurried=hurried)


def geometric_mean(values: Floats) -> Floats:
    """Return it along the last axis."""
    return np.asarray(np.exp(np.log(values).mean(axis=-1)))
