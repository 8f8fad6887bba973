"""Checks that at the traced size the simulated job sends the traced bytes by the traced operations."""

from collections import defaultdict

from traincast.collectives.transfer import Transfer
from traincast.config.settings import Settings
from traincast.engine.program import Program
from traincast.predict.given_network import job_with
from traincast.strategies.build import build_program, strategy_of
from traincast.strategies.job import Job
from traincast.units import format_bytes
from traincast.workloads.workload import Workload

TOLERANCE = 0.02  # of all the traced bytes: padding, and collectives of a few numbers


def traffic_notes(job: Job, program: Program) -> list[str]:
    """Return a note on what differs, if anything does.

    A job of the traced size is checked as it was asked for. Any other is checked as it would run at that size with the
    traced settings.
    """
    traced = job.workload.traced
    if traced.sent is None:
        return []
    as_asked = job.ranks == traced.ranks and program.stages == 1 and strategy_of(job).uses_collectives
    simulated = bytes_sent(program if as_asked else _at_traced_size(job.workload))
    recorded: dict[str, float] = dict(traced.sent)
    least = TOLERANCE * sum(recorded.values())
    differences = [
        f"{_amount(simulated.get(operation))} by {operation} where the trace has {_amount(recorded.get(operation))}"
        for operation in sorted({*simulated, *recorded})
        if abs(simulated.get(operation, 0) - recorded.get(operation, 0)) > least
    ]
    if not differences:
        return []
    return [f"At the traced size of {traced.ranks:,} ranks, a simulated step sends {', and '.join(differences)}."]


def bytes_sent(program: Program) -> dict[str, float]:
    """Return a rank's whole buffers in a step, by operation."""
    sent: dict[str, float] = defaultdict(float)
    for task, transfer, count in program.traffic:
        if task.group is None or task.group.size > 1:
            sent[transfer.operation] += transfer.bytes * count
    return dict(sent)


def _at_traced_size(workload: Workload) -> Program:
    def untimed(operation: str, size: float) -> Transfer:
        return Transfer(operation, size, "untimed", ())

    return build_program(job_with(workload, Settings(), workload.traced.ranks, untimed))


def _amount(size: float | None) -> str:
    return format_bytes(size) if size else "nothing"
