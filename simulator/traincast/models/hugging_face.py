"""A Hugging Face `config.json`, read as `transformers` would build it.

A key that may change the model's work and is not modelled is refused by name. Limits: 16 MiB, and `LIMITS`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.document import scalar
from traincast.files.text import read_text
from traincast.models.architecture import Architecture, Experts, LatentAttention
from traincast.models.dimensions import LIMITS, Dimensions
from traincast.units import MIB

MAX_CONFIG_BYTES = 16 * MIB
_LONGEST_DEFAULT_SEQUENCE = 8192  # longer contexts come from a short last phase of training
# Keys that leave the work as it is: initial values, constants, token numbers, routing weights and generation settings.
_HARMLESS = re.compile(
    r"_.*|.*_(eps|epsilon|token_ids?|dropout|pdrop|dropout_prob|version|penalty|tokens)|(rope|summary|unsloth)_.*"
    r"|(output|return|router|initializer|id2|label2|scale_attn|encoder_no|pooler|aux_loss|num_beam).*"
    r"|auto_map|use_cache|pretraining_tp|ep_size|max_window_layers|norm_topk_prob|routed_scaling_factor|seq_aux|n_group"
    r"|topk_group|top_[kp]|temperature|typical_p|do_sample|m(ax|in)_length|num_return_sequences|task_specific_params"
    r"|n_ctx|encoder_stride|reorder_and_upcast_attn|gradient_checkpointing|num_labels|is_llama_config|use_bfloat16"
    r"|partial_rotary_factor|transformers.js_config|no_repeat_ngram_size|early_stopping|tokenizer_.*"
)
_UNGATED = re.compile(r"(quick_)?gelu.*|relu2?|silu|swish|tanh")


class _Config:
    """A config's keys, and which of them have been read."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.unread = data, set(data)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.data.get(key, default)

    def size(self, key: str, limit: str, default: int | None = None, *, least: int = 1) -> int:
        """Return a whole number within the named entry of `LIMITS`. With no default, the key is required."""
        value = self.get(key)
        if isinstance(value, str):
            value = scalar(value.strip())
        if value is None:
            if default is None:
                raise InputError(f"{key}: this key is required")
            return default
        if type(value) not in (int, float) or not least <= value <= LIMITS[limit] or value % 1:
            raise InputError(f"{key}: expected a whole number from {least} to {LIMITS[limit]:,}, not {_shown(value)}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False, None):
            raise InputError(f"{key}: expected true or false, not {_shown(value)}")
        return bool(value)

    def only(self, key: str, *modelled: object) -> None:
        if (value := self.get(key)) is not None and value not in modelled:
            raise InputError(f"{key}: {_shown(value)} is not modelled, only {_shown(modelled[0])}")


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:40]


