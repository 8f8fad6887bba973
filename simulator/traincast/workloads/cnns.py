"""The built-in CNNs: steps that the tracer recorded on a CPU, projected to a GPU and scaled to a published step time.

The projection decides how time is spread over the operations and how it changes with the settings. The reference run
(a "pin") decides the total, and so brings that run's software with it. It is chosen by the GPU's figures, not its name.
"""

import csv
from dataclasses import dataclass
from functools import cache
from math import hypot

from msgspec.structs import replace

from traincast.config.choices import Precision, parse_precision
from traincast.devices.catalogue import catalogue, model_of
from traincast.devices.device import Device
from traincast.devices.op import ELEMENT_BYTES
from traincast.devices.roofline import Roofline
from traincast.workloads import projection_error
from traincast.workloads.device_pairs import HUB, measured_pairs
from traincast.workloads.retarget import project
from traincast.workloads.workload import Provenance, Workload
from traincast.workloads.workload_file import DATA, read_workload

# Batches that are usual in benchmarks and fit in 16 GB in fp32.
DEFAULT_BATCH = {"resnet50": 64, "inception3": 64, "alexnet": 512, "vgg16": 64, "resnet101": 64, "resnet152": 32}

_BORROWED_PIN = {"resnet101": "resnet152"}  # no published run; it is made of the same blocks
# By compute capability, the GPU whose run stands in for a GPU of another speed. Any other takes the V100's, not the
# A100's, whose fp16 runs are erratic: its VGG16 is five times slower than in fp32.
_STAND_IN = {52: "gtx-1080-ti", 60: "gtx-1080-ti", 61: "gtx-1080-ti", 75: "rtx-2080-ti", 80: "a100"}
_SOFTWARE_NOTE = "Other software can be much faster or slower; a trace or a measured run narrows the interval."


@dataclass(frozen=True)
class ReferenceRun:
    """A published step time."""

    model: str
    device: Device
    precision: Precision
    batch: int
    step_s: float
    software: str
    source: str


@cache
def pins() -> tuple[ReferenceRun, ...]:
    rows = csv.DictReader((DATA / "pins.csv").read_text(encoding="utf-8").splitlines())
    return tuple(
        ReferenceRun(
            row["model"],
            catalogue()[row["device"]],
            parse_precision(row["precision"]),
            int(row["batch"]),
            float(row["step_ms"]) / 1e3,
            row["software"],
            row["source"],
        )
        for row in rows
    )


@cache
def recorded(name: str) -> Workload:
    """Return a built-in CNN's step as it was recorded."""
    return read_workload(DATA / f"{name}.json.gz")


def _pin_for(name: str, device: Device, precision: Precision) -> ReferenceRun:
    width = ELEMENT_BYTES[precision]
    model = _BORROWED_PIN.get(name, name)
    by_device = {pin.device.name: pin for pin in pins() if (pin.model, ELEMENT_BYTES[pin.precision]) == (model, width)}
    hub = next(pin for pin in by_device.values() if model_of(pin.device) == HUB)
    if (HUB, model_of(device)) in measured_pairs():
        return hub
    own = (pin for pin in by_device.values() if pin.device.speed == device.speed)
    return next(own, by_device.get(_STAND_IN.get(device.compute_capability or 0, HUB), hub))


@cache
def _level(pin: ReferenceRun) -> float:
    """Return the published time over the projected one."""
    step = recorded(pin.model)
    return pin.step_s / project(step, pin.device, (pin.batch, step.image_size, pin.precision)).compute_s


def _error_of_moving(source: Device, target: Roofline) -> float:
    device = target.device
    if device.speed == source.speed:
        return 0.0
    if (device.compute_capability, device.sms) == (source.compute_capability, source.sms):
        return projection_error.VARIANT
    return projection_error.LEARNED if (HUB, model_of(device)) in measured_pairs() else projection_error.sheet(target)


def cnn_workload(
    name: str,
    device: Device,
    batch: int,
    precision: Precision,
    image_size: int | None = None,
) -> Workload:
    """Return one step of a built-in CNN."""
    step = recorded(name)
    workload = project(step, device, (batch, image_size or step.image_size, precision), f"torchvision's {name}")
    pin = _pin_for(name, device, precision)
    source = (
        f"{workload.provenance.source.rstrip('.')}, and pinned to "
        f"{pin.batch / pin.step_s:,.0f} samples/s published for {pin.model} on {pin.device.name}, {pin.precision}, "
        f"batch {pin.batch} ({pin.software}, synthetic data, no XLA; {pin.source})."
    )
    target = Roofline(device, precision)
    error = hypot(
        projection_error.SOFTWARE,
        _error_of_moving(pin.device, target),
        projection_error.PRECISION if precision == "tf32" and target.tensor_flops else 0.0,
        projection_error.RESIZED if workload.image_size != step.image_size else 0.0,
    )
    level, notes = _level(pin), (*workload.provenance.notes, _SOFTWARE_NOTE)
    ops = tuple(replace(op, seconds=op.seconds * level) for op in workload.ops)
    return replace(workload, ops=ops, provenance=Provenance("projected", source, notes, error))
