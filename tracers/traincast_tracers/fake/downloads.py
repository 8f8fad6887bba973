"""Tells a script that failed for want of a network what to do. It works before torch is imported."""

import errno
import os
import re
import socket
import subprocess
import sys
from types import TracebackType

from traincast_tracers.errors import describe, say

# What libraries raise in place of the socket's own error when they are offline.
_OFFLINE_ERRORS = re.compile(r"OfflineMode|LocalEntryNotFound")
_FETCHES = re.compile(r"\b(curl|wget|git|aws|gsutil|pip)\b")


def needs_network(error: BaseException | None) -> bool:
    """Tell whether an error, or one that led to it, came from reaching for another host."""
    if error is None:
        return False
    return (
        isinstance(error, socket.gaierror)
        or getattr(error, "errno", None) == errno.ENETUNREACH
        or bool(_OFFLINE_ERRORS.search(f"{type(error).__name__} {error}"))
        or (isinstance(error, subprocess.CalledProcessError) and bool(_FETCHES.search(str(error.cmd))))
        or needs_network(error.__cause__ or error.__context__)
    )


def explain_downloads() -> None:
    """Replace the traceback of a failed download by one line."""
    report = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not needs_network(error):
            report(kind, error, trace)
            return
        cause = describe(error)[:200]
        say(f"the script needs the network, and --fake has none ({cause}); download first, or give --allow-network")
        sys.stdout.flush()
        os._exit(2)

    sys.excepthook = explain
