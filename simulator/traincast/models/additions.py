"""What some models add to the usual sublayers: gates, sinks, an indexer, scales and embeddings for each layer."""

from typing import Literal

from traincast.models.architecture import Attention, Experts, LayerEmbedding
from traincast.models.modules import Modules
from traincast.models.scan import SCAN, unmeasured
from traincast.models.tape import FP32, Compute, Tape


def add_weights(
    modules: Modules, tape: Tape, name: str, elements: int, axis: Literal["dp", "expert_dp"] = "dp"
) -> None:
    """Add weights that other kernels apply on their way, so that only writing their gradients takes time."""
    if elements and (trained := modules.parameters(tape, name, axis, weight=elements)):
        tape.add([], [Compute(modules.ops.stream(name, 0, fixed=elements * modules.gradient_size), trained)])


def to_attention(modules: Modules, tape: Tape, name: str, own: Attention, heads: int, kv_heads: int) -> None:
    """Add what follows the core of attention, for this rank's heads."""
    head_norms = own.norm_per_head * (heads + kv_heads - 2) * own.head_dim  # the norms hold the first head's
    add_weights(modules, tape, f"{name}.heads", own.sinks * heads + head_norms)
    if own.output_gate:
        outputs = modules.tokens * heads * own.value_dim * modules.size
        modules.pointwise(tape, f"{name}.gate", 3 * outputs, 5 * outputs, 2 * outputs)
    if own.indexer and own.latent:
        _indexer(modules, tape, f"{name}.indexer", own)


def _indexer(modules: Modules, tape: Tape, name: str, own: Attention) -> None:
    """Its choice of keys has no gradient, so its scores are computed in forward only."""
    indexer, tokens = own.indexer, modules.own_tokens
    assert indexer and own.latent
    width = indexer.heads * indexer.head_dim
    modules.linear(tape, f"{name}.query", own.latent.query_rank, width, tokens=tokens, saves=False)
    keys = indexer.head_dim + indexer.heads
    modules.linear(tape, f"{name}.key", modules.model.hidden, keys, tokens=tokens, saves=False)
    add_weights(modules, tape, f"{name}.key_norm", 2 * indexer.head_dim)
    pairs = tokens * modules.sequence / 2
    traffic = tokens * width * modules.size + 2 * pairs * FP32  # the heads' sum is written, and read to choose from
    scores = unmeasured(modules, f"{name} {SCAN}", 2 * pairs * (width + indexer.heads), traffic, kernels=2)
    tape.add([scores], [], tokens * min(own.window, modules.sequence) * FP32)


def to_experts(modules: Modules, tape: Tape, name: str, experts: Experts) -> None:
    """Add the biases, the router's scales, and the projections to the experts' own width and back."""
    hidden, config = modules.model.hidden, modules.config
    add_weights(modules, tape, f"{name}.router.scales", experts.router_extras(hidden))
    biases = experts.count // config.ep * experts.expert_biases(hidden) // config.expert_tp
    add_weights(modules, tape, f"{name}.experts.biases", biases, "expert_dp")
    if experts.latent:
        modules.linear(tape, f"{name}.latent_down", hidden, experts.latent, tokens=modules.own_tokens, saves=False)
        modules.linear(tape, f"{name}.latent_up", experts.latent, hidden, tokens=modules.own_tokens)


def layer_embedding(modules: Modules, tape: Tape, name: str, own: LayerEmbedding) -> None:
    """The layer is taken to hold its own columns of the table, and of the projection of the first embedding."""
    hidden, tokens = modules.model.hidden, modules.own_tokens
    add_weights(modules, tape, f"{name}.table", -(-own.vocabulary // modules.config.tp) * own.width)
    modules.linear(tape, f"{name}.projection", hidden, own.width, tokens=tokens, saves=False)
    modules.linear(tape, f"{name}.gate", hidden, own.width, tokens=tokens)
    modules.activation(tape, f"{name}.activation", tokens * own.width, gated=True)
    modules.linear(tape, f"{name}.output", own.width, hidden, tokens=tokens)
