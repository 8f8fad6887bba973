"""torchtitan's configuration, by the dotted names of its releases from 0.0 to 0.5."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

from traincast.launch.read.options import GivenOptions, UsersJob
from traincast.launch.read.stages import set_cut
from traincast.models.named import architecture_of

_SCHEDULES = {
    "gpipe": "gpipe", "1f1b": "1f1b", "interleaved1f1b": "interleaved", "interleavedzerobubble": "zb-1p",
    "zbvzerobubble": "zb-v",
}  # fmt: skip
_UNMODELLED = r".*\.(early_step_in_backward|disable_loss_parallel|deterministic|enable_fsdp_float8_all_gather)"


def recipe_options(source: str) -> Iterator[tuple[str, Any]]:
    """Yield what a recipe in Python assigns to its `config`, and the recipe that it starts from. It is not run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in sorted((one for one in ast.walk(tree) if isinstance(one, ast.Assign)), key=lambda one: one.lineno):
        name, _, key = ast.unparse(node.targets[0]).partition(".")
        if name in ("config", "cfg"):
            try:
                yield key or "recipe", ast.literal_eval(node.value)
            except (ValueError, TypeError):
                yield key or "recipe", ast.unparse(node.value)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if (name := ast.unparse(call.func)).endswith("Transform"):
            yield f"transform.{name}", ast.unparse(call)


def read_torchtitan(options: GivenOptions, job: UsersJob) -> None:
    job.set(framework="torchtitan")
    names = (f"{options.text('model.name')}-{options.text('model.flavor')}", options.text("recipe", "config"))
    for name in (*names, options.text("hf_assets_path", "model.hf_assets_path").rpartition("/")[2]):
        stem = re.match(r"deepseek[_-]v3(?![_-]?\d+b)|[\w.-]+?\d+b(?:[_-]a\d+b)?(?![a-z])", name, re.IGNORECASE)
        job.named_model = job.named_model or (stem[0] if stem else "")
        job.model = job.model or (stem[0] if stem and architecture_of(stem[0]) else None)
    _layout(options, job)
    _batches(options, job)
    _kernels(options, job)
    job.unmodelled += options.active(_UNMODELLED)


def _degree(options: GivenOptions, name: str, axis: str) -> int | None:
    """A log's mesh is the last word, since -1 is resolved there."""
    sections = ("parallelism", "training", "experimental")
    return options.count(f"mesh.{axis}", *(f"{section}.{name}_degree" for section in sections))


