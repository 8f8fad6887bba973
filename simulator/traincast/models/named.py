"""Transformers by name, such as `llama-3-70b`, and changes to them, such as `gpt:layers=24,hidden=1024`.

Shapes are those of each model's published `config.json`. The GPTs are GPT-3's (arXiv:2005.14165) and MPT's.
"""

import re
from dataclasses import replace
from typing import Any

from traincast.errors import InputError, suggest
from traincast.models.architecture import Architecture, Experts, LatentAttention
from traincast.models.dimensions import LIMITS, Dimensions
from traincast.models.published import PUBLISHED, Published

_SWITCHES = ("tied", "rotary", "latent", "gated", "rms", "bias", "qkv_bias", "qk_norm", "dropout", "shared_gate")
_LATENT_FIELDS = ("query_rank", "kv_rank", "rotary_dim", "value_dim")
_MAY_BE_ZERO = ("experts", "shared_ffn", "dense_layers", "window", "query_rank", *_SWITCHES)
_DIMENSIONS = LIMITS | dict.fromkeys(_SWITCHES, 1) | dict.fromkeys(_LATENT_FIELDS, LIMITS["hidden"])
_DIMENSIONS |= dict.fromkeys(("groups", "top_groups"), LIMITS["experts"])
_EXPERT_FIELDS = {"experts": "count", "top_k": "top_k", "expert_ffn": "ffn", "shared_ffn": "shared_ffn"}
_EXPERT_FIELDS |= {key: key for key in ("shared_gate", "groups", "top_groups")}
_SHORT_KEYS = {"seq": "sequence", "vocab": "vocabulary"}
_LATENT_HEAD_DIM = 192
_CLASSIC_HEAD_DIM = 64


def _classic(layers: int, hidden: int, heads: int, **rest: Any) -> Dimensions:
    """The original transformer's layer: biases, LayerNorm, and an MLP four times as wide."""
    return Dimensions(
        layers=layers, hidden=hidden, heads=heads, kv_heads=heads, head_dim=hidden // heads, ffn=4 * hidden,
        norm="layer", qkv_bias=True, output_bias=True, mlp_bias=True, **rest,
    )  # fmt: skip


def _gpt(layers: int, hidden: int, heads: int, context: int = 2048) -> Dimensions:
    return _classic(layers, hidden, heads, vocabulary=50257, sequence=context, positions=context, tied_embeddings=True)


def _bert(layers: int, hidden: int, heads: int) -> Dimensions:
    return _classic(
        layers,
        hidden,
        heads,
        family="bert",
        vocabulary=30522,
        sequence=128,
        positions=512,
        tied_embeddings=True,
        dropout=True,
    )


