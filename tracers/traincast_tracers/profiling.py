"""Drives torch.profiler over the recorded steps, and saves them if the process is told to end meanwhile."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from traincast_tracers.output import STEP_MARK
from traincast_tracers.patches import Patches
from traincast_tracers.sigterm import SigtermGuard


class Profile:
    def __init__(self, device: torch.device, save: Callable[[], None]) -> None:
        self.finished_steps = 0
        self.open_step: int | None = None
        self._save = save
        self._mark: Any = None
        self._device = device
        self._started = False
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        with self._on_device():
            self._profiler.prepare_trace()
        self._patches = Patches()
        self._patches.around(os, "_exit", self._exit)
        self._sigterm = SigtermGuard(save)

    def begin_step(self, number: int) -> None:
        if not self._started:
            self._profiler.start_trace()
            self._started = True
        self._mark, self.open_step = record_function(f"{STEP_MARK}{number}"), number
        self._mark.__enter__()

    def end_step(self) -> None:
        if self.open_step is not None:
            self._mark.__exit__(None, None, None)
            self.open_step = None
            self.finished_steps += 1

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stop profiling; the block saves the result."""
        with self._sigterm.last_save():
            self._patches.undo()
            if self.open_step is not None:
                self._mark.__exit__(None, None, None)
            with self._on_device():  # stopping waits for the current device
                if not self._started:  # a prepared profiler is released only by running it
                    self._profiler.start_trace()
                self._profiler.stop_trace()
            yield

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    def export(self, path: str) -> None:
        self._profiler.export_chrome_trace(path)

    def _exit(self, original: Callable[[int], None], status: int) -> None:
        try:
            self._save()
        finally:
            original(status)
