"""Configs that wrap a language model (`text_config`) together with its encoders of images and sound."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Literal, NamedTuple

from traincast.models.architecture import Architecture, Layer, Mlp, Tower
from traincast.models.config_keys import Keys, NotMapped, shown
from traincast.models.counts import IMAGE_CHANNELS, layer_parameters
from traincast.models.model_types import MODEL_TYPES, attention, classic_layer, type_of

USUAL_IMAGE = 896  # pixels a side, for towers that take any size
GEMMA4_IMAGE_TOKENS = 280  # its processor's default


def _tower(
    keys: Keys,
    layers: Layer | Sequence[Layer],
    projections: Sequence[tuple[int, int]],
    vectors: int,
    merged: int = 1,
    norm: Literal["layer", "rms"] = "layer",
) -> Tower:
    """`vectors` are the parameters outside its layers and matrices: positions, biases and norms."""
    patch = keys.size("patch_size", "heads")
    patch_width = IMAGE_CHANNELS * patch**2 * keys.size("temporal_patch_size", "heads", 1)
    encoder = Architecture(
        family="vit",
        layers=tuple([layers] * len(keys.layers) if isinstance(layers, Layer) else layers),
        hidden=keys.hidden,
        vocabulary=0,
        sequence=max(merged, _patches(keys)),
        norm=norm,
        patch=patch,
    )
    matrices = patch_width * keys.hidden + sum(map(prod, projections))
    parameters = layer_parameters(encoder) + matrices + vectors
    return Tower(
        parameters=parameters, encoder=encoder, patch_width=patch_width, merged=merged, projections=tuple(projections)
    )


def _patches(keys: Keys) -> int:
    if "pooling_kernel_size" in keys:
        return GEMMA4_IMAGE_TOKENS * keys.size("pooling_kernel_size", "heads") ** 2
    return (keys.size("image_size", "hidden", USUAL_IMAGE) // keys.size("patch_size", "heads")) ** 2


def _siglip(outer: Keys, keys: Keys, text: int) -> Tower:
    """Gemma 3 averages the patches down to a fixed number of tokens, and PaliGemma projects each with a bias."""
    hidden, layer = keys.hidden, classic_layer(keys, rotary=False)
    pooling_head = layer.mixer.parameters(hidden) + layer.mlp.parameters(hidden) + 3 * hidden
    vectors = (_patches(keys) + 3) * hidden + keys.flag("vision_use_head") * pooling_head
    if "projection_dim" in outer:
        outputs = outer.size("projection_dim", "hidden")
        return _tower(keys, layer, [(hidden, outputs)], vectors + outputs)
    merged = max(1, _patches(keys) // outer.size("mm_tokens_per_image", "sequence", 256))
    return _tower(keys, layer, [(hidden, text)], vectors + hidden, merged)


def _clip(outer: Keys, keys: Keys, text: int) -> Tower:
    outer.only("vision_feature_layer", -1, -2)
    vectors = (_patches(keys) + 6) * keys.hidden + 2 * text * outer.flag("multimodal_projector_bias")
    return _tower(keys, classic_layer(keys, rotary=False), [(keys.hidden, text), (text, text)], vectors)


def _gemma4(outer: Keys, keys: Keys, text: int) -> Tower:
    mixer = attention(keys, qk_norm=True, qkv_bias=False, output_bias=False)
    layer = Layer(mixer, Mlp(keys.size("intermediate_size", "ffn"), gated=True), extra_norms=2)
    vectors = 2 * keys.size("position_embedding_size", "sequence") * keys.hidden
    return _tower(keys, layer, [(keys.hidden, text)], vectors, keys.size("pooling_kernel_size", "heads") ** 2, "rms")


def _gemma4_audio(outer: Keys, keys: Keys, text: int) -> Tower:
    """A conformer, after two convolutions that shorten the sound."""
    hidden, outputs = keys.hidden, keys.size("output_proj_dims", "hidden")
    if len(channels := keys.numbers("subsampling_conv_channels")) != 2:
        raise keys.wrong("subsampling_conv_channels", "two numbers")
    first, second = channels
    vectors = (9 + keys.size("conv_kernel_size", "heads")) * hidden + hidden // keys.size(
        "num_attention_heads", "heads"
    )
    convolutions = 10 * first + (9 * first + 1) * second + first // 4 * second * hidden
    parameters = len(keys.layers) * (24 * hidden**2 + vectors) + convolutions + outputs * (hidden + 1 + text)
    return Tower(kind="audio", parameters=parameters)


def _gemma4_unified(outer: Keys, keys: Keys, text: int) -> Tower:
    """It has no encoder: large patches are projected straight to the text's width."""
    patch = IMAGE_CHANNELS * (keys.size("patch_size", "heads") * keys.size("pooling_kernel_size", "heads")) ** 2
    width, positions = keys.size("mm_embed_dim", "hidden"), keys.size("mm_posemb_size", "sequence")
    return Tower(
        parameters=2 * patch + (patch + 2 * positions + 5) * width + keys.size("output_proj_dims", "hidden") * text
    )


