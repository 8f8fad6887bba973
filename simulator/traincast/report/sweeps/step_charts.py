"""Charts of one step: where its time goes, and what runs when."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from traincast.engine.simulate import Result
from traincast.engine.streams import Span
from traincast.export.chrome_trace import step_window
from traincast.report.page import Chart
from traincast.report.theme import ACTIVITIES, MUTED, figure, plain
from traincast.units import format_seconds

MAX_TIMELINE_ROWS = 14
LEFT_OUT, GAP_SHARE = "left out", 0.1  # folded passes, and their room beside what is drawn
# As shares of the axis: thinner bars are joined; within stretches of this length; and wider ones are outlined.
THIN, STRETCH, OUTLINED = 0.003, 0.025, 0.01
_NO_LINE = 0.02  # pixels; with no line at all, plotly widens every bar to a whole pixel

_PARTS = (
    ("compute_s", "compute", "compute"),
    ("copy_s", "copies and bookkeeping", "copy"),
    ("straggler_s", "slowest rank", "stragglers"),
    ("input_s", "input", "input"),
    ("host_s", "host", "host"),
    ("bubble_s", "pipeline bubble", "bubble"),
    ("exposed_comm_s", "exposed communication", "communication"),
)


def breakdown_chart(rows: pd.DataFrame, names: Sequence[str], caption: str) -> Chart:
    unit, scale = _unit(rows["step_s"].max())
    chart = figure(f"Time per step ({unit})", "", height=130 + 34 * len(rows), barmode="stack")
    chart.update_yaxes(type="category", autorange="reversed")
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": [plain(name) for name in names],
            "x": (rows[column] * scale).tolist(),
            "marker": {"color": ACTIVITIES[activity]},
            "hovertemplate": f"{name}: %{{x:,.3~r}} {unit}<extra></extra>",
        }
        for column, name, activity in _PARTS
        if (rows[column] > 1e-4 * rows["step_s"]).any()
    ]
    return Chart(chart, caption, bars)


class Bar(NamedTuple):
    row: int
    start_s: float
    end_s: float
    name: str
    length_s: float | None = None  # where it is not drawn to scale


def timeline_chart(result: Result, caption: str) -> Chart:
    """Return a row for each stream of each rank class."""
    several = len(result.program.classes) > 1

    def row(span: Span) -> str:
        return f"{span.owner}: {span.stream}" if several else span.stream

    spans = step_window(result)
    order = {name: at for rank_class in result.program.classes for at, name in enumerate(rank_class.streams)}
    rows = list(dict.fromkeys(map(row, sorted(spans, key=lambda span: (span.owner, order[span.stream])))))
    if len(rows) > MAX_TIMELINE_ROWS:
        caption += f" The first {MAX_TIMELINE_ROWS} of {len(rows)} streams."
    rows = rows[:MAX_TIMELINE_ROWS]
    groups: dict[str, tuple[str, list[Bar]]] = {activity: (colour, []) for activity, colour in ACTIVITIES.items()}
    groups[LEFT_OUT] = (MUTED, [])
    gap = next((span for span in spans if span.task.segment and span.task.key.endswith(" passes")), None)
    shown_s = _shortened(gap, max(span.end_s for span in spans))
    for span in spans:
        if row(span) in rows and not (gap and span.task is gap.task):
            bar = Bar(rows.index(row(span)), shown_s(span.start_s), shown_s(span.end_s), span.task.key)
            groups[span.task.activity][1].append(bar._replace(length_s=span.end_s - span.start_s))
    if gap:
        length_s, name = gap.end_s - gap.start_s, f"{gap.task.key} left out"
        groups[LEFT_OUT][1].extend(Bar(at, gap.start_s, shown_s(gap.end_s), name, length_s) for at in range(len(rows)))
        caption += (
            f" The hatched bar stands for {gap.task.key} and their communication, {format_seconds(length_s)} in all, "
            "which are left out; the axis does not count them in full."
        )
    if any(span.task.segment and span is not gap for span in spans):
        caption += " Exchanges within a run of layers count in its bar, and are not drawn apart."
    return bars_chart(rows, groups, caption)


def _shortened(gap: Span | None, step_s: float) -> Callable[[float], float]:
    """Return the map from a step's time to the axis, on which the `gap` takes only a little room."""
    if not gap:
        return float
    length_s = gap.end_s - gap.start_s
    cut_s = length_s - min(length_s, GAP_SHARE * (step_s - length_s))
    times = [0, gap.start_s, gap.end_s, step_s]
    return lambda time_s: float(np.interp(time_s, times, [0, gap.start_s, gap.end_s - cut_s, step_s - cut_s]))


