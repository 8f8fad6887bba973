"""The page and the table of `traincast plan`."""

import pandas as pd

from traincast.files.text import file_digest
from traincast.launch.write.launch import SCRIPT, Launch
from traincast.report import prediction_text
from traincast.report.assumptions import BASES, describe, record_of
from traincast.report.first_screen import FirstScreen
from traincast.report.layouts import layout_table, notes_of, opening_lines, predict_command
from traincast.report.outputs import Report
from traincast.report.page import Bullets, Folded, Heading, TableBlock, Text
from traincast.report.sweeps.model_charts import step_blocks
from traincast.report.sweeps.step_charts import breakdown_chart
from traincast.studies.plan.layouts import LayoutPlan
from traincast.studies.sweeps.step_detail import StepDetail
from traincast.units import counted


def layout_frame(plan: LayoutPlan) -> pd.DataFrame:
    """Return results.csv: a column for each setting, and the figures that are one number."""
    rows = [one.row for one in plan.shown]
    return pd.DataFrame(
        [row["settings"] | {k: v for k, v in row.items() if not isinstance(v, dict | list)} for row in rows]
    )


def layouts_report(plan: LayoutPlan, detail: StepDetail, launch: Launch | None) -> Report:
    """`detail` is the winner's step, and `launch` its files."""
    best, frame = plan.finalists[0], layout_frame(plan)
    case, (answer, *sureness), (header, rows) = best.request.case, opening_lines(plan), layout_table(plan)
    names = ["Now" if one is plan.present else f"Layout {place}" for place, one in enumerate(plan.shown, 1)]
    titles = [name[0].upper() + name[1:] if "/" not in name else name for name in header]
    table = TableBlock(titles, rows, 2, marked=[0])
    blocks = FirstScreen(plan.surprises, answer, sureness, table, notes_of(plan)).blocks()
    blocks += [breakdown_chart(frame, names, "Where each layout's step goes."), Heading("Launching the first")]
    if launch:
        blocks += [Text(f"Run bash launch/{SCRIPT} on each node. Its files are beside this page, and here:")]
        blocks += [Folded(name, [Text(text, "code")]) for name, text in launch.files.items()]
        blocks += [Text(line, "warning") for line in launch.differences]
    blocks += [Heading("To change it and predict again", 3), Text(predict_command(plan), "code")]
    blocks += [Heading("The first layout's step"), *step_blocks(detail, "One step.")]
    blocks += [
        Heading("Assumptions", tag=best.row["basis"]),
        Bullets([describe(case.topology)]),
        Text(BASES, "note"),
    ]
    return Report(
        plan.experiment.title or f"Plan: {case.workload().name} on {counted(case.devices, 'GPU')}",
        f"{prediction_text.heading(case, case.job())[0]}. Ranges are 80% intervals.",
        blocks,
        frame,
        [*plan.surprises, answer, *sureness],
        {path: file_digest(path) for path in case.files()},
        record_of([case.topology]),
    )
