"""What to record, and the order of the steps that it takes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from traincast_tracers.errors import UsageError

MIN_WARMUP = 2  # the first step shows the model, and DDP rebuilds its buckets in the second
MAX_STEPS = 10_000


class Stage(Enum):
    IDLE = auto()
    SURVEY = auto()  # hooks learn the batch, precision, activations and gradient order
    TIMED = auto()
    PRIME = auto()  # the profiler is set up but does not record, and the ranks fall back into step
    PROFILED = auto()


@dataclass(frozen=True)
class Settings:
    output: str
    steps: int = 5
    warmup: int = 3
    timed_steps: int | None = None  # twice `steps` unless given
    batch: int | None = None  # overrides what is seen
    name: str | None = None
    anonymize: bool = False
    stop: bool = False
    fake: bool = False
    walled: bool = False  # whatever the process writes is thrown away
    offline: bool = False
    gpu: dict[str, Any] | None = None  # the fake GPU's data sheet

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("warmup", MIN_WARMUP), ("timed_steps", 0), ("batch", 1)):
            value, most = getattr(self, name), 2**31 if name == "batch" else MAX_STEPS
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                flag = "--" + name.replace("_", "-")
                raise UsageError(f"{flag}: must be a whole number from {least} to {most:,}; got {value}")

    def plan(self, *, on_gpu: bool) -> list[Stage]:
        """Return the stage of each step.

        CUDA's profiling library slows launches even after it stops, so a GPU job is timed first. A CPU job is
        profiled first, so that a short one still leaves a trace; two steps then absorb the pause for writing it.
        """
        warmup = [Stage.IDLE, Stage.SURVEY] + [Stage.IDLE] * (self.warmup - MIN_WARMUP)
        timed = [Stage.TIMED] * (2 * self.steps if self.timed_steps is None else self.timed_steps)
        profiled = [Stage.PRIME] + [Stage.PROFILED] * self.steps
        if on_gpu or not timed:
            return warmup + timed + profiled
        return warmup + profiled + [Stage.IDLE] * 2 + timed
