"""`traincast run`: an experiment file to a report."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from traincast.cli.console import say
from traincast.cli.options import Explain

Workers = Annotated[int | None, typer.Option(min=1, max=4096, help="Processes; by default one a core.")]
T = TypeVar("T")


def run(
    experiment: Annotated[str, typer.Argument(help="A YAML file, or a ready-made name such as four-cnns.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The folder; by default out/NAME.")] = None,
    workers: Workers = None,
    explain: Explain = False,
) -> None:
    """Run a study, and write report.html and results.csv. An interrupted one resumes; under mpirun, ranks share it.

    Example: traincast run four-cnns -o out/four-cnns
    """
    from traincast.run_experiment import run_experiment
    from traincast.studies.experiment import read_experiment

    folder = output or default_folder(experiment)
    if report := on_first_rank(lambda executor: run_experiment(read_experiment(experiment), folder, workers, executor)):
        for line in (explain and report.explained) or report.summary:
            say(line)
        say(f"\nWrote {folder / 'report.html'} and results.csv beside it.")


def on_first_rank(work: Callable[[Executor | None], T]) -> T | None:
    """Do the work. Under MPI the first rank does, with the others as its executor, and they get None."""
    from traincast.workers import mpi_workers, under_mpi

    if not under_mpi():
        return work(None)
    with mpi_workers() as executor:
        return work(executor) if executor else None


def default_folder(experiment: str) -> Path:
    """`init` calls every file experiment.yaml, so those go by their folder: two studies must not share results."""
    path = Path(experiment)
    return Path(
        "out",
        path.parent.name if path.stem == "experiment" and path.parent.name.strip(".") else path.stem or "experiment",
    )
