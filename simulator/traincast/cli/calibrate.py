"""`traincast calibrate`: check a cluster's health from benchmark logs, and fit a topology to them."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_json, print_table, say
from traincast.errors import InputError

_HEADING = "Fitted by traincast calibrate. Edit it as any other topology."


def calibrate(
    logs: Annotated[
        list[Path],
        typer.Argument(
            help="Output of nccl-tests (text or JSON), traincast bench, OSU or ib_write_bw; or multi-rank traces."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The topology file to write (.yaml).")],
    topology: Annotated[
        str | None, typer.Option("--topology", "-t", help="The cluster to start from. Default: a guess from the logs.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="For logs that name no ranks, such as OSU's.")] = None,
    devices_per_node: Annotated[int | None, typer.Option(help="Ranks on a node, whatever the logs' hosts.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also draw the fit in this HTML file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures and the findings as JSON.")] = False,
) -> None:
    """Say whether a cluster is healthy, and fit a topology to its benchmarks. Runs on 1, 2 and 4 nodes are enough.

    Example: traincast calibrate one-node.log two-nodes.log four-nodes.log -o lab.yaml
    """
    from traincast.calibration.fit_topology import calibrate_logs
    from traincast.files.output import sealed, write_files
    from traincast.files.shipped import locate
    from traincast.network.load import load_topology
    from traincast.network.write import topology_yaml
    from traincast.report import calibration as words
    from traincast.report.page import MARK

    if report and report.resolve() == output.resolve():
        raise InputError(f"{report}: given as both --output and --report; choose two files")
    fit = calibrate_logs(logs, load_topology(topology) if topology else None, output.stem, nodes, devices_per_node)
    contents = {output: sealed(topology_yaml(fit.topology, _HEADING))}
    if report:
        contents[report] = words.calibration_page(fit)
    inputs = [*logs, *(file for folder in logs if folder.is_dir() for file in folder.iterdir())]
    inputs += [locate("topologies", topology)] if topology else []
    write_files(contents, marks=[_HEADING, MARK], inputs=inputs)
    if as_json:
        print_json({"figures": fit.figures(), "findings": fit.findings()})
    else:
        say(words.health_verdict(fit))
        for problem in words.problems(fit):
            say(problem, bullet=True)
        for table in (words.health_table(fit), words.runs_table(fit), words.figures_table(fit)):
            if table.rows:
                say()
                print_table(table.header, table.rows, left=range(table.text_columns))
        say()
    for note in fit.topology.notes:
        say(note, bullet=True, aside=as_json)
    for warning in fit.warnings:
        say(f"warning: {warning}", aside=True)
    say(f"Wrote {output}. {words.accuracy(fit)}", aside=as_json)
