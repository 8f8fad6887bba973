"""`traincast predict`: one table for a workload, over any lists of topologies, sizes and settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from traincast.cli.console import parse_counts, print_json, print_table, say
from traincast.cli.lists import items_of, split_lists
from traincast.cli.options import AsJson, Assignments, Explain, From, Measured, flag_values, with_setting_flags

if TYPE_CHECKING:
    from traincast.predict.request import Request


@with_setting_flags()
def predict(
    workload: Annotated[
        list[str],
        typer.Argument(
            help="A model's name, its config.json, a launch script, a log, a workload file, or traces of one job."
        ),
    ],
    topology: Annotated[str, typer.Option("--topology", "-t", help="Ready-made names or YAML files, with commas.")],
    nodes: Annotated[
        str | None,
        typer.Option(
            help="Cluster sizes, with commas. By default 1, 2, 4, 8 and 16 times the least that the layout needs."
        ),
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="Such as 2T: adds the days, cost and energy.")] = None,
    set_: Assignments = None,
    from_: From = None,
    measured: Measured = None,
    timeline: Annotated[Path | None, typer.Option(help="Write the last row's step as a Chrome trace.")] = None,
    explain: Explain = False,
    as_json: AsJson = False,
    **settings: str | None,
) -> None:
    """Predict speed, memory, days and cost. Give any flag a comma list, to compare its values in one table.

    Example: traincast predict llama-3-8b -t aws-p5,aws-p4d --nodes 4 --tp 2,4 --global-batch 256 --tokens 300B
    """
    from traincast.network.load import topology_document
    from traincast.predict.request import surprises
    from traincast.report import prediction_text
    from traincast.studies.comparison import compare

    counts, paths = None if nodes is None else parse_counts(nodes, "--nodes"), measured or []
    values, lists = split_lists(flag_values({**settings, "tokens": tokens}, set_ or []))
    names = items_of(topology)
    found = compare(workload, [topology_document(name) for name in names], counts, values, lists, from_ or [], paths)
    if timeline:
        _write_timeline(found.ran[-1].request, timeline, [*map(Path, names), *paths, *found.asked.paths])
    for line in surprises(found.ran[0].request.evidence):
        say(line, aside=as_json)
    notes = prediction_text.comparison_notes(found)
    if as_json:
        print_json(found.rows())
        for note in (*prediction_text.read_from(found), *notes.every):
            say(note, bullet=True, aside=True)
        return
    for line in (*prediction_text.answer(found), *prediction_text.comparison_heading(found), ""):
        say(line)
    print_table(*prediction_text.table(found))
    for line in ("", *notes.lines(explain=explain)):
        say(line)


def _write_timeline(request: "Request", path: Path, inputs: list[Path]) -> None:
    from traincast.export.chrome_trace import MARK, chrome_trace
    from traincast.files.output import write_files
    from traincast.predict.request import simulated

    trace = chrome_trace(simulated(request))
    write_files({path: trace}, marks=[MARK], inputs=[*inputs, *request.case.files()])
