"""A mixture of experts as one rank runs it, after Megatron Core's dispatchers (arXiv:2504.14960).

All ranks wait for the one whose experts get most tokens. The host must learn each expert's count before it can launch
the products, so the GPU idles in each forward pass: once with grouped products, and once an expert in a loop.
"""

from math import sqrt
from statistics import NormalDist

from msgspec.structs import replace

from traincast.config.resolve import JobConfig
from traincast.devices.op import Op
from traincast.devices.roofline import SMALL_LAUNCH_S
from traincast.fitted import FITTED
from traincast.models.architecture import Experts, Mlp
from traincast.models.modules import Modules
from traincast.models.tape import FP32, Compute, Item, Send, Tape

TOKEN_MULTIPLE = 16  # each expert's tokens are padded to suit the tensor cores
STAGE_LAYERS = 8  # on a pipeline stage, as in NVIDIA's recipes for expert models; assumed for any pipeline
ROUTING_PASSES = 16  # over the scores: softmax, top-k, the balancing loss, and sorting the choices
# Small kernels for each expert in transformers' loop, which picks its tokens, weighs them and adds them back.
LOOP_KERNELS = (9, 14)  # in forward, and in backward


def mixture(modules: Modules, tape: Tape, name: str, experts: Experts) -> None:
    model, config, own = modules.model, modules.config, modules.own_tokens
    ways, held, hidden = config.expert_tp, experts.count // config.ep, experts.latent or model.hidden
    received = round(own * experts.top_k * imbalance(experts, config)) * ways
    scores = own * experts.count * FP32
    modules.linear(
        tape, f"{name}.router", model.hidden, experts.count + experts.shared_gate, tokens=own, in_layer=False
    )
    routing = modules.ops.stream(f"{name} routing", ROUTING_PASSES * scores)
    routing = replace(routing, launch_s=_host_s(config, FITTED["experts/launches"] * config.launch_cost))
    tape.add([routing, *_wait_for_counts(config, name)], [routing], scores)

    outward, back, overlapped = _dispatch(modules, name, experts, received)
    width, tokens = experts.ffn // ways, -(-received // (held * TOKEN_MULTIPLE)) * TOKEN_MULTIPLE
    tape.add(outward, back)
    saved_before, casts_before = tape.saved_bytes, tape.cast_bytes
    if not config.grouped_experts:
        tape.add(*_loop(modules, name, held, own * hidden * modules.size))
    _products(modules, tape, f"{name}.experts.up", held, tokens, hidden, width * (2 if experts.gated else 1))
    modules.activation(tape, f"{name}.experts.activation", held * tokens * width, gated=experts.gated)
    _products(modules, tape, f"{name}.experts.down", held, tokens, width, hidden)
    tape.add(back, outward)
    if modules.framework.uses_transformers:  # it weighs, and so saves, the experts' outputs
        tape.saved_bytes += received * hidden * (FP32 if config.grouped_experts else modules.size)
        tape.working_bytes += own * hidden * (FP32 + modules.size)  # the gradient of their sum
    # Only the layer at work has the fullest load; the saved ones of a GPU are busy and idle by turns.
    routed = tape.saved_bytes - saved_before - (tape.cast_bytes - casts_before)
    excess = routed * (1 - _lasting_imbalance(modules, experts) / imbalance(experts, config))
    tape.saved_bytes -= excess
    tape.working_bytes += excess
    if experts.shared_ffn:
        modules.mlp(tape, f"{name}.shared", Mlp(experts.shared_ffn, experts.gated))
    if overlapped:
        _beside_the_layer(tape, overlapped)


def imbalance(experts: Experts, config: JobConfig) -> float:
    """Return the tokens that the busiest GPU's experts get, over the mean.

    A router that always chose the same experts would spread their loads by sqrt(count / top_k - 1) times the mean. A
    real one goes part of that way, and a GPU's load is the sum of its experts'.
    """
    if config.ep == 1:
        return 1.0
    if "expert_imbalance" in config.stated or config.routing == "balanced":
        return config.expert_imbalance
    spread = FITTED["experts/skew"] * sqrt((experts.count / experts.top_k - 1) * config.ep / experts.count)
    largest = NormalDist().inv_cdf((config.ep - 0.375) / (config.ep + 0.25))  # of so many draws, after Blom
    return min(1 + spread * largest, config.ep, experts.count / experts.top_k)


def _lasting_imbalance(modules: Modules, experts: Experts) -> float:
    """Return the busiest GPU's load over all the layers that it holds. Each layer's router has its own favourites."""
    config, layers = modules.config, len(modules.model.layers)
    if "expert_imbalance" in config.stated:
        return imbalance(experts, config)
    return 1 + (imbalance(experts, config) - 1) / sqrt(layers if config.pp == 1 else min(layers, STAGE_LAYERS))


def grouped_slowdown(tokens: int, *, real_routing: bool) -> float:
    """Return how many times longer the experts' products take than a batched one, with so many tokens each."""
    return (1 + FITTED["experts/rows"] / tokens) * (FITTED["experts/uneven"] if real_routing else 1.0)


def _host_s(config: JobConfig, seconds: float) -> float:
    """Routing depends on the data, so torch.compile saves none of its launches. A captured graph saves them all."""
    return 0.0 if config.cuda_graphs else seconds


