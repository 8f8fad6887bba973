"""`study: plan`: the cheapest and the fastest way to train within a deadline, a budget or an efficiency floor.

Each size and machine is a candidate, in the fastest layout that the search finds for it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, cast

import numpy as np
import pandas as pd
from pydantic import Field

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.schema import Count, Positive, Seconds
from traincast.predict.case import TOPOLOGY_KEYS, Case
from traincast.predict.request import Request, Row, predict_rows
from traincast.studies.decision.changes import Change, single_changes
from traincast.studies.decision.decide import Decision, Option, decide
from traincast.studies.decision.rule import Rule, priced_rule
from traincast.studies.experiment import Experiment, Grid, Share, settings_of
from traincast.studies.plan.search import search_under_fit
from traincast.studies.plan.space import Space
from traincast.studies.sweeps.choices import with_choices
from traincast.studies.sweeps.sweep import Sweep, run_sweep
from traincast.uncertainty.interval import chance_below
from traincast.units import counted
from traincast.workers import Options

MAX_COMPARED = 4
# What the search chooses itself, or what would pass the cap on the global batch.
_SEARCHED = ("strategy", "zero_stage", "shard_nodes", "virtual_stages", "accumulation")


class Plan(Experiment):
    max_global_batch: Count | None = None
    """The largest batch, over all devices, with which the model still converges; or set `global_batch`."""
    max_nodes: Annotated[Count, Field(le=MAX_NODES)] = 64
    deadline: Seconds | None = None
    budget: Positive | None = None
    """For this training: its rent, or the part of a purchase that is written off while it runs, with power."""
    purchase_budget: Positive | None = None
    """With `pricing: buy`, for the hardware itself."""
    min_efficiency: Share | None = None


@dataclass(frozen=True)
class Choice:
    """Rows of the sweep's table."""

    cheapest: int | None  # of those that qualify, with ties broken by the rule: the recommendation
    fastest: int | None
    trade_off: int | None  # with the least product of time and cost
    nearest_miss: int | None  # where nothing qualifies
    pareto: list[int]  # of all that fit, those that no other beats in both time and cost; fastest first
    compared: Sequence[int] = ()  # the cheapest, and then its nearest rivals on other machines or networks, or that tie
    decision: Decision | None = None  # among those
    changes: Sequence[Change] = ()  # that would speed up the cheapest, and that the search does not try


@dataclass(frozen=True)
class _BestLayouts:
    """Predicts each request in its fastest layout; where none fits, in its smallest."""

    max_global_batch: int | None

    def __call__(self, requests: list[Request]) -> list[Row]:
        rows = []
        for request in requests:
            found = search_under_fit(request, self.max_global_batch)
            choices = next(iter(found.best), found.smallest) or {}
            (row,) = predict_rows([replace(request, case=with_choices(request.case, choices))])
            rows.append(row | {"settings": dict(choices)})
        return rows


def run_plan(document: Document, options: Options) -> tuple[Plan, Sweep, Choice]:
    plan = settings_of(Plan, document)
    if len(plan.workloads) > 1:
        raise document.error(("workloads",), "a plan is for one workload")
    if not plan.training:
        cause = "a plan needs the length of training: tokens, samples, or epochs and epoch_samples"
        raise document.error(("samples",), cause)
    grid = Grid(document, plan, {"nodes": _sizes(document, plan)})
    if plan.purchase_budget and "buy" not in (plan.pricing, *(one.pricing for one, _ in grid.machines)):
        raise document.error(("purchase_budget",), 'goes with "pricing: buy"')

    def keep(case: Case) -> bool:
        if "max_nodes" in document.data and case.settings.nodes > plan.max_nodes:
            raise document.error(("max_nodes",), "is below the nodes that the file lists; remove one of them")
        if plan.max_global_batch and (case.settings.global_batch or 0) > plan.max_global_batch:
            return False
        if "nodes" not in grid.axes:  # a size that was asked for gets a row, which says why it cannot run
            return True
        try:
            return next(Space(case, plan.max_global_batch).splits(), None) is not None
        except InputError:  # its row says why
            return True

    sweep = run_sweep(grid, plan, options, keep, _BestLayouts(plan.max_global_batch))
    table, ran = sweep.table, sweep.ran
    if ran["cost_per_hour"].isna().any():
        name = sweep.points[ran.index[ran["cost_per_hour"].isna()][0]].case.topology.name
        cause = sweep.unpriced or f'{name} has no node.price_per_hour; for what you own, set "pricing: own"'
        raise InputError(f"{document.origin}: a plan needs prices: {cause}")
    if plan.budget and plan.pricing == "buy" and not plan.purchase_budget:
        sweep.notes.append(
            "budget limits only what this training uses up; purchase_budget limits the hardware's price."
        )
    if "nodes" in plan.sweep and (dropped := math.prod(map(len, grid.axes.values())) - len(table)):
        cause = "pass the cap on the global batch, or cannot share it out"
        sweep.background.append(f"Left out: {counted(dropped, 'combination')} that would {cause}.")
    misses = overshoots(table, plan)
    table["qualifies"] = table["error"].isna() & (misses.max(axis=1) <= 1)
    table["misses"] = [", ".join(misses.columns[row > 1]) for row in misses.to_numpy()]
    if plan.deadline:
        times = table[["train_s", "low_train_s", "high_train_s"]].to_numpy()
        table["deadline_chance"] = [chance_below(plan.deadline, *row) for row in times]
    choice = _choose(sweep.ran, misses, plan)
    table["recommended"] = table.index == choice.cheapest
    return plan, sweep, _weighed(sweep, choice, plan)


