"""Settings that no file states, but that the run's own figures give away."""

from statistics import median

from traincast.models.counts import parameter_count
from traincast.predict.case import Case
from traincast.predict.runnable import rules_broken_by
from traincast.runs.job_files import JobFiles, whole_number
from traincast.strategies.build import memory_of

MOST_TIMES_MEMORY = 1.25  # by which an estimate may pass the logged memory, and still be of the same job
SHORTEST_SAMPLE = 16  # tokens

Inferred = tuple[dict[str, object], str] | None  # settings, and the evidence for them


def sequence_by_tokens(case: Case, files: JobFiles) -> Inferred:
    """Trainer counts the tokens that it trained on, or 6 FLOPs for each of them and each weight but the embedding's."""
    trainer, model, job = files.sources.options["trainer"], case.architecture, case.config
    tokens = trainer.number("tokens_per_step")
    is_sharded = job.strategy == "fsdp" and (job.zero_stage == 3 or job.framework != "deepspeed")  # it then miscounts
    if model and not tokens and not is_sharded and (flops := trainer.number("flops_per_step")):
        tokens = flops / (6 * (parameter_count(model) - (model.vocabulary + model.positions) * model.hidden))
    sequence = round((tokens or 0) / (case.samples_per_step or 1))
    if not model or not SHORTEST_SAMPLE <= sequence <= (case.settings.sequence or 2**22):
        return None
    return {"sequence": sequence}, "the tokens that Trainer counted"


def batch_by_clock(case: Case, files: JobFiles) -> Inferred:
    series, job = files.series, case.config
    if case.settings.batch or case.settings.global_batch or series.unit != "tokens per GPU" or not series.clock_s:
        return None
    tokens = series.clock_s * median(step.value for step in series.steady) * job.tp * job.cp * job.pp
    batch = whole_number(tokens / (job.sequence or tokens) / job.accumulation)
    return ({"batch": batch}, "the rate and the time of the steps") if batch else None


def recompute_by_memory(case: Case, files: JobFiles) -> Inferred:
    """The run had the least recomputation with which it could have held what it logged, or else have fitted."""
    if "recompute" in case.settings.stated or not case.architecture or not files.run:
        return None
    held = files.run.memory.get("allocated") or files.run.memory.get("reserved")

    def is_too_large(one: Case) -> bool:
        return memory_of(one.job()).total > held * MOST_TIMES_MEMORY if held else one.fits(one.job()) is False

    if not is_too_large(case):
        return None
    selective = case.changed(recompute="selective")
    recompute = "full" if rules_broken_by(selective) or is_too_large(selective) else "selective"
    return {"recompute": recompute}, "the memory that it took" if held else "the GPU's memory"
