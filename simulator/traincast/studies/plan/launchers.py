"""A job's layout in the words of Megatron-LM (Core 0.16) and of torchtitan (0.4).

Only what a plan decides is given: the model's shape, the data and the optimiser are left to the user.
"""

import shlex
from dataclasses import dataclass, field

from traincast.config.settings import Settings
from traincast.predict.case import Case
from traincast.strategies.job import Job

_TORCH_SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zb-1p": "InterleavedZeroBubble",
    "zb-v": "ZBVZeroBubble",
}
_REMAT = {"none": "None", "selective": "DefaultActivationRematConfig()", "full": "FullActivationRematConfig()"}


@dataclass
class Launch:
    lines: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # what the framework cannot do as it was simulated


def megatron_flags(case: Case) -> Launch:
    job, launch = case.job(), Launch()
    mesh, settings, model = job.mesh, job.config, job.workload.model
    assert model
    flags: dict[str, object] = {"tensor-model-parallel-size": mesh.tp, "pipeline-model-parallel-size": mesh.pp}
    if mesh.tp > 1:
        flags |= {"sequence-parallel": settings.sequence_parallel, "tp-comm-overlap": settings.tp_overlap}
    if mesh.cp > 1:
        flags |= {"context-parallel-size": mesh.cp, "cp-comm-type": "p2p" if settings.cp_method == "ring" else "a2a"}
    if case.architecture and case.architecture.experts:
        flags |= {"expert-model-parallel-size": mesh.ep, "expert-tensor-parallel-size": mesh.expert_tp}
        deep_ep = settings.ep_dispatch == "deepep"
        flags |= {"moe-token-dispatcher-type": "flex" if deep_ep else "alltoall", "moe-enable-deepep": deep_ep}
    if mesh.pp > 1:
        flags |= _megatron_pipeline(job)
        if job.config.schedule not in ("1f1b", "interleaved"):
            launch.differences.append(f"Megatron-LM has no {settings.schedule} schedule, and would run 1F1B.")
    flags |= {"micro-batch-size": job.workload.batch, "global-batch-size": job.samples, "seq-length": model.sequence}
    precision = job.workload.precision
    flags |= {
        "bf16": precision in ("bf16", "fp8"),
        "fp16": precision == "fp16",
        "fp8-format": precision == "fp8" and "hybrid",
    }
    if settings.recompute != "none":
        flags["recompute-granularity"] = settings.recompute
    if settings.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    flags |= _megatron_sharding(job, settings)
    launch.lines = [
        f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
        for name, value in flags.items()
        if value
    ]
    if settings.strategy not in ("ddp", "fsdp"):
        launch.differences.append(f"Megatron-LM has no {settings.strategy} strategy.")
    return launch


def _megatron_pipeline(job: Job) -> dict[str, object]:
    (stages, virtual, microbatches), layers = job.pipeline, _layers(job)
    flags: dict[str, object] = {}
    if virtual > 1 and microbatches % stages:
        flags["microbatch-group-size-per-virtual-pipeline-stage"] = microbatches // max(1, microbatches // stages)
    if len(set(layers)) > 1:
        return flags | {
            "pipeline-model-parallel-layout": f"E{'|'.join(f't*{count}' if count else '' for count in layers)},L"
        }
    return flags | {"num-virtual-stages-per-pipeline-rank": virtual > 1 and virtual}


def _megatron_sharding(job: Job, settings: Settings) -> dict[str, object]:
    if job.mesh.stride("dp").size == 1:
        return {}
    flags: dict[str, object] = {"overlap-grad-reduce": settings.overlap}
    if settings.strategy != "fsdp":
        return flags
    flags |= {
        "use-distributed-optimizer": True,
        "overlap-param-gather": settings.overlap and settings.gather_in_forward,
    }
    if settings.zero_stage > 1:
        sharded = "optim_grads" if settings.zero_stage == 2 else "optim_grads_params"
        flags |= {"use-megatron-fsdp": True, "data-parallel-sharding-strategy": sharded, "ckpt-format": "fsdp_dtensor"}
    copies = job.mesh.stride("dp").size // _shard_gpus(job)
    return flags | {"num-distributed-optimizer-instances": copies > 1 and copies}