def _vit(layers: int, hidden: int, heads: int, patch: int = 16) -> Dimensions:
    tokens = (224 // patch) ** 2 + 1
    return _classic(
        layers, hidden, heads, family="vit", vocabulary=1000, sequence=tokens, positions=tokens, patch=patch
    )


def _llama(layers: int, hidden: int, heads: int, kv_heads: int, ffn: int, vocabulary: int, **rest: Any) -> Dimensions:
    return Dimensions(
        layers=layers, hidden=hidden, heads=heads, kv_heads=kv_heads, ffn=ffn, gated=True, vocabulary=vocabulary,
        **{"head_dim": hidden // heads, "sequence": 8192, **rest},
    )  # fmt: skip


def _qwen3(layers: int, hidden: int, heads: int, kv_heads: int, ffn: int, **rest: Any) -> Dimensions:
    return _llama(layers, hidden, heads, kv_heads, ffn, 151936, head_dim=128, qk_norm=True, **rest)


NAMED: dict[str, Dimensions] = {
    "bert-base": _bert(12, 768, 12),
    "bert-large": _bert(24, 1024, 16),
    "gpt-125m": _gpt(12, 768, 12),
    "gpt-350m": _gpt(24, 1024, 16),
    "gpt-760m": _gpt(24, 1536, 16),
    "gpt-1.3b": _gpt(24, 2048, 16),
    "gpt-2.7b": _gpt(32, 2560, 32),
    "gpt-7b": _gpt(32, 4096, 32),
    "gpt-13b": _gpt(40, 5120, 40),
    "gpt-30b": _gpt(48, 7168, 56),
    "gpt-70b": _gpt(86, 8192, 64),
    "gpt-175b": _gpt(96, 12288, 96),
    "gpt2": replace(_gpt(12, 768, 12, context=1024), dropout=True, composed_gelu=True),
    "gpt2-medium": replace(_gpt(24, 1024, 16, context=1024), dropout=True, composed_gelu=True),
    "gpt2-large": replace(_gpt(36, 1280, 20, context=1024), dropout=True, composed_gelu=True),
    "gpt2-xl": replace(_gpt(48, 1600, 25, context=1024), dropout=True, composed_gelu=True),
    "vit-base": _vit(12, 768, 12),
    "vit-large": _vit(24, 1024, 16),
    "vit-huge": _vit(32, 1280, 16, patch=14),
    "llama-2-7b": _llama(32, 4096, 32, 32, 11008, 32000, sequence=4096),
    "llama-2-13b": _llama(40, 5120, 40, 40, 13824, 32000, sequence=4096),
    "llama-2-70b": _llama(80, 8192, 64, 8, 28672, 32000, sequence=4096),
    "llama-3-1b": _llama(16, 2048, 32, 8, 8192, 128256, tied_embeddings=True),
    "llama-3-3b": _llama(28, 3072, 24, 8, 8192, 128256, tied_embeddings=True),
    "llama-3-8b": _llama(32, 4096, 32, 8, 14336, 128256),
    "llama-3-70b": _llama(80, 8192, 64, 8, 28672, 128256),
    "llama-3-405b": _llama(126, 16384, 128, 8, 53248, 128256),
    "mistral-7b": _llama(32, 4096, 32, 8, 14336, 32000, window=4096),
    "mixtral-8x7b": _llama(32, 4096, 32, 8, 14336, 32000, experts=Experts(8, 2, 14336)),
    "mixtral-8x22b": _llama(56, 6144, 48, 8, 16384, 32000, experts=Experts(8, 2, 16384)),
    "qwen-2.5-0.5b": _llama(24, 896, 14, 2, 4864, 151936, qkv_bias=True, tied_embeddings=True),
    "qwen-2.5-1.5b": _llama(28, 1536, 12, 2, 8960, 151936, qkv_bias=True, tied_embeddings=True),
    "qwen-2.5-3b": _llama(36, 2048, 16, 2, 11008, 151936, qkv_bias=True, tied_embeddings=True),
    "qwen-2.5-7b": _llama(28, 3584, 28, 4, 18944, 152064, qkv_bias=True),
    "qwen-2.5-14b": _llama(48, 5120, 40, 8, 13824, 152064, qkv_bias=True),
    "qwen-2.5-32b": _llama(64, 5120, 40, 8, 27648, 152064, qkv_bias=True),
    "qwen-2.5-72b": _llama(80, 8192, 64, 8, 29568, 152064, qkv_bias=True),
    "qwen-2-57b-a14b": _llama(
        28, 3584, 28, 4, 18944, 151936, qkv_bias=True, experts=Experts(64, 8, 2560, shared_ffn=20480, shared_gate=True)
    ),
    "qwen-3-0.6b": _qwen3(28, 1024, 16, 8, 3072, tied_embeddings=True),
    "qwen-3-1.7b": _qwen3(28, 2048, 16, 8, 6144, tied_embeddings=True),
    "qwen-3-4b": _qwen3(36, 2560, 32, 8, 9728, tied_embeddings=True),
    "qwen-3-8b": _qwen3(36, 4096, 32, 8, 12288),
    "qwen-3-14b": _qwen3(40, 5120, 40, 8, 17408),
    "qwen-3-32b": _qwen3(64, 5120, 64, 8, 25600),
    "qwen-3-30b-a3b": _qwen3(48, 2048, 32, 4, 6144, experts=Experts(128, 8, 768)),
    "qwen-3-235b-a22b": _qwen3(94, 4096, 64, 4, 12288, experts=Experts(128, 8, 1536)),
    "deepseek-v3": _llama(
        61, 7168, 128, 128, 18432, 129280, head_dim=_LATENT_HEAD_DIM, sequence=4096, latent=LatentAttention(),
        experts=Experts(256, 8, 2048, shared_ffn=2048, groups=8, top_groups=4), dense_layers=3,
        omitted=("multi-token prediction",),
    ),
}  # fmt: skip
_FAMILIES = {"gpt": "gpt-125m", "bert": "bert-base", "vit": "vit-base", "llama": "llama-2-7b"}  # before a colon
# Other spellings of the same shape, applied in order to a name without its separators.
_SPELLINGS = {
    r"^(metallama|mistralai|qwen|deepseekai|google(bert)?|openai(community)?|mosaicml)/": "",
    r"^(microsoft|moonshotai|zaiorg|minimaxai|allenai|ibmgranite|eleutherai|nvidia)/(nvidia)?": "",
    r"^meta": "",
    r"(instruct|chat|hf|uncased|thinking|deduped|bf16|(?<=\d[bm])(it|pt))+$": "",
    r"(?<=\db)(base|v0\.1)$": "",
    r"^(phi3)(?:\.5)?(mini|medium)(4k|128k)?$": r"\1\2",
    r"^(llama4(scout|maverick))17b\d+e$": r"\1",
    r"^olmo([23])\d{4}(?=\d+b)": r"olmo\1",
    r"^granite3\.[0-3](?=[28]b)": "granite3",
    r"^glm4\.[67]$": "glm4.5",
    r"(?<=qwen3next80b)$": "a3b",
    r"^mpt|^gpt3(?=175b|13b)": "gpt",
    r"^llama3\.[123](?=\d+b)": "llama3",
    r"^deepseek(v3(671b|base)?|r1)$": "deepseekv3",
    r"(?<=qwen330b)$": "a3b",
    r"(?<=qwen3235b)$": "a22b",
    r"^vit(b|b/?16|basepatch16224)$": "vitbase",
    r"^vit(l|l/?16|largepatch16224)$": "vitlarge",
    r"^vit(h|h/?14)$": "vithuge",
}


def _squashed(name: str) -> str:
    name = re.sub(r"[\s_-]", "", name[:200].lower())
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return name


MODELS: dict[str, Dimensions | Published] = {**NAMED, **PUBLISHED}
_BY_SQUASHED = {_squashed(name): name for name in MODELS}


def label_of(name: str) -> str:
    """Return a model's name as `workload list` spells it; one with changes, or an MPT, keeps its own spelling."""
    return name if name.lower().startswith("mpt") else _BY_SQUASHED.get(_squashed(name), name)


def architecture_of(name: str) -> Architecture | None:
    """Return the model that a name such as `Llama-3.1-8B` or `bert-large:sequence=512` means, if any.

    Raises InputError if the name is known and its changes are not possible.
    """
    written, colon, changes = name.partition(":")
    key = _squashed(written)
    known = _FAMILIES[key] if colon and key in _FAMILIES else _BY_SQUASHED.get(key)
    if known is None:
        return None
    try:
        base, given = MODELS[known], _dimensions(changes.lower())
        return base.changed(given) if isinstance(base, Published) else _changed(base, given).architecture
    except InputError as error:
        raise InputError(f'"{name}": {error}') from None


def _dimensions(changes: str) -> dict[str, int]:
    given: dict[str, int] = {}
    for change in filter(str.strip, changes.split(",")):
        key, _, value = (part.strip() for part in change.partition("="))
        key = _SHORT_KEYS.get(key, key.replace("-", "_"))
        if key not in _DIMENSIONS:
            raise InputError(f'unknown dimension "{key}"; {suggest(key, _DIMENSIONS)}')
        if key in given:
            raise InputError(f"{key} is given twice")
        least, most = 0 if key in _MAY_BE_ZERO else 1, _DIMENSIONS[key]
        if not re.fullmatch(r"[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise InputError(f"{key} must be a whole number from {least} to {most:,}, as in {key}={min(24, most)}")
        given[key] = int(value)
    return given


def _changed(base: Dimensions, given: dict[str, int]) -> Dimensions:
    """Dimensions that are not given keep their proportion to those that are."""
    fields: dict[str, Any] = {key: value for key, value in given.items() if key in vars(base)}
    hidden, sequence = given.get("hidden", base.hidden), given.get("sequence", base.sequence)
    fields["ffn"] = given.get("ffn", max(1, base.ffn * hidden // base.hidden))
    fields["gated"] = bool(given.get("gated", base.gated))
    fields["tied_embeddings"] = bool(given.get("tied", base.tied_embeddings))
    fields["norm"] = "rms" if given.get("rms", base.norm == "rms") else "layer"
    if "bias" in given:
        fields = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bool(given["bias"])) | fields
    latent = replace(base.latent or LatentAttention(), **{key: given[key] for key in _LATENT_FIELDS if key in given})
    fields["latent"] = latent if given.get("latent", base.latent) else None
    fields["experts"] = _experts(base.experts, given, fields["ffn"])
    if given.get("rotary", not base.positions):
        fields["positions"] = 0
    elif "sequence" in given or not base.positions:
        fields["positions"] = max(sequence, base.positions) if base.family == "bert" else sequence
    fields |= _heads(base, given, hidden, latent=bool(fields["latent"]))
    return replace(base, **fields)


def _heads(base: Dimensions, given: dict[str, int], hidden: int, *, latent: bool) -> dict[str, int]:
    heads, head_dim = given.get("heads", base.heads), given.get("head_dim", base.head_dim)
    split = base.heads * base.head_dim == base.hidden or base.latent  # heads share out the hidden size
    if "hidden" in given and "heads" not in given:
        usual = given.get("head_dim", base.head_dim if base.gated else _CLASSIC_HEAD_DIM)
        heads = hidden // usual if hidden % usual == 0 else 1
    if latent:
        head_dim = given.get("head_dim", _LATENT_HEAD_DIM)
    elif split and "head_dim" not in given:
        if hidden % heads:
            raise InputError(f"hidden ({hidden}) must be a multiple of heads ({heads}), unless head_dim is given")
        head_dim = hidden // heads
    grouped = base.kv_heads < base.heads and not latent
    return {
        "heads": heads,
        "head_dim": head_dim,
        "kv_heads": given.get("kv_heads", base.kv_heads if grouped else heads),
    }


def _experts(base: Experts | None, given: dict[str, int], ffn: int) -> Experts | None:
    changes: dict[str, Any] = {field: given[key] for key, field in _EXPERT_FIELDS.items() if key in given}
    count = given.get("experts", base.count if base else 0)
    if count:
        return replace(base or Experts(count, min(2, count), ffn), **changes)
    if idle := next((key for key in (*_EXPERT_FIELDS, "dense_layers") if given.get(key)), None):
        raise InputError(f"{idle} needs experts, as in experts=8")
    return None
