"""Linear attention and state-space scans as one rank runs them, in the fused kernels of their authors.

No such kernel was measured: each is priced from its FLOPs and bytes. Context parallelism shares out the heads.
"""

from dataclasses import replace

from traincast.devices.op import Op
from traincast.models.architecture import Scan
from traincast.models.modules import Modules
from traincast.models.tape import FP32, Compute, Item, Send, Tape

SCAN = "scan"  # the end of the name of an operation that no measured kernel is like
SCAN_KERNELS = 5  # the decay's sum, the chunks' scores, their states, passing those on, and the output
BACKWARD_RATIO = 3  # backward computes the states again, and then two gradients for each product


def scan(modules: Modules, tape: Tape, name: str, whole: Scan) -> None:
    hidden, tp, tokens, size = modules.model.hidden, modules.config.tp, modules.tokens, modules.size
    own = replace(whole, heads=whole.heads // tp, groups=max(1, whole.groups // tp))
    modules.linear(tape, f"{name}.input", hidden, own.projected_width, "columns", bias=own.bias)
    spread: list[Op | Item] = []
    collect: list[Op | Item] = []
    if modules.config.cp > 1:
        spread.append(Send("all-to-all", tokens * own.projected_width * size, "cp"))
        collect.append(Send("all-to-all", tokens * own.inner * size, "cp"))
    tape.add(spread, spread)
    convolved, inner = tokens * own.convolved * size, tokens * own.inner * size
    modules.pointwise(tape, f"{name}.convolution", 2 * convolved, 3 * convolved, convolved)
    forward, backward = (
        unmeasured(modules, f"{name} {SCAN}", times * tokens * own.scan_flops(), times * tokens * _traffic(own, size))
        for times in (1, BACKWARD_RATIO)
    )
    trained = modules.parameters(tape, name, small=own.small_parameters)
    tape.add([forward], [Compute(backward, trained)], convolved)
    modules.pointwise(tape, f"{name}.gated_norm", 3 * inner, 5 * inner, 2 * inner)
    tape.add(collect, collect)
    modules.linear(tape, f"{name}.output", own.inner, hidden, "rows", bias=own.bias)


def _traffic(own: Scan, size: int) -> float:
    """Return the bytes that a token moves through the kernels, each of which writes its result for the next."""
    states = own.key_dim * own.inner / own.chunk
    if own.delta:  # keys and values are corrected within each chunk first, by a triangular system
        return size * (6 * own.heads * (own.key_dim + own.value_dim) + 4 * own.heads * own.chunk + 2 * states)
    return size * (3 * own.inner + 4 * own.groups * own.key_dim) + 4 * FP32 * states


def unmeasured(modules: Modules, name: str, flops: float, traffic: float, kernels: int = SCAN_KERNELS) -> Op:
    """Return fused kernels that have no model by shape."""
    launch_s = modules.ops.stream(name, 0, kernels=kernels).launch_s
    costs = float(flops), float(traffic)
    seconds = modules.ops.pricer.seconds(Op(name, "forward", "attention", 0.0, 0.0, False, *costs, kernels=kernels))
    return Op(name, "forward", "attention", seconds, launch_s, False, *costs, kernels=kernels)
