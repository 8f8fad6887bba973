"""What another batch, image size or precision does to a step's FLOPs, bytes and memory. Times are left as they are.

16-bit precision means autocast: activations halve, while parameters, gradients and optimiser state stay as they were.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.devices.op import ELEMENT_BYTES, FusedAttention, Op, Product
from traincast.workloads.workload import Exchange, Workload

_HALF_TYPES = ("float16", "bfloat16")
_MOSTLY_PRODUCTS = 5  # matrix products over convolutions, from which a vision model is taken to work on patches


@dataclass(frozen=True)
class Growth:
    """New over old."""

    samples: float
    pixels: float
    width: float  # bytes of one activation
    patches: bool  # the model cuts images into tokens, so its matrix products grow with the image
    recast: bool = False  # the precision changes

    @classmethod
    def of(cls, workload: Workload, batch: int | None, image_size: int | None, precision: Precision) -> "Growth":
        products = [op for op in workload.ops if op.kind in ("conv", "matmul")]
        costed = all(op.flops is not None for op in products)
        work = {"conv": 0.0, "matmul": 0.0}
        for op in products:
            work[op.kind] += (op.flops or 0.0) if costed else op.seconds
        return cls(
            samples=batch / workload.batch if batch and workload.batch else 1.0,
            pixels=(image_size / workload.image_size) ** 2 if image_size and workload.image_size else 1.0,
            width=ELEMENT_BYTES[precision] / ELEMENT_BYTES[workload.precision],
            patches=any(op.kind == "attention" for op in workload.ops)
            or work["matmul"] > _MOSTLY_PRODUCTS * work["conv"],
            recast=precision != workload.precision,
        )

    def apply(self, op: Op) -> Op:
        if op.bytes is None or op.phase == "optimizer" or op.kind == "host":
            return op
        # A CNN pools its features to a fixed size before its linear layers.
        size = self.samples * (1.0 if op.kind == "matmul" and not self.patches else self.pixels)
        flops = op.flops and op.flops * size * (self.pixels if op.kind == "attention" else 1.0)
        traffic = op.bytes * size * (1.0 if op.kind == "copy" else self.width)
        return replace(op, flops=flops, bytes=traffic, shape=op.shape and self._grown(op.shape, size))

    def _grown(self, shape: Product | FusedAttention, size: float) -> Product | FusedAttention:
        shape = replace(shape, precision=None) if self.recast else shape
        if isinstance(shape, Product):
            return replace(shape, **{shape.grows: max(1, round(getattr(shape, shape.grows) * size))})
        queries, keys = (max(1, round(tokens * self.pixels)) for tokens in (shape.queries, shape.keys))
        return replace(shape, batch=shape.batch * self.samples, queries=queries, keys=keys)


def resize(workload: Workload, batch: int | None, image_size: int | None, precision: Precision) -> Workload:
    """Return the workload with all but its operations' times at the new settings."""
    growth = Growth.of(workload, batch, image_size, precision)
    size = growth.samples * growth.pixels * growth.width
    gradients, activations = workload.gradients, workload.activation_bytes
    if growth.width > 1:  # a model that was held in 16 bits throughout
        gradients = tuple(
            replace(g, bytes=2 * g.bytes, dtype="float32") if g.dtype in _HALF_TYPES else g for g in gradients
        )
    widened = sum(gradient.bytes for gradient in gradients) / (workload.gradient_bytes or 1)
    return replace(
        workload,
        ops=tuple(map(growth.apply, workload.ops)),
        gradients=gradients,
        exchanges=tuple(
            replace(e, bytes=round(e.bytes * size)) if _carries_activations(e, workload) else e
            for e in workload.exchanges
        ),
        input=workload.input and replace(workload.input, batch_s=workload.input.batch_s * growth.samples),
        parameter_bytes=workload.parameter_bytes and round(workload.parameter_bytes * widened),
        batch=batch or workload.batch,
        image_size=image_size or workload.image_size,
        precision=precision,
        blocks=tuple(
            replace(
                block,
                activation_bytes=block.activation_bytes * size,
                working_bytes=block.working_bytes * size,
                output_bytes=round(block.output_bytes * size),
            )
            for block in workload.blocks
        ),
        activation_bytes=activations and activations * size,
        optimizer_bytes=workload.optimizer_bytes and workload.optimizer_bytes * max(1.0, widened),
    )


def _carries_activations(exchange: Exchange, workload: Workload) -> bool:
    """The others carry statistics or parameters."""
    in_a_pass = workload.ops[exchange.issued_after].phase != "optimizer"
    splits_model = exchange.axis not in ("world", "dp", "expert_dp")
    return exchange.operation in ("all-to-all", "send-receive") or (splits_model and in_a_pass)
