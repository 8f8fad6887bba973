"""Short names for well-known models that model_types.py reads. Each states how it differs from its type's defaults.

Shapes are those of each model's published `config.json`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from traincast.errors import InputError
from traincast.models.architecture import Architecture
from traincast.models.config_keys import Keys
from traincast.models.hugging_face import architecture_from
from traincast.models.model_types import EXPERT_COUNTS, FULL, SLIDING
from traincast.models.wrappers import WRAPPERS

# The keys that may hold each dimension of a name such as `gemma-3-4b:layers=8`.
_KEYS = {
    "layers": ("num_hidden_layers",), "hidden": ("hidden_size",), "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",), "ffn": ("intermediate_size",), "vocabulary": ("vocab_size",),
    "head_dim": ("qk_nope_head_dim", "head_dim"), "window": ("sliding_window",), "experts": EXPERT_COUNTS,
    "top_k": ("num_experts_per_tok", "top_k_experts"), "expert_ffn": ("moe_intermediate_size", "intermediate_size"),
    "dense_layers": ("first_k_dense_replace",), "tied": ("tie_word_embeddings",),
}  # fmt: skip
_SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


@dataclass(frozen=True, eq=False)
class Published:
    kind: str
    text: dict[str, Any]
    towers: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        if self.kind not in WRAPPERS:
            return {"model_type": self.kind, **self.text}
        tied = {key: value for key, value in self.text.items() if key == "tie_word_embeddings"}
        return {"model_type": self.kind, "text_config": self.text, **tied, **self.towers}

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_from(self.config)

    def changed(self, dimensions: dict[str, int]) -> Architecture:
        """Return the model with these dimensions, and all others as they were. Raises InputError."""
        keys, text = Keys(WRAPPERS[self.kind].text if self.kind in WRAPPERS else self.kind, self.text), dict(self.text)
        for name, value in dimensions.items():
            if name == "sequence":
                continue
            if (key := keys.first(*_KEYS.get(name, (name,)))) not in keys or key == "qk_nope_head_dim":
                raise InputError(f"{name} cannot be changed in this model's name; edit its config.json")
            text[key] = value
        model = replace(self, text=text).architecture
        return replace(model, sequence=dimensions.get("sequence", model.sequence))


def _model(kind: str, *shape: int, vision: dict[str, Any] | None = None, audio: bool = False, **text: Any) -> Published:
    """`shape` is the layers, hidden size, heads, key-value heads and MLP's width."""
    towers: dict[str, Any] = ({} if vision is None else {"vision_config": vision}) | (
        {"audio_config": {}} if audio else {}
    )
    return Published(kind, dict(zip(_SHAPE, shape, strict=False)) | text, towers)


_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_GEMMA3: dict[str, Any] = {
    "sliding_window": 1024,
    "vision": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
}
_SMALL_GEMMA3: dict[str, Any] = {"vocab_size": 262144, "sliding_window": 512}
_CAPPED: dict[str, Any] = {"final_logit_softcapping": 30.0}
_GEMMA4: dict[str, Any] = _CAPPED | {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "vision": _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72},
}
_LLAMA4 = {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
_OLMO2: dict[str, Any] = {"vocab_size": 100352, "max_position_embeddings": 4096}
_OLMO3: dict[str, Any] = {"vocab_size": 100278, "max_position_embeddings": 8192}
_GRANITE: dict[str, Any] = {"vocab_size": 49159, "tie_word_embeddings": True, "max_position_embeddings": 4096}
_MTP: dict[str, Any] = {"num_nextn_predict_layers": 1}
_LARGE_QWEN: dict[str, Any] = {
    "linear_num_value_heads": 64,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}


def _qwen3_5(kind: str, layers: int, hidden: int, *shape: int, small: bool = False, **text: Any) -> Published:
    vision = {"out_hidden_size": hidden} | (
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096} if small else {}
    )
    return _model(kind, layers, hidden, *shape, vision=vision, tie_word_embeddings=small, **_MTP, **text)


def _pythia(layers: int, hidden: int, heads: int, vocabulary: int = 50304) -> Published:
    return _model("gpt_neox", layers, hidden, heads, intermediate_size=4 * hidden, vocab_size=vocabulary)


def _nemotron(pattern: str, **text: Any) -> Published:
    return _model("nemotron_h", hybrid_override_pattern=pattern, max_position_embeddings=8192, **text)


