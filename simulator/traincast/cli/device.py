"""`traincast device`: the GPU catalogue, and fitting a device to measurements."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_table, say
from traincast.errors import InputError
from traincast.files.text import is_yaml

app = typer.Typer(help="List the GPUs that traincast knows, or fit your own.", no_args_is_help=True)


@app.command("list")
def list_devices() -> None:
    """List the catalogue. Peaks are dense TFLOP/s.

    Example: traincast device list
    """
    from traincast.devices.catalogue import catalogue
    from traincast.units import GIB

    rows = []
    for name, gpu in catalogue().items():
        peaks = (gpu.fp32_flops, gpu.tf32_flops, gpu.fp16_flops, gpu.bf16_flops, gpu.fp8_flops)
        rates = (f"{peak / 1e12:.1f}" if peak else "-" for peak in peaks)
        memory = (f"{gpu.memory_bytes / GIB:.0f}", f"{gpu.memory_bandwidth / 1e9:.0f}")
        rows.append([name, gpu.architecture, *memory, *rates, f"{gpu.power_w:.0f}"])
    print_table(["name", "architecture", "GiB", "GB/s", "fp32", "tf32", "fp16", "bf16", "fp8", "W"], rows, left=(0, 1))


@app.command()
def show(
    device: Annotated[str, typer.Argument(help="A name as a driver or a person writes it, or a YAML file.")],
) -> None:
    """Print a device with its source, as a YAML file that you can edit and use.

    Example: traincast device show "Tesla V100-SXM2-32GB"
    """
    from traincast.devices.catalogue import load_device
    from traincast.devices.device_file import device_yaml

    print(device_yaml(load_device(device)), end="")


@app.command()
def fit(
    measurements: Annotated[list[Path], typer.Argument(help="Traces, workload files or DLBS logs, all of one GPU.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The device file to write (.yaml).")],
    device: Annotated[
        str | None, typer.Option(help="The data sheet to start from: a name or a YAML file. Default: the GPU measured.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The traced job on a known GPU. Needed for traces without shapes.")
    ] = None,
) -> None:
    """Fit a device to what you measured on it, so that other jobs can be moved to it.

    Example: traincast device fit logs/*.log -o my-2080.yaml
    """
    from dataclasses import replace

    from traincast.devices.catalogue import load_device, match_device
    from traincast.devices.device_file import device_yaml
    from traincast.files.output import sealed, write_files
    from traincast.progress import progress
    from traincast.units import format_seconds
    from traincast.workloads.device_fit import fit_device
    from traincast.workloads.dlbs import read_dlbs_logs
    from traincast.workloads.load import load_workload

    if not is_yaml(output):
        raise InputError(f"{output}: a device file's name must end in .yaml")
    runs = read_dlbs_logs(path for path in measurements if _holds_logs(path))
    traces = [load_workload(path) for path in measurements if not _holds_logs(path)]
    measured_on = next(filter(None, (*(trace.device for trace in traces), *(run.device for run in runs))), "")
    sheet = load_device(device) if device else match_device(measured_on)
    if sheet is None:
        which = f'"{measured_on}" is not a GPU in the catalogue' if measured_on else "the measurements name no GPU"
        raise InputError(f"{which}; give a data sheet to start from with --device")
    with progress("Fitting"):
        fitted, comparisons = fit_device(sheet, traces, runs, load_workload(reference) if reference else None)
    inputs = [*measurements, *(Path(name) for name in (device, reference) if name)]
    heading = "# Fitted by traincast device fit.\n"
    text = sealed(heading + device_yaml(replace(fitted, name=output.stem)))
    write_files({output: text}, marks=[heading], inputs=inputs)

    rows = [
        [each.label, format_seconds(each.measured_s)]
        + [f"{seconds / each.measured_s - 1:+.1%}" for seconds in (each.before_s, each.after_s)]
        for each in comparisons
    ]
    print_table(["", "measured", "before", "fitted"], rows)
    say(f"Wrote {output}; give it as --device. These errors are on the fitted runs: expect more on other jobs.")


def _holds_logs(path: Path) -> bool:
    if path.is_dir():
        return any(path.rglob("*.log")) and not any(path.glob("*.json*"))
    return path.suffix.lower() in (".log", ".txt", ".out")
