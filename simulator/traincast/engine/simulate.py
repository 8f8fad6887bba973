"""Runs programs until their steps are steady."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

import simpy

from traincast.collectives.transfer import Transfer
from traincast.engine.program import HOST, INPUT, Parallelism, Program, RankClass, Segment
from traincast.engine.scale_factors import NOMINAL, ScaleFactors, slowest_of
from traincast.engine.streams import ProgramRun, Span, Surroundings
from traincast.engine.transfers import Process, link_scheduler, run_transfer

# Ranks in lockstep are in their steady state by the third step. Those that drift against one another are
# averaged over the later half of a longer run.
LOCKSTEP_STEPS = 3
DRIFTING_STEPS = 12
# Asynchronous workers' pace wanders by several percent over so few, so they get as many steps as this many tasks
# pay for, up to four times as many.
ASYNCHRONOUS_TASKS = 12_000
ROUGH_STEPS = 8
# Faster ranks keep the links busy until the slowest have done their steps, but do at most this many times as many.
MAX_LEAD = 20

ALL_TRANSFERS: tuple[Parallelism, ...] = get_args(Parallelism)


class DeadlockError(RuntimeError):
    """A program's tasks wait for one another in a circle."""


@dataclass(frozen=True)
class Result:
    program: Program
    step_s: float
    step_ends: dict[str, list[float]]  # by class
    stretch: dict[str, float]  # by class: the factor on its compute from slow nodes, jitter and bookkeeping
    spans: list[Span]  # if they were asked for
    skipped_s: float = 0.0  # the part of the step that a shortened pipeline's spans leave out

    def last_step(self, owner: str) -> tuple[int, float, float]:
        """Return the number, start and end of a class's last whole step."""
        ends = self.step_ends[owner]
        return (0, 0.0, self.step_s - self.skipped_s) if len(ends) == 1 else (len(ends) - 1, ends[-2], ends[-1])


def simulate(
    program: Program,
    scales: ScaleFactors = NOMINAL,
    *,
    free: Collection[Parallelism] = (),
    record: bool = False,
    rough: bool = False,
) -> Result:
    """Return a steady step of a job that has its cluster to itself. Transfers that serve a `free` axis take no time.

    `rough` averages asynchronous workers over fewer steps, which is enough for the ends of an interval.
    """
    steps = ROUGH_STEPS if not program.synchronous and (rough or free) else _steps_to_settle(program)
    if record or (scales, tuple(free), steps) not in program.results:
        (result,) = simulate_together([program], scales, free=free, steps=steps, record=record)
        program.results[scales, tuple(free), steps] = replace(result, spans=[])
        return result
    return cast(Result, program.results[scales, tuple(free), steps])


