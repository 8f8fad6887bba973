"""Records one rank: it is told where steps end, and takes each through its stage of the plan.

It reads the job and changes no tensor, random state or collective. A fault of its own ends the recording with a
warning and leaves the job running.
"""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from traincast_tracers import output
from traincast_tracers.blocks import BlockMarks, mark
from traincast_tracers.counters import COARSE_S, FINE_S, Sampler
from traincast_tracers.errors import describe, say, say_once
from traincast_tracers.groups import describe_groups
from traincast_tracers.loaders import Loaders
from traincast_tracers.model import Model
from traincast_tracers.patches import Patches
from traincast_tracers.place import Place
from traincast_tracers.profiling import Profile
from traincast_tracers.progress import Progress
from traincast_tracers.settings import Settings, Stage
from traincast_tracers.survey import Survey
from traincast_tracers.timing import Stopwatch

MAX_HELD_STEPS = 32  # a loss scaler halves its scale at each overflow, usually from 2**16

_GRAPHED = "The passes run from a CUDA graph, which hides their blocks and when each gradient is ready."
_UNSEEN = "No backward pass was seen in the recorded steps, so their batch and accumulation are not known."


class Recorder:
    surveys_captures = False  # whether a CUDA graph's capture is the last chance to see what a step does

    def __init__(self, settings: Settings, known: dict[str, Any] | None = None) -> None:
        """`known` holds keys of the summary that the caller knows better than the recorder can see them."""
        self.settings = settings
        self.patches = Patches()  # all undone when the recording ends
        self.loaders = Loaders()
        self.optimizers: dict[int, Any] = {}
        self.stage = Stage.IDLE
        self.step = 0  # the one that is running
        self.active = True
        self.saved = self.complete = False
        self.profiler_taken = False  # torch allows one at a time
        self._waited = False
        self._known = known or {}
        self._folder = Path(settings.output).absolute()
        self._has_written = False
        self._pid = os.getpid()
        self._plan: list[Stage] = []
        self._cleanup = contextlib.ExitStack()  # of the present attempt
        self._on_close = contextlib.ExitStack()
        self._hooks: list[Any] = []
        self._order: dict[int, None] = {}
        self._passes = [0]  # backward passes before each update of the running step
        self._accumulations: list[int] = []  # of each step, as backward calls; 0 where none was seen
        self._before_capture = 0
        self._in_graphs: dict[int, int] = {}  # the backward calls that each CUDA graph holds
        self._replayed = False
        self._synced = [0]  # backward passes that exchanged gradients, in each step
        self._marks: BlockMarks | None = None
        self._profile: Profile | None = None

    @property
    def listening(self) -> bool:
        """False once the recording has ended, and in a forked worker."""
        return self.active and os.getpid() == self._pid

    @property
    def begun(self) -> bool:
        return bool(self._plan)

    @property
    def warming_up(self) -> bool:
        return {*self._plan[: self.step + 1]} <= {Stage.IDLE, Stage.SURVEY}

    @property
    def profiling(self) -> bool:
        return self._profile is not None

    def adopt_fork(self) -> None:
        """A process forked before any training may be a rank; one forked later is a worker."""
        if not self.begun:
            self._pid = os.getpid()

    def on_close(self, action: Callable[[], None]) -> None:
        self._on_close.callback(action)

    @torch._disable_dynamo
    def safely(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` from within the job: a fault in it ends the recording, not the job."""
        if self.listening:
            try:
                action(*args)
            except Exception as error:
                self.close(f"tracing failed ({describe(error)}) and the job goes on")

    def begin(self, model: Model) -> None:
        """Take the running step as the first, for this model. A later call drops what was recorded before it."""
        if not model.parameters:
            raise ValueError("the model has no trainable parameters")
        if profile := self._profile:
            self._profile = None
            with profile.stopped():
                pass
        self.saved = False
        self._cleanup.close()
        self._cleanup.callback(self._unhook)
        self._device, self._wrapper = model.device, model.wrapper()
        self.place = Place(self._device)
        self._model, self._plan = model, self._stages()
        self.step, self.stage = 0, Stage.IDLE
        self.stopwatch = Stopwatch(self._device)
        self._order.clear()
        self._accumulations.clear()
        self._synced = [0]
        self._progress = Progress(shown=self.place.rank == 0)
        self.loaders.forget()
        self._sampler = Sampler(self._device)
        self._cleanup.callback(self._sampler.stop)

    def _stages(self) -> list[Stage]:
        return self.settings.plan(on_gpu=self._device.type == "cuda")

    def before_backward(self, outputs: Iterable[object]) -> None:
        self._passes[-1] += 1
        if self.begun:
            self._synced[-1] += self._wrapper.syncs()
        if self.stage is Stage.SURVEY:
            self._survey.before_backward(outputs)
            self._hook_gradients(self._note_order)  # only now: FSDP shows its whole parameters during forward

    def after_backward(self) -> None:
        """Called once the outermost backward pass has returned."""

    def begin_capture(self, _cuda_graph: object) -> None:
        self._before_capture = self._passes[-1]

    def end_capture(self, cuda_graph: object) -> None:
        """What is captured runs only when the graph is replayed."""
        calls = self._in_graphs[id(cuda_graph)] = max(0, self._passes[-1] - self._before_capture)
        self._passes[-1] -= calls

    def replay(self, cuda_graph: object) -> None:
        calls = self._in_graphs.get(id(cuda_graph), 0)
        self._passes[-1] += calls
        self._replayed |= calls > 0

    def after_update(self, optimizer: Any, key: int | None = None) -> None:
        self.optimizers[key or id(optimizer)] = optimizer
        self._passes.append(0)

    def end_step(self, *, steady: bool = True) -> None:
        """A step that is not `steady` lengthens the warm-up."""
        if self.complete:  # and waiting for the other ranks, to stop with them
            self.step += 1
            return
        left = self.stage
        if self._profile:
            self._profile.end_step()
        self._accumulations.append(min((passes for passes in self._passes if passes), default=0))
        self._passes = [0]
        self._synced.append(0)
        held = not steady and self.warming_up and self.settings.warmup - 1 <= self.step < MAX_HELD_STEPS
        if held or self._must_wait_for_profiler():
            self._plan.insert(self.step + 1, Stage.IDLE)
        self.step += 1
        self.stage = self._plan[self.step] if self.step < len(self._plan) else Stage.IDLE
        if left is Stage.TIMED:
            self.stopwatch.lap(again=self.stage is Stage.TIMED)
        if self.stage is not left:
            self._leave(left)
            self._enter(self.stage)
        if self._profile and self.stage is Stage.PROFILED:
            self._profile.begin_step(self.step)
        if self.step == len(self._plan):
            self.complete = True
            self._finish()
        else:
            self._progress.show(self.step, len(self._plan))

    def _finish(self) -> None:
        if self.settings.stop:
            self._cleanup.close()
            self._save()
        else:
            self.close()

    def _must_wait_for_profiler(self) -> bool:
        needed = self._plan[self.step + 1 : self.step + 2] == [Stage.PRIME]
        busy = needed and (self.profiler_taken or torch.autograd._profiler_enabled())
        if busy and not self._waited:
            say("the job is running a profiler of its own; recording waits until that stops")
            self._waited = True
            self.place.fall_behind()
        return busy

    def _unhook(self) -> None:
        self._hook_gradients(None)
        if self._marks:
            self._marks.remove()

    def _leave(self, stage: Stage) -> None:
        self._unhook()
        if stage is Stage.SURVEY:
            self._survey.close()
            self._groups = describe_groups(self._model)
        elif stage is Stage.PROFILED:
            self._sampler.set_interval(COARSE_S)
            self.place.meet_peers()
            self._save()

    def _enter(self, stage: Stage) -> None:
        if stage is Stage.SURVEY:
            self._survey = Survey(self._model, self.loaders, self.safely)
            self._cleanup.callback(self._survey.close)
        elif stage is Stage.TIMED:
            self._hook_gradients(lambda _index: self.stopwatch.gradient_ready(), list(self._order)[-1:])
            self.stopwatch.lap(again=True)
        elif stage is Stage.PRIME:
            self._sampler.set_interval(FINE_S)
            self._profile = Profile(self._device, partial(self.close, "the job was ended"))
        elif stage is Stage.PROFILED:
            self._hook_gradients(lambda index: mark(f"traincast::gradient#{index}"))
            if self._survey.blocks.known:
                self._marks = BlockMarks(self._survey.blocks.layers, self.safely)

    def _hook_gradients(self, hook: Callable[[int], None] | None, only: list[int] | None = None) -> None:
        while self._hooks:
            self._hooks.pop()[0].remove()
        if hook:
            plain = self._device.type == "cpu" and self._wrapper.name is None
            for index, tensor in enumerate(self._survey.accumulators):
                if tensor.requires_grad and tensor.is_leaf and (not only or index in only):
                    on_node = plain and tensor.shape == self._survey.leaf_shapes.get(id(tensor))
                    self._hooks.append(_after_gradient(tensor, partial(self.safely, hook, index), on_node=on_node))

    def _note_order(self, index: int) -> None:
        self._survey.gradient_ready(index)
        self._order.pop(index, None)  # a gradient is ready after the last pass that adds to it
        self._order[index] = None

    def close(self, why: str = "the job ended") -> None:
        """End the recording, keep the whole steps that it holds, and leave the job as it was."""
        if not self.listening:
            return
        self.active, self.stage = False, Stage.IDLE
        for action in (self.patches.undo, self._cleanup.close, self._on_close.close, self._save):
            try:
                action()
            except Exception as error:
                self.complete, why = False, f"saving the trace failed ({describe(error)})"
        self.optimizers.clear()
        if self.begun and not self.complete:
            self.place.give_up()
        self._report(why)
        for name in ("_model", "_survey", "_wrapper"):  # the job may want that memory back
            vars(self).pop(name, None)

    def _report(self, why: str) -> None:
        if self.complete and self.place.rank == 0:
            say(f"recorded {self.settings.steps} steps in {self.settings.output}")
        elif not self.complete and self.begun:
            kept = f"{self.settings.output} holds the steps so far" if self.saved else "no trace was written"
            progress = f"{self.step} of the {len(self._plan)} steps that tracing takes"
            say(f"warning: {why} after {progress} (see --warmup, --steps and --timed-steps); {kept}")
        elif not self.complete:
            say(f"warning: {why} before the first step was recorded; no trace was written to {self.settings.output}")

    def _save(self) -> None:
        profile, self._profile = self._profile, None
        with profile.stopped() if profile else contextlib.nullcontext():
            if profile and profile.finished_steps:
                self._write_trace(profile)
            if self.saved:
                output.write_summary(self._folder, summary := self._summary())
                for note in summary["notes"] if self.place.rank == 0 else ():
                    say_once(f"note: {note}")

    def _write_trace(self, profile: Profile) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._has_written:
            size = self.place.size if self.place.sure_of_size else None
            output.keep_earlier_trace(self._folder, self.place.rank, size)
            self._has_written = True
        options: dict[str, Any] = {"unfinished": profile.open_step, "anonymize": self.settings.anonymize}
        has_kernels = output.write_trace(self._folder, self.place.rank, profile.export, **options)
        self.saved = True
        if self._device.type == "cuda" and not has_kernels:
            say("warning: the profiler saw no GPU kernel; CUPTI is missing, not permitted, or in use by another tool")

    def _passes_of(self, calls: int) -> int:
        """Return the passes that so many backward calls make."""
        survey, surveyed = self._survey, self._accumulations[self._plan.index(Stage.SURVEY)]
        return calls * survey.passes // surveyed if 0 < survey.passes < surveyed <= survey.calls else calls

    def _summary(self) -> dict[str, Any]:
        steps = len(self._accumulations) - 1
        calls, survey = statistics.median_low(self._accumulations[1:]), self._survey
        accumulation = max(1, self._passes_of(calls))
        synced = max(1, self._passes_of(statistics.median_low(self._synced[1:-1])))
        loaded, pipeline = self.loaders.describe(steps)
        shape = self._survey.input_shape
        seen = shape[0] * accumulation if shape and calls else None
        if seen and loaded == seen * self.place.size:  # the loader reads all ranks' samples, as Accelerate's may
            loaded = seen
        summary = self.place.describe() | self._model.describe(self.optimizers.values()) | self.stopwatch.describe()
        summary |= self._survey.describe(tf32=self._has_tf32()) | {
            "batch": self.settings.batch or loaded or seen or None,
            "accumulation": accumulation,
            "synced_passes": synced if self._wrapper.name else None,
            "groups": self._groups,
            "gradient_order": list(self._order),
            "input": pipeline,
            "counters": self._sampler.describe(),
            "complete": self.complete and calls > 0,
            "notes": [*survey.notes, *([_UNSEEN] if not calls else [_GRAPHED] if self._replayed else [])],
        }
        summary |= self._known | ({"model": self.settings.name} if self.settings.name else {})
        return summary | ({"host": None} if self.settings.anonymize else {})

    def _has_tf32(self) -> bool:
        nvidia = self._device.type == "cuda" and not torch.version.hip
        return nvidia and torch.cuda.get_device_capability(self._device)[0] >= 8


def _after_gradient(tensor: Tensor, action: Callable[[], None], *, on_node: bool) -> tuple[Any, object]:
    """Run `action` whenever the tensor's gradient has been accumulated. Return a handle, and what must be kept alive.

    A tensor's hook, once removed, still costs each later step an empty call; a hook on its autograd node goes with
    the node. But DDP's and FSDP's own hooks would run before that one, and on a GPU a kept node fixes a stream.
    A node also fixes the tensor's shape, which a job that offloads or partitions weights changes between passes.
    """
    if not on_node:
        return tensor.register_post_accumulate_grad_hook(lambda _tensor: action()), tensor
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    return node.register_hook(lambda _inputs, _outputs: action()), node
