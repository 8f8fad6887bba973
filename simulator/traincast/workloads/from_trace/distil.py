"""Trace to Workload: one steady step, with all that the traced cluster and the profiler added taken out.

The ranks are taken to run one program. Of a pipeline, one stage is kept, and of ranks that differ in speed, the mean.
"""

from collections import Counter

import numpy as np
from msgspec.structs import replace

from traincast.devices.catalogue import match_device
from traincast.devices.op import Op, Operation
from traincast.errors import InputError
from traincast.traces.blind_spots import NO_KERNELS
from traincast.traces.trace import Trace
from traincast.workloads.from_trace import overheads
from traincast.workloads.from_trace.blocks import find_blocks
from traincast.workloads.from_trace.delays import pipeline_bubble, start_delays
from traincast.workloads.from_trace.gradients import find_gradients
from traincast.workloads.from_trace.model_size import model_size
from traincast.workloads.from_trace.ops import build_ops, image_batch, precision_of
from traincast.workloads.from_trace.passes import Passes, find_passes
from traincast.workloads.from_trace.renumber import renumbered
from traincast.workloads.from_trace.replicated_state import ddp_settings
from traincast.workloads.from_trace.roles import Use
from traincast.workloads.from_trace.sharded_state import find_sharded_state
from traincast.workloads.from_trace.stalls import stall_notes, with_gaps_apart
from traincast.workloads.from_trace.steady_step import MAX_RANKS, SteadyStep, how_traced, steady_step, with_fetch
from traincast.workloads.from_trace.timeline import TracedTimeline
from traincast.workloads.from_trace.traced_mesh import TracedMesh, find_mesh
from traincast.workloads.workload import UNNAMED_GPU, Exchange, Provenance, Sharding, Workload

UNEXPLAINED = 0.05  # the share of a step in unexplained gaps from which they are worth a note
HOST_BOUND = 0.1  # likewise for the share in which the device waited for a host that the profiler may have slowed
LATE_STARTS = 0.03  # and for the share by which collectives started late
BUBBLE = "pipeline bubble"

_RECORD = 'record a few steps with "traincast trace -o DIR -- python train.py"'


