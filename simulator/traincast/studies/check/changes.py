"""Small changes to a job that its framework can run, that fit, and that keep its global batch."""

from collections.abc import Iterator
from dataclasses import dataclass

from traincast.config.settings import ABOUT
from traincast.errors import InputError
from traincast.launch.read.trainer import TRAINERS
from traincast.predict.case import Case
from traincast.predict.runnable import rules_broken_by
from traincast.strategies.build import memory_of
from traincast.studies.check.causes import step_of

LEAST_GAIN = 0.02  # a smaller one is within the model's error
MOST_CHANGES = 3

Choices = dict[str, object]


@dataclass(frozen=True)
class Improvement:
    settings: Choices
    gain: float  # in throughput: 0.1 is a tenth more
    case: Case


def _neighbours(case: Case) -> Iterator[list[Choices]]:
    """Yield, for each thing that could change, its alternatives."""
    job, per_node = case.config, case.devices // case.settings.nodes
    is_megatron = job.framework.startswith(("megatron", "nemo"))
    yield [{"batch": (job.batch or 1) * times} for times in (2, 4)]
    if not case.architecture:
        return
    yield [{"overlap": True} | ({"gather_in_forward": True} if is_megatron and job.strategy == "fsdp" else {})]
    less: list[Choices] = [{"recompute": "none"}]
    if job.recompute == "full":
        less += [{"recompute": "selective"}, {"recompute_share": job.recompute_share / 2}]
    yield less
    yield [{"attention": "flash-2"}] if job.attention == "standard" else []
    yield [{"offload": less} for less in ("none", "optimizer")] if job.offload != "none" else []
    yield [{"precision": "bf16"}] if job.precision in ("fp32", "tf32") else []
    if job.strategy == "fsdp" and job.zero_stage > 1:
        hybrid: list[Choices] = [{"shard_gpus": per_node}] if case.settings.nodes > 1 else []
        yield [{"zero_stage": job.zero_stage - 1}, *hybrid]
    elif is_megatron:
        yield [{"strategy": "fsdp", "zero_stage": 1}]
    if job.framework in TRAINERS:
        yield [{"loss": "fused", "fused_kernels": True}]
    elif not is_megatron:
        yield [{"compiled": True}]
    if job.tp > 1:
        yield [{"sequence_parallel": True} | ({"tp_overlap": True} if job.framework != "megatron-legacy" else {})]
        yield [{"tp": job.tp // 2}]
    if job.pp > 1:
        flat: Choices = {"virtual_stages": 1, "schedule": "1f1b"} if job.virtual_stages > 1 else {}
        deeper: Choices = {"virtual_stages": 2 * job.virtual_stages, "schedule": "interleaved"}
        yield [deeper, *({"pp": stages} | flat for stages in {1, job.pp // 2})]
    if job.ep > 1:
        yield [{"ep_dispatch": "all-to-all" if job.ep_dispatch == "all-gather" else "deepep"}]


def best_changes(case: Case, step_s: float, measured_bytes: float | None) -> list[Improvement]:
    """Return the few that gain most, and before them their sum, where that gains more again.

    Where the run took more memory than was expected, each change is taken to need as much more.
    """
    job = case.job()
    present = case.changed(global_batch=job.samples, batch=job.workload.batch, accumulation=None)
    device, broken = case.device(job), set(rules_broken_by(case))
    extra_bytes = max(0.0, (measured_bytes or 0.0) - memory_of(job).total)
    now_bytes = memory_of(job).high + extra_bytes  # the run shows that so much fits

    def tried(choices: Choices) -> Improvement | None:
        if all(getattr(present.config, key) == value for key, value in choices.items()):
            return None
        other = present.changed(**choices)
        try:
            if set(rules_broken_by(other)) - broken:
                return None
            if device and memory_of(other.job()).high + extra_bytes > max(device.memory_bytes, now_bytes):
                return None
            new = {key: one for key, one in choices.items() if getattr(present.config, key) != one}
            new = {key: one for key, one in new.items() if ABOUT[key].applies(other.config)}
            return Improvement(new, step_s / step_of(other) - 1, other)
        except InputError:
            return None

    bests = (
        max(filter(None, map(tried, group)), key=lambda one: one.gain, default=None) for group in _neighbours(case)
    )
    found = sorted((one for one in bests if one and one.gain >= LEAST_GAIN), key=lambda one: -one.gain)[:MOST_CHANGES]
    together = found[0] if found else None
    for change in found[1:]:
        assert together
        if (both := tried(together.settings | change.settings)) and both.gain >= together.gain + LEAST_GAIN:
            together = both
    return found if not together or together is found[0] else [together, *found]
