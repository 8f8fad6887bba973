"""Records one step on fake tensors. Steps, the model and the batch are found just as in a real job."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

from traincast_tracers import output
from traincast_tracers.errors import UsageError, say
from traincast_tracers.fake.calls import Call, alive, pass_memory
from traincast_tracers.fake.fusion import fused
from traincast_tracers.fake.operations import Operations
from traincast_tracers.fake.regions import Regions
from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.groups import describe_groups
from traincast_tracers.inject import requested_fake
from traincast_tracers.model import Model, Parameter
from traincast_tracers.progress import Progress
from traincast_tracers.recorder import Recorder
from traincast_tracers.script import TAKEN_OVER
from traincast_tracers.settings import Settings, Stage

MAX_GRAPH_WARMUP = 5  # steps that a script may run eagerly before it captures one; torch's own recipe takes three
_MEASURED = ("input", "counters", "clock_offset_s", "run", "host", "backend", "notes")  # these say nothing here


class FakeRecorder(Recorder):
    surveys_captures = True

    def __init__(self, settings: Settings, fakes: FakeTensors, regions: Regions, card: SimpleNamespace) -> None:
        super().__init__(settings, {"device": card.name})
        self.recording: dict[str, Any] | None = None
        self._refusal: str | None = None
        self._fakes, self._regions, self._card = fakes, regions, card
        self._passes_shown = Progress(shown=True)
        self._graphs: dict[int, list[Call]] = {}
        self._capture_start = 0
        self._captured_in: int | None = None  # the step in which a graph captured a pass

    def _stages(self) -> list[Stage]:
        return [Stage.IDLE, Stage.SURVEY]  # the first step shows the model, and makes the optimiser's state

    def begin(self, model: Model) -> None:
        if self._captured_in is None or model is not self._model:  # a captured pass will not run again
            super().begin(model)

    def before_backward(self, outputs: Iterable[object]) -> None:
        super().before_backward(outputs)
        if self.stage is Stage.SURVEY:
            self._operations.begin_backward()
        self._passes_shown.say(f"recording: backward pass {sum(self._passes)} of step {self.step + 1}")

    def after_backward(self) -> None:
        if self.stage is Stage.SURVEY:
            self._operations.end_backward()

    def begin_capture(self, cuda_graph: object) -> None:
        super().begin_capture(cuda_graph)
        self._capture_start = len(self._operations.calls) if self.stage is Stage.SURVEY else 0

    def end_capture(self, cuda_graph: object) -> None:
        super().end_capture(cuda_graph)
        if self.stage is Stage.SURVEY:
            self._graphs[id(cuda_graph)] = calls = self._operations.calls[self._capture_start :]
            if calls:
                self._captured_in = self.step

    def replay(self, cuda_graph: object) -> None:
        super().replay(cuda_graph)
        if self.stage is Stage.SURVEY:
            self._operations.calls += self._graphs.get(id(cuda_graph), [])

    def end_step(self, *, steady: bool = True) -> None:
        again = self.stage is Stage.SURVEY and self._is_atypical()
        if again:
            self._plan.append(Stage.SURVEY)
        super().end_step()
        if again:
            if self._captured_in is None:  # the script may end here
                self._groups = describe_groups(self._model)
                self._keep()
            del self._accumulations[1:]
            self.loaders.forget()
            self._observe()

    def _is_atypical(self) -> bool:
        """Scripts often evaluate after their first step, and run a few eagerly before they capture one."""
        if self._operations.evaluated and self.step == 1:
            return True
        if self._regions.graphed.holds(None):  # the graph holds the update too
            return False
        if self._captured_in is None:
            return self._regions.may_capture and self.step < MAX_GRAPH_WARMUP
        return self._captured_in == self.step

    def _observe(self) -> None:
        self._fakes.observer = self._operations = Operations(
            self._fakes, self._model, self._survey.blocks, self._regions
        )

    def _enter(self, stage: Stage) -> None:
        super()._enter(stage)
        if stage is Stage.SURVEY:
            self._observe()
            self._cleanup.callback(setattr, self._fakes, "observer", None)

    def _leave(self, stage: Stage) -> None:
        super()._leave(stage)
        if stage is Stage.SURVEY:
            self._fakes.observer = None
            self._keep()

    def _keep(self) -> None:
        self._refusal = self._work_removed()
        self.recording = self._summary() if self._operations.pass_ends and not self._refusal else None
        self.saved = bool(self.recording)

    def _note_order(self, index: int) -> None:
        super()._note_order(index)
        self._operations.gradient_ready(index, self._survey.accumulators[index].grad)

    def _has_tf32(self) -> bool:
        return bool(self._card.major >= 8)

    def _passes_of(self, calls: int) -> int:
        return min(calls, len(self._operations.pass_ends))

    def _idle(self) -> list[Parameter]:
        ready = {index for call in self._operations.calls for index in call.ready}
        return [each for index, each in enumerate(self._model.parameters) if index not in ready]

    def _work_removed(self) -> str | None:
        """Name the line whose stand-in value may have left weights idle; of several, the one nearest to them."""
        idle, reads = self._idle(), self._fakes.reads
        if not (idle and reads):
            return None
        line = min(reads, key=lambda line: idle[0].owner not in set(reads[line].modules()))
        return (
            f"{line}: the model reads a fake tensor's value, and with the stand-in {_listed(idle)} get no gradient. "
            "Pick experts by topk, max or argmax, which share tokens evenly, or freeze weights that are never trained"
        )

    def _summary(self) -> dict[str, Any]:
        facts = {key: value for key, value in super()._summary().items() if key not in _MEASURED}
        recorded = self._operations.calls + self._operations.after_update
        *passes, update = (fused(recorded[a:b]) for a, b in pairwise([0, *self._operations.pass_ends, len(recorded)]))
        calls = [call for part in (*passes, update) for call in part]
        ready = {index: at for at, call in enumerate(calls) for index in call.ready}
        largest = max(reversed(passes), key=lambda part: max(alive(part)))
        return {
            "facts": facts | {"complete": True, "gradient_order": [index for index in self._order if index in ready]},
            "operations": [call.describe() for call in calls],
            "pass_ends": list(accumulate(map(len, passes))),
            "ready_after": [ready[index] for index in self._order if index in ready],
            "memory": pass_memory(largest, len(facts["blocks"])),
            "update_bytes": max((held.total for held in alive(update)), default=0),
            "notes": list(self._notes()),
        }

    def _notes(self) -> Iterator[str]:
        operations = self._operations
        for line in self._fakes.reads:
            yield f"{line} read a fake tensor's value, and was given a stand-in."
        for line in self._fakes.routers:
            yield f"{line} picks by value, as a router does; tokens are shared evenly among its choices."
        if idle := self._idle():
            yield f"{_listed(idle)} get no gradient in the recorded step."
        if any(call.fusable for call in operations.calls):
            yield "Under torch.compile, neighbouring pointwise operations and reductions are priced as one kernel."
        if operations.collectives:
            listed = ", ".join(f"{count} {name}" for name, count in operations.collectives.items())
            yield f"The script's own collectives are left out: {listed} in a step."
        if operations.evaluated:
            yield "Each step also runs the model in evaluation mode, and that is counted as part of forward."

    def _save(self) -> None:
        """The session writes the recording, as the script or the block ends."""

    def _report(self, why: str) -> None:
        if not (self.recording or self._refusal or why == TAKEN_OVER):
            say(f"warning: {why} after {self.step} of the 2 steps that --fake takes; no trace was written")

    def write(self) -> None:
        """Write the recording, or hand it to the `trace --fake` outside. Raises UsageError if there can be none."""
        if refusal := self._refusal:
            self._refusal = None
            raise UsageError(refusal)
        recording, self.recording = self.recording, None
        if recording and not requested_fake():
            output.write_fake(self._folder, recording)
        elif recording:
            if (self._folder / output.FAKE_FILE).exists():
                say("warning: the command makes several recordings, and --fake keeps only the last")
            try:
                with output.draft_of(self._folder / output.FAKE_FILE) as draft:
                    draft.write_text(output.fake_text(recording))
            except OSError as error:
                raise UsageError(f"the recording cannot be put in TMPDIR: {str(error.strerror).lower()}") from None


def _listed(parameters: list[Parameter]) -> str:
    return f"{sum(each.shape.numel() for each in parameters):,} trainable weights (from {parameters[0].name})"
