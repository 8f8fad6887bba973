"""Puts the parts of a fake run in place, for a whole script or for a block of one."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

from traincast_tracers.errors import UsageError, describe, say
from traincast_tracers.fake.callers import running_line
from traincast_tracers.fake.card import properties_of
from traincast_tracers.fake.cuda import CudaAsCpu, pretend_gpu
from traincast_tracers.fake.distributed import pretend_group
from traincast_tracers.fake.downloads import needs_network
from traincast_tracers.fake.kernels import choose_as_on_gpu
from traincast_tracers.fake.recorder import FakeRecorder
from traincast_tracers.fake.regions import Regions
from traincast_tracers.fake.saving import Saves
from traincast_tracers.fake.triton_kernels import pretend_triton
from traincast_tracers.fake.values import FakeTensors, NeedsValues
from traincast_tracers.inject import requested_settings
from traincast_tracers.patches import Patches
from traincast_tracers.script import ScriptWatch, armed
from traincast_tracers.settings import Settings

_OTHER_WAY = "use the context manager traincast_tracers.FakeTracer, which needs only the model and one batch"


class Session:
    def __init__(self, settings: Settings) -> None:
        self.fakes, self._regions, self._card = FakeTensors(), Regions(), properties_of(settings.gpu)
        self.recorder = FakeRecorder(settings, self.fakes, self._regions, self._card)
        self._saves = Saves(self.fakes, walled=settings.walled, may_end=self._may_end)
        self._stack = contextlib.ExitStack()

    def start(self) -> None:
        patches, mode = Patches(), CudaAsCpu(self.fakes)
        self._stack.callback(patches.undo)
        self._saves.install(patches)
        self.fakes.install(patches)
        pretend_gpu(patches, mode, self._card, self._regions.expect_capture)
        pretend_triton(patches, self.fakes, self._card)
        choose_as_on_gpu(patches, self.fakes, self._stack)
        pretend_group(patches, self.fakes)
        self._regions.install(patches)
        ScriptWatch(self.recorder).install()
        self._stack.enter_context(mode)
        self._stack.enter_context(self.fakes)

    def _may_end(self) -> bool:
        """Tell whether this is a FakeTracer's block that has nothing left to record."""
        return bool(self.recorder.recording) and not self.recorder.settings.stop

    def _finish(self, why: str) -> None:
        """Write the recording."""
        if self.recorder.begun:
            self.recorder.close(why)
        self.recorder.write()

    def at_exit(self) -> None:
        try:
            self._finish("the job ended")
        except UsageError as error:
            say(str(error))
            os._exit(2)

    def close(self, why: str) -> None:
        try:
            self.recorder.close(why)
            self._stack.close()
        finally:
            self._finish(why)


def arm() -> None:
    """Run the rest of this process on fake tensors."""
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # or transformers' threads would load all weights at once
    session = Session(requested_settings())
    armed.append(session.close)
    session.start()
    os.register_at_fork(after_in_child=session.recorder.adopt_fork)
    atexit.register(session.at_exit)

    def exit_at_once(original: Callable[[int], None], status: int) -> None:
        try:
            session.at_exit()
        finally:
            original(status)

    Patches().around(os, "_exit", exit_at_once)
    report = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, NeedsValues):
            say(f"{error}; fake tensors hold no data. If the line is outside the model, {_OTHER_WAY}")
            session.recorder.active = False
            sys.stdout.flush()
            os._exit(2)
        report(kind, error, trace)
        if isinstance(error, Exception) and not session.recorder.recording and not needs_network(error):
            line = running_line(reversed(list(traceback.walk_tb(trace))))
            say(f"{line}: the script failed on fake tensors ({describe(error)}); {_OTHER_WAY}")

    sys.excepthook = explain
