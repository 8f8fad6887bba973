"""A mixture of experts as one rank runs it, after Megatron Core's all-to-all dispatcher (arXiv:2504.14960).

Tokens are routed evenly but for `expert_imbalance`: all ranks then wait for the one whose experts get most.
"""

from traincast.devices.op import Op
from traincast.models.architecture import Experts, Mlp
from traincast.models.modules import Modules
from traincast.models.tape import FP32, Item, Send, Tape

TOKEN_MULTIPLE = 16  # each expert's tokens are padded to suit the tensor cores
ROUTING_KERNELS = 8  # softmax, top-k, the balancing loss, and sorting the choices


def mixture(modules: Modules, tape: Tape, name: str, experts: Experts) -> None:
    model, config, own = modules.model, modules.config, modules.own_tokens
    ways, held = config.expert_tp, experts.count // config.ep
    routed = own * experts.top_k
    received = round(routed * (config.expert_imbalance if config.ep > 1 else 1.0))
    hidden = experts.latent or model.hidden
    row, scores = hidden * modules.size, own * experts.count * FP32
    modules.linear(
        tape, f"{name}.router", model.hidden, experts.count + experts.shared_gate, tokens=own, in_layer=False
    )
    for _ in range(ROUTING_KERNELS // 2):
        modules.pointwise(tape, f"{name} routing", 4 * scores, 4 * scores, scores / 4)
    dispatch = (
        [Send("all-to-all", round(received * _distinct_share(modules, experts) * row), "ep")] if config.ep > 1 else []
    )
    gather = [Send("all-gather", received * ways * row, "expert_tp")] if ways > 1 else []
    scatter = [one._replace(operation="reduce-scatter") for one in gather]
    # Tokens are sorted by the rank that they go to, and there by expert.
    permute = modules.ops.stream(f"{name} permute", (own + routed) * row)
    sort = [modules.ops.stream(f"{name} sort", 2 * received * ways * row)] if held > 1 and (dispatch or gather) else []
    outward: list[Op | Item] = [permute, *dispatch, *gather, *sort]
    back: list[Op | Item] = [*sort, *scatter, *dispatch, permute]
    width, tokens = experts.ffn // ways, -(-received * ways // (held * TOKEN_MULTIPLE)) * TOKEN_MULTIPLE
    tape.add(outward, back)
    _grouped(modules, tape, f"{name}.experts.up", held, tokens, hidden, width * (2 if experts.gated else 1))
    modules.activation(tape, f"{name}.experts.activation", held * tokens * width, gated=experts.gated)
    _grouped(modules, tape, f"{name}.experts.down", held, tokens, width, hidden)
    tape.add(back, outward)
    if experts.shared_ffn:
        modules.mlp(tape, f"{name}.shared", Mlp(experts.shared_ffn, experts.gated))


def _distinct_share(modules: Modules, experts: Experts) -> float:
    """Return the copies of a token that are sent, over the experts that it chose."""
    config = modules.config
    if config.ep_dispatch == "all-to-all":
        return 1.0
    domains = -(-config.ep * config.expert_tp // modules.domain_gpus)
    places = min(domains, config.ep) if domains > 1 else config.ep
    return places * (1 - (1 - 1 / places) ** experts.top_k) / experts.top_k


def _grouped(modules: Modules, tape: Tape, name: str, count: int, tokens: int, inputs: int, outputs: int) -> None:
    """Add one linear layer of each of `count` experts, as one grouped product."""

    def product(part: str, m: int, k: int, n: int) -> Op:
        return modules.ops.product(f"{name}{part}", m, k, n, batch=count, precision=modules.precision)

    backward: list[Op | Item] = [product(" input gradient", tokens, outputs, inputs)]
    if trained := modules.parameters(tape, name, "expert_dp", weight=count * inputs * outputs):
        backward += modules.weight_gradient(
            product(" weight gradient", inputs, tokens, outputs), trained, count * inputs * outputs
        )
    saved = count * tokens * inputs * (1 if modules.precision == "fp8" else modules.size)
    tape.add([product("", tokens, inputs, outputs)], backward, saved if trained else 0.0)
    tape.product_bytes += count * tokens * outputs * modules.size
