"""How fast steps are simulated: beside SimGrid and the per-message reference, and from 13,000 to 130,000 GPUs.

    python -m benchmarks.speed [--write]

Times are CPU seconds, the least of a few runs, with no route or link kept from the run before. Memory is the peak
that Python and NumPy allocate, except for the whole command, where it is the process's. Exits 1 if a target is missed.
"""

import os
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle BLAS threads would count as CPU time
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from benchmarks.doc_tables import write_table
from benchmarks.simgrid_ring import BYTES, time_ring

from reference import cases, schedules
from reference.messages import Network
from traincast.config.settings import Settings
from traincast.engine import link_scheduler
from traincast.engine.simulate import simulate, simulate_together
from traincast.files.document import Document
from traincast.network.load import load_topology, overridden, to_topology, topology_document
from traincast.strategies.allocation import allocate
from traincast.strategies.build import build_program, place
from traincast.studies.sizes import requests_of
from traincast.workloads.load import load_workload

FASTER = 1000  # times SimGrid's ring, for a step on 1,024 GPUs
COMMAND_SHARE = 1 / 5  # of SimGrid's ring
COMMAND_BYTES = 2**30
GROWTH = 12  # in time and in memory, for ten times the GPUs
SIZES = (1_625, 16_250)  # nodes of 8 GPUs
REFERENCE_RANKS = 256

SHAPES = {
    "switch": {},
    "leaf-spine": {"nodes_per_leaf": 32, "oversubscription": 2},
    "fat-tree": {"nodes_per_leaf": 32, "leaves_per_pod": 16},
    "rail": {},
    "torus": {"dimensions": 3},
    "dragonfly": {"nodes_per_router": 4, "routers_per_group": 16},
}
STRATEGIES = {
    "DDP": {},
    "Horovod": {"strategy": "horovod"},
    "FSDP": {"strategy": "fsdp"},
    "FSDP, hybrid": {"strategy": "fsdp", "shard_nodes": 5},
    "BytePS": {"strategy": "byteps"},
    "Parameter servers": {"strategy": "parameter-server"},
    "Parameter servers, asynchronous": {"strategy": "parameter-server", "synchronous": False},
}
SPLIT_FASTER = 300
SHARDED = "gpt-7b -t dgx-h100 --strategy fsdp"
COMMANDS = {
    "ResNet50 on 131,072 GPUs": "resnet50 -t dgx-h100 --nodes 16384",
    "GPT-175B on 1,024 GPUs": "gpt-175b -t dgx-h100 --nodes 128 --tp 8 --pp 8 --batch 1 --global-batch 1024",
    "Llama 3 405B on 16,384": "llama-3-405b -t dgx-h100 --nodes 2048 --tp 8 --pp 16 --batch 1 --global-batch 2048",
    "DeepSeek-V3 on 2,048": "deepseek-v3 -t dgx-h100 --nodes 256 --ep 64 --pp 16 --batch 1 --global-batch 15360",
}
WORKLOAD = load_workload("resnet50", device="h100")


def step(topology, nodes, settings=None, runs=1):
    for cached in (allocate, link_scheduler.shared_links, link_scheduler._contest):
        cached.cache_clear()
    program = build_program(place(WORKLOAD, Settings(**settings or {}), topology, nodes))
    for _ in range(runs):
        program.results.clear()
        simulate(program)


