"""A logged run beside what was expected of it: its step, its memory, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any, Literal

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.launch.read.trainer import TRAINERS
from traincast.network.load import overridden
from traincast.predict.case import TOPOLOGY_KEYS, Case, case_of
from traincast.runs.job_files import JobFiles
from traincast.runs.log_steps import LoggedRun
from traincast.strategies.build import memory_of
from traincast.studies.check.causes import Cause, slow_causes
from traincast.studies.check.changes import Improvement, best_changes
from traincast.studies.check.inferred import batch_by_clock, recompute_by_memory, sequence_by_tokens
from traincast.studies.from_files import Asked, with_files
from traincast.uncertainty.verdict import Verdict, check_possible, judge, likely_slip

# A run is not believed if it is this many times as fast as the fast end of the interval.
MOST_TIMES_FASTER = 1.25

Health = Literal["healthy", "slow", "implausible"]


@dataclass(frozen=True)
class CheckedRun:
    asked: Asked
    case: Case
    run: LoggedRun
    steps: list[tuple[int, float, bool]]  # each logged step's number and seconds, and whether it was counted
    verdict: Verdict
    health: Health
    impossible: str  # why no hardware of this kind could have run so fast
    causes: list[Cause]
    changes: list[Improvement]

    @property
    def has_options(self) -> bool:
        """Whether the files hold the job's options, and not only its steps."""
        return not {"sequence", "batch"}.isdisjoint(self.asked.read)

    @property
    def expected_memory_bytes(self) -> float:
        return memory_of(self.verdict.job).total

    @property
    def expected_reserved_bytes(self) -> float:
        memory = memory_of(self.verdict.job)
        return memory.device - memory.outside

    def figures(self) -> dict[str, Any]:
        """Return the keys of `check --json`."""
        verdict, job = self.verdict, self.asked.files.job if self.asked.files else None
        return {
            "measured_step_s": verdict.measured_s,
            "expected_step_s": verdict.expected_s,
            "low_step_s": verdict.low_s,
            "high_step_s": verdict.high_s,
            "verdict": self.health,
            "causes": [cause.figures() for cause in self.causes],
            "changes": [{"settings": change.settings, "gain": change.gain} for change in self.changes],
            "measured_memory_bytes": self.run.memory.get("allocated"),
            "measured_reserved_bytes": self.run.memory.get("reserved"),
            "expected_memory_bytes": round(self.expected_memory_bytes),
            "model": self.asked.workload[0],
            "devices": self.case.devices,
            "settings": self.asked.values.data,
            "unmodelled": list(dict.fromkeys(job.unmodelled)) if job else [],
        }


def check_run(log: Path, topology: Document, model: str | None, paths: Sequence[Path], values: Document) -> CheckedRun:
    """`values` win over the files. Raises InputError if the log times no step, or something essential is missing."""
    asked = with_files([model] if model else [], paths, topology, values, log)
    files = asked.files
    assert files
    assert files.run
    asked, series = _with_size(asked, files, log), files.series
    case = case_of(asked.workload, topology, asked.values)
    for infer in (sequence_by_tokens, batch_by_clock, recompute_by_memory):
        if (found := infer(case, files)) and found[0].keys().isdisjoint(values.data):
            asked, case = asked.with_inferred(*found), case.changed(**found[0])
    job = case.job()
    verdict, impossible = judge(job, files.step_s(job)), ""
    try:
        check_possible(job, case.device(job), verdict.measured_s)
    except InputError as error:
        impossible = str(error)
    counted, logged = set(series.steady), series.steps
    steps = [
        (one.number, time_s, one in counted) for one, time_s in zip(logged, files.seconds(logged, job), strict=True)
    ]
    health: Health = "slow" if verdict.outcome == "slow" else "healthy"
    causes = []
    if impossible or verdict.measured_s * MOST_TIMES_FASTER < verdict.low_s:
        health, causes = "implausible", _misreadings(verdict, case)
    elif health == "slow":
        own = {key: value for key, value in values.data.items() if key.partition(".")[0] in TOPOLOGY_KEYS}
        variables = (f"{name}={value}" for name, value in files.sources.environment.items() if name.startswith("NCCL"))
        messages = "\n".join([*variables, files.run.header])
        causes = slow_causes(case, overridden(topology, own), verdict, messages, spread_of(steps))
    changes = (
        [] if health == "implausible" else best_changes(case, verdict.expected_s, files.run.memory.get("allocated"))
    )
    return CheckedRun(asked, case, files.run, steps, verdict, health, impossible, causes, changes)


def spread_of(steps: Sequence[tuple[int, float, bool]]) -> float:
    """Return the distance between the counted steps' quartiles, as a share of their median."""
    times = [seconds for _, seconds, counted in steps if counted]
    if len(times) < 4:
        return 0.0
    low, _, high = quantiles(times, method="inclusive")
    return (high - low) / median(times)


def _with_size(asked: Asked, files: JobFiles, log: Path) -> Asked:
    """Under a fixed global batch the step depends wholly on the size, so that is never guessed."""
    data, nodes = asked.values.data, asked.nodes
    if "nodes" in data:
        gpus, given = files.job.gpus, data["nodes"]
        is_spread = gpus and nodes and not files.job.gpus_per_node and isinstance(given, int) and given > nodes
        if gpus and is_spread and gpus % given == 0:  # the same GPUs, with fewer on each node
            return replace(asked, values=replace(asked.values, data=data | {"devices_per_node": gpus // given}))
        return asked
    if not nodes:
        if "global_batch" in data:
            raise InputError(
                f"{log}: it does not say how many GPUs ran; give --nodes, or the launch script with --from"
            )
        files.job.assumed.append("The files do not say how many GPUs ran, so it is one node; --nodes gives the size.")
    return replace(asked, values=replace(asked.values, data=data | {"nodes": nodes or 1}))


def _misreadings(verdict: Verdict, case: Case) -> list[Cause]:
    tests = {
        "The samples are shorter than the sequence that was assumed": "Give their padded mean with --sequence.",
        "The job ran on more or faster GPUs": "Compare -t, --nodes and --device with the job's own.",
        "The model, the precision or the batch is not the one that was read": "Compare what was read with the job.",
    }
    causes = [Cause(name, test, None, explains=True) for name, test in tests.items()]
    if case.config.framework not in TRAINERS:  # the others pack their samples
        del causes[0]
    if slip := likely_slip(verdict.job, verdict.times_slower):
        causes.insert(0, Cause(f"The figure is not a step's: {slip}", "Time ten steps by the clock.", None, True))
    return causes
