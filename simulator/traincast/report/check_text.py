"""The answer of `traincast check`: the verdict, the likely causes, and the changes that gain most."""

from collections.abc import Iterator
from statistics import fmean, median

from traincast.devices.catalogue import match_device
from traincast.launch.read.own_flags import flag_diff
from traincast.predict.caveats import caveats
from traincast.report.users_files import assignments, reading_notes
from traincast.studies.check.causes import UNEVEN, Cause
from traincast.studies.check.changes import Improvement
from traincast.studies.check.judge_run import CheckedRun, spread_of
from traincast.units import counted, format_bytes, format_seconds

NOTABLE = 0.1  # a smaller share of the time or of the memory is not remarked on


def answer(checked: CheckedRun) -> str:
    verdict = checked.verdict
    measured, low, high = map(format_seconds, (verdict.measured_s, verdict.low_s, verdict.high_s))
    against = f"A step takes {measured}, and {low} to {high} was expected."
    if checked.health == "slow":
        return f"This run is slow: {verdict.times_slower:,.1f} times the expected step. {against}"
    if checked.health == "implausible":
        cause = checked.impossible[:1].upper() + checked.impossible[1:].partition(". ")[0]
        return f"This run is implausible: the job is probably not as it was read. {f'{cause}.' if cause else against}"
    return f"This run is healthy{', and faster than most' if verdict.outcome == 'fast' else ''}. {against}"


def comparison(checked: CheckedRun) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells of measured against expected."""
    verdict, memory = checked.verdict, checked.run.memory
    rows = [["step", format_seconds(verdict.measured_s), format_seconds(verdict.expected_s)]]
    expected = {"allocated": checked.expected_memory_bytes, "reserved": checked.expected_reserved_bytes}
    for kind in memory or ["allocated"]:
        measured = format_bytes(memory[kind]) if memory else "not logged"
        rows.append([f"memory, {kind}", measured, format_bytes(expected[kind])])
    return ["", "measured", "expected"], rows


def cause_words(cause: Cause, checked: CheckedRun) -> str:
    reach = ""
    if cause.steps_s:
        mild, severe = map(format_seconds, cause.steps_s)
        span = f"up to {severe}" if cause.steps_s[0] == checked.verdict.expected_s else f"{mild} to {severe}"
        reach = f" It would make the step {span}, so it {'can' if cause.explains else 'does not'} explain the gap."
    return f"{cause.name}{', as the files show' if cause.in_log else ''}.{reach} To settle it: {cause.test}"


def change_title(change: Improvement) -> str:
    return f"{change.gain:.0%} more throughput with {assignments(change.settings)}"


def change_diff(change: Improvement, checked: CheckedRun) -> list[str]:
    assert checked.asked.files
    return flag_diff(checked.asked.files.sources, checked.case, change.case)


def changes_preface(checked: CheckedRun) -> str:
    if not checked.changes:
        return 'No small change gains 2% or more. "traincast plan" searches all layouts.'
    when = " once the run is healthy" if checked.health == "slow" else ""
    unstated = any(key not in checked.asked.values.data for one in checked.changes for key in one.settings)
    doubt = " (the files may not show one that you have made)" if unstated and not checked.has_options else ""
    return f"Changes that are predicted to gain most{when}, at the same global batch{doubt}:"


def _other_hardware(checked: CheckedRun) -> Iterator[str]:
    assert checked.asked.files
    files, used = checked.asked.files, checked.case.device(checked.verdict.job)
    logged = match_device(files.sources.options["launcher"].text("device"))
    if logged and used and logged.name != used.name:
        yield f"The log names the GPU {logged.name}, and this check is for {used.name}; --device changes that."
    if files.job.gpus not in (None, checked.case.devices):
        yield f"The files say {counted(files.job.gpus or 0, 'GPU')}, and this check is for {checked.case.devices:,}."


def notes(checked: CheckedRun) -> Iterator[str]:
    times, step_s = [seconds for _, seconds, kept in checked.steps if kept], checked.verdict.measured_s
    if len(checked.steps) == 1:
        yield "Only one figure is logged, so the measured step may include warm-up and checkpoints."
    else:
        left = len(checked.steps) - len(times)
        without = f", leaving out {left:,} for warm-up, evaluation or checkpoints" if left else ""
        yield f"The measured step is the median of {counted(len(times), 'logged figure')}{without}."
    if checked.run.restarts:
        yield f"The job started more than once; this is its start number {checked.run.restarts + 1:,}."
    if (third := len(times) // 3) >= 3:
        first, last = median(times[:third]), median(times[-third:])
        if abs(last / first - 1) > NOTABLE:
            yield f"The step changed during the run, from {format_seconds(first)} to {format_seconds(last)}."
    if (spread := spread_of(checked.steps)) > UNEVEN:
        yield f"The steps are uneven: their middle half spans {spread:.0%} of the median."
    elif (lost := 1 - step_s / fmean([seconds for _, seconds, _ in checked.steps[1:]] or [step_s])) > NOTABLE:
        yield f"Stalls, evaluations and checkpoints take a further {lost:.0%} of the logged time."
    held = checked.run.memory.get("allocated", 0) / checked.expected_memory_bytes
    held = held or checked.run.memory.get("reserved", 0) / checked.expected_reserved_bytes
    if held and abs(held - 1) > 2 * NOTABLE:
        doubt = "recomputation, the batch or the sequence may differ from what was read"
        yield f"The run held {abs(held - 1):.0%} {'more' if held > 1 else 'less'} memory than expected: {doubt}."
    if checked.case.fits(checked.verdict.job) is False:
        yield "As it was read, the job would not fit in memory: give its sharding or its adapters with --from or --set."
    yield from _other_hardware(checked)
    yield from caveats([checked.case])
    yield from reading_notes(checked.asked)
