"""The file that `traincast trace --fake` writes (docs/reference/formats.md)."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from traincast.devices.op import Amount, FusedAttention
from traincast.errors import InputError, too_new
from traincast.files.text import read_bytes
from traincast.traces.facts import MAX_FACTS_BYTES, Facts
from traincast.workloads.workload import Whole

FILE_NAME = "fake.traincast.json"
VERSION = 2

_Size = Annotated[int, Meta(ge=0, le=2**40)]


class FakeCall(Struct, frozen=True):
    """One call of an operator. The three lists have an entry for each argument, as in the profiler's traces."""

    name: str
    backward: bool
    block: Whole
    shapes: tuple[tuple[_Size | tuple[_Size, ...], ...], ...]
    dtypes: tuple[str, ...]
    scalars: tuple[str, ...]
    bytes: Amount  # read and written, of tensors that grow with the batch
    fixed_bytes: Amount  # and of those shaped like a weight
    launch: Literal["eager", "compiled", "graph"] = "eager"
    attention: FusedAttention | None = None  # where its mask decides its work, and not its arguments' shapes


class BlockMemory(Struct, frozen=True):
    """What a block saves for backward, and the most that is held besides while it runs.

    Each has a fixed part, which does not grow with the batch: the 16-bit copies that autocast makes of weights, say.
    """

    saved: Amount
    fixed_saved: Amount
    working: Amount = 0.0
    fixed_working: Amount = 0.0


class _Header(Struct, frozen=True):
    format: Literal["traincast-fake"]
    version: int


class FakeRecording(_Header, frozen=True):
    facts: Facts
    operations: tuple[FakeCall, ...]
    pass_ends: tuple[Whole, ...]  # the number of operations done as each backward pass returned
    ready_after: tuple[Whole, ...]  # for each of `facts.gradient_order`, the operation that finishes it
    notes: tuple[str, ...] = ()
    memory: tuple[BlockMemory, ...] = ()  # for each block, or for the whole of a model that has none
    update_bytes: Amount | None = None  # the most that the update holds besides the optimiser's state


def fake_file(path: Path) -> Path | None:
    """Return the recording that `path` is, or holds."""
    file = path / FILE_NAME if path.is_dir() else path
    return file if file.name == FILE_NAME and file.is_file() else None


def read_recording(path: Path) -> FakeRecording:
    """Raises InputError if the file is damaged, or of a newer version."""
    content = read_bytes(path, MAX_FACTS_BYTES)
    try:
        version = msgspec.json.decode(content, type=_Header).version
        recording = msgspec.json.decode(content, type=FakeRecording) if version <= VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: damaged or cut off ({error}); record it again") from None
    if recording is None:
        raise InputError(f"{path}: {too_new(version, VERSION)}")
    recording = _from_version_1(recording) if version == 1 else recording
    facts, edges = recording.facts, [0, *recording.pass_ends, len(recording.operations)]
    if (
        not recording.operations
        or not recording.pass_ends
        or any(start > end for start, end in pairwise(edges))
        or len(recording.ready_after) != len(facts.gradient_order)
        or len(recording.memory) != max(1, len(facts.blocks))
        or max(facts.gradient_order, default=-1) >= len(facts.parameters)
        or max(recording.ready_after, default=-1) >= recording.pass_ends[-1]
    ):
        raise InputError(f"{path}: its passes and gradients do not match its operations; record it again")
    return recording


def _from_version_1(recording: FakeRecording) -> FakeRecording:
    """Version 1 has only what autograd saved. Autocast's copies of weights are told by their casts."""
    facts, ends = recording.facts, (0, 0, *recording.pass_ends)
    casts: Counter[int] = Counter()
    for call in recording.operations[ends[-2] :] if not facts.param_dtype else ():
        if call.name == "aten::_to_copy" and not call.backward and call.dtypes[:1] == ("float32",):
            casts[call.block if facts.blocks else 0] += round(call.fixed_bytes / 3)  # it reads four bytes, writes two
    saved = [block.activation_bytes for block in facts.blocks] or [facts.activation_bytes or 0.0]
    return replace(recording, memory=tuple(BlockMemory(size, min(size, casts[at])) for at, size in enumerate(saved)))
