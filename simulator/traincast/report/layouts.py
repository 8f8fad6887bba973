"""The answer of `traincast plan`: the fastest layout, what holds the runners-up back, and how to launch it."""

import shlex
from collections.abc import Iterator
from typing import Literal

from traincast.config.resolve import JobConfig
from traincast.files.text import printable
from traincast.launch.write.files import WRITERS, launch_of
from traincast.predict.cluster_notes import cannot_launch, is_balanced, work_of
from traincast.predict.cost import format_money
from traincast.predict.energy import energy_note
from traincast.predict.request import Row
from traincast.predict.runnable import rules_broken_by
from traincast.predict.subclusters import LEAVE_OUT
from traincast.report import prediction_text
from traincast.report.narrator import Narrator
from traincast.report.notes import Notes
from traincast.report.rounding import about, duration, ends, energy, money, rounded, training_outcome
from traincast.report.wording import than, times_as_fast
from traincast.strategies.job import Job
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import TIE
from traincast.studies.plan.layouts import Finalist, LayoutPlan
from traincast.units import counted, format_bytes, format_seconds

Line = tuple[str, Literal["text", "code"]]


def layout_name(job: Job) -> str:
    """Return `tp 4, pp 4 (interleaved x5), dp 64 (ZeRO-1), micro-batch 1`."""
    mesh, settings, virtual = job.mesh, job.config, job.pipeline.virtual_stages
    parts = [f"{axis} {size}" for axis in ("tp", "cp", "ep") if (size := getattr(mesh, axis)) > 1]
    if mesh.ep > 1 and settings.ep_dispatch != "all-to-all":
        parts[-1] += f" ({settings.ep_dispatch})"
    if job.pipeline.stages > 1:
        schedule = settings.schedule
        chunks = f" x{virtual}" if virtual > 1 and schedule != "zb-v" else ""
        parts.append(f"pp {mesh.pp} ({schedule}{chunks}{', uneven' if settings.balance_stages else ''})")
    sharding, counted = str(settings.strategy), job.workload.is_counted
    if settings.strategy == "fsdp":
        sharding = f"ZeRO-{settings.zero_stage}" + (f" over {settings.shard_gpus} GPUs" if settings.shard_gpus else "")
    elif settings.strategy == "ddp" and settings.bucket_size and not counted:
        sharding += f", buckets of {settings.bucket_size / 2**20:.0f} MiB"
    if settings.sync_every:
        sharding += f", local SGD every {settings.sync_every:,} steps"
    balanced = ["balanced work"] if is_balanced(job) else []
    if not parts and not counted and balanced:
        return f"{sharding}, mean batch {job.workload.batch}, balanced work"
    if not parts and not counted:
        return f"{sharding}, batch {job.workload.batch}" if job.ranks > 1 else f"batch {job.workload.batch}"
    if mesh.stride("dp").size > 1:
        parts.append(f"dp {mesh.dp:,} ({sharding})")
    parts += [f"micro-batch {job.workload.batch}", *balanced]
    return ", ".join([*parts, *_savings(settings)])


def _savings(settings: JobConfig) -> Iterator[str]:
    if settings.recompute == "full" and settings.recompute_share < 1:
        yield f"{settings.recompute_share:.0%} of layers recomputed"
    elif settings.recompute != "none":
        yield f"{settings.recompute} recomputation"
    if settings.loss != settings.trainer.defaults.get("loss", "plain"):
        yield f"{settings.loss} loss"
    if settings.offload != "none":
        yield f"{settings.offload} offloaded"


def _name(one: Finalist) -> str:
    return layout_name(one.request.case.job())


def _rate(row: Row) -> tuple[float, str]:
    return (row["tokens_per_s"], "tokens/s") if row["tokens_per_s"] else (row["samples_per_s"], "samples/s")


