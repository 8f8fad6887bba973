"""A request with one key changed, and its speed without an interval."""

from dataclasses import replace

from traincast.calibration.timing import with_values
from traincast.engine.simulate import simulate
from traincast.predict.case import TOPOLOGY_KEYS
from traincast.predict.request import Request, uncertainty_from
from traincast.strategies.build import build_program


def changed(request: Request, key: str, value: object) -> Request:
    """`key` is as `--set` takes it. `value` is in seconds and bytes, and is not checked."""
    case = request.case
    if key.partition(".")[0] in TOPOLOGY_KEYS:
        return replace(request, case=replace(case, topology=with_values(case.topology, {key: value})))
    return replace(request, case=case.changed(**{key: value}))


def speed_of(request: Request) -> float:
    """Return samples a second; or passes, where the batch is not known. Raises InputError if it cannot run."""
    job = request.case.job()
    step_s = simulate(build_program(job), uncertainty_from(request.evidence)(job).centre).step_s
    return job.work_per_step / step_s
