"""What tracing costs a job, and whether the workload's step time is the untraced job's.

    python -m benchmarks.tracer_overhead [--write]    about 2.5 minutes on Linux; exits 1 if a target is missed

A traced and an untraced copy of one script share a core and take turns: each stops itself, threads and all, until it
is continued. Drift in the machine's speed thus hits both alike. Every trial starts fresh processes, since memory
layout alone moves a process's speed, and a figure is the median over the trials.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, stdev

from benchmarks.doc_tables import show_table

SPEED_TARGET, STEP_TARGET = 0.01, 0.03
TRIALS_S = 140  # no pair of trials starts that would end after this
FIRST_TIMED = 11  # on a CPU, by default: 3 warm-up steps, 1 to prime the profiler, 5 profiled, 2 to settle
DEFAULT_TIMED, TURNS = 10, 60


def job(pauses: int, skip: range) -> None:
    """Train a small ResNet, printing each step's seconds, and stop before each step from `pauses` on but `skip`."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Block(nn.Sequential):
        def forward(self, x):
            return torch.relu(x + super().forward(x))

    def layer(channels):
        return nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16)

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    blocks = [Block(*layer(16), nn.ReLU(), *layer(16)) for _ in range(8)]
    model = nn.Sequential(*layer(3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    batches = iter(DataLoader(TensorDataset(torch.randn(2048, 3, 24, 24), torch.randint(10, (2048,))), batch_size=8))
    for step in range(256):
        if step >= pauses and step not in skip:
            signal.raise_signal(signal.SIGSTOP)
        start = time.perf_counter()
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        print(time.perf_counter() - start, flush=True)


class Job:
    def __init__(self, tracing: list[str], skip: range = range(0)) -> None:
        steps = FIRST_TIMED - 1, skip.start, skip.stop
        command = [*tracing, sys.executable, "-m", __spec__.name, "--job", *map(str, steps)]
        # Without these, glibc returns freed tensors to the kernel or not as layout has it: several percent either way.
        steady = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | steady)

    def wait(self, steps: int) -> list[float]:
        if not os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]):
            sys.exit("the job ended early")
        return [float(self.process.stdout.readline()) for _ in range(steps)]

    def turn(self, steps: int = 1) -> list[float]:
        os.kill(self.process.pid, signal.SIGCONT)
        return self.wait(steps)


class Pair:
    """The two copies, stopped one step before the traced one's timed steps."""

    def __init__(self, folder: str, timed_steps: int, skip: range = range(0)) -> None:
        tracing = [sys.executable, "-m", "traincast_tracers", "trace", "-o", folder, f"--timed-steps={timed_steps}"]
        self.jobs = Job([*tracing, "--"], skip), Job([])

    def __enter__(self) -> tuple[Job, Job]:
        core = max(os.sched_getaffinity(0))
        for each in self.jobs:
            each.wait(FIRST_TIMED - 1)
            for thread in Path(f"/proc/{each.process.pid}/task").iterdir():
                os.sched_setaffinity(int(thread.name), {core})
        return self.jobs

    def __exit__(self, *_: object) -> None:
        for each in self.jobs:
            each.process.kill()
            each.process.communicate()


def speed_trial(folder: str) -> tuple[float, float]:
    """Return traced over untraced step time while the tracer times steps, and once it has finished."""
    with Pair(folder, TURNS) as (traced, untraced):
        ratios = [traced.turn()[0] / untraced.turn()[0] for _ in range(1 + 2 * TURNS)]
    return median(ratios[1:TURNS]), median(ratios[TURNS + 1 :])


def step_trial(folder: str) -> float:
    """Return the workload's step over the untraced steps just before and after the tracer's, at default settings."""
    from traincast.workloads.load import load_workload

    with Pair(folder, DEFAULT_TIMED, skip=range(FIRST_TIMED, FIRST_TIMED + DEFAULT_TIMED)) as (traced, untraced):
        before = [untraced.turn()[0] for _ in range(DEFAULT_TIMED // 2 + 1)][1:]
        traced.turn(1 + DEFAULT_TIMED)  # with no stop, which the tracer would count as part of a step
        after = [untraced.turn()[0] for _ in range(DEFAULT_TIMED // 2)]
    workload = load_workload(folder)
    return (workload.compute_s + (workload.input.batch_s if workload.input else 0)) / median(before + after)


def main() -> int:
    start, rounds = time.monotonic(), []
    while len(rounds) < 3 or (time.monotonic() - start) * (1 + 1 / len(rounds)) < TRIALS_S:
        with tempfile.TemporaryDirectory() as folder:
            rounds.append((*speed_trial(str(Path(folder, "speed"))), step_trial(str(Path(folder, "step")))))
    names = ("One of the timed steps", "A step after the recording", "The workload's step time")
    missed, rows = False, [["", f"Median of {len(rounds)} trials", "Standard deviation"]]
    targets = (SPEED_TARGET, SPEED_TARGET, STEP_TARGET)
    for name, target, ratios in zip(names, targets, zip(*rounds, strict=True), strict=True):
        missed |= abs(median(ratios) - 1) > target
        rows.append([name, f"{median(ratios) - 1:+.1%}", f"{stdev(ratios):.1%}"])
    show_table("overhead", rows, write="--write" in sys.argv)
    return int(missed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(int(sys.argv[2]), range(int(sys.argv[3]), int(sys.argv[4])))
    else:
        sys.exit(main())
