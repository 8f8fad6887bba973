"""Fits the unknowns behind a few related jobs to their measured throughputs.

SciPy finds the MAP estimate, and Metropolis steps from there give draws from the posterior: a link that never limited
a measured job is then known only to be fast enough. What the latent factors leave unexplained goes to the residuals, so
the prediction passes through each run, and a loss that grew with the ranks is carried on to larger jobs. A run is left
out only where the others contradict it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.optimize import least_squares

from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.network.traffic import Floats
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.factors import loadings_of, logarithms, parts_of, scales_from, scales_of
from traincast.uncertainty.posterior import (
    AGREEMENT,
    DRAWS,
    Posterior,
    chi_square_draws,
    normal_draws,
    open_factors,
    residual_scales,
)
from traincast.uncertainty.priors import PRIORS, RESIDUAL_TAILS, Priors
from traincast.uncertainty.response import Response

# A run is left out if that lowers chi-square by this much, and the others then miss it by this ratio. Both are choices.
CONTRADICTION, LEAST_CONTRADICTION = 16.0, 1.25

SUPERLINEAR = 1.25  # a GPU this many times as fast as in every smaller run of its job is questioned; a choice

_STARTS = 3
_NUDGE = 0.01
_METROPOLIS_STEPS = 30
_SUSPECTS = 3


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    response: Response
    step_s: float  # the median of its repeats

    @property
    def pass_s(self) -> float:
        """The step's time for each micro-batch, which linear scaling keeps, whether it is strong or weak."""
        return self.step_s / self.response.job.config.accumulation


def fit_uncertainty(points: Sequence[tuple[Job, float]], priors: Priors = PRIORS) -> Posterior:
    """Return what is known of any related job, given jobs and their measured samples/s. Raises InputError."""
    if not points:
        return Posterior(priors)
    repeats = measured_runs(points)
    distrusted = {
        at: f"differs from its repeats, whose median is {step_s / run.step_s:.3g} times as fast"
        for run, steps in repeats.items()
        for at, step_s in steps.items()
        if abs(step_s / run.step_s - 1) > AGREEMENT
    }
    runs = list(repeats)
    while questioned := _superlinear(runs):
        runs.remove(questioned[0])
        distrusted |= dict.fromkeys(repeats[questioned[0]], questioned[1])
    fit = ThroughputFit(runs, priors)
    while len(fit.runs) > 2 * len(runs) / 3 and (found := fit.without_contradiction()):
        fit, run, times = found
        cause = f"contradicts the other runs, which suggest {times:.3g} times its throughput, so it was left out"
        distrusted |= dict.fromkeys(repeats[run], cause)
    return replace(fit.posterior(), distrusted=distrusted)


def _superlinear(runs: Sequence[MeasuredRun]) -> tuple[MeasuredRun, str] | None:
    """Return a run that puts its job far above linear scaling, and why it is left out.

    Of a larger run and the best smaller one, that is the one further from its expected step.
    """
    work = {run: _software(run.response.job) for run in runs}
    parts = {run: parts_of(run.response.job).items() for run in runs}
    for run in runs:
        job = run.response.job
        # In these each GPU does the same work in a pass, with the same software and kind of links.
        alike = (one for one in runs if work[one] == work[run] and parts[one] <= parts[run])
        smaller = [one for one in alike if one.response.job.ranks < job.ranks]
        best = min(smaller, key=lambda one: one.pass_s, default=None)
        if best is None or best.pass_s < SUPERLINEAR * run.pass_s:
            continue
        expected_s = {one: simulate(one.response.program).step_s for one in (run, best)}
        if best.step_s / run.step_s > SUPERLINEAR * expected_s[best] / expected_s[run]:  # sharding can gain some
            odd = max(expected_s, key=lambda one: abs(math.log(one.step_s / expected_s[one])))
            scaling = f"{best.pass_s / run.pass_s:.0%} of linear scaling from {best.response.job.ranks:,}"
            return odd, f"would mean {scaling} to {job.ranks:,} GPUs, so it was left out; check its batch and its GPUs"
    return None


def _software(job: Job) -> object:
    return job.config.changed(nodes=None, devices_per_node=None, servers=None, global_batch=None, accumulation=None)


def _layout(job: Job) -> object:
    return job.workload.sharding, job.pipeline.stages


