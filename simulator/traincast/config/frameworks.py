"""Training frameworks, each as data: the few physical choices that it makes, and its defaults for the settings.

The choices are read from each framework's source.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from traincast.config.choices import Precision

Defaults = Mapping[str, bool | int | float | str]  # as `--set` takes them

# Models with learned positions up to this size train on one GPU, and are usually run from a plain script.
MOST_SCRIPT_PARAMETERS = 2e9


@dataclass(frozen=True)
class Framework:
    """A framework's choices. The defaults are those of a well-tuned language-model trainer."""

    spellings: str  # a pattern for its name in a table, whose words are in lower case and parted by spaces
    general: bool = False  # a library for any model, with no recipe or tuning of its own
    # Under 16-bit precision: `autocast` keeps fp32 weights and residuals, and casts for each product; `sharded` keeps
    # fp32 weights and gathers them in 16 bits; `master` keeps 16-bit weights, and fp32 ones in the optimiser.
    weights: Literal["autocast", "sharded", "master"] = "master"
    fp32_gradients: bool = True  # beside bf16 weights; under fp16 they have the type of the weights
    cross_entropy: Literal["copies", "in-place", "one-kernel"] = "copies"  # what its plain loss does with the logits
    # Its models are plain modules, as transformers' are: a product for each projection, and softmax in fp32.
    plain_modules: bool = False
    repeats_keys: bool = False  # for each query head, before PyTorch's attention; otherwise only under a mask
    root_unit: bool = False  # FSDP gathers the embedding and the head together, and keeps them through a pass
    widens_frozen: bool = False  # frozen weights are stored in fp32 too, and gathered in 16 bits
    caches_fp8: bool = False  # Transformer Engine keeps each weight and its transpose in fp8, beside the 16-bit one
    tuned: bool = False  # the GPU's clocks and kernels are set for the model
    fused_accumulation: bool = False  # the product for a weight's gradient adds straight into the stored gradient
    overlaps_backward: bool = True  # a tensor-parallel exchange in backward runs beside the weight's gradient
    # What selective recomputation repeats: attention's core; all but that and the products; or some products too.
    selective: Literal["attention", "pointwise", "operators"] = "attention"
    stops_recomputing: bool = False  # before a layer's last product, whose output backward does not need
    dropout: bool = False  # whatever the model's own setting
    deepspeed: bool = False  # it shards as DeepSpeed's ZeRO does: by buckets, and in stage 3 tensor by tensor
    counts_on_device: bool = False  # its grouped product takes each expert's tokens from the GPU, with no wait
    expert_launches: bool = False  # its grouped product is one launch for each expert, as Transformer Engine's is
    overlaps_plain_sends: bool = True  # those of a pipeline that is not interleaved
    validated: bool = True  # published runs of it were compared with the model
    caution: str = ""  # what is known to be wrong about its traffic, which also widens the interval
    defaults: Defaults = field(default_factory=dict)
    before: "tuple[int, Framework] | None" = None  # a year, and what its releases until then were like

    @property
    def uses_transformers(self) -> bool:
        """Whether its models are taken to be those of transformers."""
        return self.general or self.deepspeed

    @property
    def leaves_gaps(self) -> bool:
        """Whether its loop is an ordinary script's, on plain modules or PyTorch's FSDP, which lets the GPU run dry."""
        return self.plain_modules or self.weights == "sharded"

    def release(self, year: int | None) -> "Framework":
        """Return the framework as it was in `year`; by default, as it is today."""
        return self.before[1].release(year) if year and self.before and year < self.before[0] else self


