"""Starts a user's command so that each Python process in it loads the tracer.

The command replaces this process: its exit code, signals and standard streams are the job's own.
"""

import dataclasses
import json
import os
import re
import shutil
import signal
from pathlib import Path
from typing import NoReturn

from traincast_tracers.errors import UsageError, said, say
from traincast_tracers.output import check_folder
from traincast_tracers.settings import Settings

_REQUEST, _PID = "TRAINCAST_TRACE", "TRAINCAST_TRACE_PID"  # boot/sitecustomize.py looks for these


def run_traced(command: list[str], settings: Settings) -> NoReturn:
    """Become the command. Raises UsageError if it cannot be started, or would not load the tracer."""
    check_command(command)
    check_folder(Path(settings.output).absolute())
    environment = traced_environment(dict(os.environ), settings) | {_PID: str(os.getpid())}
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise _cannot_start(command[0], str(error.strerror).lower()) from None


def check_command(command: list[str]) -> None:
    """Raise UsageError if there is no such program, or if it would not load the tracer."""
    if flag := _isolating_flag(command):
        raise UsageError(f"python {flag} does not load the tracer; drop that flag, or use traincast_tracers.Tracer")
    if not shutil.which(command[0]):
        is_there = os.sep in command[0] and os.path.exists(command[0])  # noqa: PTH110 (false for a name too long)
        raise _cannot_start(command[0], "permission denied" if is_there else "no such command")


def _cannot_start(program: str, cause: str) -> UsageError:
    advice = f"; write it as: -- python {program}" if program.endswith(".py") else ""
    return UsageError(f"{program}: {cause}{advice}")


def traced_environment(environment: dict[str, str], settings: Settings) -> dict[str, str]:
    """Return the environment with the variables that make each Python process load the tracer."""
    folder = Path(settings.output).absolute()
    request = {"settings": dataclasses.asdict(settings) | {"output": str(folder)}, "before": _newest(folder)}
    path = [str(Path(__file__).absolute().parent / "boot"), *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {_REQUEST: json.dumps(request), "PYTHONPATH": os.pathsep.join(path)}


def requested_settings() -> Settings:
    return Settings(**json.loads(os.environ[_REQUEST])["settings"])


def requested_fake() -> Settings | None:
    """Return the settings of the `trace --fake` that started this process, if one did."""
    return requested_settings() if _REQUEST in os.environ and requested_settings().fake else None


def warn_if_untraced() -> None:
    """Called as the command's first process exits."""
    request = json.loads(os.environ.get(_REQUEST, "null"))
    if request and os.environ.get(_PID) == str(os.getpid()) and not said:
        folder = Path(request["settings"]["output"])
        if _newest(folder) <= request["before"]:
            say(f"warning: no trace was written to {folder}; a job must run backward passes in PyTorch to be traced")


def _newest(folder: Path) -> int:
    return max((path.stat().st_mtime_ns for path in folder.glob("*.traincast.json")), default=0)


def _isolating_flag(command: list[str]) -> str | None:
    if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        for word in command[1:]:
            if re.match(r"-[bBdiOPqRsuvx]*[EIS]", word):
                return word
            if not re.fullmatch(r"-[bBdiOPqRsuvx]+", word):
                break
    return None
