"""A model's blocks: its repeated layers, what comes before them ("input") and what comes after ("head").

A block runs from its layer's start to the next layer's. Autograd numbers its nodes as forward makes them, so a node's
number tells its block.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch.profiler import record_function

from traincast_tracers.model import Model, Parameter
from traincast_tracers.patches import ModuleHook
from traincast_tracers.tensors import first_tensor, size_of
from traincast_tracers.wrappers import unwrapped


def layers_of(module: Module) -> list[Module]:
    """Return the members of the outermost containers that mostly repeat one class."""
    children = list(module.children())
    if isinstance(module, ModuleList | Sequential | ModuleDict):
        counts = {child: sum(1 for _ in child.parameters()) for child in children}
        kinds = {child: type(unwrapped(child)).__name__.removeprefix("FSDP") for child in children if counts[child]}
        for kind, _ in Counter(kinds.values()).most_common(1):
            alike = [child for child in kinds if kinds[child] == kind]
            if len(alike) > 1 and 2 * sum(counts[child] for child in alike) >= sum(counts.values()):
                return alike
    return [layer for child in children for layer in layers_of(child)]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Blocks:
    """Learns the blocks from the forward passes of one step."""

    def __init__(self, model: Model, hookable: Iterable[Module]) -> None:
        found = [layer for root in model.roots for layer in layers_of(root)]
        compound = [layer for layer in found if layer._modules]  # beside these, a head's few linear maps are no layers
        self.candidates = set(compound or found) & set(hookable)
        self.layers: list[Module] = []  # of the latest pass, in forward's order
        self._model = model
        self._starts: list[int] = []  # the number of the first autograd node of each block after the input
        self._inputs: list[int] = []  # the bytes that each layer takes
        self._output_bytes = 0
        self._first_seen: dict[Module, int] = {}  # the layers that had started when a module first ran
        self._last_end = 0
        self._after_layer: set[Module] = set()
        self._in_layer = self._pass_over = self._irregular = False
        self.in_parts = False  # backward has begun, and a later call will finish it
        self._recomputed: set[Module] = set()
        self._saved: Counter[int] = Counter()

    @property
    def known(self) -> bool:
        """False if no layer was seen, or if a pass runs one twice, so that the model cannot be cut between them."""
        return bool(self.layers) and not self._irregular

    def entered(self, module: Module, first: Tensor | None) -> None:
        if in_backward():
            self._recomputed.add(module)
            return
        if not trains(first) and not self._in_layer:
            return
        if self._pass_over or (self.in_parts and module in self.layers[:1]):
            self.layers, self._starts, self._inputs = [], [], []
            self._pass_over = self.in_parts = False
        if module in self.candidates:
            self._irregular |= module in self.layers
            self.layers.append(module)
            # A reentrant checkpoint has just made the one node that stands for the layer.
            self._starts.append(torch.autograd._get_sequence_nr() - (0 if torch.is_grad_enabled() else 1))
            self._inputs.append(size_of(first))
            self._in_layer = True
        if module not in self._first_seen:
            self._first_seen[module] = len(self.layers)
            if not self._in_layer:
                self._after_layer.add(module)

    def left(self, output: object) -> None:
        """Call as a layer returns."""
        if self._in_layer and not in_backward():
            self._in_layer, self._last_end = False, torch.autograd._get_sequence_nr()
            self._output_bytes = size_of(first_tensor(output))

    @property
    def running(self) -> int:
        """The block that forward is in. What follows a layer is the head's only if no other layer is left."""
        if self._pass_over:
            return 0
        return len(self.layers) + (1 if not self._in_layer and len(self.layers) == len(self.candidates) else 0)

    def block_of(self, node_number: int) -> int:
        return bisect_right([*self._starts, self._last_end], node_number)

    def stops_short(self, first_node: int) -> bool:
        """Tell whether a backward call that goes back to this node leaves out an earlier layer that has nodes."""
        before = self._starts[: self.block_of(first_node)]
        return bool(before) and before[0] < (self._last_end if first_node >= self._last_end else before[-1])

    def before_backward(self, saved: dict[int, int], *, ends_pass: bool) -> None:
        """`saved` has the bytes that each autograd node keeps, by the node's number.

        A pass may take several backward calls: one for each chunk of the model, or of its loss.
        """
        sizes: Counter[int] = Counter()
        for number, size in saved.items():
            sizes[self.block_of(number)] += size
        self._saved = sizes | self._saved if self.in_parts else sizes
        self._pass_over, self.in_parts = ends_pass, not ends_pass

    @property
    def saved_bytes(self) -> int:
        """Of the latest pass, with the inputs that recomputed layers keep where the graph does not show them."""
        return sum(map(self._activation_bytes, range(len(self.layers) + 2)))

    def _activation_bytes(self, block: int) -> int:
        recomputed = 1 <= block <= len(self.layers) and not self._recomputed.isdisjoint(
            self.layers[block - 1].modules()
        )
        return max(self._saved[block], self._inputs[block - 1] if recomputed else 0)

    def describe(self) -> list[dict[str, Any]]:
        if not self.known:
            return []
        names = ["input", *(self._model.paths[layer] for layer in self.layers), "head"]
        owners = self._owners()
        trained, frozen = (_bytes_by_block(each, owners) for each in (self._model.parameters, self._model.frozen))
        shared = {id(each.tensor): each.bytes for each in self._model.parameters if not owners.get(each.owner)}
        tied: Counter[int] = Counter()
        for module, block in owners.items():
            if module is not None and block:
                tied[block] += sum(shared.get(id(each), 0) for each in module._parameters.values())
        outputs = [*self._inputs, self._output_bytes, 0]
        return [
            {
                "name": name,
                "is_layer": 0 < block <= len(self.layers),
                "parameter_bytes": trained[block],
                "frozen_bytes": frozen[block],
                "activation_bytes": self._activation_bytes(block),
                "output_bytes": outputs[block],
                "tied_bytes": tied[block],
            }
            for block, name in enumerate(names)
        ]

    def _owners(self) -> dict[Module | None, int]:
        """A module that is never called, or is out of the hooks' reach, is in its parent's block."""
        owners: dict[Module | None, int] = {}
        for parent in self._model.modules:
            if parent in self._first_seen:
                block = self._first_seen[parent]
                owners[parent] = block + 1 if block == len(self.layers) and parent in self._after_layer else block
            for child in parent.children():
                owners.setdefault(child, owners.get(parent, 0))
        return owners


