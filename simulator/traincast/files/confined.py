"""Files that came from a browser are kept to their own folder: no name in them leads to any other file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_FOLDER: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextmanager
def confined_to(folder: Path) -> Iterator[None]:
    """Until this ends, the paths that users write lead only into `folder`, and no model is built and recorded."""
    before = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(before)


def is_confined() -> bool:
    return _FOLDER.get() is not None


def reachable(path: Path) -> Path:
    """Return a path that a user wrote; when confined, the file of that name in the folder."""
    folder = _FOLDER.get()
    return folder / os.path.normpath(f"/{path}").rpartition(os.sep)[2] if folder else path
