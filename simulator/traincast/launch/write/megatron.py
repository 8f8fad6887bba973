"""A job as a launch script for Megatron-LM (Core 0.21), with every flag that its timing assumed."""

from statistics import fmean

from traincast.launch.write.launch import (
    FIRST_STEPS,
    SCRIPT,
    Launch,
    flag_lines,
    layers_by_chunk,
    script,
    shard_gpus,
    torchrun,
)
from traincast.launch.write.megatron_model import Flags, model_flags, unwritten_parts
from traincast.predict.case import Case
from traincast.strategies.job import Job

# What these files pass on, besides the sizes and the mesh.
WRITTEN = """precision sequence_parallel tp_overlap cp_method ep_dispatch ep_overlap expert_tp grouped_experts
    recompute recompute_share attention cuda_graphs optimizer offload fp8_scaling schedule virtual_stages
    embedding_slots balance_stages pp_overlap overlap gather_in_forward reduce_bits"""

_BACKENDS = {"cudnn": "fused", "standard": "unfused"}
_DISPATCHERS = {"all-to-all": "alltoall", "all-gather": "allgather", "deepep": "flex"}
_ABOUT = (
    "MEGATRON is a checkout of Megatron-LM. It trains on random tokens, unless DATA_PATH and TOKENIZER are set.",
    "The learning rate and the rotary base do not bear on the speed: set your own.",
)
_DATA = """DATA=(--mock-data --tokenizer-type NullTokenizer)
if [ -n "${DATA_PATH:-}" ]; then
  DATA=(--data-path "$DATA_PATH" --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER")
fi"""
_RUN: Flags = {
    "train-iters": FIRST_STEPS,
    "lr": 3e-4,
    "eval-iters": 0,
    "eval-interval": FIRST_STEPS,
    "log-interval": 1,
    "log-throughput": True,
}


def megatron_launch(case: Case) -> Launch:
    job, model = case.job(), case.architecture
    assert model and job.config.sequence
    device = case.device(job)
    blackwell = bool(device and device.architecture.startswith("blackwell"))
    lines = flag_lines(_mesh(job) | _pipeline(job) | _replicas(job) | _kernels(job, blackwell) | _savings(job))
    if model.experts:
        lines += flag_lines(_experts(job))
    shape = flag_lines(model_flags(model, job.config.sequence) | {"vocab-size": model.vocabulary})
    command = [*torchrun(job), '"${MEGATRON:-.}/pretrain_gpt.py"', *shape, *lines, *flag_lines(_RUN), '"${DATA[@]}"']
    launch = Launch("Megatron-LM flags", lines, {SCRIPT: script(job, _ABOUT, command, _environment(job), _DATA)})
    if parts := unwritten_parts(model):
        launch.differences.append(f"The flags do not give this model's {', '.join(parts)}; add those.")
    if job.config.framework != "megatron":
        launch.differences.append(f"These are Megatron-LM's flags, and the job was timed as {job.config.framework}.")
    return launch


def _environment(job: Job) -> dict[str, str]:
    """One connection keeps tp's and cp's exchanges ahead of the kernels beside them; FSDP and ep_overlap need more."""
    several = job.config.sharded_stage > 1 or (job.config.ep_overlap and job.mesh.ep > 1)
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "32" if several else "1"}


def _mesh(job: Job) -> Flags:
    mesh, config = job.mesh, job.config
    flags: Flags = {"tensor-model-parallel-size": mesh.tp, "pipeline-model-parallel-size": mesh.pp}
    if mesh.tp > 1:
        flags |= {"sequence-parallel": config.sequence_parallel, "tp-comm-overlap": config.tp_overlap}
    if mesh.cp > 1:
        flags |= {"context-parallel-size": mesh.cp, "cp-comm-type": "p2p" if config.cp_method == "ring" else "a2a"}
    return flags | {
        "micro-batch-size": job.workload.batch,
        "global-batch-size": job.samples,
        "seq-length": config.sequence,
    }


