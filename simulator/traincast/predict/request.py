"""One point of a sweep as one row of results: the prediction, memory and cost."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import log, prod
from typing import Any

from traincast.engine.simulate import Result, simulate
from traincast.errors import InputError
from traincast.predict.baseline import baseline_of
from traincast.predict.case import Case
from traincast.predict.cost import Pricing, cost_per_hour, purchase_cost
from traincast.predict.prediction import Prediction, predict
from traincast.predict.subclusters import faster_subcluster
from traincast.strategies.buckets import item_bytes
from traincast.strategies.build import build_program, host_memory_of, memory_of, stage_memories
from traincast.strategies.job import Job
from traincast.uncertainty.posterior import Posterior
from traincast.uncertainty.verdict import Verdict, judge
from traincast.units import counted

Row = dict[str, Any]

MAX_MISFITS, MAX_SURPRISES = 5, 3
NOT_SHOWN = "not known: slower than expected"
# A step that is recorded span by span is folded past these, and a pipeline is shortened past the last.
MAX_UNFOLDED_PASSES, MAX_UNFOLDED_EXCHANGES, MAX_DRAWN_PASSES = 8, 400, 2048


@dataclass(frozen=True)
class MeasuredCase:
    case: Case
    samples_per_s: float


@dataclass(frozen=True)
class Request:
    """One row to predict: all that it depends on, but for the content of the files that it names."""

    case: Case
    pricing: Pricing = "rent"
    evidence: tuple[MeasuredCase, ...] = ()


@lru_cache(maxsize=64)
def uncertainty_from(evidence: tuple[MeasuredCase, ...]) -> Posterior:
    if not evidence:
        return Posterior()
    from traincast.uncertainty.fit_throughput import fit_uncertainty  # SciPy loads only when there is something to fit

    return fit_uncertainty([(one.case.job(), one.samples_per_s) for one in evidence])


def predict_row(request: Request) -> tuple[Prediction, Row]:
    """Return the prediction and its row. Raises InputError if the point cannot run."""
    case, job = request.case, request.case.job()
    uncertainty = uncertainty_from(request.evidence)(job)
    prediction = predict(job, uncertainty, baseline=baseline_of(case, job))
    if _slowness_unexplained(request.evidence):
        prediction = replace(prediction, bottleneck=NOT_SHOWN)
    prediction = replace(prediction, notes=(*faster_subcluster(case, job, uncertainty.centre), *prediction.notes))
    memory, device = memory_of(job), case.device(job)
    return prediction, prediction.figures() | _model_figures(case, job, prediction) | {
        "batch": job.workload.batch,
        "global_batch": prediction.samples_per_step,
        "framework": job.config.framework,
        "memory_bytes": round(memory.total),
        "device_memory_bytes": round(memory.device),
        "low_device_memory_bytes": round(memory.low),
        "high_device_memory_bytes": round(memory.most_shown(device.memory_bytes) if device else memory.high),
        "host_memory_bytes": round(host_memory_of(job)),
        "fits": case.fits(job),
        "tight": case.is_tight(job),
        "cost_per_hour": cost_per_hour(job.allocation, request.pricing),
        "energy_kwh": None,  # of the whole training, once its length is given
        **({"purchase_cost": purchase_cost(job.allocation)} if request.pricing == "buy" else {}),
    }


def _model_figures(case: Case, job: Job, prediction: Prediction) -> Row:
    """Return a transformer's own figures. MFU counts nothing recomputed, against the dense peak of its precision."""
    workload, mesh, rate = job.workload, job.mesh, prediction.samples_per_s
    row: Row = {axis: getattr(mesh, axis) for axis in ("tp", "pp", "cp", "ep", "dp")}
    row |= {"parameters": None, "tokens_per_s": None, "mfu": None}
    if (model := workload.model) and rate:
        row |= {"parameters": model.parameters, "tokens_per_s": rate * model.tokens}
        gpus = [(part.own_ranks, case.device(part)) for part in job.parts or (job,)]
        peaks = [count * device.peak_flops(workload.precision) for count, device in gpus if device]
        row["mfu"] = rate * model.flops / sum(peaks) if len(peaks) == len(gpus) else None
    elif mesh.dp == job.ranks and mesh.ep == 1:
        trained = sum(one.bytes // item_bytes(one.dtype) for one in workload.gradients)
        if workload.frozen_parameters or not workload.frozen_bytes:
            row["parameters"] = trained + workload.frozen_parameters
    return row


def details(job: Job, prediction: Prediction) -> Row:
    """Return the keys of `predict --json` that hold more than one figure, and so are no columns of results.csv."""
    stages = stage_memories(job)
    return {
        "memory": memory_of(job).parts,
        "stage_memory": [memory.parts for memory in stages],
        "exposed_comm_by_axis": dict(prediction.breakdown.exposed_by_axis),
        "link_bytes": {link.kind: link.bytes for link in prediction.links},
    }


@lru_cache(maxsize=64)
def verdicts(evidence: tuple[MeasuredCase, ...]) -> list[Verdict]:
    jobs = [one.case.job() for one in evidence]
    return [judge(job, (job.samples or 0) / one.samples_per_s) for job, one in zip(jobs, evidence, strict=True)]


def _slowness_unexplained(evidence: tuple[MeasuredCase, ...]) -> bool:
    """Tell whether the runs are all slow, with no healthy or one-device run to show what slows them."""
    return bool(evidence) and all(one.outcome == "slow" and one.job.ranks > 1 for one in verdicts(evidence))


def surprises(evidence: tuple[MeasuredCase, ...], *, fitted: bool = True) -> list[str]:
    """Return what an answer must open with: the measured runs that are furthest outside their expected interval."""
    outside = [one for one in verdicts(evidence) if one.outcome != "expected"]
    outside.sort(key=lambda one: -abs(log(one.times_slower)))
    lines = list(dict.fromkeys(one.surprise() for one in outside))
    if more := len(lines[MAX_SURPRISES:]):
        lines[MAX_SURPRISES:] = [f"Outside the expected range too: {counted(more, 'more run')}."]
    if fitted and _slowness_unexplained(evidence):
        lines[-1] += " The predictions carry that on. A run on fewer GPUs would help to find its cause."
    return lines


def misfits(evidence: tuple[MeasuredCase, ...]) -> list[str]:
    """Return a warning for each measurement that the predictions do not pass through."""
    posterior, lines = uncertainty_from(evidence), []
    for at, one in enumerate(evidence):
        job = one.case.job()
        program = build_program(job)
        predicted = (program.samples or 0) / simulate(program, posterior(job, program).centre).step_s
        if cause := posterior.objection(at, predicted / one.samples_per_s):
            run = f"{job.workload.name} on {counted(job.ranks, 'device')}"
            lines.append(f"{run} was measured at {one.samples_per_s:,.1f} samples/s, which {cause}.")
    return lines[:MAX_MISFITS]


def simulated(request: Request, *, fold: bool | None = None) -> Result:
    """Return the central prediction's step, span by span. By default only a long step's repeats are folded."""
    job = request.case.job()
    if fold is None:
        fold = prod(job.pipeline) > MAX_UNFOLDED_PASSES or len(job.workload.exchanges) > MAX_UNFOLDED_EXCHANGES
    program = build_program(job, fold=fold, shorten=prod(job.pipeline) > MAX_DRAWN_PASSES)
    return simulate(program, uncertainty_from(request.evidence)(job).centre, record=True)


def predict_rows(requests: list[Request]) -> list[Row]:
    """Return a row for each. One that cannot run gets an `error`, and the rest go on."""
    rows: list[Row] = []
    for request in requests:
        try:
            prediction, row = predict_row(request)
            words = {"remedy": prediction.interval.remedy, "methods": list(prediction.methods)}
            rows.append(row | words | {"notes": list(prediction.notes)})
        except InputError as error:
            rows.append({"nodes": request.case.settings.nodes, "devices": request.case.devices, "error": str(error)})
    return rows
