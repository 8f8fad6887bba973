"""The kernels of one fake step, and the lives of the buffers that they use."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from traincast_tracers.blocks import Blocks
from traincast_tracers.fake.attention import masked_shape
from traincast_tracers.fake.calls import Access, Buffer, Call
from traincast_tracers.fake.deepspeed import is_engines_work
from traincast_tracers.fake.regions import Regions
from traincast_tracers.fake.values import FakeTensors, schema_of, tensors_in
from traincast_tracers.model import Model
from traincast_tracers.wrappers import dtype_name

MAX_ARGUMENTS = 32
_FSDP_RANGES = ("FSDP::", "FullyShardedDataParallel._")  # its copies and exchanges are the simulation's to add
_NO_KERNEL = re.compile(r"(new_)?empty\w*|_local_scalar_dense|_has_\w+|is_\w+|_assert\w+|sym_\w+")
_ONLY_WRITES = re.compile(r"(_foreach_)?(copy_|fill_|zero_|\w+_like|new_\w+|normal_|uniform_|bernoulli_)")
_PICKS = re.compile(r"index|index_select|gather|take|embedding|nll_loss(2d)?_forward")  # read only what they return
_NOT_FUSED = re.compile(
    r"(?!aten::)|.*(mm|mv)(_|$)|.*(convolution|attention|sort|topk|cumsum|histc|bincount|nonzero|rnn|lstm|_fused_"
    r"|index_(add|put|copy)|embedding_dense_backward)"
)


class _Life:
    """Kept on a storage, so that it ends when the storage does."""

    __slots__ = ("buffer", "owner")

    def __init__(self, owner: "Operations", buffer: Buffer) -> None:
        self.owner, self.buffer = owner, buffer

    def __del__(self) -> None:
        self.owner.free(self.buffer)


class Operations:
    """The observer of FakeTensors."""

    def __init__(self, fakes: FakeTensors, model: Model, blocks: Blocks, regions: Regions) -> None:
        self.calls: list[Call] = []
        self.after_update: list[Call] = []
        self.collectives: Counter[str] = Counter()
        self.evaluated = False
        self._fakes, self._blocks, self._regions = fakes, blocks, regions
        self._weight_shapes = {tuple(each.shape) for each in (*model.parameters, *model.frozen)}
        self._weight_shapes |= {shape[::-1] for shape in self._weight_shapes if len(shape) == 2}
        self._weight_shapes |= {(e, n, k) for e, k, n in (shape for shape in self._weight_shapes if len(shape) == 3)}
        self._state = {id(each) for root in model.roots for each in (*root.parameters(), *root.buffers())}
        self._own = set(model.modules)
        self._ranges: list[bool] = []
        self._backward_block: int | None = None
        self._made: list[Buffer] = []  # since the last call

    def begin_backward(self) -> None:
        if self._backward_block is None:
            self._backward_block = len(self._blocks.layers) + 1

    def end_backward(self) -> None:
        if not self._blocks.in_parts:
            self._backward_block = None
        if self.calls:
            self.calls[-1].ends_backward = True

    def gradient_ready(self, index: int, gradient: Tensor | None) -> None:
        if self.calls:
            self.calls[-1].ready.append(index)
        if gradient is not None and (life := self._life(getattr(gradient, "_local_tensor", gradient))):
            life.buffer.is_gradient = True

    def free(self, buffer: Buffer) -> None:
        if buffer in self._made:
            self._made.remove(buffer)
        elif self.calls:
            self.calls[-1].freed.append(buffer)

    @property
    def pass_ends(self) -> list[int]:
        """A model or a loss in chunks takes several backward calls to give a typical weight one gradient."""
        ends = [at for at, call in enumerate(self.calls, 1) if call.ends_backward]
        spans = (self.calls[start:end] for start, end in pairwise([0, *ends]))
        reached = Counter(index for span in spans for index in {index for call in span for index in call.ready})
        passes = statistics.median_low(reached.values()) if reached else len(ends)
        return ends[len(ends) // passes - 1 :: len(ends) // passes] if passes and len(ends) % passes == 0 else ends

    def note_range(self, name: str | None) -> None:
        """Enter a range of the profiler's, or with None leave the innermost."""
        if name is None:
            del self._ranges[-1:]
        else:
            self._ranges.append(name.startswith(_FSDP_RANGES))

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        schema = schema_of(func)
        backward, engines = torch._C._current_autograd_node() is not None, is_engines_work()
        if any(self._ranges) or (engines and (backward or self._fakes.modules)):
            return
        if schema.is_collective:
            self.collectives.update([] if engines else [schema.name.strip("_")])
            return
        inputs, outputs, running = tensors_in((args, kwargs)), tensors_in(result), self._fakes.modules
        if not (running or backward or any(map(self._fakes.is_fake, inputs))):
            return
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        written = tensors_in([given.get(name) for name in schema.written]) if schema.written else []
        results = written + [each for each in outputs if not any(each is one for one in written)]
        read, wrote = _moved(schema.name, inputs, len(written), results)
        reads = self._accesses(read)
        of_weights = all(each.buffer.fixed for each in reads) or (backward and not torch.is_grad_enabled())
        for tensor in results[len(written) :]:
            self._adopt(tensor, of_weights=of_weights)
        if _launches_nothing(schema.name) or not (inputs or outputs):
            return
        self.evaluated |= bool(running) and running[0] in self._own and not running[0].training
        row = _arguments([given.get(name) for name in schema.arguments])
        if attention := masked_shape(schema.name, given, self._fakes):
            row["attention"] = attention
        self._add(f"{func.namespace}::{schema.name}", row, reads, self._accesses(wrote))
        if engines and len(self.calls) == 1:  # the rest of the last update, which goes on after the optimiser's step
            self.after_update.append(self.calls.pop())

    def record_kernel(self, name: str, tensors: list[Tensor], written: Iterable[Tensor] = ()) -> None:
        """Record a kernel that torch does not know. It passes once over `tensors`, and again over `written`."""
        reads = self._accesses({id(each): each for each in tensors}.values())
        self._add(name, _arguments(tensors[:MAX_ARGUMENTS]), reads, self._accesses(written))

    def _add(self, name: str, row: dict[str, Any], reads: list[Access], writes: list[Access]) -> None:
        node = torch._C._current_autograd_node()
        number = None if node is None else node._sequence_nr()
        row = {"name": name, "backward": node is not None, "block": self._block(number)} | row
        compiled = self._regions.compiled.holds(number)
        call = Call(row, reads, writes, self._made, fusable=compiled and _is_fusable(name))
        call.launch = "graph" if self._regions.graphed.holds(number) else "compiled" if compiled else "eager"
        call.differentiates = node is not None and not torch.is_grad_enabled()
        self.calls.append(call)
        self._made = []

    def _life(self, tensor: Tensor) -> _Life | None:
        life = getattr(tensor.untyped_storage(), "_life", None) if tensor.layout == torch.strided else None
        return life if life and life.owner is self else None

    def _follow(self, tensor: Tensor, *, fixed: bool) -> _Life:
        storage = tensor.untyped_storage()
        life = vars(storage)["_life"] = _Life(self, Buffer(storage.nbytes(), fixed))
        return life

    def _adopt(self, tensor: Tensor, *, of_weights: bool) -> None:
        """An activation may have a weight's shape, so that alone does not make a result fixed."""
        if tensor.layout == torch.strided and not self._life(tensor):
            fixed = of_weights and tuple(tensor.shape) in self._weight_shapes
            self._made.append(self._follow(tensor, fixed=fixed).buffer)

    def _accesses(self, tensors: Iterable[Tensor]) -> list[Access]:
        accesses = []
        for tensor in tensors:
            if tensor.layout != torch.strided:
                continue
            if not (life := self._life(tensor)):
                whole = tensor if tensor._base is None else tensor._base
                shaped = not self._weight_shapes.isdisjoint([tuple(tensor.shape), tuple(whole.shape)])
                life = self._follow(tensor, fixed=shaped or id(whole) in self._state)
                if not life.buffer.fixed and self._fakes.modules:
                    self._made.append(life.buffer)  # the batch
            accesses.append(Access(life.buffer, _bytes(tensor)))
        return accesses

    def _block(self, node_number: int | None) -> int:
        """Backward never returns to a later block, though a recomputed layer's nodes are newer than the head's."""
        if node_number is None:
            return self._blocks.running if self._backward_block is None else self._backward_block
        block = self._blocks.block_of(node_number)
        self._backward_block = block if self._backward_block is None else min(block, self._backward_block)
        return self._backward_block


