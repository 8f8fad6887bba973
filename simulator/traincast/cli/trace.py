"""`traincast trace`: hands the process over to the tracers, which the simulator never imports."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option


def exec_tracers(action: str, flags: dict[str, object], command: list[str] | None = None) -> NoReturn:
    """Become `python -m traincast_tracers`, so that a launcher's signals and the exit code are the job's own."""
    given = {flag: value for flag, value in flags.items() if value is not None and value is not False}
    words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in given.items()]
    words += ["--", *command] if command else []
    os.execv(sys.executable, [sys.executable, "-P", "-m", "traincast_tracers", action, *words])


def _sheet(name: str) -> str:
    """Return a GPU's data sheet as the tracers take it."""
    from traincast.devices.catalogue import load_device

    gpu = load_device(name)
    sheet = {key: getattr(gpu, key) for key in ("sms", "memory_bytes", "memory_bandwidth", "fp32_flops")}
    maker = "NVIDIA " if gpu.compute_capability else ""
    return json.dumps(sheet | {"name": maker + gpu.name.upper(), "capability": gpu.compute_capability})


def trace(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for each rank's trace.")],
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND", help="The job, unmodified.")] = None,
    model: Annotated[str | None, Option(help="Train this torchvision classifier instead of a command.")] = None,
    batch: Annotated[int | None, Option(help="Samples a device takes in a step. Default: as seen, or 32.")] = None,
    steps: Annotated[int | None, Option(help="Steps to profile. Default: 5.")] = None,
    warmup: Annotated[int | None, Option(help="Steps to skip first. Default: 3.")] = None,
    timed_steps: Annotated[int | None, Option(help="Steps to time unprofiled. Default: twice --steps.")] = None,
    precision: Annotated[str | None, Option(help="With --model: fp32 (default), tf32, fp16, amp or bf16.")] = None,
    image_size: Annotated[int | None, Option(help="With --model. Default: 224, or 299 for inception3.")] = None,
    cpu: Annotated[bool, Option("--cpu", help="With --model: train on the CPU even where there are GPUs.")] = False,
    name: Annotated[str | None, Option(help="What reports call the model.")] = None,
    stop: Annotated[bool, Option("--stop", help="End the job once it is recorded.")] = False,
    fake: Annotated[bool, Option("--fake", help="Run the command on fake tensors: no GPU is needed.")] = False,
    device: Annotated[str | None, Option(help="With --fake: the GPU that the script finds. Default: an A100.")] = None,
    allow_network: Annotated[bool, Option("--allow-network", help="With --fake: let it reach other hosts.")] = False,
    unprotected: Annotated[
        bool, Option("--unprotected", help="With --fake: let it change real files. For a throw-away container.")
    ] = False,
    anonymize: Annotated[bool, Option("--anonymize", help="Leave out host names and paths.")] = False,
) -> None:
    """Record a few steps of a training job, alone or under mpirun, torchrun or srun.

    \b
    Examples:
      traincast trace --fake -o traces/mine -- python train.py
      mpirun -n 2 --bind-to none traincast trace --model resnet50 -o traces/resnet50
      traincast trace -o traces/mine --stop -- torchrun --nproc-per-node 8 train.py
    """
    flags: dict[str, object] = {"output": output, "model": model, "batch": batch, "precision": precision}
    flags |= {"steps": steps, "warmup": warmup, "timed-steps": timed_steps, "image-size": image_size, "fake": fake}
    flags |= {"allow-network": allow_network, "unprotected": unprotected, "gpu": device and _sheet(device)}
    exec_tracers("trace", flags | {"cpu": cpu, "name": name, "stop": stop, "anonymize": anonymize}, command)
