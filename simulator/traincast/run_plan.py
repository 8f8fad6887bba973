"""`traincast plan`, from its keys to its files."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.launch.write.files import LAUNCH_FOLDER, launch_of, write_launch
from traincast.studies.plan.layouts import LayoutPlan, plan_layouts
from traincast.studies.sweeps.step_detail import step_detail
from traincast.workers import Options


def _plan(document: Document, files: Sequence[Path], options: Options) -> tuple[LayoutPlan, Document]:
    """Return the plan and the experiment that was searched. The model may be a user's script or log."""
    asked = None
    if files or os.path.exists(document.data["workloads"]):  # noqa: PTH110 (Path.exists raises for a long name)
        from traincast.report.users_files import reading_notes
        from traincast.studies.plan.present import read_present, with_present

        document, asked = read_present(document, files)
    for key in ("nodes", "global_batch"):
        if key not in document.data:
            raise InputError(f"{key}: required; give --{key.replace('_', '-')}, or a file of the job that states it")
    plan = plan_layouts(document, options)
    if asked and asked.files:
        plan = replace(with_present(plan, asked), read=tuple(reading_notes(asked)))
    return plan, document


def run_layouts(
    model: str,
    values: Document,
    folder: Path | None,
    workers: int | None = None,
    executor: Executor | None = None,
    files: Sequence[Path] = (),
) -> LayoutPlan:
    """Return the fastest layouts of a model, with `values` as an experiment's keys. In a `folder`, write its files."""
    if "workloads" in values.data:
        raise values.error(("workloads",), "is not a setting here; the model is the first argument")
    document = replace(values, data={"workloads": model} | values.data)
    if not folder:
        return _plan(document, files, Options(None, workers, executor))[0]
    from traincast.report.layouts_page import layouts_report  # pandas and plotly take as long to load as a plan takes
    from traincast.report.outputs import check_folder, write_report

    check_folder(folder)
    plan, document = _plan(document, files, Options(None, workers, executor))
    launch = launch_of((best := plan.finalists[0].request).case)
    report = layouts_report(plan, step_detail(best), launch)
    write_launch(launch, folder / LAUNCH_FOLDER)
    write_report(report, document, folder)
    return plan
