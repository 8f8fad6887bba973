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


@dataclass(frozen=True)
class Indexer:
    """Scores every earlier token, so that sparse attention can choose its keys (arXiv:2512.02556)."""

    heads: int
    head_dim: int

    def matrix_weights(self, hidden: int, query_rank: int) -> int:
        return query_rank * self.heads * self.head_dim + hidden * (self.head_dim + self.heads)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Full, windowed, latent or sparse attention."""

    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    window: int = 0  # tokens that it looks back; zero: all
    reach: Literal["sliding", "chunked", "sparse"] = "sliding"  # the window's tokens: the last, its chunk's, or chosen
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # queries and keys are normalised by head
    norm_per_head: bool = False  # those norms have weights for each head
    rotary: bool = True  # unless the model has a table of positions
    output_gate: bool = False
    sinks: bool = False  # each head has a learned score that draws attention from all the keys
    capped: bool = False  # scores go through a tanh
    kv_projections: int = 2  # one: the keys are also the values; none: both are an earlier layer's
    latent: LatentAttention | None = None
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.latent and self.head_dim <= self.latent.rotary_dim:
            raise InputError(f"head_dim ({self.head_dim}) must pass its rotary part ({self.latent.rotary_dim})")

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    def projected_width(self, heads: int, kv_heads: int) -> int:
        """Return the width of the queries, their gate, the keys and the values of so many heads."""
        return ((1 + self.output_gate) * heads + self.kv_projections * kv_heads) * self.head_dim

    def matrix_weights(self, hidden: int) -> int:
        queries = self.heads * self.head_dim
        if not (latent := self.latent):
            return hidden * (queries + self.projected_width(self.heads, self.kv_heads))
        query = latent.query_rank * (hidden + queries) if latent.query_rank else hidden * queries
        expanded = self.heads * (self.head_dim - latent.rotary_dim + latent.value_dim)
        keys_and_values = hidden * (latent.kv_rank + latent.rotary_dim) + latent.kv_rank * expanded
        indexer = self.indexer.matrix_weights(hidden, latent.query_rank) if self.indexer else 0
        return query + keys_and_values + indexer + self.heads * latent.value_dim * hidden

    def parameters(self, hidden: int) -> int:
        biases = self.output_bias * hidden + self.qkv_bias * self.projected_width(self.heads, self.kv_heads)
        normed = self.heads + self.kv_heads if self.norm_per_head else 1 + bool(self.kv_projections)
        norms = self.qk_norm * normed * self.head_dim + (2 * self.indexer.head_dim if self.indexer else 0)
        if self.latent:
            norms += self.latent.query_rank + self.latent.kv_rank
        return self.matrix_weights(hidden) + biases + norms + self.sinks * self.heads

    def attended_keys(self, sequence: int, *, causal: bool) -> float:
        """Return how many keys the average query is scored against."""
        reach = min(self.window or sequence, sequence)
        if self.reach == "chunked":
            return (sequence // reach * reach**2 + (sequence % reach) ** 2) / sequence / (2 if causal else 1)
        return reach - reach**2 / (2 * sequence) if causal else sequence

    def token_flops(self, hidden: int, sequence: int, *, causal: bool) -> float:
        scores = self.attended_keys(sequence, causal=causal) * self.heads * (self.head_dim + self.value_dim)
        if self.indexer:
            scores += sequence / (2 if causal else 1) * self.indexer.heads * (self.indexer.head_dim + 1)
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


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A state that is carried along the sequence, a chunk at a time, after a short convolution.

    It is Mamba-2's state-space scan (arXiv:2405.21060), or with `delta` linear attention by the gated delta rule
    (arXiv:2412.06464).
    """

    heads: int
    groups: int  # of heads that share their queries and keys, which are Mamba's C and B
    key_dim: int  # Mamba's state size
    value_dim: int
    convolution: int  # its width in tokens
    chunk: int
    delta: bool = False
    convolution_bias: bool = False
    bias: bool = False

    @property
    def inner(self) -> int:
        return self.heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.groups * self.key_dim + self.inner

    @property
    def projected_width(self) -> int:
        """The convolution's input, the output's gate, and each head's decay and, with `delta`, its rate of writing."""
        return self.convolved + self.inner + (1 + self.delta) * self.heads

    @property
    def small_parameters(self) -> int:
        """Those of the convolution, the decay, the output's norm and Mamba's skip connection."""
        rest = 2 * self.heads + self.value_dim if self.delta else 3 * self.heads + self.inner
        return self.convolved * (self.convolution + self.convolution_bias) + rest

    def parameters(self, hidden: int) -> int:
        biases = self.bias * (self.projected_width + hidden)
        return hidden * (self.projected_width + self.inner) + biases + self.small_parameters

    def scan_flops(self, *, shared_scores: bool = True) -> float:
        """Return a token's FLOPs in the scan: scores within its chunk, and reading and writing the state."""
        scored = 2 * self.heads if self.delta else self.groups if shared_scores else self.heads
        return 2 * (self.chunk * (scored * self.key_dim + self.inner) + (2 + self.delta) * self.key_dim * self.inner)

    def token_flops(self, hidden: int, sequence: int, *, causal: bool) -> float:
        products = hidden * (self.projected_width + self.inner) + self.convolved * self.convolution
        return 2 * products + self.scan_flops(shared_scores=causal)

    def rules(self, split: Settings) -> Rules:
        ways = split.tp * split.cp
        yield self.heads % ways, f"tp x cp ({ways}) must divide the {self.heads} heads of the scans of {{name}}"
        yield (
            max(self.groups, split.tp) % min(self.groups, split.tp),
            f"tp: {split.tp} must divide, or be a multiple of, the {self.groups} groups of the scans of {{name}}",
        )


