"""The page's skeleton, and a report's blocks as Dash's components. Dash shows all text as text."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from dash import dcc, html
from dash.development.base_component import Component

from traincast.report.page import Chart, TableBlock
from traincast.serve.controls import IN_VIEW, Control, controls
from traincast.serve.uploads import MAX_DROP_BYTES, TOO_LARGE
from traincast.serve.view import Tile

CHARTS = {"memory": "Memory of a GPU", "step": "Where the step goes", "scaling": "Scaling"}
DOWNLOADS = {"report": "Report", "experiment": "Experiment file", "launch": "Launch files"}
TYPING_S = 0.15  # a pause in typing after which the page asks


def skeleton() -> Component:
    actions = [
        html.Button("Find the best layout", id="find", className="primary"),
        html.Button("Pin this option", id="pin"),
        html.Span([html.Span("Download"), *(html.Button(text, id=name) for name, text in DOWNLOADS.items())]),
    ]
    searching = [html.Progress(), html.Span(id="progress", role="status"), html.Button("Cancel", id="cancel")]
    main = [
        html.P(id="refusal", className="refusal", role="alert"),
        html.Div([html.H1(id="title"), html.P(id="subtitle"), html.Div(id="tiles")], className="live"),
        html.Div(actions, id="actions"),
        html.P(id="download-fault", className="refusal", role="alert"),
        html.Div(searching, id="searching", className="card", hidden=True),
        html.Div(id="found", className="card"),
        html.Div(id="pinned", className="card"),
        html.Div(id="notes", className="live"),
        html.Div([_chart(name, heading) for name, heading in CHARTS.items()], id="charts", className="live"),
        html.Div([html.H2("The same on the command line"), html.Pre(id="command")], className="card live"),
        html.Div(id="more-notes", className="live"),
        html.P(f"Ranges are 80% intervals. Made by traincast {version('traincast')}.", className="note"),
    ]
    stores = [dcc.Store(name) for name in ("load", "question", "answered", "marks", "pins", "dropped")]
    stores.append(dcc.Store("limits", data={"bytes": MAX_DROP_BYTES, "message": TOO_LARGE}))
    machinery = [*stores, dcc.Download("download"), dcc.Interval("poll", 300, disabled=True)]
    glance = html.A(id="glance", href="#answer")
    slow = html.P("No answer yet. If none comes, see the terminal that runs the server.", id="slow", className="card")
    return html.Div([html.Aside(_controls()), html.Main(main, id="answer"), glance, slow, *machinery], id="page")


def _controls() -> list[Component]:
    drop = dcc.Upload(
        "Drop a config.json, a log, a launch script, a workload or a cluster here, or choose files",
        id="drop",
        multiple=True,
        className="drop",
    )
    parts: list[Component] = [html.P("traincast", className="brand"), drop, html.P(id="drop-fault", className="fault")]
    for topic, labels in IN_VIEW.items():
        fields = [_field(controls()[key], label) for key, label in labels.items()]
        parts += [html.H2(topic), html.Div(fields, className="fields")]
    folded = [one for key, one in controls().items() if not any(key in labels for labels in IN_VIEW.values())]
    parts.append(html.H2("More settings"))
    for topic in dict.fromkeys(one.topic for one in folded):
        fields = [_field(one, one.key, explained=True) for one in folded if one.topic == topic]
        parts.append(html.Details([html.Summary(topic), *fields], hidden=not topic))
    return parts


def _field(control: Control, label: str, *, explained: bool = False) -> Component:
    key, kind = control.key, "list" if control.choices else "text"
    own: dict[str, Any] = {"id": {"kind": kind, "key": key}, "placeholder": control.default}
    if control.choices:
        many = key in ("model", "topology") or len(control.choices) > 12
        clearable = key not in ("model", "topology")
        entry: Component = dcc.Dropdown(
            list(control.choices), searchable=many, clearable=clearable, maxHeight=320, **own
        )
    else:
        entry = dcc.Input(type="text", debounce=TYPING_S, autoComplete="off", spellCheck=False, **own)
    parts = [
        html.Label([html.Span(label), entry], title=control.help),
        html.P(id={"fault": key}, className="fault", role="alert"),
        *([html.P(control.help, className="note")] if explained else []),
    ]
    return html.Div(parts, className="field", **_data(key=key))


def _data(**values: object) -> dict[str, Any]:
    return {f"data-{name}": value for name, value in values.items()}


def _chart(name: str, heading: str) -> Component:
    graph = dcc.Graph(f"{name}-chart", config={"displayModeBar": False}, responsive=True)
    return html.Figure([html.H2(heading), graph, html.Figcaption(id=f"{name}-caption")], id=name, className="card")


def figure(chart: Chart) -> dict[str, Any]:
    """Nothing can be zoomed, so that a swipe scrolls the page and a tap only names a point."""
    drawn = chart.figure.to_plotly_json()
    data: list[Any] = [*drawn["data"], *chart.traces]
    layout = drawn["layout"]
    layout["yaxis"]["title"]["standoff"] = 14
    layout |= {"dragmode": False, "height": None, "font": layout["font"] | {"size": 11}}
    layout["yaxis"]["showticklabels"] = len(data[0]["y"]) > 1 or data[0].get("orientation") != "h"
    return {"data": data, "layout": layout}


def tile(one: Tile) -> Component:
    figure, _, unit = one.figure.partition(" ") if one.figure[0].isdigit() else (one.figure, "", "")
    parts = [html.H2(one.name), html.P([html.B(figure), f" {unit}"]), html.P(one.detail, className="note")]
    return html.Div(parts, className=f"card tile {one.mood}")


def bullets(items: Sequence[str]) -> Component:
    return html.Ul([html.Li(item) for item in items])


def button(text: str, **data: object) -> Component:
    """The page's script acts on its `data`."""
    return html.Button(text, **_data(**data))


def table(block: TableBlock, buttons: Sequence[Sequence[Component]]) -> Component:
    """A row's first two cells are words, and share a column. Figures follow, and then the row's buttons."""
    name, detail, *columns = block.header
    header = [html.Th(f"{name} ({detail.lower()})"), *(html.Th(one, className="number") for one in columns), html.Th()]
    rows = []
    for (first, second, *figures), own in zip(block.rows, buttons, strict=True):
        words = html.Td([html.B(str(first)), html.P(str(second), className="note")])
        cells = [
            html.Td(str(cell), className="number", **_data(label=column))
            for cell, column in zip(figures, columns, strict=True)
        ]
        rows.append(html.Tr([words, *cells, html.Td(list(own), className="buttons")]))
    return html.Table([html.Thead(html.Tr(header)), html.Tbody(rows)])
