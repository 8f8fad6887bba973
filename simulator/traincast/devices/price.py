"""The one price of an operation on a GPU in training, whichever way the operation came in.

A matrix product or a fused attention kernel of known shape is priced by the models of kernels.py, and slowed as
hours at the power limit slow it. Any other operation is priced from its FLOPs and bytes, by the roofline. A device's
fitted factor is a ratio to this price, for kernels of its own kind and width only.
"""

from traincast.config.choices import AttentionKernel, Precision
from traincast.devices.catalogue import tensor_share
from traincast.devices.device import Device
from traincast.devices.kernels import attention_s, matmul_s
from traincast.devices.op import ATTENTION_BACKWARD_RATIO, FusedAttention, Op, Product
from traincast.devices.roofline import Roofline
from traincast.fitted import FITTED

# Backward's FLOPs run this many times slower than forward's (arXiv:2307.08691, arXiv:2407.08608).
ATTENTION_BACKWARD_SLOWDOWN = 1.15
# An H100's tensor peak over its fp32 peak. Blackwell doubles that only for kernels that use its own instructions.
PORTABLE_TENSOR_RATIO = 14.8


def sustained_factor(device: Device, precision: Precision, *, tuned: bool = False) -> float:
    """Return how many times longer a product takes in hours of training than when it is timed alone."""
    in_fp8 = precision == "fp8" and device.fp8_flops
    factor = FITTED[f"sustained/{device.trains_like}"]
    if in_fp8:
        factor *= FITTED["sustained/fp8"]
    if device.architecture.startswith("cdna"):
        factor *= FITTED["sustained/amd"] * (FITTED["sustained/amd-fp8"] if in_fp8 else 1.0)
    if device.trains_like == "hopper" and (tuned or device.architecture == "blackwell"):
        factor *= FITTED["sustained/tuned" if tuned else "sustained/blackwell"]
    return factor


def _most_attention_flops(device: Device, precision: Precision, kernel: AttentionKernel) -> float | None:
    """Return the highest rate of a kernel that is not written for the GPU's own instructions; None for one that is.

    On Blackwell `flash` may be either kind, and is taken to lie between them.
    """
    share = FITTED.get(f"attention/{'flash-2' if kernel == 'flash' else kernel}/{device.trains_like}")
    peak = device.peak_flops(precision) / tensor_share(device)
    if kernel != "flash" and device.trains_like == "hopper":
        peak = min(peak, PORTABLE_TENSOR_RATIO * device.fp32_flops)
    return share and share * peak


class Pricer(Roofline):
    """Prices operations on one device in one precision. `tuned` means NVIDIA's own recipes for clocks and kernels."""

    def __init__(
        self, device: Device, precision: Precision, *, tuned: bool = False, fp8_scaling: str = "tensor"
    ) -> None:
        super().__init__(device, precision)
        self.tuned, self.fp8_scaling = tuned, fp8_scaling

    def seconds(self, op: Op) -> float:
        """Return the device time of an operation whose costs are known."""
        if op.shape is None or self.device.architecture == "cpu":
            work_s = self.work_seconds(op.kind, op.flops or 0.0, op.bytes or 0.0, op.fixed_bytes)
            return op.kernels * self.floor_seconds(op.kind) + work_s
        precision = op.shape.precision or self.precision
        if isinstance(op.shape, Product):
            seconds = self._product_s(op.shape, precision)
        else:
            seconds = self._attention_s(op.shape, precision)
        return seconds * self.device.factor(precision, op.kind)

    def _product_s(self, shape: Product, precision: Precision) -> float:
        device, rows = self.device, -(-shape.m // shape.pieces)
        slowdown = sustained_factor(device, precision, tuned=self.tuned)
        if precision == "fp8" and device.fp8_flops and self.fp8_scaling != "tensor":
            slowdown *= FITTED["sustained/fine-scales"]
        return shape.pieces * matmul_s(device, precision, rows, shape.k, shape.n, shape.batch, slowdown)

    def _attention_s(self, shape: FusedAttention, precision: Precision) -> float:
        device, batch = self.device, max(1, round(shape.batch))
        precision = device.half_precision if precision == "fp8" else precision
        sizes = {key: getattr(shape, key) for key in ("queries", "keys", "heads", "kv_heads", "head_dim", "value_dim")}
        slowdown = FITTED[f"sustained/attention/{device.trains_like}"]
        seconds = attention_s(device, precision, batch=batch, causal=shape.causal, slowdown=slowdown, **sizes)
        seconds *= shape.times * shape.batch / batch
        if most := _most_attention_flops(device, precision, shape.kernel):
            seconds = max(seconds, shape.forward_flops / most)
        return seconds * ATTENTION_BACKWARD_RATIO * ATTENTION_BACKWARD_SLOWDOWN if shape.backward else seconds