def _llama(config: _Config, **rest: Any) -> Dimensions:
    hidden, heads = config.size("hidden_size", "hidden"), config.size("num_attention_heads", "heads")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    trained = _Config(rope if isinstance(rope, dict) else {}).size("original_max_position_embeddings", "sequence", 0)
    context = config.size("max_position_embeddings", "sequence", _LONGEST_DEFAULT_SEQUENCE)
    fields: dict[str, Any] = {
        "layers": config.size("num_hidden_layers", "layers"),
        "kv_heads": config.size("num_key_value_heads", "kv_heads", heads),
        "head_dim": config.size("head_dim", "head_dim", max(1, hidden // heads)),
        "ffn": config.size("intermediate_size", "ffn"),
        "vocabulary": config.size("vocab_size", "vocabulary"),
        "sequence": min(trained or context, _LONGEST_DEFAULT_SEQUENCE),
        "tied_embeddings": config.flag("tie_word_embeddings"),
        **rest,
    }
    return Dimensions(hidden=hidden, heads=heads, gated=True, **fields)


def _biased_llama(config: _Config, **rest: Any) -> Dimensions:
    bias = config.flag("attention_bias")
    return _llama(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"), **rest)


def _mistral(config: _Config, **rest: Any) -> Dimensions:
    unstated = 4096 if "sliding_window" not in config.data and not rest else 0
    kv_heads = config.size("num_key_value_heads", "kv_heads", 8)
    return _llama(config, kv_heads=kv_heads, window=config.size("sliding_window", "window", unstated), **rest)


def _mixtral(config: _Config) -> Dimensions:
    count, top_k = config.size("num_local_experts", "experts"), config.size("num_experts_per_tok", "top_k", 2)
    return _mistral(config, experts=Experts(count, top_k, config.size("intermediate_size", "expert_ffn")))


def _qwen(config: _Config) -> Dimensions:
    kind = config.get("model_type")
    config.only("use_sliding_window", False)
    config.get("sliding_window")
    fields: dict[str, Any] = {"kv_heads": config.size("num_key_value_heads", "kv_heads")}
    if kind.endswith("moe"):
        config.only("decoder_sparse_step", 1)
        dense = config.get("mlp_only_layers") or []
        if not isinstance(dense, list) or dense != list(range(len(dense))):
            raise InputError("mlp_only_layers: only leading layers without experts are modelled")
        fields["experts"] = Experts(
            config.size("num_local_experts" if "num_local_experts" in config.data else "num_experts", "experts"),
            config.size("num_experts_per_tok", "top_k"),
            config.size("moe_intermediate_size", "expert_ffn"),
            shared_ffn=config.size("shared_expert_intermediate_size", "shared_ffn") if kind == "qwen2_moe" else 0,
            shared_gate=kind == "qwen2_moe",
        )
        fields["dense_layers"] = len(dense)
    if kind.startswith("qwen2"):
        return _llama(config, qkv_bias=config.flag("qkv_bias", True), **fields)
    if kind == "qwen3":
        fields["head_dim"] = config.size("head_dim", "head_dim", 128)
    return _biased_llama(config, qk_norm=True, **fields)


def _deepseek(config: _Config) -> Dimensions:
    config.only("moe_layer_freq", 1)
    config.only("attention_bias", False)
    config.get("qk_head_dim")  # the sum of the two parts below
    if "q_lora_rank" not in config.data:
        raise InputError("q_lora_rank: this key is required; write null for none")
    latent = LatentAttention(
        query_rank=config.size("q_lora_rank", "hidden", 0),
        kv_rank=config.size("kv_lora_rank", "hidden"),
        rotary_dim=config.size("qk_rope_head_dim", "head_dim"),
        value_dim=config.size("v_head_dim", "head_dim"),
    )
    width = config.size("moe_intermediate_size", "expert_ffn")
    experts = Experts(
        config.size("n_routed_experts", "experts"),
        config.size("num_experts_per_tok", "top_k"),
        width,
        shared_ffn=width * config.size("n_shared_experts", "experts", least=0),
    )
    predicts_more = [config.get(key) for key in ("num_nextn_predict_layers", "num_mtp_layers")]
    return _llama(
        config,
        head_dim=config.size("qk_nope_head_dim", "head_dim") + latent.rotary_dim,
        latent=latent,
        experts=experts,
        dense_layers=config.size("first_k_dense_replace", "dense_layers", least=0),
        omitted=("multi-token prediction",) if any(predicts_more) else (),
    )


def _classic(config: _Config, keys: tuple[str, str, str, str], **rest: Any) -> Dimensions:
    """`keys` name the layers, the hidden size, the heads and the MLP's width."""
    layers, hidden, heads = map(config.size, keys, ("layers", "hidden", "heads"))
    if hidden % heads:
        raise InputError(f"{keys[1]} ({hidden}) must be a multiple of {keys[2]} ({heads})")
    ffn = config.size(keys[3], "ffn", 4 * hidden if keys == _GPT2_KEYS else None)
    return Dimensions(
        layers=layers, hidden=hidden, heads=heads, kv_heads=heads, head_dim=hidden // heads, ffn=ffn, norm="layer",
        output_bias=True, mlp_bias=True, **{"qkv_bias": True, **rest},
    )  # fmt: skip


_GPT2_KEYS = ("n_layer", "n_embd", "n_head", "n_inner")
_BERT_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")


def _gpt2(config: _Config) -> Dimensions:
    positions = config.size("n_positions", "sequence", 1024)
    return _classic(
        config,
        _GPT2_KEYS,
        vocabulary=config.size("vocab_size", "vocabulary"),
        sequence=positions,
        positions=positions,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        dropout=bool(config.get("resid_pdrop", 0.1)),
    )


def _bert(config: _Config) -> Dimensions:
    config.only("position_embedding_type", "absolute")
    config.only("type_vocab_size", 2)
    positions = config.size("max_position_embeddings", "sequence", 512)
    return _classic(
        config,
        _BERT_KEYS,
        family="bert",
        vocabulary=config.size("vocab_size", "vocabulary"),
        sequence=min(positions, 128),
        positions=positions,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        dropout=bool(config.get("hidden_dropout_prob", 0.1)),
    )


def _vit(config: _Config) -> Dimensions:
    config.only("num_channels", 3)
    config.get("tie_word_embeddings")
    patch, labels = config.size("patch_size", "hidden", 16), config.get("id2label")
    tokens = (config.size("image_size", "hidden", 224) // patch) ** 2 + 1
    return _classic(
        config,
        _BERT_KEYS,
        family="vit",
        vocabulary=len(labels) if labels and isinstance(labels, dict) else config.size("num_labels", "vocabulary", 2),
        sequence=tokens,
        positions=tokens,
        patch=patch,
        qkv_bias=config.flag("qkv_bias", True),
        dropout=bool(config.get("hidden_dropout_prob")),
    )


_READERS: dict[str, Callable[[_Config], Dimensions]] = {
    "llama": _biased_llama, "mistral": _mistral, "mixtral": _mixtral, "qwen2": _qwen, "qwen2_moe": _qwen,
    "qwen3": _qwen, "qwen3_moe": _qwen, "deepseek_v2": _deepseek, "deepseek_v3": _deepseek,
    "gpt2": _gpt2, "bert": _bert, "vit": _vit,
}  # fmt: skip


def _architecture(config: _Config) -> Architecture:
    kind = config.data["model_type"] = str(config.get("model_type") or "").strip().lower()
    if kind not in _READERS:
        cause = f"{_shown(kind)} is not modelled" if kind else "this key is required"
        raise InputError(f"model_type: {cause}; traincast knows {', '.join(_READERS)}")
    model = _READERS[kind](config)
    for key in ("hidden_act", "activation_function"):
        if not _UNGATED.fullmatch(str(config.get(key, "gelu"))):
            raise InputError(f"{key}: {_shown(config.get(key))} is not modelled")
    config.only("layer_types", ["sliding_attention" if model.window else "full_attention"] * model.layers)
    if quantised := config.get("quantization_config"):
        if not isinstance(quantised, dict) or quantised.get("quant_method") != "fp8":
            raise InputError("quantization_config: training on quantised weights is not modelled")
        model = replace(model, omitted=(*model.omitted, "the checkpoint's fp8 weights (set precision to train in fp8)"))
    classes = str(config.get("architectures"))
    if head := re.search(r"\w+For(?!CausalLM|MaskedLM|PreTraining|ImageClassification)\w+", classes[:200]):
        model = replace(model, omitted=(*model.omitted, f"the head of {head[0]} (the usual training head is counted)"))
    for key in sorted(config.unread):
        # Text is a name or a version, and an empty value switches a feature off.
        if config.data[key] and not isinstance(config.data[key], str) and not _HARMLESS.fullmatch(key):
            raise InputError(
                f"{key[:80]}: not modelled for {kind}; delete the key if it does not change the model's work"
            )
    return model.architecture


def _file_of(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def is_config(path: Path) -> bool:
    """Whether `path` is a model's config, under any name, or a folder that holds one."""
    file = _file_of(path)
    if not file.is_file() or file.suffix.lower() != ".json":
        return False
    if file == path and file.stem.lower() == "config":
        return True
    try:
        text = read_text(file, MAX_CONFIG_BYTES)
    except InputError:
        return False
    return bool(re.search(r'"(model_type|num_hidden_layers)"\s*:', text)) and '"traceEvents"' not in text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise InputError(f"{key[:80]}: given twice, with different values")
        data[key] = value
    return data


def read_config(path: Path) -> Architecture:
    """Read a `config.json`, or the one in a folder. Raises InputError naming the key that cannot be used."""
    file = _file_of(path)
    text = read_text(file, MAX_CONFIG_BYTES)
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(data, dict):
            raise InputError("expected a JSON object of keys and values")
        return _architecture(_Config(data))
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: not valid JSON: {error.msg.lower()}") from None
    except RecursionError:
        raise InputError(f"{file}: nested too deeply for a model's config") from None
    except ValueError as error:  # an InputError, or a number of thousands of digits
        raise InputError(f"{file}: {error}") from None
