"""For a job that does not fit in memory: by how much, and which changes would make it fit.

Only changes that its framework can run are offered, the least costly in speed first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from traincast.config.settings import MAX_MICROBATCHES
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.predict.baseline import per_gpu_rate
from traincast.predict.case import Case
from traincast.predict.runnable import rules_broken_by
from traincast.strategies.build import build_program, host_memory_of, host_shortfall, memory_of
from traincast.strategies.job import Job
from traincast.units import counted, format_bytes

FACTORS = (2, 4, 8, 16, 32, 64)
MAX_REMEDIES, MAX_COMBINATIONS = 5, 3
LEAST_COST = 0.005  # of the speed, that is worth a mention

Change = Mapping[str, object]
Ladder = list[Change]  # ever larger changes to one thing


@dataclass(frozen=True)
class Remedy:
    settings: Change
    speed: float  # a GPU's throughput, over that of the job if it had fitted
    is_tight: bool

    def __str__(self) -> str:
        words = [f"{key} {str(value).lower()}" for key, value in self.settings.items() if key != "nodes"]
        if isinstance(nodes := self.settings.get("nodes"), int):
            words.append(counted(nodes, "node"))
        cost = f"{abs(self.speed - 1):.0%} {'faster' if self.speed > 1 else 'slower'}"
        if abs(self.speed - 1) < LEAST_COST:
            cost = "as fast"
        each = " a GPU" if nodes else ""
        listed = " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
        return f"{listed} ({cost}{each}{', but tight' if self.is_tight else ''})"


def shortfall(case: Case) -> str:
    job = case.job()
    device, memory = case.device(job), memory_of(job)
    assert device
    lines = []
    if (over := memory.device - device.memory_bytes) > 0:
        needs = f"{format_bytes(memory.device)} a GPU, {format_bytes(over)} too much"
        near = ", though within the estimate's error" if memory.low <= device.memory_bytes else ""
        lines.append(f"On {counted(job.ranks, 'GPU')} it needs {needs}{near}.")
    if host_over := host_shortfall(job):
        needs = f"{format_bytes(host_memory_of(job))} of each host, {format_bytes(host_over)} too much"
        lines.append(f"Offloading needs {needs}.")
    if found := remedies(case)[:MAX_REMEDIES]:
        lines.append(f"It would fit with {_listed(found)}.")
    elif together := _together(case, job)[:MAX_COMBINATIONS]:
        lines.append(f"No single change makes it fit, but these together do: {_listed(together)}.")
    else:
        lines.append("No single change makes it fit; combine more GPUs, sharding, tp, pp and recompute.")
    if other := _fitting(case, _other_training(case)):
        lines.append(f"If the training itself may change, it would also fit with {_listed(other)}.")
    return " ".join(lines)


def _listed(found: list[Remedy]) -> str:
    return "; or ".join(map(str, found))


def remedies(case: Case) -> list[Remedy]:
    """Return the single changes that make a job fit and leave its training as it is. More nodes come last."""
    job = case.job()
    found = _fitting(case, [*_leaner(case, job), *_splits(case, job)])
    return found + _fitting(case, [_more_nodes(case)] if job.config.strategy == "fsdp" else [])


def _leaner(case: Case, job: Job) -> Iterator[Ladder]:
    """Yield the changes that keep the layout, roughly from the cheapest."""
    config, batch = job.config, job.workload.batch or 1
    if case.architecture:
        yield [{"loss": kind} for kind in ("fused", "chunked")]
        yield [{"attention": "flash"}] if config.attention == "standard" else []
        yield [{"fused_kernels": True}]
        yield [{"fused_optimizer": True}]
    yield [_smaller_passes(case, batch, by) for by in range(2, min(batch, MAX_MICROBATCHES) + 1) if batch % by == 0]
    if config.strategy == "fsdp":
        yield [{"zero_stage": stage} for stage in range(config.zero_stage + 1, 4)]
        yield [{"reduce_each_pass": True}] if config.zero_stage > 1 and config.accumulation > 1 else []
    else:
        yield [{"strategy": "fsdp", "zero_stage": stage} for stage in (1, 2, 3)]
    if case.architecture:
        shares = [{"recompute": "full", "recompute_share": share} for share in (0.25, 0.5, 0.75)]
        whole = {"recompute": "full"} | ({"recompute_share": 1.0} if config.recompute_share < 1 else {})
        yield [{"recompute": "selective"}, *shares, whole]
    if config.offload == "none":
        yield [{"offload": what} for what in ("activations", "optimizer", "parameters")]


def _smaller_passes(case: Case, batch: int, by: int) -> Change:
    """The step keeps its samples. A global batch sets the number of passes by itself."""
    if case.config.global_batch and "accumulation" not in case.settings.stated:
        return {"batch": batch // by}
    return {"batch": batch // by, "accumulation": case.config.accumulation * by}


def _splits(case: Case, job: Job) -> Iterator[Ladder]:
    if model := case.architecture:
        for key in ("tp", "pp", "cp", "ep") if model.experts else ("tp", "pp", "cp"):
            yield [{key: ways} for by in FACTORS if (ways := getattr(job.config, key) * by) <= job.ranks]


def _more_nodes(case: Case) -> Ladder:
    return [{"nodes": case.settings.nodes * by} for by in FACTORS]


def _other_training(case: Case) -> list[Ladder]:
    if not case.architecture:
        return []
    if case.config.lora_rank:
        return [[{"frozen_precision": "nf4"}]]
    return [[{"state_precision": "bf16"}], [{"optimizer": "adamw-8bit"}]]


def _fitting(case: Case, ladders: list[Ladder]) -> list[Remedy]:
    """Return the first change of each ladder that fits, the fastest first."""
    changes = [next((change for change in ladder if _fits(case, change)), None) for ladder in ladders]
    found = [remedy for change in changes if change and (remedy := _priced(case, change))]
    return sorted(found, key=lambda remedy: -remedy.speed)


def _together(case: Case, job: Job) -> list[Remedy]:
    """Make everything as lean as it can be; if that is not enough, offload, split the model or take more nodes."""
    steps: list[Change] = []
    for ladder in _leaner(case, job):
        allowed = [change for change in ladder if _job_with(case, _merged([*steps, change]))]
        steps += allowed[:1] if allowed and "loss" in allowed[0] else allowed[-1:]
    on_gpus = [step for step in steps if "offload" not in step]
    if _fits(case, _merged(on_gpus)):
        return _fitting(case, [[_needed(case, on_gpus)]])
    trials = [steps]
    for ladder in (*_splits(case, job), _more_nodes(case)):
        wider = next((one for one in ladder if _fits(case, _merged([*on_gpus, one]))), None)
        trials += [[*on_gpus, wider]] if wider else []
    return _fitting(case, [[_needed(case, trial)] for trial in trials if _fits(case, _merged(trial))])


def _needed(case: Case, steps: list[Change]) -> Change:
    """Take back each change that the job would fit without, the costliest first."""
    for step in steps[::-1]:
        fewer = [one for one in steps if one is not step]
        steps = fewer if _fits(case, _merged(fewer)) else steps
    return _merged(steps)


def _merged(changes: list[Change]) -> Change:
    return {key: value for change in changes for key, value in change.items()}


def _job_with(case: Case, change: Change) -> Job | None:
    """Return the changed job, unless it cannot be laid out or the change breaks a rule of its framework."""
    other = case.changed(**change)
    try:
        return None if set(rules_broken_by(other)) - set(rules_broken_by(case)) else other.job()
    except InputError:
        return None


def _fits(case: Case, change: Change) -> bool:
    job = _job_with(case, change)
    try:
        return bool(job and case.changed(**change).fits(job))
    except InputError:
        return False


def _priced(case: Case, change: Change) -> Remedy | None:
    other = case.changed(**change)
    try:
        return Remedy(change, _rate(other) / _rate(case), other.is_tight(other.job()))
    except InputError:  # too long a step to simulate
        return None


@lru_cache(maxsize=16)
def _rate(case: Case) -> float:
    job = case.job()
    return per_gpu_rate(job, simulate(build_program(job)).step_s)
