"""Lets a script that was written for CUDA run on a machine without it: every CUDA device is the CPU.

The script and its libraries are told that there is a GPU. Torch's own code is not, since it would call the driver.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from traincast_tracers.fake.callers import is_torchs, is_users, running_line
from traincast_tracers.fake.values import FakeTensors, NeedsValues
from traincast_tracers.patches import Patches

_DO_NOTHING = (
    "init _lazy_init set_device synchronize empty_cache ipc_collect manual_seed manual_seed_all seed seed_all "
    "set_stream set_rng_state set_rng_state_all reset_peak_memory_stats reset_max_memory_allocated "
    "reset_accumulated_memory_stats set_per_process_memory_fraction"
)
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved utilization"


def on_cpu(device: Any) -> Any:
    """Return the CPU for a CUDA device, however it is written, and anything else as it is."""
    kind = device.type if isinstance(device, torch.device) else device
    return torch.device("cpu") if type(kind) is int or (isinstance(kind, str) and kind.startswith("cuda")) else device


class CudaAsCpu(TorchFunctionMode):
    def __init__(self, fakes: FakeTensors) -> None:
        super().__init__()
        self._fakes = fakes
        self._asked = False  # whether the script has put anything on a GPU

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            asked_for = getattr(func.__self__, "__name__", "")
            asks_place = self._asked and asked_for in ("device", "is_cuda")
            if asks_place and not is_torchs(sys._getframe(1).f_code.co_filename) and args[0].is_cpu:
                return torch.device("cuda", 0) if asked_for == "device" else True
        elif name in ("cuda", "pin_memory"):
            self._asked |= name == "cuda"
            return args[0]
        elif name == "to" and len(args) > 1:
            args = (args[0], self._placed(args[1]), *args[2:])
        elif name in ("tolist", "numpy", "__array__") and self._fakes.is_fake(args[0]):
            if self._fakes.modules and not args[0].is_floating_point():  # such as the tokens that each expert gets
                raise NeedsValues(f"{running_line()}: the model reads counts or indices, so its shapes depend on data")
            self._fakes.note_read()
        elif name in ("tolist", "numpy", "__array__"):
            self._fakes.note_use([args[0]])
        if "device" in kwargs and func is not torch.device:
            kwargs = kwargs | {"device": self._placed(kwargs["device"])}
        return func(*args, **(kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs))

    def _placed(self, device: Any) -> Any:
        place = on_cpu(device)
        self._asked |= place is not device
        return place


class _Stream:
    """Stands for a CUDA stream or event, whose calls do nothing. A millisecond passes between any two events."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = torch.device("cuda", 0)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: {"elapsed_time": 1.0, "query": True, "record_event": self}.get(name)

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _generator_class() -> type:
    real = torch.Generator

    class Either(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

        def __call__(cls, device: Any = "cpu") -> Any:
            return real(on_cpu(device))

    return Either("Generator", (), {"__module__": "torch"})


def _always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _outside_torch(original: Callable[..., Any], value: object) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_torchs(sys._getframe(1).f_code.co_filename) else value

    return answer


def pretend_gpu(patches: Patches, mode: CudaAsCpu, card: SimpleNamespace, on_stream: Callable[[], None]) -> None:
    """`on_stream` is called when the user's own code makes a stream."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    accelerator = getattr(torch, "accelerator", None)  # from torch 2.6
    for owner in filter(None, (torch.cuda, accelerator)):
        for name, value in (("is_available", True), ("device_count", count)):
            patches.put(owner, name, _outside_torch(getattr(owner, name), value))
    if not accelerator:
        importlib.import_module("torch._dynamo")  # which then insists on CUDA's real classes as it loads
    else:
        current = _outside_torch(accelerator.current_accelerator, torch.device("cuda"))
        patches.put(accelerator, "current_accelerator", current)
        for name in ("synchronize", "set_device_index", "current_device_index"):
            patches.put(accelerator, name, _always(0))
    answers = dict.fromkeys(_DO_NOTHING.split()) | dict.fromkeys(_ZERO.split(), 0)
    answers |= {
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "is_bf16_supported": card.major >= 8,
        "is_tf32_supported": card.major >= 8,
        "memory_stats": defaultdict(int),
        "is_current_stream_capturing": False,
        "mem_get_info": (card.total_memory, card.total_memory),
        "memory_summary": "",
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [torch.get_rng_state()],
        "current_stream": _Stream(),
        "default_stream": _Stream(),
    }
    for name, answer in answers.items():
        for owner in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(owner, name):
                patches.put(owner, name, _always(answer))

    class SideStream(_Stream):
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()
            if is_users(sys._getframe(1).f_code.co_filename):
                on_stream()

    for name in ("Stream", "Event", "stream", "device"):
        patches.put(torch.cuda, name, SideStream if name == "Stream" else _Stream)
    for name in ("FloatTensor", "HalfTensor", "BFloat16Tensor", "LongTensor", "IntTensor", "BoolTensor"):
        patches.put(torch.cuda, name, getattr(torch, name))
    for name in ("range_push", "range_pop", "mark"):
        patches.put(torch.cuda.nvtx, name, _always(0))
    patches.put(torch.cuda.nvtx, "range", contextlib.contextmanager(lambda *_, **__: (yield)))
    patches.put(torch.Tensor, "record_stream", _always(None))
    patches.put(torch, "Generator", _generator_class())
    _redirect_devices(patches, mode)


def _redirect_devices(patches: Patches, mode: CudaAsCpu) -> None:
    """Cover the calls that name a device where the mode does not see it."""

    def second_argument(original: Callable[..., Any], first: Any, device: Any = "cuda", *args: Any, **kw: Any) -> Any:
        return original(first, str(on_cpu(device)), *args, **kw)

    def load(original: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(file, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)

    def start(original: Callable[..., Any], thread: Any) -> Any:
        run = thread.run

        def run_in_mode() -> None:
            with mode:
                run()

        thread.run = run_in_mode
        return original(thread)

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mode:  # torch takes a mode off while it handles a call, but backward may recompute the script's code
            return original(*args, **kwargs)

    def loader(original: Callable[..., Any], own: Any, *args: Any, **kwargs: Any) -> None:
        original(own, *args, **kwargs)
        own.pin_memory = False

    patches.around(torch.utils._device.DeviceContext, "__init__", second_argument)
    patches.around(torch.amp.GradScaler, "__init__", second_argument)
    patches.around(torch, "load", load)
    patches.around(threading.Thread, "start", start)
    patches.around(torch.autograd, "_engine_run_backward", backward)
    patches.around(torch.utils.data.DataLoader, "__init__", loader)
