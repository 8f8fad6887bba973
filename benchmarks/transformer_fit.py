"""Fits the register's figures for language models to the published runs, and scores each source left out.

    python -m benchmarks.transformer_fit fit [--write]          one Gauss-Newton step; repeat until nothing moves
    python -m benchmarks.transformer_fit leave-out [transformer] [everyday] [--write]

Some runs of each source are priced again with each figure nudged, and the fit is linear in the logarithms from
there. Each source counts once, and has an offset of its own for its software. A source is then predicted as `traincast
validate` does it, under figures fitted to the other sources, and with its intervals widened as theirs needed. A figure
that only it bears on falls back to its prior.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pandas as pd
from benchmarks.doc_tables import README, show_table
from scipy.optimize import least_squares

from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import simulate
from traincast.fitted import FITTED, store
from traincast.runs.table_runs import read_runs, run_of
from traincast.runs.validation import PROTOCOLS, source_of, trials
from traincast.strategies.build import build_program
from traincast.strategies.timeline import timeline_of
from traincast.units import GIB
from traincast.workloads.transformer import transformer_workload

# What was expected of each figure before any run, and the standard deviation of its logarithm.
PRIORS = {
    "sustained/ampere": (1.05, 0.1), "sustained/hopper": (1.15, 0.15), "sustained/fp8": (1.0, 0.15),
    "sustained/tuned": (1.0, 0.1), "sustained/blackwell": (1.0, 0.2), "sustained/amd": (1.15, 0.3),
    "sustained/amd-fp8": (1.0, 0.3), "sustained/fine-scales": (1.05, 0.05), "sustained/attention/ampere": (1.05, 0.1),
    "sustained/attention/hopper": (1.1, 0.1), "attention/triton/ampere": (0.7, 0.5),
    "attention/triton/hopper": (0.34, 0.5), "streaming": (1.1, 0.15), "launch/zero-3": (2e-3, 1.0),
    "host/update": (1e11, 0.5), "experts/launches": (50, 0.7), "experts/wait": (5e-4, 1.0),
    "experts/rows": (96, 0.6), "experts/uneven": (1.2, 0.4), "experts/unfused": (2.0, 0.5), "experts/skew": (0.3, 0.5),
    "overlap/transformer": (0.15, 0.3), "script-gaps": (0.03, 0.7),
}  # fmt: skip
OF_STRATEGIES = ("launch/zero-3", "host/update", "overlap/transformer")
NUDGE = 0.1  # of a logarithm
RUN_SCALE, SOURCE_SCALE = 0.06, 0.08  # of a run's miss, and of its source's; what is further off counts less and less
RUNS_WORTH = 4  # a source's runs count as this many independent ones
FITTED_ROWS = 16  # of each source
LEAST_LAYOUTS = 4  # of one job, to choose among
COVERAGE = 0.8
# The README's kinds of job. A row is of the first whose column it fills.
JOB_TYPES = {
    "transformer": {"": "Tuned pre-training, in any layout"},
    "everyday": {
        "experts": "Experts, untuned",
        "lora_rank": "LoRA and QLoRA",
        "": "Other everyday training and fine-tuning",
    },
}
KINDS = {"transformer": "transformers", "everyday": "everyday"}  # of protocol, and its table in the manual


@cache
def sources():
    """Return each source's kind and rows."""
    found = {}
    for kind in KINDS:
        for row in read_runs(PROTOCOLS[f"{kind}-cold"].table).rows:
            if row.text("step_s"):
                found.setdefault(source_of(row), (kind, []))[1].append(row)
    return found