def opening_lines(plan: LayoutPlan) -> list[str]:
    """Return the recommendation, and then how sure it is."""
    best, experiment = plan.finalists[0], plan.experiment
    row, case, (rate, unit) = best.row, best.request.case, _rate(best.row)
    step_s, low_s, high_s = ends(row, "step_s")
    mfu = f", {row['mfu']:.0%} MFU" if row["mfu"] else ""
    words = f"Run {case.workload().name} on {case.settings.nodes:,} x {case.topology.name} with {_name(best)}: "
    words += f"{about(rate, rate * step_s / high_s, rate * step_s / low_s, unit)}{mfu}."
    if experiment.training and row["train_s"]:
        words += f" Training on {experiment.training.length} {training_outcome(row, experiment.currency)}."
    if row.get("purchase_cost"):
        words += f" The hardware costs {format_money(row['purchase_cost'], experiment.currency)} to buy."
    if plan.present and row["gain"] >= TIE:
        words += f" That is {than(times_as_fast(1 + row['gain']))} the present layout."
    elif plan.present and plan.present.row["fits"] is not False:
        words = f"Keep the present layout: none is faster. The best of the search: {words[0].lower()}{words[1:]}"
    if not plan.decision:
        return [words, *hints(plan)]
    narrator = _narrator(plan.decision)
    return [words, f"{narrator.ties()} {narrator.chance()}".strip(), *hints(plan)]


def _narrator(decision: Decision) -> Narrator:
    return Narrator(decision, ["it", *(f"layout {at}" for at in range(2, len(decision.options) + 1))], [])


def _alternatives(plan: LayoutPlan) -> tuple[list[str], list[str]]:
    """Return a line for each alternative that beats the winner, and for each that does not."""
    faster, slower, best = list[str](), list[str](), plan.finalists[0].row["samples_per_s"]
    for request, speed, subcluster in sorted(plan.alternatives, key=lambda one: -one.speed):
        job, gain = request.case.job(), times_as_fast(speed / best)
        wins = speed >= best * (1 + TIE)
        if not subcluster:
            line = f"Sharing the samples by speed would be {gain} ({work_of(job)}), but {cannot_launch(job)}"
        elif wins:
            line = f"{LEAVE_OUT}: on {subcluster.words} it is {gain}, with {layout_name(job)} ({subcluster.flags})."
        else:
            line = f"On {subcluster.words}, the best layout is {gain}."
        (faster if wins else slower).append(line)
    return faster, slower


def hints(plan: LayoutPlan) -> list[str]:
    named = {one.request.case.settings.nodes for one in plan.alternatives if one.subcluster}
    nearby = [_hint(one, plan.finalists[0]) for one in plan.nearby if one.row["nodes"] not in named]
    return [*_alternatives(plan)[0], *nearby]


def _hint(other: Finalist, best: Finalist) -> str:
    """Return a sentence on a nearby size that trains better."""
    row, nodes, (rate, unit) = other.row, best.row["nodes"], _rate(other.row)
    gain = row["samples_per_s"] / best.row["samples_per_s"]
    if row["nodes"] == nodes:
        words = f"A global batch of {row['global_batch']:,} would be {times_as_fast(gain)}"
    elif row["nodes"] < nodes and gain >= 1:
        words = f"Fewer nodes are faster: {row['nodes']:,} would be {times_as_fast(gain)}"
    else:
        words = f"On {counted(row['nodes'], 'node')} each GPU would be {times_as_fast(gain * nodes / row['nodes'])}"
    result = duration(row["train_s"]) if row.get("train_s") else f"{rounded(rate)} {unit}"
    return f"{words} ({result}), with {_name(other)}."


