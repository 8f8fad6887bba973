"""Finds the model and the steps of a script that knows nothing of the tracer.

A step ends when the optimiser that was the last to make its first update makes another: so a step holds all the
accumulation passes, and one round of a job's several optimisers. A new optimiser starts the recording afresh. A job
with no torch.optim optimiser has a step for each backward pass.
"""

import atexit
import functools
import gc
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from traincast_tracers import graph
from traincast_tracers.errors import say
from traincast_tracers.inject import requested_settings
from traincast_tracers.model import Model, find_model, remember_modules
from traincast_tracers.patches import uncompiled
from traincast_tracers.recorder import Recorder
from traincast_tracers.settings import Stage
from traincast_tracers.stopping import StopVote, stop_job
from traincast_tracers.watch import Watch

MAX_UPDATES = 64  # by one optimiser in a step; past that, the one that ended steps is taken to have retired

TAKEN_OVER = "the script has its own Tracer, which takes over"
armed: list[Callable[[str], None]] = []  # each ends a recording that `traincast trace` started, given a reason


class ScriptWatch(Watch):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._has_optimizer = self._in_update = self._step_due = self._restart_due = self._overflowed = False
        self._trained: dict[int, list[Tensor]] = {}  # for each optimiser, by its first parameter: some are made anew
        self._updates: dict[int, int] = {}
        self._closer: int | None = None
        self._leaves: dict[int, Tensor] = {}
        self._model: Model | None = None
        self._vote: StopVote | None = None
        self._watched: set[Any] = set()  # the step functions that we have put in place

    def install(self) -> None:
        super().install()
        self.recorder.patches.around(Optimizer, "_patch_step_function", self._watch_step)
        self.recorder.patches.around(torch.amp.GradScaler, "step", self._scaled_update, compilable=True)
        self.recorder.patches.around(gc, "freeze", self._freeze)
        self.recorder.on_close(self._forget)

    def _watch_step(self, hook_step: Callable[[Any], None], optimizer: Any) -> None:
        """Wrap torch's own wrapper rather than hook inside it, so that a step's mark encloses the optimiser's."""
        hook_step(optimizer)
        self._has_optimizer, hooked = True, type(optimizer).step
        if hooked in self._watched:
            return

        @uncompiled
        @functools.wraps(hooked)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self._update(hooked, *args, **kwargs) if self.recorder.active else hooked(*args, **kwargs)

        self._watched.add(watched)
        self.recorder.patches.put(type(optimizer), "step", watched)

    def _freeze(self, original: Callable[[], None]) -> None:
        self.recorder.safely(remember_modules)
        original()

    @uncompiled
    def _update(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._overflowed = False
        self.recorder.safely(self._note_overflow, optimizer)
        if self.recorder.stage is Stage.PROFILED and not self._in_update:
            args = tuple(_marked(arg) if callable(arg) else arg for arg in args)
            kwargs |= {"closure": _marked(kwargs["closure"])} if callable(kwargs.get("closure")) else {}
        return self._outermost(optimizer, functools.partial(original, optimizer, *args, **kwargs))

    def _note_overflow(self, optimizer: Any) -> None:
        """The scaler always calls a fused optimiser, and hands it a flag. Reading that waits for the device."""
        if self.recorder.warming_up and isinstance(found := getattr(optimizer, "found_inf", None), Tensor):
            self._overflowed = bool(found.item())

    @uncompiled
    def _scaled_update(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
        """A step whose gradients overflowed is still a step, though the scaler skips its update."""
        self._overflowed = True  # until the optimiser runs
        return self._outermost(optimizer, functools.partial(original, scaler, optimizer, *args, **kw))

    @uncompiled
    def _outermost(self, optimizer: Any, update: Callable[[], Any]) -> Any:
        if self._in_update:
            self.recorder.safely(self._note_inner, optimizer)
            return update()
        self._in_update = True
        try:
            result = update()
        finally:
            self._in_update = False
        self.recorder.safely(self._after_update, optimizer)
        return result

    def _note_inner(self, optimizer: Any) -> None:
        """An optimiser that only steps others, as torchtitan's does, holds none of their state."""
        self.recorder.optimizers[-id(_first_weight(optimizer))] = optimizer

    def _after_update(self, optimizer: Any) -> None:
        if (first := _first_weight(optimizer)) is None:
            return
        key = id(first)
        self.recorder.after_update(optimizer, key)
        self._updates[key] = self._updates.get(key, 0) + 1
        if key not in self._trained or self._updates[key] > MAX_UPDATES:
            self._trained[key] = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            self._closer, self._restart_due = key, True
        self._step_due |= key == self._closer
        if not self.in_backward:  # an optimiser that runs in a gradient hook ends its step with the pass
            self._end_step_if_due()

    def before_backward(self, outputs: list[object]) -> None:
        if not self.recorder.begun:
            weights = {key: leaf for key, leaf in self._leaves.items() if isinstance(leaf, torch.nn.Parameter)}
            self._leaves = {id(leaf): leaf for leaf in graph.leaves(graph.nodes(outputs))} | weights
        super().before_backward(outputs)

    def after_backward(self) -> None:
        super().after_backward()
        if not self._has_optimizer and self._leaves:
            self._step_due, self._restart_due = True, not self.recorder.begun
        self._end_step_if_due()

    def begin_capture(self, cuda_graph: object) -> None:
        if self.recorder.surveys_captures and self._leaves and not self.recorder.begun:
            self._model = self._find_model()
            self.recorder.begin(self._model)
            self.recorder.end_step()
        super().begin_capture(cuda_graph)

    def _end_step_if_due(self) -> None:
        if not self._step_due:
            return
        if self._restart_due and not self.recorder.complete:
            self._model = self._find_model()
            self.recorder.begin(self._model)
        self._step_due = self._restart_due = False
        self._updates.clear()
        self.recorder.end_step(steady=not self._overflowed)
        if self.recorder.complete and self.recorder.settings.stop:
            self._stop_if_agreed()

    def _stop_if_agreed(self) -> None:
        place = self.recorder.place
        self._vote = self._vote or StopVote(place.store, place.rank, place.size)
        if (agreed := self._vote.after(self.recorder.step)) is not None:
            self.recorder.close()
            if agreed:
                stop_job()
            say("warning: another rank could not finish its trace, so the job is not stopped")

    def _find_model(self) -> Model:
        trained = [tensor for tensors in self._trained.values() for tensor in tensors]
        if self._model and {id(each.tensor) for each in self._model.parameters}.issuperset(map(id, trained)):
            return self._model
        model = find_model(trained)
        if model.roots:
            return model
        # The optimiser holds master copies of the weights, or there is none: go by what backward reached.
        leaves = list(self._leaves.values())
        reached = find_model([leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] or leaves)
        return reached if reached.roots or not trained else model

    def _forget(self) -> None:
        self._trained, self._leaves, self._model = {}, {}, None


def _first_weight(optimizer: Any) -> Tensor | None:
    return next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)


def _marked(closure: Callable[..., Any]) -> Callable[..., Any]:
    """Lightning and L-BFGS run forward and backward inside the optimiser's step; the mark tells them from it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with record_function("traincast::closure"):
            return closure(*args, **kwargs)

    return run


def arm() -> None:
    """Start watching this process. It stays silent unless it trains."""
    recorder = Recorder(requested_settings())
    armed.append(recorder.close)
    ScriptWatch(recorder).install()
    os.register_at_fork(after_in_child=recorder.adopt_fork)
    atexit.register(lambda: recorder.close() if recorder.begun else None)


def stand_down() -> None:
    """Give way to a script that uses the context manager itself."""
    while armed:
        armed.pop()(TAKEN_OVER)
