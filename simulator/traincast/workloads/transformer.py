"""A transformer's training step on one rank, as a Workload: its blocks laid end to end, and the update.

Gradient clipping's all-reduce, the exchanges of a split loss, and logging are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import hypot
from typing import NamedTuple

from msgspec.structs import replace

from traincast.config.resolve import JobConfig
from traincast.config.settings import ABOUT
from traincast.devices.device import Device
from traincast.devices.kernels import is_measured
from traincast.devices.op import Op, StepPhase
from traincast.devices.price import Pricer
from traincast.errors import InputError
from traincast.fitted import FITTED
from traincast.models import blocks
from traincast.models.architecture import Architecture
from traincast.models.counts import forward_flops, parameter_count
from traincast.models.experts import imbalance
from traincast.models.modules import Modules
from traincast.models.optimizers import Trained, update_of
from traincast.models.tape import FP32, Compute, Item, OpMaker, Send, Tape, TrainedTensor
from traincast.workloads import projection_error
from traincast.workloads.workload import Block, Exchange, Gradient, ModelSize, Provenance, Sharding, Workload

COMPILED_LAUNCH_SHARE = 0.4  # of eager mode's host time for an operation; assumed


class _Pass(NamedTuple):
    """A block's pass, with places counted from its own first operation."""

    ops: list[Op]
    exchanges: list[Exchange]
    ready: list[tuple[int, TrainedTensor]]
    weight_ops: int


@dataclass
class _Step:
    gradient_size: int
    ops: list[Op] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)

    def extend(self, prefix: str, part: _Pass) -> tuple[int, int]:
        start, dtype = len(self.ops), "float32" if self.gradient_size == FP32 else "float16"
        self.ops += part.ops
        self.exchanges += [
            replace(one, issued_after=start + one.issued_after, awaited_before=start + one.awaited_before)
            for one in part.exchanges
        ]
        self.gradients += [
            Gradient(one.elements * self.gradient_size, start + at, prefix + one.name, dtype, one.axis)
            for at, one in part.ready
        ]
        return start, len(self.ops)


def transformer_workload(
    name: str, model: Architecture, device: Device, config: JobConfig, domain_gpus: int
) -> Workload:
    """Return one pass of a micro-batch. Raises InputError if the model cannot be split so."""
    if rule := model.broken_rule(config, name):
        raise InputError(rule)
    framework, batch, precision = config.trainer, config.batch, config.precision
    assert batch and precision and config.sequence
    if config.state_precision == "bf16" and precision in ("fp32", "tf32"):
        raise InputError(f"state_precision: bf16 needs a 16-bit precision, not {precision}")
    half = device.half_precision
    pricer = Pricer(
        device, half if precision == "fp8" else precision, tuned=framework.tuned, fp8_scaling=config.fp8_scaling
    )
    ops = OpMaker(pricer, config.launch_cost * (COMPILED_LAUNCH_SHARE if config.compiled else 1.0))
    modules = Modules(model, config, ops, batch, config.sequence, precision, domain_gpus)
    step, parts = _laid_out(modules)

    update = update_of(modules, _trained(step))
    step.ops += update.ops
    parameters = parameter_count(model, modules.sequence)
    source = (
        f"Counted from the model's shape ({parameters / 1e6:,.0f} million parameters; a sample is {modules.sequence:,} "
        f"tokens) as {config.framework} runs it, and priced kernel by kernel on {device.name}, "
        "with no measured step to pin it."
    )
    return Workload(
        name,
        device.name,
        tuple(step.ops),
        tuple(step.gradients),
        Provenance("projected", source, tuple(_notes(modules)), _error(modules)),
        exchanges=tuple(step.exchanges),
        batch=batch,
        precision=precision,
        activation_bytes=sum(block.activation_bytes for block in parts),
        optimizer_bytes=float(update.state_bytes),
        update_bytes=float(update.temporary_bytes),
        blocks=tuple(parts),
        parameter_bytes=sum(block.parameter_bytes for block in parts),
        frozen_bytes=sum(block.frozen_bytes for block in parts),
        sharding=Sharding(config.tp, config.cp, config.ep, config.expert_tp if model.experts else 1),
        defaults=tuple(item for item in framework.defaults.items() if not ABOUT[item[0]].operations),
        model=ModelSize(parameters, modules.sequence, _useful_flops(modules), config.padding),
    )


