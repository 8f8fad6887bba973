"""`study: scaling`: how each workload's throughput grows with the cluster, and what follows for a buyer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import cast

import numpy as np
import pandas as pd

from traincast.files.document import Document
from traincast.network.traffic import Floats
from traincast.predict.request import Request, Row
from traincast.predict.shortfall import shortfall
from traincast.progress import progress
from traincast.studies.decision.changes import Change, single_changes
from traincast.studies.decision.decide import Decision, Option, decide, much_faster
from traincast.studies.decision.rule import Rule, geometric_mean, priced_rule
from traincast.studies.decision.size import Reach, reach_of
from traincast.studies.experiment import Experiment, Grid, Share, name_of, settings_of
from traincast.studies.sweeps.step_detail import StepDetail, step_detail
from traincast.studies.sweeps.sweep import Sweep, run_sweep
from traincast.workers import Options

MAX_CURVES = 9  # in one chart, and options in a decision
MAX_FACETS = 12  # groups of charts, and workloads in a decision
MAX_PASSES = 2000  # of all the pipelines that are simulated again, for timelines or for single changes

# Nobody chooses these to be faster: each value is a question of its own, as each workload is.
CONDITIONS = frozenset(
    {"image_size", "sequence", "data", "input_samples_per_s", "jitter", "bookkeeping", "overlap_slowdown"}
    | {"slow_nodes", "degraded_links", "seed", "node.tcp_bandwidth"}
)


class Scaling(Experiment):
    min_efficiency: Share = 0.8
    """The report names the largest cluster that keeps this efficiency."""


@dataclass(frozen=True)
class CurveKeys:
    """Which swept keys tell a chart's curves apart, and which tell charts apart."""

    series: list[str]
    facets: list[str]


@dataclass(frozen=True, eq=False)
class Findings:
    """What a scaling study's table means. A workload here is one under one value of each swept condition."""

    keys: CurveKeys
    steps: dict[int, StepDetail]  # by row of the table: the largest size of each curve, or of the first one
    workloads: Sequence[str] = ()  # those that the decision is for
    left_out: Sequence[
        str
    ] = ()  # those that fit at no size, or at the largest only with other options, or are too many
    options: Sequence[Option] = ()  # at each workload's largest size; the best few, if there are many
    option_count: int = 0
    unfit: Sequence[str] = ()  # the options that do not fit in memory, or cannot run, at that size
    decision: Decision | None = None  # where there are two options or more
    reaches: dict[tuple[str, str], Reach] = field(default_factory=dict)  # by workload and option
    changes: dict[str, list[Change]] = field(default_factory=dict)  # to the chosen option, by workload
    shortfall: str = ""  # where nothing fits: by how much the nearest point misses, and what would make it fit
    against_measured: Sequence[Row] = ()  # where each workload is one point, and the study only tests its prediction

    @property
    def chosen(self) -> Option:
        return self.options[self.decision.winner if self.decision else 0]


def run_scaling(document: Document, options: Options) -> tuple[Scaling, Sweep, Findings]:
    experiment = settings_of(Scaling, document)
    sweep = run_sweep(Grid(document, experiment, {"nodes": [1, 2, 4, 8, 16, 32]}), experiment, options)
    with progress("Comparing the options"):
        return experiment, sweep, _findings(sweep, experiment)


