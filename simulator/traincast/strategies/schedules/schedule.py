"""What a pipeline schedule is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

PassKind = Literal["forward", "backward", "weights"]


class Pass(NamedTuple):
    """One micro-batch through one chunk of the model. Chunks count through the whole model, in forward's order."""

    kind: PassKind
    chunk: int
    microbatch: int


class Pipeline(NamedTuple):
    stages: int
    virtual_stages: int
    microbatches: int


def round_robin(chunk: int, stages: int) -> int:
    return chunk % stages


@dataclass(frozen=True)
class Schedule:
    passes: Callable[[Pipeline, int], list[Pass]]  # of a stage; raises InputError for a pipeline that it cannot run
    stage_of: Callable[[int, int], int] = round_robin  # a chunk's stage, given the number of stages
    flushes: bool = True  # all stages finish a step before any starts the next
    in_two_phases: bool = False  # all forward passes come before any backward pass
