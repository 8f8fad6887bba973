"""`traincast check`: is this run healthy, and what should change?"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_json, print_table, say
from traincast.cli.options import AsJson, Assignments, From, TopologyName, flag_values, with_setting_flags


@with_setting_flags()
def check(
    log: Annotated[Path, typer.Argument(help="A log of Megatron, torchtitan, DeepSpeed or Trainer, or its folder.")],
    topology: TopologyName,
    model: Annotated[str | None, typer.Option(help="The model's name or config.json, if no file gives it.")] = None,
    from_: From = None,
    nodes: Annotated[int | None, typer.Option(help="Nodes that ran the job, if no file says.")] = None,
    set_: Assignments = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for the report.")] = None,
    as_json: AsJson = False,
    **settings: str | None,
) -> None:
    """Judge a real run by its log: measured against expected, the likely causes of a gap, and what to change.

    Example: traincast check train.log -t dgx-h100 --from launch.sh
    """
    from traincast.network.load import topology_document
    from traincast.report import check_text, prediction_text
    from traincast.studies.check.judge_run import check_run

    values = flag_values({"nodes": nodes, **settings}, set_ or [])
    checked = check_run(log, topology_document(topology), model, from_ or [], values)
    if output:
        from traincast.report.check_page import check_report
        from traincast.report.outputs import check_folder, write_report

        check_folder(output)
        asked = {"workloads": checked.asked.workload[0], "topology": topology} | checked.asked.values.data
        write_report(check_report(checked), replace(values, data=asked), output)
    if as_json:
        print_json(checked.figures())
    else:
        for line in (check_text.answer(checked), "", *prediction_text.heading(checked.case, checked.verdict.job), ""):
            say(line)
        print_table(*check_text.comparison(checked))
        if checked.causes:
            say("\nLikely causes, the likeliest first:")
        for place, cause in enumerate(checked.causes, 1):
            say(f"{place}. {check_text.cause_words(cause, checked)}")
        if checked.health != "implausible":
            say()
            say(check_text.changes_preface(checked))
        for place, change in enumerate(checked.changes, 1):
            say(f"{place}. {check_text.change_title(change)}")
            for line in check_text.change_diff(change, checked):
                say(f"     {line}")
        say()
    for note in check_text.notes(checked):
        say(note, bullet=True, aside=as_json)
    if output:
        say(f"\nWrote {output / 'report.html'} and results.csv beside it.", aside=as_json)
