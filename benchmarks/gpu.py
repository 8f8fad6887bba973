"""Checks traincast on one real GPU, in under eight minutes: the GPU tests, and measured beside predicted jobs.

    python -m benchmarks.gpu [-o out/gpu]

Four CNNs and GPT-2 are each timed, traced, and recorded on fake tensors. Their step and allocated memory are then
predicted from the model's name, from the trace and from the fake recording. The folder gets `results.csv`, the
recordings and `tests.log`. What fails or runs out of time is named, the rest goes on, and the exit status is 1.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from traincast.devices.catalogue import match_device

ROOT = Path(__file__).parents[1]
LIMIT_S, TESTS_LIMIT_S = 465.0, 180.0
ONE_GPU = [
    "-t",
    "dgx-h100",
    "--nodes",
    "1",
    "--devices-per-node",
    "1",
    "--json",
]  # of any machine: --device replaces it


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    size: int  # an image's side, or a sample's tokens

    @property
    def flags(self) -> list[str]:
        """The same job, as `predict` takes it by name."""
        if self.model == "gpt2":
            return ["--sequence", str(self.size), "--precision", "fp16", "--set", "framework=pytorch"]
        return ["--set", f"image_size={self.size}", "--precision", "fp32"]


JOBS = (  # each fits a GPU of 12 GB
    Job("resnet50", 64, 224),
    Job("gpt2", 4, 1024),
    Job("inception3", 64, 299),
    Job("vgg16", 64, 224),
    Job("alexnet", 512, 224),
)


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    source: str  # of the prediction: name, trace or fake
    gpu: str = ""
    measured_step_s: float | None = None
    predicted_step_s: float | None = None
    measured_memory_bytes: float | None = None
    predicted_memory_bytes: float | None = None
    failure: str = ""

    def __str__(self) -> str:
        step = _beside(self.measured_step_s, self.predicted_step_s, 1e3, "ms")
        memory = _beside(self.measured_memory_bytes, self.predicted_memory_bytes, 1e-9, "GB")
        return f"{self.model:<11} from {self.source:<6} {self.failure or f'step {step}; memory {memory}'}"


def _beside(measured: float | None, predicted: float | None, scale: float, unit: str) -> str:
    if not (measured and predicted):
        return "not known"
    return f"{measured * scale:.2f} {unit}, predicted {predicted * scale:.2f} ({predicted / measured - 1:+.1%})"


def _python(words: Sequence[object], deadline: float, **variables: str) -> tuple[str, str]:
    """Return what a Python command printed, and why it failed if it did."""
    command, left_s = [sys.executable, *map(str, words)], deadline - time.monotonic()
    if left_s <= 0:
        return "", "out of time"
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=left_s, cwd=ROOT, env=os.environ | variables
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace"), "out of time"
    last = (done.stderr.strip() or done.stdout.strip() or "no output").splitlines()[-1]
    return done.stdout, last if done.returncode else ""


def run_tests(folder: Path, deadline: float) -> str:
    """Run the GPU tests, and return why they did not pass, if so."""
    words = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "tests/tracers/test_gpu.py"]
    output, failure = _python(words, deadline)
    (folder / "tests.log").write_text(output)
    return failure or ("" if " passed" in output else "all were skipped")


def compare(
    job: Job, folder: Path, deadline: float, device: str = "cuda", priced_as: str | None = None
) -> Iterator[Row]:
    """Yield a row for each way to predict the job. `priced_as` names the GPU where the catalogue does not know it."""
    train = ["-m", "benchmarks.gpu_job", job.model, job.batch, job.size]
    trace, fake = folder / f"{job.model}-trace", folder / f"{job.model}-fake"
    output, trace_failure = _python([*train, device, trace], deadline)
    if not output.startswith("{"):
        yield Row(job.model, job.batch, "trace", failure=trace_failure or "the job printed no times")
        return
    measured = json.loads(output.splitlines()[0])
    known = match_device(measured["gpu"])
    gpu = priced_as or (known.name if known else None)
    unknown = "" if gpu else f'"{measured["gpu"]}" is not in the catalogue; give --device'
    fake_failure = unknown or _python([*train, "fake", fake], deadline, CUDA_VISIBLE_DEVICES="")[1]
    requests = {
        "trace": ([trace, *(["--device", gpu] if gpu and device == "cuda" else [])], trace_failure),
        "name": ([job.model, "--batch", job.batch, *job.flags, "--device", gpu], unknown),
        "fake": ([fake, "--device", gpu], fake_failure),
    }
    for source, (words, failure) in requests.items():
        output, failure = (
            ("", failure) if failure else _python(["-m", "traincast", "predict", *words, *ONE_GPU], deadline)
        )
        predicted = {} if failure else json.loads(output)[0]
        steps = measured["step_s"], predicted.get("step_s")
        memory = measured["memory_bytes"], predicted.get("memory_bytes")
        yield Row(job.model, job.batch, source, measured["gpu"], *steps, *memory, failure)


def write_results(folder: Path, rows: Sequence[Row]) -> None:
    with (folder / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(asdict(rows[0])))
        writer.writeheader()
        writer.writerows(map(asdict, rows))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu"), metavar="DIR")
    parser.add_argument("--device", help="the GPU's name in the catalogue, or its file, if it is not recognised")
    given, deadline = parser.parse_args(arguments), time.monotonic() + LIMIT_S
    if failure := _python(["-c", "import torch; assert torch.cuda.is_available(), 'torch finds none'"], deadline)[1]:
        print(f"This benchmark needs a GPU: {failure}", file=sys.stderr)
        return 2
    (folder := given.output.absolute()).mkdir(parents=True, exist_ok=True)
    failure = run_tests(folder, time.monotonic() + TESTS_LIMIT_S)
    print(f"GPU tests: {failure or 'passed'} (see {folder / 'tests.log'})", flush=True)
    rows: list[Row] = []
    for job in JOBS:
        for row in compare(job, folder, deadline, priced_as=given.device):
            print(row, flush=True)
            rows.append(row)
        write_results(folder, rows)
    print(f"Wrote {folder / 'results.csv'}")
    return int(bool(failure) or any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
