"""A step on another GPU, or at another batch, image size or precision, operation by operation.

Each measured time is multiplied by the ratio of the operation's prices at the new settings and the old. Where
either GPU was measured against others, learned factors replace that part of the ratio. Host time stays as it is. A step
with no GPU times (a CPU trace, a fake recording) is projected from its prices alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot

from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.devices.catalogue import catalogue, match_device, model_of
from traincast.devices.device import Device
from traincast.devices.op import Op
from traincast.devices.price import Pricer
from traincast.devices.roofline import ARITHMETIC, LAUNCH_S
from traincast.errors import InputError
from traincast.workloads import projection_error
from traincast.workloads.device_pairs import HUB, DevicePairs, class_of, factors_at, measured_pairs
from traincast.workloads.resize import Growth, resize
from traincast.workloads.workload import UNNAMED_GPU, Provenance, Workload

_TYPICAL_INTENSITY = 500.0  # FLOPs per element moved, for arithmetic without recorded shapes: between ResNet and VGG
_LEAST_COSTED = 0.5  # share of a CPU trace's operator time that must have known costs for it to move to a GPU
_TENSORS_PER_LAUNCH = 36  # of an optimiser's multi-tensor kernel: PyTorch's MultiTensorApply.cuh, four lists
# A CPU's ratio of arithmetic to memory speed; only ratios between batch sizes are taken from it.
CPU = Device("cpu", "cpu", 0, memory_bandwidth=20e9, fp32_flops=200e9)

Sizes = tuple[int | None, int | None, Precision]  # batch, image size, precision


@dataclass(frozen=True)
class _Route:
    seconds: list[float]
    name: str
    error: float


def retarget(
    workload: Workload,
    device: Device | None = None,
    *,
    batch: int | None = None,
    precision: Precision | None = None,
    image_size: int | None = None,
    traced_on: Device | None = None,
    pairs: DevicePairs | None = None,
) -> Workload:
    """Return the workload at the settings given; None keeps one. Raises InputError if it lacks what that takes.

    `traced_on` describes the workload's own device where the catalogue does not. `pairs` replaces the learned factors.
    """
    workload = _stated(workload, batch, image_size)
    source = traced_on or match_device(workload.device)
    if traced_on is not None:
        if workload.on_cpu:
            raise InputError(f"{workload.name} was traced on a CPU, not on {traced_on.name}")
        workload = replace(workload, device=traced_on.name)
    if device is not None and _already_on(workload, source, device):
        workload, source, device = _renamed(workload, device), device, None
    settings = (batch or workload.batch, image_size or workload.image_size, precision or workload.precision)
    if device is None and settings == (workload.batch, workload.image_size, workload.precision):
        return workload
    if device is not None and (workload.on_cpu or source is None):
        return project(workload, device, settings)
    if workload.on_cpu and settings[2] != workload.precision:
        raise InputError(f"{workload.name} was traced on a CPU; name a GPU (--device) to change its precision")

    notes = []
    if source is None and not workload.on_cpu:
        notes.append(f'"{workload.device}" is not in the device catalogue, so it is taken to scale as a {HUB} does.')
    source = source or (CPU if workload.on_cpu else catalogue()[HUB])
    before, after = Pricer(source, workload.precision), Pricer(device or source, settings[2])
    growth = Growth.of(workload, *settings)
    old = [_costed(op, before) for op in workload.ops]
    new = [growth.apply(op) for op in old]
    seconds = [
        was.seconds if was.kind == "host" else was.seconds * after.seconds(now) / before.seconds(was)
        for was, now in zip(old, new, strict=True)
    ]
    route = _with_measurements(new, seconds, source, after, measured_pairs() if pairs is None else pairs)
    if (guessed := _uncosted_share(workload)) > 0.1:
        notes.append(
            f"{guessed:.0%} of the device time has no recorded shapes, so its FLOPs and bytes were inferred from its "
            'duration and class; "traincast trace" records them.'
        )
    variant = device is not None and model_of(source) is not None and model_of(source) == model_of(device)
    errors = (
        0.0 if device is None else projection_error.VARIANT if variant else route.error,
        projection_error.PRECISION if settings[2] != workload.precision else 0.0,
        projection_error.resized(growth, guessed),
    )
    slower = source.memory_bandwidth / after.device.memory_bandwidth
    traced = workload.traced
    traced = replace(
        traced,
        step_s=None,
        copy_in_s=traced.copy_in_s and traced.copy_in_s * slower,
        copy_out_s=traced.copy_out_s and traced.copy_out_s * slower,
    )
    resized = resize(workload, *settings)
    ops = tuple(replace(op, seconds=s) for op, s in zip(resized.ops, route.seconds, strict=True))
    moved = replace(resized, ops=ops, device=device.name if device else workload.device, traced=traced)
    move = f"moved from {describe(workload)} to {describe(moved)} by {route.name}"
    return _explained(moved, after.device, f"{workload.provenance.source.rstrip('.')}; {move}.", hypot(*errors), notes)


def project(workload: Workload, device: Device, settings: Sizes, origin: str | None = None) -> Workload:
    """Return the workload on a GPU from its FLOPs and bytes alone. Raises InputError if too few are known.

    `origin` says what the workload is, in place of its own provenance.
    """
    guessed = _uncosted_share(workload)
    if guessed > 1 - _LEAST_COSTED:
        remedy = "" if workload.on_cpu else ', or give its device file to "traincast workload save --traced-on"'
        raise InputError(
            f'{workload.name} ran on "{workload.device}", which has no data sheet here, and {guessed:.0%} of its time '
            f'has no recorded shapes; record it with "traincast trace"{remedy}'
        )
    resized = resize(workload, *settings)
    after = Pricer(device, settings[2])
    seconds = [_projected_seconds(op, after) for op in resized.ops]
    notes = []
    if guessed:  # operators of unknown cost speed up as the known ones do
        known_s = sum(op.seconds for op in workload.ops if is_kernel(op))
        gain = sum(seconds) / known_s if known_s else 0.0
        seconds = [op.seconds * gain if _is_uncosted(op) else s for op, s in zip(resized.ops, seconds, strict=True)]
    if guessed > 0.05:
        notes.append(f"Operators of unknown cost, {guessed:.0%} of the traced time, were sped up as the others were.")
    route = _with_measurements(resized.ops, seconds, None, after, measured_pairs())
    ops = [replace(op, seconds=s) for op, s in zip(resized.ops, route.seconds, strict=True)]
    traced = replace(workload.traced, step_s=None, copy_in_s=None, copy_out_s=None)
    jitter, loader = workload.jitter, resized.input
    if workload.on_cpu:  # a CPU's gaps, jitter, loader and collective library say nothing of a GPU's
        ops = [replace(op, launch_s=_launch_seconds(op), sync=False) for op in ops]
        traced = replace(traced, library="nccl", overlap_slowdown=None, copy_in_launch_s=0.0, copy_out_launch_s=0.0)
        if loader or jitter:
            notes.append(
                "The CPU's input pipeline and timing noise say nothing of a GPU node's, and are left out; set "
                "input_samples_per_s and jitter to add them."
            )
        jitter, loader = None, None
    moved = replace(resized, ops=tuple(ops), device=device.name, traced=traced, jitter=jitter, input=loader)
    origin = origin or f"{workload.provenance.source.rstrip('.')}; from its FLOPs and bytes alone"
    sentence = f"{origin}, projected per operation to {describe(moved)} by {route.name}."
    return _explained(moved, device, sentence, max(projection_error.UNPINNED, route.error), notes)


def _stated(workload: Workload, batch: int | None, image_size: int | None) -> Workload:
    """Take a size that the trace does not record as the size that it ran at."""
    if batch and workload.batch is None:
        note = f"The trace does not state its batch, so {batch} is taken as the batch that it ran with."
        workload = replace(workload, batch=batch).noted(note)
    if image_size and workload.image_size is None:
        note = f"The trace does not state its image size, so {image_size} is taken as the size that it ran with."
        workload = replace(workload, image_size=image_size).noted(note)
    return workload


def _already_on(workload: Workload, source: Device | None, device: Device) -> bool:
    """Tell whether the workload's times hold for `device` as they are."""
    if workload.device == device.fitted_on and workload.provenance.basis != "projected":
        return True  # they already include what the fit found
    if source is None:
        return workload.device in (device.name, UNNAMED_GPU)
    return source.speed == device.speed


