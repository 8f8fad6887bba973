"""The class of a PyTorch operator, and its arithmetic and memory traffic from the shapes that the profiler records.

Only convolutions, matrix products and attention count FLOPs (a multiply-add is two): all else is bound by memory.
Traffic is what an unfused kernel must read and write. Caches, workspaces and layout changes are left out.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

from msgspec import structs

from traincast.devices.op import ATTENTION_BACKWARD_RATIO, FusedAttention, Kind, Product

Shape = tuple[int, ...]

_OPERATOR_KINDS: tuple[tuple[Kind, str], ...] = (
    ("attention", r"attention|flash_?attn"),
    ("conv", r"conv(?!ert|j)"),
    ("matmul", r"^_?(scaled_|int_|grouped_)?(mm|bmm|addmm|addbmm|baddbmm|mv|addmv|linear|einsum)(_|backward|$)|matmul"),
    ("matmul", r"lstm|gru|rnn"),
    ("norm", r"(batch|layer|group|instance|rms)_?norm"),
    ("pool", r"pool"),
    ("embedding", r"embedding"),
    ("elementwise", r"^_(foreach|fused|amp)_|softmax|dropout|loss|cross_entropy|accumulategrad"),
    (
        "elementwise",
        r"^_?(add|addc\w+|r?sub|mul|div|neg|abs|exp|log|log1p|pow|r?sqrt|reciprocal|lerp|clamp\w*|sin|cos|erf|sign|eq|ne"
        r"|[lg][te]|\w*elu6?|silu|mish|threshold|sigmoid|tanh|hard\w+|softplus|where|masked_fill|fill|zero|(zeros|ones)\w*"
        r"|bernoulli|uniform|normal|copy|clone|contiguous|to|to_copy|cat|stack|\w*pad\w*|sum|mean|var|max|min|norm"
        r"|linalg_vector_norm)_?(_?backward\d*)?$",
    ),
)
_KERNEL_KINDS: tuple[tuple[Kind, str], ...] = (
    ("copy", r"memcpy.?(htod|dtoh|h2d|d2h|hosttodevice|devicetohost)"),
    ("attention", r"flash|fmha|attention"),
    ("norm", r"bn_[fb]w|(batch|layer|group|rms)_?norm"),
    ("conv", r"conv(?!ert)|[wd]grad|fprop|winograd|[sh]\d*cudnn|implicit_gemm|fft2d|nchwtonhwc|nhwctonchw"),
    ("matmul", r"gemm|gemv|cutlass|nvjet|cijk_|splitk"),
    ("pool", r"pool"),
    ("embedding", r"embedding"),
    (
        "elementwise",
        r"elementwise|reduce_kernel|multi_tensor|softmax|dropout|catarray|memset|memcpy|triton_(poi|red|per)",
    ),
)
_NO_TRAFFIC = re.compile(
    r"_?(unsafe_)?(view\w*|reshape\w*|flatten|unflatten\w*|t|transpose|permute|expand\w*|(un)?squeeze|as_strided"
    r"|slice|select|narrow|split\w*|chunk|unbind|detach|alias|(new_)?empty\w*|resize\w*|set|item|local_scalar_dense"
    r"|result_type|resolve_\w+|lift_fresh|record_stream|is_\w+|size|stride)_?"
)
_REDUCTION = re.compile(r"(_foreach_)?(sum|mean|var|std|a?max|a?min|argm..|all|any|norm|linalg_vector_norm)")
_FILL = re.compile(r"(_foreach_)?(fill_|zero_|(zeros|ones|full)_like|bernoulli_|uniform_|normal_)")
_ELEMENT_BYTES = (
    (r"double|long|int64|float64|complex", 8),
    (r"half|float16|short|int16", 2),
    (r"bool|char|int8|float8", 1),
)
_INDEX_BYTES = 8  # max pooling keeps an int64 for each output

# Where stride, padding and dilation stand among each convolution's arguments.
_CONVOLUTIONS: dict[str, tuple[int, int, int | None]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d", "convolution", "_convolution"], (3, 4, 5)),
    **dict.fromkeys(["mkldnn_convolution", "miopen_convolution", "miopen_depthwise_convolution"], (4, 3, 5)),
    **dict.fromkeys(["thnn_conv2d", "_slow_conv2d_forward"], (4, 5, None)),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], (3, 4, 7)),
    "cudnn_convolution": (3, 2, 4),
    "cudnn_convolution_transpose": (4, 2, 5),
    "_conv_depthwise2d": (4, 5, 6),
}
# Where `is_causal` stands among each attention operator's arguments.
_CAUSAL = {
    "scaled_dot_product_attention": 5,
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_flash_attention_for_cpu": 4,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 7,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_cudnn_attention_backward": 14,
    "_flash_attention_forward": 8,
    "_flash_attention_backward": 11,
}


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: float  # memory traffic that grows with the batch
    fixed_bytes: float  # traffic of tensors shaped like a parameter
    shape: Product | FusedAttention | None = None


@lru_cache(maxsize=16384)
def kind_of(operator_name: str, kernel_name: str = "") -> Kind:
    """Return the class of an operator (`aten::addmm`), or of the kernel that it launched where its name says little."""
    kernel: Kind = next(
        (kind for kind, pattern in _KERNEL_KINDS if re.search(pattern, kernel_name[:400].lower())), "other"
    )
    if kernel == "copy":
        return kernel
    operator = operator_name[:400].rpartition(":")[2].strip().lower()
    return next((kind for kind, pattern in _OPERATOR_KINDS if re.search(pattern, operator)), kernel)


def cost_of(
    operator_name: str,
    shapes: Sequence[Any] | None,
    dtypes: Sequence[Any] | None,
    scalars: Sequence[Any] | None,
    parameter_shapes: Collection[Shape],
) -> Cost | None:
    """Return the cost of one call, from the profiler's `Input Dims`, `Input type` and `Concrete Inputs`.

    Views cost nothing. Returns None for an operator outside aten, and where the record does not settle the cost
    (no shapes, a convolution without its stride, a tensor list too long for the profiler to print).
    """
    if not operator_name.startswith("aten::"):
        return None
    name = operator_name.removeprefix("aten::")
    if _NO_TRAFFIC.fullmatch(name):
        return Cost(0.0, 0.0, 0.0)
    if not shapes:
        return None
    call = _Call(name, shapes, dtypes or (), scalars or (), parameter_shapes)
    try:
        cost = _RULES.get(kind_of(name), _streaming)(call)
    except (LookupError, TypeError, ValueError, ArithmeticError):  # arguments that this operator does not take
        return None
    return cost if cost and all(0 <= value <= 1e24 for value in (cost.flops, cost.bytes, cost.fixed_bytes)) else None


@dataclass(frozen=True)
class _Tensor:
    shape: Shape
    element_bytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)

    def shaped(self, *shape: int) -> "_Tensor":
        return _Tensor(shape, self.element_bytes)


@lru_cache(maxsize=256)
def _element_bytes(dtype: str) -> int:
    return next((size for pattern, size in _ELEMENT_BYTES if re.search(pattern, dtype.lower())), 4)


@dataclass(frozen=True)
class _Call:
    name: str
    shapes: Sequence[Any]
    dtypes: Sequence[Any]
    scalars: Sequence[Any]
    parameter_shapes: Collection[Shape]

    def argument(self, index: int) -> list[_Tensor]:
        """Return the tensors of one argument: none for a scalar, several for a list."""
        dims = self.shapes[index]
        size = _element_bytes(str(self.dtypes[index]) if index < len(self.dtypes) else "")
        listed = dims if dims and isinstance(dims[0], list | tuple) else [dims]
        return [_Tensor(tuple(map(int, shape)), size) for shape in listed if shape]

    def tensor(self, index: int) -> _Tensor:
        return self.argument(index)[0]

    def tensors(self) -> list[_Tensor]:
        return [tensor for index in range(len(self.shapes)) for tensor in self.argument(index)]

    def numbers(self, index: int | None) -> list[int]:
        """Return a recorded scalar or list of them; True is 1."""
        text = str(self.scalars[index]) if index is not None and index < len(self.scalars) else ""
        return [int(word) for word in re.findall(r"-?\d+", text.replace("True", "1").replace("False", "0"))]

    def is_parameter(self, tensor: _Tensor) -> bool:
        transposed = len(tensor.shape) == 2 and tensor.shape[::-1] in self.parameter_shapes
        return transposed or tensor.shape in self.parameter_shapes

    def cost(self, flops: float, moved: Sequence[_Tensor], weights: Sequence[_Tensor] = ()) -> Cost:
        """Return the cost of one pass over each tensor. `weights` are fixed whatever their shape."""
        total = sum(tensor.elements * tensor.element_bytes for tensor in moved)
        fixed = sum(tensor.elements * tensor.element_bytes for tensor in moved if self.is_parameter(tensor))
        weight_bytes = sum(tensor.elements * tensor.element_bytes for tensor in weights)
        return Cost(float(flops), float(total - fixed), float(fixed + weight_bytes))


def _per_axis(values: list[int], axes: int) -> list[int]:
    return values * axes if len(values) == 1 else values


def _convolution(call: _Call) -> Cost | None:
    if "backward" in call.name:
        return _convolution_backward(call)
    image, weight = call.tensor(0), call.tensor(1)
    stride, padding, dilation = (call.numbers(index) for index in _CONVOLUTIONS[call.name])
    if not stride:
        return None
    kernel = weight.shape[2:]
    settings = (_per_axis(values, len(kernel)) for values in (stride, padding or [0], dilation or [1]))
    axes = list(zip(image.shape[-len(kernel) :], kernel, *settings, strict=True))
    samples = prod(image.shape[: -len(kernel) - 1])
    if "transpose" in call.name or (call.name in ("convolution", "_convolution") and call.numbers(6) == [1]):
        sizes = [(size - 1) * s - 2 * p + d * (k - 1) + 1 for size, k, s, p, d in axes]
        output = image.shaped(samples, weight.shape[1], *sizes)
        return call.cost(2 * image.elements * prod(weight.shape[1:]), [image, output], [weight])
    sizes = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
    output = image.shaped(samples, weight.shape[0], *sizes)
    return call.cost(2 * output.elements * prod(weight.shape[1:]), [image, output], [weight])


def _convolution_backward(call: _Call) -> Cost | None:
    if call.name.endswith(("_input", "_weight")):
        return None  # the other half's shape is not among the tensors
    first, second, weight = (call.tensor(index) for index in range(3))
    gradient, image = (second, first) if call.name.startswith(("cudnn", "mkldnn", "miopen")) else (first, second)
    transposed = "transpose" in call.name or (call.name == "convolution_backward" and call.numbers(7) == [1])
    mask = call.numbers(len(call.shapes) - 1)
    products = sum(mask[:2]) if len(mask) >= 2 else 2  # one for the input's gradient, one for the weight's
    flops = 2 * (image if transposed else gradient).elements * prod(weight.shape[1:])
    return call.cost(products * flops, [gradient, image] * products, [weight] * products)


def _product(call: _Call) -> Cost | None:
    if call.name == "linear":
        left, weight = call.tensor(0), call.tensor(1)
        output = left.shaped(*left.shape[:-1], weight.shape[0])
        cost = call.cost(2 * left.elements * weight.shape[0], [left, output], [weight])
        return replace(cost, shape=_product_shape(prod(left.shape[:-1]), left.shape[-1], weight.shape[0], 1, 1))
    if not re.search(r"mm|mv|matmul", call.name):
        return None
    if "grouped" in call.name and (grouped := _grouped_product(call)):
        return grouped
    first = 1 if "add" in call.name else 0
    left, right = call.tensor(first), call.tensor(first + 1)
    shared_out = "grouped" in call.name and len(left.shape) != len(right.shape)
    stack = () if shared_out else max(left.shape[:-2], right.shape[:-2], key=prod)
    output = left.shaped(*stack, *left.shape[-2:-1], *right.shape[1:][-1:])
    matrices = [left, right, output]
    # Of a layer's three matrices one is the weight or its gradient, even if an activation has a parameter's shape too.
    weight_at = next((index for index in (1, 2, 0) if call.is_parameter(matrices[index])), None)
    sizes = [matrix.elements * matrix.element_bytes for matrix in matrices]
    fixed = 0 if weight_at is None else sizes[weight_at]
    shape = None
    if min(len(left.shape), len(right.shape)) > 1 and "grouped" not in call.name and "scaled" not in call.name:
        shape = _product_shape(left.shape[-2], left.shape[-1], right.shape[-1], prod(stack), weight_at)
    return Cost(2.0 * output.elements * left.shape[-1], float(sum(sizes) - fixed), float(fixed), shape)


def _grouped_product(call: _Call) -> Cost | None:
    """Rows that are shared evenly among experts: each meets one expert's matrix, or adds to that one's gradient."""
    left, right = call.tensor(0), call.tensor(1)
    offsets = next((tensor for tensor in call.tensors()[2:] if len(tensor.shape) == 1), None)
    if len(left.shape) != 2 or not (left.elements and right.elements) or (len(right.shape) == 2 and not offsets):
        return None
    (m, k), n = left.shape, right.shape[-1]
    if len(right.shape) == 3:
        experts, moved, weight = right.shape[0], [left, left.shaped(m, n)], right
        shape = Product(-(-m // experts), k, n, experts)
    else:
        assert offsets
        experts, moved, weight = offsets.elements, [left, right], left.shaped(offsets.elements, m, n)
        shape = Product(m, -(-k // experts), n, experts, "k")
    return replace(call.cost(2 * m * k * n, moved, [weight]), shape=None if "scaled" in call.name else shape)


def _product_shape(m: int, k: int, n: int, batch: int, weight_at: int | None) -> Product | None:
    """More samples are more products in a batched call, a longer sum for a weight's gradient, and else more rows."""
    if min(m, k, n, batch) < 1:
        return None
    return Product(m, k, n, batch, "batch" if batch > 1 else "k" if weight_at == 2 else "n" if weight_at == 0 else "m")


