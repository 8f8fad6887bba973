"""Attention as one rank runs it: its projections, its core, and the exchanges of context parallelism."""

from msgspec.structs import replace

from traincast.devices.op import FusedAttention, Op
from traincast.models import additions
from traincast.models.architecture import Attention
from traincast.models.modules import ROTARY_KERNELS, Modules
from traincast.models.tape import FP32, Item, Send, Tape, as_item


def attention(modules: Modules, tape: Tape, name: str, own: Attention) -> None:
    model, tp = modules.model, modules.config.tp
    heads, kv_heads = own.heads // tp, max(1, own.kv_heads // tp)
    if own.latent:
        _latent_projections(modules, tape, name, own, heads)
    elif model.family == "bert" and tp == 1:
        for part in ("query", "key", "value"):
            modules.linear(tape, f"{name}.{part}", model.hidden, model.hidden, bias=own.qkv_bias, saves=part == "query")
    else:
        width = own.projected_width(heads, kv_heads)
        modules.linear(
            tape, f"{name}.qkv", model.hidden, width, "columns", bias=own.qkv_bias, projections=1 + own.kv_projections
        )
    if own.qk_norm:
        for part, count in (("query_norm", heads), ("key_norm", kv_heads))[: 1 + bool(own.kv_projections)]:
            modules.norm(tape, f"{name}.{part}", own.head_dim, modules.tokens * count, of_residual=False)
    if own.rotary and not model.positions:  # unfused, it works on an fp32 copy
        rotated = modules.tokens * (heads + kv_heads) * own.head_dim
        traffic = rotated * (2 * modules.size if modules.fused else 2 * modules.size + 4 * FP32)
        modules.pointwise(tape, f"{name}.rotary", traffic, traffic, unfused=ROTARY_KERNELS)
    _core(modules, tape, name, own, heads, kv_heads)
    additions.to_attention(modules, tape, name, own, heads, kv_heads)
    modules.linear(tape, f"{name}.output", heads * own.value_dim, model.hidden, "rows", bias=own.output_bias)


def _latent_projections(modules: Modules, tape: Tape, name: str, own: Attention, heads: int) -> None:
    """Every tensor-parallel rank holds the projections down to the latent vectors, and runs them on its own tokens."""
    model, latent, tokens = modules.model, own.latent, modules.own_tokens
    assert latent
    if latent.query_rank:
        modules.linear(tape, f"{name}.query_down", model.hidden, latent.query_rank, tokens=tokens, saves=False)
        modules.norm(tape, f"{name}.query_norm", latent.query_rank, of_residual=False)
    modules.linear(tape, f"{name}.query_up", latent.query_rank or model.hidden, heads * own.head_dim, "columns")
    modules.linear(tape, f"{name}.kv_down", model.hidden, latent.kv_rank + latent.rotary_dim, tokens=tokens)
    modules.norm(tape, f"{name}.kv_norm", latent.kv_rank, of_residual=False)
    width = heads * (own.head_dim - latent.rotary_dim + latent.value_dim)
    modules.linear(tape, f"{name}.kv_up", latent.kv_rank, width, "columns")


def _core(modules: Modules, tape: Tape, name: str, own: Attention, heads: int, kv_heads: int) -> None:
    value_dim = own.value_dim
    config, head_dim, row = modules.config, own.head_dim, modules.tokens * modules.size
    queries, outputs = row * heads * head_dim, row * heads * value_dim
    keys_and_values = row * kv_heads * (head_dim + value_dim)
    by_heads = config.cp > 1 and config.cp_method == "all-to-all"
    if by_heads:  # each rank gets the whole sequence for some of the heads
        heads, kv_heads = heads // config.cp, max(1, kv_heads // config.cp)
        keys_and_values = row * config.cp * kv_heads * (head_dim + value_dim)
    steps = 1 if by_heads else config.cp
    if _repeats_keys(modules, own) and kv_heads < heads:
        repeated = keys_and_values * heads // kv_heads
        modules.pointwise(tape, f"{name} repeat", keys_and_values + repeated, keys_and_values + repeated)
        tape.saved_bytes += repeated - keys_and_values
    if config.attention != "standard":
        forward, backward = _flash(modules, name, own, heads, kv_heads, steps)
        scores = modules.batch * modules.sequence // steps * heads * FP32
        if _is_masked(modules, own):
            scores += row * modules.sequence
        if modules.casts_adapters:  # the kernel saves its output, and the adapter a copy
            tape.saved_bytes += outputs
    else:
        forward, backward, scores = _standard(modules, name, own, heads)
    if by_heads:
        scatter, gather = Send("all-to-all", queries + keys_and_values, "cp"), Send("all-to-all", outputs, "cp")
        forward, backward = [scatter, *forward, gather], [gather, *backward, scatter]
        scores += outputs  # the output is saved in both layouts
    elif steps > 1:  # keys and values go round the ring, and in backward their gradients go with them
        ring = Send("send-receive", (steps - 1) * keys_and_values, "cp", beside=1)
        forward, backward = [ring, *forward], [ring._replace(bytes=(2 * steps - 1) * keys_and_values), *backward]
    tape.add(forward, backward, queries + keys_and_values + scores)
    tape.core, tape.core_bytes = list(map(as_item, forward)), scores
    tape.product_bytes += outputs