def _renamed(workload: Workload, device: Device) -> Workload:
    if workload.device == UNNAMED_GPU:
        note = f"The trace does not name its GPU, so {device.name} is taken as the one it ran on; its times are kept."
        workload = workload.noted(note)
    return workload if workload.device == device.name else replace(workload, device=device.name)


def is_kernel(op: Op) -> bool:
    """Tell whether an operation of known cost launches anything on a GPU; views do not."""
    return op.kind != "host" and op.bytes is not None and bool(op.kind != "other" or op.bytes or op.fixed_bytes)


def _projected_seconds(op: Op, pricer: Pricer) -> float:
    """On a GPU, an optimiser updates many tensors in each kernel, so they share its floor and its launch."""
    if not is_kernel(op):
        return 0.0
    return pricer.seconds(op) - (pricer.floor_seconds(op.kind) if op.phase == "optimizer" else 0.0)


def _launch_seconds(op: Op) -> float:
    return 0.0 if not op.seconds else LAUNCH_S / _TENSORS_PER_LAUNCH if op.phase == "optimizer" else LAUNCH_S


def _is_uncosted(op: Op) -> bool:
    return op.kind != "host" and op.bytes is None


def _uncosted_share(workload: Workload) -> float:
    total = sum(op.seconds for op in workload.ops if op.kind != "host")
    return sum(op.seconds for op in workload.ops if _is_uncosted(op)) / total if total else 0.0