def _trained(step: _Step) -> Trained:
    sizes = [one.bytes // step.gradient_size for one in step.gradients]
    in_layers = [size for size, one in zip(sizes, step.gradients, strict=True) if one.name.startswith("layers")]
    return Trained(sum(sizes), sum(in_layers), max(sizes, default=0), max(in_layers, default=0), len(sizes))


def _useful_flops(modules: Modules) -> float:
    """Return the FLOPs of a sample's passes, without its padding or attention between its documents."""
    config = modules.config
    tokens = max(1, round(modules.sequence * (1 - config.padding)))
    document = min(config.document_length or tokens, tokens)
    return forward_flops(modules.model, document) * tokens / document * (2 if config.lora_rank else 3)


def _recomputed(config: JobConfig, count: int) -> list[bool]:
    """Return which layers backward computes again: the first, or in a pipeline some of each stage's."""
    again = round(count * config.recompute_share) if config.recompute == "full" else count
    if config.pp == 1:
        return [at < again for at in range(count)]
    return [(at + 1) * again // count > at * again // count for at in range(count)]


def _laid_out(modules: Modules) -> tuple[_Step, list[Block]]:
    model, step = modules.model, _Step(modules.gradient_size)
    layers = list(zip(model.layers, _recomputed(modules.config, len(model.layers)), strict=True))
    kinds = {(layer, again): blocks.layer(modules, layer, recomputed=again) for layer, again in dict.fromkeys(layers)}
    tapes = {"embeddings": blocks.embedding(modules)}
    tapes |= {f"layers.{at}": kinds[layer] for at, layer in enumerate(layers)} | {"head": blocks.head(modules)}
    if modules.config.recompute == "full" and modules.config.loss == "plain":
        # Autocast's cache is freed before the loss's backward pass, which holds a 16-bit copy of the logits more.
        cached = sum(kinds[layer].cast_bytes for layer in layers if layer[1])
        tapes["head"].working_bytes -= min(cached, tapes["head"].working_bytes / 4)
    passes = {id(tape): _passes_of(modules, tape) for tape in {id(tape): tape for tape in tapes.values()}.values()}
    forward = {name: step.extend("", passes[id(tape)][0]) for name, tape in tapes.items()}
    # Each tensor-parallel rank sends its own share to the next stage, with sequence parallelism or without.
    output = modules.tokens * model.hidden * modules.residual_size // modules.config.tp
    parts = []
    for name, tape in reversed(tapes.items()):
        backward, is_layer = passes[id(tape)][1], name.startswith("layers")
        tied = name == "head" and model.tied_embeddings and not modules.config.lora_rank
        block = Block(
            name,
            forward[name],
            step.extend(f"{name}." if is_layer else "", backward),
            parameter_bytes=sum(one.elements for _, one in backward.ready) * modules.weight_size,
            frozen_bytes=round(tape.frozen_bytes),
            activation_bytes=tape.saved_bytes,
            working_bytes=tape.working_bytes,
            output_bytes=output,
            is_layer=is_layer,
            weight_ops=backward.weight_ops,
            tied_bytes=tied * -(-model.vocabulary // modules.config.tp) * model.hidden * modules.gradient_size,
        )
        parts.append(block)
    return step, parts[::-1]


def _passes_of(modules: Modules, tape: Tape) -> tuple[_Pass, _Pass]:
    items = tape.backward_items()
    later = [
        item for item in items if modules.config.splits_backward and isinstance(item, Compute) and item.weights_only
    ]
    backward = [item for item in items if not any(item is one for one in later)] + later
    launch_s = modules.ops.launch_s
    forward, backward = _with_gaps(modules, tape.forward), _with_gaps(modules, backward)
    passes = _pass(forward, "forward", launch_s, 0), _pass(backward, "backward", launch_s, len(later))
    if modules.config.cuda_graphs:
        for one in passes:
            one.ops[:] = [replace(op, launch_s=0.0) for op in one.ops]
    return passes


def _with_gaps(modules: Modules, items: list[Item]) -> list[Item]:
    """Add the time for which an ordinary training loop leaves the GPU idle: for its data, its checks and its logs."""
    if not (items and modules.framework.leaves_gaps) or modules.config.cuda_graphs or modules.model.family != "decoder":
        return items
    busy_s = sum(item.op.seconds for item in items if isinstance(item, Compute))
    return [Compute(Op("gaps", "forward", "host", FITTED["script-gaps"] * busy_s)), *items]


def _pass(items: list[Item], phase: StepPhase, launch_s: float, weight_ops: int) -> _Pass:
    """Each exchange follows an operation of its own, which holds the host's time to launch it."""
    part = _Pass([], [], [], weight_ops)
    for item in items:
        at = len(part.ops)
        if isinstance(item, Send):
            part.ops.append(Op(f"launch {item.operation}", phase, "host", 0.0, launch_s))
            part.exchanges.append(Exchange(item.operation, item.bytes, at, at + 1 + item.beside, item.axis))
        else:
            part.ops.append(replace(item.op, phase=phase))
            part.ready.extend((at, parameter) for parameter in item.ready)
    return part


def _error(modules: Modules) -> float:
    if modules.framework.general and modules.model.family != "decoder":  # no such run was compared
        return projection_error.UNPINNED
    kernels = 0.0 if _kernels_known(modules) else projection_error.UNMEASURED_KERNELS
    unknown = 0.0 if modules.framework.validated else FITTED["error/unknown-framework"]
    return hypot(FITTED["error/known-framework"], kernels, unknown)


def _kernels_known(modules: Modules) -> bool:
    return is_measured(device := modules.ops.pricer.device) or device.is_fitted(modules.precision, "matmul")


def _notes(modules: Modules) -> Iterator[str]:
    device, precision = modules.ops.pricer.device, modules.precision
    if precision != "fp32" and getattr(device, f"{precision}_flops") is None:
        yield f"{device.name} has no fast {precision} arithmetic, so it computes at the rate of a wider type."
    if not _kernels_known(modules):
        yield f"No kernels were measured on GPUs like {device.name}, so its times follow from its data sheet."
    if modules.model.omitted:
        yield f"Left out: {', '.join(modules.model.omitted)}."
    if modules.framework.caution:
        yield modules.framework.caution
    if modules.model.experts and modules.config.ep > 1 and "expert_imbalance" not in modules.config.stated:
        load = imbalance(modules.model.experts, modules.config)
        yield (
            f"Routing is taken to be {modules.config.routing}, so the busiest GPU's experts get {load:.3g} times the "
            "mean of tokens; set routing or expert_imbalance to change that."
        )
