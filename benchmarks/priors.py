"""Fits the priors to the published throughputs, and tests them on sources that they never saw.

    python -m benchmarks.priors fit [--rounds 3]   write them into traincast/fitted.csv
    python -m benchmarks.priors leave-out [--write]  score each source under priors fitted to the others

The priors are those under which the series are most probable, with each source counted once. A round draws every
series' latent factors from their posterior under the current priors; reweighting those draws then gives the likelihood
of nearby priors with no further simulation. The shipped priors are those that a further round no longer moves.
"""

import argparse
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from benchmarks.doc_tables import show_table
from scipy.optimize import minimize

from traincast import fitted
from traincast.files.table import read_table
from traincast.runs.series import builder, measured_step_s, series_of
from traincast.runs.validation import (
    DATA_PARALLEL_PROTOCOLS,
    PROTOCOLS,
    PUBLISHED,
    score,
    scores_by,
    source_of,
    trials,
)
from traincast.strategies.build import build_program
from traincast.uncertainty.factors import logarithms, residuals_of
from traincast.uncertainty.fit_throughput import ThroughputFit, measured_runs
from traincast.uncertainty.posterior import DRAWS, LEAST_RESIDUAL
from traincast.uncertainty.priors import DEVIATIONS, PRIORS, RESIDUAL_TAILS, Priors

# Before any data, all assumed: each expected value within a factor of e, and each spread within a factor of 1.6.
USUAL_VALUES = {
    "jitter/synthetic": 0.005, "jitter/real": 0.02, "bookkeeping/collectives": 0.02, "bookkeeping/servers": 0.02,
    "tcp/remote-calls": 0.5, "network/byteps": 0.5,
}  # fmt: skip
# Software's overheads differ severalfold, a link is never much faster than its line rate, and a job hides no more
# than the engine does.
USUAL_SPREADS = {
    "bookkeeping/collectives": (1.0, 1.0), "bookkeeping/servers": (1.0, 1.0), "crowding": (0.3, 0.3),
    "jitter/real": (1.0, 1.0), "jitter/synthetic": (1.0, 1.0), "jitter/unstated": (1.0, 1.0), "overlap": (0.0, 0.5),
    "node/nvlink": (0.15, 0.3), "node/pcie": (0.3, 0.5), "node/servers": (0.6, 0.6),
    "network/rdma": (0.06, 0.4), "network/tcp": (0.03, 0.1), "network/byteps": (0.3, 0.3),
    "tcp/sockets": (0.6, 0.6), "tcp/remote-calls": (0.6, 0.6), "two-node tree": (0.2, 0.3),
    "latency/rdma": (0.3, 0.35), "latency/tcp": (0.6, 0.6), "growth/rdma": (0.02, 0.07), "growth/tcp": (0.05, 0.1),
}  # fmt: skip
USUAL_RESIDUALS = {"distributed": 0.015, "size": 0.01, "doubling": 0.01, "node": 0.07, "rdma": 0.07, "tcp": 0.07}
VALUE_SPREAD, SPREAD_SPREAD = 1.0, 0.5
STRIDE = 0.5  # reweighting is trusted only this far, in logarithms


@dataclass(frozen=True)
class Sample:
    """One series' posterior."""

    source: str
    logarithms: dict[str, np.ndarray]  # by figure: for each of its latent factors and each draw, how much slower it is
    misses: np.ndarray  # by draw and run
    covariances: dict[str, np.ndarray]  # of the runs' residuals, by figure, for a scale of one; under "", the unfitted


def sample_of(series, priors):
    build = builder(series)
    built = [build(row) for row in series]
    points = [
        (one.job, one.program.samples / measured_step_s(row, one)) for row, one in zip(series, built, strict=True)
    ]
    fit = ThroughputFit(list(measured_runs(points)), priors)
    values = fit.sample()
    slower, figures = logarithms(fit.distinct, values).T, np.array([one.figure for one in fit.distinct])
    unit = Priors(priors.spreads, dict.fromkeys(priors.residuals, 1.0))
    rows = [
        residuals_of(run.response.job, unit, run.response.run_key, lost)
        for run, lost in zip(fit.runs, fit.lost_shares, strict=True)
    ]
    covariances = {figure: np.zeros((len(rows), len(rows))) for figure in (*priors.residuals, "")}
    for key, figure in {key: figure for row in rows for key, (figure, _) in row.items()}.items():
        loadings = np.array([row[key][1] if key in row else 0.0 for row in rows])
        covariances[figure] += np.outer(loadings, loadings)
    arrays = {figure: slower[figures == figure] for figure in set(figures.tolist())}
    return Sample(source_of(series[0]), arrays, fit.misses(values), covariances)


def factor_density(slower, shift, fast, slow):
    """Return a latent factor's log density, by inverting `logarithms`. A side of no spread is a point."""
    spread = np.where(slower > shift, slow, fast or 1.0)
    sinh = (slower - shift) / spread * math.sinh(DEVIATIONS / 2) / DEVIATIONS
    return (-2 * np.arcsinh(sinh) ** 2 - np.log(spread) - np.log1p(sinh**2) / 2).sum(axis=0)


def residual_density(sample, residuals):
    runs = sample.misses.shape[1]
    covariance = LEAST_RESIDUAL**2 * np.eye(runs) + sum(
        residuals.get(name, 1.0) ** 2 * one for name, one in sample.covariances.items()
    )
    squares = ((sample.misses @ np.linalg.inv(covariance)) * sample.misses).sum(axis=1)
    return -((RESIDUAL_TAILS + runs) * np.log1p(squares / RESIDUAL_TAILS) + np.linalg.slogdet(covariance)[1]) / 2


