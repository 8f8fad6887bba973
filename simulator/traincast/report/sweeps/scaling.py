"""The report of a scaling study: the answer, then throughput, efficiency, the step, and the assumptions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from traincast.export.chrome_trace import chrome_trace
from traincast.report.assumptions import record_of
from traincast.report.first_screen import FirstScreen
from traincast.report.outputs import Report
from traincast.report.page import Block, Chart, Dropdown, Filtered, Folded, Heading, TableBlock, Text
from traincast.report.sweeps.against_measured import agreement_blocks
from traincast.report.sweeps.answer import Answer
from traincast.report.sweeps.assumptions import assumptions, results, sweep_notes, topologies
from traincast.report.sweeps.curves import Trace, against_nodes, curves, guide, measured_points
from traincast.report.sweeps.decision import (
    change_blocks,
    options_table,
    placement_blocks,
    reach_table,
    sizes_table,
    speed_chart,
)
from traincast.report.sweeps.model_charts import step_blocks
from traincast.report.sweeps.step_charts import breakdown_chart
from traincast.studies.experiment import name_of
from traincast.studies.sweeps.scaling import MAX_CURVES, MAX_FACETS, CurveKeys, Findings, Scaling, grouped
from traincast.studies.sweeps.sweep import Sweep
from traincast.units import counted, format_amount, format_bytes, format_seconds
from traincast.workloads.workload import weakest

_NOT_DRAWN = "This pipeline is long, and takes seconds to simulate again. A study of it alone draws it."


def scaling_report(experiment: Scaling, sweep: Sweep, findings: Findings) -> Report:
    answer, keys, rows = Answer(experiment, findings), findings.keys, sweep.ran
    notes = sweep_notes(sweep, experiment, answer.decisive(), answer.background())
    if findings.against_measured:  # the answer itself gives their error
        notes = replace(notes, warnings=[line for line in notes.warnings if not line.startswith("Against")])
    table, overview = _overview(answer, sweep)
    found = bool(findings.options or findings.against_measured)
    first = FirstScreen(sweep.surprises, answer.recommendation(), answer.support(), table, notes, found)
    blocks = [*first.blocks(), *overview]
    if decision := findings.decision:
        blocks += placement_blocks(findings, decision)
    blocks += [*change_blocks(findings), Heading("In detail", tag=weakest(rows["basis"]))]
    facets = dict(grouped(rows, keys.facets))
    colours = {name: at for at, (name, _) in enumerate(grouped(rows, keys.series))}
    if len(facets) > MAX_FACETS:  # drop-downs then filter two charts, in place of a section for each combination
        blocks.append(_filtered(sweep, keys, facets, colours, experiment.min_efficiency))
    else:
        blocks.append(Dropdown("Show", {name: _details(answer, sweep, own, colours) for name, own in facets.items()}))
    strong = any(point.case.settings.global_batch for point in sweep.points)
    kind = "Strong scaling: the global batch is fixed" if strong else "Weak scaling: each GPU keeps its batch"
    meaning = "100% efficiency means that N GPUs train N times as fast as one"
    if any(one.prediction and one.prediction.baseline_devices > 1 for one in findings.steps.values()):
        meaning = "Efficiency is a GPU's speed, over its speed in the smallest job that holds the model"
    return Report(
        experiment.title or f"Scaling study: {Path(sweep.grid.document.origin).stem}",
        f"{kind}. {meaning}." if rows.groupby("workload")["nodes"].nunique().max() > 1 else f"{meaning}.",
        blocks + assumptions(sweep),
        results(sweep),
        first.lines(explain=False),
        sweep.inputs,
        record_of(topologies(sweep)),
        chrome_trace(next(iter(findings.steps.values())).result),
        first.lines(explain=True),
    )


def _overview(answer: Answer, sweep: Sweep) -> tuple[TableBlock | None, list[Block]]:
    """Return the first screen's table, and the chart and the table that follow it."""
    findings, floor = answer.findings, answer.experiment.min_efficiency
    if decision := findings.decision:
        blocks: list[Block] = [speed_chart(findings, decision)]
        if findings.option_count > len(findings.options):
            blocks.append(Text(f"The best of {findings.option_count:,} options; results.csv has them all.", "note"))
        if answer.asks_how_far:
            ranges = Folded("How far each size could be off", [reach_table(answer, with_ranges=True)])
            return reach_table(answer), [ranges, *blocks, options_table(answer, decision)]
        if answer.has_curves:
            blocks += [Heading(f"Most nodes that keep {floor:.0%} efficiency"), reach_table(answer, with_ranges=True)]
        return options_table(answer, decision), blocks
    if not findings.options:
        return None, agreement_blocks(findings.against_measured) if findings.against_measured else []
    own = {name: pd.DataFrame(findings.reaches[name, findings.chosen.name].rows) for name in findings.workloads}
    sizes = sorted(set(sweep.ran["nodes"]))
    traces = curves(dict(list(own.items())[:MAX_CURVES]), "efficiency", {name: at for at, name in enumerate(own)}, 100)
    traces.append(guide(f"{floor:.0%}", sizes, [100 * floor] * len(sizes)))
    return sizes_table(answer), [against_nodes("Efficiency (%)", traces, "", height=280)]


