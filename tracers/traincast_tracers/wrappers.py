"""The data-parallel wrapper of a model, and its options: DDP, FSDP 1 and 2, ZeRO, DeepSpeed and Megatron.

Libraries are recognised by their classes' names, so none is imported for the tracer's sake.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from traincast_tracers.errors import describe, say_once

_INNER = {
    "DistributedDataParallel": "module",  # torch's and Megatron's
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
    "FullyShardedDataParallel": "module",  # torch's and Megatron's
    "MegatronFSDP": "module",
    "OptimizedModule": "_orig_mod",
}
_MEGATRON_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "MegatronFSDP")
_MEGATRON_STAGES = {"optim": 1, "optim_grads": 2, "optim_grads_params": 3}


@dataclass(frozen=True)
class Wrapper:
    name: str | None = None
    zero_stage: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # keys of the summary
    groups: dict[str, Any] = field(default_factory=dict)  # its process group on each axis
    broadcasts_buffers: bool = False
    syncs: Callable[[], bool] = lambda: True  # whether the backward pass that is about to run exchanges gradients

    @property
    def strategy(self) -> str:
        return "fsdp" if self.zero_stage else "ddp" if self.name else "none"

    def describe(self) -> dict[str, Any]:
        shards = self.groups.get("dp_shard", self.groups.get("dp"))
        return {
            "strategy": self.strategy,
            "wrapper": self.name,
            "zero_stage": self.zero_stage,
            "shard_ranks": shards.size() if self.zero_stage and shards is not None else None,
            "bucket_bytes": None,
            "gradient_as_bucket_view": False,
        } | self.options


def is_a(value: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def is_fsdp(module: Module) -> bool:
    return is_a(module, "FSDPModule") or _is_fsdp1(module)


def _is_fsdp1(module: Module) -> bool:
    """Megatron has a class of the same name."""
    return is_a(module, "FullyShardedDataParallel") and "ddp_config" not in vars(module)


def unwrapped(module: Module, *, keep_fsdp: bool = False) -> Module:
    inner = next((_INNER[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _INNER), None)
    if inner is None or not hasattr(module, inner) or (keep_fsdp and is_fsdp(module)):
        return module
    return unwrapped(getattr(module, inner), keep_fsdp=keep_fsdp)


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def fsdp2_units(modules: Sequence[Module]) -> list[Any]:
    """Return the parameter groups of `fully_shard`, the outermost first."""
    states: list[Any] = [module._get_fsdp_state() for module in modules if is_a(module, "FSDPModule")]  # type: ignore[operator]
    units = [getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states]
    return [unit for own in units for unit in own if unit is not None]


def wrapper_of(modules: Sequence[Module], optimizers: Collection[Any] = ()) -> Wrapper:
    """`modules` are all of the model's, the outermost first."""
    try:
        return _recognised(modules, optimizers)
    except AttributeError as error:
        say_once(f"warning: the job's strategy is not recorded ({describe(error)})")
        return Wrapper()


def _recognised(modules: Sequence[Module], optimizers: Collection[Any]) -> Wrapper:
    for module in modules:
        if is_a(module, "DeepSpeedEngine"):
            return _deepspeed(module)
        if _is_fsdp1(module):
            return _fsdp1(module)
        if is_a(module, "FSDPModule") and (units := fsdp2_units(modules)):
            return _fsdp2(units)
        if isinstance(module, DistributedDataParallel):
            return _ddp("ddp", module, optimizers)
        if is_a(module, *_MEGATRON_WRAPPERS) and hasattr(module, "ddp_config"):
            return _megatron(module)
        if is_a(module, "DDP") and (inner := _replicated(module)) is not None:
            return _ddp("replicate", inner, optimizers)
    return Wrapper(broadcasts_buffers=True)  # as DDP would


def _replicated(module: Module) -> Any:
    from torch.distributed._composable.replicate import replicate

    return getattr(replicate.state(module), "_ddp", None)


