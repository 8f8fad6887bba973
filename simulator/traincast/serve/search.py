"""The search for the best layout. It runs in a process of its own, so the page stays quick and it can be stopped."""

import multiprocessing
import signal
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from traincast import progress
from traincast.config.settings import ABOUT
from traincast.report.layouts import layout_table, opening_lines, warnings_of
from traincast.report.page import TableBlock
from traincast.run_plan import run_layouts
from traincast.serve.answer import answered
from traincast.serve.controls import spelt
from traincast.serve.question import ControlError, Question
from traincast.studies.plan.layouts import Finalist
from traincast.studies.plan.present import is_searched


@dataclass(frozen=True)
class Status:
    text: str
    state: str = "running"  # then found, or stopped
    table: TableBlock | None = None
    queries: list[str] = field(default_factory=list)  # that show each layout of the table
    notes: list[str] = field(default_factory=list)
    command: str = ""


class Search:
    def __init__(self, question: Question) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy the locks of the server's threads
        receiver, sender = context.Pipe(duplex=False)
        self.status = Status("Ruling out the layouts that cannot win")
        self._process: BaseProcess = context.Process(target=_search, args=(question, sender), daemon=True)
        self._process.start()
        sender.close()
        self._follower = threading.Thread(target=self._follow, args=(receiver,), daemon=True)
        self._follower.start()

    def _follow(self, receiver: Connection) -> None:
        with receiver:
            try:
                while self.status.state == "running":
                    self.status = receiver.recv()
            except (EOFError, OSError):
                self.status = Status("The search was stopped.", "stopped")
        self._process.join()

    def cancel(self) -> None:
        self._process.terminate()
        self._follower.join()


def _search(question: Question, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the server, which ends this
    done = Counter[str]()

    def tell(description: str, count: int) -> None:
        done[description] += count
        sender.send(Status(f"{description}: {done[description]:,} done"))

    progress.watchers.append(tell)
    try:
        sender.send(_found(question))
    except ControlError as refusal:
        sender.send(Status(str(refusal), "stopped"))


def _found(asked: Question) -> Status:
    """The controls of the layout are searched afresh; the job, its framework and its cluster stay."""
    with suppress(ControlError):  # the present layout may be just what is wrong
        present = answered(asked)
        asked = present.question.changed(global_batch=str(present.row["global_batch"] or ""))
    question = asked.changed(
        **{key: "" for key, text in asked.typed.items() if key in ABOUT and is_searched(key, text)}
    )
    with question.read():
        values = question.values
        named = {"topology": question.required("topology"), "measured": [*map(str, question.paths("measured"))]}
        values = replace(values, data=named | values.data)
        plan = run_layouts(question.model, values, None, workers=1, files=question.paths("from"))
        header, rows = layout_table(plan)
        return Status(
            question.shown(" ".join([*plan.surprises, *opening_lines(plan)])),
            "found",
            TableBlock([name[0].upper() + name[1:] if "/" not in name else name for name in header], rows, 2),
            [asked.query if one is plan.present else _with_layout(question, one).query for one in plan.shown],
            [question.shown(line) for line in warnings_of(plan)],
            question.command("plan"),
        )


def _with_layout(question: Question, layout: Finalist) -> Question:
    """Its settings hold all that dropped files said, but for their layout, so those files are no longer read."""
    typed = question.keys
    chosen = {key: spelt(value) for key, value in layout.row["settings"].items() if key not in typed}
    return question.changed(**chosen, **{"from": ""})
