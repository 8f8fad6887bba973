"""A user's own files, told apart by their content, as one job and the run that they record."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, floor, prod
from pathlib import Path
from statistics import median
from typing import Any

from traincast.config.frameworks import FRAMEWORKS
from traincast.config.settings import ABOUT, Settings
from traincast.errors import InputError
from traincast.files.output import MARKED_BYTES, start_of
from traincast.launch.read.files import MAX_CONFIGURATION_BYTES, Sources
from traincast.launch.read.options import UsersJob
from traincast.launch.read.trainer import TRAINERS
from traincast.models.counts import parameter_count
from traincast.models.hugging_face import is_config
from traincast.models.named import NAMED
from traincast.runs.log_header import read_header
from traincast.runs.log_steps import LoggedRun, LoggedStep, Series, read_log
from traincast.runs.trainer_output import output_files, read_state, timed_entries
from traincast.strategies.job import Job
from traincast.units import counted

NOT_KNOWN = (
    "not a training log, a launch script or a configuration that traincast knows. It reads those of Megatron, "
    "torchtitan, DeepSpeed, Accelerate, Trainer, TRL, LLaMA-Factory and axolotl"
)
# How a trace, a workload, a table or a DLBS log starts; and words that a script, a configuration or a log holds.
_OTHER_KINDS = re.compile(r'\A\W*[\[{]\s*["{]|__exp\.\w+__=|\A[\s\S]{0,200}[\0-\x08]|\A\W*([\w ]*[,;\t]){3}')
_SIGNS = re.compile(
    r"\A#!|torchrun|deepspeed|torchtitan|num[-_]layers|per iteration|_timing|[tw]ps: |SamplesPerSec|s/it|it/s|_degree"
    r"|model_name_or_path|base_model|distributed_type|train_runtime|seq_len"
)
_LOG_LINE = re.compile(r"-- arguments --|\bINFO - |\[INFO[]|]")
_SUMMARY = re.compile(r"(train_(?:runtime|samples_per_second|steps_per_second))['\"]? *[:=] *'?([\d.e+]+)(?![\d.:])")
_TRAINERS_OWN = re.compile(r'"(log_history|best_metric|best_global_step|current_steps)"')
# A flag, and the files' settings that would contradict it.
_REPLACES = {
    "global_batch": ("accumulation",), "accumulation": ("global_batch",), "shard_gpus": ("shard_nodes",),
    "shard_nodes": ("shard_gpus",), "schedule": ("virtual_stages",), "virtual_stages": ("schedule",),
}  # fmt: skip
WHOLE_WITHIN = 0.06  # an inferred count is believed if it is this near to a whole one


@dataclass(frozen=True)
class JobFiles:
    name: str  # of the last file that the user gave
    job: UsersJob
    sources: Sources
    run: LoggedRun | None  # of the last file that times one

    @property
    def series(self) -> Series:
        assert self.run
        assert self.run.timed
        return self.run.timed[1]

    def seconds(self, steps: Iterable[LoggedStep], job: Job) -> list[float]:
        """Return how long logged steps took. A rate needs the job's batch."""
        unit, tokens = self.series.unit, job.workload.model.sequence if job.workload.model else 1
        work = (job.samples or 1) * (1 if unit == "samples" else tokens / job.ranks)
        return [step.value if unit == "seconds" else work / step.value for step in steps]

    def step_s(self, job: Job) -> float:
        """Return the median step, without warm-up, evaluation and checkpoints."""
        return median(self.seconds(self.series.steady, job))

    def settings_under(self, given: Mapping[str, Any], node_devices: int) -> dict[str, Any]:
        """Return the files' settings that flags leave standing, with the size on nodes of so many devices.

        Raises InputError if an essential one is missing.
        """
        for key, cause in self.job.missing.items():
            if key != "model" and key not in given:
                raise InputError(f"{self.name}: {cause}; give it with --{key.replace('_', '-')}")
        own = {key: value for key, value in self.job.settings.items() if key not in given}
        for flag, replaced in _REPLACES.items():
            own = {key: value for key, value in own.items() if flag not in given or key not in replaced}
        if "accumulation" in own and "batch" in own | dict(given) and "global_batch" in own:
            # On more GPUs, Trainer keeps each one's batch, and Megatron the global one.
            each = self.job.settings.get("batch", 0) * own["accumulation"]
            grows = own.get("framework") in TRAINERS and each * (self.job.gpus or 0) == own["global_batch"]
            del own["global_batch" if grows else "accumulation"]
        if gpus := self.job.gpus:
            most = min(node_devices, given.get("devices_per_node") or self.job.gpus_per_node or gpus)
            per_node = max(count for count in range(1, most + 1) if gpus % count == 0)
            own |= {"nodes": gpus // per_node} | ({"devices_per_node": per_node} if per_node < node_devices else {})
        stated = Settings.of_checked(own | dict(given))
        needed = {key: ABOUT[key].needs for key in own}
        # What a setting needs may be left to the framework, or to a sweep.
        open_ = ({"strategy"} - stated.model_fields_set) | {key for key, value in given.items() if value is None}
        return {
            key: one
            for key, one in own.items()
            if key not in given and (needed[key] in open_ or ABOUT[key].applies(stated))
        }


def is_job_file(path: Path) -> bool:
    """Tell a script, a log or an output folder from what else may be a workload or a table of measured runs."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            return bool(output_files(path))
        if (start := start_of(path)).startswith("\ufffd\ufffd"):  # UTF-16
            start = start.replace("\0", "")
        if _TRAINERS_OWN.search(start) or re.search(
            r'"(zero_optimization|parallelism|train_(micro_batch\w+|runtime))"', start
        ):
            return not re.search('"traceEvents"|"format"', start)
        is_long = len(start) > MARKED_BYTES / 4  # a log's first step may come after pages of warnings
        return bool(is_long or _SIGNS.search(start)) and not _OTHER_KINDS.search(start) and not _is_trace(path)
    return False


def _is_trace(path: Path) -> bool:
    from traincast.traces.read import FORMATS  # the readers' libraries load only when they are needed
    from traincast.traces.source import read_head

    return any(known.recognise(read_head(path)) for known in FORMATS.values())


def read_job(paths: Sequence[Path]) -> JobFiles:
    """Return the job that the files describe; a later one wins. Raises InputError for one that tells of no job."""
    sources, run, model = Sources(), None, None
    for given in paths:
        if not given.exists():
            raise InputError(f"{given}: no such file or folder")
        files = output_files(given) if given.is_dir() else [given]
        holders = [given, *(file.parent for file in files)] if given.is_dir() else [] if is_job_file(given) else [given]
        config = next(filter(is_config, holders), None)
        model = str(config.absolute()) if config else model
        sources.files += [config] if config else []
        if not files and not config:
            raise InputError(f"{given}: this folder has no trainer_state.json; name the log itself")
        for path in files if given.is_dir() or not config else ():
            found = _read(path, sources, required=path == given)
            run = found if found and (found.timed or not run) else run
    timed = run.timed if run else None
    for dialect in ("torchtitan", "deepspeed", "trainer"):
        if timed and timed[0] == dialect:  # its step lines alone name the framework
            sources.options[dialect].add({"logged": True}, paths[-1])
    job = sources.job()
    job.model = model or job.model or _model_of_size(sources.options["launcher"].count("parameters"))
    if run and timed:
        _infer_batch(job, sources, run)
    return JobFiles(str(paths[-1]), job, sources, run if timed else None)


def _model_of_size(parameters: int | None) -> str | None:
    """Return the built-in model with exactly so many parameters."""
    return next(
        (name for name, one in NAMED.items() if parameters and parameter_count(one.architecture) == parameters), None
    )


def _read(path: Path, sources: Sources, *, required: bool) -> LoggedRun | None:
    if not path.is_file():
        raise InputError(f"{path}: not a plain file")
    if _TRAINERS_OWN.search(start_of(path)[:4096]) and start_of(path).lstrip("\ufeff \n").startswith("{"):
        sources.files.append(path)
        return read_state(path, sources)
    run, before = read_log(path), sum(len(options.values) for options in sources.options.values())
    summary: dict[str, Any] = dict(_SUMMARY.findall(run.ending))
    is_log = run.timed or summary or path.suffix == ".md" or _LOG_LINE.search(run.header)
    if not is_log and path.stat().st_size <= MAX_CONFIGURATION_BYTES and sources.add_file(path):
        return None
    if path not in sources.files:
        sources.files.append(path)
    read_header(run.header, path, sources)
    if summary:
        mean = timed_entries([summary | {"step": sources.options["launcher"].count("steps")}], path, sources)
        run.series = run.series or mean.series
    if required and not run.timed and before == sum(len(options.values) for options in sources.options.values()):
        raise InputError(f"{path}: {NOT_KNOWN}")
    return run


def _infer_batch(job: UsersJob, sources: Sources, run: LoggedRun) -> None:
    """Fill in what the files leave out of: samples in a step = replicas x micro-batch x accumulation."""
    assert run.timed
    (kind, series), settings, trainer = run.timed, job.settings, sources.options["trainer"]
    job.settings.setdefault("framework", "nemo" if kind == "nemo" else "megatron")
    if (today := FRAMEWORKS[settings["framework"]]).release(series.year) is not today:
        job.set(year=series.year)
    if logged := series.steps[-1].global_batch:
        job.set(global_batch=logged)
        job.missing.pop("global_batch", None)
    samples = trainer.number("samples_per_step")
    if series.unit == "samples" and series.clock_s:
        samples = series.clock_s * median(step.value for step in series.steady)
    each = settings.get("batch", 0) * settings.get("accumulation", 1)
    if samples and "global_batch" not in settings and not (job.gpus and "accumulation" in settings):
        unit = (each or 1) * (job.gpus or 1)
        if count := whole_number(samples / unit):
            job.set(global_batch=count * unit)
            job.assumed.append(f"The rate and the time of the steps imply a global batch of {count * unit:,}.")
    whole = settings.get("global_batch")
    if not job.gpus and whole and each and whole % each == 0 and ("accumulation" in settings or whole == each):
        job.gpus = whole // each * prod(settings.get(axis, 1) for axis in ("tp", "cp", "pp"))
        job.assumed.append(f"The batches imply {counted(job.gpus, 'GPU')}; --nodes gives another size.")


def whole_number(count: float) -> int | None:
    """Return the roundest whole number that an inferred count is near to, if there is one."""
    near = range(max(1, ceil(count * (1 - WHOLE_WITHIN))), floor(count * (1 + WHOLE_WITHIN / 2)) + 1)
    return max(near[:100_000], key=lambda whole: (whole & -whole, -abs(whole - count)), default=None)
