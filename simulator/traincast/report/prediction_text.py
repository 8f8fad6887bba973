"""Predictions of one job at a few sizes, as lines for a terminal."""

from collections.abc import Sequence

from traincast.predict.case import Case
from traincast.predict.prediction import Prediction
from traincast.predict.request import Row
from traincast.strategies.build import host_memory_of, memory_of
from traincast.strategies.job import Job
from traincast.units import counted, format_amount, format_bytes, format_seconds

LEAST_LISTED = 0.005  # of a step, or of a GPU's memory


def heading(case: Case, job: Job) -> list[str]:
    workload, topology, settings = job.workload, job.allocation.cluster.topology, job.config
    whole = case.settings.global_batch
    batch = f"global batch {whole:,}" if whole else workload.batch and f"batch {workload.batch}"
    tokens = workload.model and f"{workload.model.sequence:,} tokens a sample"
    devices = " and ".join(dict.fromkeys(part.workload.device for part in job.parts or (job,)))
    step = ", ".join(part for part in (devices, batch, tokens, workload.precision) if part)
    strategy = (
        f"ZeRO-{settings.zero_stage}" if settings.strategy == "fsdp" and settings.zero_stage < 3 else settings.strategy
    )
    if settings.sync_every:
        strategy = f"local-sgd over {strategy}"
    graphs = (group.graph for group in job.allocation.nodes_by_group)
    network = " and ".join(dict.fromkeys(f"{graph.node.nics} x {graph.nic_link.label}" for graph in graphs))
    software = f"{settings.framework} with {strategy}" if case.architecture else strategy
    lines = [f"{workload.name} ({step}), {software} on {topology.name} ({network})"]
    if split := [f"{axis} {size}" for axis in ("tp", "cp", "pp", "ep") if (size := getattr(job.mesh, axis)) > 1]:
        lines.append(f"Split by {', '.join(split)}; data parallelism takes the remaining GPUs.")
    return lines


def table(predictions: Sequence[Prediction], rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells. The last two columns are words."""
    lines = [_cells(one, row) for one, row in zip(predictions, rows, strict=True)]
    return list(lines[0]), [list(line.values()) for line in lines]


def _cells(one: Prediction, row: Row) -> dict[str, str]:
    fast, slow = one.interval.step
    unit, rate = ("tokens/s", row["tokens_per_s"]) if row["tokens_per_s"] else ("samples/s", one.samples_per_s)
    cells = {"nodes": f"{one.nodes:,}", "devices": f"{one.devices:,}", "step": format_seconds(one.step_s)}
    if rate:
        cells |= {
            unit: format_amount(rate),
            "80% interval": f"{format_amount(rate / slow)} to {format_amount(rate / fast)}",
        }
    else:
        interval = f"{format_seconds(one.step_s * fast)} to {format_seconds(one.step_s * slow)}"
        cells |= {unit: "-", "80% interval": interval}
    if row["mfu"]:
        cells["MFU"] = f"{row['mfu']:.1%}"
    return cells | {
        "efficiency": f"{one.efficiency:.1%}",
        "exposed comm": format_seconds(max(0.0, one.breakdown.exposed_comm_s)),
        "basis": one.basis,
        "bottleneck": _limit(one, row),
    }


def _limit(one: Prediction, row: Row) -> str:
    if row["fits"] is False:
        return "does not fit in memory"
    return f"{one.bottleneck}; memory is tight" if row["tight"] else one.bottleneck


def notes(job: Job, predictions: Sequence[Prediction]) -> list[str]:
    """`job` is that of the last prediction."""
    last, provenance = predictions[-1], job.workload.provenance
    lines = [_step_line(job, last)] if job.workload.model or job.mesh.dp < job.ranks else []
    if lines or job.workload.activation_bytes is not None:
        lines.append(_memory_line(job))
        if offloaded := host_memory_of(job):
            unchecked = "" if job.allocation.cluster.topology.node.host_memory else "; set node.host_memory to check it"
            lines.append(f"Offloading keeps {format_bytes(offloaded)} in each host's memory{unchecked}.")
    lines.append(f"Compute times ({provenance.basis}): {provenance.source}")
    lines += dict.fromkeys(note for one in predictions for note in one.notes)
    if not job.workload.batch:
        lines.append("The trace does not state its batch size: give it with --batch to get samples/s.")
    if busy := [link for link in last.links[:3] if link.utilisation >= 0.01]:
        links = "; ".join(f"{link.name} {link.utilisation:.0%}" for link in busy)
        lines.append(f"Busiest links with {last.devices:,} devices, as a share of the step: {links}.")
    if last.interval.remedy:
        lines.append(f"To narrow the interval most, {last.interval.remedy}.")
    return lines


def _step_line(job: Job, last: Prediction) -> str:
    parts = last.breakdown
    times = {"compute": parts.compute_s + parts.copy_s, "pipeline bubble": parts.bubble_s}
    times |= {f"exposed {axis} communication": seconds for axis, seconds in parts.exposed_by_axis.items()}
    times |= {"the host's launches": parts.host_s, "the slowest rank": parts.straggler_s, "input": parts.input_s}
    spent = [
        f"{name} {time_s / last.step_s:.0%}" for name, time_s in times.items() if time_s >= LEAST_LISTED * last.step_s
    ]
    passes = f"{counted(job.config.accumulation, 'micro-batch')} for each of {counted(job.mesh.dp, 'replica')}"
    return f"On {counted(last.devices, 'GPU')}, a step is {passes}: {', '.join(spent)}."


def _memory_line(job: Job) -> str:
    memory = memory_of(job)
    held = [
        f"{name} {format_bytes(size)}"
        for name, size in memory.parts.items()
        if size and size >= LEAST_LISTED * memory.total
    ]
    least = "at least " if None in (memory.optimizer, memory.activations) else ""
    line = f"The fullest GPU holds {least}{format_bytes(memory.total)}: {', '.join(held)}."
    if least or job.workload.on_cpu:
        return line
    shown = f"{format_bytes(memory.device)} ({format_bytes(memory.low)} to {format_bytes(memory.high)})"
    return f"{line} With the allocator's slack, the context and the communicators it needs {shown}."
