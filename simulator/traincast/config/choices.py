"""The words that settings choose from, and what resolving a job must know about each."""

from typing import Literal, NamedTuple, get_args

from traincast.errors import InputError, suggest

Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8"]
StrategyName = Literal["ddp", "horovod", "parameter-server", "byteps", "fsdp", "local-sgd"]
LibraryName = Literal["nccl", "gloo", "mpi", "ideal"]
AlgorithmName = Literal["auto", "ring", "tree", "hierarchical", "halving-doubling", "nvls", "sharp", "pat"]
ProtocolName = Literal["auto", "ll", "ll128", "simple"]
AttentionKernel = Literal["standard", "flash", "flash-2", "flash-3", "cudnn", "triton"]
ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zb-1p", "zb-2p", "zb-v"]


class ScheduleRule(NamedTuple):
    virtual_stages: int = 1  # by default
    any_virtual_stages: bool = False
    splits_backward: bool = False  # `backward` gives only the input's gradient, and a later pass the weights'


SCHEDULE_RULES: dict[ScheduleName, ScheduleRule] = {
    "gpipe": ScheduleRule(),
    "1f1b": ScheduleRule(),
    "interleaved": ScheduleRule(2, any_virtual_stages=True),
    "zb-1p": ScheduleRule(any_virtual_stages=True, splits_backward=True),
    "zb-2p": ScheduleRule(splits_backward=True),
    "zb-v": ScheduleRule(2, splits_backward=True),
}

_PRECISIONS: dict[str, Precision] = {
    **{name: name for name in get_args(Precision)},
    "amp": "fp16",
    "half": "fp16",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8": "fp8",
}


def parse_precision(text: object) -> Precision:
    """Return the precision that `text` names; `amp` is fp16. Raises InputError."""
    if (word := str(text).strip().lower()) not in _PRECISIONS:
        raise InputError(f'"{text}" is not a precision; {suggest(str(text), [*get_args(Precision), "amp"])}')
    return _PRECISIONS[word]
