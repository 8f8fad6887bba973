"""Hugging Face's Trainer, and what is built on it: TRL, LLaMA-Factory, axolotl, Accelerate and DeepSpeed's JSON."""

import re
from pathlib import Path

from traincast.errors import InputError
from traincast.files.confined import reachable
from traincast.launch.read.options import GivenOptions, UsersJob
from traincast.models.hugging_face import is_config
from traincast.models.named import architecture_of

TRAINERS = ("huggingface", "deepspeed")  # the frameworks that these files describe
MODEL_KEYS = ("model_name_or_path", "base_model", "base_model_name_or_path", "model_name", "model")
BATCH_KEYS = ("per_device_train_batch_size", "micro_batch_size")
RECOMPUTE_KEYS = ("gradient_checkpointing", "activation_checkpointing")  # the second since transformers 5.23
_SEQUENCE_KEYS = (
    "cutoff_len", "sequence_len", "max_seq_length", "max_seq_len", "max_length", "model_max_length", "block_size",
)  # fmt: skip
_OPTIMIZERS = {"8bit|8_bit|bnb": "adamw-8bit", "adafactor": "adafactor", "muon": "muon", "sgd": "sgd", "adam": "adamw"}
_KERNELS = {"eager|disabled": "standard", "flash.*3|fa3": "flash-3", "flash|fa2": "flash-2"}
_ATTENTION_MODULES = {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "query_key_value", "c_attn"}
_UNMODELLED = (
    "use_(unsloth|galore|apollo|badam|dora|llama_pro)(_gc)?|unsloth_.*|freeze_trainable_layers|unfrozen_parameters"
    "|(lora_)?modules_to_save|additional_target|group_by_length|auto_find_batch_size|tiled_mlp|torch_empty_cache_steps"
)
_UNMODELLED_ZERO = (
    r"zero_optimization\.(zero_quantized_(weights|gradients)|zenflow.*)|activation_checkpointing\.(cpu|partition).*"
    r"|tensor_parallel\.autotp_size|compile\.deepcompile|hybrid_engine\.enabled"
)


def _first_match(patterns: dict[str, str], word: str) -> str | None:
    return next((value for pattern, value in patterns.items() if re.search(pattern, word)), None)


def find_model(name: str, folder: Path) -> str | None:
    """Return the workload that a hub's name or a checkpoint's path stands for, if it is at hand or built in."""
    for path in map(reachable, (folder / name, Path(name))) if name and len(name) < 250 and "\0" not in name else ():
        if is_config(path):
            return str(path.absolute())
    parts = re.split(r"/|--", name.replace(":", ""))[::-1]
    return next((part for part in (re.sub(r"-bnb-\dbit$", "", one) for one in parts) if architecture_of(part)), None)


def is_factory(options: GivenOptions) -> bool:
    """Whether these are LLaMA-Factory's options."""
    return options.has("cutoff_len", "finetuning_type")


