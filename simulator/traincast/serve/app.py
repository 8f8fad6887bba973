"""The Dash application: which change of the page calls what.

The page's script turns the controls into a query, which is also the address. Every call is given that query, so the
server keeps nothing of a page but its dropped files and its search.
"""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dash import ALL, ClientsideFunction, Dash, Input, Output, State, ctx, html, no_update
from dash.exceptions import PreventUpdate

from traincast.config.settings import ABOUT
from traincast.errors import InputError
from traincast.serve import components, downloads, view
from traincast.serve.answer import Reply, answered, at_other_sizes
from traincast.serve.controls import spelt
from traincast.serve.question import ControlError, Question
from traincast.serve.search import Search, Status
from traincast.serve.uploads import Uploads, controls_of, without_folder
from traincast.units import counted

MAX_PINS = 8
Asked = dict[str, Any]  # a page's name, the question's number and its query
_ANSWER = ("title", "subtitle", "tiles", "glance", "command", "memory-caption", "step-caption")


class LivePage:
    def __init__(self, folder: Path) -> None:
        self.uploads = Uploads(folder)
        self.newest: dict[str, int] = {}  # the number of each page's last question
        self.searches: dict[str, Search] = {}  # by page

    def dash(self) -> Dash:
        app = Dash(__name__, title="traincast", update_title="", serve_locally=True, add_log_handler=False)
        app.layout = components.skeleton()
        _wire_script(app)
        question, pins, later = State("question", "data"), State("pins", "data"), {"prevent_initial_call": True}
        answer = {name: Output(name, "children") for name in ("refusal", *_ANSWER)}
        answer |= {name: Output(f"{name}-chart", "figure") for name in ("memory", "step")}
        answer |= {name: Output(name, "data") for name in ("marks", "answered")}
        app.callback(output=answer, inputs=[Input("question", "data")])(self.answer)
        curve = Output("scaling-chart", "figure"), Output("scaling-caption", "children")
        app.callback(*curve, Input("answered", "data"), **later)(self.curve)
        notes = Output("notes", "children"), Output("more-notes", "children")
        app.callback(*notes, Input("answered", "data"), **later)(self.notes)
        app.callback(Output("pinned", "children"), Input("pins", "data"))(self.pinned)
        dropped = Output("load", "data"), Output("drop-fault", "children")
        app.callback(*dropped, Input("dropped", "data"), question, **later)(self.drop)
        search = [Output("searching", "hidden"), Output("poll", "disabled")]
        search += [Output("progress", "children"), Output("found", "children")]
        clicks = Input("find", "n_clicks"), Input("cancel", "n_clicks"), Input("poll", "n_intervals")
        app.callback(*search, *clicks, question, **later)(self.search)
        buttons = [Input(name, "n_clicks") for name in components.DOWNLOADS]
        download = Output("download", "data"), Output("download-fault", "children")
        app.callback(*download, question, pins, *buttons, **later)(self.download)
        return app

    def _answered(self, query: str) -> Reply:
        return answered(Question.of(query, self.uploads))

    def _drop_if_stale(self, asked: Asked) -> None:
        """The browser ignores the answer to a question that it has replaced, so no more work is spent on one."""
        self.newest[asked["page"]] = max(asked["number"], self.newest.get(asked["page"], 0))
        if asked["number"] < self.newest[asked["page"]]:
            raise PreventUpdate

    def answer(self, asked: Asked) -> dict[str, Any]:
        self._drop_if_stale(asked)
        try:
            answer = self._answered(asked["query"])
            self._drop_if_stale(asked)
            with answer.question.read():
                shown = _shown(answer) | {"answered": asked}
        except ControlError as refusal:
            shown = dict.fromkeys((*_ANSWER, "memory", "step", "answered"), no_update)
            shown |= {"refusal": str(refusal), "glance": str(refusal), "marks": {"faults": {refusal.key: str(refusal)}}}
        shown["marks"]["number"] = asked["number"]
        return shown

    def notes(self, asked: Asked) -> tuple[Any, Any]:
        """These follow the answer, since finding what would make a job fit can take longer than predicting it."""
        self._drop_if_stale(asked)
        answer = self._answered(asked["query"])
        with answer.question.read():
            notes = view.notes(answer)
        more = html.Summary(f"{counted(len(notes.rest), 'more note')} on what was assumed")
        return components.bullets(notes.shown), html.Details([more, components.bullets(notes.rest)])

    def curve(self, asked: Asked) -> tuple[dict[str, Any], str]:
        answer, rows = self._answered(asked["query"]), []
        for row in at_other_sizes(answer):
            self._drop_if_stale(asked)
            rows.append(row)
        chart = view.scaling_chart(answer, rows)
        return components.figure(chart), chart.caption

    def _pins(self, queries: Sequence[str]) -> tuple[dict[str, Reply], dict[str, str]]:
        """Return the answers, and why the others have none."""
        answers, refused = {}, {}
        for query in queries[-MAX_PINS:]:
            try:
                answers[query] = self._answered(query)
            except ControlError as refusal:
                refused[query] = str(refusal)
        return answers, refused

    def pinned(self, queries: list[str] | None) -> list[Any]:
        if not queries:
            return []
        (answers, refused), button = self._pins(queries), components.button
        buttons = [[button("Open", load=query), button("Remove", unpin=query)] for query in answers]
        table = [components.table(view.options_table(list(answers.values())), buttons)] if answers else []
        faults = [
            html.P([f"{why} ", button("Remove", unpin=query)], className="fault") for query, why in refused.items()
        ]
        return [html.H2("Pinned options"), *table, *faults]

    def drop(self, files: dict[str, str], asked: Asked) -> tuple[Any, str]:
        try:
            question = Question.of(asked["query"], self.uploads)
            name, paths = self.uploads.add(question.typed.get("files", ""), files)
        except InputError as error:
            return no_update, str(error)
        try:
            filled = controls_of(paths)
        except InputError as error:
            return no_update, without_folder(str(error), paths[0].parent)
        return {"query": question.changed(**filled, files=name).query}, ""

    def search(self, _find: int, _cancel: int, _polls: int, asked: Asked) -> tuple[bool, bool, str, Any]:
        page, triggers = asked["page"], set(ctx.triggered_prop_ids.values())
        if "find" in triggers:
            for search in self.searches.values():  # one at a time, however many pages are open
                search.cancel()
            try:
                self.searches[page] = Search(Question.of(asked["query"], self.uploads))
            except ControlError as refusal:
                return True, True, "", _found(Status(str(refusal), "stopped"))
        if page not in self.searches:
            return True, True, "", no_update
        if "cancel" in triggers:
            self.searches[page].cancel()
        status = self.searches[page].status
        ended = status.state != "running"
        return ended, ended, status.text, _found(status) if ended else []

    def download(self, asked: Asked, queries: list[str] | None, *_clicks: int) -> tuple[Any, str]:
        try:
            answer, pinned = self._answered(asked["query"]), list(self._pins(queries or [])[0].values())
            if ctx.triggered_id == "launch":
                return _file("launch.zip", downloads.launch(answer)), ""
            if ctx.triggered_id == "experiment":
                return _file("experiment.yaml", downloads.experiment(answer, pinned).encode()), ""
            return _file("report.html", downloads.report(answer, pinned).encode()), ""
        except ControlError as refusal:
            return no_update, f"Nothing was downloaded: {refusal}."

    def close(self) -> None:
        for search in self.searches.values():
            search.cancel()