_DISTRIBUTED_OPTIMIZER: Defaults = {
    "fused_kernels": True,
    "strategy": "fsdp",
    "zero_stage": 1,
    "flat_buffers": True,
    "accumulate_in_buckets": True,
    "reduce_precision": "stored",
    "bucket_size": 160_000_000,  # Megatron's 40 million parameters
}
_PYTORCH = Framework(
    "(py)?torch|torchtune|lightning|litgpt|nanogpt",
    general=True,
    weights="autocast",
    plain_modules=True,
    repeats_keys=True,
    root_unit=True,
    stops_recomputing=True,
    overlaps_backward=False,
    defaults={"grouped_experts": False, "fused_optimizer": False},
)
# Trainer, TRL and Accelerate, on DDP or FSDP.
_HUGGING_FACE = replace(
    _PYTORCH,
    spellings="hugging ?face|hf|transformers|trl|accelerate|peft|axolotl|llama ?factory",
    repeats_keys=False,
    root_unit=False,
    defaults={"reduce_each_pass": False, "gather_each_pass": True},
)
# Megatron-LM before Transformer Engine, and its fork Megatron-DeepSpeed. All gradients are sent after the last
# backward pass, and a stage waits for its sends.
_MEGATRON_LEGACY = Framework(
    "megatron deepspeed|megatron legacy|(gpt )?neox",
    dropout=True,
    cross_entropy="in-place",
    defaults={**_DISTRIBUTED_OPTIMIZER, "overlap": False, "pp_overlap": False},
)
_MEGATRON = Framework(  # with Transformer Engine
    "megatron|mcore",
    cross_entropy="in-place",
    fused_accumulation=True,
    caches_fp8=True,
    expert_launches=True,
    overlaps_plain_sends=False,
    defaults={**_DISTRIBUTED_OPTIMIZER, "gather_in_forward": True, "attention": "cudnn"},
    before=(2024, _MEGATRON_LEGACY),
)
_NEMO = replace(
    # NVIDIA's recipes
    _MEGATRON,
    spellings="nemo",
    fp32_gradients=False,
    tuned=True,
    caches_fp8=False,  # they gather the weights in fp8, and keep no others
    cross_entropy="one-kernel",
    defaults={**_MEGATRON.defaults, "routing": "balanced"},
)
_DEEPSPEED = Framework(
    "deepspeed",
    fp32_gradients=False,
    overlaps_backward=False,
    deepspeed=True,
    plain_modules=True,
    defaults={"strategy": "fsdp", "gather_in_forward": False},
)
# It waited for each gather, and had the host copy one slice for each rank (release 0.3.16).
_EARLY_DEEPSPEED = replace(
    _DEEPSPEED,
    validated=False,
    defaults={**_DEEPSPEED.defaults, "overlap": False},
    caution="ZeRO-3 before 2022 was far slower on many GPUs than this.",
)
_EARLY_TORCHTITAN = Framework(  # before its release 0.4
    "torchtitan|automodel",  # NeMo's AutoModel is built on FSDP and DTensor too
    weights="sharded",
    plain_modules=True,
    repeats_keys=True,
    stops_recomputing=True,
    overlaps_backward=False,
    selective="operators",
    widens_frozen=True,
    defaults={"strategy": "fsdp", "reduce_precision": "stored", "gather_each_pass": True},
)
_LLM_FOUNDRY = Framework(
    "llm ?foundry|composer",
    weights="sharded",
    stops_recomputing=True,
    cross_entropy="one-kernel",
    defaults={"strategy": "fsdp", "fused_kernels": True},
)


def _on_transformers(today: Framework) -> Framework:
    """Return a framework with transformers 4 before 2026: it looped over the experts, and did not fuse AdamW."""
    earlier = {**today.defaults, "grouped_experts": False, "fused_optimizer": False}
    before = replace(today, repeats_keys=True, root_unit=True, defaults=earlier)
    return replace(today, counts_on_device=True, before=(2026, before))


# A table's cell means the first whose spellings it holds.
FRAMEWORKS: dict[str, Framework] = {
    "megatron-legacy": _MEGATRON_LEGACY,
    "torchtitan": replace(
        _EARLY_TORCHTITAN,
        selective="pointwise",
        widens_frozen=False,
        repeats_keys=False,
        defaults={**_EARLY_TORCHTITAN.defaults, "loss": "chunked", "fused_kernels": True, "cuda_graphs": True},
        before=(2027, _EARLY_TORCHTITAN),
    ),
    "megatron-bridge": replace(
        _NEMO, spellings="megatron bridge", defaults={**_NEMO.defaults, "ep_dispatch": "deepep"}
    ),
    "nemo": _NEMO,
    "megatron": _MEGATRON,
    "deepspeed": _on_transformers(replace(_DEEPSPEED, before=(2022, _EARLY_DEEPSPEED))),
    "llm-foundry": replace(
        _LLM_FOUNDRY, before=(2024, replace(_LLM_FOUNDRY, defaults={**_LLM_FOUNDRY.defaults, "attention": "triton"}))
    ),
    "nanotron": Framework("nanotron", defaults={**_DISTRIBUTED_OPTIMIZER, "pp_overlap": False, "balance_stages": True}),
    "huggingface": _on_transformers(_HUGGING_FACE),
    "pytorch": _PYTORCH,
    # Neither has DDP. MXNet's key-value store cuts large arrays up.
    "tensorflow": replace(_PYTORCH, spellings=r"tensorflow\d?|tf\d?|keras", defaults={"strategy": "horovod"}),
    "mxnet": replace(_PYTORCH, spellings="mxnet", defaults={"strategy": "horovod", "partitioned": True}),
    "other": Framework(
        "other", validated=False, cross_entropy="one-kernel", selective="pointwise", defaults=_DISTRIBUTED_OPTIMIZER
    ),
}


def usual_framework(*, is_large_decoder: bool, fine_tuned: bool) -> str:
    """Return the framework of a job that names none. It never depends on the layout or the size of the cluster."""
    if fine_tuned:
        return "huggingface"
    return "megatron" if is_large_decoder else "pytorch"


def usual_precision(
    work: Literal["convolutions", "encoder", "decoder"], *, has_tf32: bool, has_bf16: bool
) -> Precision:
    """Return the precision of a job that names none. Plain PyTorch uses TF32 for convolutions only."""
    if work == "decoder":
        return "bf16" if has_bf16 else "fp16"
    return "tf32" if work == "convolutions" and has_tf32 else "fp32"
