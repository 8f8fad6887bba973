"""The single changes to a job that would help most, each with its simulated gain."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from traincast.config.settings import Settings
from traincast.errors import InputError
from traincast.predict.request import Request
from traincast.strategies.buckets import BUCKET_BYTES
from traincast.strategies.job import Job
from traincast.studies.decision.rule import TIE
from traincast.studies.decision.what_if import changed, speed_of
from traincast.units import MIB, counted


@dataclass(frozen=True)
class Change:
    words: str
    key: str  # with `value`, what `--set` takes
    value: str
    gain: float  # in throughput: 0.1 is 10% more


def single_changes(request: Request, skip: Collection[str] = ()) -> list[Change]:
    """Return the changes that help and still fit in memory, best first. None sets a key in `skip`."""
    before, changes = speed_of(request), []
    for words, key, value in _candidates(request):
        if key in skip:
            continue
        other = changed(request, key, value)
        try:
            if other.case.fits(other.case.job()) is not False and (gain := speed_of(other) / before - 1) >= TIE:
                spelt = f"{value // MIB}MiB" if key == "bucket_size" else str(value).lower()
                changes.append(Change(words, key, spelt, gain))
        except InputError:  # this layout or node does not allow it
            continue
    return sorted(changes, key=lambda change: -change.gain)


def _candidates(request: Request) -> Iterator[tuple[str, str, Any]]:
    job, node = request.case.job(), request.case.topology.node
    settings = job.config
    if job.mesh.dp > 1:
        yield from _gradient_changes(job, settings)
        if not request.case.settings.global_batch:
            passes = 2 * settings.accumulation
            yield f"Accumulate {passes} passes a step, which doubles the global batch", "accumulation", passes
    if request.case.architecture:
        yield from _model_changes(settings)
    if job.pipeline.stages > 1 and job.pipeline.virtual_stages == 1:
        yield "Interleave two chunks of the model on each stage", "virtual_stages", 2
    if job.allocation.node_count > 1 and node.nics < node.devices and not node.pcie_switches:
        yield f"Give each node {counted(2 * node.nics, 'NIC')}", "node.nics", 2 * node.nics


def _model_changes(settings: Settings) -> Iterator[tuple[str, str, Any]]:
    if settings.tp > 1 and not settings.tp_overlap:
        yield "Overlap tensor-parallel exchanges with the products", "tp_overlap", True
    if settings.recompute != "none":
        yield "Recompute no activations", "recompute", "none"
    if settings.recompute == "full":
        yield "Recompute only attention", "recompute", "selective"
    if not settings.compiled:
        yield "Compile the model", "compiled", True


def _gradient_changes(job: Job, settings: Settings) -> Iterator[tuple[str, str, Any]]:
    if settings.compression == "none":
        yield "Send gradients in 16 bits", "compression", "fp16"
    if settings.strategy == "ddp":
        size = settings.bucket_size or job.workload.traced.bucket_bytes or BUCKET_BYTES
        yield "Make the buckets four times as large", "bucket_size", 4 * max(size, MIB) // MIB * MIB
        if size >= 4 * MIB:
            yield "Make the buckets a quarter of the size", "bucket_size", size // 4 // MIB * MIB
        yield "Shard the model with FSDP", "strategy", "fsdp"
    elif settings.strategy == "fsdp":
        if settings.zero_stage == 3:
            yield "Keep the gathered weights until backward", "zero_stage", 2
        if job.allocation.node_count > 1 and not (settings.shard_nodes or settings.shard_gpus):
            yield "Shard only within each node", "shard_nodes", 1
    else:
        yield "Use DDP's all-reduce", "strategy", "ddp"
