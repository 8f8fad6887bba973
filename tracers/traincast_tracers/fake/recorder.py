"""Records one step on fake tensors. Steps, the model and the batch are found just as in a real job."""

from collections.abc import Iterable
from typing import Any

from traincast_tracers import output
from traincast_tracers.errors import UsageError, say
from traincast_tracers.fake.operations import Operations
from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.inject import requested_fake
from traincast_tracers.progress import Progress
from traincast_tracers.recorder import Recorder
from traincast_tracers.settings import Settings, Stage

_MEASURED = ("input", "counters", "clock_offset_s", "run", "host", "backend", "device")  # these say nothing here


class FakeRecorder(Recorder):
    def __init__(self, settings: Settings, fakes: FakeTensors) -> None:
        super().__init__(settings)
        self.notes: list[str] = []
        self.recording: dict[str, Any] | None = None
        self._fakes = fakes
        self._passes_shown = Progress(shown=True)

    def _stages(self) -> list[Stage]:
        return [Stage.IDLE, Stage.SURVEY]  # the first step shows the model, and makes the optimiser's state

    def before_backward(self, outputs: Iterable[object]) -> None:
        super().before_backward(outputs)
        self._passes_shown.say(f"recording: backward pass {sum(self._passes)} of step {self.step + 1}")

    def after_backward(self) -> None:
        if self.stage is Stage.SURVEY:
            self._operations.end_pass()

    def end_step(self, *, steady: bool = True) -> None:
        if self.stage is Stage.SURVEY and self._operations.evaluated and self.step == 1:
            self._plan += self._stages()  # scripts often evaluate after their first step, and then only now and then
        super().end_step()

    def _enter(self, stage: Stage) -> None:
        super()._enter(stage)
        if stage is Stage.SURVEY:
            self._operations = Operations(self._fakes, self._model, self._survey.blocks)
            self._fakes.observer = self._operations.record
            self._cleanup.callback(setattr, self._fakes, "observer", None)

    def _leave(self, stage: Stage) -> None:
        super()._leave(stage)
        if stage is Stage.SURVEY:
            self._fakes.observer = None
            self.recording, self.saved = self._summary(), True

    def _note_order(self, index: int) -> None:
        super()._note_order(index)
        self._operations.ready_after[index] = len(self._operations.rows) - 1

    def _has_tf32(self) -> bool:
        return True

    def _summary(self) -> dict[str, Any]:
        facts = {key: value for key, value in super()._summary().items() if key not in _MEASURED}
        operations = self._operations
        notes = [f"{line} read a fake tensor's value, and was given a stand-in." for line in self._fakes.reads]
        if operations.collectives:
            listed = ", ".join(f"{count} {name}" for name, count in operations.collectives.items())
            notes.append(f"The script's own collectives are left out: {listed} in a step.")
        if operations.evaluated:
            notes.append("Each step also runs the model in evaluation mode, and that is counted as part of forward.")
        return {
            "facts": facts | {"complete": True},
            "operations": operations.rows,
            "pass_ends": operations.pass_ends,
            "ready_after": [operations.ready_after[index] for index in self._order],
            "notes": self.notes + notes,
        }

    def _save(self) -> None:
        """The session writes the recording, as the script or the block ends."""

    def _report(self, why: str) -> None:
        if not self.recording:
            say(f"warning: {why} after {self.step} of the 2 steps that --fake takes; no trace was written")

    def write(self) -> None:
        """Write the recording, or hand it to the `trace --fake` outside. Raises UsageError if that fails."""
        recording, self.recording = self.recording, None
        if recording and not requested_fake():
            output.write_fake(self._folder, recording)
        elif recording:
            try:
                with output.draft_of(self._folder / output.FAKE_FILE) as draft:
                    draft.write_text(output.fake_text(recording))
            except OSError as error:
                raise UsageError(f"the recording cannot be put in TMPDIR: {str(error.strerror).lower()}") from None
