"""A transformer as a list of layers, each a mixer and an MLP: all that fixes its parameters, FLOPs and activations.

Each part counts its own weights, and says how it may be split. blocks.py lists the operations of each kind.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from traincast.config.settings import Settings
from traincast.errors import InputError

Family = Literal["decoder", "bert", "vit"]
Rules = Iterator[tuple[object, str]]  # whether a split breaks a rule, and the rule, in which {name} is the model's


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention. The defaults are DeepSeek-V3's."""

    query_rank: int = 1536  # zero: queries are projected directly
    kv_rank: int = 512
    rotary_dim: int = 64  # the part of a query's or key's head that carries its position
    value_dim: int = 128


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Full, windowed or latent attention."""

    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    window: int = 0  # tokens that it looks back; zero: all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # queries and keys are normalised by head
    latent: LatentAttention | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.latent and self.head_dim <= self.latent.rotary_dim:
            raise InputError(f"head_dim ({self.head_dim}) must pass its rotary part ({self.latent.rotary_dim})")

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    def matrix_weights(self, hidden: int) -> int:
        queries = self.heads * self.head_dim
        if not (latent := self.latent):
            return hidden * (2 * queries + 2 * self.kv_heads * self.head_dim)
        query = latent.query_rank * (hidden + queries) if latent.query_rank else hidden * queries
        expanded = self.heads * (self.head_dim - latent.rotary_dim + latent.value_dim)
        keys_and_values = hidden * (latent.kv_rank + latent.rotary_dim) + latent.kv_rank * expanded
        return query + keys_and_values + self.heads * latent.value_dim * hidden

    def parameters(self, hidden: int) -> int:
        biases = self.output_bias * hidden + self.qkv_bias * (self.heads + 2 * self.kv_heads) * self.head_dim
        norms = self.qk_norm * 2 * self.head_dim + (self.latent.query_rank + self.latent.kv_rank if self.latent else 0)
        return self.matrix_weights(hidden) + biases + norms

    def attended_keys(self, sequence: int, *, causal: bool) -> float:
        """Return how many keys the average query is scored against."""
        reach = min(self.window or sequence, sequence)
        return reach - reach**2 / (2 * sequence) if causal else sequence

    def token_flops(self, hidden: int, sequence: int, *, causal: bool) -> float:
        scores = self.attended_keys(sequence, causal=causal) * self.heads * (self.head_dim + self.value_dim)
        return 2 * (self.matrix_weights(hidden) + scores)

    def rules(self, split: Settings) -> Rules:
        tp, cp, heads, by_heads = split.tp, split.cp, self.heads, split.cp_method == "all-to-all"
        yield heads % tp, f"tp: {tp} must divide the {heads} attention heads of {{name}}"
        yield (
            max(self.kv_heads, tp) % min(self.kv_heads, tp),
            f"tp: {tp} must divide, or be a multiple of, the {self.kv_heads} key-value heads of {{name}}",
        )
        yield (
            by_heads and heads % (tp * cp),
            f"cp_method: all-to-all needs tp x cp ({tp * cp}) to divide the {heads} attention heads",
        )
        yield cp > 1 and split.attention == "standard" and not by_heads, "cp_method: ring needs flash attention"


@dataclass(frozen=True)
class Mlp:
    ffn: int  # its width
    gated: bool = False
    bias: bool = False

    @property
    def active_ffn(self) -> int:
        return self.ffn

    def parameters(self, hidden: int) -> int:
        return (2 + self.gated) * hidden * self.ffn + self.bias * ((1 + self.gated) * self.ffn + hidden)

    def token_flops(self, hidden: int) -> float:
        return 2 * (2 + self.gated) * hidden * self.ffn

    def rules(self, split: Settings) -> Rules:
        yield self.ffn % split.tp, f"tp: {split.tp} must divide the MLP's width of {self.ffn:,}"


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    ffn: int  # the width of one
    shared_ffn: int = 0  # of the shared experts together
    shared_gate: bool = False  # a learned gate weighs the shared experts
    gated: bool = True

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise InputError(f"top_k ({self.top_k}) cannot pass the number of experts ({self.count})")

    @property
    def active_ffn(self) -> int:
        """The width of all the experts that one token uses."""
        return self.top_k * self.ffn + self.shared_ffn

    def parameters(self, hidden: int) -> int:
        return hidden * ((2 + self.gated) * (self.count * self.ffn + self.shared_ffn) + self.count + self.shared_gate)

    def token_flops(self, hidden: int) -> float:
        return 2 * hidden * ((2 + self.gated) * self.active_ffn + self.count + self.shared_gate)

    def rules(self, split: Settings) -> Rules:
        yield self.count % split.ep, f"ep: {split.ep} must divide the {self.count} experts of {{name}}"
        yield self.ffn % split.expert_tp, f"expert_tp: must divide an expert's width of {self.ffn:,}"
        yield split.expert_imbalance > self.count, f"expert_imbalance: cannot pass the {self.count} experts"


Mixer = Attention  # what carries information between tokens


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Mlp | Experts


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A `decoder` is causal and normalises before each sublayer; `bert` after, and has pre-training's two heads."""

    family: Family = "decoder"
    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int  # a ViT's classes
    sequence: int  # tokens in a sample, unless a setting says otherwise; a ViT's patches and its class token
    positions: int = 0  # rows of a learned position table, which grows with a longer sequence; zero: rotary
    tied_embeddings: bool = False
    norm: Literal["layer", "rms"] = "rms"
    dropout: bool = False
    patch: int = 0  # a ViT's, in pixels a side
    omitted: tuple[str, ...] = ()  # parts of the published model that are left out, for the user to be told

    @cached_property
    def kinds(self) -> Counter[Layer]:
        """The distinct layers, and how many there are of each."""
        return Counter(self.layers)

    @cached_property
    def experts(self) -> Experts | None:
        """Those of its first layer that has any."""
        return next((layer.mlp for layer in self.kinds if isinstance(layer.mlp, Experts)), None)

    def broken_rule(self, split: Settings, name: str) -> str | None:
        """Return the first rule that this split of the model breaks."""
        sequence = split.sequence or self.sequence
        rules = [rule for layer in self.kinds for part in (layer.mixer, layer.mlp) for rule in part.rules(split)]
        rules += [
            (sequence % split.cp, f"cp: {split.cp} must divide the sequence of {sequence:,} tokens"),
            (split.tp_overlap and split.tp > 1 and not split.sequence_parallel, "tp_overlap: needs sequence_parallel"),
            (not self.experts and split.ep > 1, "ep: {name} has no experts"),
        ]
        return next((rule.replace("{name}", name) for broken, rule in rules if broken), None)
