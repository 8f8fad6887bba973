"""One point's step in full, for a report to draw."""

from dataclasses import dataclass

from traincast.engine.simulate import Result
from traincast.predict.baseline import baseline_of
from traincast.predict.case import Case
from traincast.predict.prediction import Prediction, predict
from traincast.predict.request import Request, simulated, uncertainty_from
from traincast.strategies.build import memory_of, stage_memories
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory


@dataclass(frozen=True, eq=False)
class StepDetail:
    result: Result  # with its spans
    memories: list[Memory]  # of a GPU of each pipeline stage
    usable_bytes: float | None  # of a GPU's memory
    prediction: Prediction | None  # of a transformer or a split model, whose communication is told apart by axis


def step_detail(request: Request) -> StepDetail:
    job, prediction = request.case.job(), None
    if job.workload.model or job.mesh.dp < job.ranks:
        uncertainty = uncertainty_from(request.evidence)(job)
        prediction = predict(job, uncertainty, with_interval=False, baseline=baseline_of(request.case, job))
    return StepDetail(simulated(request), stage_memories(job), usable_bytes(request.case, job), prediction)


def usable_bytes(case: Case, job: Job) -> float | None:
    """Return how much of a GPU's memory the job's tensors can take, if the GPU is a known one."""
    device = case.device(job)
    return memory_of(job).usable_bytes(device.memory_bytes) if device and device.memory_bytes else None
