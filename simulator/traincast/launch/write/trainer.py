"""A job as the arguments of Hugging Face's Trainer, with Accelerate's configuration and DeepSpeed's."""

import json
from pathlib import Path

import yaml

from traincast.launch.write.launch import FIRST_STEPS, SCRIPT, Launch, comment, script, shard_gpus
from traincast.predict.case import Case
from traincast.strategies.job import Job
from traincast.units import MIB

# What these files pass on, besides the sizes.
WRITTEN = """recompute attention compiled fused_kernels loss optimizer state_precision lora_rank lora_targets
    frozen_precision offload"""
WRITTEN_BY_DEEPSPEED = f"{WRITTEN} overlap reduce_bits"

DEEPSPEED = "ds_config.json"
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit"}
_KERNELS = {"standard": "eager", "flash-2": "flash_attention_2", "flash-3": "flash_attention_3"}
_ABOUT = (
    "MODEL is the model's folder, or its name on the hub. train.py times it on random tokens.",
    "For real training, set SCRIPT to your own, which reads training_args.yaml as train.py does.",
)

Values = dict[str, object]


def trainer_launch(case: Case) -> Launch:
    job = case.job()
    on_deepspeed, arguments = job.config.framework == "deepspeed", _arguments(job)
    command = [
        'accelerate launch --config_file "$HERE/accelerate.yaml"',
        '--machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT"',
        '"${SCRIPT:-$HERE/train.py}" --config "$HERE/training_args.yaml"',
        '--model_name_or_path "${MODEL:?the folder or the name of the model}"',
    ]
    if on_deepspeed:
        command.append(f'--deepspeed "$HERE/{DEEPSPEED}"')
    about = comment("Trainer's arguments, and the model's in TRL's words. The learning rate is left at its default.")
    files = {
        SCRIPT: script(job, _ABOUT, command),
        "training_args.yaml": f"{about}\n{_yaml({'model_name_or_path': job.workload.name} | arguments | _RUN)}",
        "accelerate.yaml": _yaml(_accelerate(job)),
        "train.py": (Path(__file__).parent / "train.py.txt").read_text(),
    }
    lines = _yaml(arguments).splitlines()
    if on_deepspeed:
        files[DEEPSPEED] = json.dumps(zero := _deepspeed(job), indent=2)
        lines.append(f"deepspeed: {json.dumps({'zero_optimization': zero['zero_optimization']})}")
    elif job.config.sharded_stage and job.ranks > 1:
        lines += _yaml({"fsdp": True, "fsdp_config": _fsdp(job)}).splitlines()
    launch = Launch("Trainer's arguments", lines, files)
    if job.config.precision == "fp8":
        launch.differences.append("The files train in bf16; fp8 needs Accelerate's fp8_config.")
    if case.architecture and (case.architecture.family != "decoder" or case.architecture.classifier):
        launch.differences.append("train.py trains language models that predict the next token; set SCRIPT.")
    return launch


_RUN: Values = {"output_dir": "out", "max_steps": FIRST_STEPS, "logging_steps": 1, "save_strategy": "no"}


def _yaml(values: Values) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _half(job: Job) -> str:
    return {"fp8": "bf16", "bf16": "bf16", "fp16": "fp16"}.get(job.workload.precision, "no")


def _recomputes_in_fsdp(job: Job) -> bool:
    """FSDP's own checkpointing spares a gather that Trainer's would add."""
    return job.config.recompute != "none" and job.config.framework != "deepspeed" and shard_gpus(job) > 1


def _arguments(job: Job) -> Values:
    config, half = job.config, _half(job)
    in_16_bits = config.state_precision == "bf16" or (config.lora_rank and half != "no")
    values: Values = {
        "max_length": config.sequence,
        "per_device_train_batch_size": job.workload.batch,
        "gradient_accumulation_steps": config.accumulation,
        "bf16": half == "bf16",
        "fp16": half == "fp16",
        "dtype": ("float16" if half == "fp16" else "bfloat16") if in_16_bits else "float32",
        "attn_implementation": _KERNELS.get(config.attention, "sdpa"),
        "gradient_checkpointing": config.recompute != "none" and not _recomputes_in_fsdp(job),
        "optim": _OPTIMIZERS.get(config.optimizer, config.optimizer),
    }
    if config.precision == "tf32":
        values["tf32"] = True
    if config.compiled:
        values["torch_compile"] = True
    if config.fused_kernels or config.loss != "plain":
        kernels = {} if config.fused_kernels else dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
        kernels["fused_linear_cross_entropy"] = config.loss != "plain"
        values |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    if config.lora_rank:
        targets = "all-linear" if config.lora_targets == "all" else ["q_proj", "k_proj", "v_proj", "o_proj"]
        values |= {"use_peft": True, "lora_r": config.lora_rank, "lora_target_modules": targets}
        if config.frozen_precision:
            values["load_in_8bit" if config.frozen_precision == "int8" else "load_in_4bit"] = True
    if config.strategy == "ddp" and job.ranks > 1 and config.framework != "deepspeed":
        values["ddp_find_unused_parameters"] = False
        if config.bucket_size:
            values["ddp_bucket_cap_mb"] = max(1, round(config.bucket_size / MIB))
    return values


def _accelerate(job: Job) -> Values:
    """Trainer starts DeepSpeed itself, so for that Accelerate only starts the processes."""
    values: Values = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if job.ranks > 1 else "NO",
        "num_machines": len(job.allocation.nodes),
        "num_processes": job.ranks,
        "mixed_precision": _half(job),
        "rdzv_backend": "static",
    }
    if job.config.framework == "deepspeed" or shard_gpus(job) == 1:
        return values
    values |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(job)}
    if (copies := job.ranks // shard_gpus(job)) > 1:
        sizes = {"dp_replicate": copies, "dp_shard": shard_gpus(job), "tp": 1, "cp": 1}
        values["parallelism_config"] = {f"parallelism_config_{axis}_size": size for axis, size in sizes.items()}
    return values


def _fsdp(job: Job) -> Values:
    return {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": job.config.sharded_stage == 3,
        "fsdp_activation_checkpointing": _recomputes_in_fsdp(job),
        "fsdp_offload_params": job.config.offload == "parameters",
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _deepspeed(job: Job) -> Values:
    config, on_host = job.config, {"device": "cpu", "pin_memory": True}
    zero: Values = {"stage": job.config.sharded_stage, "overlap_comm": config.overlap}
    if config.offload in ("optimizer", "parameters"):
        zero["offload_optimizer"] = on_host
    if config.offload == "parameters":
        zero["offload_param"] = on_host
    if job.config.sharded_stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    values: Values = {
        "train_batch_size": job.samples,
        "train_micro_batch_size_per_gpu": job.workload.batch,
        "gradient_accumulation_steps": config.accumulation,
        "gradient_clipping": "auto",
        "bf16": {"enabled": _half(job) == "bf16"},
        "fp16": {"enabled": _half(job) == "fp16"},
        "zero_optimization": zero,
    }
    if "offload_optimizer" in zero:  # DeepSpeed's own Adam, which is fast on a CPU
        settings = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        values["optimizer"] = {"type": "AdamW", "params": settings}
    if config.reduce_bits == 32:
        values["communication_data_type"] = "fp32"
    return values
