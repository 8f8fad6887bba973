"""The report of a plan: what to rent or buy, what speaks against it, and all candidates by time and cost."""

import math
from pathlib import Path
from textwrap import wrap
from typing import Any

import pandas as pd

from traincast.predict.cost import format_money
from traincast.report.assumptions import record_of
from traincast.report.outputs import Report
from traincast.report.page import Chart, Heading
from traincast.report.sweeps.advice import Advice, hardware_name
from traincast.report.sweeps.assumptions import assumptions, results, topologies
from traincast.report.sweeps.step_charts import breakdown_chart
from traincast.report.theme import INK, MUTED, SYMBOLS, figure, log_axis, plain, series_colour
from traincast.studies.plan.study import Choice, Plan
from traincast.studies.sweeps.scaling import grouped
from traincast.studies.sweeps.sweep import Sweep
from traincast.units import format_seconds

MAX_CHARTED = 4000  # candidates; beyond, those furthest from the Pareto front are left to results.csv
TIP_WIDTH = 24  # characters: half a phone's screen
MARGIN = 1.15  # around the points of the chart


def plan_report(plan: Plan, sweep: Sweep, choice: Choice) -> Report:
    advice = Advice(plan, sweep, choice)
    chosen, first = advice.chosen, advice.first_screen()
    blocks = first.blocks()
    if choice.pareto:
        blocks.append(_cost_time_chart(plan, sweep, choice, chosen))
    if chosen:
        steps = breakdown_chart(sweep.table.loc[list(chosen)], list(chosen.values()), "Where each step's time goes.")
        blocks += [Heading("In detail", tag=str(sweep.table.at[next(iter(chosen)), "basis"])), steps]
    return Report(
        plan.title or f"Plan: {Path(sweep.grid.document.origin).stem}",
        advice.goal(),
        blocks + assumptions(sweep),
        results(sweep),
        first.lines(explain=False),
        sweep.inputs,
        record_of(topologies(sweep)),
        explained=first.lines(explain=True),
    )


def _cost_time_chart(plan: Plan, sweep: Sweep, choice: Choice, chosen: dict[int, str]) -> Chart:
    rows = sweep.ran[~sweep.ran["misses"].str.contains("memory|global batch")]
    nearest = (rows["train_s"] * rows["train_cost"]).nsmallest(MAX_CHARTED).index
    rows = rows.loc[nearest.union([*choice.pareto, *(row for row in chosen if row in rows.index)]).unique()]
    keys = [key for key in ("machine", "topology", "network.link") if len(sweep.grid.axes.get(key, ())) > 1][:1]
    unit, unit_s = ("days", 86400) if rows["train_s"].median() > 3 * 86400 else ("hours", 3600)
    hover = f"%{{hovertext}}<br>%{{x:,.3~r}} {unit}<br>%{{y:,.3~r}} {plain(plan.currency)}<extra></extra>"

    def points(own: pd.DataFrame, **style: Any) -> dict[str, Any]:
        return {
            "type": "scatter",
            "mode": "markers",
            "x": (own["train_s"] / unit_s).tolist(),
            "y": own["train_cost"].tolist(),
            "hovertext": ["<br>".join(map(plain, wrap(hardware_name(sweep, row), TIP_WIDTH))) for row in own.index],
            "hovertemplate": hover,
            **style,
        }

    line = {"color": MUTED, "shape": "hv"}
    traces = [points(sweep.table.loc[choice.pareto], mode="lines", name="Pareto front", line=line)]
    for at, (name, own) in enumerate(grouped(rows, keys)):
        colours = [series_colour(at, 0.9 if good else 0.25) for good in own["qualifies"]]
        marker = {"color": colours, "symbol": SYMBOLS[at % len(SYMBOLS)], "size": 7}
        entry = {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "legendgroup": at}
        traces += [
            entry | {"name": plain(name) if keys else "Candidates", "marker": marker | {"color": series_colour(at)}}
        ]
        traces += [points(own, marker=marker, showlegend=False, legendgroup=at)]
    for (row, title), symbol in zip(chosen.items(), ("circle-open", "diamond-open", "square-open"), strict=False):
        best = sweep.table.loc[[row]]
        bars = {
            f"error_{axis}": {
                "array": ((best[f"high_{key}"] - best[key]) / scale).tolist(),
                "arrayminus": ((best[key] - best[f"low_{key}"]) / scale).tolist(),
                "thickness": 1,
                "visible": row == next(iter(chosen)),
            }
            for axis, key, scale in (("x", "train_s", unit_s), ("y", "train_cost", 1))
        }
        traces.append(
            points(best, name=title, marker={"color": INK, "symbol": symbol, "size": 15, "line": {"width": 2}}, **bars)
        )
    chart = figure(f"Training time ({unit})", f"Training cost ({plan.currency})", height=440)
    first = sweep.table.loc[list(chosen)[:1]]
    for axis, key, scale, limit in (("x", "train_s", unit_s, plan.deadline), ("y", "train_cost", 1, plan.budget)):
        shown = [*rows[key], *first[f"low_{key}"], *first[f"high_{key}"], limit or rows[key].min()]
        low, high = min(shown) / scale / MARGIN, max(shown) / scale * MARGIN
        if not low:  # what costs nothing has no place on a logarithmic axis
            continue
        chart.update_layout({f"{axis}axis": log_axis(low, high) | {"range": [math.log10(low), math.log10(high)]}})
    dashed, label = (
        {"color": INK, "dash": "dash", "width": 1},
        {"showarrow": False, "bgcolor": "white", "yanchor": "top"},
    )
    if plan.deadline:  # on a logarithmic axis, plotly places a line by its value and a label by the logarithm
        chart.add_vline(due := plan.deadline / unit_s, line=dashed)
        chart.add_annotation(
            label, x=math.log10(due), y=1, yref="paper", text=f"Deadline: {format_seconds(plan.deadline)}"
        )
    if plan.budget:
        chart.add_hline(plan.budget, line=dashed)
        height = math.log10(plan.budget) if chart.layout.yaxis.type == "log" else plan.budget
        text = plain(f"Budget: {format_money(plan.budget, plan.currency)}")
        chart.add_annotation(label, x=1, xref="paper", xanchor="right", y=height, text=text)
    caption = "Each point is a candidate that fits in memory; pale ones miss a limit. Bars are 80% intervals."
    return Chart(chart, caption, traces)