@cache
def _is_fusable(name: str) -> bool:
    return not _NOT_FUSED.match(name)


@cache
def _launches_nothing(name: str) -> bool:
    return bool(_NO_KERNEL.fullmatch(name))


def _moved(name: str, inputs: list[Tensor], written: int, results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors that the kernel reads in full, and those that it writes. So many `results` are arguments."""
    if _ONLY_WRITES.fullmatch(name) or _launches_nothing(name):
        return inputs[written:] if "copy" in name else [], results
    if _PICKS.fullmatch(name):
        return inputs[1:], results * 2
    if name.startswith("nll_loss"):  # backward needs only its input's shape
        return [], results
    if name.startswith("_fused_") and written:  # an optimiser may write its gradients, but only to unscale them
        return inputs, results[len(results) // 4 :]
    return inputs, results


def _bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    elements = tensor.numel()
    if 0 in (strides := tensor.stride()) and elements:
        for size, step in zip(tensor.shape, strides, strict=True):
            elements //= 1 if step else size
    return elements * tensor.element_size()


def _arguments(values: Iterable[object]) -> dict[str, Any]:
    """Whole numbers and flags describe an operation; a learning rate, say, is the user's own."""
    shapes, dtypes, scalars = [], [], []
    for value in values:
        first = tensors_in(value)[:1] if isinstance(value, Tensor | list | tuple) else []
        shapes.append(list(value.shape) if isinstance(value, Tensor) else [list(each.shape) for each in first])
        dtypes.append(dtype_name(first[0].dtype) if first else "")
        items = value if isinstance(value, list | tuple) else [value]
        scalars.append(str(value) if items and all(isinstance(item, int) for item in items) else "")
    return {"shapes": shapes, "dtypes": dtypes, "scalars": scalars}
