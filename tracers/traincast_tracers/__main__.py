"""`python -m traincast_tracers trace|bench`: what `traincast trace` and `traincast bench` run."""

import argparse
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from traincast_tracers.errors import UsageError, say
from traincast_tracers.launchers import warn_if_bound_to_one_core
from traincast_tracers.output import check_folder
from traincast_tracers.settings import Settings

_PRECISIONS = {"fp32": "fp32", "tf32": "tf32", "fp16": "fp16", "amp": "fp16", "bf16": "bf16"}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmg])(i?))?(b?)", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _size(text: str) -> int:
    """A bare prefix (`8M`) is binary, as in nccl-tests."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f'"{text}" is not a size; write it like "4K", "25 MiB" or "100 MB"')
    power = "kmg".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * float((1000 if match[4] and not match[3] else 1024) ** power))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m traincast_tracers", description="Record a training job, or measure a network.")
    commands = parser.add_subparsers(dest="action", required=True)
    trace = commands.add_parser("trace", help="record a few steps", epilog="example: trace -o run -- python train.py")
    trace.add_argument("-o", "--output", required=True, metavar="DIR")
    trace.add_argument("--model", help="train this torchvision classifier instead of running a command")
    trace.add_argument("--batch", type=int, help="samples a device takes in a step")
    trace.add_argument("--steps", type=int, help="steps to profile")
    trace.add_argument("--warmup", type=int, help="steps to skip first")
    trace.add_argument("--timed-steps", type=int, help="steps to time with the profiler off")
    trace.add_argument("--precision", type=str.lower, choices=list(_PRECISIONS), help="with --model")
    trace.add_argument("--image-size", type=int, help="with --model")
    trace.add_argument("--cpu", action="store_true", help="with --model: leave the GPUs alone")
    trace.add_argument("--name", help="what reports call the model")
    trace.add_argument("--stop", action="store_true", help="end the job once it is recorded")
    trace.add_argument("--fake", action="store_true", help="run the command on fake tensors, with no GPU")
    trace.add_argument("--gpu", type=json.loads, help=argparse.SUPPRESS)  # the data sheet of traincast's --device
    trace.add_argument("--allow-network", action="store_true", help="with --fake: let the command reach other hosts")
    trace.add_argument("--unprotected", action="store_true", help="with --fake: let the command change real files")
    trace.add_argument("--anonymize", action="store_true", help="leave out host names and paths")
    trace.add_argument("command", nargs=argparse.REMAINDER, help="the job's command line, after --")
    bench = commands.add_parser("bench", help="measure collectives", epilog="example: bench -o net.log")
    bench.add_argument("-o", "--output", required=True, metavar="LOG")
    bench.add_argument("--operations", default="all-reduce", help="comma-separated, or all")
    bench.add_argument("--min-bytes", type=_size, default=1024)
    bench.add_argument("--max-bytes", type=_size)
    bench.add_argument("--factor", type=int, default=2, help="between one size and the next")
    bench.add_argument("--iterations", type=int, help="for each size")
    bench.add_argument("--cpu", action="store_true", help="measure gloo even where there are GPUs")
    bench.add_argument("--anonymize", action="store_true", help="number the hosts instead of naming them")
    return parser


def _need_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(
            "this command needs PyTorch, of the extra traincast[trace]; install it with: pip install torch"
        )


def _trace(given: argparse.Namespace) -> int:
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if bool(command) == bool(given.model):
        raise UsageError("give either --model NAME or a command after --, as in: trace -o DIR -- python train.py")
    counts = {name: getattr(given, name) for name in ("steps", "warmup", "timed_steps")}
    counts = {name: count for name, count in counts.items() if count is not None}
    if given.fake and (given.model or counts):
        raise UsageError("--fake records one step of a command; leave out --model, --steps, --warmup and --timed-steps")
    if (given.allow_network or given.unprotected) and not given.fake:
        raise UsageError("--allow-network and --unprotected go with --fake; a real trace has no wall")
    if given.gpu and not given.fake:
        raise UsageError("--device goes with --fake; a real trace is of the GPU that the job runs on")
    flags = {"batch": given.batch, "name": given.name, "anonymize": given.anonymize, "fake": given.fake}
    settings = Settings(given.output, stop=given.stop or given.fake, gpu=given.gpu, **counts, **flags)
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):  # or the profiler logs their absence as an error
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if command:
        from traincast_tracers.fake.launch import run_fake
        from traincast_tracers.inject import run_traced

        if given.precision or given.image_size is not None or given.cpu:
            raise UsageError("--precision, --image-size and --cpu go with --model; a script chooses its own")
        if given.fake:
            return run_fake(command, settings, protected=not given.unprotected, network=given.allow_network)
        run_traced(command, settings)
    if given.image_size is not None and given.image_size < 1:
        raise UsageError(f"--image-size: must be at least 1; got {given.image_size}")
    _need_torch()
    from traincast_tracers.classifier import trace_classifier

    check_folder(Path(given.output))
    precision = _PRECISIONS[given.precision or "fp32"]
    return 0 if trace_classifier(given.model, settings, precision, given.image_size, cpu=given.cpu) else 1


def _bench(given: argparse.Namespace) -> int:
    _need_torch()
    from traincast_tracers.bench import Sweep, bench, parse_operations

    sweep = Sweep(parse_operations(given.operations), given.min_bytes, given.max_bytes, given.factor, given.iterations)
    bench(sweep, Path(given.output), cpu=given.cpu, anonymize=given.anonymize)
    return 0


def main(arguments: list[str] | None = None) -> int:
    try:
        given = _parser().parse_args(arguments)
        warn_if_bound_to_one_core()
        return _trace(given) if given.action == "trace" else _bench(given)
    except UsageError as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
