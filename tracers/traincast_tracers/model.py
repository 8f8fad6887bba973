"""The model being trained: finding it from its parameters, and describing what its ranks hold and exchange."""

import gc
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traincast_tracers.tensors import local, size_of
from traincast_tracers.wrappers import Wrapper, dtype_name, fsdp2_units, is_a, is_fsdp, unwrapped, wrapper_of

_WRAPPERS_NAMES = ("", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")

_hidden: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()  # by gc.freeze()


@dataclass(frozen=True, eq=False)
class Parameter:
    """A weight, and the attribute that holds it: FSDP puts the whole tensor there during a pass."""

    name: str
    tensor: Tensor
    shape: torch.Size  # whole where FSDP or ZeRO shards it; this rank's part under tensor parallelism
    owner: Module | None = None
    attribute: str = ""

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.tensor.element_size()

    def describe(self) -> dict[str, Any]:
        dtype = dtype_name(self.tensor.dtype)
        return {"name": self.name, "shape": list(self.shape), "dtype": dtype, "bytes": self.bytes}


@dataclass(frozen=True, eq=False)
class Model:
    roots: tuple[Module, ...]  # several where a job trains separate networks
    parameters: tuple[Parameter, ...]  # the trainable ones
    frozen: tuple[Parameter, ...]
    paths: dict[Module, str]

    @property
    def device(self) -> torch.device:
        devices = [parameter.tensor.device for parameter in self.parameters]
        offloaded = self.wrapper().zero_stage and torch.cuda.is_initialized()
        fallback = torch.device("cuda", torch.cuda.current_device()) if offloaded else devices[0]
        return next((device for device in devices if device.type == "cuda"), fallback)

    @cached_property
    def modules(self) -> list[Module]:
        return list({id(module): module for root in self.roots for module in root.modules()}.values())

    def wrapper(self, optimizers: Collection[Any] = ()) -> Wrapper:
        return wrapper_of(self.modules, optimizers)

    def describe(self, optimizers: Collection[Any] = ()) -> dict[str, Any]:
        wrapper = self.wrapper(optimizers)
        buffers: dict[torch.dtype, int] = {}
        for buffer in {id(each): each for root in self.roots for each in root.buffers()}.values():
            buffers[buffer.dtype] = buffers.get(buffer.dtype, 0) + size_of(buffer)
        return wrapper.describe() | {
            "model": "+".join(map(_class_name, self.roots)) or "model",
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type,
            "parameters": [parameter.describe() for parameter in self.parameters],
            "frozen_bytes": sum(parameter.bytes for parameter in self.frozen),
            "frozen_parameters": sum(parameter.shape.numel() for parameter in self.frozen),
            "buffer_bytes": list(buffers.values()) if wrapper.broadcasts_buffers else [],
            "optimizer_bytes": self._optimizer_bytes(optimizers, sharded=bool(wrapper.zero_stage)),
        }

    def _optimizer_bytes(self, optimizers: Collection[Any], *, sharded: bool) -> int | None:
        """Return the size of the optimisers' state and master weights; a shard's is scaled to the whole model."""
        inner = [each.optim if is_a(each, "ZeroRedundancyOptimizer") else each for each in optimizers]
        listed = [tensor for each in inner for group in each.param_groups for tensor in group["params"]]
        trained = {id(t): t for t in [*listed, *(key for each in inner for key in each.state)] if isinstance(t, Tensor)}
        states = [state for each in inner for state in each.state.values() if isinstance(state, Mapping)]
        held = {id(value): value for state in states for value in state.values() if isinstance(value, Tensor)}
        own = {id(each.tensor) for each in self.parameters} | {id(t) for r in self.roots for t in r.parameters()}
        held |= {key: tensor for key, tensor in trained.items() if key not in own}
        elements = sum(local(tensor).numel() for tensor in trained.values())
        if not elements:
            return None
        scale = sum(each.shape.numel() for each in self.parameters) / elements if sharded else 1
        return round(sum(size_of(tensor) * (scale if tensor.dim() else 1) for tensor in held.values()))


def _class_name(root: Module) -> str:
    inner = unwrapped(root)
    name = type(inner).__name__
    return name.removeprefix("FSDP") if is_fsdp(inner) else name.removeprefix("DDP") if is_a(inner, "DDP") else name


def live_modules() -> list[Module]:
    # Not isinstance: it would ask lazy proxies for their __class__.
    found = {id(each): each for each in gc.get_objects() if issubclass(type(each), Module) and "_modules" in vars(each)}
    return list((dict(_hidden) | found).values())


def remember_modules() -> None:
    """Call before `gc.freeze()`, which hides all objects from later searches."""
    _hidden.update({id(module): module for module in live_modules()})


def find_model(tensors: Sequence[Tensor]) -> Model:
    """Return the outermost live modules that hold `tensors`, and any of those tensors that no module holds."""
    wanted = {id(tensor) for tensor in tensors}
    live = live_modules()
    inner = {id(child) for module in live for child in module._modules.values()}
    held = [(module, wanted & set(map(id, module.parameters()))) for module in live if id(module) not in inner]
    roots, covered = [], set[int]()
    for module, own in sorted((pair for pair in held if pair[1]), key=_preference):
        if own - covered:
            roots.append((module, own))
            covered |= own
    position = {id(tensor): index for index, tensor in enumerate(tensors)}
    roots.sort(key=lambda pair: min(position[key] for key in pair[1]))
    loose = {id(tensor): tensor for tensor in tensors if id(tensor) not in covered}
    return model_of([module for module, _ in roots], loose.values())


def _preference(candidate: tuple[Module, set[int]]) -> tuple[int, bool, bool]:
    """`replicate` keeps a DDP of its own around a bare list of the model's parameters."""
    module, own = candidate
    is_list = isinstance(unwrapped(module), torch.nn.ParameterList)
    return -len(own), is_list, wrapper_of(list(module.modules())).name is None


def model_of(roots: Sequence[Module], loose: Iterable[Tensor] = ()) -> Model:
    found: dict[int, Parameter] = {}
    paths: dict[Module, str] = {}
    units = fsdp2_units([module for root in roots for module in root.modules()])
    gathered = {id(each.sharded_param): each._orig_size for unit in units for each in unit.fsdp_params}
    for number, root in enumerate(roots):
        prefix = f"{number}" if len(roots) > 1 else ""
        for path, owner in unwrapped(root, keep_fsdp=True).named_modules(prefix=prefix):
            parts = [part for part in path.split(".") if part not in _WRAPPERS_NAMES]
            paths.setdefault(owner, ".".join(parts))
            flat = getattr(owner, "_flat_param", None) if is_fsdp(owner) else None  # FSDP 1: a unit has one gradient
            for attribute, tensor in ({"_flat_param": flat} if flat is not None else owner._parameters).items():
                if tensor is not None and not _is_flattened(tensor):
                    shape = gathered.get(id(tensor)) or _whole_shape(tensor)
                    name = ".".join([*parts, attribute])
                    found.setdefault(id(tensor), Parameter(name, tensor, shape, owner, attribute))
    others = [Parameter(f"tensor{index}", tensor, tensor.shape) for index, tensor in enumerate(loose)]
    trainable = tuple(each for each in (*found.values(), *others) if each.tensor.requires_grad)
    return Model(tuple(roots), trainable, tuple(e for e in found.values() if not e.tensor.requires_grad), paths)


def _whole_shape(tensor: Tensor) -> torch.Size:
    """FSDP 1 and DeepSpeed's ZeRO 3 each note it on the shard."""
    for noted in ("_unpadded_unsharded_size", "ds_shape"):
        if hasattr(tensor, noted):
            return torch.Size(getattr(tensor, noted))
    return local(tensor).shape


def _is_flattened(tensor: Tensor) -> bool:
    return getattr(tensor, "_fsdp_flattened", False) and not hasattr(tensor, "_unpadded_unsharded_size")
