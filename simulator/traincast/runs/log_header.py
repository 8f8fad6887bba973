"""The options that a training log prints before its first step."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from traincast.launch.read.files import Sources
from traincast.launch.read.options import Dialect

# Each group is an option; in its name, two underscores stand for a dot.
_STATEMENTS: dict[Dialect, tuple[str, ...]] = {
    "launcher": (
        r"dist_world_size=(?P<world_size>\d+)",
        r"capacity: (?P<device>.{1,80}) with [\d.]+GiB",
        r"Total optimization steps = (?P<steps>[\d,]+)",
        r"size: (?P<parameters>[\d,]+) total parameters",
        r"Number of trainable parameters = (?P<parameters>[\d,]+)",
    ),
    "megatron": (
        r"using world size: (?P<world_size>\d+)",
        r"tensor-model-parallel.size: (?P<tensor_model_parallel_size>\d+)",
        r"pipeline-model-parallel.size: (?P<pipeline_model_parallel_size>\d+)",
        r"padded vocab \(size: (?P<tokenizer_vocab_size>\d+)\)",
    ),
    "deepspeed": (r"(?P<overflow>OVERFLOW!) Rank",),
    "trainer": (
        r"Instantaneous batch size per device = (?P<per_device_train_batch_size>\d+)",
        r"Total train batch size \(.{0,60}\) = (?P<total_train_batch_size>[\d,]+)",
        r"Gradient Accumulation steps = (?P<gradient_accumulation_steps>\d+)",
        r"loading configuration file (?:config.json from cache at )?(?P<model>\S{1,250})/config\.json",
        r"Fine-tuning method: (?P<finetuning_type>\w+)",
        r"Gradient checkpointing (?P<gradient_checkpointing>enabled)",
        r"world size: (?P<num_devices>\d+), device",
        r"- train_batch_size: (?P<per_device_train_batch_size>\d+)",  # the model card that Trainer writes
        r"- (?:num_devices: (?P<num_devices>\d+)|total_train_batch_size: (?P<total_train_batch_size>\d+))",
        r"- gradient_accumulation_steps: (?P<gradient_accumulation_steps>\d+)",
    ),
    "torchtitan": (
        r"Building (?P<model__name>\w+) (?P<model__flavor>[\w.-]+) with",
        r"Model (?P<model__name>\w+) (?P<model__flavor>[\w.-]+) size:",
        r"with local batch size (?P<training__local_batch_size>\d+), global batch size "
        r"(?P<training__global_batch_size>\d+),.{0,60} sequence length (?P<training__seq_len>\d+)",
        r"initialized with (?P<tokens_per_rank>\d+) tokens per DP rank, (?P<training__num_tokens_per_train_step>\d+) "
        r".{0,60}steps \d+, maximum context length (?P<model__max_context_length>\d+)",
        r"Applied (?P<activation_checkpoint__mode>\w+) activation checkpointing",
        r"Applied (?P<activation_remat>\w*Remat\w*)",
        r"Compiling each (?P<compile__enable>Transformer)Block",
        r"(?P<model__converters>Float8) (?:training|tensorwise scaled training) active"
        r"(?: with recipe (?P<float8__recipe_name>\w+))?",
        r"Applied (?:Float8 tensorwise )?(?P<parallelism__enable_async_tensor_parallel>Async) Tensor",
        r"Applied CPU (?P<training__enable_cpu_offload>Offloading)",
        r"Using pipeline schedule (?P<parallelism__pipeline_parallel_schedule>\w+)",
        r" with (?P<parallelism__num_pp_microbatches>\d+) microbatches and (?P<stages>\d+) stages",
    ),
}
_DOTTED = re.compile(r"\b(\w+) \.{2,} (.*)")


def read_header(text: str, path: Path, sources: Sources) -> None:
    for command in re.findall(r"cmd = (.*)", text)[-1:] or re.findall(r"\+ ((?:torchrun|deepspeed) .*)", text)[-1:]:
        sources.add_script(command, path)
    for dialect, patterns in _STATEMENTS.items():
        for found in (found for pattern in patterns for found in re.finditer(pattern, text)):
            stated = {key.replace("__", "."): one.replace(",", "") for key, one in found.groupdict().items() if one}
            sources.options[dialect].add(stated, path)
    is_megatron = "-- arguments --" in text or "num_layers .." in text
    for line in text.split("\n"):
        if " .." in line and (option := _DOTTED.search(line[:1000])):
            dialect = "deepspeed" if "config.py" in line else "megatron"
            if dialect == "deepspeed" or is_megatron:
                sources.options[dialect].add({option[1]: option[2].strip()}, path)
    for block in re.findall(r"(?:Arguments|Config)\(\n(.{0,20000}?)\n(?:\S+ ?)?\)", text, re.DOTALL)[-1:]:
        if "per_device_train_batch_size" in block:
            sources.add_mapping(dict(re.findall(r"(\w+)=(.*),$", block, re.MULTILINE)), path, "trainer")
    for found in list(re.finditer(r"(json = |Running with (?:args|configs): )\{", text))[-4:]:
        dialect = "deepspeed" if found[1] == "json = " else "torchtitan"
        if dumped := _mapping_at(text, found.end() - 1):
            sources.add_mapping(dumped, path, dialect)
    if meshes := re.findall(r"device mesh with (.*)", text):
        for mesh in meshes[::-1]:  # with experts, a second mesh parts an axis in two
            axes, sizes = re.findall(r"([a-z_]+)['=]", mesh), re.findall(r"\d+", mesh)
            sources.options["torchtitan"].add({f"mesh.{a}": size for a, size in zip(axes, sizes, strict=False)}, path)


def _mapping_at(text: str, start: int) -> Any:
    """Return the JSON or the Python dictionary that starts here, whose lines may each have a rank's prefix."""
    block = re.sub(r"^(\[\w+\]:| *\d+:)", "", text[start : start + 2_000_000], flags=re.MULTILINE)
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(block)[0]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return dict(ast.literal_eval(block.partition("\n")[0]))
    return None