def cpu_s(work, budget_s=0.15):
    times = []
    while sum(times) < budget_s:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(topology, nodes, settings):
    """Later steps repeat the first ones' arrays, and tracing every allocation is slow, so two steps are run."""
    step(topology, 1)  # empties the caches
    tracemalloc.start()
    simulate_together([build_program(place(WORKLOAD, Settings(**settings), topology, nodes))], steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def command(arguments):
    """Return the CPU seconds and peak bytes of the whole command."""
    process = subprocess.Popen(
        [sys.executable, "-m", "traincast", "predict", *arguments.split()], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("traincast predict failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def split_job(model, nodes, **values):
    return requests_of((model,), "dgx-h100", [nodes], Document(values, "benchmark"))[0].case.job()


def experts(nodes):
    """Return the CPU seconds and peak bytes of routing and simulating a step with groups of 64 experts."""

    def work():
        allocate.cache_clear()
        simulate(build_program(split_job("deepseek-v3:layers=5", nodes, ep=64, framework="megatron")))

    seconds = cpu_s(work)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def reference_ring():
    net = Network(cases.cluster(REFERENCE_RANKS))
    schedules.ring_all_reduce(net, range(REFERENCE_RANKS), [0], BYTES)
    net.run()


def engine_ring():
    cases.collective_s(cases.cluster(REFERENCE_RANKS), range(REFERENCE_RANKS), BYTES)


def time_text(seconds):
    return f"{seconds:.2f} s" if seconds > 0.1 else f"{seconds * 1e3:.1f} ms"


def single_figures():
    """Yield what was timed, its figures in words, and whether they are within their limits."""
    # Commands come first: a child starts with its parent's peak memory.
    commands = {name: min(command(arguments) for _ in range(2)) for name, arguments in COMMANDS.items()}
    one_s, many_s = (min(command(f"{SHARDED} --set accumulation={count}") for _ in range(2))[0] for count in (1, 16))
    ring_s, dgx = time_ring().cpu_s, load_topology("dgx-h100")
    yield "SimGrid, one ring all-reduce on 1,024 hosts", time_text(ring_s), True
    both = f"{time_text(cpu_s(reference_ring))}, and {time_text(cpu_s(engine_ring))}"
    yield f"One ring on {REFERENCE_RANKS} ranks: the per-message reference, and the engine", both, True
    pipeline = build_program(split_job("gpt-175b", 128, tp=8, pp=8, accumulation=64))
    for name, work, least in [
        ("Place, build and simulate a DDP step on 128 nodes of 8 GPUs", partial(step, dgx, 128), FASTER),
        ("The same on one switch of 1,024 nodes of 1 GPU", partial(step, cases.topology(), 1024), FASTER),
        ("Simulate GPT-175B: tp 8, pp 8, dp 16, 64 micro-batches", partial(simulate, pipeline), SPLIT_FASTER),
    ]:
        seconds = cpu_s(work, 0.5)
        yield name, f"{time_text(seconds)}, 1/{ring_s / seconds:,.0f} of the ring", seconds * least <= ring_s
    seconds = cpu_s(partial(step, dgx, 128, runs=8), 1.0)
    yield "Build that DDP step and simulate it eight times", time_text(seconds), True
    for name, (seconds, size) in commands.items():
        figures = f"{time_text(seconds)}, {seconds / ring_s:.2f} of the ring; {size / 2**20:.0f} MiB"
        yield f"The whole `predict` of {name}", figures, seconds < COMMAND_SHARE * ring_s and size < COMMAND_BYTES
    figures = f"{time_text(many_s)}, {many_s / one_s:.2f} times one pass"
    yield "The whole `predict` of GPT-7B under FSDP with 16 passes", figures, many_s <= 2 * one_s
    seconds = command("resnet50 -t dgx-h100 --strategy parameter-server --set synchronous=false")[0]
    yield "The whole `predict` with asynchronous servers, at five sizes", time_text(seconds), True


def growth_figures():
    """Yield a name, and for each shape the seconds and bytes at the two sizes."""
    for strategy, settings in STRATEGIES.items():
        runs = []
        for shape, sizes in SHAPES.items():
            topology = to_topology(overridden(topology_document("dgx-h100"), {"network": {"shape": shape} | sizes}))
            timed = [cpu_s(partial(step, topology, nodes, settings)) for nodes in SIZES]
            runs.append([timed, [peak_bytes(topology, nodes, settings) for nodes in SIZES]])
        yield strategy, np.array(runs)
    yield "Experts in groups of 64 (rail only)", np.array([np.transpose([experts(nodes) for nodes in (1_600, 16_000)])])


def main():
    met, speed = [], [["What", "CPU time"]]
    growth = [["Strategy", "Time at 130,000 GPUs, at most", "Growth", "Memory, at most", "Growth"]]

    def report(table, row, passed):
        met.append(passed)
        table.append(row)
        print("ok  " if passed else "MISS", "; ".join(row), flush=True)

    for name, figures, passed in single_figures():
        report(speed, [name, figures], passed)
    for name, runs in growth_figures():
        (seconds, size), times = runs[:, :, 1].max(axis=0), (runs[:, :, 1] / runs[:, :, 0]).max(axis=0)
        row = [name, time_text(seconds), f"{times[0]:.1f}", f"{size / 2**20:.0f} MiB", f"{times[1]:.1f}"]
        report(growth, row, times.max() <= GROWTH)
    if "--write" in sys.argv:
        write_table("speed", speed)
        write_table("growth", growth)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
