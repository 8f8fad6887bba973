"""`traincast export`: a workload at any rank count, as Chakra execution traces."""

import re
from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import say
from traincast.cli.options import Assignments, TopologyName, flag_values, with_setting_flags
from traincast.errors import InputError
from traincast.units import counted, format_seconds


@with_setting_flags()
def export(
    workload: Annotated[str, typer.Argument(help="A built-in name, a workload file or a trace.")],
    topology: TopologyName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    nodes: Annotated[int, typer.Option(help="The cluster's size.")] = 1,
    set_: Assignments = None,
    **settings: str | None,
) -> None:
    """Write one step as Chakra execution traces, a file for each rank, for ASTRA-sim and other simulators.

    Example: traincast export resnet50 --topology dgx1-v100 --nodes 16 -o chakra/
    """
    from traincast.export import chakra
    from traincast.files.output import write_files
    from traincast.predict.request import simulated
    from traincast.studies.sizes import requests_of

    (request,) = requests_of((workload,), topology, [nodes], flag_values(settings, set_ or []), [])
    job = request.case.job()
    chakra.check(job)
    result = simulated(request, fold=False)
    prefix = re.sub(r"[^A-Za-z0-9_-]+", "-", job.workload.name).strip("-")[:60] or "workload"
    files = chakra.chakra_files(job, result, prefix)
    if stale := next((path for path in sorted(output.glob("*.et")) if path.name not in files), None):
        raise InputError(f"{stale}: is of another export, and would be read as part of this one; use an empty folder")
    inputs = [Path(workload), *Path(workload).glob("*.et")]
    write_files({output / name: content for name, content in files.items()}, marks=["simulated"], inputs=inputs)
    step = f"a step of {format_seconds(result.step_s)}, with compute times that are {job.workload.provenance.basis}"
    say(f"Wrote {output / prefix}.N.et for {counted(job.ranks, 'rank')}: {step}.")
