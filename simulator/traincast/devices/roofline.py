"""The data-sheet model: how long a device takes over an operation of known FLOPs and bytes.

An operation takes a floor, plus its arithmetic time and its memory time joined in quadrature: the longer one rules,
and they overlap imperfectly when close. Caches, tile sizes and throttling are left out, so wherever a measured time
exists the model supplies only the ratio between two settings. Where a product's shape is known, see price.py.
"""

from collections.abc import Iterable
from math import hypot, log

from traincast.config.choices import Precision
from traincast.devices.device import Device
from traincast.devices.op import ELEMENT_BYTES, Kind, Op
from traincast.fitted import FITTED, under

ARITHMETIC: tuple[Kind, ...] = ("conv", "matmul", "attention")

_ORDINARY, _TENSOR, _MEMORY, _FLOORS = (under(f"roofline/{part}") for part in ("ordinary", "tensor", "memory", "floor"))
_FAST_CONV_GAIN = FITTED["roofline/fast-conv"]
_FAST_CONV_FLOPS_PER_ELEMENT = (512, 2048)  # Winograd's gain grows from nothing to whole over this range
_CONV_FLOPS_PER_REREAD = FITTED["roofline/conv-reread"]
_MOST_DEPTHWISE_FLOPS = 26  # a 5x5 filter has 25; the thinnest layer of VGG or ResNet has twice that
_HOST_LINK = 12e9  # bytes per second between host and device: PCIe 3.0 x16, taken to be the same for every device
LAUNCH_S = FITTED["launch/operation"]
SMALL_LAUNCH_S = FITTED["launch/elementwise"]
OVERLAP_SLOWDOWN = FITTED["overlap-slowdown"]


def is_depthwise(flops: float, elements: float) -> bool:
    """Tell a convolution that mixes no channels, or hardly any, by its FLOPs for each element that it moves."""
    return 0 < flops < _MOST_DEPTHWISE_FLOPS * elements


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
        ordinary, tensor = _ORDINARY.get(kind, 1.0), _TENSOR.get(kind, 0.0)
        rereads_s = 0.0
        if kind == "conv":
            low, high = _FAST_CONV_FLOPS_PER_ELEMENT
            per_element = min(max(flops * self.element_bytes / max(activation_bytes, 1.0), low), high)
            ordinary *= 1 + (_FAST_CONV_GAIN - 1) * log(per_element / low, high / low)
            rereads_s = flops / _CONV_FLOPS_PER_REREAD * self.element_bytes / self.device.memory_bandwidth
        tensor_flops = self.tensor_flops
        if kind == "matmul" and self.precision == "fp8":
            tensor_flops = self.device.fp8_flops or tensor_flops
        rate = max(self.device.fp32_flops * ordinary, tensor_flops * tensor) * self.device.clock_share
        return flops / rate + rereads_s

    def floor_seconds(self, kind: Kind) -> float:
        return _FLOORS.get(kind, _FLOORS["other"]) * self.device.like_kernels(self.precision, kind).floor_factor

    def work_seconds(self, kind: Kind, flops: float, activation_bytes: float, fixed_bytes: float = 0.0) -> float:
        traffic = activation_bytes + fixed_bytes * self.device.like_kernels(self.precision, kind).parameter_factor
        if kind == "copy":
            return traffic / _HOST_LINK
        thin = kind == "conv" and is_depthwise(flops, activation_bytes / self.element_bytes)
        memory_s = traffic / (
            self.device.memory_bandwidth * _MEMORY.get("depthwise" if thin else kind, _MEMORY["other"])
        )
        arithmetic_s = self._arithmetic_seconds(kind, flops, activation_bytes) if flops else 0.0
        return hypot(arithmetic_s, memory_s) * self.device.factor(self.precision, kind)
