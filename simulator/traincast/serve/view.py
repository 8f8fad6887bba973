"""An answer as the blocks of a report. The page shows them, and so does the report that it downloads."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from traincast.predict.request import Row, surprises
from traincast.report import prediction_text
from traincast.report.layouts import layout_name
from traincast.report.notes import Notes
from traincast.report.page import Chart, TableBlock
from traincast.report.rounding import duration, ends, energy, money, rounded, supported, time_unit
from traincast.report.sweeps.curves import against_nodes, curves, guide
from traincast.report.sweeps.model_charts import memory_chart
from traincast.report.sweeps.step_charts import breakdown_chart
from traincast.report.theme import INK
from traincast.serve.answer import Reply
from traincast.serve.controls import IN_VIEW, LAYOUT
from traincast.strategies.build import stage_memories
from traincast.studies.sweeps.step_detail import usable_bytes
from traincast.units import counted, format_bytes, format_seconds

_IN_A_NAME = ("model", "topology", "nodes", "files", *IN_VIEW[LAYOUT])


class Tile(NamedTuple):
    """One of the four figures that the page opens with."""

    name: str
    figure: str
    detail: str
    mood: str = ""  # good, doubtful, bad or absent


def title(answer: Reply) -> str:
    case, row = answer.case, answer.row
    return f"{case.workload().name} on {row['nodes']:,} x {case.topology.name}"


def subtitle(answer: Reply) -> str:
    job = answer.case.job()
    software = [job.config.framework] if answer.case.architecture else []
    parts = [f"{job.ranks:,} x {job.workload.device}", *software, job.workload.precision, layout_name(job)]
    return ", ".join(filter(None, parts))


def tiles(answer: Reply) -> list[Tile]:
    """A job that does not fit has no days and no cost, as in `predict`'s table."""
    row, run = answer.row, answer.predicted.run
    first = [_memory(answer), _speed(row)]
    if not (run.training and row.get("train_s")) or row["fits"] is False:
        cause = "It must first fit in memory." if row["fits"] is False else "Give the length of training."
        return [*first, Tile("Training time", "-", cause, "absent"), Tile("Cost", "-", cause, "absent")]
    unit, seconds = time_unit(row["train_s"])
    time, low, high = supported(*ends(row, "train_s", seconds))
    days = Tile("Training time", f"{time} {unit}", f"{low} to {high}, for {run.training.length}")
    used = f"; {energy(row['energy_kwh'])}" if row["energy_kwh"] else ""
    if not row["train_cost"]:
        return [*first, days, Tile("Cost", "-", f"No price is known{used}", "absent")]
    cost, low, high = supported(*ends(row, "train_cost"))
    return [*first, days, Tile("Cost", f"{cost} {run.currency}", f"{low} to {high}{used}")]


def _memory(answer: Reply) -> Tile:
    row, device = answer.row, answer.case.device(answer.case.job())
    if row["fits"] is None or not device:
        return Tile("Memory", "Not known", f"At least {format_bytes(row['memory_bytes'])} a GPU", "doubtful")
    needs = f"{format_bytes(row['device_memory_bytes'])} of a GPU's {format_bytes(device.memory_bytes)}"
    if not row["fits"]:
        on_gpu = row["device_memory_bytes"] > device.memory_bytes
        return Tile("Memory", "Does not fit", needs if on_gpu else "The host's memory is too small", "bad")
    return Tile("Memory", "Just fits", needs, "doubtful") if row["tight"] else Tile("Memory", "Fits", needs, "good")


def _rate(row: Row) -> tuple[float, str]:
    if row["tokens_per_s"]:
        return row["tokens_per_s"], "tokens/s"
    return (row["samples_per_s"], "samples/s") if row["samples_per_s"] else (1 / row["step_s"], "steps/s")


def _rate_ends(row: Row) -> tuple[float, float, float]:
    rate, (step_s, low_s, high_s) = _rate(row)[0], ends(row, "step_s")
    return rate, rate * step_s / high_s, rate * step_s / low_s


def _speed(row: Row) -> Tile:
    rate, low, high = supported(*_rate_ends(row))
    mfu = f", {row['mfu']:.0%} MFU" if row["mfu"] else ""
    detail = f"{low} to {high}; {format_seconds(row['step_s'])} a step{mfu}"
    return Tile("Speed", f"{rate} {_rate(row)[1]}", detail, "absent" if row["fits"] is False else "")


def notes(answer: Reply) -> Notes:
    own, shown = prediction_text.comparison_notes(answer.found), answer.question.shown
    warnings = [*surprises(answer.predicted.request.evidence), *own.warnings]
    return Notes(*([*map(shown, lines)] for lines in (warnings, own.decisive, own.background)))


def gpu_memory_chart(answer: Reply) -> Chart:
    job = answer.case.job()
    return memory_chart(stage_memories(job), usable_bytes(answer.case, job))


def step_chart(answer: Reply) -> Chart:
    row = answer.row
    caption = f"Limited by {row['bottleneck']}. Scaling efficiency is {row['efficiency']:.0%}."
    return breakdown_chart(pd.DataFrame([row]), ["one step"], caption)


def scaling_chart(answer: Reply, rows: Sequence[Row]) -> Chart:
    frame = pd.DataFrame(rows)
    frame[["rate", "low_rate", "high_rate"]] = [_rate_ends(row) for row in rows]
    rate, unit = _rate(answer.row)
    traces = curves({"predicted": frame}, "rate", {"predicted": 0}, 1.0)
    if rows[1:]:
        ring = {"color": INK, "symbol": "circle-open", "size": 18, "line": {"width": 2}}
        traces.append(guide("ideal", frame["nodes"].tolist(), (frame["rate"] / frame["efficiency"]).tolist()))
        here = {"name": counted(answer.row["nodes"], "node"), "x": [answer.row["nodes"]], "y": [rate]}
        traces.append({"type": "scatter", "mode": "markers", "marker": ring, "hoverinfo": "skip"} | here)
    kind = "The global batch is fixed" if answer.case.settings.global_batch else "Each GPU keeps its batch"
    crosses = " A cross does not fit in memory." if frame["fits"].eq(False).any() else ""
    return against_nodes(f"Throughput ({unit})", traces, f" {kind}.{crosses}", log=True, height=300)


def options_table(answers: Sequence[Reply]) -> TableBlock:
    """Each option is named by its model and cluster, by its layout, and by the other controls that differ."""
    typed = [one.question.typed for one in answers]
    keys = {key: None for one in typed for key in one if key not in _IN_A_NAME}
    differing = [key for key in keys if len({one.get(key) for one in typed}) > 1]
    like_s = min((one.row["train_s"] for one in answers if one.row.get("train_s")), default=None)
    rows = []
    for answer, own in zip(answers, typed, strict=True):
        with answer.question.read():
            name, layout, memory = title(answer), layout_name(answer.case.job()), _memory(answer)
        row, (rate, unit) = answer.row, _rate(answer.row)
        trains = row.get("train_s") and row["fits"] is not False
        rows.append(
            [
                name,
                ", ".join([layout, *(f"{key} {own[key]}" for key in differing if key in own)]),
                f"{memory.figure}, {format_bytes(row['device_memory_bytes'])}",
                f"{rounded(rate)} {unit}",
                duration(row["train_s"], like_s) if trains else "-",
                money(row["train_cost"], answer.predicted.run.currency) if trains and row["train_cost"] else "-",
            ]
        )
    return TableBlock(["Option", "Settings", "Memory", "Speed", "Time", "Cost"], rows, 2)