def _wait_for_counts(config: JobConfig, name: str, times: float = 1.0) -> list[Op]:
    if config.trainer.counts_on_device and config.grouped_experts and config.ep == 1:
        return []
    seconds = _host_s(config, FITTED["experts/wait"] * times)
    return [Op(f"{name} token counts", "forward", "host", seconds)] if seconds else []


def _dispatch(
    modules: Modules, name: str, experts: Experts, received: int
) -> tuple[list[Op | Item], list[Op | Item], list[Send]]:
    """Return the way to the experts, the way back, and the exchanges that are taken out of both to be overlapped."""
    config, own, ways = modules.config, modules.own_tokens, modules.config.expert_tp
    row = (experts.latent or modules.model.hidden) * modules.size
    passes = 1.0 if config.fused_kernels else FITTED["experts/unfused"]
    if config.ep == 1:
        sends, before = [], own * experts.top_k
    elif config.ep_dispatch == "all-gather":  # each rank gets all tokens, and picks those of its own experts
        sends, before = [Send("all-gather", own * config.ep * row, "ep")], received // ways
    else:
        size = round(received / ways * _distinct_share(modules, experts) * row)
        sends, before = [Send("all-to-all", size, "ep")], own * experts.top_k
    gather = [Send("all-gather", received * row, "expert_tp")] if ways > 1 else []
    # Tokens are sorted by the rank that they go to, and there by expert.
    permute = modules.ops.stream(f"{name} permute", passes * (own + before) * row)
    sorts = experts.count > config.ep and (sends or gather) and config.ep_dispatch != "all-gather"
    sort = [modules.ops.stream(f"{name} sort", passes * 2 * received * row)] if sorts else []
    overlapped = [*sends, *map(_reversed, sends)] if config.ep_overlap else []
    sends = gather if overlapped else [*sends, *gather]
    return [permute, *sends, *sort], [*sort, *map(_reversed, sends[::-1]), permute], overlapped


def _reversed(send: Send) -> Send:
    return send._replace(operation="reduce-scatter") if send.operation == "all-gather" else send


def _beside_the_layer(tape: Tape, sends: list[Send]) -> None:
    """Another micro-batch's layer runs beside these exchanges. It takes as long as this one, which stands for it."""
    needed = [item for item in tape.backward_items() if not (isinstance(item, Compute) and item.weights_only)]
    tape.forward[:0] = [one._replace(beside=len(tape.forward)) for one in sends]
    tape.backward.append([one._replace(beside=len(needed)) for one in sends])


def _distinct_share(modules: Modules, experts: Experts) -> float:
    """Return the copies of a token that are sent, over the experts that it chose."""
    config = modules.config
    if config.ep_dispatch == "all-to-all":
        return 1.0
    domains = -(-config.ep * config.expert_tp // modules.domain_gpus)
    places: float = min(domains, config.ep) if domains > 1 else config.ep
    if 0 < experts.top_groups < experts.groups:  # the router keeps each token to a few groups of neighbouring experts
        places = max(places * experts.top_groups / experts.groups, min(places, experts.top_groups))
    return float(places * (1 - (1 - 1 / places) ** experts.top_k) / experts.top_k)


def _loop(modules: Modules, name: str, count: int, layer_bytes: int) -> tuple[list[Op | Item], list[Op | Item]]:
    """Return what a loop over the experts adds. In backward each one fills, and adds, a gradient for all tokens."""
    config, (forward, backward) = modules.config, LOOP_KERNELS
    # The host waits to learn each expert's tokens, so the GPU idles through that expert's small launches.
    waits = Op(f"{name} loop", "forward", "host", _host_s(config, count * forward * SMALL_LAUNCH_S))
    gradient = modules.ops.stream(f"{name} loop", 4 * count * layer_bytes, kernels=count * backward)
    return [replace(waits, launch_s=waits.seconds)], [gradient]


def _products(modules: Modules, tape: Tape, name: str, count: int, tokens: int, inputs: int, outputs: int) -> None:
    """Add one linear layer of each of `count` experts."""
    config, ops = modules.config, modules.ops
    slowdown = grouped_slowdown(tokens, real_routing=config.routing == "real") if count > 1 else 1.0

    def product(part: str, m: int, k: int, n: int) -> Op:
        whole = ops.product(f"{name}{part}", m, k, n, batch=count, precision=modules.precision)
        if config.grouped_experts:
            seconds = whole.seconds * slowdown
            launch_s = ops.launch_s + _host_s(config, count * config.trainer.expert_launches * SMALL_LAUNCH_S)
        else:
            seconds = count * ops.product("", m, k, n, precision=modules.precision).seconds * slowdown
            launch_s = _host_s(config, count * config.launch_cost)
        return replace(whole, seconds=seconds, launch_s=launch_s)

    backward: list[Op | Item] = [product(" input gradient", tokens, outputs, inputs)]
    if trained := modules.parameters(tape, name, "expert_dp", weight=count * inputs * outputs):
        backward += modules.weight_gradient(
            product(" weight gradient", inputs, tokens, outputs), trained, count * inputs * outputs
        )
    saved = count * tokens * inputs * (1 if modules.precision == "fp8" else modules.size)
    copy = count * inputs * outputs * modules.size if modules.casts else 0  # autocast's, of the weights
    tape.add([product("", tokens, inputs, outputs)], backward, copy + (saved if trained else 0.0))
    tape.cast_bytes += copy
    tape.product_bytes += count * tokens * outputs * modules.size
