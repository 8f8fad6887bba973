"""A comparison of predictions in words and cells: its heading, its answer, its table and its notes."""

import math
from collections.abc import Sequence
from itertools import islice

from traincast.predict.case import Case
from traincast.predict.cost import format_money
from traincast.predict.energy import energy_note
from traincast.predict.prediction import Prediction
from traincast.predict.request import Row
from traincast.predict.runnable import rules_broken_by
from traincast.predict.shortfall import shortfall
from traincast.report.narrator import best_of
from traincast.report.notes import Notes
from traincast.report.rounding import duration, ends, energy, money, rounded, supported, time_unit, training_outcome
from traincast.report.users_files import reading_notes
from traincast.report.wording import listed
from traincast.strategies.build import host_memory_of, memory_of
from traincast.strategies.job import Job
from traincast.studies.comparison import Compared, Predicted
from traincast.studies.experiment import name_of
from traincast.units import counted, format_bytes, format_seconds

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
    if job.mesh.splits:
        lines.append(f"Split by {job.mesh.splits}; data parallelism takes the remaining GPUs.")
    return lines


def comparison_heading(found: Compared) -> list[str]:
    """Describe the job. Where rows differ, it is the first row's, and the table says what the others change."""
    ran = found.ran
    case = (ran[0] if ran[0].labels else ran[-1]).request.case
    lines = heading(case, case.job())
    if ran[0].labels and any(heading(one.request.case, one.request.case.job()) != lines for one in ran):
        lines = [f"For {_name(ran[0], with_size=False)}: {lines[0]}"]
    return [*lines, *read_from(found)]


def read_from(found: Compared) -> list[str]:
    return list(islice(reading_notes(found.asked), 1))


def answer(found: Compared) -> list[str]:
    """Return the fastest and the cheapest of the rows that fit, and what their training takes."""
    fitting = [one for one in found.ran if one.row["fits"] is not False]
    if not fitting or not (fitting[0].labels or fitting[0].row.get("train_s")):
        return []
    if len({one.run.training for one in fitting}) > 1:  # of different lengths, so the table alone compares them
        return []
    several_sizes = len({one.row["nodes"] for one in fitting}) > 1
    names = [_name(one, with_size=several_sizes) for one in fitting]
    if len(fitting) == 1:
        only = f"Only {names[0]} runs and fits. " if found.variants[1:] and names[0] else ""
        return [f"{only}{_training(fitting[0])}".strip()]
    seconds = [one.row.get("train_s") or one.row["step_s"] / _work(one) for one in fitting]
    fastest, words = best_of(names, seconds, "fastest")
    lines = [f"{words}. {_training(fitting[fastest])}".strip()]
    prices = [one.row["cost_per_hour"] for one in fitting]
    if None not in prices and len(set(prices)) > 1:
        costs = [time_s * price for time_s, price in zip(seconds, prices, strict=True)]
        cheapest, words = best_of(names, costs, "cheapest")
        if words == f"The cheapest is {names[fastest]}":
            return [f"{lines[0]} It is also the cheapest."]
        lines.append(f"{words}. {_training(fitting[cheapest]) if cheapest != fastest else ''}".strip())
    return lines


def _work(one: Predicted) -> float:
    """Return a step's tokens; or else its samples, or its passes."""
    rate = one.row["tokens_per_s"] or one.row["samples_per_s"]
    return float(rate * one.row["step_s"] if rate else one.request.case.job().passes_per_step)


def _name(one: Predicted, *, with_size: bool) -> str:
    size = counted(one.row["nodes"], "node") if with_size else ""
    name = name_of(list(one.labels), list(one.labels.values())) if one.labels else ""
    return " on ".join(filter(None, [name, size]))


def _training(one: Predicted) -> str:
    if not (one.run.training and one.row["train_s"]):
        return ""
    return f"Training on {one.run.training.length} {training_outcome(one.row, one.run.currency)}."


def table(found: Compared) -> tuple[list[str], list[list[str]], list[int]]:
    """Return the header, the cells, and the columns that are words."""
    like_s = min((one.row["train_s"] for one in found.ran if one.row.get("train_s")), default=None)
    lines = [
        {key: str(label) for key, label in one.labels.items()}
        | (
            _cells(one, like_s)
            if isinstance(one, Predicted)
            else {"nodes": f"{one.nodes:,}" if one.nodes else "-", "bottleneck": f"cannot run: {one.error}"}
        )
        for one in found.variants
    ]
    labels = list(found.variants[0].labels)
    used = {key: None for line in sorted(lines, key=len, reverse=True) for key in line}
    header = [key for key in used if any(line.get(key) for line in lines)]
    header.sort(key=lambda key: key == "bottleneck")
    words = [at for at, key in enumerate(header) if key in (*labels, "basis", "bottleneck")]
    return header, [[line.get(key) or "-" for key in header] for line in lines], words


