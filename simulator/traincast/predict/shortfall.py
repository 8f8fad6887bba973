"""For a job that does not fit in memory: by how much, and which changes would make it fit."""

from collections.abc import Iterator

from traincast.errors import InputError
from traincast.predict.case import Case
from traincast.strategies.build import host_memory_of, host_shortfall, memory_of
from traincast.strategies.job import Job
from traincast.units import counted, format_bytes

MAX_DOUBLINGS = 6
MAX_REMEDIES = 4


def shortfall(case: Case) -> str:
    job = case.job()
    device, needed = case.device(job), memory_of(job).device
    assert device
    over = needed - device.memory_bytes
    line = f"On {counted(job.ranks, 'GPU')} it needs {format_bytes(needed)} a GPU, {format_bytes(over)} too much."
    if host_over := host_shortfall(job):
        host = f"Offloading needs {format_bytes(host_memory_of(job))} of each host, {format_bytes(host_over)} too much."
        line = f"{line} {host}" if over > 0 else host
    remedies = [found for trials in _changes(case, job) if (found := _first_that_fits(trials))][:MAX_REMEDIES]
    if remedies:
        return f"{line} It would fit with {', or '.join(remedies)}."
    if together := _first_that_fits(_all_at_once(case, job)):
        return f"{line} No single change makes it fit, but these together do: {together}."
    return f"{line} No single change makes it fit; combine more GPUs, sharding, tp, pp and recompute."


def _changes(case: Case, job: Job) -> Iterator[list[tuple[str, Case]]]:
    """Yield, for each thing that can be changed, ever larger changes to it."""
    settings = job.config
    factors = [2**power for power in range(1, MAX_DOUBLINGS + 1)]

    batch = job.workload.batch or 1
    yield [(f"batch {batch // by}", case.changed(batch=batch // by)) for by in factors if batch >= by]
    stages = [stage for stage in (1, 3) if settings.strategy != "fsdp" or stage > settings.zero_stage]
    yield [(f"strategy fsdp and zero_stage {at}", case.changed(strategy="fsdp", zero_stage=at)) for at in stages]
    if model := case.architecture:
        yield [(f"recompute {kind}", case.changed(recompute=kind)) for kind in ("selective", "full")]
        for key in ("tp", "ep") if model.experts else ("tp",):
            ways = [getattr(settings, key) * by for by in factors]
            yield [(f"{key} {count}", case.changed(**{key: count})) for count in ways if count <= job.ranks]
        yield [(f"pp {settings.pp * by}", case.changed(pp=settings.pp * by)) for by in factors]
    if settings.strategy == "fsdp":
        yield [(f"{settings.nodes * by:,} nodes", case.changed(nodes=settings.nodes * by)) for by in factors]


def _all_at_once(case: Case, job: Job) -> list[tuple[str, Case]]:
    """Return the leanest form of the same layout, on ever more nodes."""
    settings, changes = job.config, []
    if (job.workload.batch or 1) > 1:
        case = case.changed(batch=1)
        changes.append("batch 1")
    if case.architecture and case.settings.recompute != "full":
        case = case.changed(recompute="full")
        changes.append("recompute full")
    if (settings.strategy, settings.zero_stage) != ("fsdp", 3):
        case = case.changed(strategy="fsdp", zero_stage=3)
        changes.append("strategy fsdp at zero_stage 3")
    sizes = (case.settings.nodes * 2**power for power in range(MAX_DOUBLINGS + 1))
    return [(", ".join([*changes, counted(nodes, "node")]), case.changed(nodes=nodes)) for nodes in sizes]


def _first_that_fits(trials: list[tuple[str, Case]]) -> str | None:
    for words, case in trials:
        try:
            if case.fits(case.job()):
                return words
        except InputError:
            continue
    return None
