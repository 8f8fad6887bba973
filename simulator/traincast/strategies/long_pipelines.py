"""A long pipeline repeats itself, so only enough micro-batches are simulated to fill it, run steadily and drain it."""

from collections import Counter
from collections.abc import Container
from functools import lru_cache

from traincast.strategies.schedules.schedule import Pass, Pipeline, Schedule

# A round is as many micro-batches as there are stages. The second of three or four is free of filling and draining.
SIMULATED_ROUNDS = (3, 4)


@lru_cache(maxsize=512)
def passes_of(schedule: Schedule, pipeline: Pipeline, stage: int) -> list[Pass]:
    """Return a stage's passes, in the order that it runs them."""
    return schedule.passes(pipeline, stage)


@lru_cache(maxsize=256)
def shortened(schedule: Schedule, pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with fewer micro-batches, if each stage then still has a steady round; or else as it is."""
    stages, virtual, microbatches = pipeline
    if stages == 1 or schedule.in_two_phases or (virtual > 1 and microbatches % stages):
        return pipeline
    shorter = (
        pipeline._replace(microbatches=count * stages) for count in SIMULATED_ROUNDS if count * stages < microbatches
    )
    return next((one for one in shorter if all(_is_steady(schedule, one, stage) for stage in range(stages))), pipeline)


def _is_steady(schedule: Schedule, pipeline: Pipeline, stage: int) -> bool:
    passes = passes_of(schedule, pipeline, stage)
    counts = Counter(passes[at].kind for at in _steady_round(passes, pipeline.stages))
    return len(counts) == len({one.kind for one in passes}) and set(counts.values()) == {
        pipeline.stages * pipeline.virtual_stages
    }


def simulated(schedule: Schedule, pipeline: Pipeline) -> Pipeline:
    """Return the pipeline that stands for this one in time. Memory needs all the passes of one in two phases."""
    few = pipeline._replace(microbatches=SIMULATED_ROUNDS[0] * pipeline.stages)
    if schedule.in_two_phases and pipeline.stages > 1 and few.microbatches < pipeline.microbatches:
        return few
    return shortened(schedule, pipeline)


def steady_passes(schedule: Schedule, passes: list[Pass], stages: int) -> Container[int]:
    """Return the places of the passes that stand for those left out: one round, of both phases if there are two."""
    if schedule.in_two_phases:
        return {at for at, one in enumerate(passes) if one.microbatch // stages == 1}
    return _steady_round(passes, stages)


def _steady_round(passes: list[Pass], stages: int) -> range:
    """Return the places of the passes from where a stage finishes its first round to where it finishes its second."""
    ends = {one.microbatch: at + 1 for at, one in enumerate(passes)}
    return range(ends[stages - 1], ends[2 * stages - 1])
