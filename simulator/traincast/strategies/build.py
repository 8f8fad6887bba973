"""From a workload and its settings to a Job, and from a Job to its Program and its memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import inf, prod

from traincast.config.resolve import JobConfig, resolve
from traincast.config.settings import Settings
from traincast.engine.program import Program, RankClass
from traincast.errors import InputError
from traincast.fitted import FITTED
from traincast.network.topology import Topology
from traincast.strategies.across_sites import placed_on_sites
from traincast.strategies.allocation import Allocation, allocate
from traincast.strategies.handovers import handovers_of
from traincast.strategies.jitter import jitter_of
from traincast.strategies.job import Job
from traincast.strategies.long_pipelines import SIMULATED_ROUNDS, simulated
from traincast.strategies.memory import Memory, peak_memory
from traincast.strategies.mixed_program import joined_program
from traincast.strategies.offload import Offloading
from traincast.strategies.schedules.schedule import Pipeline
from traincast.strategies.stage import StageBuilder, stage_name
from traincast.strategies.step import Segments
from traincast.strategies.strategy import Strategy
from traincast.strategies.table import STRATEGIES
from traincast.strategies.timeline import ByIdentity, timeline_of
from traincast.units import counted
from traincast.workloads.load import facts_of
from traincast.workloads.workload import Workload

MAX_PIECES = 300_000


def configured(workload: Workload, settings: Settings, ranks: int) -> JobConfig:
    """Return the configuration for a workload that is already built, resolving settings that are still open."""
    return settings if isinstance(settings, JobConfig) else resolve(settings, facts_of(workload), ranks)


def job_on(workload: Workload, settings: Settings, allocation: Allocation) -> Job:
    """Return the job placed on its nodes. Raises InputError for a layout that cannot run."""
    return _job(ByIdentity(workload), ByIdentity(configured(workload, settings, allocation.ranks)), allocation)


@lru_cache(maxsize=32)
def _job(workload: ByIdentity[Workload], config: ByIdentity[JobConfig], allocation: Allocation) -> Job:
    """A case that is asked for its job again gets the same one, and so shares its program and its results."""
    job = Job(workload.value, config.value, allocation)
    if job.mesh.pp > 1 and job.chunks:
        stages, virtual, microbatches = job.pipeline
        # Listing the passes of an overlong pipeline would itself take minutes, so they are counted first.
        _check_pieces(job, 2 * stages * virtual * min(microbatches, SIMULATED_ROUNDS[0] * stages))
        _check_pieces(job, 2 * prod(job.shortened))
        job.passes(job.shortened, 0)
    return placed_on_sites(job)


def place(workload: Workload, settings: Settings, topology: Topology, nodes: int, per_node: int | None = None) -> Job:
    """Return the job alone on a cluster. Raises InputError if the cluster is too small."""
    config = configured(workload, settings, nodes * (per_node or topology.node.devices))
    allocation = allocate(topology, nodes, per_node, extra_nodes(config, nodes), config.library == "gloo")
    return job_on(workload, config, allocation)


def extra_nodes(settings: Settings, nodes: int) -> int:
    """Return how many nodes a job takes besides those of its workers."""
    return STRATEGIES[settings.strategy].extra_nodes(settings, nodes)


def strategy_of(job: Job) -> Strategy:
    kind = STRATEGIES["local-sgd" if job.config.sync_every else job.config.strategy]
    strategy = kind(job) if kind.applies(job) else Strategy(job)
    return strategy if job.config.offload == "none" else Offloading(job, strategy)


def host_memory_of(job: Job) -> float:
    """Return the bytes that offloading keeps in the fullest host's memory."""
    if job.parts:
        return max(map(host_memory_of, job.parts))
    if not isinstance(strategy := strategy_of(job), Offloading):
        return 0.0
    return max(map(strategy.host_bytes, job.stages)) * (job.span or job.allocation).per_node


