"""A job as a recipe for torchtitan 0.5: a Python function that returns the trainer's whole configuration."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean

from traincast.launch.write.launch import (
    FIRST_STEPS,
    SCRIPT,
    Launch,
    comment,
    layers_by_chunk,
    script,
    shard_gpus,
    torchrun,
)
from traincast.models.architecture import Architecture
from traincast.models.named import NAMED
from traincast.predict.case import Case
from traincast.strategies.job import Job

# What these files pass on, besides the sizes and the mesh.
WRITTEN = """precision sequence_parallel tp_overlap cp_method ep_dispatch recompute recompute_share cuda_graphs loss
    offload state_precision lora_rank schedule virtual_stages embedding_slots balance_stages reduce_each_pass
    reduce_bits fp8_scaling"""

_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved1F1B", "zb-v": "ZBVZeroBubble"}
# The package of each family of built-in models, and the longest sequence that it takes.
_FAMILIES = {"llama-3-": ("llama3", 131_072), "qwen-3-": ("qwen3", 40_960), "deepseek-v3": ("deepseek_v3", 16_384)}
_BUILD = "build_model_config"
_ABOUT = ("torchtitan and its recipes must be installed, and the tokenizer be in the recipe's hf_assets_path.",)
_CONFIG = """Trainer.Config(
        model=None,
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)])),
    )"""


@dataclass
class _Recipe:
    values: dict[str, str] = field(default_factory=dict)  # Python text, by its place in the configuration
    transforms: list[str] = field(default_factory=list)
    imports: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def put(self, section: str, **values: object) -> None:
        self.values |= {f"{section}.{key}": repr(value) for key, value in values.items()}

    def name(self, module: str, *names: str) -> str:
        """Import names from one of torchtitan's modules, and return the first."""
        self.imports[f"torchtitan.{module}"].update(names)
        return names[0]

    def transform(self, name: str, arguments: str) -> None:
        self.transforms.append(f"{self.name('config.transform', name, 'apply_transforms')}({arguments})")

    @property
    def lines(self) -> list[str]:
        return [f"config.{key} = {value}" for key, value in self.values.items()]

    def text(self, about: str) -> str:
        imports = [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(self.imports.items())]
        result = f"apply_transforms(config, [{', '.join(self.transforms)}])" if self.transforms else "config"
        body = [f"config = {_CONFIG}", *self.lines, "config.parallelism.__post_init__()", f"return {result}"]
        return "\n".join([comment(about), "", *imports, "", "", "def plan():", *(f"    {line}" for line in body), ""])


def torchtitan_launch(case: Case) -> Launch:
    job, model, recipe = case.job(), case.architecture, _Recipe()
    assert model
    _mesh(job, model, recipe)
    if job.mesh.pp > 1:
        _pipeline(job, recipe)
    _training(job, recipe)
    _recomputation(job, recipe)
    lines, differences = recipe.lines, _model(job, model, recipe) + _transforms(case, recipe)
    recipe.name("trainer", "Trainer")
    recipe.name("components.data", "ConcatThenSplitPackingConfig", "GrainDataLoader")
    recipe.name("components.data.text_datasets", "DATASETS")
    recipe.name("components.optim", "AdamW", "Optim", "OptimizersContainer")
    about = f"{job.workload.name} for torchtitan. The data set and the learning rate are placeholders: set your own."
    command = [*torchrun(job), "-m torchtitan.train --module recipe --config plan"]
    setup = 'export PYTHONPATH="$HERE${PYTHONPATH:+:$PYTHONPATH}"'
    files = {SCRIPT: script(job, _ABOUT, command, setup=setup), "recipe.py": recipe.text(about)}
    return Launch("torchtitan settings", lines, files, differences)


