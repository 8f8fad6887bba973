"""Workload files: versioned JSON, gzipped where the name ends in `.gz`."""

import gzip
from collections.abc import Iterable
from pathlib import Path

import msgspec

from traincast.errors import InputError, too_new
from traincast.files.output import start_of, write_files
from traincast.files.packed import read_unpacked
from traincast.units import MIB
from traincast.workloads.workload import Workload

DATA = Path(__file__).parent / "data"
FORMAT = "traincast-workload"
# Earlier ones read as they are: 3 has no padding or update's temporaries, 2 no shapes, and 1 no blocks, axes, frozen
# weights or defaults.
VERSION = 4
MAX_WORKLOAD_BYTES = 256 * MIB  # after decompression

_MARK = f'"{FORMAT}"'


class _Header(msgspec.Struct):
    format: str
    version: int


class _File(_Header, forbid_unknown_fields=True):
    workload: Workload


def is_workload_file(path: Path) -> bool:
    """Tell a workload file from a trace by how it starts."""
    return _MARK in start_of(path)


def read_workload(path: Path) -> Workload:
    """Read a workload file. Raises InputError if it is damaged, too large, or of a newer version."""
    try:
        content = read_unpacked(path, MAX_WORKLOAD_BYTES).removeprefix(b"\xef\xbb\xbf")
        header = msgspec.json.decode(content, type=_Header)
        if header.version > VERSION:
            raise InputError(f"{path}: {too_new(header.version, VERSION)}")
        if header.format != FORMAT or header.version < 1:
            raise InputError(
                f'{path}: not a workload file; those start with "format": "{FORMAT}", "version": {VERSION}'
            )
        workload = msgspec.json.decode(content, type=_File).workload
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f'{path}: damaged workload file: {error}; make it again with "traincast workload save"'
        ) from None
    if fault := _fault(workload):
        raise InputError(f"{path}: damaged workload file: {fault}")
    return workload


def _fault(workload: Workload) -> str | None:
    count = len(workload.ops)
    if not sum(op.seconds + op.launch_s for op in workload.ops):
        return "its operations take no time"
    previous = 0
    for index, gradient in enumerate(workload.gradients):
        if not previous <= gradient.ready_after < count:
            return f"gradients[{index}].ready_after must be from {previous} to {count - 1}, not {gradient.ready_after}"
        previous = gradient.ready_after
    for index, exchange in enumerate(workload.exchanges):
        if not exchange.issued_after < exchange.awaited_before <= count:
            return f"exchanges[{index}] must be issued before it is awaited, within the {count} operations"
    ranges = [block.forward for block in workload.blocks] + [block.backward for block in reversed(workload.blocks)]
    edges = [edge for span in ranges for edge in span]
    if edges and (edges != sorted(edges) or edges[0] or edges[-1] > count or edges[1:-1:2] != edges[2::2]):
        return f"the blocks' ranges must follow one another from 0, within the {count} operations"
    return None


def save_workload(workload: Workload, path: Path, *, inputs: Iterable[Path] = ()) -> None:
    """Write a workload file, never over one of `inputs`. Raises InputError."""
    content = msgspec.json.encode(_File(FORMAT, VERSION, workload)) + b"\n"
    write_files(
        {path: gzip.compress(content, mtime=0) if path.suffix == ".gz" else content}, marks=[_MARK], inputs=inputs
    )