@dataclass(frozen=True)
class Mlp:
    ffn: int  # its width
    gated: bool = False
    bias: bool = False
    composed_gelu: bool = False  # transformers spells its activation out in eight operations, as `gelu_new`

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
    bias: bool = False  # of the routed experts and the router
    scaled_router: bool = False  # the router's input, and each expert's output, have a learned scale
    groups: int = 1
    top_groups: int = 0  # the most of those groups of experts that one token uses; zero: any
    latent: int = 0  # tokens are projected to this width before they are sent to the experts

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise InputError(f"top_k ({self.top_k}) cannot pass the number of experts ({self.count})")

    @property
    def active_ffn(self) -> int:
        """The width of all the experts that one token uses."""
        return self.top_k * self.ffn + self.shared_ffn

    def parameters(self, hidden: int) -> int:
        return self._weights(hidden, self.count) + self.count * self.expert_biases(hidden) + self.router_extras(hidden)

    def expert_biases(self, hidden: int) -> int:
        return self.bias * ((1 + self.gated) * self.ffn + hidden)

    def router_extras(self, hidden: int) -> int:
        return self.bias * self.count + self.scaled_router * (hidden + self.count)

    def _weights(self, hidden: int, experts: int) -> int:
        mlps = (2 + self.gated) * (experts * self.ffn * (self.latent or hidden) + self.shared_ffn * hidden)
        return mlps + hidden * (self.count + self.shared_gate + 2 * self.latent)

    def token_flops(self, hidden: int) -> float:
        return 2 * self._weights(hidden, self.top_k)

    def rules(self, split: Settings) -> Rules:
        yield self.count % split.ep, f"ep: {split.ep} must divide the {self.count} experts of {{name}}"
        yield self.ffn % split.expert_tp, f"expert_tp: must divide an expert's width of {self.ffn:,}"
        yield split.expert_imbalance > self.count, f"expert_imbalance: cannot pass the {self.count} experts"


@dataclass(frozen=True)
class Absent:
    """Stands for the mixer of a layer that has only an MLP, and the other way round."""

    heads: int = 0
    active_ffn: int = 0
    gated: bool = False

    def parameters(self, hidden: int) -> int:
        return 0

    def token_flops(self, hidden: int, sequence: int = 0, *, causal: bool = False) -> float:
        return 0.0

    def rules(self, split: Settings) -> Rules:
        yield from ()


@dataclass(frozen=True)
class LayerEmbedding:
    """A layer's own narrow embedding of each token, which gates one more sublayer, as in the small Gemma 4 models."""

    vocabulary: int
    width: int

    def parameters(self, hidden: int) -> int:
        return (self.vocabulary + 3 * hidden) * self.width


Mixer = Attention | Scan | Absent  # what carries information between tokens


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Mlp | Experts | Absent
    extra_norms: int = 0  # besides the one of each sublayer
    embedding: LayerEmbedding | None = None

    @property
    def sublayers(self) -> list[tuple[str, Attention | Scan | Mlp | Experts | LayerEmbedding]]:
        """Its parts by name, each of which has a norm and a residual connection."""
        parts = {"attention": self.mixer, "mlp": self.mlp, "embedding": self.embedding}
        return [(name, part) for name, part in parts.items() if part and not isinstance(part, Absent)]


@dataclass(frozen=True)
class Classifier:
    """A head that scores a few labels, in place of the one that pre-training uses."""

    labels: int  # zero: the model has no head
    bias: bool = True
    pooler: bool = False  # a dense layer on the first token comes before it
    per_token: bool = True  # otherwise it sees only the first


@dataclass(frozen=True, kw_only=True)
class Tower:
    """An encoder of images or sound, whose output joins the text's embeddings."""

    kind: Literal["vision", "audio"] = "vision"
    parameters: int  # all, with the projection to the text's width
    encoder: "Architecture | None" = None  # its layers, whose sequence is the patches of one usual image
    patch_width: int = 0  # the numbers in one patch
    merged: int = 1  # patches that become one token of the text
    projections: tuple[tuple[int, int], ...] = ()  # the inputs and outputs of the linear layers on those tokens


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer's shape. A `decoder` is causal and pre-norm; `bert` is post-norm, with pre-training's heads."""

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
    wide_norms: bool = False  # an RMS norm applies its weight in fp32, before it narrows the result
    capped_logits: bool = False  # they go through a tanh
    next_sentence: bool = True  # a BERT's pre-training has this second head
    classifier: Classifier | None = None
    towers: tuple[Tower, ...] = ()
    quantised: Literal["nf4", "int4", "int8"] | None = None  # how its checkpoint stores the layers' weights
    omitted: tuple[str, ...] = ()  # parts of the published model that are left out, for the user to be told

    @cached_property
    def kinds(self) -> Counter[Layer]:
        """The distinct layers, and how many there are of each."""
        return Counter(self.layers)

    @cached_property
    def experts(self) -> Experts | None:
        """Those of its first layer that has any."""
        return next((layer.mlp for layer in self.kinds if isinstance(layer.mlp, Experts)), None)

    @cached_property
    def vision(self) -> Tower | None:
        return next((tower for tower in self.towers if tower.encoder), None)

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