def grouped(rows: pd.DataFrame, keys: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each named group, in the order of the sweep, with its rows by size."""
    for values, group in rows.groupby(keys, sort=False) if keys else [((), rows)]:
        yield name_of(keys, values), group.sort_values("nodes", kind="stable")


def usable(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that may be recommended: all but those known not to fit in memory."""
    return rows[~rows["fits"].eq(False)]


def _swept(sweep: Sweep) -> dict[str, int]:
    return {key: len(values) for key, values in sweep.grid.axes.items() if key != "nodes" and len(values) > 1}


def _curve_keys(sweep: Sweep) -> CurveKeys:
    sizes = _swept(sweep)
    series = [key for key in sizes if key.startswith("network.link") and sizes[key] <= MAX_CURVES][:1]
    curves = 1
    for key in () if series else sizes:
        if curves * sizes[key] <= MAX_CURVES:
            series.append(key)
            curves *= sizes[key]
    return CurveKeys(series, ["workload", *(key for key in sizes if key not in series)])


def _findings(sweep: Sweep, experiment: Scaling) -> Findings:
    swept, keys = _swept(sweep), _curve_keys(sweep)
    steps, ran = _steps(sweep, keys), sweep.ran
    is_measured = "measured_samples_per_s" in ran and ran["measured_samples_per_s"].notna().all()
    if is_measured and ran["workload"].is_unique and not experiment.fit_to_measured:
        return Findings(keys, steps, against_measured=_rows(ran))
    choices = [key for key in swept if key not in CONDITIONS]
    conditions = ["workload", *(key for key in swept if key in CONDITIONS)]
    every = ran.assign(_workload=_names(ran, conditions), _option=_names(ran, choices))
    rows = usable(every)
    places = _places(rows) if len(rows) else pd.DataFrame()
    workloads = list(places.columns)
    left_out = [name for name in every["_workload"].unique() if name not in workloads]
    if not workloads:
        nearest = sweep.points[int(every.sort_values(["memory_bytes", "nodes"]).index[0])].case
        return Findings(keys, steps, shortfall=shortfall(nearest))
    finalists = places.iloc[_finalists(sweep, places, choices)]
    options = [
        Option(str(name), [sweep.requests[at] for at in own], _rows(rows.loc[own]), _seconds(sweep, own))
        for name, own in zip(finalists.index, finalists.to_numpy().tolist(), strict=True)
    ]
    scatter = not {"placement", "network.routing"} & set(swept)
    decision = decide(options, _rule(sweep, finalists, choices), scatter=scatter) if options[1:] else None
    chosen = options[decision.winner if decision else 0]
    reaches = {}
    wanted = rows[rows["_workload"].isin(workloads) & rows["_option"].isin(finalists.index)]
    for (workload, option), own in wanted.sort_values("nodes").groupby(["_workload", "_option"], sort=False):
        curve = list(zip((sweep.requests[at] for at in own.index), _rows(own), strict=True))
        reaches[str(workload), str(option)] = reach_of(
            curve, experiment.min_efficiency, with_chance=option == chosen.name
        )
    changes = {workloads[at]: single_changes(chosen.requests[at], swept) for at in _affordable(chosen.requests)}
    unfit = [name for name in dict.fromkeys(_names(sweep.table, choices)) if name not in places.index]
    return Findings(keys, steps, workloads, left_out, options, len(places), unfit, decision, reaches, changes)


def _affordable(requests: Sequence[Request]) -> list[int]:
    """Return the places of those with the shortest pipelines: at least one, and up to MAX_PASSES in all."""
    passes = [prod(request.case.job().shortened) for request in requests]
    order = np.argsort(passes, kind="stable")
    return sorted(order[: max(1, int((np.cumsum(np.sort(passes)) <= MAX_PASSES).sum()))].tolist())


def _names(rows: pd.DataFrame, keys: list[str]) -> list[str]:
    return [name_of(keys, values) for values in rows[keys].astype(object).to_numpy().tolist()]


def _rows(rows: pd.DataFrame) -> list[Row]:
    return cast(list[Row], rows.to_dict("records"))


def _places(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the table's row for each option and workload, at the workload's largest size.

    An option must run every workload; if none does, the workloads are those of the option that runs most.
    """
    largest = rows[
        rows["nodes"]
        == rows.groupby([key for key in ("_workload", "machine") if key in rows])["nodes"].transform("max")
    ]
    places = largest.assign(_at=largest.index).pivot(index="_option", columns="_workload", values="_at")
    places = places.loc[largest["_option"].unique(), largest["_workload"].unique()[:MAX_FACETS]]
    runs = places.notna().to_numpy()
    return pd.DataFrame(places[places.columns[runs[runs.sum(axis=1).argmax()]]].dropna(), dtype=int)


def _seconds(sweep: Sweep, places: Sequence[int]) -> Floats:
    """Return the training time of these rows; without a length, or without a batch, what it is proportional to."""
    rows = sweep.table.loc[list(places)]
    if "train_s" in rows and rows["train_s"].notna().all():
        return rows["train_s"].to_numpy(float)
    work = rows["global_batch"].to_numpy(float, copy=True)
    for at in np.flatnonzero(np.isnan(work)).tolist():
        work[at] = sweep.points[places[at]].case.job().passes_per_step
    return np.asarray(rows["step_s"].to_numpy(float) / work)


def _rule(sweep: Sweep, places: pd.DataFrame, choices: list[str]) -> Rule:
    prices = sweep.table["cost_per_hour"].to_numpy(float)[places.to_numpy()]
    if (prices >= 0).all() and prices.any():
        return priced_rule([_rows(sweep.table.loc[own]) for own in places.to_numpy().tolist()])
    if not all(key.startswith(("network.link", "node.nics")) for key in choices):
        return Rule()
    topologies = [sweep.points[at].case.topology for at in places.iloc[:, 0]]
    # At equal line rates TCP counts as slower than RDMA.
    rates = [(one.node.nics * one.network.link.bandwidth, one.network.link.transport == "rdma") for one in topologies]
    order = {rate: at for at, rate in enumerate(sorted(set(rates)))}
    return Rule(grades=np.array([order[rate] for rate in rates], dtype=float))


def _finalists(sweep: Sweep, places: pd.DataFrame, choices: list[str]) -> list[int]:
    """Return, in the sweep's order, the winner, the options that it is measured against, and the next best."""
    rule = _rule(sweep, places, choices)
    seconds = _seconds(sweep, places.to_numpy().ravel().tolist()).reshape(places.shape)
    winner = rule.pick(seconds)
    needed = [winner, int(rule.regrets(seconds).argmin()), int(geometric_mean(seconds).argmin())]
    if rule.per_hour is None:
        needed += seconds.argmin(axis=0).tolist()
    else:
        needed += [int(rule.per_hour[:, 0].argmin()), much_faster(seconds, seconds * rule.per_hour, winner) or winner]
    ranked = list(dict.fromkeys([*needed, *np.argsort(rule.regrets(seconds), kind="stable").tolist()]))
    return sorted(ranked[: max(MAX_CURVES, len(set(needed)))])


def _steps(sweep: Sweep, keys: CurveKeys) -> dict[int, StepDetail]:
    facets = [own for _, own in grouped(sweep.ran, keys.facets)]
    drawn = facets if len(facets) <= MAX_FACETS else facets[:1]
    places = [int(curve.index[-1]) for own in drawn for _, curve in grouped(own, keys.series)]
    requests = [sweep.requests[at] for at in (places if drawn is facets else places[:1])]
    return {places[at]: step_detail(requests[at]) for at in _affordable(requests)}
