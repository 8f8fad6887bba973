"""`traincast plan`: the best way to run a model on a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_json, print_table, say
from traincast.cli.options import (
    AsJson,
    Assignments,
    Explain,
    From,
    Measured,
    TopologyName,
    flag_values,
    with_setting_flags,
)
from traincast.cli.run import Workers, on_first_rank


@with_setting_flags()
def plan(
    model: Annotated[str, typer.Argument(help="A model's name or config.json, a launch script, a log or a trace.")],
    topology: TopologyName,
    nodes: Annotated[int | None, typer.Option(help="The size of the cluster, if no file gives it.")] = None,
    global_batch: Annotated[int | None, typer.Option(help="Samples in a step, over all GPUs.")] = None,
    tokens: Annotated[str | None, typer.Option(help="The length of training, such as 2T: adds days and cost.")] = None,
    top: Annotated[int | None, typer.Option(help="How many layouts to show; by default 3.")] = None,
    set_: Assignments = None,
    from_: From = None,
    measured: Measured = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for the report and launch/.")] = None,
    workers: Workers = None,
    explain: Explain = False,
    as_json: AsJson = False,
    **settings: str | None,
) -> None:
    """Find the fastest layout: tp, pp, cp, ep, micro-batch, schedule, recomputation and sharding. --set fixes any.

    Example: traincast plan llama-3-8b -t dgx-h100 --nodes 4 --global-batch 256 --sequence 8192 --tokens 1T
    """
    from traincast.launch.write.files import LAUNCH_FOLDER, launch_of
    from traincast.launch.write.launch import SCRIPT
    from traincast.report.layouts import hints, launch_lines, layout_table, notes_of, opening_lines
    from traincast.run_plan import run_layouts

    flags: dict[str, object] = {"topology": topology, "nodes": nodes, "global_batch": global_batch, **settings}
    flags |= {"tokens": tokens, "top": top}
    flags["measured"] = [str(path) for path in measured] if measured else None
    values = flag_values(flags, set_ or [])
    found = on_first_rank(lambda executor: run_layouts(model, values, output, workers, executor, from_ or ()))
    if not found:
        return
    if as_json:
        for line in (*found.surprises, *hints(found), *notes_of(found).lines(explain=True)):
            say(line, aside=True)
        print_json([one.row for one in found.shown])
    else:
        for line in (*found.surprises, *opening_lines(found)):
            say(line)
        say()
        header, rows = layout_table(found)
        print_table(header, rows, left=(0, 1))
        for line in ("", *notes_of(found).lines(explain=explain)):
            say(line)
        for line, style in launch_lines(found):
            (print if style == "code" else say)(line)
    if output:
        script = output / LAUNCH_FOLDER / SCRIPT
        start = (
            f" To start the job, run bash {script} on each node." if launch_of(found.finalists[0].request.case) else ""
        )
        say(f"\nWrote {output / 'report.html'} and results.csv beside it.{start}", aside=as_json)