def _ddp(name: str, ddp: Any, optimizers: Collection[Any]) -> Wrapper:
    default_buckets = getattr(ddp, "bucket_bytes_cap_default", ddp.bucket_bytes_cap == 25 * 2**20)
    options = {
        "bucket_bytes": None if default_buckets else max(1, ddp.bucket_bytes_cap),
        "gradient_as_bucket_view": bool(ddp.gradient_as_bucket_view),
        "find_unused_parameters": bool(ddp.find_unused_parameters),
    }
    sharded = any(is_a(optimizer, "ZeroRedundancyOptimizer") for optimizer in optimizers)
    return Wrapper(
        "zero-redundancy" if sharded else name,
        1 if sharded else None,
        options,
        {"dp": ddp.process_group},
        bool(vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers"))),
        lambda: bool(ddp.require_forward_param_sync),  # set by each forward pass outside no_sync()
    )


def _types(parameters: torch.dtype | None, gradients: torch.dtype | None) -> dict[str, Any]:
    return {"param_dtype": dtype_name(parameters), "reduce_dtype": dtype_name(gradients or parameters)}


def _fsdp1(root: Any) -> Wrapper:
    kind = root.sharding_strategy.name
    stage = None if kind == "NO_SHARD" else 3 if kind in ("FULL_SHARD", "HYBRID_SHARD") else 2
    options = _types(root.mixed_precision.param_dtype, root.mixed_precision.reduce_dtype)
    options["reshard_after_forward"] = None if stage is None else stage == 3
    groups = {"dp": root.process_group}
    if "HYBRID" in kind:
        groups = {"dp_shard": root.process_group, "dp_replicate": root._inter_node_pg}
    return Wrapper("fsdp1", stage, options, groups, syncs=lambda: bool(root._sync_gradients))


def _fsdp2(units: list[Any]) -> Wrapper:
    unit = units[len(units) // 2]  # a typical layer: the outermost unit, and often the last, stay gathered
    groups = {axis: getattr(unit.mesh_info, f"{axis[3:]}_process_group", None) for axis in ("dp_shard", "dp_replicate")}
    groups = {axis: group for axis, group in groups.items() if group is not None}
    reshards = unit.post_forward_mesh_info is not None
    stage = None if "dp_shard" not in groups else 3 if reshards else 2
    options = _types(unit.mp_policy.param_dtype, unit.mp_policy.reduce_dtype)
    options["reshard_after_forward"] = None if stage is None else reshards
    if len(groups) == 1:
        groups = {"dp": groups.popitem()[1]}
    return Wrapper("fsdp2", stage, options, groups, syncs=lambda: bool(unit.reduce_grads))


def _deepspeed(engine: Any) -> Wrapper:
    stage = int(engine.zero_optimization_stage())
    return Wrapper(
        "deepspeed",
        stage or None,
        {"reduce_dtype": dtype_name(engine.communication_data_type)},
        {"dp": engine.data_parallel_group},
        syncs=lambda: stage >= 2 or bool(engine.is_gradient_accumulation_boundary()),
    )


def _megatron(ddp: Any) -> Wrapper:
    config = ddp.ddp_config
    options = {"reduce_dtype": "float32" if config.grad_reduce_in_fp32 else None, "gradient_as_bucket_view": True}
    groups = {"dp": group} if (group := getattr(ddp, "dp_cp_group", None)) is not None else {}
    stage = 1 if config.use_distributed_optimizer else None
    if not is_a(ddp, "DistributedDataParallel"):
        index = getattr(ddp, "megatron_fsdp_dist_index", None)
        groups = {"dp": index.get_dp_group()} if index else {}
        stage = _MEGATRON_STAGES.get(config.data_parallel_sharding_strategy)
    return Wrapper("megatron", stage, options, groups, syncs=lambda: (stage or 0) > 1)
