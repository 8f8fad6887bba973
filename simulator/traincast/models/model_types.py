"""Each `model_type` of transformers as a list of layers. A type says only how it differs from Llama.

A key counts only where the type's class declares it (config_keys.py), so shared readers may ask for any.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from traincast.errors import InputError
from traincast.models.architecture import (
    Absent,
    Architecture,
    Attention,
    Experts,
    Indexer,
    LatentAttention,
    Layer,
    LayerEmbedding,
    Mixer,
    Mlp,
    Scan,
)
from traincast.models.config_keys import Keys, NotMapped

LONGEST_USUAL_SEQUENCE = 8192  # longer contexts come from a short last phase of training
DELTA_RULE_CHUNK = 64  # in transformers, and in flash-linear-attention
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_FURTHER_TOKENS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")

Pattern = Callable[[Keys, int], bool]  # of a layer's number


def _every(period: int) -> Pattern:
    """Return the pattern in which all layers have a window but the last of each period."""
    return lambda keys, at: bool((at + 1) % period)


def attention(keys: Keys, **own: Any) -> Attention:
    heads = keys.size(keys.first("num_attention_heads", "n_head", "num_heads"), "heads")
    usual: dict[str, Any] = {
        "heads": heads,
        "kv_heads": keys.size("num_key_value_heads", "kv_heads", heads),
        "head_dim": keys.size("head_dim", "head_dim", max(1, keys.hidden // heads)),
        "qkv_bias": keys.flag(keys.first("attention_bias", "qkv_bias")),
        "output_bias": keys.flag("attention_bias"),
        "qk_norm": keys.flag("use_qk_norm"),
        "capped": bool(keys.get("attn_logit_softcapping")),
    }
    return Attention(**(usual | own))


def _layer_types(keys: Keys, slides: Pattern) -> list[str]:
    return keys.each_layer("layer_types", (FULL, SLIDING), lambda at: SLIDING if slides(keys, at) else FULL)


def _windowed(keys: Keys, full: Attention, slides: Pattern) -> list[Attention]:
    is_off = "use_sliding_window" in keys and not keys.flag("use_sliding_window")
    windowed = replace(full, window=0 if is_off else keys.optional("sliding_window", "window"))
    return [windowed if kind == SLIDING else full for kind in _layer_types(keys, slides)]


def _mlp(keys: Keys, width: str = "intermediate_size", *, gated: bool = True) -> Mlp:
    return Mlp(keys.size(width, "ffn"), gated, keys.flag("mlp_bias"))


def _experts(keys: Keys, **own: Any) -> Experts:
    width = keys.size(keys.first("moe_intermediate_size", "intermediate_size"), "expert_ffn")
    shared = keys.first("shared_expert_intermediate_size", "shared_intermediate_size")
    usual: dict[str, Any] = {
        "count": keys.size(keys.first(*EXPERT_COUNTS), "experts"),
        "top_k": keys.size(keys.first("num_experts_per_tok", "top_k_experts"), "top_k"),
        "shared_ffn": keys.optional(shared, "shared_ffn") or width * keys.optional("n_shared_experts", "experts"),
        "shared_gate": "shared_expert_intermediate_size" in keys,
        "groups": keys.optional("n_group", "experts") or 1,
        "top_groups": keys.optional("topk_group", "experts") if keys.optional("n_group", "experts") > 1 else 0,
    }
    return Experts(ffn=width, **(usual | own))


def _mlps(keys: Keys, **own: Any) -> list[Mlp | Experts]:
    """Return each layer's MLP, by whichever of the keys for placing experts this type has."""
    if not keys.optional(keys.first(*EXPERT_COUNTS), "experts"):
        return [_mlp(keys, keys.first("shared_intermediate_size", "intermediate_size"))] * len(keys.layers)
    first = keys.size("first_k_dense_replace", "dense_layers", int("mlp_layer_types" in keys), least=0)
    step, dense = keys.size("decoder_sparse_step", "layers", 1), keys.numbers("mlp_only_layers")

    def usual(at: int) -> str:
        return "dense" if at < first or at in dense or (at + 1) % step else "sparse"

    experts, kinds = _experts(keys, **own), keys.each_layer("mlp_layer_types", ("dense", "sparse"), usual)
    return [experts if kind == "sparse" else _mlp(keys) for kind in kinds]