def torchtitan_settings(case: Case) -> Launch:
    """Return lines for a recipe: a Python function that returns the trainer's `config`."""
    job, launch = case.job(), Launch()
    mesh, settings, model = job.mesh, job.config, job.workload.model
    assert model
    shards = max(1, _shard_gpus(job) // mesh.cp)  # it always shards over the context-parallel GPUs too
    parallelism: dict[str, object] = {
        "data_parallel_replicate_degree": mesh.dp // shards,
        "data_parallel_shard_degree": shards,
        "tensor_parallel_degree": mesh.tp,
        "context_parallel_degree": mesh.cp,
        "pipeline_parallel_degree": mesh.pp,
    }
    if mesh.tp > 1 and not settings.sequence_parallel:
        parallelism["enable_sequence_parallel"] = False
    if case.architecture and case.architecture.experts:
        parallelism["expert_parallel_degree"] = mesh.ep
        if mesh.ep < mesh.tp or mesh.expert_tp > 1:
            launch.differences.append("torchtitan needs ep to be at least tp, and does not split an expert.")
    if settings.strategy == "fsdp" and shards * mesh.cp > 1:
        parallelism["fsdp_reshard_after_forward"] = "always" if settings.zero_stage == 3 and mesh.pp == 1 else "never"
        if settings.zero_stage == 1:
            parallelism["fsdp_defer_gradient_reduction"] = True
            launch.differences.append("torchtitan has no ZeRO-1; the nearest is FSDP that keeps its weights gathered.")
    if mesh.pp > 1:
        parallelism |= _torchtitan_pipeline(job)
        if job.config.schedule not in _TORCH_SCHEDULES:
            launch.differences.append(f"PyTorch has no {settings.schedule} schedule; zb-1p is the nearest.")
    training = {
        "max_context_length": model.sequence,
        "num_tokens_per_microbatch_per_dp_rank": (job.workload.batch or 1) * model.sequence,
        "num_tokens_per_train_step": (job.samples or 1) * model.sequence,
    }
    for section, values in (("parallelism", parallelism), ("training", training)):
        launch.lines += [f"config.{section}.{key} = {value!r}" for key, value in values.items()]
    launch.lines.append(f"config.activation_remat = {_REMAT[settings.recompute]}")
    others = {"fp8": job.workload.precision == "fp8", "tp_overlap": settings.tp_overlap and mesh.tp > 1}
    if missing := [name for name, used in others.items() if used]:
        launch.differences.append(f"These lines do not turn on {' or '.join(missing)}; its model's recipe does.")
    return launch


def _torchtitan_pipeline(job: Job) -> dict[str, object]:
    layers, slots = _layers(job), int(job.config.embedding_slots)
    settings: dict[str, object] = {
        "pipeline_parallel_schedule": _TORCH_SCHEDULES.get(job.config.schedule, _TORCH_SCHEDULES["zb-1p"]),
        "num_pp_microbatches": job.pipeline.microbatches,
    }
    if len(even := {layers[0] + slots, *layers[1:-1], layers[-1] + slots}) == 1:
        return settings | {
            "pipeline_parallel_layers_per_stage": even.pop(),
            "pipeline_parallel_first_stage_less_layers": slots,
            "pipeline_parallel_last_stage_less_layers": slots,
        }
    parts = [[block.name for block in chunk.blocks if block.is_layer] for chunk in job.chunks]
    parts[0], parts[-1] = ["tok_embeddings", *parts[0]], [*parts[-1], "norm", "lm_head"]
    return settings | {"pipeline_parallel_module_fqns_per_model_part": parts}


def _layers(job: Job) -> list[int]:
    return [sum(block.is_layer for block in chunk.blocks) for chunk in job.chunks]


def _shard_gpus(job: Job) -> int:
    """Return how many data-parallel GPUs share one copy of the state."""
    return job.shard_groups["dp"][0].size if job.config.strategy == "fsdp" else 1
