"""A fake recording as a step of operations with FLOPs and bytes, with its blocks and gradients, but with no times."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from msgspec.structs import asdict, replace

from traincast.config.choices import Precision
from traincast.devices.op import ATTENTION_BACKWARD_RATIO, Op, StepPhase
from traincast.devices.roofline import ARITHMETIC
from traincast.errors import InputError
from traincast.traces.facts import Facts
from traincast.workloads.from_fake.recording import BlockMemory, FakeCall, FakeRecording, read_recording
from traincast.workloads.from_trace.model_size import model_size
from traincast.workloads.from_trace.operator_costs import Shape, cost_of, kind_of
from traincast.workloads.workload import Block, Gradient, Provenance, Traced, Workload

_SPLITTING = ("tp", "pp", "cp", "ep", "expert_tp")
_BY_RULE = (*ARITHMETIC, "norm", "pool", "embedding")  # the kernels of other kinds pass over each tensor once


@dataclass(frozen=True, eq=False)
class FakeStep:
    workload: Workload
    calls: Sequence[FakeCall]  # one for each operation
    memory: Sequence[BlockMemory]  # one for each block, or one in all


def read_step(path: Path) -> FakeStep:
    """Return one micro-batch and the update. Raises InputError for a damaged file, or a model that is split."""
    recording = read_recording(path)
    facts, ends = recording.facts, recording.pass_ends
    if split := next((group for group in facts.groups if group.axis in _SPLITTING and len(group.ranks) > 1), None):
        raise InputError(
            f"{path}: the script splits its model by {split.axis}, and a fake recording holds no exchanges; "
            "record the whole model and set pp, or give its config.json and set tp, cp or ep"
        )
    passes = len(ends) if _passes_are_alike(recording) else 1
    start = ends[-2] if passes > 1 else 0
    calls, end = recording.operations[start:], ends[-1] - start
    shapes = frozenset(parameter.shape for parameter in facts.parameters)
    shapes |= {shape for call in calls if (shape := _frozen_weight(call, facts))}
    ops = [_op(call, _phase(call, at >= end), shapes, facts) for at, call in enumerate(calls)]
    ready = sorted(zip(recording.ready_after, range(len(facts.gradient_order)), facts.gradient_order, strict=True))
    gradients = [(facts.parameters[index], max(0, at - start)) for at, _, index in ready]
    blocks = _blocks(recording, calls[:end]) if passes == len(ends) else ()
    batch = facts.batch and max(1, facts.batch // passes)
    workload = Workload(
        facts.model or path.absolute().parent.name,
        "cpu",
        tuple(ops),
        tuple(Gradient(one.bytes, at, one.name, one.dtype) for one, at in gradients),
        Provenance("projected", "", (*recording.notes, *_notes(facts, ops))),
        buffer_bytes=facts.buffer_bytes,
        batch=batch,
        image_size=facts.image_size,
        precision=facts.precision,
        activation_bytes=sum(block.saved for block in recording.memory),
        optimizer_bytes=facts.optimizer_bytes,
        update_bytes=recording.update_bytes and recording.update_bytes * (facts.shard_ranks or 1),
        traced=Traced(bucket_bytes=facts.bucket_bytes and min(facts.bucket_bytes, 2**31)),
        blocks=blocks,
        parameter_bytes=sum(parameter.bytes for parameter in facts.parameters),
        frozen_bytes=facts.frozen_bytes,
        frozen_parameters=facts.frozen_parameters,
        model=model_size(facts, ops, batch),
        defaults=tuple(_settings(facts, passes).items()),
    )
    return FakeStep(workload, calls, recording.memory)


def _passes_are_alike(recording: FakeRecording) -> bool:
    """Accumulation repeats the same products; a GAN's passes, say, do not."""
    passes = [recording.operations[start:end] for start, end in pairwise([0, *recording.pass_ends])]
    return len({tuple(call.name for call in calls if kind_of(call.name) in ARITHMETIC) for calls in passes}) == 1


def _frozen_weight(call: FakeCall, facts: Facts) -> Shape | None:
    """Return the second matrix of a forward product, which is a weight though `parameters` lists no frozen one."""
    if not facts.frozen_bytes or call.backward or call.name not in ("aten::mm", "aten::addmm"):
        return None
    matrices = [shape for shape in call.shapes if len(shape) == 2]
    return tuple(size for size in matrices[-1] if isinstance(size, int)) if matrices else None