def _layout(options: GivenOptions, job: UsersJob) -> None:
    names = {"tp": "tensor", "cp": "context", "pp": "pipeline", "ep": "expert"}
    sizes = {axis: _degree(options, f"{name}_parallel", axis) for axis, name in names.items()}
    copies = _degree(options, "data_parallel_replicate", "dp_replicate") or 1
    shards = _degree(options, "data_parallel_shard", "dp_shard") or options.count("mesh.dp")
    if within := options.count("mesh.dp_shard_in_ep"):
        shards = within * (options.count("mesh.dp_shard_mod_ep") or 1)
        sizes["ep"] = sizes["ep"] or within * (sizes["cp"] or 1)
    tp, cp, pp = (sizes[axis] or 1 for axis in ("tp", "cp", "pp"))
    if shards or options.active(r"mesh\..*") or any(sizes.values()):
        job.set(tp=tp, cp=cp, pp=pp, ep=sizes["ep"] or 1)
    if shards or options.active(r"mesh\..*"):
        job.gpus = copies * (shards or 1) * tp * cp * pp
    if copies > 1 and job.gpus:
        shard_gpus = job.gpus // (copies * tp * pp)
        job.set(strategy="fsdp" if shard_gpus > 1 else "ddp", shard_gpus=shard_gpus if shard_gpus > 1 else None)
    reshard = options.word("parallelism.fsdp_reshard_after_forward", "training.fsdp_reshard_after_forward")
    if reshard == "never" or (pp > 1 and reshard != "always"):
        job.set(zero_stage=2)
    job.set(reduce_each_pass=False if options.on("parallelism.fsdp_defer_gradient_reduction") else None)
    job.set(sequence_parallel=False if options.off("parallelism.enable_sequence_parallel") else None)
    job.set(tp_overlap=bool(options.active(r".*async_?tensor_?parallel.*")) or None)
    job.set(cp_method="all-to-all" if "ulysses" in options.word("transform.contextparalleltransform") else None)
    job.set(ep_dispatch="deepep" if "deepep" in options.word("transform.tokendispatchertransform") else None)
    if "offload_" in options.word("activation_remat") or options.active(r"activation_remat\.offload_.*"):
        job.set(offload="activations")
    if cp > 1 and "cp_method" not in job.settings:
        job.unmodelled.append("gathering all keys and values under cp (it is timed as a ring)")
    job.set(offload="parameters" if options.active(r".*enable_cpu_offload(ing)?") else None)
    if pp == 1:
        return
    schedule = options.word("parallelism.pipeline_parallel_schedule", "experimental.pipeline_parallel_schedule")
    job.set(schedule=_SCHEDULES.get(schedule or "1f1b", "interleaved"))
    if schedule and schedule not in _SCHEDULES:
        job.unmodelled.append(f"the schedule {schedule} (it is timed as interleaved)")
    ends = sum(
        options.number(f"parallelism.pipeline_parallel_{end}_stage_less_layers") != 0 for end in ("first", "last")
    )
    parts = options.values.get("parallelism.pipeline_parallel_module_fqns_per_model_part")
    chunks = len(parts) if isinstance(parts, list) else options.count("stages")
    model = architecture_of(job.model) if job.model else None
    if model and (each := options.count("parallelism.pipeline_parallel_layers_per_stage")):
        chunks = chunks or -(-(len(model.layers) + ends) // each)
    usual = 1 if job.settings["schedule"] in ("gpipe", "1f1b") else 2
    job.set(virtual_stages=max(1, chunks // pp) if chunks else usual)
    if parts:
        set_cut([str(part).count("layers.") for part in parts] if isinstance(parts, list) else [], job)
    else:
        job.set(embedding_slots=bool(ends))


def _batches(options: GivenOptions, job: UsersJob) -> None:
    sequence = options.count("training.seq_len", "training.max_context_length", "model.max_context_length")
    if given := re.search(r"seq_len=(\d{1,9})", options.text("recipe") + options.text("model")):
        sequence = sequence or int(given[1])
    batch = options.count("training.local_batch_size", "training.batch_size")
    whole, passes = options.count("training.global_batch_size"), 1
    if job.settings.get("pp", 1) > 1:
        passes = options.count("parallelism.num_pp_microbatches") or 1
        if batch:  # the local batch is cut into micro-batches
            size = options.count("parallelism.pipeline_parallel_microbatch_size") or 1
            batch, passes = size, max(1, batch // size)
    if sequence and (tokens := options.count("training.num_tokens_per_microbatch_per_dp_rank")):
        batch = max(1, tokens // sequence)
    elif sequence and (tokens := options.count("tokens_per_rank")):
        batch = max(1, tokens // ((options.count("parallelism.num_pp_microbatches") or 1) * sequence))
    if sequence and (tokens := options.count("training.num_tokens_per_train_step")):
        whole = max(1, tokens // sequence)
    job.set(sequence=sequence, batch=batch, global_batch=whole, accumulation=passes if batch and not whole else None)


def _kernels(options: GivenOptions, job: UsersJob) -> None:
    mode = options.word("activation_checkpoint.mode", "activation_remat.__class__", "activation_remat")
    option = options.word("activation_checkpoint.selective_ac_option")
    if mode == "selective" and option.isdigit() and int(option[:9]):  # every so-manieth layer, in full
        job.set(recompute="full", recompute_share=1 / int(option[:9]))
    elif (some := re.findall(r"layers?\.?\d+", mode)) and job.model and (model := architecture_of(job.model)):
        job.set(recompute="full", recompute_share=min(1.0, len(some) / len(model.layers)))
    elif mode:
        job.set(recompute="full" if "full" in mode else "selective")
    elif options.has("activation_remat.save_regions"):
        job.set(recompute="selective" if options.on("activation_remat.save_regions") else "full")
    elif options.has("activation_checkpoint.mode", "activation_remat"):
        job.set(recompute="none")
    job.set(compiled=options.on("compile.enable", "training.compile") or None)
    if options.has("training.seq_len"):  # releases that count a batch in samples have none of today's fusions
        job.set(cuda_graphs=False, fused_kernels=False, loss="plain")
    if options.has(*(no_graphs := ("training.disable_accelerator_graphs", "training.disable_cuda_graphs"))):
        job.set(cuda_graphs=not options.on(*no_graphs))
    if loss := options.word("loss", "loss.__class__") or "chunked" * options.on("loss.num_chunks"):
        job.set(loss="chunked" if "chunked" in loss else "plain")
    if rank := re.search(r"rank=(\d{1,4})", options.text("transform.loratransform")):
        job.set(lora_rank=int(rank[1]))
    converters = " ".join([options.word("model.converters"), *options.active(r"transform\..*")])
    if re.search("float8|mx", converters) or options.on("float8.enable_float8_linear"):
        recipe = options.word("float8.recipe_name", "quantize.linear.float8.recipe_name")
        scaling = "block" if "mx" in converters else "row" if "row" in recipe else "tensor"
        job.set(precision="fp8", fp8_scaling=scaling)
    elif options.word("training.mixed_precision_param", "precision.param_dtype") == "float32":
        job.set(precision="fp32")
    job.set(state_precision="bf16" if options.word("training.dtype", "precision.dtype") == "bfloat16" else None)
    job.set(reduce_bits=16 if options.word("precision.reduce_dtype") == "bfloat16" else None)