def _costed(op: Op, pricer: Pricer) -> Op:
    """Give an operation without recorded costs those that would explain its time."""
    if not _is_uncosted(op):
        return op
    intensity = _TYPICAL_INTENSITY / pricer.element_bytes if op.kind in ARITHMETIC else 0.0
    work_s = max(0.0, op.seconds - pricer.floor_seconds(op.kind))
    traffic = work_s / pricer.work_seconds(op.kind, intensity, 1.0)
    return replace(op, flops=traffic * intensity, bytes=traffic, fixed_bytes=0.0)


def _with_measurements(
    ops: Sequence[Op], seconds: list[float], source: Device | None, after: Pricer, pairs: DevicePairs
) -> _Route:
    """Correct data-sheet times by how far the two GPUs' measured ratio, in fp32, is from their data sheets' ratio."""
    measured = {name for pair in pairs for name in pair}
    models = (source and model_of(source), model_of(after.device))
    start, end = (model if model and model in measured else HUB for model in models)
    if (start, end) not in pairs:
        name = "the data-sheet model" + (" and the device's fitted factors" if after.device.factors else "")
        return _Route(seconds, name, projection_error.sheet(after))
    first, second = (Pricer(catalogue()[name], "fp32") for name in (start, end))
    widen = Growth(samples=1.0, pixels=1.0, width=4 / after.element_bytes, patches=False, recast=True)
    wide = [widen.apply(op) for op in ops]
    on_first = [s * first.seconds(w) / after.seconds(op) for op, w, s in zip(ops, wide, seconds, strict=True)]
    factors = factors_at(pairs[start, end], sum(s for op, s in zip(ops, on_first, strict=True) if op.kind != "host"))
    corrected = [
        s if op.kind == "host" else s * factors[class_of(op.kind)] * first.seconds(op) / second.seconds(op)
        for op, s in zip(wide, seconds, strict=True)
    ]
    name = f"factors per operation class, learned from {start} to {end} on PROFET's measurements"
    if models == (start, end):
        return _Route(corrected, name, projection_error.LEARNED)
    error = hypot(projection_error.LEARNED, projection_error.sheet(after))
    return _Route(corrected, f"the data-sheet model and {name}", error)


def describe(workload: Workload) -> str:
    """Return `v100, fp32, batch 64, 224 px`."""
    sizes = (workload.batch and f"batch {workload.batch}", workload.image_size and f"{workload.image_size} px")
    return ", ".join([workload.device, workload.precision, *(size for size in sizes if size)])


def _explained(moved: Workload, device: Device, source: str, error: float, notes: list[str]) -> Workload:
    precision, old = moved.precision, moved.provenance
    if precision != "fp32" and not moved.on_cpu and getattr(device, f"{precision}_flops") is None:
        instead = "16-bit" if precision == "fp8" and device.fp16_flops else "fp32"
        notes.append(f"{device.name} has no fast {precision} arithmetic, so it computes at its {instead} rate.")
    if precision == "fp32" and Pricer(device, "tf32").tensor_flops and any(op.kind == "conv" for op in moved.ops):
        notes.append(f"fp32 leaves {device.name}'s tensor cores idle; PyTorch's default for convolutions is tf32.")
    all_notes = tuple(dict.fromkeys((*old.notes, *notes)))
    return replace(moved, provenance=Provenance("projected", source, all_notes, hypot(old.error, error)))