def _steps_to_settle(program: Program) -> int:
    streams = program.classes[0].streams
    if program.flushes:
        return 1
    if not program.synchronous:
        tasks = sum(len(stream) for each in program.classes for stream in each.streams.values())
        return min(max(ASYNCHRONOUS_TASKS // tasks, DRIFTING_STEPS), 4 * DRIFTING_STEPS)
    # With one class, no input and a host that never waits, the device's end of step is the only state.
    if len(program.classes) == 1 and INPUT not in streams and len(streams.get(HOST, ())) == 1:
        return 2
    return LOCKSTEP_STEPS


def simulate_together(
    programs: Sequence[Program],
    scales: ScaleFactors = NOMINAL,
    *,
    free: Collection[Parallelism] = (),
    steps: int = DRIFTING_STEPS,
    record: bool = False,
) -> list[Result]:
    """Return a steady step of each of several jobs that share the links of one cluster. Raises DeadlockError."""
    reused = _ReusedTimes(scales, free)
    around = _surroundings(programs, reused, record)
    max_steps = 1 if steps == 1 else steps * MAX_LEAD
    runs = [ProgramRun(around, program, _stretch(program, scales), steps, max_steps) for program in programs]
    _run_to_end(around.env, runs)
    stopped = [ends[-1] for run in runs for ends in run.step_ends.values() if len(ends) == max_steps]
    until_s = None if len(runs) == 1 and programs[0].synchronous else min(stopped, default=around.env.now)
    results = []
    for run in runs:
        skipped_s = max((seconds for (_, step), seconds in run.skipped_s.items() if step == steps - 1), default=0.0)
        step_s = _step_s(run, until_s) + skipped_s
        results.append(Result(run.program, step_s, run.step_ends, run.stretch, run.spans, skipped_s))
    return results


def transfer_s(*transfers: Transfer, scales: ScaleFactors = NOMINAL) -> list[float]:
    """Return how long each takes, when all start together on an otherwise idle cluster."""
    env = simpy.Environment()
    scheduler, ends = link_scheduler(env, transfers, scales), [0.0] * len(transfers)

    def timed(at: int) -> Process:
        yield from run_transfer(env, scheduler, transfers[at], scales)
        ends[at] = env.now

    env.run(env.all_of([env.process(timed(at)) for at in range(len(transfers))]))
    return ends


class _ReusedTimes:
    """Simulates each segment, and each short transfer, once, with the links to itself."""

    def __init__(self, scales: ScaleFactors, free: Collection[Parallelism]) -> None:
        self.scales, self.free = scales, free
        self._alone_s: dict[int, float] = {}
        self._segment_s: dict[tuple[Segment, float], float] = {}

    def alone_s(self, transfer: Transfer) -> float:
        if id(transfer) not in self._alone_s:
            self._alone_s[id(transfer)] = transfer_s(transfer, scales=self.scales)[0]
        return self._alone_s[id(transfer)]

    def segment_s(self, segment: Segment, stretch: float, of: Program) -> float:
        if (segment, stretch) not in self._segment_s:
            program = Program((RankClass("segment", 1, segment.streams),), overlap_slowdown=of.overlap_slowdown)
            around = _surroundings([program], self, record=False)
            _run_to_end(around.env, [ProgramRun(around, program, {"segment": stretch}, steps=1, max_steps=1)])
            self._segment_s[segment, stretch] = around.env.now
        return self._segment_s[segment, stretch]


def _surroundings(programs: Sequence[Program], times: _ReusedTimes, record: bool) -> Surroundings:
    env = simpy.Environment()
    links = link_scheduler(env, (one for program in programs for one in program.own_transfers), times.scales)
    return Surroundings(env, links, times.scales, times.free, times.segment_s, times.alone_s, record)


def _stretch(program: Program, scales: ScaleFactors) -> dict[str, float]:
    together, jitter = 1 + program.bookkeeping * scales.bookkeeping, program.jitter * scales.jitter
    return {each.name: together * each.slowdown * slowest_of(each.waits_for, jitter) for each in program.classes}


def _run_to_end(env: simpy.Environment, runs: Sequence[ProgramRun]) -> None:
    try:
        env.run(env.all_of([done for run in runs for done in run.done.values()]))
    except RuntimeError:  # SimPy ran out of events
        if not (blocked := [line for run in runs for line in run.blocked()]):
            raise
        raise DeadlockError("the step cannot finish: " + "; ".join(blocked[:4])) from None


def _step_s(run: ProgramRun, until_s: float | None) -> float:
    """Steps after `until_s` had less competition than they should, and count only where too few came before."""
    program, rates = run.program, []
    for ends in run.step_ends.values():
        if until_s is None:
            later = [0.0, *ends][-2:]
        else:
            ends = ends[: max(LOCKSTEP_STEPS, bisect_right(ends, until_s))]
            later = ends[len(ends) // 2 - 1 :]
        rates.append((len(later) - 1) / (later[-1] - later[0]))
    if program.synchronous:
        return 1 / min(rates)
    return program.ranks / sum(rate * each.ranks for rate, each in zip(rates, program.classes, strict=True))