def _attention(call: _Call) -> Cost:
    backward = "backward" in call.name
    query, key, value = (call.tensor(index + backward) for index in range(3))
    keys = key.shape[-2 if "scaled_dot_product" in call.name else -3]  # the inner operators put heads after tokens
    flops = 2.0 * prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])
    if causal := call.numbers(_CAUSAL.get(call.name)) == [1]:
        flops /= 2
    moved = [query, key, value, query]
    cost = call.cost(flops * ATTENTION_BACKWARD_RATIO, moved * 2) if backward else call.cost(flops, moved)
    if "scaled_dot_product" not in call.name or {len(one.shape) for one in moved} != {4} or not flops:
        return cost
    batch, heads, queries, head_dim = query.shape
    shape = FusedAttention(batch, queries, keys, heads, key.shape[1], head_dim, value.shape[-1], causal, backward)
    return replace(cost, shape=structs.replace(shape, kernel="cudnn") if "cudnn" in call.name else shape)


def _norm(call: _Call) -> Cost:
    """Batch statistics take a pass of their own; a row's fit in the kernel's registers."""
    passes = 5 if "backward" in call.name else 3 if "batch" in call.name else 2
    return call.cost(0, [call.tensor(0)] * passes)


def _pool(call: _Call) -> Cost:
    if "backward" in call.name:
        return call.cost(0, call.tensors())
    image = call.tensor(0)
    axes = max(1, len(image.shape) - 2)
    if "adaptive" in call.name:
        outputs = prod(image.shape[:-axes]) * prod(_per_axis(call.numbers(1) or [1], axes))
    else:
        outputs = image.elements // prod(_per_axis(call.numbers(2) or call.numbers(1) or [2], axes))
    written = outputs * (image.element_bytes + (_INDEX_BYTES if "max" in call.name else 0))
    return Cost(0.0, float(image.elements * image.element_bytes + written), 0.0)


