"""A model's shape as Megatron-LM's flags."""

from itertools import groupby

from traincast.models.architecture import Architecture, Attention, Experts, Mlp

Flags = dict[str, object]


def model_flags(model: Architecture, sequence: int) -> Flags:
    """Return the flags of a GPTModel. They hold only what `unwritten_parts` does not name."""
    mixers = [layer.mixer for layer in model.layers if isinstance(layer.mixer, Attention)]
    mlps = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Mlp | Experts)]
    if not mixers or not mlps:
        return {"num-layers": len(model.layers), "hidden-size": model.hidden}
    mlp = next((one for one in mlps if isinstance(one, Mlp)), mlps[0])
    dropout = 0.1 if model.dropout else 0.0
    flags: Flags = {
        "num-layers": len(model.layers),
        "hidden-size": model.hidden,
        "ffn-hidden-size": mlp.ffn,
        **_attention(mixers),
        "max-position-embeddings": max(sequence, model.positions),
        "position-embedding-type": "learned_absolute" if model.positions else "rope",
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "swiglu": mlp.gated,
        "disable-bias-linear": not mlp.bias,
        "add-qkv-bias": mixers[0].qkv_bias and not mlp.bias,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "hidden-dropout": dropout,
        "attention-dropout": dropout,
    }
    if not (experts := model.experts):
        return flags
    sparse = [isinstance(one, Experts) for one in mlps]
    return flags | {
        "num-experts": experts.count,
        "moe-router-topk": experts.top_k,
        "moe-router-pre-softmax": experts.top_k == 1,
        "moe-ffn-hidden-size": experts.ffn,
        "moe-shared-expert-intermediate-size": experts.shared_ffn or None,
        "moe-shared-expert-gate": experts.shared_gate,
        "moe-latent-size": experts.latent or None,
        "moe-layer-freq": None if all(sparse) else _pattern(sparse),
    }


def _attention(mixers: list[Attention]) -> Flags:
    first, window = mixers[0], max(one.window for one in mixers)
    flags: Flags = {"num-attention-heads": first.heads}
    if latent := first.latent:
        return flags | {
            "multi-latent-attention": True,
            "q-lora-rank": latent.query_rank or None,
            "kv-lora-rank": latent.kv_rank,
            "qk-head-dim": first.head_dim - latent.rotary_dim,
            "qk-pos-emb-head-dim": latent.rotary_dim,
            "v-head-dim": latent.value_dim,
            "qk-layernorm": True,
        }
    windowed = [bool(one.window) for one in mixers]
    if first.kv_heads < first.heads:
        flags |= {"group-query-attention": True, "num-query-groups": first.kv_heads}
    return flags | {
        "kv-channels": first.head_dim,
        "qk-layernorm": first.qk_norm,
        "attention-output-gate": first.output_gate,
        "softmax-type": "learnable" if first.sinks else None,
        "window-size": f"{window},0" if window else None,
        "window-attn-skip-freq": _pattern(windowed) if window and not all(windowed) else None,
    }


def _pattern(marks: list[bool]) -> str:
    """Return `([0]*3+[1]*58)`, which is how Megatron lists something for each layer."""
    return f"({'+'.join(f'[{mark:d}]*{len(list(run))}' for mark, run in groupby(marks))})"


def unwritten_parts(model: Architecture) -> list[str]:
    """Return what the model has that the flags do not give."""
    mixers = [layer.mixer for layer in model.kinds if isinstance(layer.mixer, Attention)]
    parts = {
        "layers other than attention with an MLP": any(
            not isinstance(layer.mixer, Attention) or not isinstance(layer.mlp, Mlp | Experts) or layer.embedding
            for layer in model.kinds
        ),
        "chunked or sparse attention": any(one.window and one.reach != "sliding" for one in mixers),
        "layers with different heads": len({(one.heads, one.kv_heads, one.head_dim) for one in mixers}) > 1,
        "shared keys and values": any(one.kv_projections != 2 for one in mixers),
        "further norms": any(layer.extra_norms for layer in model.kinds),
        "towers for images or sound": bool(model.towers),
        "encoder": model.family != "decoder",
        "classifier": bool(model.classifier),
    }
    return [name for name, has in parts.items() if has]
