"""A transformer's parameters and FLOPs, counted from its shape."""

from traincast.models.architecture import Architecture, Tower

BERT_SEGMENTS = 2
IMAGE_CHANNELS = 3


def parameter_count(model: Architecture, sequence: int | None = None) -> int:
    hidden = model.hidden
    if model.family == "vit":  # the patches' projection and its bias, and the class token
        rows = IMAGE_CHANNELS * model.patch**2 + 2
    else:
        rows = model.vocabulary + (BERT_SEGMENTS if model.family == "bert" else 0)
    rows += position_rows(model, sequence or model.sequence)
    towers = sum(tower.parameters for tower in model.towers)
    return rows * hidden + layer_parameters(model) + _norm(model) + _head_parameters(model) + towers


def _norm(model: Architecture) -> int:
    return model.hidden * (2 if model.norm == "layer" else 1)


def layer_parameters(model: Architecture) -> int:
    total = 0
    for layer, count in model.kinds.items():
        total += count * sum(part.parameters(model.hidden) + _norm(model) for _, part in layer.sublayers)
        total += count * layer.extra_norms * _norm(model)
    shared_norm = max(layer.embedding.width if layer.embedding else 0 for layer in model.kinds)
    return total + shared_norm


def _head_parameters(model: Architecture) -> int:
    hidden, dense = model.hidden, (model.hidden + 1) * model.hidden
    if classifier := model.classifier:
        return classifier.labels * (hidden + classifier.bias) + classifier.pooler * dense
    if model.family == "vit":
        return model.vocabulary * (hidden + 1)
    words = 0 if model.tied_embeddings else model.vocabulary * hidden
    if model.family == "bert":  # the masked-word head, then the pooler and the next-sentence head
        return words + model.vocabulary + dense + _norm(model) + model.next_sentence * (dense + 2 * hidden + 2)
    return words


def position_rows(model: Architecture, sequence: int) -> int:
    return max(model.positions, sequence) if model.positions else 0


def forward_flops(model: Architecture, sequence: int, *, masked_scores: bool = False) -> float:
    """Return the FLOPs of one sample's matrix products. Scores that a mask discards count only if asked for."""
    hidden = model.hidden
    if classifier := model.classifier:
        products = (sequence if classifier.per_token else 1) * classifier.labels + classifier.pooler * hidden
    elif model.family == "bert":
        products = sequence * (model.vocabulary + hidden) + model.next_sentence * (hidden + 2)
    else:
        products = model.vocabulary * (1 if model.family == "vit" else sequence)
    products += (sequence - 1) * IMAGE_CHANNELS * model.patch**2
    return _layer_flops(model, sequence, causal=model.family == "decoder" and not masked_scores) + 2 * products * hidden


def _layer_flops(model: Architecture, sequence: int, *, causal: bool) -> float:
    hidden, total = model.hidden, 0.0
    for layer, count in model.kinds.items():
        total += count * (layer.mixer.token_flops(hidden, sequence, causal=causal) + layer.mlp.token_flops(hidden))
        total += count * 6 * hidden * (layer.embedding.width if layer.embedding else 0)
    return sequence * total


def image_patches(tower: Tower, image_size: int | None) -> int:
    """Return the patches of a square image, or of the tower's usual one."""
    assert tower.encoder
    return max(tower.merged, (image_size // tower.encoder.patch) ** 2) if image_size else tower.encoder.sequence


def image_flops(tower: Tower, image_size: int | None = None) -> float:
    """Return the FLOPs of one image's forward pass through a vision tower."""
    assert tower.encoder
    patches = image_patches(tower, image_size)
    products = patches * tower.patch_width * tower.encoder.hidden
    products += patches // tower.merged * sum(inputs * outputs for inputs, outputs in tower.projections)
    return _layer_flops(tower.encoder, patches, causal=False) + 2 * products
