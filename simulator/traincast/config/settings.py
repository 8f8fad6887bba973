"""Every setting of a job, declared once: its type and unit, its general default, its help, and when it applies.

Flags, `--set`, an experiment's keys, a table's columns, the JSON Schema, the manual's reference and the warnings
about settings that change nothing all come from these declarations.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from traincast.config.choices import (
    AlgorithmName,
    AttentionKernel,
    LibraryName,
    Precision,
    ProtocolName,
    ScheduleName,
    StrategyName,
    parse_precision,
)
from traincast.config.frameworks import FRAMEWORKS
from traincast.errors import InputError, suggest
from traincast.files.document import Document
from traincast.files.schema import (
    AnyCase,
    AsText,
    Count,
    Index,
    NotNegative,
    OrPercent,
    Positive,
    Seconds,
    SecondsOrZero,
    Section,
    Size,
    SizeOrZero,
    validate,
)
from traincast.fitted import FITTED
from traincast.units import MIB

MAX_NODES = 2**20
MAX_STAGES = 256
MAX_MICROBATCHES = 16_384


@dataclass(frozen=True)
class About:
    """A setting's topic, flag and default in words, and when it applies: what its type does not say."""

    topic: str  # its heading in the manual
    flag: bool = False  # commands take it as `--its-name`, and not only through `--set`
    operations: bool = False  # it changes a transformer's operations, so a trace cannot take it
    default: str = ""  # in words, where the default is not the declared value
    # It applies only where another setting has one of these values; or, with none listed, is above 1 or set at all.
    needs: str | None = None
    values: tuple[str, ...] = ()

    def applies(self, settings: "Settings") -> bool:
        if self.needs is None:
            return True
        value = getattr(settings, self.needs)
        if self.values == ("local-sgd",):  # a resolved job's strategy is the one inside its islands
            return value == "local-sgd" or bool(settings.sync_every)
        return value in self.values if self.values else value != Settings.model_fields[self.needs].default


def _job(**about: Any) -> About:
    return About("The job", **about)


def _model(**about: Any) -> About:
    return About("A transformer's operations", operations=True, **about)


def _pipeline(default: str = "") -> About:
    return About("Pipelines", default=default, needs="pp")


def _replicas(*strategies: StrategyName, default: str = "") -> About:
    return About("Data parallelism", default=default, needs="strategy" if strategies else None, values=strategies)


def _servers(default: str = "") -> About:
    return _replicas("parameter-server", "byteps", default=default)


def _host(default: str) -> About:
    return About("Hosts and input", default=default)


def _compression(value: Any) -> Any:
    word = str(value).lower()
    if word in ("none", "fp16", "bf16"):
        return word
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= 1e6:
        raise InputError(f'"{value}" is not none, fp16, bf16, or a ratio such as 4 for a quarter of the bytes')
    return value


def _framework(name: str) -> str:
    if name not in FRAMEWORKS:
        raise InputError(f'"{name}" is not known; {suggest(name, FRAMEWORKS)}')
    return name


Ways = Annotated[Count, Field(le=4096)]
Stages = Annotated[Count, Field(le=MAX_STAGES)]
Share = Annotated[NotNegative, Field(le=1), OrPercent, AsText]
FrameworkName = Annotated[str, AfterValidator(_framework), AnyCase, WithJsonSchema({"enum": list(FRAMEWORKS)})]
AnyPrecision = Annotated[Precision, BeforeValidator(parse_precision), WithJsonSchema({"type": "string"})]
Compression = Annotated[Literal["none", "fp16", "bf16"] | float, BeforeValidator(_compression), AsText]

_FRAMEWORKS_OWN = "the framework's"


