"""How the tracers speak: one error for bad requests, and notes on standard error that no warning filter can raise."""

import contextlib
import re
import sys

said: list[str] = []  # by this process


class UsageError(ValueError):
    """A flag or the launch cannot be used. The command line prints the message and exits 2."""


def say(message: str) -> None:
    said.append(message)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the job may have closed the stream
        sys.stderr.write(f"traincast: {message}\n")
        sys.stderr.flush()


def say_once(message: str) -> None:
    if message not in said:
        say(message)


def describe(error: BaseException) -> str:
    """Return an exception as one line. NCCL states the cause last, after "Last error:"."""
    lines = str(error).strip().splitlines()
    cause = str(error).partition("Last error:")[2].split()
    return ": ".join([type(error).__name__, *lines[:1], *([" ".join(cause)] if cause else [])])


def advice(error: BaseException, *, if_out_of_memory: str = "") -> str:
    """Return "; " and what to do about a failure of torch's, or nothing."""
    text = str(error).lower()
    if "/dev/shm" in text or "shared memory" in text:
        return "; /dev/shm is too small: give a container --shm-size=1g or --ipc=host"
    if if_out_of_memory and re.search(r"out of memory|not enough memory|allocate memory|alloc_failed", text):
        return f"; {if_out_of_memory}"
    if "nccl" in text and re.search(r"socket|connect", text):
        return "; set NCCL_SOCKET_IFNAME to the interface that joins the hosts"
    return ""
