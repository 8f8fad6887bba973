"""What a job evidently did and its trace does not show."""

import numpy as np

from traincast.traces.steps import BACKWARD, marks_are_misplaced
from traincast.traces.trace import KERNEL_LAUNCH, RankTrace, Trace

NOTABLE_SHARE = 0.05

NO_KERNELS = (
    "launches GPU kernels and holds none, so the GPU's times are unknown; record with ProfilerActivity.CUDA, and "
    "check that CUPTI loads and that no other profiler is attached"
)


def blind_spots(trace: Trace) -> list[str]:
    """Return a note on each."""
    first = trace.ranks[0]
    notes = list(first.facts.notes) if first.facts else []
    if any(rank.lacks_kernels for rank in trace.ranks):
        notes.append(f"The trace {NO_KERNELS}.")
    elif (lost := _lost_share(first)) > NOTABLE_SHARE:
        notes.append(f"{lost:.0%} of the kernels that were launched are missing, and their time shows as idle.")
    if (orphaned := _unlaunched_share(first)) > NOTABLE_SHARE:
        notes.append(
            f"Kernels whose launch was not recorded run for {orphaned:.0%} of a step. They belong to no step, so "
            "replays and predictions may be too fast; a newer PyTorch records their launches."
        )
    if trace.world_size > 1 and first.steps and not any(rank.collectives for rank in trace.ranks):
        notes.append(
            f"A job of {trace.world_size:,} ranks shows no communication. If it uses a library that traincast does "
            "not know, those kernels are counted as compute."
        )
    if _graph_share(first) > 0.5 and not first.spans(BACKWARD).any():
        notes.append(
            "The step runs as a CUDA graph, which hides its operators. Its phases are told from the kernels' names, "
            "and are unknown where those do not say."
        )
    if len(first.steps) == 1 and "step marks" in first.steps_from and marks_are_misplaced(first):
        notes.append("The one step mark falls inside an iteration, so the phases are wrong; record two steps or more.")
    return notes


def _lost_share(rank: RankTrace) -> float:
    """The last step's kernels may have run after the recording ended, unless it is the only one."""
    if not rank.steps or not (rank.device.launch >= 0).any():
        return 0.0
    start, end = rank.steps[0].host_start, rank.steps[max(0, len(rank.steps) - 2)].host_end
    launches = rank.spans(KERNEL_LAUNCH)
    outermost = rank.host.outermost(launches)  # the runtime's call may hold the driver's
    calls = np.flatnonzero((outermost == np.arange(len(launches))) & (rank.host.start >= start) & (rank.host.end < end))
    return float(np.mean(~np.isin(calls, outermost[rank.device.launch]))) if len(calls) else 0.0


def _unlaunched_share(rank: RankTrace) -> float:
    """Those that were queued before the recording began have run by the end of its first step."""
    device = rank.device
    if len(rank.steps) < 2 or not (device.launch >= 0).any():
        return 0.0
    start, end = rank.steps[0].end, rank.steps[-1].end
    chosen = (device.launch < 0) & (device.start >= start) & (device.end <= end)
    return float((device.end - device.start)[chosen].sum() / (end - start))


def _graph_share(rank: RankTrace) -> float:
    seconds = rank.device.end - rank.device.start
    return float(seconds[rank.in_graph].sum() / seconds.sum()) if seconds.any() else 0.0
