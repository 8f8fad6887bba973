"""What each training framework can run, as data: the values that it offers, and the combinations that it refuses.

The rules are read from Megatron Core 0.21, torchtitan 0.5, DeepSpeed 0.20 and transformers 5. A prediction does not
need them; a search, and any advice, keeps to them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from traincast.config.resolve import JobConfig
from traincast.config.settings import ABOUT


class ModelTraits(NamedTuple):
    """What the rules must know of a transformer."""

    kv_heads: int
    has_experts: bool
    tied_embeddings: bool


class Refusal(NamedTuple):
    keys: tuple[str, ...]  # the settings that could be changed to avoid it
    applies: Callable[[JobConfig, ModelTraits], object]
    cause: str  # follows the framework's name


class BrokenRule(NamedTuple):
    keys: tuple[str, ...]
    sentence: str


@dataclass(frozen=True)
class Rules:
    offers: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # a setting that is not here takes any value
    refusals: tuple[Refusal, ...] = ()

    def allows(self, key: str, value: object) -> bool:
        return key not in self.offers or value in self.offers[key]

    def offering(self, **offers: tuple[object, ...]) -> "Rules":
        return replace(self, offers={**self.offers, **offers})

    def refusing(self, *refusals: Refusal) -> "Rules":
        return replace(self, refusals=(*self.refusals, *refusals))


def _is_hybrid(job: JobConfig) -> bool:
    return bool(job.sharded_stage and (job.shard_gpus or job.shard_nodes))


_HYBRID = ("shard_gpus", "shard_nodes", "zero_stage")
_UNSPLIT: dict[str, tuple[object, ...]] = {"tp": (1,), "cp": (1,), "pp": (1,), "ep": (1,)}
_OFFLOADS_SHARDS = Refusal(
    ("offload", "strategy", "zero_stage"),
    lambda job, _: job.offload == "parameters" and job.sharded_stage < 3,
    "offloads parameters only when they are sharded",
)

_MEGATRON = Rules(
    {
        "strategy": ("ddp", "fsdp"),
        "schedule": ("1f1b", "interleaved"),
        "offload": ("none", "optimizer", "activations"),
        "optimizer": ("adamw", "muon", "sgd"),
        "loss": ("plain",),
        "frozen_precision": (None,),
    },
    (
        Refusal(
            ("tp", "sequence_parallel"),
            lambda job, model: model.has_experts and job.tp > 1 and not job.sequence_parallel,
            "needs sequence parallelism for experts under tp",
        ),
        Refusal(
            ("cp",),
            lambda job, _: job.cp > 1 and (job.sequence or 0) % (2 * job.cp),
            "needs twice cp to divide the sequence",
        ),
        Refusal(
            ("cp", "tp", "cp_method"),
            lambda job, model: job.cp > 1 and job.cp_method == "all-to-all" and model.kv_heads % (job.tp * job.cp),
            "needs tp x cp to divide the key-value heads, to exchange by heads",
        ),
        Refusal(
            ("pp", "zero_stage"),
            lambda job, _: job.pp > 1 and job.sharded_stage > 1,
            "has only ZeRO-1 beneath a pipeline",
        ),
        Refusal(
            ("pp", "virtual_stages", "pp_overlap"),
            lambda job, _: job.pp == 2 and job.virtual_stages > 1 and not job.pp_overlap,
            "interleaves two stages only if their sends overlap",
        ),
        Refusal(
            _HYBRID,
            lambda job, model: model.has_experts and job.sharded_stage > 1 and _is_hybrid(job),
            "has no hybrid FSDP for experts",
        ),
        Refusal(
            ("ep_overlap", "virtual_stages"),
            lambda job, _: job.ep > 1 and job.ep_overlap and job.pp > 1 and job.virtual_stages == 1,
            "overlaps the experts' exchanges only in an interleaved pipeline",
        ),
        Refusal(
            ("ep_overlap", "ep_dispatch"),
            lambda job, _: job.ep > 1 and job.ep_overlap and job.ep_dispatch == "all-gather",
            "does not overlap the all-gather dispatcher",
        ),
        Refusal(
            ("offload", "pp", "recompute"),
            lambda job, _: job.offload == "activations" and (job.pp > 1 or job.recompute != "none"),
            "offloads activations only with no pipeline and no recomputation",
        ),
        Refusal(
            ("offload", "strategy", "zero_stage"),
            lambda job, _: job.offload == "optimizer" and job.sharded_stage != 1,
            "offloads only its distributed optimiser (ZeRO-1)",
        ),
        Refusal(
            ("optimizer", "zero_stage"),
            lambda job, _: job.optimizer == "muon" and job.sharded_stage > 1,
            "runs Muon only up to ZeRO-1",
        ),
    ),
)
_TORCHTITAN = Rules(
    {
        "strategy": ("ddp", "fsdp"),
        "zero_stage": (2, 3),
        "schedule": ("gpipe", "1f1b", "interleaved", "zb-1p", "zb-v"),
        "precision": ("fp32", "tf32", "bf16", "fp8"),
        "cp_method": ("all-to-all",),  # its other method gathers all keys and values first, which is not modelled
        "ep_dispatch": ("all-to-all", "deepep"),
        "ep_overlap": (False,),
        "offload": ("none", "parameters", "activations"),
        "optimizer": ("adamw",),
        "loss": ("plain", "chunked"),
        "frozen_precision": (None,),
    },
    (
        Refusal(("pp",), lambda job, model: job.pp > 1 and model.tied_embeddings, "has no pipeline for tied weights"),
        Refusal(("tp",), lambda job, model: model.kv_heads % job.tp, "needs tp to divide the key-value heads"),
        Refusal(
            ("ep", "tp", "expert_tp"),
            lambda job, model: model.has_experts and (job.ep < job.tp or job.expert_tp > 1),
            "needs ep to be at least tp, and does not split an expert",
        ),
        Refusal(
            ("cp", "tp"),
            lambda job, model: max(model.kv_heads, job.tp * job.cp) % min(model.kv_heads, job.tp * job.cp),
            "needs tp x cp to divide, or be a multiple of, the key-value heads",
        ),
        Refusal(
            ("schedule", "virtual_stages"),
            lambda job, _: job.pp > 1 and job.schedule in ("zb-1p", "interleaved") and job.virtual_stages == 1,
            "needs two or more virtual stages for this schedule",
        ),
        Refusal(
            ("pp", "batch", "accumulation"),
            lambda job, _: job.pp > 1 and job.schedule == "1f1b" and job.accumulation < job.pp,
            "needs a micro-batch for each stage of 1F1B",
        ),
        Refusal(
            ("strategy", "cp", "ep"),
            lambda job, _: job.strategy == "ddp" and job.cp * job.ep > 1,
            "always shards under cp or ep",
        ),
        Refusal(
            ("cuda_graphs", "ep"),
            lambda job, _: job.ep > 1 and job.cuda_graphs,
            "cannot capture these dispatchers in a CUDA graph",
        ),
        Refusal(
            ("offload", "tp", "cp"),
            lambda job, _: job.offload == "parameters" and job.tp * job.cp > 1,
            "offloads parameters only without tp and cp",
        ),
        _OFFLOADS_SHARDS,
    ),
)
# Trainer recomputes all layers or none, and fuses the loss through Liger.
_TRAINER = Rules(
    {**_UNSPLIT, "strategy": ("ddp", "fsdp"), "recompute": ("none", "full"), "recompute_share": (1.0,)}
).offering(loss=("plain", "fused"), optimizer=("adamw", "adamw-8bit", "adafactor", "sgd"))
_LEGACY = _MEGATRON.offering(cp=(1,), zero_stage=(1,), ep_dispatch=("all-to-all",), offload=("none",))

RULES: dict[str, Rules] = {
    "megatron": _MEGATRON.offering(lora_rank=(None,)),
    "megatron-bridge": _MEGATRON,
    "nemo": _MEGATRON,
    "megatron-legacy": _LEGACY.offering(ep_overlap=(False,)),
    "nanotron": _LEGACY.offering(schedule=("gpipe", "1f1b"), ep_overlap=(False,), recompute_share=(1.0,)),
    "torchtitan": _TORCHTITAN,
    "huggingface": _TRAINER.offering(zero_stage=(2, 3), offload=("none", "parameters")).refusing(_OFFLOADS_SHARDS),
    "deepspeed": _TRAINER.offering(offload=("none", "optimizer", "parameters")).refusing(
        _OFFLOADS_SHARDS,
        Refusal(
            ("offload", "strategy"),
            lambda job, _: job.offload == "optimizer" and not job.sharded_stage,
            "offloads the optimiser only under ZeRO",
        ),
        Refusal(_HYBRID, lambda job, _: _is_hybrid(job), "shards over all GPUs"),
    ),
    "llm-foundry": _TRAINER.offering(zero_stage=(2, 3), offload=("none", "activations"), loss=("plain",)),
    # A plain script has no parallel layers, and no loss but PyTorch's.
    "pytorch": Rules({**_UNSPLIT, "loss": ("plain",), "offload": ("none", "parameters")}, (_OFFLOADS_SHARDS,)),
    "tensorflow": Rules({**_UNSPLIT, "loss": ("plain",), "offload": ("none",)}),
    "mxnet": Rules({**_UNSPLIT, "loss": ("plain",), "offload": ("none",)}),
    "other": Rules(),
}


def broken_rules(job: JobConfig, model: ModelTraits) -> Iterator[BrokenRule]:
    """Yield each reason why the job's framework could not run it."""
    rules = RULES[job.framework]
    for key, values in rules.offers.items():
        if (value := getattr(job, key)) not in values and ABOUT[key].applies(job):
            own = (key, needs) if (needs := ABOUT[key].needs) and job.origins[key] != "given" else (key,)
            yield BrokenRule(own, f"{job.framework} cannot run {key} {str(value).lower()}")
    for keys, applies, cause in rules.refusals:
        if applies(job, model):
            yield BrokenRule(keys, f"{job.framework} {cause}")