class Reweighting:
    """Maximises the likelihood over one figure at a time, and keeps each draw's weight under all the changes so far."""

    def __init__(self, samples):
        sizes = Counter(one.source for one in samples)
        self.samples, self.shares = samples, np.array([1 / sizes[one.source] for one in samples])
        self.changes = {}  # by figure: the change in each series' and draw's log density

    def best(self, name, density, now, usual, spreads, stride):
        """Return the most probable logarithms of a figure's parameters. `density` is None for a series without it."""
        own = [at for at, one in enumerate(self.samples) if density(one, now) is not None]
        others = sum(
            (change for other, change in self.changes.items() if other != name), np.zeros((len(self.samples), DRAWS))
        )

        def densities(vector):
            return np.array([density(self.samples[at], vector) for at in own]).reshape(-1, DRAWS)

        before = densities(now)

        def cost(vector):
            likelihoods = np.log(np.exp(others[own] + densities(vector) - before).mean(axis=1))
            return (((vector - usual) / spreads) ** 2).sum() / 2 - self.shares[own] @ likelihoods

        options = {"xatol": 0.02, "fatol": 0.003, "initial_simplex": np.vstack([now, now + 0.2 * np.eye(len(now))])}
        found = minimize(
            cost, now, method="Nelder-Mead", bounds=[(at - stride, at + stride) for at in now], options=options
        ).x
        self.changes[name] = np.zeros_like(others)
        self.changes[name][own] = densities(found) - before
        return found


def most_likely(samples, priors, values, stride=STRIDE):
    """Return the priors and expected values that are most probable, near those under which the samples were drawn."""
    weights, spreads, values = Reweighting(samples), {}, dict(values)
    for name, (fast, slow) in priors.spreads.items():
        # A shift is towards slower, which for a share of a link is less. Other figures' centres are not ours to move.
        sign = (-1 if name.startswith(("tcp", "network")) else 1) * (name in values)
        now = np.log([values.get(name, 1.0), fast or 1.0, slow])
        usual = np.log([USUAL_VALUES.get(name, 1.0), USUAL_SPREADS[name][0] or 1.0, USUAL_SPREADS[name][1]])

        def density(sample, at, name=name, sign=sign, now=now, fast=fast):
            if name in sample.logarithms:
                return factor_density(
                    sample.logarithms[name], sign * (at[0] - now[0]), fast and math.exp(at[1]), math.exp(at[2])
                )

        found = np.exp(
            weights.best(name, density, now, usual, np.array([VALUE_SPREAD, SPREAD_SPREAD, SPREAD_SPREAD]), stride)
        )
        spreads[name] = [fast and rounded(found[1]), rounded(found[2])]
        values |= {name: rounded(found[0])} if name in values else {}
    names = list(priors.residuals)
    now, usual = (np.log([one[name] for name in names]) for one in (priors.residuals, USUAL_RESIDUALS))

    def residuals(sample, at):
        return residual_density(sample, dict(zip(names, np.exp(at), strict=True)))

    found = np.exp(weights.best("residuals", residuals, now, usual, SPREAD_SPREAD, stride))
    return Priors(spreads, dict(zip(names, map(rounded, found), strict=True))), values


def rounded(value):
    return float(f"{value:.2g}")


def expected_values():
    return {name: fitted.FITTED[name] for name in USUAL_VALUES}


def next_round(rows, priors):
    return most_likely([sample_of(one, priors) for one in series_of(rows)], priors, expected_values())


def fit(rows, rounds):
    priors = PRIORS
    for _ in range(rounds):
        priors, values = next_round(rows, priors)
        fitted.store(values | priors.figures())
        print(values, priors, flush=True)


def leave_out(rows):
    samples, values, held = [sample_of(one, PRIORS) for one in series_of(rows)], expected_values(), []
    for source in dict.fromkeys(one.source for one in samples):
        priors, others = most_likely([one for one in samples if one.source != source], PRIORS, values, 2 * STRIDE)
        fitted.FITTED.update(others)
        build_program.cache_clear()
        own = [row for row in rows if source_of(row) == source]
        held += [trial for protocol in DATA_PARALLEL_PROTOCOLS for trial in trials(own, protocol, priors, workers=1)]
    return held


def tables_of(held):
    """Return the manual's two tables: by protocol, and by source."""
    names = {protocol: PROTOCOLS[protocol].shown for protocol in DATA_PARALLEL_PROTOCOLS}
    names = {protocol: words[0].upper() + words[1:] for protocol, words in names.items()}
    summary = [["Shown", "Points", "Median error", "Inside the 80% interval", "Its median width", "Linear scaling"]]
    cells = {source_of(trial.row): dict.fromkeys(names, "") for trial in held}
    for protocol, name in names.items():
        whole = score(some := [trial for trial in held if trial.protocol == protocol])
        shares = whole.median_error, whole.coverage, whole.median_width, whole.linear_error
        summary.append([name, whole.points, *(f"{share:.1%}" for share in shares)])
        for source, one in scores_by(some, lambda trial: source_of(trial.row)).items():
            cells[source][protocol] = f"{one.median_error:.1%} ({one.points})"
    by_source = [["Source", *names.values()], *([source, *own.values()] for source, own in cells.items())]
    return {"protocols": summary, "sources": by_source}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["fit", "leave-out"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="put the left-out errors in benchmarks/README.md")
    options, rows = parser.parse_args(), read_table(PUBLISHED).rows
    if options.task == "fit":
        fit(rows, options.rounds)
    else:
        for name, table in tables_of(leave_out(rows)).items():
            show_table(name, table, options.write)


if __name__ == "__main__":
    main()