def _embedding(call: _Call) -> Cost:
    first, indices = call.tensor(0), call.tensor(1)
    rows = first.shaped(indices.elements, 1, first.shape[-1])
    dense = "backward" in call.name and "bag" not in call.name and call.numbers(2)
    table = [first.shaped(call.numbers(2)[0], first.shape[-1])] if dense else []
    return call.cost(0, [rows, rows], table)


def _streaming(call: _Call) -> Cost | None:
    """An operator that reads its inputs once and writes a result the size of the largest."""
    inputs = call.tensors()
    if not inputs:
        lists = any("List" in str(dtype) for dtype in call.dtypes[:1])
        return None if lists else Cost(0.0, 0.0, 0.0)
    if call.name == "copy_" or _REDUCTION.fullmatch(call.name) or _FILL.fullmatch(call.name):
        return call.cost(0, inputs)
    if call.name.startswith(("_foreach", "_amp_foreach")) or call.name in ("cat", "_cat", "stack"):
        return call.cost(0, inputs + call.argument(0))
    if call.name.startswith("_fused"):  # an optimiser, which writes back all but the gradients
        return call.cost(0, inputs + inputs[len(call.argument(1)) :])
    if call.name in ("index", "index_select", "gather"):
        return None  # touches an unknown part of its input
    return call.cost(0, [*inputs, max(inputs, key=lambda tensor: tensor.elements)])


_RULES: dict[Kind, Callable[[_Call], Cost | None]] = {
    "conv": _convolution,
    "matmul": _product,
    "attention": _attention,
    "norm": _norm,
    "pool": _pool,
    "embedding": _embedding,
}