def _model(keys: Keys, layers: Sequence[Layer], **own: Any) -> Architecture:
    keys.only("use_bidirectional_attention", False, "vision")
    keys.only("add_cross_attention", False)
    if MODEL_TYPES[keys.kind] is not _gemma4:
        keys.only("per_layer_config", {})
    if (activation := keys.get(keys.first("hidden_act", "activation_function"))) in ("xielu", "prelu"):
        raise NotMapped(f"the activation {activation} has weights")
    rope = keys.get("rope_scaling") or keys.get("rope_parameters")
    first_phase = rope.get("original_max_position_embeddings") if isinstance(rope, dict) else None
    context = keys.size(keys.first("original_max_position_embeddings", "max_position_embeddings"), "sequence", 2**24)
    usual: dict[str, Any] = {
        "sequence": min(
            first_phase if type(first_phase) is int and first_phase > 0 else context, LONGEST_USUAL_SEQUENCE
        ),
        "vocabulary": keys.size("vocab_size", "vocabulary", own.get("vocabulary")),
        "tied_embeddings": keys.flag("tie_word_embeddings"),
        "wide_norms": keys.kind.startswith("gemma"),
        "capped_logits": bool(keys.get("final_logit_softcapping")),
        "omitted": ("multi-token prediction",) if any(map(keys.given.get, _FURTHER_TOKENS)) else (),
    }
    return Architecture(layers=tuple(layers), hidden=keys.hidden, **(usual | own))


def _stack(
    keys: Keys, mixers: Sequence[Mixer], mlps: Sequence[Mlp | Experts] | None = None, extra_norms: int = 0
) -> Architecture:
    return _model(keys, [Layer(*parts, extra_norms) for parts in zip(mixers, mlps or _mlps(keys), strict=True)])


def _llama(keys: Keys, slides: Pattern = lambda keys, at: True, extra_norms: int = 0, **own: Any) -> Architecture:
    return _stack(keys, _windowed(keys, attention(keys, **own), slides), extra_norms=extra_norms)


def _late_windows(keys: Keys, at: int) -> bool:
    return at >= keys.optional("max_window_layers", "layers")


def _early_windows(keys: Keys, at: int) -> bool:
    return at % 2 == 0 and not _late_windows(keys, at)


def _gemma3(keys: Keys) -> Architecture:
    return _llama(keys, _every(keys.size("sliding_window_pattern", "layers", 6)), extra_norms=2, qk_norm=True)


def _gemma4(keys: Keys) -> Architecture:
    """Full layers have wider heads. The last layers may use earlier ones' keys, and experts run beside the MLP."""
    kinds = [*_layer_types(keys, _every(6))[:-1], FULL]
    first_shared = len(kinds) - keys.optional("num_kv_shared_layers", "layers")
    width = keys.optional("hidden_size_per_layer_input", "hidden")
    embedding = LayerEmbedding(keys.size("vocab_size_per_layer_input", "vocabulary"), width) if width else None
    routes, layers = keys.flag("enable_moe_block"), []
    for at, kind in enumerate(kinds):
        is_shared, one_projection = at >= first_shared, kind == FULL and keys.flag("attention_k_eq_v")
        window = keys.size("sliding_window", "window") if kind == SLIDING else 0
        mixer = attention(_gemma4_layer(keys, at, kind), qk_norm=True, window=window)
        mixer = replace(mixer, kv_projections=0 if is_shared else 1 if one_projection else 2)
        ffn = keys.size("intermediate_size", "ffn") * (2 if is_shared and keys.flag("use_double_wide_mlp") else 1)
        mlp = _experts(keys, shared_ffn=ffn, scaled_router=True) if routes else Mlp(ffn, gated=True)
        layers.append(Layer(mixer, mlp, 5 if routes else 2, embedding))
    return _model(keys, layers)


