"""The rule that picks one option for several workloads, each of which counts equally.

With prices, the lowest cost for the same training wins, and in a tie the faster option. Without, the option whose
worst workload is nearest to its best time wins; among networks, the slowest that comes within NEAR_BEST of that.
"""

from dataclasses import dataclass

import numpy as np

from traincast.network.traffic import Floats

TIE = 0.01  # figures that are this close are called equal
NEAR_BEST = 0.05  # a network this close to the best one's speed is as good


@dataclass(frozen=True, eq=False)
class Rule:
    """Its methods take `seconds` for the same work by option and workload, after any axes of draws."""

    per_hour: Floats | None = None  # prices, by option and workload
    grades: Floats | None = None  # by option, where all are networks: higher is faster

    @property
    def tolerance(self) -> float:
        return NEAR_BEST if self.per_hour is None and self.grades is not None else TIE

    def for_workload(self, at: int) -> "Rule":
        return self if self.per_hour is None else Rule(self.per_hour[:, [at]])

    def regrets(self, seconds: Floats) -> Floats:
        """Return each option's cost, or time, over the best option's."""
        if self.per_hour is None:
            scores = (seconds / seconds.min(axis=-2, keepdims=True)).max(axis=-1)
        else:
            scores = geometric_mean(seconds * self.per_hour)
        return np.asarray(scores / scores.min(axis=-1, keepdims=True))

    def wins(self, seconds: Floats) -> np.typing.NDArray[np.bool_]:
        """Return whether each option is the best, or as good."""
        return self.regrets(seconds) <= 1 + self.tolerance

    def pick(self, seconds: Floats, holder: int | None = None) -> int:
        """Return the winner. A `holder` keeps its place in a tie, unless a slower network would do."""
        regrets = self.regrets(seconds)
        if holder is not None and self.grades is None and self.wins(seconds)[holder]:
            return holder
        if self.per_hour is not None:
            order = geometric_mean(seconds)
        else:
            order = regrets if self.grades is None else self.grades
        return int(min(np.flatnonzero(self.wins(seconds)), key=lambda at: (order[at], regrets[at])))


def geometric_mean(values: Floats) -> Floats:
    """Return it along the last axis."""
    return np.asarray(np.exp(np.log(values).mean(axis=-1)))
