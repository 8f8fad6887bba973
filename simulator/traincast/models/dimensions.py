"""The few dimensions that describe a transformer whose layers are alike, but for leading ones with no experts."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from traincast.errors import InputError
from traincast.models.architecture import Architecture, Attention, Experts, Family, LatentAttention, Layer, Mlp

# The largest value of each dimension that a name or a config may give.
LIMITS = {
    "layers": 1024, "hidden": 2**17, "heads": 2**12, "kv_heads": 2**12, "head_dim": 2**17, "ffn": 2**20,
    "sequence": 2**24, "vocabulary": 2**22, "window": 2**24, "experts": 2**14, "top_k": 2**14, "expert_ffn": 2**20,
    "shared_ffn": 2**20, "dense_layers": 1024,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """Each means what it does in `Architecture`, `Attention` or `Mlp`."""

    family: Family = "decoder"
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    gated: bool = False
    composed_gelu: bool = False
    vocabulary: int
    sequence: int
    positions: int = 0
    tied_embeddings: bool = False
    norm: Literal["layer", "rms"] = "rms"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int = 0
    dropout: bool = False
    latent: LatentAttention | None = None
    experts: Experts | None = None
    dense_layers: int = 0  # leading layers that have the ordinary MLP in place of experts
    patch: int = 0
    omitted: tuple[str, ...] = ()

    @cached_property
    def architecture(self) -> Architecture:
        """Raises InputError if the dimensions do not agree."""
        if self.experts and self.dense_layers > self.layers:
            raise InputError(f"dense_layers ({self.dense_layers}) cannot pass layers ({self.layers})")
        mixer = Attention(**self._shared_with(Attention))
        dense = Layer(mixer, Mlp(self.ffn, self.gated, self.mlp_bias, self.composed_gelu))
        later = Layer(mixer, replace(self.experts, gated=self.gated)) if self.experts else dense
        layers = tuple(dense if at < self.dense_layers else later for at in range(self.layers))
        return replace(Architecture(**self._shared_with(Architecture)), layers=layers)

    def _shared_with(self, part: type[Attention | Architecture]) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(part) if hasattr(self, field.name)}
