"""What our tracer records beside each rank's profile, because the profiler lacks it (docs/reference/formats.md)."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from traincast.errors import InputError, too_new
from traincast.files.text import read_bytes
from traincast.units import MIB

VERSION = 1
SUFFIX = ".traincast.json"
MAX_FACTS_BYTES = 256 * MIB

_Amount = Annotated[float, Meta(ge=0, le=1e18)]
_Whole = Annotated[int, Meta(ge=0, le=2**50)]
_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Bucket = Annotated[int, Meta(ge=1, le=2**62)]
_Precision = Literal["fp32", "tf32", "fp16", "bf16"]


class RecordedParameter(Struct, frozen=True):
    """A trainable tensor: whole where FSDP or ZeRO shards it, but this rank's part under model parallelism."""

    name: str
    shape: tuple[_Whole, ...]
    dtype: str
    bytes: _Whole


class RecordedBlock(Struct, frozen=True):
    """A layer, or what comes before the first or after the last. Sizes are of one pass.

    In each pass, the instants `traincast::forward#I` and `traincast::backward#I` mark where block I starts. A block
    that computes no gradient has no backward mark.
    """

    name: str
    is_layer: bool = True
    parameter_bytes: _Whole = 0
    frozen_bytes: _Whole = 0
    activation_bytes: _Amount = 0.0
    output_bytes: _Whole = 0
    tied_bytes: _Whole = 0  # of the first block's trainable weights that this one uses too


class RecordedGroup(Struct, frozen=True):
    """A process group that this rank belongs to."""

    name: str  # the profiler's "Process Group Name"
    ranks: tuple[_Whole, ...]
    axis: str | None = None  # dp, dp_shard, dp_replicate, tp, pp, cp, ep, expert_tp or expert_dp, where it is known


class Loader(Struct, frozen=True):
    workers: _Whole = 0
    prefetch: _Whole | None = None  # batches made ahead, by all workers together
    batch_s: _Amount | None = None  # between two batches of the whole pipeline
    batches_per_step: _Whole | None = None


class Facts(Struct, frozen=True):
    run: str | None = None
    rank: _Whole = 0
    world_size: _Count = 1
    local_world_size: _Count | None = None
    host: str | None = None
    backend: str | None = None
    device: str = ""
    model: str | None = None
    batch: _Count | None = None
    image_size: _Count | None = None
    sequence: _Count | None = None  # tokens in a sample
    precision: _Precision = "fp32"  # of the class of operation that the model mostly consists of
    precisions: dict[str, _Precision] = {}  # of "conv" and of "matmul"
    strategy: Literal["none", "ddp", "fsdp"] = "none"  # "fsdp" is any sharding of state, with its zero_stage
    wrapper: str | None = None  # ddp, replicate, fsdp1, fsdp2, zero-redundancy, deepspeed or megatron
    zero_stage: Annotated[int, Meta(ge=1, le=3)] | None = None  # 2 for FSDP that keeps parameters after forward
    reshard_after_forward: bool | None = None
    shard_ranks: _Count | None = None  # that share one copy of the state; fewer than the replicas if hybrid
    param_dtype: str | None = None  # in which parameters are gathered, where that is not as they are stored
    reduce_dtype: str | None = None  # and in which gradients are reduced
    accumulation: _Count = 1
    synced_passes: _Whole | None = None  # backward passes of a step that exchange gradients; the rest are no_sync
    bucket_bytes: _Bucket | None = None
    gradient_as_bucket_view: bool = False
    find_unused_parameters: bool = False
    groups: tuple[RecordedGroup, ...] = ()
    blocks: tuple[RecordedBlock, ...] = ()  # in forward's order
    frozen_bytes: _Whole = 0  # of the parameters that get no gradient, counted as `parameters` are
    frozen_parameters: _Whole = 0
    parameters: tuple[RecordedParameter, ...] = ()
    gradient_order: tuple[_Whole, ...] = ()
    buffer_bytes: tuple[_Whole, ...] = ()
    activation_bytes: _Amount | None = None
    optimizer_bytes: _Amount | None = None
    clock_offset_s: Annotated[float, Meta(ge=-1e10, le=1e10)] | None = None
    unprofiled_step_s: tuple[_Amount, ...] = ()
    unprofiled_compute_s: tuple[_Amount, ...] = ()
    unprofiled_input_wait_s: tuple[_Amount, ...] = ()
    input: Loader | None = None
    counters: dict[str, tuple[_Amount | None, ...]] = {}
    complete: bool = True
    notes: tuple[str, ...] = ()  # what the tracer could not tell


class _Header(Struct):
    format: Literal["traincast-trace"]
    version: int


def read_facts(profile: Path) -> Facts | None:
    """Return the facts recorded beside the file `profile`, if any. Raises InputError if they are damaged."""
    path = profile.with_name(profile.name.partition(".pt.trace.")[0] + SUFFIX)
    if ".pt.trace." not in profile.name or not path.is_file():
        return None
    content = read_bytes(path, MAX_FACTS_BYTES)
    try:
        version = msgspec.json.decode(content, type=_Header).version
        facts = msgspec.json.decode(content, type=Facts) if version <= VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: damaged or cut off ({error}); copy or record the trace again") from None
    if facts is None:
        raise InputError(f"{path}: {too_new(version, VERSION)}")
    if max(facts.gradient_order, default=-1) >= len(facts.parameters):
        raise InputError(f"{path}: gradient_order names a parameter that is not listed; record the trace again")
    return facts