def _gemma4_unified_audio(outer: Keys, keys: Keys, text: int) -> Tower:
    return Tower(kind="audio", parameters=keys.size("audio_embed_dim", "hidden") * text)


def _llama4(outer: Keys, keys: Keys, text: int) -> Tower:
    keys.only("pixel_shuffle_ratio", 0.5)
    sizes = ("intermediate_size", "projector_input_dim", "projector_output_dim", "vision_output_dim")
    shuffled, first, second, last = (keys.size(key, "ffn") for key in sizes)
    projections = [(shuffled, first), (second, second), (last, text)]
    return _tower(keys, classic_layer(keys), projections, (_patches(keys) + 6) * keys.hidden, merged=4)


def _pixtral(outer: Keys, keys: Keys, text: int) -> Tower:
    outer.only("vision_feature_layer", -1, -2)
    hidden, merged = keys.hidden, outer.size("spatial_merge_size", "heads") ** 2
    layer = classic_layer(keys, qkv_bias=False, output_bias=False)
    layer = replace(layer, mlp=Mlp(layer.mlp.active_ffn, gated=True))
    vectors = 2 * hidden + 2 * text * outer.flag("multimodal_projector_bias")
    return _tower(keys, layer, [(merged * hidden, hidden), (hidden, text), (text, text)], vectors, merged, "rms")


def _qwen_merger(keys: Keys) -> tuple[int, list[tuple[int, int]], int]:
    """Return the patches that are merged, the two projections that do it, and their biases."""
    merged, outputs = keys.size("spatial_merge_size", "heads") ** 2, keys.size("out_hidden_size", "hidden")
    wide = merged * keys.hidden
    return merged, [(wide, wide), (wide, outputs)], wide + outputs


