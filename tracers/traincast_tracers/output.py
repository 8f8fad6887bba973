"""Writes a rank's two files. Each appears whole or not at all, and an earlier run's are kept."""

import contextlib
import gzip
import itertools
import json
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from traincast_tracers.errors import UsageError, say

FORMAT = {"format": "traincast-trace", "version": 1}
FAKE_FORMAT, FAKE_FILE = {"format": "traincast-fake", "version": 2}, "fake.traincast.json"
STEP_MARK = "traincast::step#"  # in the profile; it is written as the profiler's own mark of a step

_RANK_FILE = re.compile(r"rank(\d+)\.(?:pt\.trace\.json\.gz|traincast\.json)")
_STRING = rb'"(?:[^"\\\n]|\\.)*"'
_FROM_ENVIRONMENT = re.compile(rb'("PT_PROFILER_\w+"\s*:\s*)' + _STRING)  # the profiler copies these variables
_TRACE_NAME = re.compile(rb'("traceName"\s*:\s*)' + _STRING)
_HOST_NAME = re.compile(rb'("host_?name"\s*:\s*)' + _STRING)
_PATH = re.compile(rb'(?<![\w/.)\]>])(?:~|\.{1,2})?(?:/[^\s/"\\:,()]+){2,}/?')
_ANNOTATION = re.compile(rb'(user_annotation",\s*"name"\s*:\s*)(' + _STRING + rb")")
_CHUNK_BYTES = 2**22


def check_folder(folder: Path) -> None:
    """Make the folder. Raises UsageError if files cannot be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else (error.strerror or "").lower()
        raise UsageError(f"{folder}: cannot be written: {cause}; choose another output") from None


def check_fake_folder(folder: Path) -> None:
    """Make the folder. Raises UsageError if it cannot be written, or if it holds a real trace."""
    check_folder(folder)
    if any(_RANK_FILE.fullmatch(path.name) for path in folder.iterdir()):
        raise UsageError(f"{folder}: holds a real trace, which a fake one would hide; choose another output")


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a hidden file's path, and move that file to `path` if all goes well."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_trace(
    folder: Path, rank: int, export: Callable[[str], None], *, unfinished: int | None, anonymize: bool
) -> bool:
    """Compress the profiler's trace into place, and return whether it has GPU kernels.

    Step number `unfinished` loses its mark, so that no reader counts it.
    """
    has_kernels = False
    path = folder / f"rank{rank}.pt.trace.json.gz"
    with tempfile.TemporaryDirectory(prefix=".traincast-", dir=folder) as scratch, draft_of(path) as draft:
        plain = Path(scratch, "trace.json")
        export(str(plain))
        with plain.open("rb") as source, draft.open("wb") as raw, gzip.GzipFile("", "wb", 3, raw) as target:
            while chunk := source.read(_CHUNK_BYTES) + _rest_of_event(source):
                has_kernels = has_kernels or b'"kernel"' in chunk
                chunk = _FROM_ENVIRONMENT.sub(rb'\1""', chunk)
                chunk = _TRACE_NAME.sub(rb'\1"%b"' % path.stem.encode(), chunk)
                chunk = chunk.replace(b'"ProfilerStep#', b'"traincast::own-profiler#')  # a job's, though it is idle
                chunk = chunk.replace(STEP_MARK.encode(), b"ProfilerStep#")
                if unfinished is not None:
                    chunk = chunk.replace(b'"ProfilerStep#%d"' % unfinished, b'"traincast::unfinished"')
                target.write(anonymized(chunk, socket.gethostname()) if anonymize else chunk)
    return has_kernels


def _rest_of_event(source: BinaryIO) -> bytes:
    """Read on to a line with a closing brace, so that no chunk parts an event's category from its name."""
    lines = [source.readline()]
    while lines[-1] and b"}" not in lines[-1]:
        lines.append(source.readline())
    return b"".join(lines)


def anonymized(text: bytes, host: str) -> bytes:
    """Return lines of a trace without paths, and without the host's name in the header or the job's annotations."""
    names = b"|".join(re.escape(name.encode()) for name in (host, host.split(".")[0]))
    word = re.compile(rb"(?<![\w:])(?:%b)(?![\w:])" % names)
    text = _ANNOTATION.sub(lambda match: match[1] + word.sub(b"<host>", match[2]), text)
    return _PATH.sub(b"<path>", _HOST_NAME.sub(rb'\1""', text))


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write what the profiler lacks."""
    with draft_of(folder / f"rank{summary['rank']}.traincast.json") as draft:
        draft.write_text(json.dumps(FORMAT | summary, allow_nan=False) + "\n")


def keep_earlier_trace(folder: Path, rank: int, size: int | None) -> None:
    """Move a rank's files of an earlier run to a folder inside `folder`.

    Rank 0 also moves a fake recording, and the ranks that only a run larger than `size` had.
    """
    ranks = {int(match[1]) for path in folder.iterdir() if (match := _RANK_FILE.fullmatch(path.name))}
    own = [one for one in sorted(ranks) if one == rank or (rank == 0 and size and one >= size)]
    kept = [
        _set_aside(folder, [f"rank{one}.pt.trace.json.gz", f"rank{one}.traincast.json"], _run_of(folder, one))
        for one in own
    ]
    if rank == 0 and (folder / FAKE_FILE).exists():
        kept.append(_set_aside(folder, [FAKE_FILE]))
    if rank == 0 and kept:
        say(f"the earlier trace is kept in {kept[0]}")


def _run_of(folder: Path, rank: int) -> str:
    """Return the start of the name that all ranks of a stored run share, if it has one."""
    facts = folder / f"rank{rank}.traincast.json"
    found = re.search(rb'"run": "(\w{8})', facts.read_bytes()) if facts.exists() else None
    return found[1].decode() if found else ""


def _set_aside(folder: Path, names: list[str], run: str = "") -> Path:
    """Move files to the first folder `earlier-...` that has none of their names, and return that."""
    places = (folder / f"earlier-{label}" for label in itertools.chain([run] if run else [], itertools.count(1)))
    place = next(one for one in places if not any((one / name).exists() for name in names))
    place.mkdir(exist_ok=True)
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            (folder / name).rename(place / name)
    return place


def fake_text(recording: dict[str, Any]) -> str:
    return json.dumps(FAKE_FORMAT | recording, allow_nan=False, separators=(",", ":")) + "\n"


def write_fake(folder: Path, recording: dict[str, Any]) -> None:
    """Write a fake recording, and keep an earlier one that differs. Raises UsageError if that fails."""
    path, text, kept = folder / FAKE_FILE, fake_text(recording), None
    try:
        folder.mkdir(parents=True, exist_ok=True)  # with no wall, the script may have removed it
        with draft_of(path) as draft:
            draft.write_text(text)
            if path.exists() and path.read_bytes() != text.encode():
                kept = _set_aside(folder, [FAKE_FILE])
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {(error.strerror or str(error)).lower()}") from None
    if kept:
        say(f"the earlier recording is kept in {kept}")
    for note in recording["notes"]:
        say(f"note: {note}")
    say(f"recorded {len(recording['operations']):,} operations of one step in {folder}")
