"""One block's forward and backward passes, recorded side by side and priced on a GPU as they are recorded."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.devices.op import ATTENTION_BACKWARD_RATIO, Axis, FusedAttention, Kind, Op, Operation, Product
from traincast.devices.price import Pricer
from traincast.devices.roofline import SMALL_LAUNCH_S
from traincast.fitted import FITTED

FP32 = 4  # bytes


class TrainedTensor(NamedTuple):
    name: str
    elements: int
    axis: Literal["dp", "expert_dp"] = "dp"


class Compute(NamedTuple):
    op: Op
    ready: tuple[TrainedTensor, ...] = ()  # whose gradients it finishes
    weights_only: bool = False  # nothing else in backward needs its result


class Send(NamedTuple):
    operation: Operation
    bytes: int
    axis: Axis
    beside: int = 0  # operations that run while it does


Item = Compute | Send


@dataclass(frozen=True)
class OpMaker:
    """Makes a model's operations from their shapes, and has each priced."""

    pricer: Pricer  # in the precision of all but the products that are asked for in fp8
    launch_s: float

    def product(
        self,
        name: str,
        m: int,
        k: int,
        n: int,
        *,
        batch: int = 1,
        precision: Precision | None = None,
        pieces: int = 1,
        grows: Literal["m", "k", "batch"] = "m",
    ) -> Op:
        """Return `batch` products of m x k by k x n. With `pieces`, the rows are computed in so many kernels."""
        shape, size = (
            Product(m, k, n, batch, grows, pieces, precision or self.pricer.precision),
            self.pricer.element_bytes,
        )
        costs = 2.0 * batch * m * k * n, float(size * batch * m * (k + n)), float(size * batch * k * n)
        return self._priced(Op(name, "forward", "matmul", 0.0, self.launch_s, False, *costs, shape))

    def attention(self, name: str, shape: FusedAttention, traffic: float, launches: int) -> Op:
        flops = shape.forward_flops * (ATTENTION_BACKWARD_RATIO if shape.backward else 1.0)
        launch_s = launches * self.launch_s
        return self._priced(Op(name, "forward", "attention", 0.0, launch_s, False, flops, traffic, 0.0, shape))

    def stream(
        self, name: str, traffic: float, *, kind: Kind = "elementwise", kernels: int = 1, fixed: float = 0
    ) -> Op:
        """Return an operation that is bound by reading and writing memory, with the copies around it."""
        launch_s = self.launch_s + (kernels - 1) * SMALL_LAUNCH_S
        op = Op(name, "forward", kind, 0.0, launch_s, False, 0.0, float(traffic), float(fixed), kernels=kernels)
        return self._priced(op, FITTED["streaming"])

    def _priced(self, op: Op, times: float = 1.0) -> Op:
        return replace(op, seconds=self.pricer.seconds(op) * times)


@dataclass
class Tape:
    forward: list[Item] = field(default_factory=list)
    backward: list[list[Item]] = field(default_factory=list)  # a list for each module, in forward's order
    saved_bytes: float = 0.0
    working_bytes: float = 0.0
    frozen_bytes: float = 0.0
    cast_bytes: float = 0.0  # of `saved_bytes`: the 16-bit weights that autocast makes
    unpacked_bytes: float = 0.0  # of its largest quantised weight, while a product uses it
    # What selective recomputation may choose: attention's core and the bytes that it saves, and the products' outputs.
    core: list[Item] = field(default_factory=list)
    core_bytes: float = 0.0
    product_bytes: float = 0.0

    def add(self, forward: list[Op | Item], backward: list[Op | Item], saves: float = 0.0) -> None:
        self.forward += map(as_item, forward)
        self.backward.append(list(map(as_item, backward)))
        self.saved_bytes += saves

    def backward_items(self) -> list[Item]:
        return [item for module in reversed(self.backward) for item in module]


def as_item(entry: Op | Item) -> Item:
    return Compute(entry) if isinstance(entry, Op) else entry