def layout_table(plan: LayoutPlan) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells. The first two columns are words."""
    best, lines = plan.finalists[0], []
    for at, one in enumerate(plan.shown):
        row, (rate, unit) = one.row, _rate(one.row)
        cells = {"layout": f"{at + 1}. {_name(one)}", "held back by": _held_back(one, best)}
        cells["step"] = format_seconds(row["step_s"])
        if one is plan.present:
            cells["layout"] = f"now: {_name(one)}{'' if row['fits'] is not False else ' (does not fit)'}"
        cells[unit] = rounded(rate)
        if plan.present:
            cells["gain"] = "-" if one is plan.present else f"{row['gain']:+.0%}"
        if row["mfu"]:
            cells["MFU"] = f"{row['mfu']:.0%}"
        cells["memory"] = format_bytes(row["device_memory_bytes"])
        if plan.decision:
            cells["chance"] = "-" if one is plan.present else _narrator(plan.decision).chance_of(at)
        if row.get("train_s"):
            cells["time"] = duration(row["train_s"], best.row["train_s"])
        if row.get("train_cost"):
            cells["cost"] = money(row["train_cost"], plan.experiment.currency)
        if row["energy_kwh"]:
            cells["energy"] = energy(row["energy_kwh"])
        lines.append(cells)
    return list(lines[0]), [list(cells.values()) for cells in lines]


def _held_back(one: Finalist, best: Finalist) -> str:
    """Name the winner's largest loss; for a runner-up, the part of its step that is longest beside the winner's."""
    own, winner = _parts(one.row), _parts(best.row)
    if one is best:
        name = max(own.keys() - {"compute"}, key=lambda part: (own[part], part))
        return (
            f"{name}, {share:.0%} of the step" if (share := own[name] / one.row["step_s"]) >= TIE else "compute alone"
        )
    name = max(own, key=lambda part: own[part] - winner.get(part, 0.0))
    longer = (own[name] - winner.get(name, 0.0)) / best.row["step_s"]
    if name == "compute" and one.request.case.settings.recompute not in ("none", best.request.case.settings.recompute):
        name = "recomputation"
    return f"{name}, adding {longer:.1%}"


def _parts(row: Row) -> dict[str, float]:
    parts = {"compute": row["compute_s"] + row["copy_s"], "pipeline bubble": row["bubble_s"]}
    parts |= {"the host's launches": row["host_s"], "the slowest rank": row["straggler_s"], "input": row["input_s"]}
    return parts | {f"{axis} communication": seconds for axis, seconds in row["exposed_comm_by_axis"].items()}


def predict_command(plan: LayoutPlan) -> str:
    """Return the `predict` command of the winner."""
    experiment, row = plan.experiment, plan.finalists[0].row
    words = ["traincast", "predict", str(experiment.workloads[0]), "-t", str(experiment.topology)]
    words += ["--nodes", str(row["nodes"])]
    for key, value in row["settings"].items():
        words += ["--set", f"{key}={str(value).lower() if isinstance(value, bool) else value}"]
    for path in experiment.measured:
        words += ["--measured", path]
    return printable(shlex.join(words))


def warnings_of(plan: LayoutPlan) -> Iterator[str]:
    best = plan.finalists[0]
    if best.row["fits"] is None:
        yield "Memory was not checked: the trace recorded no activations, or the GPU is not a known one."
    elif best.row["tight"]:
        yield "This layout's memory is tight, so try it before you rely on it."
    if best.request.case.config.framework not in WRITERS:  # a launch names these among its differences
        yield from (f"It will not run as timed: {rule.sentence}." for rule in rules_broken_by(best.request.case))
    yield from plan.warnings


def notes_of(plan: LayoutPlan) -> Notes:
    best, found = plan.finalists[0], plan.search
    searched = (
        f"The search simulated {counted(found.simulated, 'layout')}. The others that it tries would not fit with room "
        "to spare, or are bound to be no faster. It keeps your precision, optimiser and kernels."
    )
    if (case := best.request.case).architecture:
        searched += f" It offers only what {case.config.framework} can run"
        searched += "." if case.config.origins["framework"] == "given" else "; set framework for another."
        if case.config.framework not in WRITERS:
            searched += " Launch files are written for megatron, torchtitan, deepspeed and huggingface."
    own = prediction_text.notes(case.job(), [best.prediction])
    decisive = [*reversed(plan.read[1:]), *(note for note in own.decisive if not note.startswith(LEAVE_OUT))]
    background = [*plan.read[:1], searched, *_alternatives(plan)[1], *own.background]
    if plan.training:
        background += [plan.training, energy_note(case)]
        if best.row["cost_per_hour"] is None:
            decisive.insert(0, "To get the cost, set node.price_per_hour.")
        elif "currency" not in plan.experiment.model_fields_set:
            background.append(f"Prices are taken to be in {plan.experiment.currency}; set currency for another.")
    return Notes(list(warnings_of(plan)), decisive, background)


def launch_lines(plan: LayoutPlan) -> Iterator[Line]:
    """Yield how to launch the winner, and how to predict it again."""
    if launch := launch_of(plan.finalists[0].request.case):
        yield " ".join([f"\n{launch.title} (-o writes the whole launch):", *launch.differences]), "text"
        lines = [" ".join(launch.lines)] if launch.lines[0].startswith("--") else launch.lines
        yield "\n".join(f"  {line}" for line in lines), "code"
    yield "\nTo change it and predict again:", "text"
    yield f"  {predict_command(plan)}", "code"