def _cells(one: Predicted, like_s: float | None) -> dict[str, str]:
    row, case = one.row, one.request.case
    unit, rate = ("tokens/s", row["tokens_per_s"]) if row["tokens_per_s"] else ("samples/s", row["samples_per_s"])
    cells = {"nodes": f"{row['nodes']:,}", "devices": f"{row['devices']:,}", "step": format_seconds(row["step_s"])}
    cells[unit] = rounded(rate) if rate else "-"
    step_s, low_s, high_s = ends(row, "step_s")
    if not like_s and rate:
        cells["80% interval"] = " to ".join(supported(rate, rate * step_s / high_s, rate * step_s / low_s)[1:])
    elif not like_s:
        cells["80% interval"] = f"{format_seconds(low_s)} to {format_seconds(high_s)}"
    cells["MFU"] = f"{row['mfu']:.0%}" if row["mfu"] else ""
    if row["fits"] is not None and (device := case.device(case.job())) and device.memory_bytes:
        needed = row["device_memory_bytes"]
        cells["memory"] = f"{math.ceil(needed / 1e9):,} GB ({needed / device.memory_bytes:.0%})"
    if like_s:
        cells |= _training_cells(row, like_s, one.run.currency) if row["train_s"] and row["fits"] is not False else {}
    else:
        cells["efficiency"] = f"{row['efficiency']:.0%}"
        cells["exposed comm"] = format_seconds(max(0.0, row["exposed_comm_s"]))
    return cells | {"basis": row["basis"], "bottleneck": _limit(one.prediction, row)}


def _training_cells(row: Row, like_s: float, currency: str) -> dict[str, str]:
    return {
        "time": duration(row["train_s"], like_s),
        "80% interval": " to ".join(supported(*ends(row, "train_s", time_unit(like_s)[1]))[1:]),
        "cost": money(row["train_cost"], currency) if row["train_cost"] else "",
        "to buy": format_money(row["purchase_cost"], currency) if row.get("purchase_cost") else "",
        "energy": energy(row["energy_kwh"]) if row["energy_kwh"] else "",
    }


def _limit(one: Prediction, row: Row) -> str:
    if row["fits"] is False:
        return "does not fit in memory"
    return f"{one.bottleneck}; memory is tight" if row["tight"] else one.bottleneck


def comparison_notes(found: Compared) -> Notes:
    """Return the notes of all rows; those that describe one step are of the last."""
    ran, read = found.ran, list(reading_notes(found.asked))
    last, several = ran[-1], bool(ran[0].labels)
    own = notes(last.request.case.job(), [one.prediction for one in ran])

    def of(one: Predicted, note: str) -> str:
        return f"For {_name(one, with_size=False)}: {note[0].lower()}{note[1:]}" if several else note

    too_big = [of(one, shortfall(one.request.case)) for one in [one for one in ran if one.row["fits"] is False][-1:]]
    broken = {rule.sentence: one for one in ran for rule in rules_broken_by(one.request.case)}
    decisive = [*too_big, *(of(one, f"It will not run as timed: {sentence}.") for sentence, one in broken.items())]
    decisive += [*reversed(read[1:]), *own.decisive]
    background = [f"The next notes are of the last row, {_name(last, with_size=True)}."] if several else []
    background += own.background
    if training := last.run.training:
        if unpriced := {one.request.case.topology.name: None for one in ran if one.row["cost_per_hour"] is None}:
            decisive.insert(len(too_big), f"To get the cost on {listed(list(unpriced))}, set node.price_per_hour.")
        background += [training.assumptions(last.request, last.row), energy_note(last.request.case)]
    return Notes([f"Warning: {line}" for line in found.warnings], decisive, background)


def notes(job: Job, predictions: Sequence[Prediction]) -> Notes:
    """`job` is that of the last prediction."""
    last, provenance = predictions[-1], job.workload.provenance
    decisive = [note for one in reversed(predictions) for note in one.notes if note not in one.background]
    lines = [_step_line(job, last)] if job.workload.model or job.mesh.dp < job.ranks else []
    if lines or job.workload.activation_bytes is not None:
        lines.append(_memory_line(job))
        if offloaded := host_memory_of(job):
            held = f"Offloading keeps {format_bytes(offloaded)} in each host's memory"
            if job.allocation.cluster.topology.node.host_memory:
                lines.append(f"{held}.")
            else:
                decisive.insert(0, f"{held}; set node.host_memory to check it.")
    lines.append(f"Compute times ({provenance.basis}): {provenance.source}")
    lines += [note for one in predictions for note in one.background]
    if not job.workload.batch:
        decisive.insert(0, "The trace does not state its batch size: give it with --batch to get samples/s.")
    if busy := [link for link in last.links[:3] if link.utilisation >= 0.01]:
        links = "; ".join(f"{link.name} {link.utilisation:.0%}" for link in busy)
        lines.append(f"Busiest links with {last.devices:,} devices, as a share of the step: {links}.")
    if last.interval.remedy:
        decisive.append(f"To narrow the interval most, {last.interval.remedy}.")
    return Notes((), decisive, lines)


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