def _pipeline(job: Job) -> Flags:
    (stages, virtual, microbatches), layers = job.pipeline, layers_by_chunk(job)
    flags: Flags = {}
    if virtual > 1:
        flags["no-overlap-p2p-communication"] = not job.config.pp_overlap
        if microbatches % stages:
            size = microbatches // max(1, microbatches // stages)
            flags["microbatch-group-size-per-virtual-pipeline-stage"] = size
    if len(set(layers)) == 1:
        return flags | {"num-virtual-stages-per-pipeline-rank": virtual > 1 and virtual}
    chunks = "|".join(f"t*{count}" if count else "" for count in layers)
    return flags | {"pipeline-model-parallel-layout": f"E{chunks},L"}


def _replicas(job: Job) -> Flags:
    config, stage, ranks = job.config, job.config.sharded_stage, job.mesh.stride("dp").size
    flags: Flags = {"use-distributed-optimizer": stage > 0, "overlap-grad-reduce": config.overlap}
    flags["overlap-param-gather"] = stage > 0 and config.overlap and config.gather_in_forward
    if stage > 1:
        sharded = "optim_grads" if stage == 2 else "optim_grads_params"
        flags |= {"use-megatron-fsdp": True, "data-parallel-sharding-strategy": sharded, "ckpt-format": "fsdp_dtensor"}
    if stage and shard_gpus(job) < ranks:
        flags["num-distributed-optimizer-instances"] = ranks // shard_gpus(job)
    bits = config.reduce_bits or (32 if job.workload.gradients[0].dtype == "float32" else 16)
    if config.precision == "fp16":
        return flags | {"accumulate-allreduce-grads-in-fp32": bits == 32}
    return flags | {"grad-reduce-in-bf16": bits == 16 and config.precision in ("bf16", "fp8")}


def _kernels(job: Job, blackwell: bool) -> Flags:
    config = job.config
    flags: Flags = {"bf16": config.precision in ("bf16", "fp8"), "fp16": config.precision == "fp16"}
    if config.precision == "fp8" and config.fp8_scaling == "tensor":
        flags |= {"fp8-format": "hybrid", "fp8-recipe": "delayed"}
    elif config.precision == "fp8":
        flags |= {"fp8-format": "e4m3", "fp8-recipe": "mxfp8" if blackwell else "blockwise"}
    return flags | {
        "attention-backend": _BACKENDS.get(config.attention, "flash"),
        "flash-attention-version": 3 if config.attention == "flash-3" else None,
        "no-create-attention-mask-in-dataloader": config.attention != "standard",
        "cuda-graph-impl": "transformer_engine" if config.cuda_graphs else None,
        "optimizer": config.optimizer if config.optimizer in ("sgd", "muon") else None,
    }


def _savings(job: Job) -> Flags:
    config, layers = job.config, fmean(layers_by_chunk(job))
    flags: Flags = {"recompute-granularity": config.recompute != "none" and config.recompute}
    if config.recompute == "full" and config.recompute_share < 1:
        some = max(1, round(config.recompute_share * layers))
        flags |= {"recompute-method": "block", "recompute-num-layers": some}  # of each chunk
    elif config.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    if config.offload == "optimizer":
        flags |= dict.fromkeys(("optimizer-cpu-offload", "use-precision-aware-optimizer"), True)
    return flags | {"cpu-offloading-num-layers": config.offload == "activations" and round(layers) - 1}


def _experts(job: Job) -> Flags:
    return {
        "expert-model-parallel-size": job.mesh.ep,
        "expert-tensor-parallel-size": job.mesh.expert_tp,
        "moe-token-dispatcher-type": _DISPATCHERS[job.config.ep_dispatch if job.mesh.ep > 1 else "all-to-all"],
        "moe-grouped-gemm" if job.config.grouped_experts else "no-moe-grouped-gemm": True,
        "moe-router-force-load-balancing": job.config.routing == "balanced",
        "moe-permute-fusion": True,
        "moe-router-dtype": "fp32",
        "overlap-moe-expert-parallel-comm": job.config.ep_overlap and job.mesh.ep > 1,
    }
