"""What a row says of its job, as settings. Every table of runs is read here, so a row is the request that it states.

A column that is named after a setting is that setting. The few that sources write in their own words are matched by
pattern, and `sync`, `comm_library`, `zero` and `fusion_mib` stand for several settings.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from traincast.config.frameworks import FRAMEWORKS
from traincast.runs.cells import YES_NO, Cells
from traincast.runs.hardware import shape_of, stated_hardware
from traincast.units import MIB

# Each maps the words that a cell may hold, most telling first, to what they mean.
WORDS: dict[str, Mapping[str, Any]] = {
    "framework": {framework.spellings: name for name, framework in FRAMEWORKS.items()},
    "precision": {
        "(mx)?fp8|float8": "fp8",
        "bf16|bfloat ?(16)?": "bf16",
        "tf32": "tf32",
        "(fp|float)?16|amp|mixed|half": "fp16",
        "(fp|float)?32|single|float": "fp32",
    },
    "attention": {
        "standard|eager|math|naive": "standard",
        "flash ?(att(entio)?n ?)?v?2|fa ?2|xformers|efficient": "flash-2",
        "flash ?(att(entio)?n ?)?v?[34]|fa ?[34]": "flash-3",
        "cudnn|transformer ?engine|te": "cudnn",
        "triton": "triton",
        r"flash\w*|fused|sdpa|flex\w*": "flash",
    },
    "schedule": {
        "zb ?v": "zb-v",
        "zb ?(2p|h2)": "zb-2p",
        "zb ?(1p|h1)|zero bubble": "zb-1p",
        "interleaved(1f1b)?": "interleaved",
        "1f1b": "1f1b",
        "gpipe|afab": "gpipe",
    },
    "recompute": {"selective": "selective", "full|yes|true|partial|block|uniform": "full", "none|no|false": "none"},
    "cp_method": {"all ?(to|2) ?all|a2a|ulysses": "all-to-all", "ring|p2p": "ring"},
    "data": {"synthetic|synth|fake|dummy|random": "synthetic", "real": "real"},
    "server_placement": {"co ?located": "colocated", "dedicated": "dedicated", "host|cpu": "host"},
    "loss": {"fused|liger|cut|cce|flce": "fused", "chunk(ed|s|ing)?|tiled": "chunked", "plain|standard|full": "plain"},
    "offload": {
        r"param\w*|weights?|all|both|infinity": "parameters",
        r"optim\w*|opt|adam": "optimizer",
        r"activation\w*": "activations",
        "none|no|false|off": "none",
    },
    "state_precision": {r"(fp|float) ?32|mixed|master|amp|single": "fp32", r"(bf|fp|b?float) ?16|pure|half": "bf16"},
    "lora_targets": {r"all|linear|mlp|ffn|(gate|up|down)( ?proj)?": "all", r"attention|attn|q?k?vo?|q": "attention"},
    "frozen_precision": {
        "nf ?4|qlora|fp4": "nf4",
        r"int ?4|4 ?bit|gptq|awq|hqq|mxfp4": "int4",
        "int ?8|8 ?bit|fp8": "int8",
    },
    "ep_dispatch": {
        "deep ?ep|hybrid ?ep|flex": "deepep",
        "all ?gather": "all-gather",
        "all ?(to|2) ?all(v|seq)?|a2a": "all-to-all",
    },
    "routing": {
        r"real|learned|natural|dropless|(im|un)balanced": "real",
        r"balanced?|forced?|uniform|even|random": "balanced",
    },
    "fp8_scaling": {
        r"(row|channel|token)\w*": "row",
        r"(sub ?)?(block|tile)\w*|mx\w*": "block",
        r"tensor\w*|delayed|current": "tensor",
    },
    "reduce_bits": {r"(fp|float)?32": 32, r"(bf|fp|b?float)?16": 16},
    "optimizer": {
        r"(adamw?|lion)? ?8 ?bit": "adamw-8bit",
        "adafactor": "adafactor",
        "muon": "muon",
        "sgd|lion": "sgd",  # each keeps one moment
        r"\w*adam\w*|lamb": "adamw",
    },
    **dict.fromkeys(("overlap", "compiled", "sequence_parallel", "tp_overlap", "embedding_slots"), YES_NO),
    **dict.fromkeys(("cuda_graphs", "ep_overlap", "grouped_experts"), YES_NO),
    "fused_kernels": {**YES_NO, "liger|unsloth|apex|fused|triton": True},
}
_STRATEGIES = {
    "local ?sgd|diloco": "local-sgd",
    "byteps": "byteps",
    "horovod|hvd": "horovod",
    r"fsdp\d?|zero ?(stage ?)?[123]|zero(?! ?(stage ?)?0)|deepspeed(?! zero)": "fsdp",
    "ddp|distributed ?data ?parallel|zero ?(stage ?)?0": "ddp",
    "ps|parameter ?servers?|kvstore|grpc": "parameter-server",
    "all ?reduce|mirrored(strategy)?|replicated|ring": "allreduce",
}
_ZERO_STAGES = {rf"(zero|stage) ?{stage}": stage for stage in (1, 2, 3)}
_LIBRARIES = {r"[nr]ccl\d?": "nccl", "gloo": "gloo", r"(intel|open|cray)?mpi(ch)?|mvapich\w*": "mpi"}
_LIBRARIES |= {"horovod|byteps|grpc|kvstore|tf": "nccl", "ideal": "ideal"}  # all but the last use NCCL within a node
_HOROVOD_YEARS = {(0, 16): 2018, (0, 21): 2020}  # of the releases before each


def stated_keys(cells: Cells, also: Iterable[str] = ()) -> dict[str, Any]:
    """Return the settings and topology keys that a row states. A cell of unknown words stays unread.

    `also` names further keys that a column may be. Raises InputError.
    """
    nodes, per_node = shape_of(cells)
    values = {key: cells.meaning(key, words) for key, words in WORDS.items()}
    values["batch"] = cells.count("batch_per_gpu") or cells.count("micro_batch")
    if watts := re.fullmatch(r"(\d{2,4}) ?w(atts?)?", cells.words("power_limit_w")):
        cells.read.add("power_limit_w")
        values["power_limit_w"] = int(watts[1])
    values["library"] = cells.meaning("comm_library", _LIBRARIES)
    values |= _synchronisation(cells, values, nodes)
    if (
        values["schedule"] == "1f1b" and (cells.row.optional_count("virtual_stages") or 1) > 1
    ):  # interleaved is 1F1B too
        values["schedule"] = "interleaved"
    stated = {key: value for key, value in values.items() if value is not None} | stated_hardware(cells)
    stated |= cells.settings(also, but=(*WORDS, "gpu", "network", "sync"))
    return stated | {"nodes": nodes, "devices_per_node": per_node}


def _synchronisation(cells: Cells, stated: Mapping[str, Any], nodes: int) -> dict[str, Any]:
    strategy = cells.meaning("sync", _STRATEGIES) or cells.meaning("comm_library", _STRATEGIES)
    values: dict[str, Any] = {"strategy": strategy, "servers": cells.count("servers", zero=True) or None}
    if strategy == "allreduce":  # a framework's own; tf.distribute's packs all gradients, and so waits for the last
        values |= {"strategy": "ddp", "broadcast_buffers": False}
        if stated["overlap"] is None and cells.meaning("comm_library", {"mirrored(strategy)?": True}):
            values["overlap"] = False
    elif strategy == "byteps" and nodes == 1:  # a lone BytePS worker reduces with NCCL
        values["strategy"] = "horovod"
    elif strategy == "fsdp":
        values["zero_stage"] = cells.meaning("sync", _ZERO_STAGES)
    elif strategy in ("parameter-server", "byteps"):
        placement = stated["server_placement"] or (
            "dedicated" if strategy == "byteps" else "colocated"
        )  # as documented
        values["server_placement"] = "colocated" if placement == "host" and nodes > 1 else placement
    if (zero := cells.count("zero", zero=True)) is not None:
        if (stated["framework"], stated["precision"]) == ("megatron-legacy", "bf16") and not zero:
            cells.notes.append("zero: Megatron-DeepSpeed's bf16 optimiser always shards its state; took 1")
            zero = 1
        values["zero_stage"] = zero or None
        if strategy != "local-sgd":  # there, the stage is that of an island
            values["strategy"] = "fsdp" if zero else "ddp"
    if (fusion_mib := cells.number("fusion_mib", zero=True)) is not None:
        usual = FRAMEWORKS[stated["framework"] or "pytorch"].defaults.get("strategy")
        key, least = ("fusion_threshold", 0) if (values["strategy"] or usual) == "horovod" else ("bucket_size", 1)
        values[key] = f"{max(least, round(fusion_mib * MIB))} B"
    if named := re.search(r"horovod v?(\d{1,3}) (\d{1,3})", f"{cells.words('sync')} {cells.words('comm_library')}"):
        version = int(named[1]), int(named[2])
        values["year"] = next((year for before, year in _HOROVOD_YEARS.items() if version < before), None)
    return values
