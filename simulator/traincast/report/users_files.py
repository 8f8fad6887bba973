"""What was read from a user's own files, what was assumed, and what was not modelled."""

from collections.abc import Iterator, Mapping

from traincast.config.settings import Settings
from traincast.studies.from_files import Asked
from traincast.units import counted

_ALWAYS_SHOWN = ("framework", "strategy", "zero_stage")


def assignments(settings: Mapping[str, object]) -> str:
    """Return settings as `--set` takes them."""
    return ", ".join(f"{key}={str(one).lower() if isinstance(one, bool) else one}" for key, one in settings.items())


def reading_notes(asked: Asked) -> Iterator[str]:
    if not asked.files:
        return
    job, declared = asked.files.job, Settings.model_fields
    shown = {key: one for key, one in asked.read.items() if one != declared[key].default or key in _ALWAYS_SHOWN}
    parts = [job.model if (job.model,) == asked.workload else "", job.gpus and counted(job.gpus, "GPU")]
    read = ", ".join(part for part in (*parts, assignments(shown)) if part)
    yield f"Read from {', '.join(dict.fromkeys(path.name for path in asked.paths))}: {read}."
    standing = dict(asked.values.data)
    for settings, evidence in asked.inferred:
        yield f"Inferred from {evidence}: {assignments(settings)}."
        standing = {key: one for key, one in standing.items() if key not in settings}
    if replaced := {key: one for key, one in job.settings.items() if standing.get(key) not in (one, None)}:
        yield f"Flags replace these of the files: {assignments(replaced)}."
    for line in job.assumed:
        if "sequence" in asked.read or "--sequence" not in line:
            yield f"Assumed: {line[0].lower()}{line[1:]}"
    usual = [key for key in ("batch", "sequence", "precision", "recompute", "strategy") if key not in asked.values.data]
    if usual:
        yield f"Not stated, so as is usual for this model and framework: {', '.join(usual)}."
    if job.unmodelled:
        yield f"Not modelled, though it may change speed or memory: {', '.join(dict.fromkeys(job.unmodelled))}."
