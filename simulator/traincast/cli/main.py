"""The `traincast` command."""

import gc
import io
import sys
import warnings
from typing import Annotated

import typer

from traincast.cli import device, topology, workload
from traincast.cli.bench import bench
from traincast.cli.calibrate import calibrate
from traincast.cli.check import check
from traincast.cli.collective import collective
from traincast.cli.export import export
from traincast.cli.extrapolate import extrapolate
from traincast.cli.init import init
from traincast.cli.inspect import inspect
from traincast.cli.plan import plan
from traincast.cli.predict import predict
from traincast.cli.run import run
from traincast.cli.serve import serve
from traincast.cli.trace import trace
from traincast.cli.validate import validate
from traincast.errors import InputError
from traincast.files.text import printable

app = typer.Typer(
    help="Record a few training steps on the hardware you have; learn how the job runs on the cluster you don't.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"traincast {version('traincast')}")
        raise typer.Exit


@app.callback()
def _group(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


app.command()(init)
app.command()(run)
app.command()(predict)
app.command()(plan)
app.command()(check)
app.command()(serve)
app.command()(trace)
app.command()(inspect)
app.command()(export)
app.command()(bench)
app.command()(extrapolate)
app.command()(validate)
app.command()(calibrate)
app.command()(collective)
app.add_typer(topology.app, name="topology")
app.add_typer(workload.app, name="workload")
app.add_typer(device.app, name="device")


def main() -> None:
    gc.set_threshold(100_000)  # a step is many small objects in few cycles; the default spends a fifth on looking
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(message)}\n"
    try:
        app()
    except InputError as error:
        print(f"traincast: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("traincast: out of memory; use a shorter trace, a smaller cluster or fewer points", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a path that cannot even be looked up: too long, or in a closed folder
        if error.filename is None:
            raise
        print(f"traincast: {printable(error.filename)}: {str(error.strerror).lower()}", file=sys.stderr)
        sys.exit(2)
