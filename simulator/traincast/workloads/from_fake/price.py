"""Gives a fake recording its times on a GPU, by the same models as the built-in workloads.

Convolutions have no model by shape, so a network made of them is scaled as the built-in CNN most like it is,
to that one's published step time. None is like a network of depthwise layers.
"""

from math import log

from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.devices.device import Device
from traincast.devices.op import ELEMENT_BYTES, Op, Product
from traincast.devices.roofline import SMALL_LAUNCH_S, is_depthwise
from traincast.fitted import FITTED
from traincast.models.experts import grouped_slowdown
from traincast.workloads.cnns import DEFAULT_BATCH, cnn_workload, recorded
from traincast.workloads.from_fake.recording import FakeCall
from traincast.workloads.from_fake.step import FakeStep
from traincast.workloads.retarget import project
from traincast.workloads.transformer import COMPILED_LAUNCH_SHARE
from traincast.workloads.workload import Workload

_LEAST_DEPTHWISE_SHARE = 0.1
_SMALL_KINDS = ("elementwise", "copy", "other")
_HOST_BOUND = (
    "The GPU waits for the host, whose time to launch each kernel is assumed, and differs twofold between machines. "
    "A larger batch, or a real trace, settles it."
)


def fake_workload(
    step: FakeStep, device: Device, batch: int | None, precision: Precision | None, image_size: int | None
) -> Workload:
    """Return the step on `device`; None keeps a recorded setting."""
    bare = step.workload
    bare = replace(bare, batch=bare.batch or batch, image_size=bare.image_size or image_size)
    settings = (batch or bare.batch, image_size or bare.image_size, precision or bare.precision)
    workload = project(bare, device, settings, "Recorded on fake tensors")
    if workload.precision == bare.precision:
        workload = _with_fixed_memory_unscaled(workload, step)
    if _flops(bare, "conv") > _flops(bare, "matmul") + _flops(bare, "attention") and not _is_separable(bare):
        return _scaled_as_nearest_cnn(workload, bare, device)
    pairs = zip(workload.ops, step.calls, strict=True)
    ops = [
        replace(op, seconds=_device_s(op) * _with_gaps(op, call, bare), launch_s=_launch_s(op, call))
        for op, call in pairs
    ]
    workload = replace(workload, ops=tuple(ops))
    return workload.noted(_HOST_BOUND) if sum(op.launch_s for op in ops) > workload.compute_s else workload


def _device_s(op: Op) -> float:
    if "grouped_mm" in op.name and isinstance(op.shape, Product):
        return op.seconds * grouped_slowdown(op.shape.k if op.shape.grows == "k" else op.shape.m, real_routing=True)
    return op.seconds


def _with_gaps(op: Op, call: FakeCall, workload: Workload) -> float:
    """Return the factor for the GPU's idle time under a language model's script, as for one by name."""
    idles = workload.model and op.phase != "optimizer" and call.launch != "graph"
    return 1 + FITTED["script-gaps"] if idles else 1.0


def _launch_s(op: Op, call: FakeCall) -> float:
    eager_s = min(op.launch_s, SMALL_LAUNCH_S) if op.kind in _SMALL_KINDS else op.launch_s
    return {"eager": eager_s, "compiled": op.launch_s * COMPILED_LAUNCH_SHARE, "graph": 0.0}[call.launch]


def _with_fixed_memory_unscaled(workload: Workload, step: FakeStep) -> Workload:
    """Take the growth with the batch back out of the tensors that are shaped like weights."""
    if not (step.workload.activation_bytes and workload.activation_bytes):
        return workload
    excess = workload.activation_bytes / step.workload.activation_bytes - 1
    blocks = tuple(
        replace(
            block,
            activation_bytes=max(0.0, block.activation_bytes - memory.fixed_saved * excess),
            working_bytes=max(0.0, block.working_bytes - memory.fixed_working * excess),
        )
        for block, memory in zip(workload.blocks, step.memory, strict=False)
    )
    fixed = sum(memory.fixed_saved for memory in step.memory)
    return replace(workload, blocks=blocks, activation_bytes=max(0.0, workload.activation_bytes - fixed * excess))


def _is_separable(workload: Workload) -> bool:
    """Tell whether depthwise layers make a CNN unlike any built-in one. Memory then limits it, and not arithmetic."""
    size, convolutions = ELEMENT_BYTES[workload.precision], [op for op in workload.ops if op.kind == "conv"]
    depthwise = sum(is_depthwise(op.flops or 0.0, (op.bytes or 0.0) / size) for op in convolutions)
    return depthwise > _LEAST_DEPTHWISE_SHARE * len(convolutions)


def _flops(workload: Workload, kind: str) -> float:
    return sum(op.flops or 0.0 for op in workload.ops if op.kind == kind)


def _scaled_as_nearest_cnn(workload: Workload, bare: Workload, device: Device) -> Workload:
    own = _profile(bare)
    name = min(DEFAULT_BATCH, key=lambda n: sum((a - b) ** 2 for a, b in zip(_profile(recorded(n)), own, strict=True)))
    pinned = cnn_workload(name, device, DEFAULT_BATCH[name], workload.precision)
    level = (
        pinned.compute_s
        / project(recorded(name), device, (pinned.batch, pinned.image_size, pinned.precision)).compute_s
    )
    source = (
        f"{workload.provenance.source.rstrip('.')}, and multiplied by {level:.2f}, as the most similar built-in "
        f"network ({name}) is to match its published step time."
    )
    error = max(workload.provenance.error, pinned.provenance.error)
    ops = tuple(replace(op, seconds=op.seconds * level) for op in workload.ops)
    return replace(workload, ops=ops, provenance=replace(workload.provenance, source=source, error=error))


def _profile(workload: Workload) -> tuple[float, float]:
    """Return what sets a CNN's efficiency, as logarithms: its convolutions' FLOPs an element, and their number."""
    convolutions = [op for op in workload.ops if op.kind == "conv"]
    traffic = sum(op.bytes or 0.0 for op in convolutions) / ELEMENT_BYTES[workload.precision]
    return log(_flops(workload, "conv") / max(traffic, 1.0)), log(len(convolutions))
