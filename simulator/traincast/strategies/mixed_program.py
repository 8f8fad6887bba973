"""The programs of a mixed job's parts, joined into one in which each kind of node is a class of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from traincast.engine.program import Program, RankClass, Task, counted_tasks
from traincast.strategies.job import Job
from traincast.strategies.mixed import pace_s


def joined_program(job: Job, build: Callable[[Job], Program]) -> Program:
    if len(job.parts) == 1:
        return build(job.parts[0])
    # Copies are built, since their tasks are changed here and a job's program is kept.
    programs = {part: build(replace(part)) for part in job.parts}
    slowest = max(job.parts, key=pace_s)
    if job.pipeline.stages > 1:
        classes = [
            programs[max((part for part in job.parts if stage in part.stages), key=pace_s)].classes[stage]
            for stage in range(job.pipeline.stages)
        ]
    elif _join_collectives(programs):
        classes = [one for part, program in programs.items() for one in _named(part, program)]
    else:
        # The parts send different messages, or meet in every pass. All then run the slowest one's step, at their pace.
        paces = [pace_s(part) / pace_s(slowest) * slowest.slowdown for part in job.parts]
        classes = list(build(replace(slowest, span=None, paces=tuple(paces))).classes)
    notes = dict.fromkeys(note for program in programs.values() for note in program.notes)
    return replace(programs[slowest], classes=tuple(classes), samples=job.samples, notes=tuple(notes))


def _named(part: Job, program: Program) -> Iterator[RankClass]:
    assert part.span
    kind, ranks = part.span.group.kind, part.span.ranks
    for one in program.classes:
        name = f"{kind.name}, ranks {ranks[0]} to {ranks[-1]}"
        if one.slowdown != kind.slowdown:
            name += f", {one.slowdown:g} times slower"
        yield replace(one, name=name)


def _join_collectives(programs: dict[Job, Program]) -> bool:
    """Make one collective of those that all parts hold in the same order. Returns False if they do not."""
    shared: list[list[tuple[str, Task]]] = []
    for part, program in programs.items():
        assert part.span
        streams, holds = program.classes[0].streams, part.span.holds
        crossing = {one for one, _ in counted_tasks(streams) if one.transfer and not (one.group and holds(one.group))}
        shared.append([(name, task) for name in sorted(streams) for task in streams[name] if task in crossing])
        if not program.synchronous or len(shared[-1]) < len(crossing):
            return False
    if len({tuple((name, one.transfer and one.transfer.bytes) for name, one in tasks) for tasks in shared}) > 1:
        return False
    for (_, first), *others in zip(*shared, strict=True):
        for _, task in others:
            task.joins = first
    return True