def _gemma4_layer(keys: Keys, at: int, kind: str) -> Keys:
    """Return the keys with one layer's own values, which newer files list and older ones give for all full layers."""
    own: dict[str, Any] = {}
    if "per_layer_config" in keys:
        listed = keys.get("per_layer_config") or {}
        if not isinstance(listed, dict) or not all(isinstance(one, dict) for one in listed.values()):
            raise keys.wrong("per_layer_config", "keys and values for each layer's number")
        own = next((one for number, one in listed.items() if number.lstrip("0") == str(at).lstrip("0")), {})
    elif kind == FULL:
        own = {"head_dim": keys.size("global_head_dim", "head_dim", 512)}
        if keys.flag("attention_k_eq_v") and (heads := keys.optional("num_global_key_value_heads", "kv_heads")):
            own["num_key_value_heads"] = heads
    return Keys(keys.kind, keys.given | own) if own else keys


def _gpt_oss(keys: Keys) -> Architecture:
    return _stack(keys, _windowed(keys, attention(keys, sinks=True), _every(2)), _mlps(keys, bias=True))


def _llama4(keys: Keys) -> Architecture:
    """Layers with rotary positions attend within chunks. The norms of queries and keys have no weights."""
    period, step = keys.size("no_rope_layer_interval", "layers"), keys.size("interleave_moe_layer_step", "layers")
    rotary = dict(enumerate(keys.numbers("no_rope_layers") or [(at + 1) % period for at in keys.layers]))
    chunked, full = "chunked_attention", attention(keys, qk_norm=False, rotary=False)
    local = replace(full, rotary=True, reach="chunked", window=keys.optional("attention_chunk_size", "window"))
    kinds = keys.each_layer("layer_types", (FULL, chunked), lambda at: chunked if rotary.get(at) else FULL)
    routed = keys.layers[step - 1 :: step] if keys.get("moe_layers") is None else keys.numbers("moe_layers")
    shared = keys.size("intermediate_size", "shared_ffn")
    mlps = [
        _experts(keys, shared_ffn=shared) if at in routed else _mlp(keys, "intermediate_size_mlp") for at in keys.layers
    ]
    return _stack(keys, [local if kind == chunked else full for kind in kinds], mlps)


def _latent_attention(keys: Keys) -> Attention:
    keys.only("attention_bias", False)
    latent = LatentAttention(
        query_rank=keys.size("q_lora_rank", "hidden", 0),
        kv_rank=keys.size("kv_lora_rank", "hidden"),
        rotary_dim=keys.optional("qk_rope_head_dim", "head_dim"),
        value_dim=keys.size("v_head_dim", "head_dim"),
    )
    heads, head_dim = keys.size("num_attention_heads", "heads"), keys.size("qk_nope_head_dim", "head_dim")
    return Attention(heads=heads, kv_heads=heads, head_dim=head_dim + latent.rotary_dim, latent=latent)


def _deepseek(keys: Keys) -> Architecture:
    keys.only("mlp_bias", False)
    return _stack(keys, [_latent_attention(keys)] * len(keys.layers))


def _sparse(keys: Keys) -> Architecture:
    """A layer with no indexer attends to the keys that an earlier one chose."""
    shared = replace(_latent_attention(keys), reach="sparse", window=keys.size("index_topk", "window"))
    indexer = Indexer(keys.size("index_n_heads", "heads"), keys.size("index_head_dim", "head_dim"))
    period, offset = (
        keys.size("index_topk_freq", "layers", 1),
        keys.size("index_skip_topk_offset", "layers", 2, least=0),
    )
    kinds = keys.each_layer(
        "indexer_types" if keys.get("indexer_types") else "index_topk_pattern",
        ("full", "shared", "F", "S"),
        lambda at: "shared" if max(at - offset + 1, 0) % period else "full",
    )
    return _stack(keys, [replace(shared, indexer=indexer) if kind in ("full", "F") else shared for kind in kinds])


