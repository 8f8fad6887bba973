"""Reads an autograd graph just before its backward pass, without recomputing or changing anything in it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Before torch 2.10 a saved tensor can be reached only by unpacking it, which is harmless unless a hook packed it.
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")

_PRODUCTS = {"ConvolutionBackward0": "conv"} | dict.fromkeys(
    ["AddmmBackward0", "MmBackward0", "BmmBackward0"], "matmul"
)


def nodes(outputs: Iterable[object]) -> list[Any]:
    """Return every node behind `outputs`."""
    waiting = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
    found: dict[int, Any] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and id(node) not in found:
            found[id(node)] = node
            waiting.extend(following for following, _ in node.next_functions)
    return list(found.values())


def leaves(graph: list[Any]) -> list[Tensor]:
    """Return the tensors whose gradients the graph accumulates."""
    return [node.variable for node in graph if type(node).__name__ == "AccumulateGrad"]


def saved_bytes(graph: list[Any], parameters: Iterable[Tensor]) -> dict[int, int]:
    """Return the bytes that each node keeps for backward, by the node's number, without those of `parameters`.

    A storage counts once, for the first node that saves it.
    """
    counted = {address for address, _ in _storages([*parameters, *leaves(graph)])}
    sizes: dict[int, int] = {}
    for node in sorted(graph, key=lambda node: node._sequence_nr()):
        for address, size in _storages(_saved(node)):
            if address not in counted:
                counted.add(address)
                sizes[node._sequence_nr()] = sizes.get(node._sequence_nr(), 0) + size
    return sizes


def compute_types(graph: list[Any], *, may_unpack: bool) -> dict[str, Counter[torch.dtype]]:
    """Count the types that convolutions and matrix products compute in.

    Those inside a compiled region cannot be seen; "compiled" counts the types of what such regions save.
    """
    found: dict[str, Counter[torch.dtype]] = {"conv": Counter(), "matmul": Counter(), "compiled": Counter()}
    for node in graph:
        name = type(node).__name__
        if name in _PRODUCTS and hasattr(node, "_input_metadata"):  # from torch 2.5
            found[_PRODUCTS[name]][node._input_metadata[0].dtype] += 1
        elif name in _PRODUCTS and may_unpack:
            found[_PRODUCTS[name]].update([each.dtype for each in _saved(node) if isinstance(each, Tensor)][:1])
        elif name == "CompiledFunctionBackward" and may_unpack:
            found["compiled"].update(each.dtype for each in _saved(node) if isinstance(each, Tensor))
    return found


def _saved(node: Any) -> Iterator[object]:
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            held = getattr(node, name if SHOWS_SAVED else _unpacked_name(name))
            slots = [slot for slot in (held if isinstance(held, tuple) else [held]) if slot is not None]
            yield from [slot.data for slot in slots] if SHOWS_SAVED else slots
        except RuntimeError:  # an earlier pass freed it
            continue


def _unpacked_name(name: str) -> str:
    """A custom function's tensors go by another rule than those of torch's own nodes."""
    return "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw")


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _storages(tensors: Iterable[object]) -> Iterator[tuple[int, int]]:
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor)
        if isinstance(local, Tensor):
            try:
                storage = local.untyped_storage()
                yield storage.data_ptr(), storage.nbytes()
            except RuntimeError:  # sparse and wrapper tensors have none
                continue