def _measured(sweep: Sweep, keys: CurveKeys, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the runs that belong beside one chart's rows: none that states another value of the chart's keys."""
    measured = sweep.measured
    for key in keys.facets:
        if key in measured and (label := str(rows[key].iloc[0]).lower()) != "default":
            stated = measured[key].map(lambda value: str(value).lower().removesuffix(".0"))
            measured = measured[measured[key].isna() | stated.eq(label.removesuffix(".0"))]
    return measured


def _speed_column(sweep: Sweep) -> tuple[str, str]:
    """Return what the throughput chart shows, and its title. Measured runs are in samples."""
    table = sweep.table
    ran = table["error"].isna()
    if sweep.measured.empty and table["tokens_per_s"][ran].notna().all():
        return "tokens_per_s", "Throughput (tokens/s)"
    if table["samples_per_s"][ran].notna().all():
        return "samples_per_s", "Throughput (samples/s)"
    return "step_s", "Time per step (ms)"


def _traces(
    sweep: Sweep, keys: CurveKeys, rows: pd.DataFrame, colours: dict[str, int], floor: float
) -> tuple[list[Trace], list[Trace]]:
    """Return the traces of the throughput chart (of step time, if a batch is unknown) and of the efficiency chart."""
    column, _ = _speed_column(sweep)
    has_rate, scale = column != "step_s", 1e3 if column == "step_s" else 1.0
    if column == "tokens_per_s":
        rows = rows.assign(
            **{
                f"{end}{column}": rows[column] / rows["samples_per_s"] * rows[f"{end}samples_per_s"]
                for end in ("low_", "high_")
            }
        )
    series = dict(grouped(rows, keys.series))
    speed, efficiency = curves(series, column, colours, scale), curves(series, "efficiency", colours, 100)
    perfect = rows[column] / rows["efficiency"] if has_rate else rows[column] * rows["efficiency"] * scale
    ideal = perfect.groupby(rows["nodes"]).agg("max" if has_rate else "min")
    measured, sizes = _measured(sweep, keys, rows), ideal.index.tolist()
    strong = "strong_" if sweep.points[rows.index[0]].case.settings.global_batch else ""
    speed += [guide("ideal", sizes, ideal.tolist()), *measured_points(measured, column, scale)]
    efficiency += [guide(f"{floor:.0%}", sizes, [100 * floor] * len(sizes))]
    return speed, efficiency + measured_points(measured, f"{strong}efficiency", 100)


def _charts(sweep: Sweep, speed: list[Trace], efficiency: list[Trace]) -> list[Chart]:
    _, title = _speed_column(sweep)
    crosses = " A cross does not fit in memory." if sweep.ran["fits"].eq(False).any() else ""
    return [against_nodes(title, speed, crosses, log=True), against_nodes("Efficiency (%)", efficiency, "")]


def _details(answer: Answer, sweep: Sweep, rows: pd.DataFrame, colours: dict[str, int]) -> list[Block]:
    keys = answer.findings.keys
    speed, efficiency = _charts(sweep, *_traces(sweep, keys, rows, colours, answer.experiment.min_efficiency))
    steps: dict[str, list[Block]] = {}
    timelines: dict[str, list[Block]] = {}
    for nodes in sorted(set(rows["nodes"]), reverse=True)[:MAX_FACETS]:
        own = rows[rows["nodes"] == nodes]
        names = [name_of(keys.series, values) for values in own[keys.series].to_numpy().tolist()]
        caption = "Exposed communication is what the step would save if transfers took no time."
        steps[counted(nodes, "node")] = [breakdown_chart(own, names, caption), _step_table(own, names)]
    for name, own in grouped(rows, keys.series):
        caption = f"One steady step on {counted(own['nodes'].iloc[-1], 'node')}."
        detail = answer.findings.steps.get(own.index[-1])
        timelines[name] = step_blocks(detail, caption) if detail else [Text(_NOT_DRAWN, "note")]
    return [
        *(Heading("Throughput against ideal", 3), speed, Heading("Efficiency", 3), efficiency),
        *(Heading("Where the step's time goes", 3), Dropdown("On", steps)),
        *(Heading("Step timeline", 3), Dropdown("With", timelines)),
        *_length_table(keys, rows, answer.experiment.currency),
        *_measured_table(_measured(sweep, keys, rows)),
    ]


def _step_table(rows: pd.DataFrame, names: list[str]) -> TableBlock:
    lines = [_step_cells(row) for _, row in rows.iterrows()]
    return TableBlock(["", *lines[0]], [[name, *line.values()] for name, line in zip(names, lines, strict=True)], 3)


def _step_cells(row: "pd.Series[Any]") -> dict[str, str]:
    link = row["busiest_link"]
    cells = {
        "Limited by": row["bottleneck"],
        "Busiest link (use)": f"{link} ({row['busiest_link_utilisation']:.0%})" if pd.notna(link) else "none",
        "Step": format_seconds(row["step_s"]),
    }
    if pd.notna(row["tokens_per_s"]):
        cells["Tokens/s"] = format_amount(row["tokens_per_s"])
        cells["MFU"] = f"{row['mfu']:.1%}" if pd.notna(row["mfu"]) else ""
    return cells | {
        "Exposed": format_seconds(row["exposed_comm_s"]),
        "Hidden": format_seconds(row["hidden_comm_s"]),
        "Memory": format_bytes(row["memory_bytes"]) + ("\ntoo much" if row["fits"] is False else ""),
    }


def _length_table(keys: CurveKeys, rows: pd.DataFrame, currency: str) -> list[Block]:
    columns = {
        "epoch_s": ("Per epoch", format_seconds),
        "train_s": ("Training time", format_seconds),
        "goodput": ("Goodput", "{:.1%}".format),
        "purchase_cost": (f"To buy ({currency})", format_amount),
        "cost_per_hour": (f"An hour ({currency})", format_amount),
        "cost_per_million_samples": (f"A million samples ({currency})", format_amount),
        "train_cost": (f"Training ({currency})", format_amount),
    }
    shown = {key: value for key, value in columns.items() if key in rows and rows[key].notna().all()}
    if not shown:
        return []
    lines = [
        [
            name,
            f"{row['nodes']:,}",
            f"{row['low_step_s'] / row['step_s'] - 1:+.0%} to {row['high_step_s'] / row['step_s'] - 1:+.0%}",
        ]
        + [spell(row[key]) for key, (_, spell) in shown.items()]
        for name, own in grouped(rows, keys.series)
        for _, row in own.iterrows()
    ]
    header = ["", "Nodes", "80% interval", *(title for title, _ in shown.values())]
    return [Folded("Time and cost at each size", [TableBlock(header, lines)])]


def _measured_table(rows: pd.DataFrame) -> list[Block]:
    lines = [
        [
            *(row[key] for key in ("nodes", "devices", "batch")),
            format_seconds(row["step_s"]),
            format_amount(row["samples_per_s"]),
        ]
        + [f"{row[key]:.1%}" if pd.notna(row[key]) else "" for key in ("efficiency", "strong_efficiency")]
        for _, row in rows.iterrows()
    ]
    header = ["Nodes", "Devices", "Batch", "Step", "Samples/s", "Weak efficiency", "Strong efficiency"]
    return [Heading("Runs", 3, "measured"), TableBlock(header, lines, 0)] if lines else []


def _filtered(
    sweep: Sweep, keys: CurveKeys, facets: dict[str, pd.DataFrame], colours: dict[str, int], floor: float
) -> Filtered:
    options = {key: list(dict.fromkeys(sweep.ran[key])) for key in keys.facets}
    options = {key: values for key, values in options.items() if len(values) > 1}
    speed, efficiency = [], []
    for rows in facets.values():
        meta = {"meta": [values.index(rows[key].iloc[0]) for key, values in options.items()]}
        own_speed, own_efficiency = _traces(sweep, keys, rows, colours, floor)
        speed += [trace | meta for trace in own_speed]
        efficiency += [trace | meta for trace in own_efficiency]
    return Filtered({key: list(map(str, values)) for key, values in options.items()}, _charts(sweep, speed, efficiency))