def _phase(call: FakeCall, after_backward: bool) -> StepPhase:
    return "optimizer" if after_backward else "backward" if call.backward else "forward"


def _op(call: FakeCall, phase: StepPhase, weight_shapes: frozenset[Shape], facts: Facts) -> Op:
    kind = kind_of(call.name)
    if phase == "optimizer":  # the simulation shards the update, so a shard's is made whole
        traffic = (call.bytes + call.fixed_bytes) * (facts.shard_ranks or 1)
        return Op(call.name, phase, "elementwise", 0.0, flops=0.0, bytes=0.0, fixed_bytes=traffic)
    if call.attention:
        attention = replace(call.attention, precision=_precision_of(call, facts))
        flops = attention.forward_flops * (ATTENTION_BACKWARD_RATIO if attention.backward else 1)
        return Op(call.name, phase, "attention", 0.0, flops=flops, bytes=call.bytes, shape=attention)
    if kind in _BY_RULE and (cost := cost_of(call.name, call.shapes, call.dtypes, call.scalars, weight_shapes)):
        shape = cost.shape and replace(cost.shape, precision=_precision_of(call, facts))
        return Op(call.name, phase, kind, 0.0, 0.0, False, cost.flops, cost.bytes, cost.fixed_bytes, shape)
    known = kind not in ARITHMETIC and call.name.startswith(("aten::", "inductor::"))
    return Op(call.name, phase, kind, 0.0, flops=0.0 if known else None, bytes=call.bytes, fixed_bytes=call.fixed_bytes)


def _precision_of(call: FakeCall, facts: Facts) -> Precision:
    half: dict[str, Precision] = {"float16": "fp16", "bfloat16": "bf16"}
    return half.get(next(iter(call.dtypes), ""), "tf32" if facts.precisions.get("matmul") == "tf32" else "fp32")


def _blocks(recording: FakeRecording, calls: Sequence[FakeCall]) -> tuple[Block, ...]:
    """The seed of backward is made after the head has ended, so forward's blocks are taken never to go back."""
    facts = recording.facts
    turn = next((at for at, call in enumerate(calls) if call.backward), len(calls))
    forward = list(accumulate((call.block for call in calls[:turn]), max))
    backward = [-call.block for call in calls[turn:]]
    if backward != sorted(backward) or any(call.block >= len(facts.blocks) for call in calls):
        return ()
    return tuple(
        Block(
            forward=(bisect_left(forward, number), bisect_right(forward, number)),
            backward=(turn + bisect_left(backward, -number), turn + bisect_right(backward, -number)),
            working_bytes=memory.working,
            **asdict(replace(block, activation_bytes=memory.saved)),
        )
        for number, (block, memory) in enumerate(zip(facts.blocks, recording.memory, strict=True))
    )


def _settings(facts: Facts, passes: int) -> dict[str, bool | int | float | str]:
    settings: dict[str, bool | int | float | str] = {"accumulation": passes} if passes > 1 else {}
    if facts.gradient_as_bucket_view:
        settings["gradient_as_bucket_view"] = True
    if facts.zero_stage:
        stored = facts.reduce_dtype in (None, facts.parameters[0].dtype if facts.parameters else None)
        settings |= {"strategy": "fsdp", "zero_stage": facts.zero_stage}
        settings["reduce_precision"] = "stored" if stored else "compute"
        if facts.shard_ranks and any(group.axis == "dp_replicate" and group.ranks[1:] for group in facts.groups):
            settings["shard_gpus"] = facts.shard_ranks
    return settings


def _notes(facts: Facts, ops: Sequence[Op]) -> list[str]:
    notes = ["A fake recording has no input pipeline, and no host time but that of launching its kernels."]
    if unknown := sorted({op.name for op in ops if op.flops is None}):
        notes.append(f"The arithmetic of {', '.join(unknown)} is not known, so only the memory traffic is counted.")
    if facts.find_unused_parameters:
        notes.append("DDP's search for unused parameters, and its extra all-reduce, are left out.")
    return notes
