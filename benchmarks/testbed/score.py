"""Predicted beside measured, as a table, and each kind of row against its target."""

from collections.abc import Sequence

import pandas as pd
from benchmarks.doc_tables import write_table
from benchmarks.testbed.cases import Case
from benchmarks.testbed.predict import predicted
from benchmarks.testbed.store import Store

# The most that the median and the worst error may be, in percent.
TARGETS = {"paced": (2, 5), "real": (5, 10), "paced, two jobs": (10, 10)}
MEDIAN_TARGET, WORST_TARGET = 3, 8  # percent, for split models and for sites
NOTABLE_COMMUNICATION = 20  # percent of a step


def results(cases: Sequence[Case], store: Store) -> pd.DataFrame:
    """Return a row for each prediction of a measured job. The measured step is the mean over runs."""
    rows = []
    for case in cases:
        runs = store.runs(case)
        for slow_trace in [False, True][: bool(runs) * (1 + case.from_slow_trace)]:
            for index, (job, ours) in enumerate(zip(case.jobs, predicted(case, store, slow_trace), strict=True)):
                steps = pd.Series([run.step_s(index) for run in runs])
                rows.append(
                    {
                        "case": case.name,
                        "job": job.name,
                        "kind": job.kind + ", two jobs" * (len(case.jobs) > 1),
                        "trace": "slow network" if slow_trace else "one node",
                        "runs": len(runs),
                        "measured_s": round(steps.mean(), 4),
                        "predicted_s": round(ours.step_s, 4),
                        "error_percent": round(100 * (ours.step_s / steps.mean() - 1), 2),
                        "spread_percent": round(100 * (steps.max() - steps.min()) / steps.mean(), 2),
                        "communication_percent": round(100 * (1 - ours.silent_s / steps.mean())),
                        "cpu_percent": round(100 * max(run.cpu_share for run in runs)),
                        "stolen_percent": round(100 * max(run.stolen_share for run in runs), 1),
                    }
                )
    table = pd.DataFrame(rows)
    return table.assign(spread_percent=table["spread_percent"].where(table["runs"] > 1)) if rows else table


def summary(table: pd.DataFrame) -> pd.DataFrame:
    by_kind = table.assign(error=table["error_percent"].abs()).groupby("kind", sort=False)
    figures = by_kind.agg(
        rows=("error", "size"),
        communicating=("communication_percent", lambda share: (share > NOTABLE_COMMUNICATION).sum()),
        median_error=("error", "median"),
        worst_error=("error", "max"),
        median_spread=("spread_percent", "median"),
        worst_spread=("spread_percent", "max"),
    )
    targets = pd.DataFrame(TARGETS, ["median_target", "worst_target"]).T.loc[figures.index]
    met = (figures["median_error"] <= targets["median_target"]) & (figures["worst_error"] <= targets["worst_target"])
    return figures.join(targets).assign(met=met)


def manual_table(table: pd.DataFrame, cases: Sequence[Case]) -> list[list[object]]:
    """Return the errors and spreads of each kind of row, with the paced ones also by what they vary."""
    paced = table[table["kind"] == "paced"]
    varied = paced["case"].map({case.name: _what_it_varies(case) for case in cases})
    varied = varied.where(paced["trace"] == "one node", "DDP traced on a slow network")
    groups = {
        "**Paced compute**": paced,
        **dict(iter(paced.groupby(varied))),
        "**Real compute**": table[table["kind"] == "real"],
        "**Two paced jobs on one uplink**": table[table["kind"] == "paced, two jobs"],
    }
    lines: list[list[object]] = [["Rows", "Count", "Median error", "Worst error", "Median spread", "Worst spread"]]
    for name, rows in groups.items():
        error, spread = rows["error_percent"].abs(), rows["spread_percent"]
        figures = error.median(), error.max(), spread.median(), spread.max()
        lines.append([name, len(rows), *(f"{percent:.1f}%" for percent in figures)])
    return lines


def report_steps(name: str, steps: pd.DataFrame, store: Store, *, write: bool) -> bool:
    """Print and save the error of each case's `predicted_s` against its `measured_s`. Tell whether targets are met."""
    table = steps.assign(error_percent=100 * (steps["predicted_s"] / steps["measured_s"] - 1))
    table.round(3).to_csv(store.folder / "results.csv", index_label="case")
    errors = table["error_percent"].abs()
    print(table.round(2).to_string(), f"\nMedian error {errors.median():.1f}%, worst {errors.max():.1f}%")
    if write:
        rows = [
            [row.Index, f"{row.predicted_s:.2f} s", f"{row.measured_s:.2f} s", f"{row.error_percent:+.1f}%"]
            for row in table.itertuples()
        ]
        overall = ["Median; worst", "", "", f"{errors.median():.1f}%; {errors.max():.1f}%"]
        write_table(name, [["Case", "Predicted", "Measured", "Error"], *rows, overall])
    return bool(errors.median() <= MEDIAN_TARGET and errors.max() <= WORST_TARGET)


def _what_it_varies(case: Case) -> str:
    job = case.jobs[0]
    if job.strategy != "ddp":
        return {"fsdp": "FSDP", "parameter-server": "Parameter server"}[job.strategy]
    if case.uplink_gbit:
        return "DDP over a thin uplink"
    if job.bucket_mib:
        return "DDP with other bucket sizes"
    return "DDP" if case.slow_rank == 1 else "DDP with a slow rank"
