"""A transformer's blocks: the embedding, a layer with what it recomputes, and the head with its loss."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from traincast.devices.op import Op
from traincast.models import additions
from traincast.models.architecture import Attention, Classifier, Experts, Layer, LayerEmbedding, Mlp, Scan
from traincast.models.attention import attention
from traincast.models.counts import BERT_SEGMENTS, IMAGE_CHANNELS, position_rows
from traincast.models.experts import mixture
from traincast.models.modules import Modules, launched
from traincast.models.scan import scan
from traincast.models.tape import FP32, Compute, Item, Send, Tape
from traincast.models.towers import add_towers

# torchtitan's earlier selective policy repeats every second product. In a Llama layer those are this share of all.
REPEATED_PRODUCTS = 0.4
LOSS_CHUNKS = 8  # the default of torchtitan and of torchtune

# What adds the operations of each kind of mixer and MLP to a layer's tape.
_SUBLAYERS: dict[type, Callable[[Modules, Tape, str, Any], None]] = {
    Attention: attention,
    Mlp: Modules.mlp,
    Experts: mixture,
    Scan: scan,
    LayerEmbedding: additions.layer_embedding,
}


def embedding(modules: Modules) -> Tape:
    model, tape, hidden = modules.model, Tape(), modules.model.hidden
    if model.family == "vit":
        patches = modules.batch * (modules.sequence - 1)
        inputs = IMAGE_CHANNELS * model.patch**2
        modules.linear(tape, "embeddings.patch", inputs, hidden, bias=True, tokens=patches, in_layer=False)
        _table(modules, tape, "embeddings.class", 1)
    else:
        _table(modules, tape, "embeddings.token", _own_words(modules))
        if modules.config.tp > 1:  # each rank holds some of the words
            size = modules.tokens * hidden * modules.size
            if modules.splits_sequence:
                tape.add([Send("reduce-scatter", size, "tp")], [Send("all-gather", size, "tp")])
            else:
                tape.add([Send("all-reduce", size, "tp")], [])
    if model.positions:
        _table(modules, tape, "embeddings.position", position_rows(model, modules.sequence))
    if model.family == "bert":
        _table(modules, tape, "embeddings.segment", BERT_SEGMENTS)
        modules.norm(tape, "embeddings.norm", hidden)
    add_towers(modules, tape, layer)
    return tape


def _own_words(modules: Modules) -> int:
    return -(-modules.model.vocabulary // modules.config.tp)


def _table(modules: Modules, tape: Tape, name: str, rows: int) -> None:
    """Its gradient is as large as the table, however few rows were used."""
    elements, used = rows * modules.model.hidden, modules.tokens * modules.model.hidden * modules.residual_size
    trained = modules.parameters(tape, name, weight=elements)
    stored = modules.residual_size + (modules.residual_size + 2 * modules.gradient_size) * (
        modules.config.accumulation > 1
    )
    gradient = modules.ops.stream(name, 2 * used, kind="embedding", fixed=elements * stored)
    tape.add([modules.ops.stream(name, 3 * used, kind="embedding")], [Compute(gradient, trained)] if trained else [])


def layer(modules: Modules, own: Layer, *, recomputed: bool = True) -> Tape:
    model, config, tape, norm_first = modules.model, modules.config, Tape(), modules.model.family != "bert"
    for part, sublayer in own.sublayers:
        if norm_first:
            modules.norm(tape, f"{part}_norm", model.hidden)
        before = tape.saved_bytes
        _SUBLAYERS[type(sublayer)](modules, tape, part, sublayer)
        last_saves = tape.saved_bytes - before
        if isinstance(sublayer, Experts):
            additions.to_experts(modules, tape, part, sublayer)
        modules.residual(tape, f"{part}.residual")
        if not norm_first:
            modules.norm(tape, f"{part}_norm", model.hidden)
    for at in range(own.extra_norms):
        modules.norm(tape, f"output_norm_{at}", model.hidden)
    # Backward holds the gradients of the widest activation's output and input, and an adapter's fp32 copy of one.
    # By the time that it holds those of attention's scores, it has freed what the MLP saved.
    each = (3 if own.mlp.gated else 2) * modules.size + FP32 * (modules.casts_adapters and config.lora_targets == "all")
    widest = modules.tokens * own.mlp.active_ffn // config.tp * each
    tape.working_bytes += max(widest, tape.core_bytes - last_saves) + tape.unpacked_bytes
    if recomputed and config.recompute != "none":
        _recompute(modules, tape, ends_in_product=not own.extra_norms)
    return tape


def _recompute(modules: Modules, tape: Tape, *, ends_in_product: bool) -> None:
    """Trade saved activations for operations that backward runs again first."""
    layer_input = modules.own_tokens * modules.model.hidden * modules.residual_size
    if modules.config.recompute == "full":
        if modules.config.compiled:
            tape.cast_bytes = 0.0
        again, kept = tape.forward, layer_input + tape.cast_bytes  # autocast's cache lasts until forward has ended
        if (
            modules.framework.stops_recomputing
            and modules.model.family != "bert"
            and not modules.dropout
            and ends_in_product
        ):
            again = again[: max(at for at, item in enumerate(again) if _is_product(item))]
            again = again[:-1] if isinstance(again[-1], Send) else again
    elif modules.framework.selective == "attention":
        again, kept = tape.core, tape.saved_bytes - tape.core_bytes
    else:
        share = REPEATED_PRODUCTS if modules.framework.selective == "operators" else 0.0
        items = (item for item in tape.forward if item not in tape.core and not _is_kept_exchange(item))
        again = [_in_part(item, share) for item in items if share or not _is_product(item)]
        kept = min(tape.saved_bytes, layer_input + (1 - share) * tape.product_bytes)
    tape.backward.append(list(again))
    tape.working_bytes += tape.saved_bytes - kept
    tape.saved_bytes = kept


def _is_kept_exchange(item: Item) -> bool:
    return isinstance(item, Send) and item.operation != "all-gather"


def _is_product(item: Item) -> bool:
    return isinstance(item, Compute) and item.op.kind == "matmul"


def _in_part(item: Item, share: float) -> Item:
    if isinstance(item, Send) or item.op.kind != "matmul":
        return item
    op: Op = item.op
    return Compute(replace(op, seconds=op.seconds * share, flops=(op.flops or 0) * share))


def head(modules: Modules) -> Tape:
    """BERT's is that of pre-training: the masked-word head at every position, and next-sentence on the first."""
    model, tape, hidden, batch = modules.model, Tape(), modules.model.hidden, modules.batch
    if model.classifier:
        return _classifier(modules, model.classifier)
    if model.family == "bert":
        modules.linear(tape, "head.transform", hidden, hidden, bias=True, tokens=modules.own_tokens, in_layer=False)
        modules.activation(tape, "head.activation", modules.own_tokens * hidden)
    modules.norm(tape, "head.norm", hidden)
    if model.family == "vit":
        modules.linear(tape, "head", hidden, model.vocabulary, bias=True, tokens=batch, in_layer=False)
        _loss(modules, tape, batch * model.vocabulary)
        return tape
    words, shared = _own_words(modules), model.tied_embeddings and modules.config.pp == 1
    bias = model.family == "bert"
    modules.linear(tape, "head", hidden, words, "columns", bias=bias, in_layer=False, shared_weight=shared, padded=True)
    if modules.config.loss == "plain":
        _loss(modules, tape, modules.tokens * words)
    else:
        _loss_in_parts(modules, tape, words)
    if model.family == "bert" and model.next_sentence:
        modules.linear(tape, "pooler", hidden, hidden, bias=True, tokens=batch, in_layer=False)
        modules.linear(tape, "next_sentence", hidden, 2, bias=True, tokens=batch, in_layer=False)
    return tape


