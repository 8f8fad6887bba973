"""The one price of an operation on a GPU in training, whichever way the operation came in.

A matrix product or a fused attention kernel of known shape is priced by the models of kernels.py, and slowed as
hours at the power limit slow it. Any other operation is priced from its FLOPs and bytes, by the roofline. A device's
fitted factor is a ratio to this price, for kernels of its own kind and width only.
"""

from traincast.config.choices import Precision
from traincast.devices.device import Device
from traincast.devices.kernels import attention_s, matmul_s
from traincast.devices.op import ATTENTION_BACKWARD_RATIO, FusedAttention, Op, Product
from traincast.devices.roofline import Roofline
from traincast.fitted import FITTED

# Backward's FLOPs run this many times slower than forward's (arXiv:2307.08691, arXiv:2407.08608).
ATTENTION_BACKWARD_SLOWDOWN = 1.15


def sustained_factor(device: Device, precision: Precision, *, tuned: bool = False) -> float:
    """Return how many times longer a product takes in hours of training than when it is timed alone."""
    factor = FITTED["sustained/fp8" if precision == "fp8" and device.fp8_flops else f"sustained/{device.trains_like}"]
    return factor * FITTED["sustained/tuned"] if tuned and device.trains_like == "hopper" else factor


class Pricer(Roofline):
    """Prices operations on one device in one precision. `tuned` means NVIDIA's own recipes for clocks and kernels."""

    def __init__(self, device: Device, precision: Precision, *, tuned: bool = False) -> None:
        super().__init__(device, precision)
        self.tuned = tuned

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
        rows = -(-shape.m // shape.pieces)
        alone_s = shape.pieces * matmul_s(self.device, precision, rows, shape.k, shape.n, shape.batch)
        return alone_s * sustained_factor(self.device, precision, tuned=self.tuned)

    def _attention_s(self, shape: FusedAttention, precision: Precision) -> float:
        device, batch = self.device, max(1, round(shape.batch))
        precision = ("bf16" if device.bf16_flops else "fp16") if precision == "fp8" else precision
        sizes = {key: getattr(shape, key) for key in ("queries", "keys", "heads", "kv_heads", "head_dim", "value_dim")}
        seconds = attention_s(device, precision, batch=batch, causal=shape.causal, **sizes)
        seconds *= sustained_factor(device, precision, tuned=self.tuned) * shape.times * shape.batch / batch
        # The models are of the vendors' own kernels. Others reach only a share of the peak, and less on newer GPUs.
        if share := FITTED.get(f"attention/{shape.kernel}/{device.trains_like}"):
            seconds = max(seconds, shape.forward_flops / (share * device.peak_flops(precision)))
        return seconds * ATTENTION_BACKWARD_RATIO * ATTENTION_BACKWARD_SLOWDOWN if shape.backward else seconds
