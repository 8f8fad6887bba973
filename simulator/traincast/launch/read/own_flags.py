"""A change to a job as a diff of the user's own options, in the spelling that their files have."""

from collections.abc import Callable, Iterator

from traincast.config.resolve import JobConfig
from traincast.launch.read.files import Sources
from traincast.launch.read.options import Dialect, GivenOptions
from traincast.launch.read.trainer import BATCH_KEYS, RECOMPUTE_KEYS, is_factory
from traincast.predict.case import Case

Edit = tuple[Dialect, tuple[str, ...], object]  # an option's spellings, the usual one first; False is absent or off


def _megatron(case: Case, _: Sources) -> Iterator[Edit]:
    job, layers = case.config, len(case.architecture.layers) if case.architecture else 1
    full, chunk = job.recompute == "full", layers // (job.pp * job.virtual_stages)
    in_part, interleaved = job.recompute_share < 1, job.pp > 1 and job.virtual_stages > 1
    options = {
        ("micro_batch_size",): job.batch,
        ("tensor_model_parallel_size",): job.tp,
        ("pipeline_model_parallel_size",): job.pp,
        ("num_layers_per_virtual_pipeline_stage",): interleaved and chunk,
        ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size"): (
            None if interleaved else False
        ),
        ("sequence_parallel",): job.tp > 1 and job.sequence_parallel,
        ("tp_comm_overlap",): job.tp > 1 and job.tp_overlap,
        ("overlap_grad_reduce",): job.overlap,
        ("overlap_param_gather",): job.strategy == "fsdp" and job.gather_in_forward,
        ("use_distributed_optimizer",): job.strategy == "fsdp",
        ("zero_stage",): job.zero_stage if job.framework == "megatron-legacy" and job.zero_stage > 1 else False,
        ("recompute_granularity", "recompute_activations", "checkpoint_activations"): (
            job.recompute != "none" and job.recompute
        ),
        ("recompute_method",): full and ("block" if in_part else "uniform"),
        ("recompute_num_layers",): full and (max(1, round(job.recompute_share * chunk)) if in_part else 1),
        ("use_flash_attn",): job.attention != "standard",
        ("bf16",): job.precision in ("bf16", "fp8"),
        ("optimizer_cpu_offload", "cpu_optimizer", "cpu_offloading_num_layers"): job.offload != "none",
        ("moe_token_dispatcher_type",): {"deepep": "flex"}.get(job.ep_dispatch, job.ep_dispatch.replace("-", "")),
        ("moe_enable_deepep",): job.ep_dispatch == "deepep",
    }
    return (("megatron", names, value) for names, value in options.items())


