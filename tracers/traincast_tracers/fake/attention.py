"""Attention as a GPU runs it: fused kernels that store no scores, and that skip what their masks hide."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.patches import Patches

MAX_FLASH_HEAD = 256
MAX_MASK_ELEMENTS = 2**24
GRID = 4  # points along each side of a block, its corners among them
HALF = (torch.float16, torch.bfloat16)


def fuse_attention(patches: Patches, fakes: FakeTensors) -> None:
    patches.around(functional, "scaled_dot_product_attention", partial(_dot_product, fakes))
    try:
        flex = importlib.import_module("torch.nn.attention.flex_attention")
    except ImportError:  # before torch 2.5
        return
    selective = partial(_selective, flex.flex_attention_hop)
    patches.around(torch.utils.checkpoint, "create_selective_checkpoint_contexts", selective)
    patches.around(flex, "create_block_mask", _sampled_mask)
    results = 3 if hasattr(flex, "AuxRequest") else 2  # torch 2.9 added the rows' maxima
    patches.put(flex, "flex_attention_hop", lambda *args: _flex(fakes, *args)[:results])
    patches.put(flex, "_validate_device", lambda *_: None)
    patches.put(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)  # or it warns that it is not compiled


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    enabled = torch.is_autocast_enabled("cpu")
    return tuple(each.to(torch.get_autocast_dtype("cpu")) for each in tensors) if enabled else tensors


def _dot_product(
    fakes: FakeTensors,
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """Flash attention where it applies, or else the memory-efficient kernel."""
    query, key, value = _autocast(query, key, value)
    aten = torch.ops.aten
    if query.dim() != 4 or not fakes.is_fake(query):
        return original(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)
    if attn_mask is None and query.dtype in HALF and query.shape[-1] == value.shape[-1] <= MAX_FLASH_HEAD:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        attn_mask = fakes.like(attn_mask).to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _sampled_mask(
    original: Callable[..., Any], mask_mod: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, *args: Any, **options: Any
) -> Any:
    """Uncompiled, a block mask is made from the whole table of scores. A large one is sampled on a grid."""
    size = args[1] if len(args) > 1 else options.get("BLOCK_SIZE", 128)
    if (B or 1) * (H or 1) * Q_LEN * KV_LEN <= MAX_MASK_ELEMENTS:
        return original(mask_mod, B, H, Q_LEN, KV_LEN, *args, **options)
    rows, columns = (size, size) if isinstance(size, int) else size

    def spread(index: Tensor, block: int, length: int) -> Tensor:
        return (index // GRID * block + index % GRID * (block - 1) // (GRID - 1)).clamp(max=length - 1)

    def sampled(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return mask_mod(b, h, spread(q, rows, Q_LEN), spread(kv, columns, KV_LEN))

    lengths = (-(-Q_LEN // rows) * GRID, -(-KV_LEN // columns) * GRID)
    mask = original(sampled, B, H, *lengths, *args[:1], **options | {"BLOCK_SIZE": GRID})
    mask.BLOCK_SIZE, mask.seq_lengths, mask.mask_mod = (rows, columns), (Q_LEN, KV_LEN), mask_mod
    return mask


def _flex(fakes: FakeTensors, query: Tensor, key: Tensor, value: Tensor, _score: Any, mask: Any, *_: Any) -> Any:
    """Stand in for FlexAttention's operator, which visits the blocks that its mask lists."""
    partly, _indices, wholly = [each for each in mask if not isinstance(each, int)][:3]
    rows, columns = [each for each in mask if isinstance(each, int)][-2:]
    counts = [each for each in (partly, wholly) if each is not None]
    visited = 1.0
    if not any(map(fakes.is_fake, counts)):
        with torch._C._DisableTorchDispatch():
            blocks = sum(float(each.sum(-1, dtype=torch.float64).mean()) for each in counts)
        visited = min(1.0, blocks * rows * columns / (query.shape[2] * key.shape[2]))
    output, sums = _flex_forward(*_autocast(query, key, value), visited)
    return output, sums, sums.detach()


def _flex_results(query: Tensor, key: Tensor, value: Tensor, visited: float) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = query.shape
    sums = query.new_empty(batch, heads, queries, dtype=torch.float32)
    if query.stride(1) < query.stride(2):  # the result is laid out as the query is
        return query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2), sums
    return query.new_empty(batch, heads, queries, value.shape[-1]), sums


def _flex_gradients(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, sums: Tensor, gradient: Tensor, visited: float
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.visited = inputs[3]


_flex_forward = torch.library.custom_op("traincast::flex_attention", _flex_results, mutates_args=())
_flex_backward = torch.library.custom_op("traincast::flex_attention_backward", _flex_gradients, mutates_args=())
_flex_forward.register_fake(_flex_results)
_flex_backward.register_fake(_flex_gradients)
_flex_forward.register_autograd(
    lambda ctx, gradient, _: (*_flex_backward(*ctx.saved_tensors, gradient, ctx.visited), None), setup_context=_save
)


def _selective(operator: Any, original: Callable[..., Any], policy: Any, *args: Any, **kwargs: Any) -> Any:
    """Have a policy of selective checkpointing treat the stand-in as it does FlexAttention's own `operator`."""
    own = torch.ops.traincast.flex_attention.default
    if not callable(policy):
        return original([*policy, own] if operator in policy else policy, *args, **kwargs)
    return original(lambda ctx, op, *a, **k: policy(ctx, operator if op is own else op, *a, **k), *args, **kwargs)


def masked_shape(name: str, given: dict[str, Any], fakes: FakeTensors) -> dict[str, Any] | None:
    """Return the shape of an attention kernel whose work its arguments' shapes do not tell, or None for any other."""
    if not name.startswith(("flex_attention", "_varlen_attn")):
        return None
    query, key, value = given["query"], given["key"], given["value"]
    shape = {"heads": query.shape[1], "kv_heads": key.shape[1], "head_dim": query.shape[-1]}
    shape |= {"value_dim": value.shape[-1], "backward": name.endswith("backward")}
    if "visited" in given:
        return shape | {"batch": len(query), "queries": query.shape[2], "keys": key.shape[2], "times": given["visited"]}
    return shape | _packed(given, fakes)


def _packed(given: dict[str, Any], fakes: FakeTensors) -> dict[str, Any]:
    """Take packed documents as so many of the one length that makes the same work."""
    edges = given["cu_seq_q"]
    lengths = ([] if fakes.is_fake(edges) else [*filter(None, edges.diff().tolist())]) or [given["max_q"]]
    length = max(1, round(sum(each**2 for each in lengths) / sum(lengths)))
    left, right = given.get("window_size") or (-1, -1)
    reach = min(1.0, (left + 1) / length) if left >= 0 else 1.0
    sizes = {"batch": len(given["query"]) / length, "queries": length, "keys": length, "times": reach * (2 - reach)}
    return sizes | {"causal": bool(given.get("is_causal")) or right == 0}
