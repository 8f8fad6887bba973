"""The report of a plan: what to rent or buy, what speaks against it, and all candidates by time and cost."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from traincast.predict.cost import format_money
from traincast.report.assumptions import record_of
from traincast.report.layouts import layout_name
from traincast.report.narrator import Narrator
from traincast.report.outputs import Report
from traincast.report.page import Block, Bullets, Chart, Heading, TableBlock, Text
from traincast.report.sweeps.assumptions import assumptions, results, topologies, trust, warnings
from traincast.report.sweeps.step_charts import breakdown_chart
from traincast.report.theme import INK, MUTED, SYMBOLS, figure, log_axis, plain, series_colour
from traincast.report.wording import chance_words, listed, share_near, times_as_fast, times_as_much
from traincast.studies.decision.rule import TIE
from traincast.studies.experiment import name_of
from traincast.studies.plan.study import Choice, Plan, overshoots
from traincast.studies.sweeps.scaling import grouped
from traincast.studies.sweeps.sweep import Sweep
from traincast.units import counted, format_amount, format_seconds

MAX_CHARTED = 4000  # candidates; beyond, those furthest from the Pareto front are left to results.csv
MAX_LISTED = 6  # of the front
MARGIN = 1.15  # around the points of the chart
SAFE_CHANCE = 0.9
NEAR_MISS = 0.03  # a limit that is passed by no more than this


def plan_report(plan: Plan, sweep: Sweep, choice: Choice) -> Report:
    chosen, (answer, *reasons) = _chosen(choice), _advice(plan, sweep, choice)
    outcomes = [f"{title}: {_name(sweep, row)}: {_outcome(plan, sweep, row)}" for row, title in chosen.items()]
    cautions = [*warnings(sweep), trust(sweep)]
    blocks: list[Block] = [Text(line, "warning") for line in sweep.surprises]
    blocks += [Text(answer, "answer" if choice.cheapest is not None else "warning")]
    if choice.pareto:
        chart, table = _cost_time_chart(plan, sweep, choice, chosen), _options_table(plan, sweep, choice, chosen)
        blocks += [chart, *map(Text, reasons), table]
    blocks += [Text(line, "warning") for line in cautions]
    if chosen:
        steps = breakdown_chart(sweep.table.loc[list(chosen)], list(chosen.values()), "Where each step's time goes.")
        blocks += [Heading("In detail", tag=str(sweep.table.at[next(iter(chosen)), "basis"])), Bullets(outcomes), steps]
    return Report(
        plan.title or f"Plan: {Path(sweep.grid.document.origin).stem}",
        _goal(plan, sweep),
        blocks + assumptions(sweep),
        results(sweep),
        [*sweep.surprises, answer, *reasons, "", *outcomes, "", *cautions],
        sweep.inputs,
        record_of(topologies(sweep)),
    )


def _chosen(choice: Choice) -> dict[int, str]:
    """Return the title of each row that the answer names."""
    titles: dict[int, list[str]] = {}
    picks = {"cheapest": choice.cheapest, "best trade-off": choice.trade_off, "fastest": choice.fastest}
    for title, row in (picks | {"nearest miss": choice.nearest_miss}).items():
        if row is not None:
            titles.setdefault(row, []).append(title)
    return {row: listed(names).capitalize() for row, names in titles.items()}


def _advice(plan: Plan, sweep: Sweep, choice: Choice) -> list[str]:
    """Return the recommendation, and then what a reader should weigh against it."""
    if choice.cheapest is None:
        if choice.nearest_miss is None:
            return ["No plan qualifies: the model fits in memory on no cluster that was tried."]
        row = choice.nearest_miss
        return [f"No plan qualifies. The nearest is {_name(sweep, row)}, which {_misses(plan, sweep, row)}."]
    best, figures = choice.cheapest, sweep.table.iloc[choice.cheapest]
    limited = plan.deadline or plan.budget or plan.purchase_budget or plan.min_efficiency
    lowest = sweep.table["train_cost"][sweep.table["qualifies"]].min()
    least = "the least" if figures["train_cost"] == lowest else f"within {TIE:.0%} of the least"
    answer = (
        f"{plan.pricing.capitalize()} {_name(sweep, best)}: training takes {format_seconds(figures['train_s'])} and "
        f"costs {format_money(figures['train_cost'], plan.currency)}, {least} of all plans"
        f"{' within your limits' if limited else ''}."
    )
    if choice.trade_off is not None and choice.trade_off != best:
        answer += f" If time matters, {_against(sweep, choice.trade_off, best)}."
    lines = [
        answer,
        *_sureness(plan, sweep, choice),
        *_deadline_risk(plan, sweep, best),
        *_near_misses(plan, sweep, best),
    ]
    for change in choice.changes[:1]:
        gain = f"Training is then {times_as_fast(1 + change.gain)}"
        lines.append(f"The best single change: {change.words} ({change.key}: {change.value}). {gain}.")
    return lines


def _sureness(plan: Plan, sweep: Sweep, choice: Choice) -> Iterator[str]:
    """Yield how the cheapest stands against the cheapest plans on other hardware, and what would reverse it."""
    if not (decision := choice.decision):
        return
    best, rival, *_ = choice.compared
    yield f"On other hardware, {_against(sweep, rival, best)}."
    names = [_name(sweep, row, short=True) for row in choice.compared]
    yield from Narrator(decision, names, [sweep.grid.entries[0].name], plan.currency).sureness()


def _cheapest(rows: pd.DataFrame) -> int:
    return int(rows.index[int(rows["train_cost"].argmin())])


def _against(sweep: Sweep, row: int, best: int) -> str:
    own, other = sweep.table.iloc[row], sweep.table.iloc[best]
    speed, cost = other["train_s"] / own["train_s"], own["train_cost"] / other["train_cost"]
    return f"{_name(sweep, row, short=True)} is {times_as_fast(speed)} and costs {times_as_much(cost)}"


def _deadline_risk(plan: Plan, sweep: Sweep, best: int) -> Iterator[str]:
    if not plan.deadline:
        return
    chance, good = sweep.table["deadline_chance"], sweep.table[sweep.table["qualifies"]]
    words = f"Its chance of meeting the deadline is {chance_words(chance[best])}."
    if chance[best] < SAFE_CHANCE and len(safe := good[good["deadline_chance"] >= SAFE_CHANCE]):
        row = _cheapest(safe)
        words += f" To be safer ({chance_words(chance[row])}), {_against(sweep, row, best)}."
    yield words


def _near_misses(plan: Plan, sweep: Sweep, best: int) -> Iterator[str]:
    rows = sweep.ran[sweep.ran["train_cost"] < (1 - TIE) * sweep.table["train_cost"][best]]
    near = rows[overshoots(rows, plan).max(axis=1) <= 1 + NEAR_MISS]
    if len(near):
        row = _cheapest(near)
        yield f"A near miss: {_against(sweep, row, best)}, but {_misses(plan, sweep, row)}."


def _goal(plan: Plan, sweep: Sweep) -> str:
    limits = []
    if plan.max_global_batch:
        limits.append(f"a global batch of at most {plan.max_global_batch:,}")
    if plan.deadline:
        limits.append(f"a deadline of {format_seconds(plan.deadline)}")
    if plan.budget:
        limits.append(f"a budget of {format_money(plan.budget, plan.currency)}")
    if plan.purchase_budget:
        limits.append(f"at most {format_money(plan.purchase_budget, plan.currency)} of hardware")
    if plan.min_efficiency:
        limits.append(f"at least {plan.min_efficiency:.0%} efficiency")
    length = f"{plan.tokens / 1e9:,.4g} billion tokens" if plan.tokens else f"{plan.train_samples:,.0f} samples"
    cost = "rent" if plan.pricing == "rent" else "the purchase, written off over the hours of training, plus power"
    currency = "" if "currency" in plan.model_fields_set else f", with prices taken to be in {plan.currency}"
    return (
        f"{sweep.grid.entries[0].name}, {length}{', with ' if limits else ''}{', '.join(limits)}. "
        f"{counted(len(sweep.table), 'candidate')}, each in its fastest layout. Cost is {cost}{currency}. "
        f"Checkpoints and failures are {'counted' if plan.training and plan.training.goodput else 'left out'}."
    )


def _name(sweep: Sweep, row: int, *, short: bool = False) -> str:
    """Return the machines, the swept keys, and unless `short` the layout that the search chose."""
    point, case = sweep.points[row], sweep.points[row].case
    swept = [key for key in sweep.grid.axes if key not in ("nodes", "topology") and point.labels[key] != "default"]
    words = f"{case.settings.nodes:,} x {case.topology.name}"
    if swept:
        words += f", {name_of(swept, [point.labels[key] for key in swept])}"
    searched = point.labels.keys() - {"workload", *sweep.grid.axes}
    return f"{words} with {layout_name(case.job())}" if searched and not short else words


def _misses(plan: Plan, sweep: Sweep, row: int) -> str:
    ratios = overshoots(sweep.table.iloc[[row]], plan).iloc[0].drop("memory")
    misses = [f"the {limit} limit by {over - 1:.{int(over < 1.1)}%}" for limit, over in ratios[ratios > 1].items()]
    return f"misses {listed(misses)}"


def _outcome(plan: Plan, sweep: Sweep, row: int) -> str:
    figures = sweep.table.iloc[row]
    times = [format_seconds(figures[f"{end}train_s"]) for end in ("", "low_", "high_")]
    costs = [format_money(figures[f"{end}train_cost"], plan.currency) for end in ("", "low_", "high_")]
    words = "takes {} ({} to {}) and costs {} ({} to {})".format(*times, *costs)
    words += f", at {figures['efficiency']:.0%} efficiency. "
    if plan.pricing == "buy":
        words += f"The hardware takes {format_money(figures['purchase_cost'], plan.currency)} to buy. "
    words += f"Its step is limited by {figures['bottleneck']}."
    if figures["misses"]:
        words += f" It {_misses(plan, sweep, row)}."
    return words


def _cost_time_chart(plan: Plan, sweep: Sweep, choice: Choice, chosen: dict[int, str]) -> Chart:
    rows = sweep.ran[~sweep.ran["misses"].str.contains("memory|global batch")]
    nearest = (rows["train_s"] * rows["train_cost"]).nsmallest(MAX_CHARTED).index
    rows = rows.loc[nearest.union([*choice.pareto, *(row for row in chosen if row in rows.index)]).unique()]
    keys = [key for key in ("topology", "network.link") if len(sweep.grid.axes.get(key, ())) > 1][:1]
    unit, unit_s = ("days", 86400) if rows["train_s"].median() > 3 * 86400 else ("hours", 3600)
    hover = f"%{{hovertext}}<br>%{{x:,.3~r}} {unit}, %{{y:,.3~r}} {plain(plan.currency)}<extra></extra>"

    def points(own: pd.DataFrame, **style: Any) -> dict[str, Any]:
        return {
            "type": "scatter",
            "mode": "markers",
            "x": (own["train_s"] / unit_s).tolist(),
            "y": own["train_cost"].tolist(),
            "hovertext": [plain(_name(sweep, row, short=True)) for row in own.index],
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
        text = plain(f"Budget: {format_money(plan.budget, plan.currency)}")
        chart.add_annotation(label, x=1, xref="paper", xanchor="right", y=math.log10(plan.budget), text=text)
    caption = "Each point is a candidate that fits in memory; pale ones miss a limit. Bars are 80% intervals."
    return Chart(chart, caption, traces)


def _options_table(plan: Plan, sweep: Sweep, choice: Choice, chosen: dict[int, str]) -> TableBlock:
    """List the plans that the answer names, among others along the Pareto front."""
    last = len(choice.pareto) - 1
    along = {choice.pareto[turn * last // (MAX_LISTED - 1)] for turn in range(MAX_LISTED)}
    shown, lines = sorted(along | set(chosen), key=lambda row: sweep.table["train_s"][row]), []
    for row in shown:
        figures = sweep.table.iloc[row]
        verdict = chosen.get(row, "")
        if row == choice.cheapest:
            verdict = f"Recommended: {verdict.lower()}"
        elif figures["misses"]:
            verdict = f"{verdict}: misses {figures['misses']}" if verdict else f"Misses {figures['misses']}"
        cells = {"Plan": _name(sweep, row), "Verdict": verdict, "Time": format_seconds(figures["train_s"])}
        cells[f"Cost ({plan.currency})"] = format_amount(figures["train_cost"])
        if plan.pricing == "buy":
            cells[f"To buy ({plan.currency})"] = format_amount(figures["purchase_cost"])
        cells["Efficiency"] = share_near(figures["efficiency"], plan.min_efficiency or -1.0)
        if plan.deadline:
            cells["Chance of the deadline"] = chance_words(figures["deadline_chance"])
        lines.append(cells)
    marked = [at for at, row in enumerate(shown) if row in (choice.cheapest, choice.trade_off, choice.nearest_miss)]
    return TableBlock(list(lines[0]), [list(cells.values()) for cells in lines], 2, marked)