def _mesh(job: Job, model: Architecture, recipe: _Recipe) -> None:
    mesh, config = job.mesh, job.config
    shards = max(1, shard_gpus(job) // mesh.cp)  # it always shards over the context-parallel GPUs too
    recipe.put(
        "parallelism",
        data_parallel_replicate_degree=mesh.dp // shards,
        data_parallel_shard_degree=shards,
        tensor_parallel_degree=mesh.tp,
        context_parallel_degree=mesh.cp,
        pipeline_parallel_degree=mesh.pp,
    )
    if mesh.tp > 1 and not config.sequence_parallel:
        recipe.put("parallelism", enable_sequence_parallel=False)
    if model.experts:
        recipe.put("parallelism", expert_parallel_degree=mesh.ep)
    if stage := job.config.sharded_stage:
        recipe.put("parallelism", fsdp_reshard_after_forward="always" if stage == 3 and mesh.pp == 1 else "never")
    if mesh.pp == 1 and (not stage or not config.reduce_each_pass):
        recipe.put("parallelism", fsdp_defer_gradient_reduction=True)
    if config.offload == "parameters":
        recipe.put("parallelism", fsdp_enable_cpu_offloading=True)
        recipe.put("debug", distinct_seed_mesh_axes=["pp", "dp_shard"])


def _pipeline(job: Job, recipe: _Recipe) -> None:
    layers, slots = layers_by_chunk(job), int(job.config.embedding_slots)
    schedule = _SCHEDULES.get(job.config.schedule, "InterleavedZeroBubble")
    recipe.put("parallelism", pipeline_parallel_schedule=schedule, num_pp_microbatches=job.pipeline.microbatches)
    if len(even := {layers[0] + slots, *layers[1:-1], layers[-1] + slots}) == 1:
        recipe.put(
            "parallelism",
            pipeline_parallel_layers_per_stage=even.pop(),
            pipeline_parallel_first_stage_less_layers=slots,
            pipeline_parallel_last_stage_less_layers=slots,
        )
        return
    parts = [[block.name for block in chunk.blocks if block.is_layer] for chunk in job.chunks]
    parts[0], parts[-1] = ["tok_embeddings", *parts[0]], [*parts[-1], "norm", "lm_head"]
    recipe.put("parallelism", pipeline_parallel_module_fqns_per_model_part=parts)


def _training(job: Job, recipe: _Recipe) -> None:
    config, sequence = job.config, job.config.sequence or 1
    tokens = (job.workload.batch or 1) * sequence
    recipe.put(
        "training",
        num_tokens_per_microbatch_per_dp_rank=tokens,
        num_tokens_per_train_step=(job.samples or 1) * sequence,
        disable_accelerator_graphs=not config.cuda_graphs or job.mesh.ep > 1,
        steps=FIRST_STEPS,
    )
    recipe.put("dataloader", max_num_documents=max(16, -(-tokens // 512)))  # as in its own recipes
    if config.precision in ("fp32", "tf32"):
        recipe.put("precision", param_dtype="float32")
    elif config.state_precision == "bf16":
        recipe.put("precision", dtype="bfloat16")
    if config.reduce_bits == 16:
        recipe.put("precision", reduce_dtype="bfloat16")


def _recomputation(job: Job, recipe: _Recipe) -> None:
    config, arguments = job.config, []
    if config.offload == "activations":
        arguments.append("offload_block_input=True, offload_regions=['*']")
    kind = "FullActivationRematConfig" if config.recompute == "full" else "DefaultActivationRematConfig"
    if config.recompute == "full" and config.recompute_share < 1:
        own = [[block.name for block in chunk.blocks if block.is_layer] for chunk in job.chunks]
        each = round(config.recompute_share * fmean(map(len, own)))
        some = [name for names in own for name in names[:each]]
        override = (
            f"{recipe.name('distributed.activation_remat', 'BlockRematOverride')}(blocks={some}, save_regions=[])"
        )
        kind, arguments = "ActivationRematConfig", [*arguments, f"save_regions=['*'], block_overrides=[{override}]"]
    recipe.values["activation_remat"] = "None"
    if config.recompute != "none" or arguments:
        name = recipe.name("distributed.activation_remat", kind)
        recipe.values["activation_remat"] = f"{name}({', '.join(arguments)})"


def _model(job: Job, model: Architecture, recipe: _Recipe) -> list[str]:
    """Add the model and its loss, and return what torchtitan lacks for them."""
    loss = f"{recipe.name('components.loss', 'CrossEntropyLoss')}.Config(global_vocab_size={model.vocabulary})"
    if job.config.loss != "plain":
        loss = f"{recipe.name('components.loss', 'ChunkedLossWrapper')}.Config(loss_fn={loss})"
    recipe.values["loss"] = loss
    for name, named in NAMED.items():
        prefix = next(filter(name.startswith, _FAMILIES), None)
        if prefix and replace(named.architecture, sequence=model.sequence, omitted=model.omitted) == model:
            (package, longest), sequence = _FAMILIES[prefix], job.config.sequence or 1
            flavour, build = name.removeprefix(prefix).upper() or "671B", recipe.name(f"models.{package}", _BUILD)
            recipe.values["hf_assets_path"] = repr(f"./assets/hf/{name}")
            recipe.values["model"] = f"{build}({flavour!r}, seq_len={sequence}, parallelism=config.parallelism)"
            return [f"torchtitan's {name} takes at most {longest:,} tokens."] if sequence > longest else []
    return [f"torchtitan has no model with the shape of {job.workload.name}; set config.model in the recipe."]


def _transforms(case: Case, recipe: _Recipe) -> list[str]:
    """Add what torchtitan does by changing the model, and return what it cannot do."""
    job, model = case.job(), case.architecture
    config, device = job.config, case.device(job)
    if job.mesh.cp > 1:
        if model and any(getattr(layer.mixer, "latent", None) for layer in model.kinds):
            plain = recipe.name("models.common.attention.mla", "MLAAttention")
            split = recipe.name("models.common.attention.cp_mla", "UlyssesMLAAttention")
        else:
            plain = recipe.name("models.common.attention", "VarlenInnerAttention")
            split = recipe.name("models.common.attention.cp_attention", "UlyssesVarlenInnerAttention")
        recipe.transform("ContextParallelTransform", f"inner_attention_map={{{plain}: {split}}}")
    if job.mesh.tp > 1 and config.tp_overlap:
        arguments = "enable_sequence_parallel=True, disable_inplace_wgrad_accum=True"
        recipe.transform("AsyncTensorParallelTransform", arguments)
    if job.mesh.ep > 1 and config.ep_dispatch == "deepep":
        dispatcher = recipe.name("models.common.moe.token_dispatcher", "DeepEPTokenDispatcher")
        tokens = (job.workload.batch or 1) * (config.sequence or 1) // (job.mesh.tp * job.mesh.cp)
        recipe.transform("TokenDispatcherTransform", f"dispatcher={dispatcher}, num_max_tokens_per_rank={tokens}")
    if config.lora_rank:
        recipe.transform("LoRATransform", f"rank={config.lora_rank}")
    if config.precision != "fp8":
        return []
    if device and device.architecture.startswith("blackwell"):
        recipe.transform("MXFP8LinearTransform", "fqns=['layers']")
        return []
    return ["torchtitan 0.5 has fp8 only on Blackwell, so the recipe trains in bf16."]
