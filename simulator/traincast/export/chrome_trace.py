"""A simulated step as a Chrome trace, which Perfetto opens."""

import json

from traincast.engine.breakdown import slowest_class
from traincast.engine.program import Task
from traincast.engine.simulate import Result
from traincast.engine.streams import Span

MARK = "traincast's simulator"


def step_window(result: Result) -> list[Span]:
    """Return what all classes did during one steady step, cut to it and timed from its start."""
    _, start, end = result.last_step(slowest_class(result).name)
    inside = (span for span in result.spans if min(span.end_s, end) > max(span.start_s, start))
    return [
        span._replace(start_s=max(span.start_s, start) - start, end_s=min(span.end_s, end) - start) for span in inside
    ]


def _peers(task: Task) -> dict[str, object]:
    if task.group:
        return {"axis": task.serves, "group_size": task.group.size, "group_stride": task.group.step}
    return {} if task.to_stage is None else {"axis": task.serves, "to_stage": task.to_stage}


def chrome_trace(result: Result) -> str:
    """Each rank class is a process, and each of its streams a thread."""
    events: list[dict[str, object]] = []
    places: dict[tuple[str, str], dict[str, int]] = {}
    for pid, rank_class in enumerate(result.program.classes):
        name = f"{rank_class.name} ({rank_class.ranks:,} alike)"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for stream in rank_class.streams:
            place = places[rank_class.name, stream] = {"pid": pid, "tid": len(places) + 1}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": stream}})
    for span in step_window(result):
        start_ns, end_ns, transfer = round(span.start_s * 1e9), round(span.end_s * 1e9), span.task.transfer
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        details: dict[str, dict[str, object]] = (
            {"args": {"bytes": round(transfer.bytes), "algorithm": transfer.algorithm}} if transfer else {}
        )
        if transfer:
            details["args"] |= _peers(span.task)
        place = places[span.owner, span.stream]
        events.append({"ph": "X", "name": span.task.key, "cat": span.task.activity, **place, **times, **details})
    about = {"made_by": MARK, "step_s": result.step_s, "skipped_microbatches": result.program.skipped_microbatches}
    return json.dumps({"otherData": about, "displayTimeUnit": "ms", "traceEvents": events})