def _classifier(modules: Modules, own: Classifier) -> Tape:
    tape, hidden = Tape(), modules.model.hidden
    rows = modules.own_tokens if own.per_token else modules.batch
    if modules.model.family != "bert":
        modules.norm(tape, "head.norm", hidden)
    if own.pooler:
        modules.linear(tape, "pooler", hidden, hidden, bias=True, tokens=modules.batch, in_layer=False)
    if own.labels:
        modules.linear(tape, "head", hidden, own.labels, bias=own.bias, tokens=rows, in_layer=False)
    scores = rows * max(1, own.labels) * FP32
    modules.pointwise(tape, "loss", 2 * scores, 2 * scores, scores)
    return tape


def _loss(modules: Modules, tape: Tape, logits: int) -> None:
    """Unfused, cross-entropy saves fp32 probabilities and goes over them several times. One kernel works in place."""
    size, config, loss = modules.size, modules.config, modules.framework.cross_entropy
    saved, working = {"copies": (FP32, 2 * FP32), "in-place": (FP32, size), "one-kernel": (size, 0)}[loss]
    if config.compiled and config.weights != "sharded":  # under FSDP only the layers are compiled
        loss, saved, working = "one-kernel", size, size
    forward, backward = (2 * size, 2 * size) if loss == "one-kernel" else (size + 4 * FP32, 5 * FP32 + size)
    if modules.model.capped_logits and not config.compiled:  # a division, a tanh whose result is saved, and a product
        modules.pointwise(tape, "cap", 6 * logits * size, 7 * logits * size, logits * size)
    modules.pointwise(tape, "loss", logits * forward, logits * backward, logits * saved)
    tape.working_bytes = logits * working


def _loss_in_parts(modules: Modules, tape: Tape, words: int) -> None:
    """Run the output layer, the loss and their gradients on some of the tokens at a time, and keep no logits.

    Liger's fused loss takes parts whose logits are as large as the layer's input, and works on them in place.
    """
    size, hidden, config = modules.size, modules.model.hidden, modules.config
    logits, is_fused = modules.tokens * words, config.loss == "fused"
    parts = min(modules.tokens, -(-words // hidden) if is_fused else LOSS_CHUNKS)
    in_place = is_fused or modules.framework.cross_entropy == "one-kernel"
    in_one_kernel = in_place or config.compiled or not modules.framework.general
    traffic = logits * (3 * size if in_one_kernel else 2 * size + 9 * FP32)
    table = 0 if config.lora_rank else words * hidden * size  # each part adds its gradient to that of the others
    work = modules.ops.stream("loss", traffic, fixed=3 * (parts - 1) * table)
    tape.add([launched(work, 4 * parts)], [])
    copies = 2 * table if modules.framework.plain_modules else 0  # other trainers add into the stored gradient
    tape.working_bytes = logits / parts * (size if in_place else 3 * FP32) + modules.tokens * hidden * size + copies