def _qwen2_5(outer: Keys, keys: Keys, text: int) -> Tower:
    """Most layers attend within square windows."""
    merged, projections, biases = _qwen_merger(keys)
    window = max(1, keys.size("window_size", "hidden") // keys.size("patch_size", "heads")) ** 2
    full, mlp = keys.numbers("fullatt_block_indexes"), Mlp(keys.size("intermediate_size", "ffn"), True, bias=True)
    mixers = [classic_layer(keys, reach="chunked", window=0 if at in full else window).mixer for at in keys.layers]
    return _tower(keys, [Layer(mixer, mlp) for mixer in mixers], projections, biases + keys.hidden, merged, "rms")


def _qwen3(outer: Keys, keys: Keys, text: int) -> Tower:
    """Qwen3-VL also merges the outputs of some earlier layers."""
    merged, projections, biases = _qwen_merger(keys)
    earlier = len(keys.numbers("deepstack_visual_indexes"))
    rows = keys.size("num_position_embeddings", "sequence") + 3 + 2 * merged * earlier
    vectors = rows * keys.hidden + (1 + earlier) * biases
    return _tower(keys, classic_layer(keys), projections * (1 + earlier), vectors, merged)


def _kimi(outer: Keys, keys: Keys, text: int) -> Tower:
    merged = max(1, prod(keys.numbers("merge_kernel_size")))
    wide, rows = merged * keys.hidden, keys.size("pos_emb_height", "heads") * keys.size("pos_emb_width", "heads")
    vectors = (rows + 3) * keys.hidden + 2 * outer.size("projection_hidden_size", "hidden") + wide + text
    return _tower(keys, classic_layer(keys), [(wide, wide), (wide, text)], vectors, merged)


class _Part(NamedTuple):
    kind: str
    read: Callable[[Keys, Keys, int], Tower]  # from the wrapper's keys, its own, and the text's width


class Wrapper(NamedTuple):
    text: str  # the type of its language model
    vision: _Part
    audio: _Part | None = None  # with this, either tower may be missing
    any_text: bool = False  # `text_config` may name another type


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", _Part("siglip_vision_model", _siglip)),
    "paligemma": Wrapper("gemma", _Part("siglip_vision_model", _siglip), any_text=True),
    "llava": Wrapper("llama", _Part("clip_vision_model", _clip), any_text=True),
    "gemma4": Wrapper("gemma4_text", _Part("gemma4_vision", _gemma4), _Part("gemma4_audio", _gemma4_audio)),
    "gemma4_unified": Wrapper(
        "gemma4_unified_text",
        _Part("gemma4_unified_vision", _gemma4_unified),
        _Part("gemma4_unified_audio", _gemma4_unified_audio),
    ),
    "llama4": Wrapper("llama4_text", _Part("llama4_vision_model", _llama4)),
    "mistral3": Wrapper("mistral", _Part("pixtral", _pixtral), any_text=True),
    "kimi_k25": Wrapper("deepseek_v3", _Part("kimi_k25_vision", _kimi), any_text=True),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", _Part("qwen2_5_vl_vision", _qwen2_5)),
    "qwen3_vl": Wrapper("qwen3_vl_text", _Part("qwen3_vl_vision", _qwen3)),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", _Part("qwen3_vl_moe_vision", _qwen3)),
    "qwen3_5": Wrapper("qwen3_5_text", _Part("qwen3_5_vision", _qwen3)),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", _Part("qwen3_5_moe_vision", _qwen3)),
}


def read_wrapper(outer: Keys, *, text_only: bool) -> Architecture:
    """Return the language model with its towers. Raises InputError, or NotMapped for another language model."""
    wrapper, data = WRAPPERS[outer.kind], outer.get("text_config")
    is_flat = outer.kind == "qwen2_5_vl"  # its first files have the language model's keys at the top
    if data is None:
        data = outer.given if is_flat else {}
    if outer.kind == "paligemma" and isinstance(data, dict):  # it looks both ways only within the prompt
        data = data | {"use_bidirectional_attention": None}
    kind = type_of(data, wrapper.text) if wrapper.any_text and isinstance(data, dict) else wrapper.text
    if kind not in MODEL_TYPES:
        raise NotMapped(f"text_config.model_type is {shown(kind)}")
    model = MODEL_TYPES[kind](Keys(kind, data, "text_config"))
    if text_only:
        return model
    towers = []
    for place, part in (("vision_config", wrapper.vision), ("audio_config", wrapper.audio)):
        if part and not (wrapper.audio and outer.get(place) is None):
            keys = Keys(part.kind, outer.get(place) or {}, place)
            if (other := type_of(keys.given)).endswith("vision_model") and other != part.kind:
                raise NotMapped(f"{place}.model_type is {shown(other)}")
            towers.append(part.read(outer, keys, model.hidden))
    tied = outer.flag("tie_word_embeddings") or (is_flat and bool(data.get("tie_word_embeddings")))
    tied = tied or (outer.kind == "llava" and model.tied_embeddings)
    return replace(
        model, towers=tuple(towers), tied_embeddings=model.tied_embeddings if kind == "llama4_text" else tied
    )