def host_shortfall(job: Job) -> float:
    """Return the bytes by which a host's memory is too small; zero where its size is not known."""
    if job.parts:
        return max(map(host_shortfall, job.parts))
    installed = (job.span.group.kind if job.span else job.allocation.cluster.topology).node.host_memory
    return max(0.0, host_memory_of(job) - installed) if installed else 0.0


@lru_cache(maxsize=8)
def stage_memories(job: Job) -> list[Memory]:
    if job.parts:
        own = {part: stage_memories(part) for part in job.parts}
        held = ([own[part][stage] for part in job.parts if stage in part.stages] for stage in job.stages)
        return [max(memories, key=lambda memory: memory.total) for memories in held]
    strategy = strategy_of(job)
    return [peak_memory(job, stage, strategy.memory) for stage in range(job.pipeline.stages)]


def memory_of(job: Job) -> Memory:
    """Return what the fullest device holds."""
    job = fullest_part(job)
    return max(stage_memories(job)[job.stages.start : job.stages.stop], key=lambda memory: memory.total)


@lru_cache(maxsize=8)
def fullest_part(job: Job) -> Job:
    """Return the part of a mixed job that needs the largest share of its GPUs' memory; of any other job, itself."""
    if not job.parts:
        return job
    return max(job.parts, key=lambda part: memory_of(part).device / ((part.device and part.device.memory_bytes) or inf))


@lru_cache(maxsize=8)
def build_program(job: Job, *, fold: bool = True, shorten: bool = True) -> Program:
    """Return one step of the job. Raises InputError for a layout that cannot run.

    Without `fold`, every repeat is spelt out, as it must be where other jobs share the links. Without `shorten`, a
    long pipeline keeps all its micro-batches, and a long pass all its layers.
    """
    if job.parts:
        return joined_program(job, lambda part: build_program(part, fold=fold, shorten=shorten))
    workload, settings, strategy = job.workload, job.config, strategy_of(job)
    drifting = strategy.drifting_groups()
    segments: Segments | None = {} if fold and not drifting else None

    loads_data = bool(workload.input or settings.input_samples_per_s)
    pipeline = simulated(job.schedule, job.pipeline) if fold and shorten and not loads_data else job.pipeline
    _check_length(job, pipeline, fold)

    handovers = handovers_of(job.whole or job)

    def stage(number: int) -> StageBuilder:
        return StageBuilder(job, strategy, pipeline, number, segments, handovers, shorten)

    per_node, stages = job.allocation.per_node, job.pipeline.stages
    ranks_on = job.allocation.ranks_on
    if drifting:
        classes = [
            RankClass(
                f"{class_name(slowdown)}, group {number}",
                ranks_on(nodes),
                stage(0).build(nodes),
                slowdown,
                waits_for=per_node,
                start_s=workload.compute_s * number / len(drifting),
            )
            for number, (slowdown, nodes) in enumerate(drifting)
        ]
    elif stages > 1:
        classes = [
            RankClass(
                stage_name(at),
                job.mesh.stage_ranks,
                stage(at).build(job.allocation.nodes),
                _slowest(job, at),
                job.ranks,
            )
            for at in range(stages)
        ]
    else:
        streams = stage(0).build(job.allocation.nodes)
        classes = [
            RankClass(class_name(slowdown), ranks_on(nodes), streams, slowdown, ranks_on(nodes))
            for slowdown, nodes in job.nodes_by_slowdown.items()
        ]
    program = Program(
        tuple(classes),
        samples=job.samples,
        jitter=jitter_of(job),
        bookkeeping=bookkeeping_of(job, strategy),
        synchronous=not drifting,
        overlap_slowdown=_overlap_slowdown(job, strategy),
        stages=stages,
        flushes=stages > 1 and job.schedule.flushes and not loads_data,
        skipped_microbatches=job.pipeline.microbatches - pipeline.microbatches,
    )
    return replace(program, notes=tuple(dict.fromkeys([*_notes(job, program), *strategy.notes])))


