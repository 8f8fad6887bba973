"""One operation of a training step, as a device sees it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from traincast.config.choices import AttentionKernel, Precision

StepPhase = Literal["forward", "backward", "optimizer", "other"]
Kind = Literal["conv", "matmul", "attention", "norm", "pool", "elementwise", "embedding", "copy", "host", "other"]
# Bytes of one activation. Training in fp8 keeps them in 16 bits, and quantises only the inputs of matrix products.
ELEMENT_BYTES: dict[Precision, int] = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 2}

Amount = Annotated[float, Meta(ge=0, le=1e24)]
Extent = Annotated[int, Meta(ge=1, le=2**62)]
Operation = Literal["all-reduce", "reduce-scatter", "all-gather", "broadcast", "all-to-all", "send-receive"]
# The groups of ranks that a collective can span. `dp` is all ranks that hold the same dense weights, so it includes
# the context-parallel ones; `expert_dp` is all that hold the same experts.
Axis = Literal["world", "tp", "cp", "ep", "expert_tp", "pp", "dp", "expert_dp"]

ATTENTION_BACKWARD_RATIO = 2.5  # five matrix products against forward's two: fused kernels recompute the scores


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of a workload file."""


class Product(Record, frozen=True, tag="product"):
    """The shape of `batch` products of an m x k by a k x n matrix."""

    m: Extent
    k: Extent
    n: Extent
    batch: Extent = 1
    grows: Literal["m", "k", "n", "batch"] = "m"  # with the samples
    pieces: Extent = 1  # the rows are computed in so many kernels
    precision: Precision | None = None  # by default the step's


class FusedAttention(Record, frozen=True, tag="attention"):
    """The shape of a fused attention kernel."""

    batch: Amount
    queries: Extent
    keys: Extent
    heads: Extent
    kv_heads: Extent
    head_dim: Extent
    value_dim: Extent
    causal: bool = False
    backward: bool = False
    kernel: AttentionKernel = "flash"  # PyTorch's own choice
    times: Amount = 1.0  # the work of so many such kernels: less with a window, more for the steps of a ring
    precision: Precision | None = None

    @property
    def forward_flops(self) -> float:
        scores = self.batch * self.heads * self.queries * self.keys * self.times / (2 if self.causal else 1)
        return 2 * scores * (self.head_dim + self.value_dim)


class Op(Record, frozen=True):
    """A piece of device work, and the host time that leads up to its launch.

    Kind `host` is work that no faster device shortens; `copy` crosses between host and device.
    """

    name: str
    phase: StepPhase
    kind: Kind
    seconds: Amount
    launch_s: Amount = 0.0
    sync: bool = False
    flops: Amount | None = None
    bytes: Amount | None = None  # memory traffic that grows with the batch
    fixed_bytes: Amount = 0.0  # memory traffic that does not: parameters, their gradients, optimiser state
    shape: Product | FusedAttention | None = None
    kernels: Annotated[int, Meta(ge=0, le=2**31)] = 1  # that an operation with no shape runs
