"""Triton kernels are neither compiled nor run: each is recorded as one pass over the tensors that it is given."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from traincast_tracers.fake.values import FakeTensors, tensors_in
from traincast_tracers.patches import Patches


def pretend_triton(patches: Patches, fakes: FakeTensors, card: SimpleNamespace) -> None:
    if not importlib.util.find_spec("triton"):
        return
    runtime = importlib.import_module("triton.runtime")
    patches.put(runtime.JITFunction, "run", lambda own, *args, **kwargs: _launch(fakes, own, *args, **kwargs))
    patches.around(runtime.Autotuner, "run", _first_configuration)
    drivers = sys.modules["triton.runtime.driver"].driver
    patches.put(drivers, "active" if "active" in vars(drivers) else "_active", _driver(card))  # by its release


def _launch(fakes: FakeTensors, kernel: Any, *args: Any, warmup: bool = False, **kwargs: Any) -> Any:
    if not warmup:
        described = [getattr(each, "base", each) for each in (*args, *kwargs.values())]  # a TMA descriptor's tensor
        fakes.run_kernel(f"triton::{kernel.fn.__name__}", list(tensors_in(described)))
    return SimpleNamespace(n_regs=32, n_spills=0, metadata=SimpleNamespace(shared=1), _init_handles=lambda: None)


def _first_configuration(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    tuner.configs = tuner.configs[:1]
    return original(tuner, *args, **kwargs)


def _driver(card: SimpleNamespace) -> SimpleNamespace:
    """Return what libraries ask of the driver as they choose a kernel."""
    properties = {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": card.regs_per_multiprocessor,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
        "sm_clock_rate": card.clock_rate,
        "mem_clock_rate": card.memory_clock_rate,
        "mem_bus_width": card.memory_bus_width,
    }
    return SimpleNamespace(
        get_current_target=partial(SimpleNamespace, backend="cuda", arch=10 * card.major + card.minor, warp_size=32),
        get_benchmarker=lambda: None,
        get_current_device=lambda: 0,
        get_current_stream=lambda *_: 0,
        get_active_torch_device=lambda: sys.modules["torch"].device("cuda", 0),
        utils=SimpleNamespace(get_device_properties=lambda *_: properties),
    )
