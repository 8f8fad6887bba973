"""The update on one rank: the optimiser's state, its temporaries, and its operations."""

from typing import NamedTuple

from msgspec.structs import replace

from traincast.devices.op import Op
from traincast.models.modules import Modules
from traincast.models.tape import FP32

# Passes over a tensor as large as the weights. Fused, Adam reads the weight, its gradient and both moments, and writes
# all but the gradient. The others are counted on fake tensors.
ADAM_PASSES, FOREACH_ADAM_PASSES, ADAFACTOR_PASSES, SGD_PASSES, MUON_PASSES = 7, 17.5, 22, 8, 12
ADAFACTOR_COPIES = 2  # of the tensor at work, in transformers' implementation; twice as many to widen 16-bit weights
ADAFACTOR_KERNELS = 25  # for each tensor
QUANTISED_MOMENT_BYTES = 1 + FP32 / 256  # bitsandbytes keeps one scale for each block
MUON_PRODUCTS = 5 * 2.5  # five Newton-Schulz steps, of two products with the matrix and a smaller one


class Trained(NamedTuple):
    """The weights that a rank trains."""

    elements: int
    in_layers: int
    largest: int  # the elements of one tensor
    largest_in_layers: int
    tensors: int


class Update(NamedTuple):
    state_bytes: float  # with any fp32 copy of the weights
    temporary_bytes: float
    ops: list[Op]


def update_of(modules: Modules, trained: Trained) -> Update:
    size, framework, elements = modules.state_size, modules.framework, trained.elements
    state, temporary, traffic, kernels = _costs(modules, trained)
    if modules.weight_size < size:  # it also takes the gradients' norm, clears them, and copies the new weights
        state += elements * size
        traffic += elements * (2 * modules.gradient_size + size + modules.weight_size)
    if modules.gradient_size < size and not framework.tuned:
        temporary += elements * size  # the gradients are first copied to the type of the state
    ops = [modules.ops.stream(modules.config.optimizer, 0, fixed=traffic, kernels=kernels)]
    if modules.config.optimizer == "muon" and trained.in_layers:
        ops.append(_orthogonalise(modules, trained.in_layers))
    return Update(state, temporary, [replace(op, phase="optimizer") for op in ops])


def _costs(modules: Modules, trained: Trained) -> tuple[float, float, float, int]:
    """Return the bytes of the state, of the temporaries and of the traffic, and the number of kernels."""
    config, size = modules.config, modules.state_size
    whole = trained.elements * size
    match config.optimizer:
        case "adamw" if config.fused_optimizer:
            return 2 * whole, 0, ADAM_PASSES * whole, 1
        case "adamw":  # the roots of all second moments are taken at once
            return 2 * whole, whole, FOREACH_ADAM_PASSES * whole, 1
        case "adamw-8bit":
            moments = 2 * QUANTISED_MOMENT_BYTES * trained.elements
            return moments, 0, 3 * whole + 2 * moments, trained.tensors
        case "adafactor":  # its state is a row and a column of each matrix
            copies = ADAFACTOR_COPIES * FP32 // size * trained.largest * FP32
            return 0, copies, ADAFACTOR_PASSES * trained.elements * FP32, ADAFACTOR_KERNELS * trained.tensors
        case "muon":  # the embedding and the head keep AdamW
            layers = trained.in_layers * size
            return (
                2 * whole - layers,
                trained.largest_in_layers * FP32,
                MUON_PASSES * layers + ADAM_PASSES * (whole - layers),
                trained.tensors,
            )
        case "sgd":
            return whole, 0, SGD_PASSES * whole, 1


def _orthogonalise(modules: Modules, elements: int) -> Op:
    """Return Muon's products, as if all matrices were squares with the shorter side of a usual one."""
    model = modules.model
    side = modules.config.lora_rank or min(model.hidden, model.experts.ffn if model.experts else model.hidden)
    return modules.ops.product("muon", side, side, side, batch=max(1, round(MUON_PRODUCTS * elements / side**2)))
