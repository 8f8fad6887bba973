"""The arguments of Megatron-LM and Megatron-DeepSpeed: as flags, or as the names that a log's dump gives them.

An absent flag has Megatron's default, which is often not the tuned choice that `framework=megatron` stands for.
"""

import re
from dataclasses import replace

from traincast.errors import InputError
from traincast.launch.read.options import GivenOptions, UsersJob
from traincast.launch.read.stages import set_cut
from traincast.models.named import NAMED, architecture_of

GPT2_VOCABULARY = 50257
_BEFORE_CORE = ("ddp_impl", "data_impl", "deepspeed", "zero_stage", "checkpoint_activations", "ds_pipeline_enabled")
_FLASH = ("use_flash_attn", "use_flash_attn_v1", "use_flash_attn_v2", "use_flash_attn_triton")
_KERNELS = {"flash": "flash-2", "fused": "cudnn", "unfused": "standard", "local": "standard"}
_DISPATCHERS = {"allgather": "all-gather", "alltoall": "all-to-all", "alltoall_seq": "all-to-all", "flex": "deepep"}
_OPTIMIZERS = {"adam": "adamw", "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}
_UNMODELLED = (
    "mtp_num_layers|fp4(_format)?|fp8_param_gather|first_last_layers_bf16|moe_expert_capacity_factor|moe_layer_recompute"
    "|moe_shared_expert_overlap|moe_latent_size|attention_output_gate|distribute_saved_activations|fp32_residual_connection"
    "|use_precision_aware_optimizer|defer_embedding_wgrad_compute|deterministic_mode|use_tp_pp_dp_mapping"
    "|partition_activations|checkpoint_in_cpu|hierarchical_context_parallel_sizes|window_attn_skip_freq|rampup_batch_size"
    "|empty_unused_memory_level|use_sharp|no_(masked_softmax|bias_gelu|bias_swiglu|rope|gradient_accumulation)_fusion"
)
_OTHER_LAYERS = "hybrid_.*(pattern|ratio)|(experimental|linear)_attention_(variant|type)|decoder_seq_length"


def read_megatron(options: GivenOptions, job: UsersJob) -> None:
    legacy = options.has(*_BEFORE_CORE) or options.on("use_legacy_models") or options.off("use_mcore_models")
    job.set(framework="megatron-legacy" if legacy else "megatron")
    job.gpus = options.count("world_size") or job.gpus
    job.unmodelled += options.active(_UNMODELLED)
    try:
        job.model = _model(options, job)
    except InputError as error:
        job.missing["model"] = str(error)
    essential = {
        "sequence": ("seq_length", "encoder_seq_length"),
        "batch": ("micro_batch_size", "batch_size"),
        "global_batch": ("global_batch_size",),
        "tp": ("tensor_model_parallel_size", "model_parallel_size"),
        "pp": ("pipeline_model_parallel_size",),
        "cp": ("context_parallel_size", "ds_sequence_parallel_size"),
        "ep": ("expert_model_parallel_size", "moe_expert_parallel_size"),
    }
    for setting, keys in essential.items():
        job.set(**{setting: options.count(*keys)})
        if key := next((key for key in keys if key in options.unknown), None):
            job.missing[setting] = _lacking(options, key)
    if "global_batch" not in job.settings and options.has("num_layers"):
        job.settings.setdefault("accumulation", 1)
    if options.has("num_layers", "encoder_num_layers"):  # the whole of the arguments, so an absent one has its default
        _kernels(options, job, legacy=legacy)
        _splits(options, job)
        _pipeline(options, job)
        _replicas(options, job)


def _lacking(options: GivenOptions, key: str) -> str:
    return f"--{key.replace('_', '-')} comes from ${options.unknown[key]}, which only running the script would give"


def _model(options: GivenOptions, job: UsersJob) -> str:
    """Return a built-in name with this shape, or else one that lists the dimensions."""
    size = {}
    for name, key in (("layers", "num_layers"), ("hidden", "hidden_size"), ("heads", "num_attention_heads")):
        if not (count := options.count(key, f"encoder_{key}")):
            raise InputError(_lacking(options, key) if key in options.unknown else f"the model's {key} is not given")
        size[name] = count
    if other := options.active(_OTHER_LAYERS):
        raise InputError(f"the layers of {other[0]} are not read")
    gated = options.on("swiglu", "quick_geglu", "glu_activation")
    usual_ffn = int(4 * size["hidden"] * 2 / 3 / 64) * 64 if gated else 4 * size["hidden"]
    size["ffn"] = options.count("ffn_hidden_size") or usual_ffn
    grouped = options.count("num_query_groups") if options.on("group_query_attention") else None
    size["kv_heads"] = grouped or options.count("num_key_value_heads") or size["heads"]
    size["head_dim"] = options.count("kv_channels") or size["hidden"] // size["heads"]
    size["vocabulary"] = _vocabulary(options, job)
    size["sequence"] = options.count("seq_length", "encoder_seq_length", "max_position_embeddings") or 2048
    bias = not options.on("disable_bias_linear") and not options.off("add_bias_linear")
    learned = "learned" in (options.word("position_embedding_type") or "learned")
    switches = {
        "gated": gated,
        "rotary": not learned or options.on("use_rotary_position_embeddings", "no_position_embedding"),
        "tied": not options.on("untie_embeddings_and_output_weights"),
        "rms": options.word("normalization") == "rmsnorm",
        "bias": bias,
        "qkv_bias": bias or options.on("add_qkv_bias"),
        "qk_norm": options.on("qk_layernorm") and not options.on("multi_latent_attention"),
        "dropout": options.number("hidden_dropout") != 0,
    }
    if not options.has("hidden_dropout"):
        job.assumed.append("Dropout is on, as Megatron has it without --hidden-dropout 0.")
    family = "bert" if "bert" in options.word("tokenizer_type", "program") else "llama" if gated else "gpt"
    usual = {"gated": gated, "rotary": gated, "tied": not gated, "rms": gated, "bias": not gated, "qkv_bias": bias}
    size |= {key: int(on) for key, on in switches.items() if family == "bert" or on != usual.get(key, False)}
    size |= _attention(options) | _experts(options, size)
    if unset := next((key for key in options.unknown if key != "tokenizer_model"), None):
        raise InputError(_lacking(options, unset))
    name = f"{family}:{','.join(f'{key}={value}' for key, value in size.items())}"
    shape = architecture_of(name)
    assert shape
    for known, one in NAMED.items():
        fused = replace(one, composed_gelu=False).architecture  # Megatron has its own activation
        if replace(fused, sequence=shape.sequence, dropout=shape.dropout, omitted=()) == shape:
            if one.dropout == shape.dropout:
                return known
            name = f"{known}:dropout={shape.dropout:d}"
    return name


def _vocabulary(options: GivenOptions, job: UsersJob) -> int:
    if known := options.count("tokenizer_vocab_size", "vocab_size", "padded_vocab_size", "pad_vocab_size_to"):
        return known
    tokenizer = options.text("tokenizer_model").rstrip("/").rpartition("/")[2]
    if options.on("vocab_file", "merge_file"):
        return 30522 if "bert" in options.word("tokenizer_type", "program") else GPT2_VOCABULARY
    named = architecture_of(tokenizer.partition(":")[0])
    size = named.vocabulary if named else 32000 if tokenizer.endswith(".model") else GPT2_VOCABULARY
    job.assumed.append(f"The vocabulary is not stated, and is taken as {size:,} tokens; --model gives the exact model.")
    return size


def _attention(options: GivenOptions) -> dict[str, int]:
    window = re.search(r"\d+", options.text("window_size"))
    if not options.on("multi_latent_attention"):
        return {"window": int(window[0])} if window else {}
    rotary = options.count("qk_pos_emb_head_dim") or 64
    return {
        "latent": 1,
        "head_dim": (options.count("qk_head_dim") or 128) + rotary,
        "query_rank": options.count("q_lora_rank") or 0,
        "kv_rank": options.count("kv_lora_rank") or 32,
        "rotary_dim": rotary,
        "value_dim": options.count("v_head_dim") or 128,
    }


def _experts(options: GivenOptions, size: dict[str, int]) -> dict[str, int]:
    count = max(map(int, re.findall(r"\d{1,9}", options.text("num_experts"))), default=0)  # DeepSpeed's is a list
    if count < 2:
        return {}
    # `([0]*3+[1]*58)` or a whole list says which layers have experts; a number, that every so-manieth has.
    pattern = options.text("moe_layer_freq", "expert_interval").replace(" ", "") or "1"
    if pattern.isdigit():
        dense = size["layers"] - size["layers"] // max(1, int(pattern[:9]))
    else:
        repeats = re.findall(r"([\[(][^*]*?)(?:\*(\d{1,4})|$|\+(?![^(]*\)\*))", pattern)
        dense = sum(part.count("0") * int(times or 1) for part, times in repeats)
    groups, top_groups = options.count("moe_router_num_groups"), options.count("moe_router_group_topk")
    return ({"groups": groups, "top_groups": top_groups} if groups and top_groups else {}) | {
        "experts": count,
        "top_k": options.count("moe_router_topk", "topk") or 2,
        "expert_ffn": options.count("moe_ffn_hidden_size") or size["ffn"],
        "shared_ffn": options.count("moe_shared_expert_intermediate_size") or 0,
        "shared_gate": int(options.on("moe_shared_expert_gate")),
        "dense_layers": dense,
    }


def _kernels(options: GivenOptions, job: UsersJob, *, legacy: bool) -> None:
    sixteen = "bf16" if options.on("bf16") else "fp16" if options.on("fp16") else "fp32"
    job.set(precision="fp8" if options.on("fp8", "fp8_format", "fp8_hybrid", "fp8_e4m3") else sixteen)
    job.set(fp8_scaling="block" if options.word("fp8_recipe") in ("blockwise", "mxfp8") else None)
    if (options.word("transformer_impl") or ("local" if legacy else "engine")) == "local":
        job.set(attention="flash-2" if options.on(*_FLASH) else "standard")
    else:
        job.set(attention=_KERNELS.get(options.word("attention_backend").rpartition(".")[2]))
        job.set(attention="flash-3" if options.count("flash_attention_version") == 3 else None)
    job.set(recompute="none")
    if options.on("checkpoint_activations") or options.word("recompute_granularity") == "full":
        job.set(recompute="full")
    elif options.on("recompute_activations", "recompute_granularity"):
        job.set(recompute="selective")
        if modules := set(re.findall(r"\w+", options.word("recompute_modules"))) - {"core_attn"}:
            job.unmodelled.append(f"recompute_modules {' '.join(sorted(modules))}")
    job.set(cuda_graphs=options.on("enable_cuda_graph", "external_cuda_graph", "cuda_graph_impl") or None)
    job.set(optimizer=_OPTIMIZERS.get(options.word("optimizer")))
    if options.on("optimizer_cpu_offload", "cpu_optimizer"):
        job.set(offload="optimizer")
    elif options.on("cpu_offloading", "cpu_offloading_num_layers", "fine_grained_activation_offloading"):
        job.set(offload="activations")


def _splits(options: GivenOptions, job: UsersJob) -> None:
    job.settings = dict.fromkeys(("tp", "pp", "cp", "ep"), 1) | job.settings
    job.set(sequence_parallel=options.on("sequence_parallel"), tp_overlap=options.on("tp_comm_overlap") or None)
    by_heads = options.word("cp_comm_type").strip("[']") == "a2a" or options.count("ds_sequence_parallel_size")
    job.set(cp_method="all-to-all" if by_heads else None)
    if options.text("num_experts").strip("[]") in ("", "1"):
        return
    job.set(
        expert_tp=options.count("expert_tensor_parallel_size") or job.settings.get("tp"),
        ep_dispatch=_DISPATCHERS.get(options.word("moe_token_dispatcher_type") or "allgather"),
        ep_overlap=options.on("overlap_moe_expert_parallel_comm") or None,
        routing="balanced" if options.on("moe_router_force_load_balancing") else "real",
        grouped_experts=bool(options.on("moe_grouped_gemm")),
    )


def _pipeline(options: GivenOptions, job: UsersJob) -> None:
    stages, layers = job.settings.get("pp", 1), options.count("num_layers", "encoder_num_layers") or 1
    ends = options.on("account_for_embedding_in_pipeline_split") + options.on("account_for_loss_in_pipeline_split")
    virtual = options.count("virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank") or 1
    counts: list[int] = []
    if layout := options.text("pipeline_model_parallel_layout"):
        spelt = re.sub(r"\(([^()]*)\)\*(\d{1,3})", lambda group: group[1] * int(group[2]), layout[:4096])
        virtual = max(virtual, (spelt.count("|") + 1) // stages)
        counts = [sum(int(many or 1) for many in re.findall(r"t(?:\*(\d{1,3}))?", one)) for one in spelt.split("|")]
    elif virtual == 1 and (each := options.count("num_layers_per_virtual_pipeline_stage")):
        virtual = max(1, (layers + ends) // (stages * each))
    uneven = options.on("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers") or bool(layout)
    job.set(virtual_stages=virtual, embedding_slots=bool(ends) or None)
    if uneven and stages > 1:
        set_cut(counts if sum(counts) == layers else [], job)
    if virtual > 1 and (options.on("no_overlap_p2p_communication") or options.off("overlap_p2p_comm")):
        job.set(pp_overlap=False)
    if options.word("recompute_method") == "block":
        job.set(recompute_share=min(1.0, (options.count("recompute_num_layers") or 1) * stages * virtual / layers))


def _replicas(options: GivenOptions, job: UsersJob) -> None:
    stage = options.count("zero_stage") if options.on("deepspeed") else int(options.on("use_distributed_optimizer"))
    if options.on("use_torch_fsdp2"):
        stage = 3
    elif options.on("use_megatron_fsdp", "use_custom_fsdp"):
        shards = {"no_shard": 0, "optim": 1, "optim_grads": 2}
        stage = shards.get(options.word("data_parallel_sharding_strategy"), 3)
    if stage or "zero_stage" not in job.settings:
        job.set(strategy="fsdp" if stage else "ddp", zero_stage=stage or None)
    if (stage or 0) < 2 and not options.on("deepspeed"):
        job.set(overlap=options.on("overlap_grad_reduce") or options.word("ddp_impl") == "torch")
        job.set(gather_in_forward=options.on("overlap_param_gather"))
    if options.on("grad_reduce_in_bf16") or options.on("accumulate_allreduce_grads_in_fp32"):
        job.set(reduce_bits=32 if options.on("accumulate_allreduce_grads_in_fp32") else 16)
    elif options.on("fp16"):
        job.set(reduce_bits=16)
    copies = options.count("num_distributed_optimizer_instances") or 1
    if copies > 1 and job.gpus:
        job.set(shard_gpus=max(1, job.gpus // (copies * job.settings.get("tp", 1) * job.settings.get("pp", 1))))