def _is_masked(modules: Modules, own: Attention) -> bool:
    """PyTorch's own attention takes padding or a window as a mask, with a kernel that then skips no scores."""
    config, framework = modules.config, modules.framework
    needs_mask = bool(config.padding) or 0 < own.window < modules.sequence
    return needs_mask and config.attention == "flash" and framework.uses_transformers


def _repeats_keys(modules: Modules, own: Attention) -> bool:
    """Tell whether keys and values are copied for each of their query heads."""
    framework, kernel = modules.framework, modules.config.attention
    if kernel == "standard":
        return framework.plain_modules
    return kernel == "flash" and (framework.repeats_keys or _is_masked(modules, own))


def _attended_share(modules: Modules, own: Attention, *, causal: bool) -> float:
    """Return the scores that a kernel computes, over those of whole sequences with no window."""
    config, sequence = modules.config, modules.sequence
    if _is_masked(modules, own):
        return 2.0 if causal else 1.0
    document = min(config.document_length or sequence, max(1, round(sequence * (1 - config.padding))))
    return (1 - config.padding) * own.attended_keys(document, causal=causal) / (sequence / 2 if causal else sequence)


def _flash(
    modules: Modules, name: str, own: Attention, heads: int, kv_heads: int, steps: int
) -> tuple[list[Op | Item], list[Op | Item]]:
    """Return a fused kernel's passes. A ring of `steps` ranks balances its causal work, so each step costs the same."""
    length, causal = modules.sequence // steps, modules.model.family == "decoder"
    shape = FusedAttention(modules.batch, length, length, heads, kv_heads, own.head_dim, own.value_dim, causal)
    shape = replace(shape, kernel=modules.config.attention, times=steps * _attended_share(modules, own, causal=causal))
    traffic = float(modules.batch * length * (heads + kv_heads) * (own.head_dim + own.value_dim) * modules.size)
    backward = modules.ops.attention(name, replace(shape, backward=True), 2 * traffic, steps)
    return [modules.ops.attention(name, shape, traffic, steps)], [backward]


def _standard(modules: Modules, name: str, own: Attention, heads: int) -> tuple[list[Op | Item], list[Op | Item], int]:
    """Return passes that write out all the scores, and the bytes of those that are saved."""
    ops, length, head_dim, size = modules.ops, modules.sequence, own.head_dim, modules.size
    batch, value_dim = modules.batch * heads, own.value_dim
    scores = batch * length**2
    # Megatron's fused softmax needs a multiple of four heads and samples; otherwise scaling and masking are apart.
    softmax = (2, 3) if modules.fused and batch % 4 == 0 else (6, 7)
    in_fp32 = modules.framework.plain_modules and size < FP32 and (modules.casts or not modules.model.positions)
    if in_fp32 and not modules.config.compiled:  # the scores are cast there and back
        softmax = (14, 14)
    dropout = scores * (2 * size + 1) * modules.dropout

    def product(part: str, m: int, k: int, n: int) -> Op:
        return ops.product(f"{name} {part}", m, k, n, batch=batch, grows="batch")

    def between(passes: int) -> list[Op]:
        reorder = ops.stream(f"{name} transposes", 2 * batch * length * (head_dim + value_dim) * size)
        return [ops.stream(f"{name} softmax", passes * scores * size + dropout, kernels=2), reorder]

    forward: list[Op | Item] = [product("scores", length, head_dim, length), *between(softmax[0])]
    forward.append(product("values", length, length, value_dim))
    backward: list[Op | Item] = [product("score gradient", length, value_dim, length)]
    backward += [product("value gradient", length, length, value_dim), *between(softmax[1])]
    backward += [product(f"{part} gradient", length, length, head_dim) for part in ("query", "key")]
    saved = size + FP32 * in_fp32 + size * own.capped + (size + 1) * modules.dropout
    return forward, backward, scores * saved
