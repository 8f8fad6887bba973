"""What a result says about a job on several kinds of node, or in several sites."""

from collections import Counter
from collections.abc import Iterator

from traincast.collectives.library import window_bytes
from traincast.engine.program import Program
from traincast.strategies.build import memory_of
from traincast.strategies.job import Job
from traincast.strategies.mixed import pace_s
from traincast.units import MIB, counted, format_bit_rate, format_bytes, format_seconds

# Frameworks whose launchers take an uneven split. Only a script of one's own gives replicas unequal samples.
UNEVEN_LAYERS = ("megatron", "megatron-bridge", "nemo", "torchtitan", "pytorch", "other")
UNEVEN_SAMPLES = ("pytorch", "tensorflow", "mxnet", "other")


def cluster_notes(job: Job, program: Program) -> Iterator[str]:
    for group in job.allocation.nodes_by_group:
        yield from group.graph.assumptions
        if group.graph.nic_link.transport != group.kind.network.link.transport and not group.graph.sockets_only:
            yield f"Some nodes have no RDMA, so the {group.kind.name} nodes speak TCP too."
    if len(job.parts) > 1:
        yield _work_note(job)
        yield from filter(None, [_memory_note(job), cannot_launch(job)])
    yield from _distance_notes(job, program)


def window_bound_s(job: Job, program: Program) -> float:
    """Return how long a step's transfers take between sites, where the window and not the link sets their rate."""
    if not job.allocation.cluster.fabric.sites:
        return 0.0
    return sum(
        count * bundle.bytes / bundle.max_rate
        for _, transfer, count in program.traffic
        for phase in transfer.phases
        for bundle in phase.bundles
        if bundle.load.longest_delay_s and bundle.max_rate < bundle.load.rate / 2
    )


def is_balanced(job: Job) -> bool:
    """Tell whether its parts take unequal work."""
    if job.pipeline.stages > 1:
        return job.config.balance_work and len({_pace_of_stage(job, stage) for stage in job.stages}) > 1
    return any(part.config is not job.config for part in job.parts)


def cannot_launch(job: Job) -> str | None:
    """Return why its framework cannot launch the job's uneven split, if it cannot."""
    framework = job.config.framework
    if not is_balanced(job) or framework in (UNEVEN_LAYERS if job.pipeline.stages > 1 else UNEVEN_SAMPLES):
        return None
    if job.pipeline.stages > 1:
        return f"{framework} cannot launch this uneven split: it takes no list of layers for its stages."
    return f"{framework} cannot launch this uneven split: it gives every replica the same samples."


def work_of(job: Job) -> str:
    """Return `h100 5 micro-batches of 1, a100 3 of 1`, or each kind's layers in a pipeline."""
    if job.pipeline.stages > 1:
        layers = Counter(chunk.stage for chunk in job.chunks for block in chunk.blocks if block.is_layer)
        held = {part: sorted({layers[stage] for stage in part.stages}) for part in job.parts}
        return ", ".join(
            dict.fromkeys(
                f"{_name(part)} stages {' or '.join(map(str, counts))} layers" for part, counts in held.items()
            )
        )
    shares = (
        f"{_name(part)} replicas {counted(part.config.accumulation, 'micro-batch')}"
        + (f" of {part.workload.batch}" if part.workload.batch else "")
        for part in job.parts
    )
    return ", ".join(dict.fromkeys(shares))


def _name(part: Job) -> str:
    return part.span.group.kind.name if part.span else ""


def _pace_of_stage(job: Job, stage: int) -> float:
    return max((pace_s(part) for part in job.parts if stage in part.stages), default=0.0)


def _work_note(job: Job) -> str:
    if is_balanced(job):
        weights = "" if job.pipeline.stages > 1 else " The script must weight each replica's loss by its samples."
        return f"On {job.ranks:,} GPUs, work is shared by speed: {work_of(job)}.{weights}"
    slowest, fastest = max(job.parts, key=pace_s), min(job.parts, key=pace_s)
    if (ratio := pace_s(slowest) / pace_s(fastest)) < 1.005:
        return "All kinds of node take equal work, and compute equally fast."
    line = f"All take equal work, so the {_name(slowest)} nodes set the pace: "
    line += f"they compute for {ratio:.3g} times as long as the {_name(fastest)} nodes."
    if job.config.balance_work:
        return f"{line} balance_work found no better split of this layout's samples or layers."
    return f"{line} Set balance_work to share it by speed."


def _memory_note(job: Job) -> str | None:
    fullest: dict[str, tuple[float, int]] = {}
    for part in job.parts:
        if part.device and part.device.memory_bytes:
            needs = memory_of(part).device, part.device.memory_bytes
            fullest[_name(part)] = max(needs, fullest.get(_name(part), needs))
    kinds = [f"{name} {format_bytes(needs)} of {format_bytes(has)}" for name, (needs, has) in fullest.items()]
    return f"Memory of each kind, on {job.ranks:,} GPUs: {', '.join(kinds)}." if kinds else None


def _distance_notes(job: Job, program: Program) -> Iterator[str]:
    if not (sites := job.allocation.cluster.fabric.sites) or len(job.allocation.site_edges) == 2:
        return
    crossing = [(task, transfer) for task, transfer, _ in program.traffic if transfer.longest_delay_s]
    if not crossing:
        return
    delay_s, axes = max(one.longest_delay_s for _, one in crossing), sorted({task.serves for task, _ in crossing})
    counts = Counter(sites.names[site] for site in sites.of_node[job.allocation.nodes])
    where = " and ".join(f"{name} ({counted(count, 'node')})" for name, count in counts.items())
    yield f"The job spans {where}, {format_seconds(delay_s)} apart. Its {' and '.join(axes)} traffic crosses."
    if job.pipeline.stages > 1 and len(job.allocation.site_edges) - 1 > len(counts):
        yield "Each site holds whole pipelines: number the nodes so that every stage takes an equal part of each site."
    window = window_bytes(job.allocation.cluster)
    yield (
        f"Between sites a window of {window / MIB:.3g} MiB holds each connection to "
        f"{format_bit_rate(window / (2 * delay_s))}, and no packet is taken to be lost. "
        "If your buffers are larger (tcp_wmem, tcp_rmem, NCCL_BUFFSIZE), set network.window."
    )