class Settings(Section):
    """A job's settings as they were given. Any other holds its general default until `resolve` has run."""

    nodes: Annotated[Count, Field(le=MAX_NODES), _job()] = 1
    """Nodes that the job takes."""
    devices_per_node: Annotated[Count | None, _job(flag=True, default="all")] = None
    """Use only this many of a node's devices."""
    device: Annotated[str | None, _job(flag=True, default="the topology's")] = None
    """A GPU in place of the topology's: a name or a file."""
    batch: Annotated[Count | None, _job(flag=True, default="as traced, or the model's usual one")] = None
    """Samples in one pass of a replica: the micro-batch. Also for a trace that states none."""
    global_batch: Annotated[Count | None, _job(flag=True)] = None
    """Samples in a step, over all GPUs. With batch it fixes the number of micro-batches."""
    accumulation: Annotated[Count, Field(le=MAX_MICROBATCHES), _job(default="as traced, 1, or 4 a stage")] = 1
    """Forward and backward passes (micro-batches) for each optimiser step."""
    precision: Annotated[AnyPrecision | None, _job(flag=True, default="as traced, or the framework's")] = None
    """fp32, tf32, fp16 (or amp), bf16 or fp8."""
    image_size: Annotated[Count | None, _job(default="as traced")] = None
    """Pixels along one side of an image."""
    like: Annotated[str | None, _job(flag=True)] = None
    """A workload that lends a trace the gradient sizes that it lacks."""
    traced_on: Annotated[str | None, _job()] = None
    """The GPU that a trace ran on, if it does not say."""
    framework: Annotated[
        FrameworkName, _job(default="huggingface for LoRA, megatron for other large decoders, else pytorch")
    ] = "pytorch"
    """The software that runs the job, which brings its own defaults."""
    year: Annotated[Annotated[Count, Field(ge=2000, le=2100)] | None, _job(default="today's releases")] = None
    """The year of the software's release, for an older run. Its defaults of that year then apply."""
    balance_work: Annotated[bool, _job()] = False
    """With several node_groups, faster GPUs take more samples, or in a pipeline more layers."""
    offload: Annotated[Literal["none", "optimizer", "parameters", "activations"], AnyCase, _job()] = "none"
    """What the host's memory holds in place of the GPU's. Parameters take the optimiser with them."""
    power_limit_w: Annotated[Positive | None, _job(default="the GPU's own")] = None
    """Watts to which each GPU is held."""

    sequence: Annotated[Annotated[Count, Field(le=2**22)] | None, _model(flag=True, default="the model's")] = None
    """Tokens in a sample of a transformer."""
    images: Annotated[Index, Field(le=4096), _model()] = 0
    """Images in a sample, for a model with a vision tower. Their tokens are among those of the sequence."""
    tp: Annotated[Ways, _model(flag=True)] = 1
    """Tensor parallelism: GPUs that share each layer."""
    cp: Annotated[Ways, _model(flag=True)] = 1
    """Context parallelism: GPUs that share each sequence."""
    ep: Annotated[Ways, _model(flag=True)] = 1
    """Expert parallelism: GPUs that share a layer's experts."""
    expert_tp: Annotated[Ways, _model(default="1 with ep, else tp")] = 1
    """Tensor parallelism of the experts."""
    sequence_parallel: Annotated[bool, _model(needs="tp")] = True
    """Tensor-parallel GPUs also share the norms and residuals."""
    tp_overlap: Annotated[bool, _model(needs="tp")] = False
    """Tensor-parallel exchanges run beside the products that they feed. It needs sequence_parallel."""
    cp_method: Annotated[Literal["ring", "all-to-all"], AnyCase, _model(needs="cp")] = "ring"
    """Keys and values go round a ring, or each GPU gets the whole sequence for some of the heads."""
    ep_dispatch: Annotated[Literal["all-to-all", "all-gather", "deepep"], AnyCase, _model(needs="ep")] = "all-to-all"
    """A token goes to each of its experts, to all GPUs, or (DeepEP) once to each node or GPU that holds some."""
    ep_overlap: Annotated[bool, _model(needs="ep")] = False
    """The experts' exchanges run beside another micro-batch's compute."""
    routing: Annotated[Literal["balanced", "real"], AnyCase, _model(default="real, but balanced for nemo")] = "real"
    """A benchmark forces tokens evenly over the experts; a real router does not."""
    grouped_experts: Annotated[bool, _model(default=_FRAMEWORKS_OWN)] = True
    """One grouped product serves all of a GPU's experts. False is a loop over them on the host."""
    expert_imbalance: Annotated[Positive, Field(ge=1, le=1024), _model(needs="ep", default="by the routing")] = 1.0
    """The tokens that the busiest GPU's experts get, over the mean."""
    recompute: Annotated[Literal["none", "selective", "full"], AnyCase, _model()] = "none"
    """The activations that backward computes again, to save memory."""
    recompute_share: Annotated[Share, _model(needs="recompute", values=("full",))] = 1.0
    """The share of the layers that are computed again."""
    attention: Annotated[AttentionKernel, AnyCase, _model()] = "flash"
    """The attention kernel. Standard writes out all the scores, and flash is the framework's usual fused one."""
    compiled: Annotated[bool, _model()] = False
    """torch.compile fuses the small operations, and launches them for less."""
    cuda_graphs: Annotated[bool, _model(default=_FRAMEWORKS_OWN)] = False
    """The host replays each pass as one graph, and launches no single operation."""
    fused_kernels: Annotated[bool, _model(default=_FRAMEWORKS_OWN)] = False
    """Norms, rotary positions and gated activations are one kernel each, as Liger's are."""
    loss: Annotated[Literal["plain", "chunked", "fused"], AnyCase, _model(default=_FRAMEWORKS_OWN)] = "plain"
    """Cross-entropy over all logits at once, over a part at a time, or fused with the output layer as Liger's is."""
    optimizer: Annotated[Literal["adamw", "adamw-8bit", "adafactor", "muon", "sgd"], AnyCase, _model()] = "adamw"
    """The optimiser, which sets the state that is kept and the work of the update. SGD has momentum."""
    fused_optimizer: Annotated[bool, _model(default=f"{_FRAMEWORKS_OWN}, or true if compiled")] = True
    """AdamW is one kernel. False is PyTorch's default, which is slower and copies the second moments."""
    state_precision: Annotated[Literal["fp32", "bf16"], AnyCase, _model()] = "fp32"
    """Trained weights are fp32 or have an fp32 copy; or weights, gradients and moments are all in 16 bits."""
    fp8_scaling: Annotated[Literal["tensor", "row", "block"], AnyCase, _model(needs="precision", values=("fp8",))] = (
        "tensor"
    )
    """What shares one scale factor."""
    document_length: Annotated[Count | None, _model(default="the sequence")] = None
    """Tokens in the mean document of a packed sequence. Attention stays within each document."""
    padding: Annotated[Annotated[Share, Field(lt=1)], _model()] = 0.0
    """The share of a batch's tokens that are padding."""
    launch_cost: Annotated[Seconds, _model()] = FITTED["launch/operation"]
    """The host's time to launch one operation or exchange, in eager mode."""
    lora_rank: Annotated[Ways | None, _model()] = None
    """Freeze the model, and train adapters of this rank on the projections of its attention and dense MLPs."""
    lora_targets: Annotated[Literal["attention", "all"], AnyCase, _model(needs="lora_rank")] = "all"
    """The projections that get adapters."""
    frozen_precision: Annotated[
        Annotated[Literal["nf4", "int4", "int8"], AnyCase] | None, _model(needs="lora_rank")
    ] = None
    """The frozen layers' weights are quantised, as in QLoRA."""

    pp: Annotated[Stages, About("Pipelines", flag=True)] = 1
    """Pipeline stages."""
    schedule: Annotated[ScheduleName, AnyCase, _pipeline("1f1b, or interleaved with virtual stages")] = "1f1b"
    """The order in which a stage runs its passes."""
    virtual_stages: Annotated[Stages, _pipeline("the schedule's")] = 1
    """Chunks of the model on each stage."""
    embedding_slots: Annotated[bool, _pipeline()] = False
    """The embedding and the output layer each take one layer's place."""
    balance_stages: Annotated[bool, _pipeline()] = False
    """Cut the model into chunks of equal compute time, the output layer's included, not of equally many layers."""
    pp_overlap: Annotated[bool, _pipeline()] = True
    """False makes a stage wait until what it sends to its neighbour has arrived."""

    strategy: Annotated[
        StrategyName, AnyCase, About("Data parallelism", flag=True, default="as traced, the framework's, or ddp")
    ] = "ddp"
    """How replicas synchronise: ddp, horovod, parameter-server, byteps, fsdp or local-sgd."""
    sync_every: Annotated[Count | None, _replicas("local-sgd", default="500, as in DiLoCo")] = None
    """Steps from one averaging of the weights to the next. In between, only an island's replicas synchronise."""
    island_gpus: Annotated[Count | None, _replicas("local-sgd", default="a site's, or without sites a node's")] = None
    """The GPUs that synchronise in every step, as the framework does by default or as zero_stage says."""
    library: Annotated[LibraryName, AnyCase, _replicas(default="as traced, or nccl")] = "nccl"
    """The collectives' library. Ideal has no protocol overhead."""
    algorithm: Annotated[AlgorithmName, AnyCase, _replicas()] = "auto"
    """Used for each collective that it applies to."""
    protocol: Annotated[ProtocolName, AnyCase, _replicas()] = "auto"
    """NCCL's protocol."""
    overlap: Annotated[bool, _replicas()] = True
    """False sends gradients only after backward has ended."""
    compression: Annotated[Compression, _replicas()] = "none"
    """Gradients travel as fp16 or bf16, or shrunk by a ratio: 4 sends a quarter of the bytes."""
    reduce_bits: Annotated[Literal[16, 32] | None, _replicas(default=_FRAMEWORKS_OWN)] = None
    """The width in which gradients are reduced."""
    bucket_size: Annotated[Size | None, _replicas("ddp", default="as traced, or 1 MiB and then 25 MiB")] = None
    """DDP's bucket_cap_mb, with a unit."""
    broadcast_buffers: Annotated[bool, _replicas("ddp")] = True
    """Buffers, such as batch norm's statistics, are broadcast before each forward pass."""
    gradient_as_bucket_view: Annotated[bool, _replicas("ddp")] = False
    """Gradients stay in their buckets, and are not copied back."""
    accumulate_in_buckets: Annotated[bool, _replicas("ddp")] = False
    """Backward writes gradients straight into the buckets, as Megatron's does, so nothing is copied."""
    fusion_threshold: Annotated[SizeOrZero, _replicas("horovod", default="128 MiB")] = 128 * MIB
    """The most that Horovod fuses into one message; 0 sends each gradient alone."""
    cycle_time: Annotated[SecondsOrZero, _replicas("horovod")] = 1e-3
    """How often Horovod collects the gradients that are ready."""
    servers: Annotated[Count | None, _servers("as many as worker nodes")] = None
    """The number of parameter servers."""
    server_placement: Annotated[Literal["colocated", "dedicated", "host"], AnyCase, _servers()] = "colocated"
    """Servers run beside the workers, on extra nodes that are paid for, or in the one node's host memory."""
    partitioned: Annotated[bool, _servers("only for byteps")] = False
    """Cut variables up, and spread each over all servers."""
    local_aggregation: Annotated[bool, _servers()] = True
    """A node adds up its GPUs' gradients before it pushes them."""
    synchronous: Annotated[bool, _servers()] = True
    """Servers wait for all workers before they update."""
    zero_stage: Annotated[Count, Field(le=3), _replicas("fsdp", default=f"{_FRAMEWORKS_OWN}, or 3")] = 3
    """Shard the optimiser's state (1), also gradients (2), also parameters (3)."""
    shard_nodes: Annotated[Count | None, _replicas("fsdp", default="all")] = None
    """Hybrid sharding: shard over this many nodes, and replicate beyond."""
    shard_gpus: Annotated[Count | None, _replicas("fsdp", default="all")] = None
    """The same, as the number of GPUs that share one copy of the state."""
    prefetch: Annotated[Index, Field(le=64), _replicas("fsdp")] = 1
    """Units that are gathered ahead of the one that computes."""
    reduce_precision: Annotated[Literal["compute", "stored"], AnyCase, _replicas("fsdp")] = "compute"
    """Gradients travel in the precision of the computation, or in that of the stored gradients (usually fp32)."""
    reduce_each_pass: Annotated[bool, _replicas("fsdp", default="in stages 2 and 3, with no pipeline")] = False
    """Reduce-scatter after every micro-batch, not only the last."""
    gather_in_forward: Annotated[bool, _replicas("fsdp", default="in stages 2 and 3")] = False
    """Gather updated parameters in the next forward pass, not after the update."""
    gather_each_pass: Annotated[bool, _replicas("fsdp")] = False
    """Under stage 2, gather for every micro-batch's forward pass, as FSDP does when it is told not to reshard."""
    flat_buffers: Annotated[bool, _replicas("fsdp")] = False
    """Parameters and gradients live in the communication buffers, as Megatron's do, so nothing is copied."""

    overlap_slowdown: Annotated[
        Annotated[Positive, Field(ge=1, le=10)] | None, _host("as traced, or the library's")
    ] = None
    """How many times longer compute takes beside a collective."""
    jitter: Annotated[Share | None, _host("as traced, or modelled")] = None
    """Relative standard deviation of one rank's step."""
    bookkeeping: Annotated[Share | None, _host("the strategy's")] = None
    """The share by which the framework lengthens a step on two or more ranks."""
    data: Annotated[Annotated[Literal["real", "synthetic"], AnyCase] | None, _host("not known")] = None
    """Real says that a loader of unknown speed feeds the job, which makes its steps less even."""
    input_samples_per_s: Annotated[Positive | None, _host("each rank keeps its traced rate")] = None
    """What one node's input pipeline delivers."""

    @model_validator(mode="before")
    @classmethod
    def _without_empty_values(cls, data: Any) -> Any:
        """A key with nothing after it is as good as absent."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    @cached_property
    def stated(self) -> dict[str, Any]:
        """The settings that were given, or that resolving has filled."""
        return {key: getattr(self, key) for key in sorted(self.model_fields_set)}

    def changed(self, **changes: object) -> Self:
        """Return the settings with these checked values; None takes a given one back."""
        return self.of_checked({key: value for key, value in (self.stated | changes).items() if value is not None})

    @classmethod
    def of_checked(cls, values: Mapping[str, Any]) -> Self:
        """Return settings from values that are already checked. A search makes thousands, so this skips pydantic."""
        settings = cls.__new__(cls)
        state = {"__dict__": _GENERAL | dict(values), "__pydantic_fields_set__": set(values)}
        settings.__setstate__(state | {"__pydantic_extra__": None, "__pydantic_private__": None})
        return settings

    def __eq__(self, other: object) -> bool:
        """A value that is given differs from the same one left open, which a framework may fill otherwise."""
        return type(other) is type(self) and isinstance(other, Settings) and self.stated == other.stated

    def __hash__(self) -> int:
        return hash(tuple(self.stated.items()))


_GENERAL = {key: declared.default for key, declared in Settings.model_fields.items()}
ABOUT: dict[str, About] = {
    key: next(item for item in declared.metadata if isinstance(item, About))
    for key, declared in Settings.model_fields.items()
}


@lru_cache(maxsize=4096)
def _checked(items: tuple[tuple[str, object], ...], origin: str) -> Settings:
    return validate(Settings, Document(dict(items), origin))


def checked(values: Mapping[str, object], origin: str = "") -> Settings:
    """Return the settings of hashable values, as `--set` takes them. Raises InputError."""
    return _checked(tuple(values.items()), origin)
