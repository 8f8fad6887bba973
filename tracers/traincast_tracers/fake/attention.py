"""Attention as a GPU runs it: fused kernels that store no scores, and that skip what their masks hide."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.patches import Patches

MAX_FLASH_HEAD = 256
HALF = (torch.float16, torch.bfloat16)


def fuse_attention(patches: Patches, fakes: FakeTensors) -> None:
    patches.around(functional, "scaled_dot_product_attention", partial(_dot_product, fakes))
    try:
        flex = importlib.import_module("torch.nn.attention.flex_attention")
    except ImportError:  # before torch 2.5
        return
    patches.put(flex, "flex_attention_hop", partial(_flex, fakes))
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


def _shape(query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> dict[str, Any]:
    """Heads are the second dimension in both layouts."""
    heads = {"heads": query.shape[1], "kv_heads": key.shape[1]}
    return heads | {"head_dim": query.shape[-1], "value_dim": value.shape[-1]} | rest


def _flex(fakes: FakeTensors, query: Tensor, key: Tensor, value: Tensor, _score: Any, mask: Any, *_: Any) -> Any:
    """Stand in for FlexAttention's operator, which visits the blocks that its mask lists."""
    queries, keys = query.shape[2], key.shape[2]
    partly, _, wholly = [each for each in mask if not isinstance(each, int)][:3]
    rows, columns = [each for each in mask if isinstance(each, int)][-2:]
    counts = [each for each in (partly, wholly) if each is not None]
    visited = 1.0
    if not any(map(fakes.is_fake, counts)):
        with torch._C._DisableTorchDispatch():
            blocks = sum(float(each.sum(-1, dtype=torch.float64).mean()) for each in counts)
        visited = min(1.0, blocks * rows * columns / (queries * keys))
    shape = _shape(query, key, value, batch=query.shape[0], queries=queries, keys=keys, times=visited)
    return _Flex.apply(fakes, shape, *_autocast(query, key, value))


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fakes: FakeTensors, shape: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Any:
        batch, heads, queries, _ = query.shape
        if query.stride(1) < query.stride(2):  # the result is laid out as the query is
            output = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
        else:
            output = query.new_empty(batch, heads, queries, value.shape[-1])
        sums, maxima = (query.new_empty(batch, heads, queries, dtype=torch.float32) for _ in range(2))
        fakes.run_kernel("aten::flex_attention", [query, key, value, output, sums], attention=shape)
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.fakes, ctx.shape = fakes, shape
        ctx.mark_non_differentiable(maxima)
        return output, sums, maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        saved = ctx.saved_tensors
        gradients = [torch.empty_like(each) for each in saved[:3]]
        shape = ctx.shape | {"backward": True}
        ctx.fakes.run_kernel("aten::flex_attention_backward", [gradient, *saved, *gradients], attention=shape)
        return None, None, *gradients


def packed_shape(given: dict[str, Any], fakes: FakeTensors, *, backward: bool) -> dict[str, Any]:
    """Return the shape of attention over packed documents, as so many of the one length that makes the same work."""
    query, edges = given["query"], given["cu_seq_q"]
    lengths = [given["max_q"]]
    if not fakes.is_fake(edges):
        lengths = [length for length in edges.diff().tolist() if length > 0] or lengths
    length = max(1, round(sum(each**2 for each in lengths) / sum(lengths)))
    left, right = given.get("window_size") or (-1, -1)
    causal, reach = bool(given.get("is_causal")) or right == 0, min(1.0, (left + 1) / length) if left >= 0 else 1.0
    sizes = {"batch": query.shape[0] / length, "queries": length, "keys": length, "times": reach * (2 - reach)}
    return _shape(query, given["key"], given["value"], causal=causal, backward=backward, **sizes)
