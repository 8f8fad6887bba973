"""Fits the sustained/ figures of the register to the published transformer runs, and scores each source left out.

    python -m benchmarks.transformer_fit [--write]      about 5 minutes on two cores

The fit is linear: a figure moves a step by the share of it that its kernels take. A source is then predicted as
`traincast validate` does it, under figures fitted to the other sources. A row's launch cost and Triton's attention each
rest on a single source, so every source gets the general ones in their place.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
from benchmarks.doc_tables import show_table
from scipy.optimize import least_squares

from traincast.engine.simulate import simulate
from traincast.fitted import FITTED
from traincast.runs.series import builder
from traincast.runs.table_runs import read_runs
from traincast.runs.validation import TRANSFORMER_RUNS, score, source_of, trials

FIGURES = ["ampere", "hopper", "fp8", "tuned"]  # under sustained/ in the register
ROBUST_SCALE = 0.1  # of a logarithm; a run that is further off counts less and less
FITTED_ROWS = 40  # of each source
LEAST_LAYOUTS = 4  # of one job, to choose among


@cache
def sources():
    found = {}
    for row in read_runs(TRANSFORMER_RUNS).rows:
        if row.text("step_s"):
            found.setdefault(source_of(row), []).append(row)
    return found


def simulated(source):
    """Return, for some of a source's runs, the logarithm of predicted over measured, and each figure's share."""
    found, rows = [], sources()[source]
    for row in (rows[at] for at in np.random.default_rng(0).permutation(len(rows))[:FITTED_ROWS]):
        built = builder([row])(row)
        job, step_s = built.job, simulate(built.program).step_s
        entry = {"source": source, "miss": np.log(step_s / row.number("step_s")), **dict.fromkeys(FIGURES, 0.0)}
        workload, half = job.workload, built.run.case.device(job).trains_like
        busy = max(one.device_s for one in built.program.classes) / step_s
        passes = [op for op in workload.ops if op.phase != "optimizer"]
        for kind, figure in {"matmul": "fp8" if workload.precision == "fp8" else half, "attention": half}.items():
            own_s = sum(op.seconds for op in passes if op.kind == kind)
            entry[figure] += busy * own_s / sum(op.seconds for op in passes)
        if job.config.trainer.tuned:
            entry["tuned"] = entry["hopper"] + entry["fp8"]
        found.append(entry)
    return pd.DataFrame(found)


def fitted(runs):
    """Return the logarithms of the factors on the shipped figures, with each source counted once."""
    weights = 1 / runs.groupby("source")["miss"].transform("size").to_numpy()

    def residuals(values):
        misses = (runs["miss"].to_numpy() + runs[FIGURES].to_numpy() @ values) / ROBUST_SCALE
        return np.sign(misses) * np.sqrt(weights * np.log1p(misses**2))

    return least_squares(residuals, np.zeros(len(FIGURES))).x


def left_out(runs, source):
    """Return a source's scores. It changes the shipped figures, so it needs a process of its own."""
    for figure, factor in zip(FIGURES, np.exp(fitted(runs[runs["source"] != source])), strict=True):
        FITTED[f"sustained/{figure}"] *= factor
    for generation in ("ampere", "hopper"):
        FITTED[f"attention/triton/{generation}"] = FITTED[f"attention/flash-2/{generation}"]
    del sources()[source][0].table.columns["launch_cost"]
    cold, warm = (list(trials(sources()[source], f"transformer-{name}", workers=1)) for name in ("cold", "one-run"))
    figures = [
        (one.median_error, one.coverage) if (one := some and score(some)) else [np.nan] * 2 for some in (cold, warm)
    ]
    return [*figures[0], *figures[1], loss_of_picking(cold)]


def loss_of_picking(some):
    """Return how much slower the predicted best layout is than the measured best, over a source's jobs."""
    jobs = {}
    for trial in some:
        jobs.setdefault(tuple(map(trial.row.text, ("series", "gpus", "global_batch"))), []).append(trial)
    losses = [
        max(one.measured for one in layouts) / max(layouts, key=lambda one: one.rates[0]).measured - 1
        for layouts in jobs.values()
        if len(layouts) >= LEAST_LAYOUTS
    ]
    return np.mean(losses) if losses else np.nan


def main():
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = pd.concat(pool.map(simulated, sources()))
        print(
            "Best factor on each shipped figure:",
            *(f"{a} {b:.3f}" for a, b in zip(FIGURES, np.exp(fitted(runs)), strict=True)),
        )
        scores = pd.DataFrame(pool.map(partial(left_out, runs), sources()), index=list(sources()))
    scores = pd.concat([scores, scores.agg(["median", "mean"]).set_axis(["**Median source**", "**Mean**"])])
    header = [
        "Source",
        "Runs",
        "Nothing measured",
        "Inside the interval",
        "After one run",
        "Inside",
        "Loss by our choice",
    ]
    table = [header]
    for name, figures in scores.iterrows():
        cells = ["" if np.isnan(one) else f"{one:.{0 if at in (1, 3) else 1}%}" for at, one in enumerate(figures)]
        table.append([name, len(sources().get(name, ())) or "", *cells])
    show_table("accuracy.md", "transformers", table, write="--write" in sys.argv)


if __name__ == "__main__":
    main()
