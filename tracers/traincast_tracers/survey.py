"""What one warm-up step shows under hooks that would be too slow to leave on: inputs, precision, activations."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from traincast_tracers import graph
from traincast_tracers.blocks import Blocks, in_backward, trains
from traincast_tracers.loaders import Loaders
from traincast_tracers.model import Model
from traincast_tracers.patches import ModuleHook, Patches
from traincast_tracers.tensors import first_tensor
from traincast_tracers.wrappers import is_fsdp

_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class Survey:
    def __init__(self, model: Model, loaders: Loaders, safely: Callable[..., None]) -> None:
        self.model = model
        self.input_shape: tuple[int, ...] | None = None
        self.accumulators = [parameter.tensor for parameter in model.parameters]  # where each gradient lands
        self.leaf_shapes: dict[int, torch.Size] = {}  # as forward left them, by each leaf's id
        self.notes: list[str] = []
        self.calls = 0  # of backward
        self._reached: dict[int, set[int]] = {}  # the calls that gave each parameter a gradient
        self._sequence: int | None = None
        self._loaders = loaders
        self._saved_bytes: int | None = None
        self._half: str | None = None  # by autocast, by the weights, or inside compiled code
        self._types: dict[str, torch.dtype] = {}  # of each class of operation that the graph shows
        self._device = model.device
        self._sharded = model.wrapper().name == "fsdp2"

        modules = [module for module in _uncompiled(model.roots) if not isinstance(module, torch.jit.ScriptModule)]
        self.blocks = Blocks(model, modules)
        before, entered = ModuleHook(safely, self._before_forward), ModuleHook(safely, self._entered)
        self._handles = [module.register_forward_pre_hook(before, with_kwargs=True) for module in modules]
        self._handles += [each.register_forward_pre_hook(entered, with_kwargs=True, prepend=True) for each in modules]
        self._handles += [each.register_forward_hook(ModuleHook(safely, self._left)) for each in self.blocks.candidates]
        self._patches, self._packed = Patches(), False
        if not graph.SHOWS_SAVED:
            self._patches.around(torch.autograd.graph.saved_tensors_hooks, "__enter__", self._note_packing)

    def _note_packing(self, original: Callable[..., Any], hooks: Any) -> Any:
        """Checkpointing and offloading pack saved tensors, and unpacking one would recompute or fetch it."""
        self._packed = True
        return original(hooks)

    def _entered(self, module: Module, args: Any, kwargs: Any = None) -> None:
        self.blocks.entered(module, first_tensor((args, kwargs)))

    def _left(self, _module: Module, _args: Any, output: Any) -> None:
        self.blocks.left(output)

    def _before_forward(self, module: Module, args: Any, kwargs: Any = None) -> None:
        first = first_tensor((args, kwargs))
        if not in_backward():
            self._loaders.used(training=trains(first))
        if not trains(first):
            return
        if self.input_shape is None and first is not None:
            self.input_shape = tuple(first.shape)
        if first is not None and self._looks_up_tokens(module, first):
            self._sequence = first.shape[1]
        if torch.is_autocast_enabled(self._device.type):
            self._half = self._half or _HALF.get(torch.get_autocast_dtype(self._device.type))
        if self._sharded and is_fsdp(module):
            for index, parameter in enumerate(self.model.parameters):
                now = parameter.owner._parameters.get(parameter.attribute) if parameter.owner is not None else None
                if now is not None and now is not parameter.tensor and now.is_leaf and now.requires_grad:
                    self.accumulators[index] = now

    def _looks_up_tokens(self, module: Module, first: torch.Tensor) -> bool:
        """Tell whether rows of whole numbers, one for each sample, enter an embedding before the first layer."""
        are_rows = first.dim() == 2 and not first.is_floating_point() and (len(first),) == (self.input_shape or ())[:1]
        hidden = module.modules() if type(module).__name__ == "OptimizedModule" else [module]
        return are_rows and not self.blocks.layers and any(isinstance(each, torch.nn.Embedding) for each in hidden)

    def gradient_ready(self, index: int) -> None:
        self._reached.setdefault(index, set()).add(self.calls)

    @property
    def passes(self) -> int:
        """How often a typical weight got its gradient. A model or a loss in chunks takes several calls for one pass."""
        return statistics.median_low(map(len, self._reached.values())) if self._reached else self.calls

    def before_backward(self, outputs: Iterable[object]) -> None:
        self.calls += 1
        nodes = graph.nodes(outputs)
        leaves = graph.leaves(nodes)
        state = [each for root in self.model.roots for each in (*root.parameters(), *root.buffers())]
        is_cut = any(not isinstance(leaf, torch.nn.Parameter) for leaf in leaves)
        goes_on = is_cut and self.blocks.stops_short(min(node._sequence_nr() for node in nodes))
        self.blocks.before_backward({} if self._packed else graph.saved_bytes(nodes, state), ends_pass=not goes_on)
        self._saved_bytes = max(self.blocks.saved_bytes, self._saved_bytes or 0)
        self._loaders.used(training=True)
        self.leaf_shapes |= {id(leaf): leaf.shape for leaf in leaves}
        types = graph.compute_types(nodes, may_unpack=not self._packed)
        compiled = types.pop("compiled")
        if not compiled:  # or the products that show, in a loss perhaps, are not the model's
            self._types |= {kind: counts.most_common(1)[0][0] for kind, counts in types.items() if counts}
        others = [*compiled, *(leaf.dtype for leaf in leaves)]
        self._half = self._half or next((_HALF[dtype] for dtype in others if dtype in _HALF), None)

    def close(self) -> None:
        self._patches.undo()
        if self._packed and not self.notes:
            self.notes.append(
                f"torch {torch.__version__} does not show what a job with checkpointing or offloading saves for "
                "backward, so activations are left out of memory; 2.10 and later do."
            )
        while self._handles:
            self._handles.pop().remove()

    def describe(self, *, tf32: bool) -> dict[str, Any]:
        """`tf32` says that the device has such arithmetic."""
        shape = self.input_shape or ()
        saved = None if self._packed or self._saved_bytes is None else max(self._saved_bytes, self.blocks.saved_bytes)
        precisions = {kind: self._precision(kind, tf32=tf32) for kind in ("conv", "matmul")}
        convolutions = sum(isinstance(module, _CONVOLUTIONS) for module in self.model.modules)
        linear_maps = sum(isinstance(module, torch.nn.Linear) for module in self.model.modules)
        return {
            "image_size": shape[2] if len(shape) == 4 and shape[2] == shape[3] else None,
            "precision": precisions["conv" if convolutions and convolutions >= linear_maps else "matmul"],
            "precisions": precisions,
            "sequence": self._sequence,
            "activation_bytes": saved,
            "blocks": self.blocks.describe(),
        }

    def _precision(self, kind: str, *, tf32: bool) -> str:
        half = _HALF.get(self._types[kind]) if kind in self._types else self._half
        return half or ("tf32" if tf32 and _allows_tf32(convolutions=kind == "conv") else "fp32")


def _uncompiled(modules: Iterable[Module]) -> list[Module]:
    """Return the modules outside torch.compile's reach, where a hook cannot cause a recompilation."""
    found = {}
    for module in modules:
        if module._compiled_call_impl is None:
            found[id(module)] = module
            if type(module).__name__ != "OptimizedModule":
                found.update({id(each): each for each in _uncompiled(module.children())})
    return list(found.values())


def _allows_tf32(*, convolutions: bool) -> bool:
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    try:
        return bool(cudnn.allow_tf32 if convolutions else matmul.allow_tf32)
    except RuntimeError:  # the job used the newer switches, and torch then refuses the older ones
        return bool((cudnn.conv if convolutions else matmul).fp32_precision == "tf32")
