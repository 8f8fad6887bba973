"""`traincast plan`, from its keys to its files."""

from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from traincast.files.document import Document
from traincast.launch.write.files import LAUNCH_FOLDER, launch_of, write_launch
from traincast.studies.plan.layouts import LayoutPlan, plan_layouts
from traincast.studies.sweeps.step_detail import step_detail
from traincast.workers import Options


def run_layouts(
    model: str, values: Document, folder: Path | None, workers: int | None = None, executor: Executor | None = None
) -> LayoutPlan:
    """Return the fastest layouts of a model, with `values` as an experiment's keys. In a `folder`, write its files."""
    if "workloads" in values.data:
        raise values.error(("workloads",), "is not a setting here; the model is the first argument")
    document = replace(values, data={"workloads": model} | values.data)
    if not folder:
        return plan_layouts(document, Options(None, workers, executor))
    from traincast.report.layouts_page import layouts_report  # pandas and plotly take as long to load as a plan takes
    from traincast.report.outputs import check_folder, write_report

    check_folder(folder)
    plan = plan_layouts(document, Options(None, workers, executor))
    launch = launch_of((best := plan.finalists[0].request).case)
    report = layouts_report(plan, step_detail(best), launch)
    write_launch(launch, folder / LAUNCH_FOLDER)
    write_report(report, document, folder)
    return plan
