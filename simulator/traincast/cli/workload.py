"""`traincast workload`: the built-in workloads, and saving any workload as a small file."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_table, say
from traincast.cli.options import flag_values, with_setting_flags
from traincast.config.resolve import resolve
from traincast.config.settings import Settings
from traincast.files.schema import validate

app = typer.Typer(help="List the built-in workloads, or save a trace as a small workload file.", no_args_is_help=True)


@app.command("list")
def list_workloads() -> None:
    """List the built-in workloads at their default settings.

    Example: traincast workload list
    """
    from traincast.progress import tracked
    from traincast.units import format_bytes, format_seconds
    from traincast.workloads.load import DEFAULT_DEVICE, builtin_names, load_workload
    from traincast.workloads.workload import lone_step_seconds

    rows = []
    for name in tracked(builtin_names(), "Building"):
        workload = load_workload(name)
        size, step = format_bytes(workload.gradient_bytes), format_seconds(lone_step_seconds(workload))
        rows.append([name, size, len(workload.gradients), workload.batch, workload.precision, step])
    print_table(["name", "gradients", "tensors", "batch", "precision", f"step on {DEFAULT_DEVICE}"], rows)
    print("\nSteps are projected, not measured, whether or not the model fits in one GPU's memory.")
    print("Any other transformer: gpt:layers=24,hidden=1024,heads=16,sequence=2048,vocabulary=50257,")
    print("or the path of its Hugging Face config.json.")


@app.command()
@with_setting_flags("device", "batch", "precision", "image_size", "like", "traced_on")
def save(
    workload: Annotated[
        list[str], typer.Argument(help="A built-in name, a workload file or a trace; or several traces of one job.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write: .json or .json.gz.")],
    **settings: str | None,
) -> None:
    """Save one steady step as a workload file, which every command takes in place of a trace.

    Example: traincast workload save traces/ --device a100 --batch 128 -o job-a100.json
    """
    from traincast.progress import progress
    from traincast.units import format_seconds
    from traincast.workloads.load import WorkloadSource
    from traincast.workloads.retarget import describe
    from traincast.workloads.workload import lone_step_seconds
    from traincast.workloads.workload_file import is_workload_file, save_workload

    with progress("Reading the workload"):
        given = validate(Settings, flag_values(settings, []))
        source = WorkloadSource.of(workload, given, given.device, Path())
        step = source.workload(resolve(given, source.facts(given), 1))
    named = [Path(name) for name in (*workload, given.like, given.device, given.traced_on) if name]
    in_folders = [file for path in named if path.is_dir() for file in path.iterdir() if not is_workload_file(file)]
    save_workload(step, output, inputs=[*named, *in_folders])
    time = f"{format_seconds(lone_step_seconds(step))} a step on one device ({step.provenance.basis})"
    say(f"{output}: {step.name} on {describe(step)}: {time}")
    for note in (step.provenance.source, *step.provenance.notes):
        say(note, bullet=True)
