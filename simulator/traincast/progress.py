"""Progress on a terminal's standard error. It appears once the work has taken a second, and leaves nothing behind."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

QUIET_S = 1.0

T = TypeVar("T")

_shown = threading.Lock()  # only the outermost of nested bars is shown
watchers: list[Callable[[str, int], None]] = []  # the last is told of finished items, in place of the terminal


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds finished items. Without a `total`, the time is shown. Print only afterwards."""
    if watchers:
        yield lambda count: watchers[-1](description, count)
        return
    if not sys.stderr.isatty() or not _shown.acquire(blocking=False):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    counts = [MofNCompleteColumn()] if total else []
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *counts, TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, timer = bar.add_task(description, total=total), threading.Timer(QUIET_S, bar.start)
    timer.start()
    try:
        yield lambda count: bar.advance(task, count)
    finally:
        timer.cancel()
        timer.join()
        bar.stop()
        _shown.release()


def tracked(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield the items, and show how many are done."""
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