def distil(trace: Trace, like: Workload | None = None) -> Workload:
    """Return the trace's steady step. `like` lends gradient sizes to a trace that has none.

    Raises InputError, saying how to record it, if the trace lacks what a prediction needs.
    """
    if any(rank.lacks_kernels for rank in trace.ranks):
        raise InputError(f"{trace.path}: {NO_KERNELS}")
    ranks = [rank for rank in trace.ranks if rank.steps]
    steady = steady_step(ranks[:: -(-len(ranks) // MAX_RANKS)]) if ranks else None
    if steady is None or not steady.timeline.marks.passes(steady.timeline.step):
        missing = "no backward pass" if steady else "no step"
        raise InputError(f"{trace.path}: holds no training step ({missing} was found); {_RECORD}")
    speed = overheads.unprofiled_speed(trace, steady.sources)
    timeline = overheads.without_profiler(steady.timeline, speed.ratio) if speed else steady.timeline
    timeline, uses = with_fetch(timeline, steady.fetch_s), steady.collectives
    mesh = find_mesh(timeline.marks.rank, uses)
    workload = _whole_step(trace, steady, timeline, mesh, like, speed)

    passes = _passes(workload, timeline, uses)
    workload = _with_communication(trace, replace(workload, blocks=find_blocks(passes)), passes, uses, mesh)
    pieces = with_gaps_apart(workload.ops, timeline)
    sends = [use.collective for use in uses if use.operation == "send-receive" and mesh.axis(use) == "pp"]
    for at, seconds in pipeline_bubble(timeline, sends).items():
        pieces[at].insert(0, Op(BUBBLE, workload.ops[at].phase, "other", seconds * (speed.ratio if speed else 1)))
    if not passes.alike:
        return renumbered(workload, pieces)
    return _as_one_pass(renumbered(workload, passes.as_one(pieces)), passes.count)


def _whole_step(
    trace: Trace,
    steady: SteadyStep,
    timeline: TracedTimeline,
    mesh: TracedMesh,
    like: Workload | None,
    speed: overheads.Unprofiled | None,
) -> Workload:
    """Return the step's compute and memory, with an operation for each row of the timeline."""
    rank, facts, ops = timeline.marks.rank, timeline.marks.rank.facts, build_ops(timeline)
    gradients = find_gradients(trace, timeline, steady.collectives, mesh, like)
    buffers = tuple(c.bytes for c, role, _ in steady.collectives if role == "buffers" and c.bytes)
    if not buffers:
        buffers = facts.buffer_bytes if facts else like.buffer_bytes if like else ()
    # Only the first stage of a pipeline sees the batch.
    batch = next((one.facts.batch for one in trace.ranks if one.facts and one.facts.batch), None)
    images, side = image_batch(rank, timeline, ops) or (0, 0)
    notes = [*trace.notes, *mesh.notes, *gradients.notes, *_notes(trace, steady, speed)]
    if images and not batch:
        batch = images * len(timeline.marks.passes(timeline.step))
        notes.append(f"The batch of {batch} is read from the first convolution's input.")
    device = match_device(rank.device_name) if len(rank.device) else None
    steps = "1 step" if len(steady.sources) == 1 else f"the mean of {len(steady.sources)} steps"
    spread = float(np.std([source.seconds.sum() for source in steady.sources]) / max(timeline.seconds.sum(), 1e-12))
    made = "Simulated" if trace.simulated else "Measured"
    return Workload(
        name=(facts and facts.model) or trace.path.absolute().name.partition(".")[0] or "trace",
        device=device.name if device else (rank.device_name or UNNAMED_GPU) if len(rank.device) else "cpu",
        ops=ops,
        gradients=gradients.ready,
        provenance=Provenance(
            "projected" if trace.simulated else "measured",
            f"{made}: {steps} of the {trace.format} trace {trace.path.absolute().name}.",
            tuple(notes),
            speed.error if speed else spread / len(steady.sources) ** 0.5,
        ),
        gradients_are_buckets=gradients.are_buckets,
        buffer_bytes=tuple(buffers),
        input=steady.input,
        batch=batch,
        image_size=(facts and facts.image_size) or side or None,
        precision=facts.precision if facts else precision_of(timeline, ops),
        jitter=overheads.find_jitter(trace),
        activation_bytes=facts.activation_bytes if facts else None,
        optimizer_bytes=facts.optimizer_bytes if facts else None,
        traced=how_traced(trace, steady, timeline),
        parameter_bytes=sum(one.bytes for one in facts.parameters) if facts and facts.parameters else None,
        frozen_bytes=facts.frozen_bytes if facts else 0,
        sharding=mesh.sharding,
        model=model_size(facts, ops, batch) if mesh.sharding == Sharding() else None,
    )


def _passes(workload: Workload, timeline: TracedTimeline, uses: list[Use]) -> Passes:
    """Like passes are made one where the simulation must do something in each: shard, or pass between stages."""
    facts, sharded = timeline.marks.rank.facts, workload.traced.strategy == "fsdp"
    has_blocks = bool(facts and facts.blocks) and not any(use.role == "earlier gradients" for use in uses)
    divides = not (workload.batch or 0) % len(timeline.marks.passes(timeline.step))
    may_fold = (sharded or has_blocks) and divides and workload.sharding.pp == 1
    last_ready = max((gradient.ready_after for gradient in workload.gradients), default=0)
    return find_passes(timeline, workload.ops, last_ready, may_fold=may_fold)


def _with_communication(
    trace: Trace, workload: Workload, passes: Passes, uses: list[Use], mesh: TracedMesh
) -> Workload:
    """Add the settings under which a strategy sends what the job's own did. All other collectives become exchanges."""
    timeline, traced = passes.timeline, workload.traced
    sized = all(use.collective.bytes is not None for use in uses)
    if traced.strategy == "fsdp" and sized:
        state = find_sharded_state(timeline, uses, passes, mesh)
        settings, notes, explained = state.settings, [state.note], {id(use) for use in state.explained}
        traced = replace(traced, units=state.units, shards=state.shards)
        if not timeline.marks.rank.facts:
            workload = replace(workload, frozen_bytes=round(sum(unit.frozen_bytes for unit in state.units)))
    else:
        settings, notes = ddp_settings(passes, uses, workload)
        explained = {id(use) for use in uses if use.role in ("gradients", "buffers", "parameters", "shards")}
    others = [use for use in uses if id(use) not in explained and not (passes.alike and passes.is_between(use))]
    if unsized := next((use.collective.operation for use in others if use.collective.bytes is None), None):
        raise InputError(
            f"{trace.path}: holds no message sizes for its {unsized} collectives, which a prediction needs; "
            f"{_RECORD} or with torch.profiler.profile(record_shapes=True)"
        )
    exchanges = tuple(
        Exchange(use.operation, use.collective.bytes or 0, *timeline.place(use.collective), mesh.axis(use))
        for use in others
        if use.collective.group_size != 1 or trace.world_size == 1
    )
    sent: Counter[Operation] = Counter()
    for use in uses:
        sent[use.operation] += (use.collective.bytes or 0) * (use.collective.group_size != 1)
    traced = replace(traced, sent=tuple(sent.items()) if sized and trace.world_size > 1 else None)
    workload = replace(workload, exchanges=exchanges, traced=traced, defaults=tuple(settings.items()))
    return workload.noted(*notes, *_exchange_notes(exchanges, others))


def _as_one_pass(workload: Workload, count: int) -> Workload:
    return replace(
        workload,
        batch=workload.batch and workload.batch // count,
        input=workload.input and replace(workload.input, batch_s=workload.input.batch_s / count),
        defaults=(*workload.defaults, ("accumulation", count)),
    ).noted(f"The traced step has {count} like passes, so accumulation is {count} and batch is that of one pass.")


def _exchange_notes(exchanges: tuple[Exchange, ...], uses: list[Use]) -> list[str]:
    notes = []
    if exchanges:
        span = "span all ranks" if all(one.axis == "world" for one in exchanges) else "run on their axes"
        notes.append(
            f"Collectives that are not gradient sync ({len(exchanges)} a step) keep their sizes, {span}, "
            "and are awaited at the earliest point that the trace allows."
        )
    if any(use.collective.operation == "other" and use.role == "exchange" for use in uses):
        notes.append("Reduces, gathers and scatters are costed as broadcasts.")
    return notes


def _notes(trace: Trace, steady: SteadyStep, speed: overheads.Unprofiled | None) -> list[str]:
    timeline, notes = steady.timeline, stall_notes(steady.timeline.marks.rank)
    step_s = timeline.step.seconds
    if speed and abs(speed.ratio - 1) > 0.1:
        notes.append(f"Unprofiled steps computed for {speed.ratio:.0%} of the profiled time; times are scaled to that.")
    if not speed and not trace.simulated:
        waited = 1 - (timeline.seconds.sum() + timeline.copies[:2].sum()) / max(overheads.period(timeline), 1e-12)
        effect = (
            f", and may be large: the device waits for the host for {waited:.0%} of a step"
            if waited > HOST_BOUND
            else ""
        )
        notes.append(f'The profiler\'s overhead is still in these times{effect}. "traincast trace" takes it out.')
    if len(timeline.marks.rank.steps) == 1:
        notes.append("The trace holds one step, which may not be a steady one.")
    if (share := float(timeline.seconds @ timeline.stalled) / step_s) > UNEXPLAINED:
        notes.append(
            f"For {share:.0%} of a step the device had work queued but shows none running. That time is kept as it is "
            "on any device and at any batch, though it may be kernels that the profiler missed."
        )
    if steady.input and steady.input.prefetch and not steady.fetch_s:
        notes.append("The job waited for its input, so its loader's rate is taken from the traced step.")
    if (late := float(np.sum(start_delays(timeline, steady.collectives))) / step_s) > LATE_STARTS:
        notes.append(
            f"Collectives started later than they could have, by {late:.0%} of a step in all. Predictions leave that "
            "out, so they are too fast where communication sets the step."
        )
    facts = timeline.marks.rank.facts
    if facts and len(set(facts.precisions.values())) > 1:
        classes = " and ".join(f"{kind} in {precision}" for kind, precision in facts.precisions.items())
        notes.append(f"The job runs {classes}. A move to another GPU takes all as {facts.precision}, the commoner.")
    if overheads.find_jitter(trace) and len(trace.ranks) == 1:
        notes.append("With one rank recorded, all its step-to-step spread is taken to be independent between ranks.")
    return notes
