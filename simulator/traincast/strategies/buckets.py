"""Gradients that travel together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from traincast.config.resolve import JobConfig
from traincast.devices.op import Axis
from traincast.errors import InputError
from traincast.units import MIB
from traincast.workloads.workload import Gradient, Workload

FIRST_BUCKET_BYTES = 1 * MIB
BUCKET_BYTES = 25 * MIB
MAX_BUCKETS = 20_000
USUAL_PIECES = 1024  # at most this many stand for a large model's unknown gradients, unless smaller ones are needed


@dataclass(frozen=True, slots=True)
class Bucket:
    bytes: int
    ready_at: int  # the number of operations done when it is full
    tensors: int
    dtype: str
    axis: Axis = "dp"


def bucket_of(gradients: Sequence[Gradient]) -> Bucket:
    size, last = sum(gradient.bytes for gradient in gradients), max(gradient.ready_after for gradient in gradients)
    return Bucket(size, last + 1, len(gradients), gradients[0].dtype, gradients[0].axis)


def ddp_buckets(gradients: Iterable[Gradient], limit: int | None = None) -> list[Bucket]:
    """Return PyTorch's buckets once it has rebuilt them in the order that gradients become ready.

    Each dtype and group of ranks fills its own. A bucket closes when it reaches its limit, so it overshoots. The small
    first bucket applies only where the job sets no limit.
    """
    filling: dict[tuple[str, Axis], list[Gradient]] = {}
    sizes: dict[tuple[str, Axis], int] = {}
    limits: dict[tuple[str, Axis], int] = {}
    buckets = []
    for gradient in gradients:
        kind = gradient.dtype, gradient.axis
        filling.setdefault(kind, []).append(gradient)
        sizes[kind] = sizes.get(kind, 0) + gradient.bytes
        if sizes[kind] >= (limit or limits.get(kind, FIRST_BUCKET_BYTES)):
            buckets.append(bucket_of(filling.pop(kind)))
            sizes[kind], limits[kind] = 0, BUCKET_BYTES
    return sorted(buckets + [bucket_of(rest) for rest in filling.values()], key=lambda bucket: bucket.ready_at)


def piece_bytes_of(workload: Workload) -> int:
    return max(MIB, workload.gradient_bytes // USUAL_PIECES)


def single_gradients(workload: Workload, piece_bytes: int) -> tuple[list[Gradient], tuple[str, ...]]:
    """Return the gradients and, where only buckets were traced, even pieces of those in their place, with a note."""
    if not workload.gradients_are_buckets:
        return list(workload.gradients), ()
    if workload.gradient_bytes > MAX_BUCKETS * piece_bytes:
        raise InputError(f"{workload.name}: pieces of {piece_bytes:,} bytes pass the limit of {MAX_BUCKETS:,} a step")
    backward = (at for at, op in enumerate(workload.ops) if op.phase == "backward")
    pieces, previous = [], min(next(backward, 0), workload.gradients[0].ready_after)
    for bucket in workload.gradients:
        count = max(1, -(-bucket.bytes // piece_bytes))
        for turn in range(1, count + 1):
            size = bucket.bytes * turn // count - bucket.bytes * (turn - 1) // count
            pieces.append(Gradient(size, previous + (bucket.ready_after - previous) * turn // count, "", bucket.dtype))
        previous = bucket.ready_after
    note = (
        "The trace holds only bucket sizes, so each bucket was cut into even pieces to stand for its gradients; "
        'record with "traincast trace", or with record_shapes=True, for the real ones.'
    )
    return pieces, (note,)


def item_bytes(dtype: str) -> int:
    return 2 if "16" in dtype or dtype == "half" else 8 if "64" in dtype or dtype == "double" else 4


def sent_bytes(config: JobConfig, size: float, dtype: str) -> float:
    """Return the size on the wire of `size` bytes of gradients. Local SGD compresses only what joins its islands."""
    return size if config.sync_every else compressed_bytes(config, size, dtype)


def compressed_bytes(config: JobConfig, size: float, dtype: str) -> float:
    if config.compression in ("fp16", "bf16"):
        return size * 2 / item_bytes(dtype)
    if config.reduce_bits:
        size *= config.reduce_bits / 8 / item_bytes(dtype)
    return size if isinstance(config.compression, str) else size / config.compression