def bears_on(name, config, model, device):
    """Tell whether a figure can change a job, by the words of its name."""
    needs = {
        "ampere": device.trains_like == "ampere", "hopper": device.trains_like == "hopper",
        "fp8": config.precision == "fp8", "fine": config.fp8_scaling != "tensor", "tuned": config.trainer.tuned,
        "blackwell": device.architecture == "blackwell", "amd": device.architecture.startswith("cdna"),
        "script": config.trainer.leaves_gaps, "triton": config.attention == "triton", "experts": model.experts,
        "zero": config.trainer.deepspeed and config.zero_stage == 3, "host": config.offload != "none",
    }  # fmt: skip
    return all(needs.get(word, True) for word in re.split("[/-]", name))


def passes_s(workload):
    """Return about how long a forward and a backward pass take with free transfers."""
    timeline = timeline_of(workload)
    ends = [0, timeline.backward_start, timeline.backward_end]
    return np.hypot(np.diff(timeline.device_s[ends]) ** 2, np.diff(timeline.host_s[ends]) ** 2) ** 0.5 @ [1, 1]


def slopes_of(row):
    """Return the logarithm of a run's predicted over its measured step, and its slope in each figure.

    The step follows its passes by as much as it follows all compute, so only the strategies' figures need the engine.
    """
    case = run_of(row).case
    job = case.job()
    program, device, node = build_program(job), case.device(job), case.topology.node
    step_s = simulate(program).step_s
    follows = np.log(simulate(program, ScaleFactors(compute=np.exp(NUDGE))).step_s / step_s) / NUDGE
    found = {"miss": np.log(step_s / row.number("step_s"))} | dict.fromkeys(PRIORS, 0.0)
    for name in (name for name in PRIORS if bears_on(name, job.config, case.architecture, device)):
        with patch.dict(FITTED, {name: FITTED[name] * np.exp(NUDGE)}):
            if name in OF_STRATEGIES:
                found[name] = np.log(simulate(build_program(replace(job))).step_s / step_s) / NUDGE
            else:
                config = job.config.for_operations
                workload = transformer_workload(
                    "", case.architecture, device, config, node.nvlink_domain or node.devices
                )
                found[name] = follows * np.log(passes_s(workload) / passes_s(job.workload)) / NUDGE
    return found


def linearised(source):
    rows = sources()[source][1]
    some = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))[:FITTED_ROWS]]
    return pd.DataFrame(map(slopes_of, some)).assign(source=source)


def fitted(runs):
    """Return the figures under which these runs are most probable."""
    places, names = pd.factorize(runs["source"])
    weights, slopes = RUNS_WORTH / np.bincount(places)[places], runs[list(PRIORS)].to_numpy()
    shipped, (expected, spreads) = np.array([FITTED[name] for name in PRIORS]), np.array(list(PRIORS.values())).T

    def robust(deviations, weight=1.0):  # Student's distribution, with three degrees of freedom
        return np.sign(deviations) * np.sqrt(weight * 4 * np.log1p(deviations**2 / 3))

    def residuals(values):
        steps, offsets = np.split(values, [len(PRIORS)])
        misses = runs["miss"].to_numpy() + slopes @ steps - offsets[places]
        surprises = (steps + np.log(shipped / expected)) / spreads
        return np.concatenate([robust(misses / RUN_SCALE, weights), robust(offsets / SOURCE_SCALE), surprises])

    steps = least_squares(residuals, np.zeros(len(PRIORS) + len(names))).x[: len(PRIORS)]
    return dict(zip(PRIORS, (shipped * np.exp(steps)).tolist(), strict=True))


def predicted(source, figures):
    """Return a source's runs under both protocols. `reach` is the share of the interval's side that a run needed.

    It changes the register, so it needs a process of its own.
    """
    FITTED.update(figures)
    (kind, rows), found = sources()[source], []
    for protocol in ("cold", "one-run"):
        for trial in trials(rows, f"{kind}-{protocol}", workers=1):
            row, (rate, low, high), measured = trial.row, trial.rates, trial.measured
            reach = np.log(measured / rate) / np.log((high if measured > rate else low) / rate) if rate else np.inf
            job = " ".join(map(row.text, ("series", "gpus", "global_batch")))
            figures = {"rate": rate, "measured": measured, "error": abs(measured / rate - 1) if rate else 1.0}
            if protocol == "cold" and trial.estimate and row.text("memory_kind") == "allocated":
                figures["memory"] = abs(trial.estimate.memory_bytes / GIB / row.number("peak_memory_gib") - 1)
            figures["type"] = next(name for column, name in JOB_TYPES[kind].items() if not column or row.text(column))
            found.append({"kind": kind, "source": source, "protocol": protocol, "job": job, "reach": reach} | figures)
    return pd.DataFrame(found)


