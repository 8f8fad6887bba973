"""The one offline HTML page that every report is. Blocks hold plain text; the template escapes all of it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import plotly.graph_objects as go
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from traincast.files.text import printable
from traincast.report.theme import plain

_PLOTLY = "plotly.js goes here"  # once the rest has lost its control codes
MARK = '<meta name="generator" content="traincast">'


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2
    tag: str = ""  # measured, calibrated or projected


@dataclass(frozen=True)
class Text:
    text: str
    style: str = ""  # answer, alarm, warning, note or code


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class TableBlock:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1  # the first few are set left, and the others right
    marked: Collection[int | tuple[int, int]] = ()  # rows, or (row, column) cells, to highlight


@dataclass(frozen=True)
class Chart:
    figure: go.Figure
    caption: str = ""
    traces: Sequence[Mapping[str, object]] = ()  # more traces, as plain data: plotly is slow to check thousands
    # A timeline's bars, as (row, start, end, plain text, series). The page names the one that is under the pointer.
    spans: Sequence[tuple[int, float, float, str, str]] = ()

    def json(self) -> str:
        """Return the chart as JSON that is safe inside a script element."""
        chart = self.figure.to_plotly_json()
        text: str = to_json_plotly(chart | {"data": [*chart["data"], *self.traces], "spans": list(self.spans)})
        return text.replace("<", "\\u003c")


@dataclass(frozen=True)
class Dropdown:
    """A drop-down that shows one set of blocks at a time. Charts are drawn when they are first shown."""

    label: str
    options: Mapping[str, Sequence["Block"]]


@dataclass(frozen=True)
class Folded:
    """Blocks that open on a click, and in print."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Filtered:
    """Charts with a drop-down for each of `controls`. A trace shows when its `meta` lists the chosen options."""

    controls: Mapping[str, Sequence[str]]
    charts: Sequence[Chart]


Block = Heading | Text | Bullets | TableBlock | Chart | Dropdown | Folded | Filtered


def figures_of(blocks: Sequence[Block]) -> Iterator[go.Figure]:
    """Yield every chart as a figure of its own, titled with the options that show it."""
    for block in blocks:
        if isinstance(block, Chart):
            yield go.Figure(block.figure).add_traces(list(block.traces))
        elif isinstance(block, Folded):
            yield from figures_of(block.blocks)
        elif isinstance(block, Filtered):
            for chart in block.charts:
                first = [trace for trace in chart.traces if trace["meta"] == [0] * len(block.controls)]
                yield from _titled([replace(chart, traces=first)], [next(iter(one)) for one in block.controls.values()])
        elif isinstance(block, Dropdown):
            for name, inner in block.options.items():
                yield from _titled(inner, [name])


def _titled(blocks: Sequence[Block], names: list[str]) -> Iterator[go.Figure]:
    for chart in figures_of(blocks):
        title = ", ".join(filter(None, [*map(plain, names), chart.layout.title.text]))
        yield chart.update_layout(title={"text": title, "y": 0.99, "yanchor": "top"}, margin={"t": 70})


def render_page(title: str, subtitle: str, blocks: Sequence[Block]) -> str:
    """Return the page. Put the conclusion first."""
    templates = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=templates, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["kind"] = lambda block: type(block).__name__
    page = environment.get_template("page.html").render(
        title=title, subtitle=subtitle, blocks=blocks, mark=MARK, plotly=_PLOTLY, version=version("traincast")
    )
    before, _, after = printable(page).rpartition(_PLOTLY)
    return f"{before}{get_plotlyjs()}{after}"