PUBLISHED: dict[str, Published] = {
    "gemma-2-2b": _model("gemma2"),
    "gemma-2-9b": _model("gemma2", 42, 3584, 16, 8, 14336),
    "gemma-2-27b": _model("gemma2", 46, 4608, 32, 16, 36864, head_dim=128),
    "gemma-3-270m": _model("gemma3_text", 18, 640, 4, 1, 2048, **_SMALL_GEMMA3),
    "gemma-3-1b": _model("gemma3_text", 26, 1152, 4, 1, 6912, **_SMALL_GEMMA3),
    "gemma-3-4b": _model("gemma3", 34, 2560, 8, 4, 10240, **_GEMMA3),
    "gemma-3-12b": _model("gemma3", 48, 3840, 16, 8, 15360, **_GEMMA3),
    "gemma-3-27b": _model("gemma3", 62, 5376, 32, 16, 21504, head_dim=128, **_GEMMA3),
    "gemma-4-e2b": _model(
        "gemma4", 35, 1536, 8, 1, 6144, vision={}, audio=True, num_kv_shared_layers=20, use_double_wide_mlp=True,
        layer_types=[SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 7, **_CAPPED,
    ),
    "gemma-4-e4b": _model("gemma4", 42, 2560, 8, 2, 10240, vision={}, audio=True, num_kv_shared_layers=18, **_CAPPED),
    "gemma-4-26b-a4b": _model(
        "gemma4", 30, 2816, 16, 8, 2112, num_global_key_value_heads=2, enable_moe_block=True, num_experts=128,
        top_k_experts=8, moe_intermediate_size=704, **_GEMMA4,
    ),
    "gemma-4-31b": _model("gemma4", 60, 5376, 32, 16, 21504, num_global_key_value_heads=4, **_GEMMA4),
    "phi-3-mini": _model("phi3", sliding_window=2047),
    "phi-3-medium": _model("phi3", 40, 5120, 40, 10, 17920, sliding_window=2047),
    "phi-4-mini": _model("phi3", 32, 3072, 24, 8, 8192, vocab_size=200064, tie_word_embeddings=True),
    "phi-4": _model("phi3", 40, 5120, 40, 10, 17920, vocab_size=100352),
    "gpt-oss-20b": _model("gpt_oss", 24, num_local_experts=32, max_position_embeddings=4096),
    "gpt-oss-120b": _model("gpt_oss", max_position_embeddings=4096),
    "llama-4-scout": _model("llama4", vision=_LLAMA4),
    "llama-4-maverick": _model("llama4", vision=_LLAMA4, num_local_experts=128, interleave_moe_layer_step=2),
    "kimi-k2": _model("deepseek_v3", 61, 7168, 64, n_routed_experts=384, first_k_dense_replace=1, vocab_size=163840),
    "deepseek-v3.2": _model("deepseek_v32", max_position_embeddings=4096, **_MTP),
    "glm-4.5-air": _model("glm4_moe", head_dim=128, attention_bias=True, **_MTP),
    "glm-4.5": _model(
        "glm4_moe", 92, 5120, 96, 8, 12288, head_dim=128, attention_bias=True, use_qk_norm=True, n_routed_experts=160,
        moe_intermediate_size=1536, first_k_dense_replace=3, **_MTP,
    ),
    "glm-4.7-flash": _model("glm4_moe_lite", **_MTP),
    "glm-5": _model("glm_moe_dsa", **_MTP),
    "minimax-m2": _model("minimax_m2", **_MTP),
    "olmo-2-1b": _model("olmo2", 16, 2048, 16, 16, 8192, **_OLMO2),
    "olmo-2-7b": _model("olmo2", **_OLMO2),
    "olmo-2-13b": _model("olmo2", 40, 5120, 40, 40, 13824, **_OLMO2),
    "olmo-2-32b": _model("olmo2", 64, 5120, 40, 8, 27648, **_OLMO2),
    "olmo-3-7b": _model("olmo3", **_OLMO3),
    "olmo-3-32b": _model("olmo3", 64, 5120, 40, 8, 27648, **_OLMO3),
    "granite-3-2b": _model("granite", 40, 2048, 32, 8, 8192, **_GRANITE),
    "granite-3-8b": _model("granite", 40, 4096, 32, 8, 12800, **_GRANITE),
    "pythia-160m": _pythia(12, 768, 12),
    "pythia-410m": _pythia(24, 1024, 16),
    "pythia-1b": _pythia(16, 2048, 8),
    "pythia-1.4b": _pythia(24, 2048, 16),
    "pythia-2.8b": _pythia(32, 2560, 32),
    "pythia-6.9b": _pythia(32, 4096, 32, 50432),
    "pythia-12b": _pythia(36, 5120, 40, 50688),
    "gpt-neox-20b": _model("gpt_neox"),
    "qwen-3-next-80b-a3b": _model("qwen3_next", **_MTP),
    "qwen-3.5-2b": _qwen3_5("qwen3_5", 24, 2048, 8, 2, 6144, small=True, linear_num_value_heads=16),
    "qwen-3.5-4b": _qwen3_5("qwen3_5", 32, 2560, 16, 4, 9216, small=True),
    "qwen-3.5-9b": _qwen3_5("qwen3_5", 32, 4096),
    "qwen-3.5-27b": _qwen3_5("qwen3_5", 64, 5120, 24, 4, 17408, linear_num_value_heads=48),
    "qwen-3.5-35b-a3b": _qwen3_5("qwen3_5_moe", 40, 2048),
    "qwen-3.5-122b-a10b": _qwen3_5("qwen3_5_moe", 48, 3072, 32, **_LARGE_QWEN),
    "qwen-3.5-397b-a17b": _qwen3_5("qwen3_5_moe", 60, 4096, 32, num_experts=512, num_experts_per_tok=10,
                                   **_LARGE_QWEN),
    "nemotron-h-8b": _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5),
    "nemotron-h-56b": _nemotron(
        "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, hidden_size=8192, num_attention_heads=64, intermediate_size=32768,
        mamba_num_heads=256, ssm_state_size=256,
    ),
    "nemotron-3-nano-30b-a3b": _nemotron(
        "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, hidden_size=2688, num_key_value_heads=2, mamba_num_heads=64,
        n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
    ),
}  # fmt: skip