def widening(runs):
    """Return the factor on the intervals at which they hold the share COVERAGE of the average source's runs."""
    runs = runs.sort_values("reach")
    held = (1 / runs.groupby("source")["reach"].transform("size")).cumsum() / runs["source"].nunique()
    return runs["reach"][held >= COVERAGE].iloc[0]


def with_coverage(held):
    """Add whether each run is inside its interval, as the other sources of its table would widen that."""
    inside = []
    for (kind, protocol), runs in held.groupby(["kind", "protocol"]):
        print(f"Widening that all {kind} sources would ask of the shipped {protocol} intervals: {widening(runs):.2f}")
        inside += [own["reach"] <= widening(runs.drop(own.index)) for _, own in runs.groupby("source")]
    return held.assign(inside=pd.concat(inside))


def scores(runs):
    """Return one source's figures, under the headings of the manual's tables."""
    cold, warm = (runs[runs["protocol"] == protocol] for protocol in ("cold", "one-run"))
    jobs = [one for _, one in cold.groupby("job") if len(one) >= LEAST_LAYOUTS]
    losses = [one["measured"].max() / one["measured"][one["rate"].idxmax()] - 1 for one in jobs]
    return {
        "Step, nothing measured": cold["error"].median(),
        "Inside its interval": cold["inside"].mean(),
        "After one run": warm["error"].median(),
        "Inside": warm["inside"].mean(),
        "Allocated memory": cold["memory"].dropna().median(),
        "Loss by our choice": np.mean(losses) if losses else np.nan,
    }


def by_source(runs):
    return pd.DataFrame({source: scores(own) for source, own in runs.groupby("source", sort=False)}).T


def cells(table, heading, digits):
    def shown(column, share):
        return "" if np.isnan(share) else f"{share:.{0 if column.startswith('Inside') else digits}%}"

    return [[heading, *table], *([name, *map(shown, table, figures)] for name, figures in table.iterrows())]


def leave_out(runs, kinds, write):
    names = [source for source, (kind, _) in sources().items() if kind in kinds]
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        figures = [fitted(runs[runs["source"] != source]) for source in names]
        held = pd.concat(pool.map(predicted, names, figures), ignore_index=True)
    held = with_coverage(held)
    for kind, own in held.groupby("kind"):
        table = by_source(own)
        table = pd.concat([table, table.agg(["median", "mean"]).set_axis(["**Median source**", "**Mean**"])])
        show_table(KINDS[kind], cells(table, "Source", 1), write)
    types = pd.DataFrame({name: by_source(own).mean() for name, own in held.groupby("type", sort=False)}).T
    rows = cells(types.drop(columns=["Inside", "Loss by our choice"]), "Your language model", 0)
    show_table("language-models", rows, write and len(kinds) == len(KINDS), README)


def main():
    with ProcessPoolExecutor() as pool:
        runs, write = pd.concat(pool.map(linearised, sources()), ignore_index=True), "--write" in sys.argv
    figures = fitted(runs)
    print(*(f"{name}: {FITTED[name]:.3g}, and at best {value:.3g}" for name, value in figures.items()), sep="\n")
    if "leave-out" in sys.argv:
        leave_out(runs, KINDS.keys() & sys.argv or KINDS, write)
    elif write:
        store({name: float(f"{value:.3g}") for name, value in figures.items()})


if __name__ == "__main__":
    main()
