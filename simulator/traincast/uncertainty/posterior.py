"""Seeded draws of the unknowns, before or after a fit to measured runs, and what they say of one job."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from statistics import NormalDist

import numpy as np

from traincast.engine.program import Program
from traincast.engine.scale_factors import NOMINAL, ScaleFactors
from traincast.engine.simulate import simulate
from traincast.network.traffic import Floats
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.factors import LatentFactor, Scales, basis_of, latent_factors, residuals_of, scales_of
from traincast.uncertainty.priors import NEW_FACTOR_WIDENING, NEW_RESIDUAL_WIDENING, PRIORS, RESIDUAL_TAILS, Priors
from traincast.uncertainty.response import Response, slower_transfers
from traincast.workloads.workload import Basis

DRAWS = 1024
AGREEMENT = 0.03  # a measured run that the prediction misses by more than this is named
# However well a workload's compute was thought to be known, a measured throughput may say that it is this far off.
LEAST_COMPUTE_SPREAD = 0.1
# Added to the residual of each run, so that two runs that the model cannot tell apart can still differ.
LEAST_RESIDUAL = 0.003


@cache
def _normal_quantiles() -> Floats:
    return np.array([NormalDist().inv_cdf((at + 0.5) / DRAWS) for at in range(DRAWS)])


@lru_cache(maxsize=1024)
def normal_draws(key: str) -> Floats:
    """Return evenly spaced draws of a standard normal variable, in an order that depends on its key alone."""
    return np.random.default_rng(zlib.crc32(key.encode(errors="replace"))).permutation(_normal_quantiles())


@cache
def chi_square_draws(freedom: float) -> Floats:
    return np.random.default_rng(0).chisquare(freedom, DRAWS)


def open_factors(job: Job, priors: Priors) -> list[LatentFactor]:
    """Return the latent factors of a job whose workload was timed."""
    first, *others = latent_factors(job, priors)
    spread = max(first.slow, LEAST_COMPUTE_SPREAD)
    return [first._replace(fast=spread, slow=spread), *others]


def residual_scales(response: Response, priors: Priors, lost_share: float) -> dict[str, float]:
    run = response.run_key
    scales = {key: scale for key, (_, scale) in residuals_of(response.job, priors, run, lost_share).items()}
    return scales | {f"{run} itself": LEAST_RESIDUAL}


@dataclass(frozen=True, eq=False)
class Posterior:
    """What measured runs leave of the priors. With none, it is the priors."""

    priors: Priors = PRIORS
    draws: Mapping[str, Floats] = field(default_factory=dict)  # of the unknowns that the runs depend on
    central: Mapping[str, float] = field(default_factory=dict)  # their values in the central prediction
    # In each draw, how many times larger than usual this series' residuals are.
    roughness: Floats = field(default_factory=lambda: np.sqrt(RESIDUAL_TAILS / chi_square_draws(RESIDUAL_TAILS)))
    measured: frozenset[str] = frozenset()  # the `parts_of` those runs
    lost_shares: Mapping[str, float] = field(default_factory=dict)  # by run
    distrusted: Mapping[int, str] = field(default_factory=dict)  # the places of runs that were left out, and why

    def __call__(self, job: Job, program: Program | None = None) -> "Uncertainty":
        """Return what is known of a job. Passing its program saves building it again."""
        factors = latent_factors(job, self.priors)
        if factors[0].key in self.draws:
            factors = open_factors(job, self.priors)
        basis = basis_of(job, self.measured)
        if not self.central:
            return Uncertainty(job, self, tuple(factors), basis)
        response = Response(job, program or build_program(job))
        figures, scales = self.central_scales(factors)
        step_s = simulate(response.program, figures).step_s
        explained_s = step_s + response.unhidden_s(scales, step_s)
        residuals = self.residual_scales(response, figures.compute, explained_s)
        unexplained = np.exp(sum(scale * self.central.get(key, 0.0) for key, scale in residuals.items()))
        wanted_s = float(explained_s * unexplained)
        centre = _stretched(figures, response.program, wanted_s / step_s)
        if abs(wanted_s / step_s - 1) > 0.1:  # fixed times and a library's own limits do not stretch
            centre = _stretched(centre, response.program, wanted_s / simulate(response.program, centre).step_s)
        return Uncertainty(job, self, tuple(factors), basis, centre)

    def objection(self, place: int, ratio: float) -> str | None:
        """Return why the prediction misses the run at this place, which it puts at `ratio` times its throughput."""
        if place not in self.distrusted and abs(ratio - 1) > AGREEMENT:
            return f"cannot be followed: the model gives {ratio:.3g} times as much, so distrust the intervals"
        return self.distrusted.get(place)

    def central_scales(self, factors: list[LatentFactor]) -> tuple[ScaleFactors, Scales]:
        scales = scales_of(factors, lambda one: np.array([self.central.get(one.key, 0.0)]))
        return ScaleFactors(**{name: float(one[0]) for name, one in scales.items() if name != "overlap"}), scales

    def residual_scales(self, response: Response, compute: float, step_s: float) -> dict[str, float]:
        lost_share = self.lost_shares.get(response.run_key, response.lost_share(compute, step_s))
        return residual_scales(response, self.priors, lost_share)

    def factor_draws(self, factor: LatentFactor) -> Floats:
        if factor.key in self.draws:
            return self.draws[factor.key]
        return normal_draws(factor.key) * NEW_FACTOR_WIDENING if factor.figure else normal_draws(factor.key)

    def residual_draws(self, key: str) -> Floats:
        return self.draws[key] if key in self.draws else normal_draws(key) * self.roughness * NEW_RESIDUAL_WIDENING


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """One job's unknowns."""

    job: Job
    posterior: Posterior
    factors: tuple[LatentFactor, ...]
    basis: Basis
    centre: ScaleFactors = NOMINAL  # under which the engine gives the central prediction

    @cached_property
    def draws(self) -> Scales:
        return scales_of(self.factors, self.posterior.factor_draws)


_PRIOR = Posterior()


def prior(job: Job, program: Program | None = None) -> Uncertainty:
    """Return what is known of a job when none of its throughputs is."""
    return _PRIOR(job, program)


def _stretched(scales: ScaleFactors, program: Program, times: float) -> ScaleFactors:
    """Return factors that make a step so many times longer. Where it can, that leaves one device alone as it is."""
    scales = slower_transfers(scales, times)
    overhead = (1 + program.bookkeeping * scales.bookkeeping) * times - 1
    if not program.bookkeeping:
        return replace(scales, compute=scales.compute * times)
    compute = scales.compute * min(1.0, 1 + overhead)
    return replace(scales, compute=compute, bookkeeping=max(0.0, overhead) / program.bookkeeping)