def _qwen3_next(keys: Keys) -> Architecture:
    linear = Scan(
        heads=keys.size("linear_num_value_heads", "heads"),
        groups=keys.size("linear_num_key_heads", "heads"),
        key_dim=keys.size("linear_key_head_dim", "head_dim"),
        value_dim=keys.size("linear_value_head_dim", "head_dim"),
        convolution=keys.size("linear_conv_kernel_dim", "head_dim"),
        chunk=DELTA_RULE_CHUNK,
        delta=True,
    )
    full, period = attention(keys, qk_norm=True, output_gate=True), keys.size("full_attention_interval", "layers", 4)
    kinds = keys.each_layer("layer_types", (FULL, LINEAR), lambda at: LINEAR if (at + 1) % period else FULL)
    return _stack(keys, [linear if kind == LINEAR else full for kind in kinds])


def _mamba(keys: Keys, heads: int, head_dim: int) -> Scan:
    return Scan(
        heads=heads,
        groups=keys.size(keys.first("n_groups", "mamba_n_groups"), "heads"),
        key_dim=keys.size(keys.first("ssm_state_size", "mamba_d_state"), "head_dim"),
        value_dim=head_dim,
        convolution=keys.size(keys.first("conv_kernel", "mamba_d_conv"), "head_dim"),
        chunk=keys.size(keys.first("chunk_size", "mamba_chunk_size"), "window"),
        convolution_bias=keys.flag(keys.first("use_conv_bias", "mamba_conv_bias")),
        bias=keys.flag(keys.first("use_bias", "mamba_proj_bias")),
    )