def read_accelerate(options: GivenOptions, job: UsersJob) -> None:
    job.set(framework="huggingface", precision=options.word("mixed_precision").replace("no", "") or None)
    job.set(compiled=options.on("dynamo_backend", "dynamo_config.dynamo_backend") or None)
    job.gpus = options.count("num_processes") or job.gpus
    if job.gpus and (machines := options.count("num_machines")):
        job.gpus_per_node = max(1, job.gpus // machines)
    kind = options.word("distributed_type")
    if kind == "fsdp" or options.on("use_fsdp"):
        _fsdp(options, job)
    elif kind == "deepspeed" or options.on("use_deepspeed"):
        stage = options.number("deepspeed_config.zero_stage", "zero_stage")
        offloaded = (options.word(f"deepspeed_config.offload_{part}_device") for part in ("optimizer", "param"))
        _zero(job, 2 if stage is None else int(stage), *offloaded)
        job.set(accumulation=options.count("deepspeed_config.gradient_accumulation_steps"))
    elif kind == "no" or kind.startswith("multi_"):
        job.set(strategy="ddp")
    elif kind:
        known = "only NO, MULTI_GPU, FSDP and DEEPSPEED are read"
        raise InputError(f'{options.files["distributed_type"]}: distributed_type: {known}, not "{kind[:40]}"')
    sizes = {axis: options.count(f"parallelism_config.parallelism_config_{axis}_size") for axis in ("tp", "cp")}
    job.set(**sizes)
    if (options.count("parallelism_config.parallelism_config_dp_replicate_size") or 1) > 1:
        job.set(shard_gpus=options.count("parallelism_config.parallelism_config_dp_shard_size"))


def _fsdp(options: GivenOptions, job: UsersJob) -> None:
    def keys(name: str) -> tuple[str, ...]:
        return f"fsdp_config.fsdp_{name}", f"fsdp_config.{name}", f"fsdp_{name}"

    how = " ".join(map(options.word, ("fsdp", *keys("sharding_strategy"), *keys("reshard_after_forward"))))
    if re.search(r"no_shard|\b3\b", how):
        job.set(strategy="ddp")
        return
    keeps = bool(re.search(r"grad_op|zero2|false|\b[25]\b", how))
    job.set(strategy="fsdp", zero_stage=2 if keeps else 3, gather_each_pass=keeps or None)
    job.set(shard_nodes=1 if re.search(r"hybrid|\b[45]\b", how) else None)
    job.set(offload="parameters" if "offload" in how or options.on(*keys("offload_params")) else None)
    job.set(recompute="full" if options.on(*keys("activation_checkpointing")) else None)


def _zero(job: UsersJob, stage: int | None, optimizer_on: str = "", parameters_on: str = "") -> None:
    job.set(framework="deepspeed")
    if stage is not None:
        job.set(strategy="fsdp" if stage else "ddp", zero_stage=stage or None)
    job.set(offload="parameters" if parameters_on and stage == 3 else "optimizer" if optimizer_on else None)
    if "nvme" in (optimizer_on, parameters_on):
        job.unmodelled.append("offloading to NVMe (it is timed as to the host's memory)")


def read_deepspeed(options: GivenOptions, job: UsersJob) -> None:
    """`auto` leaves a value to the trainer's arguments."""
    zero = "zero_optimization"
    stage = options.number(f"{zero}.stage", f"{zero}_stage")
    optimizer_on = options.word(f"{zero}.offload_optimizer.device") or "cpu" * options.on(f"{zero}.cpu_offload")
    _zero(job, None if stage is None else int(stage), optimizer_on, options.word(f"{zero}.offload_param.device"))
    if stage is None and "strategy" not in job.settings and not options.has(f"{zero}.stage"):
        job.set(strategy="ddp" if options.has("train_batch_size", "train_micro_batch_size_per_gpu") else None)
    if options.on(f"{zero}.overlap_comm") or options.off(f"{zero}.overlap_comm"):
        job.set(overlap=options.on(f"{zero}.overlap_comm"))
    if options.word("bf16.enabled", "bfloat16.enabled", "bfloat16_enabled") == "true":
        job.set(precision="bf16")
    elif options.word("fp16.enabled", "fp16_enabled") == "true" or options.on("overflow"):
        job.set(precision="fp16")
    job.set(reduce_bits=32 if options.word("communication_data_type").endswith("32") else None)
    job.set(shard_gpus=options.count(f"{zero}.mics_shard_size"))
    job.set(optimizer=_first_match(_OPTIMIZERS, options.word("optimizer.type")))
    job.set(batch=options.count("train_micro_batch_size_per_gpu"), global_batch=options.count("train_batch_size"))
    job.set(accumulation=options.count("gradient_accumulation_steps"))
    job.gpus = job.gpus or options.count("world_size")
    job.unmodelled += options.active(_UNMODELLED_ZERO)
    if (options.count(f"{zero}.zero_hpz_partition_size") or 1) > 1:
        job.unmodelled.append("zero_hpz_partition_size")


def read_trainer(options: GivenOptions, job: UsersJob) -> None:
    job.settings.setdefault("framework", "huggingface")
    if name := options.text(*MODEL_KEYS):
        file = next(options.files[key] for key in MODEL_KEYS if options.text(key))
        job.named_model, job.model = name, job.model or find_model(name, file.parent)
    job.gpus = options.count("num_devices") or job.gpus
    job.set(batch=options.count(*BATCH_KEYS), accumulation=options.count("gradient_accumulation_steps"))
    if options.has("model_name_or_path") and "global_batch" not in job.settings:  # all the arguments are here
        job.settings = {"batch": 8, "accumulation": 1} | job.settings
    job.set(global_batch=options.count("total_train_batch_size"), sequence=options.count(*_SEQUENCE_KEYS))
    if "sequence" in job.settings and not options.on("packing", "sample_packing", "neat_packing", "block_size"):
        job.assumed.append("Every sample is taken to be of the greatest length; --sequence gives the padded mean.")
    job.set(tp=options.count("tensor_parallel_size"), cp=options.count("context_parallel_size"))
    _sharding(options, job)
    _kernels(options, job)
    _adapters(options, job)
    job.unmodelled += options.active(_UNMODELLED)
    if (method := options.word("rl", "stage")) not in ("", "sft", "pt"):
        job.unmodelled.append(f"the further passes of {method}")


def _sharding(options: GivenOptions, job: UsersJob) -> None:
    if options.on("fsdp", "fsdp_version", "fsdp_config.fsdp_version") and job.settings["framework"] != "deepspeed":
        _fsdp(options, job)
    elif (stage := options.number("zero_stage")) is not None:
        _zero(job, int(stage), *["cpu" * options.on("offload")] * 2)
    elif options.on("deepspeed") and "strategy" not in job.settings:
        name = options.word("deepspeed").rpartition("/")[2]
        digit = re.search(r"(?:z|zero|stage)[-_]?([0-3])", name)
        _zero(job, int(digit[1]) if digit else None, *["cpu" * ("offload" in name)] * 2)
        if digit:
            job.assumed.append(f"{name} was not found, so its name gives the ZeRO stage; give the file with --from.")
    if megabytes := options.count("ddp_bucket_cap_mb"):
        job.set(bucket_size=f"{megabytes} MiB")


def _kernels(options: GivenOptions, job: UsersJob) -> None:
    if options.on("fp8"):
        job.set(precision="fp8")
    elif options.on("bf16", "pure_bf16") or options.values.get("bf16") == "auto":
        job.set(precision="bf16")
    elif options.on("fp16"):
        job.set(precision="fp16")
    elif options.off("bf16") and options.off("fp16"):
        job.settings.setdefault("precision", "tf32" if options.on("tf32") else "fp32")
    if is_factory(options):  # it recomputes unless it is told not to
        job.set(recompute="none" if options.on("disable_gradient_checkpointing") else "full")
    elif options.on(*RECOMPUTE_KEYS):
        job.set(recompute="full")
    elif options.off(*RECOMPUTE_KEYS):
        job.settings.setdefault("recompute", "none")
    elif options.has("dataset_name", "datasets") and not options.has("do_train", "base_model"):
        job.set(recompute="full")
        job.assumed.append("Gradient checkpointing is on, as TRL has it by default.")
    in_16_bits = options.word("dtype", "torch_dtype").endswith("bfloat16") or options.has("base_model", "sequence_len")
    if options.on("pure_bf16") or (in_16_bits and job.settings.get("strategy", "ddp") == "ddp"):
        job.set(state_precision="bf16" if job.settings["framework"] != "deepspeed" else None)
    kernel = options.word("attn_implementation", "flash_attn", "attn_impl") or "flash" * options.on("flash_attention")
    job.set(attention=_first_match(_KERNELS, kernel), compiled=options.on("torch_compile") or None)
    job.set(optimizer=_first_match(_OPTIMIZERS, options.word("optim", "optimizer")))
    job.set(offload="activations" if options.on("activation_offloading") else None)
    liger = options.on("use_liger_kernel", "enable_liger_kernel", "use_liger")
    norms = (liger and not options.off("liger_kernel_config.rms_norm")) or options.on("liger_rms_norm")
    job.set(fused_kernels=norms or None)
    if liger or options.on("liger_fused_linear_cross_entropy", "cut_cross_entropy"):
        is_off = re.search(r"linear_cross_entropy\W+false", options.word("liger_kernel_config"))
        job.set(loss="plain" if is_off or options.off("liger_kernel_config.fused_linear_cross_entropy") else "fused")
    elif options.on("chunked_cross_entropy") or "chunked" in options.word("loss_type"):
        job.set(loss="chunked")


def _adapters(options: GivenOptions, job: UsersJob) -> None:
    kind = options.word("finetuning_type", "adapter", "peft_type", "train_type")
    by_rank = not kind and not options.off("use_peft", "use_lora") and options.count("lora_r", "lora_rank", "lora_dim")
    if not ("lora" in kind or by_rank or options.on("use_peft", "use_lora")):
        return
    usual_rank = 16 if options.on("use_peft") else 8  # TRL's, and that of PEFT and LLaMA-Factory
    job.set(lora_rank=options.count("lora_r", "lora_rank", "lora_dim", "r") or usual_rank)
    modules = set(re.findall(r"\w+", options.word("lora_target_modules", "lora_target", "target_modules")))
    if not options.on("lora_target_linear") and (modules or options.on("use_peft")) and modules <= _ATTENTION_MODULES:
        job.set(lora_targets="attention")
    bits = options.count("quantization_bit", "quant_bits")
    if bits == 4 or kind == "qlora" or options.on("load_in_4bit"):
        job.set(frozen_precision="nf4")
    elif bits == 8 or options.on("load_in_8bit"):
        job.set(frozen_precision="int8")
    job.settings.pop("state_precision", None)  # PEFT keeps adapters in fp32
