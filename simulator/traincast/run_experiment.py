"""The kinds of study, each from its experiment file to its report."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from traincast.files.document import Document
from traincast.report.outputs import Report, check_folder, write_report
from traincast.report.shared_cluster.study import shared_report
from traincast.report.sweeps.plan import plan_report
from traincast.report.sweeps.scaling import scaling_report
from traincast.studies.experiment import study_of
from traincast.studies.plan.study import run_plan
from traincast.studies.shared_cluster.study import run_shared
from traincast.studies.sweeps.scaling import run_scaling
from traincast.workers import Options

STUDIES: dict[str, Callable[[Document, Options], Report]] = {
    "scaling": lambda document, options: scaling_report(*run_scaling(document, options)),
    "plan": lambda document, options: plan_report(*run_plan(document, options)),
    "shared-cluster": lambda document, options: shared_report(run_shared(document)),
}


def run_experiment(
    document: Document, folder: Path | None, workers: int | None = None, executor: Executor | None = None
) -> Report:
    """Return an experiment's report. In a `folder`, also write it, and keep finished points for a later run."""
    if folder:
        check_folder(folder)
    options = Options(folder and folder / ".points.jsonl", workers, executor)
    report = STUDIES[study_of(document, list(STUDIES))](document, options)
    if folder:
        write_report(report, document, folder)
    return report
