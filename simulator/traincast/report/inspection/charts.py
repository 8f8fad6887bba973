"""An inspected run, or two compared, as an HTML page: the terminal's sections, with charts."""

from collections.abc import Mapping

import numpy as np

from traincast.report.inspection import summary
from traincast.report.inspection.compare import CHANGES, comparison
from traincast.report.inspection.timeline import MAX_RANKS, marked_straggler, timeline
from traincast.report.page import Block, Chart, Dropdown, Heading, render_page
from traincast.report.theme import ACTIVITIES, SERIES, figure
from traincast.studies.inspection.run import Inspection

ROWS = 50  # of a long table
MAX_STEPS = 200


def inspect_page(run: Inspection, base: Inspection | None = None) -> str:
    name = run.trace.path.absolute().name
    if base is None:
        return render_page(f"Where the time goes: {name}", summary.describe(run), _blocks(run))
    sections = comparison(run, base, ROWS)
    sections[CHANGES].insert(0, _parts_chart({"A": run.parts, "B": base.parts}))
    blocks = [*_joined(sections), Heading("Each run"), Dropdown("Run", {"A": _blocks(run), "B": _blocks(base)})]
    return render_page("Two runs compared", f"A: {name}, against B: {base.trace.path.absolute().name}", blocks)


def _joined(sections: Mapping[str, list[Block]]) -> list[Block]:
    """The summary goes without a heading."""
    return [block for title, own in sections.items() for block in [Heading(title)][title == summary.SUMMARY :] + own]


def _blocks(run: Inspection) -> list[Block]:
    sections, chart = summary.sections(run, ROWS), timeline(run)
    if summary.TIME in sections:
        ranks = run.ranks[:: -(-len(run.ranks) // MAX_RANKS)]
        bars = {
            marked_straggler(f"straggler: {name}") if rank is run.straggler else name: rank.parts
            for name, rank in ((f"rank {rank.rank}", rank) for rank in run.ranks)
            if rank is run.straggler or any(rank is one for one in ranks)
        }
        sections[summary.TIME].insert(0, _parts_chart(bars))
        if len(run.breakdowns[0].steps) > 1:
            sections[summary.TIME].append(_steps_chart(run))
    if summary.TRAFFIC in sections and run.trace.world_size > 2:
        sections[summary.TRAFFIC].insert(0, _traffic_chart(run))
    first = {
        title: sections.pop(title) for title in (summary.SUMMARY, summary.HINTS, summary.TIME) if title in sections
    }
    if chart:
        first["Timeline"] = [chart]
    return _joined(first | sections)


def _parts_chart(bars: Mapping[str, Mapping[str, float]]) -> Chart:
    chart = figure("time (ms)", "", 130 + (34 if len(bars) <= 8 else 16) * len(bars), barmode="stack")
    for part, name in summary.PART_NAMES.items():
        if any(times := [parts[part] * 1e3 for parts in bars.values()]):
            hover = f"{name}: %{{x:,.2f}} ms<extra></extra>"
            colour = ACTIVITIES[part]
            chart.add_bar(name=name, y=list(bars), x=times, orientation="h", marker_color=colour, hovertemplate=hover)
    return Chart(chart.update_yaxes(autorange="reversed", dtick=1))


def _steps_chart(run: Inspection) -> Chart:
    first = run.breakdowns[0]
    numbers = (np.arange(len(first.steps)) + len(first.rank.steps) - len(first.steps) + 1)[:MAX_STEPS]
    chart = figure("step", "time (ms)", 240, barmode="stack", showlegend=False)
    for part, name in summary.PART_NAMES.items():
        times, hover = first.parts[part][:MAX_STEPS] * 1e3, f"{name}: %{{y:,.2f}} ms<extra></extra>"
        chart.add_bar(x=numbers, y=times, marker_color=ACTIVITIES[part], hovertemplate=hover)
    chart.update_xaxes(dtick=max(1, len(numbers) // 10))
    which = f"The first {MAX_STEPS} steady steps" if len(first.steps) > MAX_STEPS else "Each steady step"
    return Chart(chart, f"{which} of rank {first.rank.rank}.")


def _traffic_chart(run: Inspection) -> Chart:
    sources, world = sorted({source for source, _ in run.traffic}), run.trace.world_size
    sizes = np.array([[run.traffic.get((source, target), 0.0) / 1e6 for target in range(world)] for source in sources])
    chart = figure("to rank", "from rank", min(480, 170 + 24 * len(sources)))
    chart.add_heatmap(
        z=sizes,
        y=[str(source) for source in sources],
        zmin=0,
        colorscale=[[0, "#f5f6f8"], [1, SERIES[0]]],
        colorbar={"title": {"text": "MB"}, "thickness": 12},
        xgap=int(world <= 32),
        ygap=int(world <= 32),
        hovertemplate="rank %{y} to rank %{x}: %{z:,.3f} MB<extra></extra>",
    )
    chart.update_xaxes(showgrid=False, zeroline=False, dtick=max(1, world // 16))
    return Chart(chart.update_yaxes(autorange="reversed", type="category", showgrid=False))