def _torchtitan(case: Case, sources: Sources) -> Iterator[Edit]:
    job, own = case.config, sources.options["torchtitan"]
    replicas = case.devices // (job.tp * job.pp)
    shards = job.shard_gpus or replicas
    options: dict[str, object] = {
        "parallelism.tensor_parallel_degree": job.tp,
        "parallelism.enable_async_tensor_parallel": job.tp > 1 and job.tp_overlap,
        "parallelism.pipeline_parallel_degree": job.pp,
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B" if job.schedule == "interleaved" else "1F1B",
        "parallelism.data_parallel_replicate_degree": replicas // shards,
        "parallelism.data_parallel_shard_degree": shards // job.cp,
        "parallelism.fsdp_reshard_after_forward": "default" if job.zero_stage == 3 else "never",
    }
    if job.virtual_stages > 1 and case.architecture:
        slots = len(case.architecture.layers) + 2 * job.embedding_slots
        options["parallelism.pipeline_parallel_layers_per_stage"] = -(-slots // (job.pp * job.virtual_stages))
    if own.active(r"training\.num_tokens.*"):
        remat = {"none": "None", "selective": "DefaultActivationRematConfig()", "full": "FullActivationRematConfig()"}
        options["training.num_tokens_per_microbatch_per_dp_rank"] = (job.batch or 1) * (job.sequence or 1)
        options |= {"activation_remat": remat[job.recompute], "parallelism.num_pp_microbatches": _stages_passes(job)}
        options["parallelism.fsdp_enable_cpu_offloading"] = job.offload != "none"
    else:
        in_part = job.recompute == "full" and job.recompute_share < 1
        options["parallelism.pipeline_parallel_microbatch_size"] = job.batch if job.pp > 1 else 1
        options["training.local_batch_size"] = (job.batch or 1) * _stages_passes(job)
        options["activation_checkpoint.mode"] = "selective" if in_part else job.recompute
        options["activation_checkpoint.selective_ac_option"] = round(1 / job.recompute_share) if in_part else "op"
        options["training.enable_cpu_offload"] = job.offload != "none"
    yield from (("torchtitan", (name,), value) for name, value in options.items())
    yield "torchtitan", ("compile.enable", "training.compile"), job.compiled


def _stages_passes(job: JobConfig) -> int:
    return job.accumulation if job.pp > 1 else 1


def _trainer(case: Case, sources: Sources) -> Iterator[Edit]:
    job, own, zero = case.config, sources.options["trainer"], sources.options["deepspeed"]
    fused, flash = job.loss == "fused", job.attention != "standard"
    options: dict[tuple[str, ...], object] = {BATCH_KEYS: job.batch, ("gradient_accumulation_steps",): job.accumulation}
    options[("bf16",)] = job.precision == "bf16"
    if is_factory(own):
        options |= {("disable_gradient_checkpointing",): job.recompute == "none", ("enable_liger_kernel",): fused}
        options[("flash_attn",)] = flash and "fa2"
    else:
        liger = "liger_fused_linear_cross_entropy" if own.has("sequence_len") else "use_liger_kernel"
        options |= {RECOMPUTE_KEYS: job.recompute != "none", (liger,): fused}
        options[("attn_implementation",)] = flash and "flash_attention_2"
    yield from (("trainer", names, value) for names, value in options.items())
    if job.framework != "deepspeed":
        sharding = "HYBRID_SHARD" if job.shard_gpus else "FULL_SHARD" if job.zero_stage == 3 else "SHARD_GRAD_OP"
        yield "accelerate", ("fsdp_config.fsdp_sharding_strategy", "fsdp_config.fsdp_reshard_after_forward"), sharding
        yield "accelerate", ("fsdp_config.fsdp_offload_params",), job.offload != "none"
        return
    if own.has("zero_stage"):
        yield "trainer", ("zero_stage",), job.zero_stage
    else:
        yield "deepspeed", ("zero_optimization.stage",), job.zero_stage
    yield "deepspeed", ("zero_optimization.overlap_comm",), job.overlap
    yield "deepspeed", ("zero_optimization.offload_optimizer.device",), "none" if job.offload == "none" else "cpu"
    yield "deepspeed", ("zero_optimization.offload_param.device",), "cpu" if job.offload == "parameters" else "none"
    for name, value in (
        ("train_micro_batch_size_per_gpu", job.batch),
        ("gradient_accumulation_steps", job.accumulation),
    ):
        if zero.count(name):
            yield "deepspeed", (name,), value


_SPELLERS: dict[str, Callable[[Case, Sources], Iterator[Edit]]] = {"huggingface": _trainer, "deepspeed": _trainer}
_SPELLERS |= {"torchtitan": _torchtitan}


def _written(dialect: Dialect, own: GivenOptions, name: str, value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if dialect == "megatron":
        return f"--{name.replace('_', '-')} {text}".removesuffix(" true").removesuffix(" True")
    if dialect == "torchtitan":
        return f"{name} = {text}"
    is_flag = dialect == "trainer" and not any(file.suffix in (".yaml", ".yml") for file in own.files.values())
    return f"--{name} {text}" if is_flag else f"{name}: {text}"


def flag_diff(sources: Sources, before: Case, after: Case) -> list[str]:
    """Return the lines to take out (`-`) and to put in (`+`)."""
    spell, lines = _SPELLERS.get(before.config.framework, _megatron), []
    unchanged = list(spell(before, sources))
    for dialect, names, value in spell(after, sources):
        if (dialect, names, value) in unchanged or value is None:
            continue
        own = sources.options[dialect]
        present = [name for name in names if own.on(name)]
        lines += [f"- {_written(dialect, own, name, own.values[name])}" for name in present]
        if dialect != "megatron":
            lines.append(f"+ {_written(dialect, own, next(filter(own.has, names), names[0]), value)}")
        elif value is not False:
            lines.append(f"+ {_written(dialect, own, names[0], value)}")
    return lines
