"""A transformer's parameters and FLOPs, counted from its shape."""

from traincast.models.architecture import Architecture

BERT_SEGMENTS = 2
IMAGE_CHANNELS = 3


def parameter_count(model: Architecture, sequence: int | None = None) -> int:
    hidden, norm = model.hidden, 2 if model.norm == "layer" else 1
    layers = sum(
        count * (layer.mixer.parameters(hidden) + layer.mlp.parameters(hidden) + 2 * norm * hidden)
        for layer, count in model.kinds.items()
    )
    positions = position_rows(model, sequence or model.sequence) * hidden
    table = model.vocabulary * hidden
    if model.family == "vit":  # the patches' projection and its bias, the class token, a norm and the classifier
        ends = (IMAGE_CHANNELS * model.patch**2 + 2 + norm) * hidden + table + model.vocabulary
    else:
        ends = table * (1 if model.tied_embeddings else 2) + norm * hidden
    if model.family == "bert":  # the masked-word head, the pooler and the next-sentence head
        ends += (BERT_SEGMENTS + norm + 2 * (hidden + 1) + 2) * hidden + model.vocabulary + 2
    return layers + positions + ends


def position_rows(model: Architecture, sequence: int) -> int:
    return max(model.positions, sequence) if model.positions else 0


def forward_flops(model: Architecture, sequence: int, *, masked_scores: bool = False) -> float:
    """Return the FLOPs of one sample's matrix products. Scores that a mask discards count only if asked for."""
    hidden, causal = model.hidden, model.family == "decoder" and not masked_scores
    per_token = sum(
        count * (layer.mixer.token_flops(hidden, sequence, causal=causal) + layer.mlp.token_flops(hidden))
        for layer, count in model.kinds.items()
    )
    products = {
        "decoder": sequence * model.vocabulary * hidden,
        "bert": sequence * (model.vocabulary + hidden) * hidden + (hidden + 2) * hidden,
        "vit": ((sequence - 1) * IMAGE_CHANNELS * model.patch**2 + model.vocabulary) * hidden,
    }
    return sequence * per_token + 2 * products[model.family]
