"""Where there is no wall, keeps Python from deleting the files that were there before. It needs no torch."""

import contextlib
import errno
import os
import sys
import time
from typing import Any

_CLOCK_TICK_S = 0.01  # the time that a new file is given may lag by this much


class OlderFiles:
    """From now on, refuses to delete an older file or to rename another onto it."""

    def __init__(self) -> None:
        self._started_ns: int | None = time.time_ns()
        time.sleep(_CLOCK_TICK_S)
        sys.addaudithook(self._refuse_deletion)

    def remove(self) -> None:
        """Let files be deleted again. An audit hook itself cannot be removed."""
        self._started_ns = None

    def _refuse_deletion(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._started_ns is None or event not in ("os.remove", "os.rename"):
            return
        path, folder = (arguments[0], arguments[1]) if event == "os.remove" else (arguments[1], arguments[3])
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(path, dir_fd=None if folder in (None, -1) else folder).st_mtime_ns < self._started_ns:
                raise PermissionError(errno.EPERM, "a run on fake tensors may not delete or replace a real file", path)