def _check_length(job: Job, pipeline: Pipeline, fold: bool) -> None:
    stages, virtual, microbatches = pipeline
    if fold and timeline_of(job.workload).self_contained:
        count = 2 * stages * virtual * microbatches
    else:
        count = microbatches * (len(job.workload.exchanges) + 2 * max(len(job.workload.blocks), stages * virtual))
    _check_pieces(job, count)


def _check_pieces(job: Job, count: int) -> None:
    if count > MAX_PIECES:
        stages, virtual, microbatches = job.pipeline
        raise InputError(
            f"{microbatches:,} micro-batches through {counted(stages * virtual, 'chunk')} of the model pass the limit "
            f"of {MAX_PIECES:,} simulated passes and exchanges; "
            "use a larger batch, fewer stages or a smaller global batch"
        )


def class_name(slowdown: float) -> str:
    if slowdown < 1:
        return f"ranks {1 / slowdown:g} times faster"
    return "ranks" if slowdown == 1 else f"ranks {slowdown:g} times slower"


def _slowest(job: Job, stage: int) -> float:
    """All replicas wait for the slowest, which is taken to hold the slowest node of every stage."""
    ranks, per_node = job.mesh.stage(stage), job.allocation.per_node
    return float(job.slowdowns[ranks.start // per_node : ranks[-1] // per_node + 1].max())


def _notes(job: Job, program: Program) -> Iterator[str]:
    workload, algorithm, strategy = job.workload, job.config.algorithm, job.config.strategy
    forced = algorithm != "auto" and job.ranks > 1
    if forced and not any(transfer.algorithm.startswith(algorithm) for transfer in program.transfers()):
        yield f"The algorithm {algorithm} applies to none of {strategy}'s transfers here."
    if workload.traced.strategy == "fsdp" and strategy != "fsdp":
        yield f"The job was traced under FSDP, whose copies stay in its times under {strategy}."
    if job.ranks != workload.traced.ranks and any(exchange.axis == "world" for exchange in workload.exchanges):
        yield "Collectives that are not gradient sync keep their traced buffer sizes, and span all ranks."
    groups = {task.group for task, _, _ in program.traffic if task.group and task.group.size > 1}
    if len(job.allocation.nodes) > 1 and not all(group.tiles(job.allocation.per_node) for group in groups):
        yield "Some groups of ranks straddle nodes unevenly; each is simulated as the widest of its kind."


def bookkeeping_of(job: Job, strategy: Strategy) -> float:
    """Return the framework's overhead as a share of the step; zero if the trace includes it, or on gloo."""
    if job.ranks == 1:
        return 0.0
    if job.config.bookkeeping is not None:
        return job.config.bookkeeping
    return strategy.bookkeeping if job.workload.traced.ranks == 1 and job.config.library in ("nccl", "mpi") else 0.0


def _overlap_slowdown(job: Job, strategy: Strategy) -> float | None:
    """Return the extra time of compute beside any transfer: as set, or as traced. None leaves it to the library."""
    workload, traced = job.workload, job.workload.traced
    if job.config.overlap_slowdown:
        return job.config.overlap_slowdown - 1
    if workload.on_cpu:  # gloo's share of the cores follows the rate of the links, which a traced factor does not
        return None
    if job.config.library == "gloo":  # it takes CPU time, which a GPU does not miss
        return 0.0
    is_counted = workload.is_counted and job.config.offload == "none"
    if (
        is_counted
        and job.config.library == "nccl"
        and strategy.uses_collectives
        and job.allocation.cluster.node_graph.nvlink
    ):
        return FITTED["overlap/transformer"]
    as_traced = job.config.library == traced.library and strategy.uses_collectives
    return max(0.0, traced.overlap_slowdown - 1) if as_traced and traced.overlap_slowdown else None