def _bytes_by_block(parameters: Iterable[Parameter], owners: dict[Module | None, int]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for parameter in parameters:
        sizes[owners.get(parameter.owner, 0)] += parameter.bytes
    return sizes


def trains(first: Tensor | None) -> bool:
    """Tell a training pass from an evaluation. A reentrant checkpoint turns gradients off around its layer."""
    return torch.is_grad_enabled() or (first is not None and first.requires_grad and first.grad_fn is not None)


class BlockMarks:
    """Shows in the profile where each block starts, in forward and in backward."""

    def __init__(self, layers: list[Module], safely: Callable[..., None]) -> None:
        self._head = len(layers) + 1
        self._running = 0
        self._handles = [layers[-1].register_forward_hook(ModuleHook(safely, self._after_last))] + [
            layer.register_forward_pre_hook(ModuleHook(safely, self._before, block), prepend=True, with_kwargs=True)
            for block, layer in enumerate(layers, 1)
        ]

    def _before(self, block: int, _module: Module, *inputs: Any) -> None:
        self._start(block, inputs)

    def _after_last(self, _module: Module, _args: Any, output: Any) -> None:
        self._start(self._head, output)

    def _start(self, block: int, value: object) -> None:
        first = first_tensor(value)
        if in_backward():  # a reentrant checkpoint's output had no node to hook, so its recomputation is marked
            if block == self._running:
                mark(f"traincast::backward#{block}")
        elif self._running == block - 1 if block == self._head else trains(first):
            mark(f"traincast::forward#{block}")
            self._running = block
            if first is not None and first.grad_fn is not None:
                first.grad_fn.register_prehook(lambda _gradients: mark(f"traincast::backward#{block - 1}"))
            elif block == self._head and not torch.is_grad_enabled():
                self._running = block - 1

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def mark(name: str) -> None:
    with record_function(name):
        pass
