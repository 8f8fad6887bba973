"""From the settings that were given to a JobConfig, in which none is left open. Nothing downstream derives a default.

A value is the first of: the one given, the workload's own, the framework's, and the general default or a rule.
"""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

from traincast.config.choices import SCHEDULE_RULES
from traincast.config.frameworks import FRAMEWORKS, Defaults, Framework
from traincast.config.settings import ABOUT, MAX_MICROBATCHES, Settings, checked
from traincast.errors import InputError
from traincast.units import MIB, counted

Origin = Literal["given", "workload", "framework", "assumed"]

PIPELINE_ROUNDS = 4  # micro-batches for each stage, where nothing gives their number: GPipe's advice
DILOCO_STEPS = 500  # between averagings (Douillard et al., 2023)
# The libraries' defaults until each year. NCCL had only rings before 2.4, and Horovod's changed in 0.21.
EARLIER_LIBRARIES: dict[int, Defaults] = {
    2019: {"algorithm": "ring"},
    2021: {"cycle_time": "5 ms", "fusion_threshold": 64 * MIB},
}


@dataclass(frozen=True)
class WorkloadFacts:
    """What resolving must know of a workload."""

    defaults: Settings = field(default_factory=Settings)  # as it was traced, or as is usual for the model
    split: int = 1  # GPUs that one replica already takes in its trace
    has_shape: bool = False  # it is a transformer whose operations are counted from its shape


class JobConfig(Settings):
    """A job's settings, resolved. What is still None is off, or stays as the workload recorded it."""

    @cached_property
    def origins(self) -> dict[str, Origin]:
        """Where each value comes from. `resolve` fills this in."""
        return dict.fromkeys(ABOUT, "assumed")

    @property
    def trainer(self) -> Framework:
        return FRAMEWORKS[self.framework].release(self.year)

    @property
    def weights(self) -> Literal["autocast", "sharded", "master"]:
        """How 16-bit products get their weights. FSDP's mixed precision takes the place of autocast's casts."""
        gathers = self.strategy == "fsdp" and self.zero_stage > 1
        return "sharded" if gathers and self.trainer.weights == "autocast" else self.trainer.weights

    @property
    def sharded_stage(self) -> int:
        """The stage of ZeRO, or zero where nothing is sharded."""
        return self.zero_stage if self.strategy == "fsdp" else 0

    @property
    def splits_backward(self) -> bool:
        return SCHEDULE_RULES[self.schedule].splits_backward

    @cached_property
    def for_operations(self) -> "JobConfig":
        """The same with only what a transformer's operations depend on, so that layouts can share them."""
        kept = {key: value for key, value in self.stated.items() if ABOUT[key].operations or key in _ALSO_OPERATIONS}
        kept |= {"pp": min(2, self.pp), "accumulation": min(2, self.accumulation)}
        kept |= {"strategy": "fsdp"} if self.weights == "sharded" else {}
        return JobConfig.of_checked(kept | {"schedule": "zb-1p" if self.splits_backward else "1f1b"})


_ALSO_OPERATIONS = ("framework", "year", "batch", "precision", "image_size", "reduce_bits")


@lru_cache(maxsize=4096)
def resolve(given: Settings, workload: WorkloadFacts, devices: int) -> JobConfig:
    """Return the job's configuration on so many devices.

    Raises InputError if settings contradict one another, or the global batch cannot be shared out.
    """
    own = {key: value for key, value in given.stated.items() if (key, value) != ("attention", "flash")}
    framework = FRAMEWORKS[(workload.defaults.stated | own).get("framework", "pytorch")].release(given.year)
    layers: dict[Origin, dict[str, Any]] = {
        "framework": dict(_framework_defaults(framework, given.year)),
        "workload": workload.defaults.stated,
        "given": own,
    }
    if own.get("strategy") == "fsdp" and "framework" not in own:  # asked for by that name, it shards everything
        layers["framework"].pop("zero_stage", None)
    values = {key: value for layer in layers.values() for key, value in layer.items()}
    values |= _islands(layers)
    stated = Settings.of_checked(values)
    values |= _pipeline(stated, framework) | _sharding(stated, given, framework)
    values |= _passes(stated, given, workload, framework, devices)
    values |= _kernels(stated, given)
    values.setdefault("expert_tp", 1 if stated.ep > 1 else stated.tp)
    values.setdefault("partitioned", stated.strategy == "byteps")
    config = JobConfig.of_checked(values)
    config.origins.update({key: origin for origin, layer in layers.items() for key in layer})
    return config


