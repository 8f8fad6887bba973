"""A logged run beside what was expected of it: its step, its memory, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any, Literal

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import overridden
from traincast.predict.case import TOPOLOGY_KEYS, Case, case_of
from traincast.predict.runnable import rules_broken_by
from traincast.runs.job_files import WHOLE_WITHIN, JobFiles
from traincast.runs.log_steps import LoggedRun, Series
from traincast.strategies.build import memory_of
from traincast.strategies.memory import FRAGMENTATION
from traincast.studies.check.causes import Cause, slow_causes
from traincast.studies.check.changes import Change, best_changes
from traincast.studies.from_files import Asked, with_files
from traincast.uncertainty.verdict import Verdict, check_possible, judge, likely_slip

# A run is not believed if it is this many times as fast as the fast end of the interval.
MOST_TIMES_FASTER = 1.25
MOST_TIMES_MEMORY = 1.25  # by which an estimate may pass the logged memory, and still be of the same job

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
    changes: list[Change]

    @property
    def has_options(self) -> bool:
        """Whether the files hold the job's options, and not only its steps."""
        return "sequence" in self.asked.read

    @property
    def expected_memory_bytes(self) -> float:
        return memory_of(self.verdict.job).total

    @property
    def expected_reserved_bytes(self) -> float:
        return self.expected_memory_bytes * FRAGMENTATION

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
    assert files.run.timed
    series = files.run.timed[1]
    asked = _with_size(asked, files, log)
    case = case_of(asked.workload, topology, asked.values)
    if batch := _batch_by_clock(case, series):
        files.job.assumed.append(f"The rate and the time of the steps imply a micro-batch of {batch:,}.")
        asked, case = asked.with_values(batch=batch), case.changed(batch=batch)
    if recompute := _recompute_by_memory(case, files.run):
        files.job.assumed.append(f"The memory that the run held suggests recompute={recompute}; --set gives another.")
        asked, case = asked.with_values(recompute=recompute), case.changed(recompute=recompute)
    job = case.job()
    verdict, impossible = judge(job, files.step_s(job)), ""
    try:
        check_possible(job, case.device(job), verdict.measured_s)
    except InputError as error:
        impossible = str(error)
    counted = set(series.steady)
    steps = [(step.number, files.seconds(step, job), step in counted) for step in series.steps]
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
        return asked
    if not nodes:
        if "global_batch" in data:
            raise InputError(
                f"{log}: it does not say how many GPUs ran; give --nodes, or the launch script with --from"
            )
        files.job.assumed.append("The files do not say how many GPUs ran, so it is one node; --nodes gives the size.")
    return asked.with_values(nodes=nodes or 1)


def _batch_by_clock(case: Case, series: Series) -> int | None:
    """Return the micro-batch that tokens a second and the lines' times of day imply, where none is stated."""
    if case.settings.batch or case.settings.global_batch or series.unit != "tokens per GPU" or not series.clock_s:
        return None
    job = case.config
    tokens = series.clock_s * median(step.value for step in series.steady) * job.tp * job.cp * job.pp
    batch = tokens / (job.sequence or tokens) / job.accumulation
    return round(batch) if abs(batch / max(1, round(batch)) - 1) < WHOLE_WITHIN else None


def _recompute_by_memory(case: Case, run: LoggedRun) -> str | None:
    """Return the recomputation that the run must have had, where none is stated and the usual one takes too much."""
    if "recompute" in case.settings.stated or not case.architecture:
        return None
    held = run.memory.get("allocated") or run.memory.get("reserved")

    def is_too_large(one: Case) -> bool:
        return memory_of(one.job()).total > held * MOST_TIMES_MEMORY if held else one.fits(one.job()) is False

    if not is_too_large(case):
        return None
    selective = case.changed(recompute="selective")
    return "full" if rules_broken_by(selective) or is_too_large(selective) else "selective"


def _misreadings(verdict: Verdict, case: Case) -> list[Cause]:
    tests = {
        "The samples are shorter than the sequence that was assumed": "Give their padded mean with --sequence.",
        "The job ran on more or faster GPUs": "Compare -t, --nodes and --device with the job's own.",
        "The model, the precision or the batch is not the one that was read": "Compare what was read with the job.",
    }
    causes = [Cause(name, test, None, explains=True) for name, test in tests.items()]
    if case.config.framework not in ("huggingface", "deepspeed"):  # the others pack their samples
        del causes[0]
    if slip := likely_slip(verdict.job, verdict.times_slower):
        causes.insert(0, Cause(f"The figure is not a step's: {slip}", "Time ten steps by the clock.", None, True))
    return causes
