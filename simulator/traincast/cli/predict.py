"""`traincast predict`: a quick table for one workload on one topology."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from traincast.cli.console import parse_counts, print_json, print_table, say
from traincast.cli.options import AsJson, Assignments, From, Measured, TopologyName, flag_values, with_setting_flags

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
    topology: TopologyName,
    nodes: Annotated[
        str | None,
        typer.Option(
            help="Cluster sizes, with commas. By default 1, 2, 4, 8 and 16 times the least that the layout needs."
        ),
    ] = None,
    set_: Assignments = None,
    from_: From = None,
    measured: Measured = None,
    timeline: Annotated[Path | None, typer.Option(help="Write the last size's step as a Chrome trace.")] = None,
    as_json: AsJson = False,
    **settings: str | None,
) -> None:
    """Predict step time, throughput and efficiency at several cluster sizes.

    Example: traincast predict resnet50 --topology dgx1-v100 --nodes 1,2,4 --set network.link=ethernet-25g
    """
    from traincast.network.load import topology_document
    from traincast.predict.request import details, predict_row, surprises
    from traincast.predict.shortfall import shortfall
    from traincast.progress import tracked
    from traincast.report import prediction_text
    from traincast.report.users_files import reading_notes
    from traincast.studies.from_files import with_files
    from traincast.studies.sizes import requests_of, warnings_of

    counts, paths = None if nodes is None else parse_counts(nodes, "--nodes"), measured or []
    asked = with_files(workload, from_ or [], topology_document(topology), flag_values(settings, set_ or []))
    requests = requests_of(
        asked.workload, topology, counts or ([asked.nodes] if asked.nodes else None), asked.values, paths
    )
    predictions, rows = zip(*[predict_row(one) for one in tracked(requests, "Simulating")], strict=True)
    job = requests[-1].case.job()
    if timeline:
        _write_timeline(requests[-1], timeline, [Path(topology), *paths, *asked.paths])
    for line in surprises(requests[0].evidence):
        say(line, aside=as_json)
    if as_json:
        print_json([row | details(r.case.job(), one) for r, one, row in zip(requests, predictions, rows, strict=True)])
    else:
        for line in prediction_text.heading(requests[-1].case, job):
            say(line)
        say()
        header, cells = prediction_text.table(predictions, rows)
        print_table(header, cells, left=(len(header) - 2, len(header) - 1))
        say()
    for line in warnings_of(requests, paths):
        say(f"Warning: {line}", bullet=True, aside=as_json)
    too_big = [one.case for one, row in zip(requests, rows, strict=True) if row["fits"] is False]
    for note in [*map(shortfall, too_big[-1:]), *reading_notes(asked), *prediction_text.notes(job, predictions)]:
        say(note, bullet=True, aside=as_json)


def _write_timeline(request: "Request", path: Path, inputs: list[Path]) -> None:
    from traincast.export.chrome_trace import MARK, chrome_trace
    from traincast.files.output import write_files
    from traincast.predict.request import simulated

    trace = chrome_trace(simulated(request))
    write_files({path: trace}, marks=[MARK], inputs=[*inputs, *request.case.files()])