def _framework_defaults(framework: Framework, year: int | None) -> dict[str, Any]:
    earlier = [defaults for until, defaults in EARLIER_LIBRARIES.items() if year and year < until]
    return checked({key: value for one in (*earlier, framework.defaults) for key, value in one.items()}).stated


def _islands(layers: dict[Origin, dict[str, Any]]) -> dict[str, Any]:
    """Under local SGD, `strategy` becomes the one inside an island. Only then does `sync_every` stay set."""
    given, usual = layers["given"], layers["framework"] | layers["workload"]
    if given.get("strategy") != "local-sgd":
        return {"sync_every": None} if "sync_every" in given else {}
    shards = usual.get("strategy") == "fsdp" or given.keys() & {"zero_stage", "shard_nodes", "shard_gpus"}
    return {"strategy": "fsdp" if shards else "ddp", "sync_every": given.get("sync_every", DILOCO_STEPS)}


def _pipeline(stated: Settings, framework: Framework) -> dict[str, Any]:
    if stated.pp == 1:
        return {"schedule": "1f1b", "virtual_stages": 1}
    name = stated.stated.get("schedule", "interleaved" if stated.virtual_stages > 1 else "1f1b")
    rule = SCHEDULE_RULES[name]
    virtual = stated.stated.get("virtual_stages", rule.virtual_stages)
    if virtual != rule.virtual_stages and not rule.any_virtual_stages:
        raise InputError(f"virtual_stages: {name} has {rule.virtual_stages}; interleaved takes any number")
    overlaps = stated.stated.get("pp_overlap", framework.overlaps_plain_sends or name != "1f1b")
    return {"schedule": name, "virtual_stages": virtual, "pp_overlap": overlaps}


def _kernels(stated: Settings, given: Settings) -> dict[str, Any]:
    """Whoever compiles a model also fuses its optimiser. No framework captures a graph by default where it cannot."""
    can_capture = stated.ep == stated.pp == 1 and stated.offload == "none"
    return {
        "fused_optimizer": given.stated.get("fused_optimizer", stated.fused_optimizer or stated.compiled),
        "cuda_graphs": given.stated.get("cuda_graphs", stated.cuda_graphs and can_capture),
    }


def _sharding(stated: Settings, given: Settings, framework: Framework) -> dict[str, Any]:
    if given.shard_nodes and given.shard_gpus:
        raise InputError("shard_gpus: give this or shard_nodes, not both")
    later_stage = stated.zero_stage > 1
    whole_weights = stated.strategy != "fsdp" or stated.zero_stage < 3
    return {
        "overlap": stated.stated.get("overlap", not (framework.deepspeed and whole_weights)),
        "gather_each_pass": stated.gather_each_pass and (stated.pp == 1 or given.gather_each_pass),
        "reduce_each_pass": stated.stated.get("reduce_each_pass", later_stage and stated.pp == 1),
        "gather_in_forward": stated.stated.get("gather_in_forward", later_stage),
    }


def _passes(
    stated: Settings, given: Settings, workload: WorkloadFacts, framework: Framework, devices: int
) -> dict[str, Any]:
    """Return the micro-batch and the number of them, where they follow from other settings."""
    count = given.stated.get("accumulation")
    if not stated.global_batch:
        return {"accumulation": PIPELINE_ROUNDS * stated.pp} if stated.pp > 1 and not count else {}
    replica = (stated.tp * stated.cp if workload.has_shape else workload.split) * stated.pp
    if devices % replica:
        raise InputError(f"tp x cp x pp is {replica:,}, which must divide the {counted(devices, 'GPU')}")
    one_by_one = not count and (stated.pp > 1 or not framework.general)
    replicas, batch, usual = devices // replica, given.batch or (1 if one_by_one else None), stated.accumulation
    parts = replicas * (batch or usual)
    if stated.global_batch % parts:
        each = f" of {usual:,} micro-batches each" if usual > 1 else ""
        among = counted(replicas, "replica") + (f" in micro-batches of {batch}" if batch else each)
        raise InputError(f"global_batch: {stated.global_batch:,} samples cannot be divided among {among}")
    share = stated.global_batch // parts
    if not batch:
        return {"batch": share}
    if count not in (None, share):
        raise InputError(f"accumulation: batch and global_batch make it {share:,}, not {count:,}; leave one out")
    if share > MAX_MICROBATCHES:
        raise InputError(f"global_batch: {share:,} micro-batches pass the limit of {MAX_MICROBATCHES:,}")
    return {"batch": batch, "accumulation": share}
