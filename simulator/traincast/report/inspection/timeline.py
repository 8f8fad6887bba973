"""All ranks of a trace on one zoomable time axis, above their hosts' counters.

A browser draws only so many bars quickly. Past that, short spans of a kind that start close together become
one bar of their total length, so a lane is still as full as it was busy.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from traincast.report.inspection.summary import PART_NAMES, counter_label, shortened
from traincast.report.page import Chart
from traincast.report.theme import ACTIVITIES, GRID, MUTED, figure, plain, series_colour
from traincast.studies.inspection.run import Inspection
from traincast.studies.inspection.time_spent import WORK, TimeSpent
from traincast.traces.trace import Floats, Ints
from traincast.units import format_bytes

MAX_BARS = 25_000
MAX_RANKS = 64
MAX_SAMPLES = 1000  # of a counter
MAX_STEP_LINES = 200
LANE_PX, COUNTER_PX = 24, 80

_Bar = tuple[int, float, float, str, str]  # lane, start and end in milliseconds, text, series
_LEGEND = PART_NAMES | {"input": "input", "communication": "collective"}


@dataclass(frozen=True, eq=False)
class _Spans:
    lane: str
    part: str
    start: Floats
    end: Floats
    name: Ints
    names: Sequence[str]


def timeline(run: Inspection) -> Chart | None:
    shown = list(run.breakdowns[:: -(-len(run.breakdowns) // MAX_RANKS)])
    if straggler := run.straggler:
        shown = [one for one in run.breakdowns if one in shown or one.rank.rank == straggler.rank]
    groups = [spans for one in shown for spans in _spans(one) if len(spans.start)]
    panels = _counter_panels(shown)
    if not groups and not panels:
        return None
    lanes = {lane: row for row, lane in enumerate(dict.fromkeys(spans.lane for spans in groups))}
    lanes_px = max(90, (LANE_PX if len(lanes) <= 32 else 14) * len(lanes)) if lanes else 0
    plot_px = lanes_px + COUNTER_PX * len(panels)
    chart = figure("time (ms)", "", plot_px + 110, hovermode="closest")
    grain_s = _grain(groups)
    bars = _add_bars(chart, groups, lanes, grain_s)
    marked = f"rank {straggler.rank} " if straggler else None
    ticks = [marked_straggler(lane) if marked and lane.startswith(marked) else lane for lane in lanes]
    axis = {"tickvals": list(lanes.values()), "ticktext": ticks, "range": [len(lanes) - 0.5, -0.5]}
    axis_style = {"fixedrange": True, "showgrid": False, "zeroline": False, "tickfont": {"size": 11}}
    chart.update_layout(yaxis=axis | axis_style | {"domain": [1 - lanes_px / plot_px, 1], "visible": bool(lanes)})
    for place, (title, lines) in enumerate(panels.items()):
        top = 1 - (lanes_px + COUNTER_PX * place) / plot_px
        _add_panel(chart, place + 2, title, lines, (max(0.0, top - COUNTER_PX / plot_px), top - 22 / plot_px))
    chart.update_layout(xaxis={"anchor": f"y{len(panels) + 1}" if panels else "y"})
    if any(one.rank.steps for one in shown) and groups:  # counters are sampled for longer than the profiler runs
        first, last = min(spans.start.min() for spans in groups), max(spans.end.max() for spans in groups)
        chart.update_layout(xaxis={"range": [first * 1e3, last * 1e3]})
    if steps := shown[0].rank.steps * (len(shown[0].rank.steps) <= MAX_STEP_LINES):
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": MUTED, "width": 1, "dash": "dot"}}
        chart.update_layout(shapes=[line | {"x0": step.end * 1e3, "x1": step.end * 1e3} for step in steps])

    caption = "Point at a bar for its name. With a mouse, drag to zoom and double-click to go back."
    if straggler:
        caption += f" Rank {straggler.rank}, marked ►, is the straggler."
    caption += " Dotted lines end the first rank's steps." * bool(steps)
    caption += f" Spans under {grain_s * 1e3:.2g} ms are drawn together with their neighbours." * bool(grain_s)
    caption += f" {len(shown)} of {len(run.breakdowns)} ranks are shown." * (len(shown) < len(run.breakdowns))
    return Chart(chart, caption, spans=bars)


def marked_straggler(label: str) -> str:
    return f'<span style="color:{ACTIVITIES["communication"]}"><b>► {label}</b></span>'


def _spans(one: TimeSpent) -> Iterator[_Spans]:
    rank, work, waits = one.rank, one.work, one.marks.input
    label = f"rank {rank.rank}"
    yield _Spans(f"{label} input", "input", waits.start, waits.end, np.zeros(len(waits.start), int), ["fetch a batch"])
    for index, part in enumerate(WORK):
        own = work.part == index
        yield _Spans(f"{label} compute", part, work.start[own], work.end[own], work.name[own], rank.names)
    ran = sorted((c for c in rank.collectives if c.end > c.start), key=lambda c: c.start)
    names = [c.operation + (f", {format_bytes(c.bytes)}" if c.bytes else "") for c in ran]
    start, end = np.array([c.start for c in ran]), np.array([c.end for c in ran])
    yield _Spans(f"{label} collectives", "communication", start, end, np.arange(len(ran)), names)


def _firsts(spans: _Spans, grain_s: float) -> Ints:
    """Return the spans that begin a bar."""
    if not grain_s:
        return np.arange(len(spans.start))
    long = spans.end - spans.start >= grain_s
    return np.flatnonzero(long | np.roll(long, 1) | (np.diff(spans.start // grain_s, prepend=-np.inf) > 0))


def _grain(groups: list[_Spans]) -> float:
    """Return the length under which spans are joined, so as to keep within MAX_BARS; zero if all fit."""
    grain_s, length = 0.0, max((float(spans.end.max() - spans.start.min()) for spans in groups), default=0.0)
    while sum(len(_firsts(spans, grain_s)) for spans in groups) > MAX_BARS and grain_s <= length:
        grain_s = 1.5 * grain_s or max(length / MAX_BARS / 4, 1e-9)
    return grain_s


def _add_bars(chart: go.Figure, groups: list[_Spans], lanes: dict[str, int], grain_s: float) -> list[_Bar]:
    """Draw the bars, and return them for the page to name under the pointer."""
    bars: dict[str, list[_Bar]] = defaultdict(list)
    for spans in groups:
        firsts, seconds = _firsts(spans, grain_s), spans.end - spans.start
        lengths = np.minimum(
            np.add.reduceat(seconds, firsts), np.maximum.reduceat(spans.end, firsts) - spans.start[firsts]
        )
        for first, last, length in zip(firsts, [*firsts[1:], len(seconds)], lengths, strict=True):
            name = shortened(spans.names[spans.name[first + seconds[first:last].argmax()]])
            others = f" and {last - first - 1:,} more" if last - first > 1 else ""
            start_ms, text = float(spans.start[first] * 1e3), f"{name}{others}\n{length * 1e3:,.3f} ms"
            bars[spans.part].append(
                (
                    lanes[spans.lane],
                    round(start_ms, 4),
                    round(float(start_ms + length * 1e3), 4),
                    text,
                    _LEGEND[spans.part],
                )
            )
    for part in (part for part in _LEGEND if part in bars):
        x, y = _outline(*np.array([bar[:3] for bar in bars[part]]).T)
        style = {"mode": "lines", "line": {"width": 0, "simplify": False}, "fill": "toself", "hoverinfo": "skip"}
        chart.add_scatter(**style, x=x, y=y, name=_LEGEND[part], fillcolor=ACTIVITIES[part])
    return [bar for own in bars.values() for bar in own]


def _outline(rows: Floats, start: Floats, end: Floats) -> tuple[Floats, np.ndarray]:
    """Return one closed line for each lane, which runs along its foot and over each bar: far quicker than bars."""
    x = np.column_stack([start, start, end, end]).ravel()
    y = (rows[:, None] + np.array([0.4, -0.4, -0.4, 0.4])).ravel()
    breaks = 4 * (np.flatnonzero(np.diff(rows)) + 1)
    return np.insert(x, breaks, np.nan), np.insert(y, breaks, np.nan).astype(np.float32)


def _counter_panels(shown: list[TimeSpent]) -> dict[str, list[go.Scatter]]:
    panels: dict[str, list[go.Scatter]] = defaultdict(list)
    samples = max(100, MAX_SAMPLES // len(shown))
    for place, one in enumerate(shown):
        for name, counter in one.rank.counters.items():
            label, unit, size = counter_label(name)
            firsts = np.arange(0, len(counter.time), -(-len(counter.time) // samples))
            means = np.add.reduceat(counter.value, firsts) / np.diff(firsts, append=len(counter.time))
            line = go.Scatter(
                x=counter.time[firsts] * 1e3,
                y=means / size,
                mode="lines" if len(firsts) > 2 else "markers",
                name=f"rank {one.rank.rank}",
                line={"color": series_colour(place), "width": 1.5},
                showlegend=False,
            )
            if counter.value.max() >= 0.05 * size or unit == "%":
                panels[f"{label} ({unit})"].append(line)
    return panels


def _add_panel(chart: go.Figure, number: int, title: str, lines: list[go.Scatter], domain: tuple[float, float]) -> None:
    axis = {"domain": domain, "fixedrange": True, "rangemode": "tozero", "nticks": 3, "anchor": "x"}
    axis |= {"range": [0, 105]} if title.endswith("(%)") else {}
    chart.update_layout({f"yaxis{number}": axis | {"gridcolor": GRID, "zerolinecolor": GRID, "tickfont": {"size": 11}}})
    chart.add_traces([line.update(yaxis=f"y{number}") for line in lines])
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": domain[1], "xanchor": "left", "yanchor": "bottom"}
    chart.add_annotation(place, text=plain(title), showarrow=False, font={"size": 11, "color": MUTED})
