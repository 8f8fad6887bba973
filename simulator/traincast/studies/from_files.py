"""A question about a job that the user's own files describe: their settings, under those of the flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import overridden, to_topology
from traincast.runs.job_files import JobFiles, is_job_file, read_job
from traincast.workloads.load import is_builtin

WHAT_TIMES = (
    "A step is read from Megatron's time per iteration, torchtitan's tps, DeepSpeed's SamplesPerSec, or Trainer's "
    "progress bar or train_runtime"
)


@dataclass(frozen=True)
class Asked:
    workload: tuple[str, ...]
    values: Document
    nodes: int | None = None  # as the files say
    files: JobFiles | None = None
    read: Mapping[str, object] = field(default_factory=dict)  # the values that the files gave
    inferred: tuple[tuple[Mapping[str, object], str], ...] = ()  # other values, and the evidence for them

    def with_inferred(self, settings: Mapping[str, object], evidence: str) -> "Asked":
        values = replace(self.values, data={**self.values.data, **settings})
        read = {key: value for key, value in self.read.items() if key not in settings}
        return replace(self, values=values, read=read, inferred=(*self.inferred, (settings, evidence)))

    @property
    def paths(self) -> list[Path]:
        return self.files.sources.files if self.files else []


def with_files(
    workload: Sequence[str], paths: Sequence[Path], topology: Document, values: Document, log: Path | None = None
) -> Asked:
    """The workload may itself be a script or a log. Raises InputError if something essential is missing."""
    own = [Path(name) for name in workload[:1] if not is_builtin(name) and is_job_file(Path(name))]
    if not own and not paths and not log:
        return Asked(tuple(workload), values)
    files = read_job([*paths, *own, *filter(None, [log])])
    if log and not files.run:
        raise InputError(f"{log}: no timed step was found. {WHAT_TIMES}")
    named = tuple(workload[len(own) :]) or ((files.job.model,) if files.job.model else ())
    if not named:
        unknown = f'"{files.job.named_model[:200]}" is neither built in nor at hand' if files.job.named_model else ""
        cause = files.job.missing.get("model") or unknown or "it does not name the model"
        how = "with --model" if log else "as the workload, and this file with --from"
        raise InputError(f"{files.name}: {cause}; give the model's name or its config.json {how}")
    node = {key: value for key, value in values.data.items() if key.partition(".")[0] == "node" and value is not None}
    given = {key: value for key, value in values.data.items() if key != "nodes"}
    settings = files.settings_under(given, to_topology(overridden(topology, node)).node.devices)
    nodes = settings.pop("nodes", None)
    lines = {(key,): files.name for key in settings} | dict(values.lines)
    return Asked(named, replace(values, data=settings | values.data, lines=lines), nodes, files, settings)