def measured_runs(points: Sequence[tuple[Job, float]]) -> dict[MeasuredRun, dict[int, float]]:
    """Return each distinct run, with the places and steps of its repeats."""
    responses: dict[str, Response] = {}
    steps: dict[str, dict[int, float]] = defaultdict(dict)
    for at, (job, samples_per_s) in enumerate(points):
        if not job.workload.batch:
            raise InputError(f"{job.workload.name}: a measured throughput needs the batch size; set batch")
        if not 0 < samples_per_s < math.inf:
            raise InputError(f"{job.workload.name}: a measured throughput must be finite and above zero")
        response = Response(job, build_program(job))
        responses[key := response.run_key] = response
        steps[key][at] = (response.program.samples or 0) / samples_per_s
    cover = Response.cover_all if len(responses) > 1 else Response.cover_near
    return {MeasuredRun(cover(responses[key]), statistics.median(own.values())): own for key, own in steps.items()}


class ThroughputFit:
    """Arrays of values have a row for each draw, and a column for each latent factor."""

    def __init__(self, runs: Sequence[MeasuredRun], priors: Priors) -> None:
        self.runs, self.priors = runs, priors
        self.factors = [open_factors(run.response.job, priors) for run in runs]
        distinct = {one.key: one for factors in self.factors for one in factors}
        self.keys, self.distinct = list(distinct), list(distinct.values())
        self._fields = [loadings_of(factors, self.keys) for factors in self.factors]
        start = self._compute_from_the_fastest()
        self._set_residuals(start)
        others = np.array([normal_draws(key) for key in self.keys]).T * (start == 0)
        promising = np.argsort((self.deviations(start + others) ** 2).sum(axis=1))[: _STARTS - 1]
        found = [self._descend(one) for one in (start + 0.1, *(start + others[promising]))]
        self._set_residuals(best := min(found, key=self.chi_square))
        self.estimate = self._descend(best)

    def misses(self, values: Floats) -> Floats:
        """Return the logarithm of each measured step over the simulated one."""
        slower, pairs = logarithms(self.distinct, values), zip(self.runs, self._fields, strict=True)
        return np.log([run.step_s / run.response.step_s(scales_from(fields, slower)) for run, fields in pairs]).T

    def deviations(self, values: Floats) -> Floats:
        """Return the misses and the values as independent standard normal variables."""
        return np.hstack([self.misses(values) @ self._whitening.T, values])

    def chi_square(self, values: Floats) -> float:
        return float((self.deviations(values[None]) ** 2).sum())

    def _compute_from_the_fastest(self) -> Floats:
        """Start each workload's compute from its runs that lose least, since the prior of that may be far off."""
        grid, start = np.linspace(-11.9, 11.9, 1000), np.zeros(len(self.keys))
        for key in dict.fromkeys(factors[0].key for factors in self.factors):
            misses = self.misses(np.outer(grid, np.array(self.keys) == key))
            own = misses[:, [factors[0].key == key for factors in self.factors]]
            start[self.keys.index(key)] = grid[np.abs(np.quantile(own, 0.2, axis=1)).argmin()]
        return start

    def _set_residuals(self, values: Floats) -> None:
        """A run's residual grows with its loss to scaling, which depends on the speed of its compute."""
        slower = logarithms(self.distinct, values[None])
        self.lost_shares = [
            run.response.lost_share(float(scales_from(fields, slower)["compute"][0]), run.step_s)
            for run, fields in zip(self.runs, self._fields, strict=True)
        ]
        rows = [
            residual_scales(run.response, self.priors, lost)
            for run, lost in zip(self.runs, self.lost_shares, strict=True)
        ]
        self._residuals = list(dict.fromkeys(key for row in rows for key in row))
        self._loadings = np.array([[row.get(key, 0.0) for key in self._residuals] for row in rows])
        self._whitening = np.linalg.inv(np.linalg.cholesky(self._loadings @ self._loadings.T))

    def _linearised(self, values: Sequence[float]) -> tuple[Floats, Floats]:
        """Return the deviations at one set of values, and their slopes."""
        nudged = self.deviations(np.vstack([values, values + _NUDGE * np.eye(len(values))]))
        return nudged[0], (nudged[1:] - nudged[0]).T / _NUDGE

    def _descend(self, start: Floats) -> Floats:
        linearised = lru_cache(1)(self._linearised)
        value, slopes = (lambda at, part=part: linearised(tuple(at))[part] for part in (0, 1))
        return np.asarray(least_squares(value, start, slopes, ftol=1e-2, max_nfev=20).x)

    def times_slower(self, run: MeasuredRun) -> float:
        """Return a run's measured step over that of the MAP estimate."""
        named = dict(zip(self.keys, self.estimate[:, None], strict=True))
        scales = scales_of(open_factors(run.response.job, self.priors), lambda one: named.get(one.key, np.zeros(1)))
        return run.step_s / float(run.response.step_s(scales)[0])

    def without_contradiction(self) -> "tuple[ThroughputFit, MeasuredRun, float] | None":
        """Return the fit without the run that the others contradict most, that run, and how much faster they have it.

        Only runs of its own layout can contradict one; a slow one, only if they are as large and on the same links.
        """
        before, misses = self.chi_square(self.estimate), self.misses(self.estimate[None])[0]
        if len(self.runs) < 3 or before < CONTRADICTION:
            return None
        precision, candidates = self._whitening.T @ self._whitening, []
        for at in np.argsort(-np.abs(precision @ misses) / np.sqrt(np.diag(precision)))[:_SUSPECTS]:
            run, others = self.runs[at], [*self.runs[:at], *self.runs[at + 1 :]]
            if all(_layout(one.response.job) != _layout(run.response.job) for one in others):
                continue
            fit = ThroughputFit(others, self.priors)
            times = fit.times_slower(run)
            slow = times > LEAST_CONTRADICTION and any(_covers(one.response.job, run.response.job) for one in others)
            if slow or times < 1 / LEAST_CONTRADICTION:
                candidates.append((fit, run, times))
        best = min(candidates, key=lambda found: found[0].chi_square(found[0].estimate), default=None)
        return best if best and before - best[0].chi_square(best[0].estimate) > CONTRADICTION else None

    def _log_density(self, values: Floats) -> Floats:
        squares, runs = self.deviations(values) ** 2, len(self.runs)
        residuals = (RESIDUAL_TAILS + runs) * np.log1p(squares[:, :runs].sum(axis=1) / RESIDUAL_TAILS)
        return np.asarray(-(residuals + squares[:, runs:].sum(axis=1)) / 2)

    def sample(self) -> Floats:
        """Return draws from the posterior, by differential evolution (ter Braak, 2006) from Laplace's approximation."""
        random, slopes = np.random.default_rng(0), self._linearised(self.estimate.tolist())[1]
        root = np.linalg.cholesky(np.linalg.inv(slopes.T @ slopes))
        values = self.estimate + (root @ np.array([normal_draws(key) for key in self.keys])).T
        density = self._log_density(values)
        wild = density < np.median(density) - 3 * math.sqrt(len(self.keys))  # where the slopes did not hold
        values[wild] = random.choice(values[~wild], int(wild.sum()))
        density = self._log_density(values)
        for _ in range(_METROPOLIS_STEPS):
            stride = random.uniform(0.2, 2.0, (DRAWS, 1)) / math.sqrt(len(self.keys))
            trial = values + stride * (random.permutation(values) - random.permutation(values))
            trial_density = self._log_density(trial)
            taken = np.log(random.random(DRAWS)) < trial_density - density
            values[taken], density[taken] = trial[taken], trial_density[taken]
        return np.asarray(values)

    def posterior(self) -> Posterior:
        values = self.sample()
        misses = self.misses(values)
        squares = ((misses @ self._whitening.T) ** 2).sum(axis=1)
        roughness = np.sqrt((RESIDUAL_TAILS + squares) / chi_square_draws(RESIDUAL_TAILS + len(self.runs)))
        gain = self._whitening.T @ self._whitening @ self._loadings  # from the runs' misses to the residuals
        residuals = np.array([normal_draws(key) * roughness for key in self._residuals]).T
        residuals += (misses - residuals @ self._loadings.T) @ gain
        central = dict(zip(self.keys, np.median(values, axis=0).tolist(), strict=True))
        left = self._engine_misses(Posterior(self.priors, central=central)) @ gain
        return Posterior(
            self.priors,
            draws=dict(zip([*self.keys, *self._residuals], [*values.T, *residuals.T], strict=True)),
            central=central | dict(zip(self._residuals, left.tolist(), strict=True)),
            roughness=roughness,
            measured=frozenset(part for run in self.runs for part in parts_of(run.response.job).values()),
            lost_shares={run.response.run_key: lost for run, lost in zip(self.runs, self.lost_shares, strict=True)},
        )

    def _engine_misses(self, posterior: Posterior) -> Floats:
        misses = []
        for run, factors in zip(self.runs, self.factors, strict=True):
            figures, scales = posterior.central_scales(factors)
            step_s = simulate(run.response.program, figures).step_s
            misses.append(math.log(run.step_s / (step_s + run.response.unhidden_s(scales, step_s))))
        return np.array(misses)


def _covers(one: Job, other: Job) -> bool:
    links = parts_of(other).items() <= parts_of(one).items()
    return links and one.ranks >= other.ranks and one.allocation.node_count >= other.allocation.node_count
