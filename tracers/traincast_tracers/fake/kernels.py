"""Makes torch choose the operations that it would on a GPU, where a CPU's differ in work or in what they save."""

import contextlib
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn import functional

from traincast_tracers.fake.attention import HALF, fuse_attention
from traincast_tracers.fake.cuda import on_cpu
from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.patches import Patches

# Autocast runs these in fp32 on CUDA but not on a CPU (torch's "CUDA op-specific behavior").
_IN_FP32 = "layer_norm group_norm softmax.int log_softmax.int pow.Tensor_Scalar rsqrt exp log softplus"


def choose_as_on_gpu(patches: Patches, fakes: FakeTensors, stack: contextlib.ExitStack) -> None:
    fuse_attention(patches, fakes)
    patches.around(functional, "dropout", _dropout)
    optimizers = importlib.import_module("torch.optim.optimizer")
    patches.put(optimizers, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    torch._C._set_mkldnn_enabled(False)
    _autocast(patches, stack)


def _autocast(patches: Patches, stack: contextlib.ExitStack) -> None:
    def create(
        original: Callable[..., Any], own: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if device_type == "cuda" and dtype is None:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
        return original(own, str(on_cpu(device_type)), dtype, *args, **kw)

    def ask(original: Callable[..., Any], device_type: str = "cuda") -> Any:
        return original(str(on_cpu(device_type)))

    patches.around(torch.autocast, "__init__", create)
    patches.around(torch, "is_autocast_enabled", ask)
    patches.around(torch, "get_autocast_dtype", ask)
    library = torch.library.Library("aten", "IMPL")
    stack.callback(library._destroy)
    for name in _IN_FP32.split():
        packet, _, overload = name.partition(".")
        library.impl(
            name, partial(_in_fp32, getattr(getattr(torch.ops.aten, packet), overload or "default")), "AutocastCPU"
        )


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*(a.float() if isinstance(a, Tensor) and a.dtype in HALF else a for a in args), **kwargs)


def _dropout(
    original: Callable[..., Any], input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """On a GPU it is one kernel, which saves a mask of bytes."""
    fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if fused else original(input, p, training, inplace)
