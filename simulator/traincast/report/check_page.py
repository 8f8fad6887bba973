"""The page of `traincast check`, which also draws the step over time."""

import pandas as pd

from traincast.report import prediction_text
from traincast.report.assumptions import describe, record_of
from traincast.report.check_text import (
    answer,
    cause_words,
    change_diff,
    change_title,
    changes_preface,
    comparison,
    notes,
)
from traincast.report.outputs import Report
from traincast.report.page import Block, Bullets, Chart, Heading, TableBlock, Text
from traincast.report.theme import MUTED, SERIES, figure, series_colour
from traincast.studies.check.judge_run import CheckedRun
from traincast.units import counted


def _steps_chart(checked: CheckedRun) -> Chart:
    verdict, chart = checked.verdict, figure("Step", "Time of a step (s)")
    ends = [checked.steps[0][0] - 1, checked.steps[-1][0] + 1]
    band = {"fill": "toself", "fillcolor": series_colour(2, 0.15), "line": {"width": 0}, "hoverinfo": "skip"}
    edges = [verdict.low_s] * 2 + [verdict.high_s] * 2
    chart.add_scatter(x=[*ends, *ends[::-1]], y=edges, name="80% interval", mode="lines", **band)
    expected = {"color": SERIES[2], "dash": "dash"}
    chart.add_scatter(x=ends, y=[verdict.expected_s] * 2, name="Expected", mode="lines", line=expected)
    for name, counts, style in (("Measured", True, SERIES[0]), ("Warm-up or pause", False, MUTED)):
        if shown := [step for step in checked.steps if step[2] == counts]:
            numbers, seconds, _ = zip(*shown, strict=True)
            marker = {"color": style, "size": 7 if len(shown) < 500 else 3, "symbol": "circle" if counts else "x"}
            chart.add_scatter(x=numbers, y=seconds, name=name, mode="markers", marker=marker)
    top = max(verdict.high_s, min(3 * verdict.measured_s, max(seconds for _, seconds, _ in checked.steps)))
    beyond = sum(seconds > 1.08 * top for _, seconds, _ in checked.steps)
    caption = "The step over time." + (f" Above the chart: {counted(beyond, 'longer one')}." if beyond else "")
    return Chart(chart.update_yaxes(range=[0, 1.08 * top]), caption)


def check_report(checked: CheckedRun) -> Report:
    case, (header, rows) = checked.case, comparison(checked)
    blocks: list[Block] = [Text(answer(checked), "answer"), _steps_chart(checked)]
    blocks.append(TableBlock([name.title() for name in header], [[row[0].capitalize(), *row[1:]] for row in rows]))
    if checked.causes:
        blocks += [Heading("Likely causes"), Bullets([cause_words(cause, checked) for cause in checked.causes])]
    if checked.health != "implausible":
        blocks += [Heading("What to change"), Text(changes_preface(checked))]
    for change in checked.changes:
        blocks += [Heading(change_title(change), 3), Text("\n".join(change_diff(change, checked)), "code")]
    blocks += [Heading("What was read and assumed"), Bullets([*notes(checked), describe(case.topology)])]
    return Report(
        f"Check: {case.workload().name} on {counted(case.devices, 'GPU')}",
        prediction_text.heading(case, checked.verdict.job)[0],
        blocks,
        pd.DataFrame(checked.steps, columns=["step", "step_s", "counted"]),
        [answer(checked)],
        record=record_of([case.topology]) | {"check": checked.figures()},
    )