def _granite_hybrid(keys: Keys) -> Architecture:
    heads = keys.size("mamba_n_heads", "heads")
    scan = _mamba(keys, heads, max(1, keys.size("mamba_expand", "heads") * keys.hidden // heads))
    full = attention(keys, rotary=keys.get("position_embedding_type") == "rope")
    kinds = keys.each_layer("layer_types", (FULL, LINEAR), lambda at: LINEAR)
    return _stack(keys, [scan if kind == LINEAR else full for kind in kinds])


def _nemotron_h(keys: Keys) -> Architecture:
    """Each layer is one sublayer. Older files name them by letters."""
    letters = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
    kinds = list(letters.values())
    if keys.get("layers_block_type") is not None:
        kinds = keys.kinds("layers_block_type", kinds)
    elif "hybrid_override_pattern" in keys:
        kinds = [letters[letter] for letter in keys.kinds("hybrid_override_pattern", letters)]

    def layer(kind: str) -> Layer:
        if kind == LINEAR:
            heads, head_dim = keys.size("mamba_num_heads", "heads"), keys.size("mamba_head_dim", "head_dim")
            return Layer(_mamba(keys, heads, head_dim), Absent())
        if kind == FULL:
            return Layer(attention(keys, qkv_bias=False, output_bias=False, rotary=False), Absent())
        if kind == "mlp":
            return Layer(Absent(), _mlp(keys, gated=False))
        keys.only("mlp_bias", False)
        shared = keys.size("moe_shared_expert_intermediate_size", "shared_ffn")
        latent = keys.optional("moe_latent_size", "hidden")
        return Layer(Absent(), _experts(keys, shared_ffn=shared, gated=False, latent=latent))

    return _model(keys, list(map(layer, kinds)), tied_embeddings=False)


def classic_layer(keys: Keys, **own: Any) -> Layer:
    """Return the original transformer's layer, with biases and no gate."""
    heads = attention(keys).heads
    if keys.hidden % heads:
        raise InputError(f"the hidden size ({keys.hidden}) must be a multiple of the attention heads ({heads})")
    usual = {"head_dim": keys.hidden // heads, "qkv_bias": True, "output_bias": True}
    ffn = keys.size("n_inner", "ffn", 4 * keys.hidden) if "n_inner" in keys else keys.size("intermediate_size", "ffn")
    composed = keys.get(keys.first("hidden_act", "activation_function")) == "gelu_new"
    return Layer(attention(keys, **(usual | own)), Mlp(ffn, bias=True, composed_gelu=composed))


def _classic(keys: Keys, layer: Layer, dropout: str, **own: Any) -> Architecture:
    return _model(keys, [layer] * len(keys.layers), norm="layer", dropout=bool(keys.get(dropout)), **own)


def _gpt2(keys: Keys) -> Architecture:
    positions = keys.size("n_positions", "sequence")
    return _classic(keys, classic_layer(keys), "resid_pdrop", sequence=positions, positions=positions)


def _gpt_neox(keys: Keys) -> Architecture:
    bias = keys.flag("attention_bias")
    return _classic(keys, classic_layer(keys, qkv_bias=bias, output_bias=bias), "hidden_dropout")


def _bert(keys: Keys) -> Architecture:
    keys.only("type_vocab_size", 2)
    keys.only("is_decoder", False)
    positions = keys.size("max_position_embeddings", "sequence")
    shape = {"family": "bert", "sequence": min(positions, 128), "positions": positions}
    return _classic(keys, classic_layer(keys), "hidden_dropout_prob", **shape)


def labels(keys: Keys) -> int:
    names = keys.get("id2label")
    named = len(names) if names and isinstance(names, dict) else keys.size("num_labels", "vocabulary", 2)
    return keys.size("num_labels", "vocabulary", named)


def _vit(keys: Keys) -> Architecture:
    keys.only("num_channels", 3)
    patch = keys.size("patch_size", "hidden")
    tokens = (keys.size("image_size", "hidden") // patch) ** 2 + 1
    shape = {"family": "vit", "vocabulary": labels(keys), "sequence": tokens, "positions": tokens, "patch": patch}
    return _classic(keys, classic_layer(keys, qkv_bias=keys.flag("qkv_bias")), "hidden_dropout_prob", **shape)


_qwen2 = partial(_llama, slides=_late_windows, qkv_bias=True)
_qwen3 = partial(_llama, slides=_late_windows, qk_norm=True)
_olmo2 = partial(_llama, qk_norm=True, norm_per_head=True)
_glm = partial(_llama, output_bias=False)

MODEL_TYPES: dict[str, Callable[[Keys], Architecture]] = {
    "llama": _llama, "llama4_text": _llama4, "phi3": _llama, "gpt_oss": _gpt_oss,
    "mistral": _llama, "ministral": _llama, "ministral3": _llama, "mixtral": _llama,
    "smollm3": partial(_llama, slides=lambda keys, at: (at + 1) % 4 == 0),
    "gemma": _llama, "gemma2": partial(_llama, slides=_every(2), extra_norms=2), "gemma3_text": _gemma3,
    "gemma4_text": _gemma4, "gemma4_unified_text": _gemma4,
    "qwen2": _qwen2, "qwen2_5_vl_text": _qwen2, "qwen2_moe": partial(_llama, slides=_early_windows),
    "qwen3": _qwen3, "qwen3_moe": _qwen3, "qwen3_vl_text": _qwen3, "qwen3_vl_moe_text": _qwen3,
    "qwen3_next": _qwen3_next, "qwen3_5_text": _qwen3_next, "qwen3_5_moe_text": _qwen3_next,
    "deepseek_v2": _deepseek, "deepseek_v3": _deepseek, "deepseek_v32": _sparse,
    "glm": _glm, "glm4": partial(_glm, extra_norms=2), "glm4_moe": _glm, "glm4_moe_lite": _deepseek,
    "glm_moe_dsa": _sparse, "minimax_m2": _olmo2,
    "olmo2": _olmo2, "olmo3": partial(_olmo2, slides=_every(4)), "olmoe": _olmo2,
    "granite": _llama, "granitemoe": _llama, "granitemoeshared": _llama, "granitemoehybrid": _granite_hybrid,
    "nemotron_h": _nemotron_h, "gpt2": _gpt2, "gpt_neox": _gpt_neox, "bert": _bert, "vit": _vit,
}  # fmt: skip


def type_of(data: dict[str, Any], usual: str = "") -> str:
    """Return the type whose class transformers uses for these keys."""
    kind = str(data.get("model_type") or usual).strip().lower()
    if kind == "mistral" and "layer_types" in data:
        return "ministral"
    return "deepseek_v3" if kind == "kimi_k2" else kind
