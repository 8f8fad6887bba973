"""What DeepSpeed needs on fake tensors: its fused Adam without a compiler, and its own copies kept out of the step."""

import re
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

from traincast_tracers.fake.callers import is_torchs
from traincast_tracers.fake.values import FakeTensors, tensors_in
from traincast_tracers.patches import Patches

_ENGINE = re.compile(r"/deepspeed/(runtime|comm|utils)/(?!zero/linear|activation_checkpointing)")


def pretend_builders(patches: Patches, fakes: FakeTensors) -> None:
    """Call once the script has imported DeepSpeed, if it does."""

    def adam(_chunk: int, _flag: Any, lists: list[Any], *_: Any) -> None:
        fakes.run_kernel("deepspeed::fused_adam", tensors_in(lists), written=tensors_in(lists[1:]))

    def load(_original: Callable[..., Any], *_: Any, **__: Any) -> SimpleNamespace:
        return SimpleNamespace(multi_tensor_adam=adam)

    if builders := sys.modules.get("deepspeed.ops.op_builder"):
        patches.around(builders.FusedAdamBuilder, "load", load)


def is_engines_work() -> bool:
    """Tell whether the running operation was asked for by DeepSpeed's engine, and not by the model or by autograd."""
    frame: FrameType | None = sys._getframe(1) if "deepspeed" in sys.modules else None
    while frame and (is_torchs(file := frame.f_code.co_filename) or file.endswith("typing_extensions.py")):
        if frame.f_code.co_name == "_engine_run_backward":
            return False
        frame = frame.f_back
    return frame is not None and _is_engine(frame.f_code.co_filename)


@cache
def _is_engine(file: str) -> bool:
    return bool(_ENGINE.search(file))