def _gathered(groups: Mapping[str, tuple[str, Sequence[Bar]]], step_s: float) -> dict[str, list[Bar]]:
    """Join the thin bars that lie close together into one of their total length, for each series.

    A browser draws a bar under a pixel wide as a whole pixel or as none, so a lane would not be as full as it is busy.
    """
    joined: dict[str, list[Bar]] = {name: [] for name in groups}
    every = sorted(((name, bar) for name, (_, bars) in groups.items() for bar in bars), key=lambda one: one[1][:3])

    def stretch(entry: tuple[str, Bar]) -> tuple[int, int | None]:
        bar = entry[-1]
        return bar.row, int(bar.start_s / step_s / STRETCH) if bar.end_s - bar.start_s < THIN * step_s else None

    for (row, place), entries in groupby(every, stretch):
        by_series: dict[str, list[Bar]] = {}
        for name, bar in entries:
            by_series.setdefault(name, []).append(bar)
        start_s = min(bars[0].start_s for bars in by_series.values())
        for name, bars in by_series.items():
            if place is None or sum(map(len, by_series.values())) < 3:
                joined[name] += bars
                continue
            end_s = start_s + sum(bar.end_s - bar.start_s for bar in bars)
            joined[name].append(
                Bar(row, start_s, end_s, bars[0].name + (f" and {len(bars) - 1} more" if bars[1:] else ""))
            )
            start_s = end_s
    return joined


def bars_chart(rows: Sequence[str], groups: Mapping[str, tuple[str, Sequence[Bar]]], caption: str) -> Chart:
    """Return a timeline. `groups` holds the colour and the bars of each entry of the legend."""
    every = [bar for _, bars in groups.values() for bar in bars]
    unit, scale = _unit(max(bar.end_s for bar in every))
    height = 130 + max(12, min(34, 500 // len(rows))) * len(rows)
    chart = figure(f"Time within the step ({unit})", "", height, barmode="overlay")
    ticks = {"tickvals": list(range(len(rows))), "ticktext": [plain(name) for name in rows]}
    chart.update_yaxes(**ticks, range=[len(rows) - 0.5, -0.5], showgrid=False, zeroline=False, fixedrange=True)
    step_s = max(bar.end_s for bar in every)
    drawn = _gathered(groups, step_s)
    if sum(map(len, drawn.values())) < len(every):
        caption += " Very short spans are drawn together, at their total length."
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": [bar.row for bar in bars],
            "base": [bar.start_s * scale for bar in bars],
            "x": [(bar.end_s - bar.start_s) * scale for bar in bars],
            "width": 0.8,
            "marker": {
                "color": groups[name][0],
                "pattern": {"shape": "/" if name == LEFT_OUT else ""},
                "line": {
                    "color": "white",
                    "width": [0.5 if end - start > OUTLINED * step_s else _NO_LINE for _, start, end, *_ in bars],
                },
            },
            "hoverinfo": "skip",
        }
        for name, bars in drawn.items()
        if bars
    ]
    spans = [
        (row, start * scale, end * scale, f"{words}\n{format_seconds(length_s or end - start)}", name)
        for name, bars in drawn.items()
        for row, start, end, words, length_s in bars
    ]
    return Chart(chart, caption, traces, spans)


def _unit(longest_s: float) -> tuple[str, float]:
    return ("s", 1.0) if longest_s >= 5 else ("ms", 1e3)
