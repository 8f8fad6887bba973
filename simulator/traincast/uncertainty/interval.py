"""80% intervals. A step's comes from seeded draws of its unknowns, and at most two more runs of the engine."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from traincast.engine.program import Program
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import simulate
from traincast.network.traffic import Floats
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.factors import LatentFactor, logarithms, untried_network, widening_after_runs
from traincast.uncertainty.posterior import Uncertainty, normal_draws, prior
from traincast.uncertainty.priors import DEVIATIONS, REPEAT_SPREAD
from traincast.uncertainty.response import Response


@dataclass(frozen=True)
class Interval:
    """Factors on the central prediction."""

    step: tuple[float, float] = (1.0, 1.0)
    efficiency: tuple[float, float] = (1.0, 1.0)
    remedy: str = ""  # the one measurement that would narrow it most


def quantiles(draws: Floats, outside: float = 0.1) -> tuple[float, float]:
    """Return the ends of the middle 80% of the draws, or of what leaves this share `outside` each end."""
    ordered, at = np.sort(draws), round(outside * len(draws))
    return float(ordered[at]), float(ordered[-1 - at])


def interval_of(program: Program, uncertainty: Uncertainty, step_s: float) -> Interval:
    """`step_s` is the engine's step at the uncertainty's centre."""
    steps = _draws(program, uncertainty, step_s) / step_s
    lone = uncertainty.draws["compute"] / uncertainty.centre.compute
    (fast, slow), least = quantiles(steps), math.exp(DEVIATIONS * REPEAT_SPREAD)
    low, high = quantiles(lone / steps) if program.ranks > 1 else (1.0, 1.0)
    step = fast if fast <= 1 else 1 / least, max(slow, least)
    return Interval(step, (min(low, 1.0), max(high, 1.0)), main_factor(np.log(steps), uncertainty).remedy)


def step_draws(job: Job, uncertainty: Uncertainty | None = None) -> Floats:
    """Return a job's step in seconds in each draw. Draw i of any two jobs has the same value of each shared unknown."""
    program = build_program(job)
    uncertainty = uncertainty or prior(job)
    return _draws(program, uncertainty, simulate(program, uncertainty.centre).step_s)


def _draws(program: Program, uncertainty: Uncertainty, step_s: float) -> Floats:
    response, centre, posterior = Response(uncertainty.job, program), uncertainty.centre, uncertainty.posterior
    response.cover(centre, step_s, quantiles(response.ratio(uncertainty.draws), outside=0.07))
    residuals = posterior.residual_scales(response, centre.compute, step_s)
    unexplained = sum(scale * posterior.residual_draws(key) for key, scale in residuals.items())
    # A step that the line rate alone explains, as on a slow wire, leaves little room for surprises.
    lost_share = response.lost_share(centre.compute, step_s) * max(0.0, 1 - (response.floor_s / step_s) ** 2)
    if untried := untried_network(uncertainty.job, posterior.measured, lost_share):
        unexplained += logarithms([untried], normal_draws(untried.key)[:, None])[:, 0]
    steps = response.step_s(uncertainty.draws) * np.exp(unexplained + REPEAT_SPREAD * normal_draws("repeat"))
    times = widening_after_runs(uncertainty.job, posterior.measured)
    if times != 1 and response.run_key not in posterior.lost_shares:  # a measured run itself is known
        steps = step_s * (steps / step_s) ** times
    # No draw sends faster than the line rate, unless that rate or the model's size is itself a guess.
    return steps if uncertainty.job.guessed else np.maximum(steps, min(step_s, response.floor_s))


def transfer_extremes(program: Program, uncertainty: Uncertainty) -> list[ScaleFactors]:
    """Return the centre with transfers as fast, and as slow, against compute as the ends of the 80% interval have."""
    response = Response(uncertainty.job, program)
    return [response.at_ratio(uncertainty.centre, ratio) for ratio in quantiles(response.ratio(uncertainty.draws))]


def main_factor(values: Floats, *uncertainties: Uncertainty) -> LatentFactor:
    """Return the unknown that explains most of the variance of some draws, among those of the best remedy."""
    factors = {one.key: (one, each.posterior) for each in uncertainties for one in each.factors}.values()
    draws = np.array([posterior.factor_draws(one) for one, posterior in factors])
    explained = (draws @ (values - values.mean())) ** 2 / np.maximum(1e-12, draws.var(axis=1))
    by_remedy: dict[str, list[tuple[float, LatentFactor]]] = {}
    for share, (one, _) in zip(explained.tolist(), factors, strict=True):
        by_remedy.setdefault(one.remedy, []).append((share, one))
    return max(max(by_remedy.values(), key=lambda group: sum(share for share, _ in group)))[1]


def log_normal_interval(
    central: float, fast_spread: float, slow_spread: float, floor: float = 0.0
) -> tuple[float, float]:
    """Return the 80% interval of a time whose logarithm has these standard deviations below and above `central`.

    It never reaches below `floor`, a physical limit.
    """
    low = central * math.exp(-DEVIATIONS * fast_spread)
    return min(central, max(floor, low)), central * math.exp(DEVIATIONS * slow_spread)


def chance_below(limit: float, central: float, low: float, high: float) -> float:
    """Return the chance of a time below `limit`, taking each side of its 80% interval as log-normal."""
    spread = math.log(high / central if limit >= central else central / low) / DEVIATIONS
    return NormalDist().cdf(math.log(limit / central) / spread) if spread else float(limit >= central)
