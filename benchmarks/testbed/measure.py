"""Takes the measurements that a folder still lacks: the traces and benchmarks to predict from, and the runs."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, pairwise
from pathlib import Path
from queue import SimpleQueue

import msgspec
import numpy as np
from benchmarks.testbed.cases import SLOW_GBIT, Case, Job
from benchmarks.testbed.network import Network, built, cores, missing, run
from benchmarks.testbed.store import Launch, Store

from traincast.workloads.load import load_workload

TRAINCAST = [sys.executable, "-m", "traincast"]
# Paced jobs keep a K80's time at these batches. A step then takes about as long as sending its gradients.
PACE_DEVICE = "k80"
PACE_BATCH = {"resnet50": 32, "inception3": 32, "alexnet": 512, "vgg16": 32}
BENCH_BYTES = 2**25  # the largest all-reduce, about a bucket; below 1 Gbit/s it is cut to take no longer
PROFILED_STEPS = 2
TIMED_STEPS = {"paced": 2, "real": 6}
OTHER_STEPS = 5  # the tracer's: two to warm up, one to prime the profiler, two to settle after it


def prepared(parser: argparse.ArgumentParser, output: Path) -> Store:
    """Return the folder of measurements, or exit if this machine cannot run the testbed."""
    if reason := missing():
        parser.error(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the namespaces are removed
    output.mkdir(parents=True, exist_ok=True)
    return Store(output.resolve())


def measure(cases: Sequence[Case], store: Store, runs: int) -> None:
    store.folder.mkdir(parents=True, exist_ok=True)
    for model in {job.model for case in cases for job in case.jobs if job.paced}:
        if not store.pace(model).exists():
            store.pace(model).write_text(json.dumps(pace_of(model)))
    with built() as network:
        bench({case.gbit for case in cases} | {None for case in cases if not case.jobs[0].paced}, store, network)
        for paced in (False, True):
            own = [case for case in cases if case.jobs[0].paced == paced]
            for number in range(runs):
                if left := [case for case in own if len(store.runs(case)) <= number]:
                    _launch(left, number, store, network)
                # After the first run and before the second, since a shared machine's speed drifts.
                trace_alone([job for case in own for job in case.jobs], store)
                _trace_slow([case.jobs[0] for case in own if case.from_slow_trace], store, network)


def pace_of(model: str) -> dict[str, object]:
    """Return a built-in workload as a pace file: its tensors in blocks, and forward's time shared as backward's is."""
    workload = load_workload(model, device=PACE_DEVICE, batch=PACE_BATCH[model])
    clock = np.cumsum([op.seconds for op in workload.ops]).tolist()
    forward_s = clock[[op.phase for op in workload.ops].index("backward") - 1]
    ready = [forward_s, *(clock[gradient.ready_after] for gradient in workload.gradients)]
    ratio = forward_s / (ready[-1] - forward_s)
    tensors = [
        (_block(gradient.name), [gradient.bytes, (end - start) * ratio, end - start])
        for gradient, (start, end) in zip(workload.gradients, pairwise(ready), strict=True)
    ]
    blocks = [[tensor for _, tensor in block] for _, block in groupby(reversed(tensors), lambda named: named[0])]
    return {"blocks": blocks, "buffers": workload.buffer_bytes, "update_s": clock[-1] - ready[-1]}


def _block(name: str) -> list[str]:
    """Return `layer1.0` of `layer1.0.conv1.weight`, and `fc` of `fc.bias`."""
    parts = name.split(".")
    return parts[:2] if parts[1].isdigit() else parts[:1]


def _say(what: str) -> None:
    print(time.strftime("%H:%M:%S"), what, file=sys.stderr, flush=True)


def _is_traced(folder: Path) -> bool:
    facts = folder / "rank0.traincast.json"
    return facts.exists() and json.loads(facts.read_text())["complete"]


def _trace_command(job: Job, store: Store, slow: bool = False) -> list[object]:
    timed = TIMED_STEPS[job.kind]
    script = [sys.executable, "-m", "benchmarks.testbed.job", job.model, OTHER_STEPS + PROFILED_STEPS + timed]
    script += ["--pace", store.pace(job.model)] * job.paced + ["--fsdp"] * (job.strategy == "fsdp")
    options = ["--name", job.model, "--warmup", 2, "--steps", PROFILED_STEPS, "--timed-steps", timed]
    return [*TRAINCAST, "trace", "-o", store.trace(job, slow), *options, "--", *script]


def trace_alone(jobs: Sequence[Job], store: Store) -> None:
    """Trace each job on one node: two at a time, each on its own core, as the two ranks of a real run are."""
    free: SimpleQueue[int] = SimpleQueue()
    for core in cores()[:2]:
        free.put(core)

    def trace(job: Job) -> None:
        core = free.get()
        try:
            _say(store.trace(job).name)
            run(["taskset", "-c", core, *_trace_command(job, store)])
        finally:
            free.put(core)

    left = {store.trace(job): job for job in reversed(jobs) if not _is_traced(store.trace(job))}
    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(trace, left.values()))


def _trace_slow(jobs: Sequence[Job], store: Store, network: Network) -> None:
    for job in jobs:
        if not _is_traced(store.trace(job, slow=True)):
            _say(store.trace(job, slow=True).name)
            network.limit(SLOW_GBIT)
            network.mpirun(Job(job.model).hosts, _trace_command(job, store, slow=True), pinned=not job.paced)


def bench(rates: set[float | None], store: Store, network: Network) -> None:
    """On unlimited links a rank's one core sets the rate, which tells what a byte costs it."""
    for gbit in rates:
        if not store.bench(gbit).exists():
            _say(store.bench(gbit).name)
            network.limit(gbit)
            largest = round(BENCH_BYTES * min(gbit, 1)) if gbit else 2 * BENCH_BYTES
            options = ["--cpu", "--min-bytes", "128K", "--max-bytes", largest]
            network.mpirun(Job("").hosts, [*TRAINCAST, "bench", "-o", store.bench(gbit), *options], pinned=not gbit)


def _launch(cases: list[Case], number: int, store: Store, network: Network) -> None:
    kind = cases[0].jobs[0].kind
    _say(f"run {number + 1}: {len(cases)} {kind} cases")
    nodes = sorted({host for case in cases for job in case.jobs for host in job.hosts})
    launch = Launch(f"{kind}{number}", number, cases, nodes, network, str(store.folder))
    orders = Path(network.folder, "launch.json")
    orders.write_bytes(msgspec.json.encode(launch))
    network.mpirun(nodes, [sys.executable, "-m", "benchmarks.testbed.ranks", orders], pinned=kind == "real")