def _sizes(document: Document, plan: Plan) -> list[int]:
    """Return the numbers of nodes to try where the file gives none. Raises InputError if the batch is left open."""
    case = next(Grid(document, plan).points()).case
    if not (case.settings.global_batch or plan.max_global_batch):
        raise document.error(("max_global_batch",), "required, unless global_batch is set")
    if not (case.settings.global_batch or case.settings.batch or case.architecture or case.workload().batch):
        raise document.error(("workloads",), "the trace does not state its batch size; set batch")
    steps = (1, 1.5) if Space(case).model else (1, 1.25, 1.5, 1.75)  # a split model needs sizes with many divisors
    counts = {int(step * 2**power) for power in range(21) for step in steps} | {plan.max_nodes}
    return sorted(count for count in counts if count <= plan.max_nodes)


def overshoots(table: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """Return each candidate's figures over their limits: above 1 is a miss."""
    ratios = {"global batch": table["global_batch"].astype(float) / (plan.max_global_batch or math.inf)}
    ratios["memory"] = table["fits"].eq(False).map({True: math.inf, False: 0.0})
    if plan.deadline:
        ratios["deadline"] = table["train_s"] / plan.deadline
    if plan.budget:
        ratios["budget"] = table["train_cost"] / plan.budget
    if plan.purchase_budget:
        ratios["purchase budget"] = table["purchase_cost"] / plan.purchase_budget
    if plan.min_efficiency:
        ratios["efficiency"] = plan.min_efficiency / table["efficiency"]
    return pd.DataFrame(ratios)


def _rule(rows: pd.DataFrame, plan: Plan) -> Rule:
    return priced_rule([[cast(Row, row)] for row in rows.to_dict("records")], hurried=bool(plan.deadline))


def _choose(rows: pd.DataFrame, misses: pd.DataFrame, plan: Plan) -> Choice:
    worst = misses.loc[rows.index].max(axis=1)
    allowed = rows[(misses.loc[rows.index, ["global batch", "memory"]] <= 1).all(axis=1)]
    by_time = allowed.sort_values(["train_s", "train_cost"], kind="stable")
    pareto = by_time.index[by_time["train_cost"] < by_time["train_cost"].cummin().shift(fill_value=np.inf)].tolist()
    good = by_time[by_time["qualifies"]]
    if good.empty:
        nearest = int(worst.index[int(worst.argmin())]) if math.isfinite(worst.min()) else None
        return Choice(None, None, None, nearest, pareto)
    cheapest = _rule(good, plan).pick(good[["train_s"]].to_numpy(float))
    trade_off = (good["train_s"] * good["train_cost"]).argmin()
    return Choice(int(good.index[int(cheapest)]), int(good.index[0]), int(good.index[int(trade_off)]), None, pareto)


def _weighed(sweep: Sweep, choice: Choice, plan: Plan) -> Choice:
    """Add how sure the cheapest is to be so, and what would speed it up."""
    if choice.cheapest is None:
        return choice
    good = sweep.ran[sweep.ran["qualifies"]].sort_values(["recommended", "train_cost"], ascending=[False, True])
    hardware = [key for key in sweep.grid.axes if key.partition(".")[0] in ("machine", "topology", *TOPOLOGY_KEYS)]
    rows = (good[~good[hardware].astype(str).duplicated()] if hardware else good[:1]).index[:MAX_COMPARED].tolist()
    if (least := int(good.index[int(good["train_cost"].argmin())])) not in rows:
        rows.append(least)
    figures = [{str(key): value for key, value in sweep.table.iloc[row].items()} for row in rows]
    options = [
        Option(str(row), [sweep.requests[row]], [own], np.array([own["train_s"]]))
        for row, own in zip(rows, figures, strict=True)
    ]
    decision = decide(options, _rule(good.loc[rows], plan), winner=0) if rows[1:] else None
    changes = single_changes(sweep.requests[choice.cheapest], skip=[*_SEARCHED, *sweep.grid.axes])
    return replace(choice, compared=rows, decision=decision, changes=changes)