def _file(name: str, content: bytes) -> dict[str, Any]:
    return {"filename": name, "content": b64encode(content).decode(), "base64": True}


def _wire_script(app: Dash) -> None:
    every, lists = {"kind": ALL, "key": ALL}, {"kind": "list", "key": ALL}
    wires: dict[str, list[Any]] = {
        "load": [Output(every, "value"), Output(lists, "options"), Input("load", "data"), State(lists, "options")],
        "ask": [Output("question", "data"), Input(every, "value")],
        "mark": [Input("marks", "data")],
        "pin": [Input("pin", "n_clicks")],
        "offer": [Input({"kind": "list", "key": "model"}, "search_value")],
        "drop": [Input("drop", "contents"), State("drop", "filename"), State("limits", "data")],
    }
    for name, dependencies in wires.items():
        app.clientside_callback(ClientsideFunction("page", name), *dependencies)  # type: ignore[no-untyped-call]


def _shown(answer: Reply) -> dict[str, Any]:
    tiles = view.tiles(answer)
    memory, step = view.gpu_memory_chart(answer), view.step_chart(answer)
    config, price = answer.case.config, answer.case.topology.node.price_per_hour
    usual = {key: getattr(config, key) for key in ABOUT} | {"node.price_per_hour": price}
    return {
        "refusal": "",
        "title": view.title(answer),
        "subtitle": view.subtitle(answer),
        "tiles": [components.tile(one) for one in tiles],
        "glance": " \N{MIDDLE DOT} ".join(one.figure for one in tiles if one.mood != "absent"),
        "command": answer.question.command(),
        "memory": components.figure(memory),
        "memory-caption": memory.caption,
        "step": components.figure(step),
        "step-caption": step.caption,
        "marks": {
            "faults": answer.faults,
            "usual": {key: spelt(value) for key, value in usual.items() if value is not None},
        },
    }


def _found(status: Status) -> list[Any]:
    heading = html.H2(["The best layouts", components.button("Close", close="found")])
    if not status.table:
        return [heading, html.P(status.text, className="fault")]
    table = components.table(status.table, [[components.button("Use", load=query)] for query in status.queries])
    more = html.Details(
        [html.Summary("Notes and the command"), components.bullets(status.notes), html.Pre(status.command)]
    )
    return [heading, html.P(status.text), table, more]
