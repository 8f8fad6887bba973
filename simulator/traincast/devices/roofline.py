"""The data-sheet model: how long a device takes over an operation of known FLOPs and bytes.

An operation takes a floor, plus its arithmetic time and its memory time joined in quadrature: the longer one rules,
and they overlap imperfectly when close. Caches, tile sizes and throttling are left out, so wherever a measured time
exists the model supplies only the ratio between two settings. Where a product's shape is known, see kernels.py.
"""

from collections.abc import Iterable
from math import hypot, log

from traincast.devices.catalogue import Device
from traincast.devices.op import ELEMENT_BYTES as ELEMENT_BYTES
from traincast.devices.op import Kind, Op, Precision
from traincast.errors import InputError, suggest

ARITHMETIC: tuple[Kind, ...] = ("conv", "matmul", "attention")

# docs/devices.md gives the evidence for each of these constants.
# Share of peak FLOP/s reached on ordinary cores and on tensor cores.
_ARITHMETIC_EFFICIENCY: dict[Kind, tuple[float, float]] = {
    "conv": (0.73, 0.48),
    "matmul": (0.85, 0.7),
    "attention": (0.55, 0.45),
}
# On ordinary cores, Winograd and FFT convolutions save most multiplications of a deep 3x3 layer and none of a 1x1.
_FAST_CONV_GAIN = 3.7
_FAST_CONV_FLOPS_PER_ELEMENT = (512, 2048)  # the gain grows from nothing to whole over this range
_CONV_FLOPS_PER_REREAD = 490  # a tiled convolution fetches an element again after this many FLOPs
# Share of peak memory bandwidth reached.
_MEMORY_EFFICIENCY: dict[Kind, float] = {"norm": 0.8, "pool": 0.35}
_STREAMING_EFFICIENCY = 0.85
# Seconds that an operation takes however small it is: too few thread blocks to fill the device, and its launch gap.
_FLOORS: dict[Kind, float] = {"conv": 50e-6, "matmul": 15e-6, "attention": 20e-6, "norm": 10e-6}
_SMALL_KERNEL_S = 3e-6
_HOST_LINK = 12e9  # bytes per second between host and device: PCIe 3.0 x16, taken to be the same for every device
LAUNCH_S = 50e-6  # host time to dispatch one operation in eager PyTorch
# The same for one elementwise kernel, which needs no plan or workspace. Under the profiler, which adds to it, the
# median is 12 to 24 µs in five public traces; a ResNet50's 161 gradient copies on a V100 took 15 each.
SMALL_LAUNCH_S = 15e-6
# The extra time of a kernel beside NCCL's. It was 6%, 16% and 22% in three traces of NVLink machines; thin evidence.
OVERLAP_SLOWDOWN = 0.1


def parse_precision(text: str) -> Precision:
    """Return the precision that `text` names; `amp` is fp16. Raises InputError."""
    names: dict[str, Precision] = {precision: precision for precision in ELEMENT_BYTES}
    spellings: dict[str, Precision] = names | {
        "amp": "fp16",
        "half": "fp16",
        "float16": "fp16",
        "bfloat16": "bf16",
        "float32": "fp32",
        "float8": "fp8",
    }
    if (word := text.strip().lower()) not in spellings:
        raise InputError(f'"{text}" is not a precision; {suggest(text, [*names, "amp"])}')
    return spellings[word]


def least_arithmetic_s(ops: Iterable[Op], device: Device, precision: Precision) -> float:
    """Return the time of these operations at the device's peak, which no kernel passes. fp32 may run as tf32."""
    peak = device.peak_flops("tf32" if precision == "fp32" else precision)
    gains = {"conv": _FAST_CONV_GAIN if peak == device.fp32_flops else 1.0}
    return sum((op.flops or 0) / gains.get(op.kind, 1.0) for op in ops if op.kind in ARITHMETIC) / peak


class Roofline:
    """One device computing in one precision."""

    def __init__(self, device: Device, precision: Precision) -> None:
        self.device, self.precision = device, precision
        self.element_bytes = ELEMENT_BYTES[precision]
        peak = device.peak_flops(precision)
        if precision == "fp8":  # only matrix products use it
            peak = device.bf16_flops or device.peak_flops("fp16")
        self.tensor_flops = peak if peak > device.fp32_flops else 0.0

    def _arithmetic_seconds(self, kind: Kind, flops: float, activation_bytes: float) -> float:
        ordinary, tensor = _ARITHMETIC_EFFICIENCY.get(kind, (1.0, 0.0))
        rereads_s = 0.0
        if kind == "conv":
            low, high = _FAST_CONV_FLOPS_PER_ELEMENT
            per_element = min(max(flops * self.element_bytes / max(activation_bytes, 1.0), low), high)
            ordinary *= 1 + (_FAST_CONV_GAIN - 1) * log(per_element / low, high / low)
            rereads_s = flops / _CONV_FLOPS_PER_REREAD * self.element_bytes / self.device.memory_bandwidth
        tensor_flops = self.tensor_flops
        if kind == "matmul" and self.precision == "fp8":
            tensor_flops = self.device.fp8_flops or tensor_flops
        return flops / max(self.device.fp32_flops * ordinary, tensor_flops * tensor) + rereads_s

    def floor_seconds(self, kind: Kind) -> float:
        return _FLOORS.get(kind, _SMALL_KERNEL_S) * self.device.floor_factor

    def work_seconds(self, kind: Kind, flops: float, activation_bytes: float, fixed_bytes: float = 0.0) -> float:
        traffic = activation_bytes + fixed_bytes * self.device.parameter_factor
        if kind == "copy":
            return traffic / _HOST_LINK
        memory_s = traffic / (self.device.memory_bandwidth * _MEMORY_EFFICIENCY.get(kind, _STREAMING_EFFICIENCY))
        arithmetic_s = self._arithmetic_seconds(kind, flops, activation_bytes) if flops else 0.0
        return hypot(arithmetic_s, memory_s) * self.device.factor(self.precision, kind)

    def seconds(self, op: Op) -> float:
        """Return the device time of an operation whose costs are known."""
        work_s = self.work_seconds(op.kind, op.flops or 0.0, op.bytes or 0.0, op.fixed_bytes)
        return self.floor_seconds(op.kind) + work_s
