"""How fast plans and fits are, in CPU time beside SimGrid's one ring on 1,024 hosts.

    python -m benchmarks.plan [--write]

Each is the whole command, in one process. Exits 1 if any is slower than its target.
"""

import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.doc_tables import write_table
from benchmarks.simgrid_ring import time_ring

BIG = "-t dgx-h100 --nodes 256 --global-batch 8192 --sequence 4096"
GPIPE = "--pp 8 --batch 1 --global-batch 16384 --sequence 1024 --set schedule=gpipe"
# The command, and its target as a share of the ring.
COMMANDS = {
    "Llama 3 70B on 1,024 GPUs": ("plan llama-3-70b -t dgx-h100 --nodes 128 --global-batch 2048 --sequence 8192", 0.12),
    "DeepSeek-V3 on 2,048": (f"plan deepseek-v3 {BIG}", 0.3),
    "Qwen3 235B on 2,048": (f"plan qwen-3-235b-a22b {BIG}", 0.3),
    "Llama 3 8B on 16, with its report": ("plan llama-3-8b -t dgx-h100 --nodes 2 --global-batch 64 -o plan", 0.12),
    "Llama 3 1B on 8 PCIe GPUs, likewise": ("plan llama-3-1b -t pcie-server --nodes 2 --global-batch 64 -o pcie", 0.12),
    "`--measured` with 100 rows": ("predict resnet50 -t dgx1-v100 --nodes 32 --measured measured.csv", 0.4),
    "`extrapolate` of 1,000 rows": ("extrapolate runs.csv -o filled.csv", 0.4),
    "GPipe with 16,384 micro-batches": (f"predict llama-3-8b -t dgx-h100 --nodes 1 {GPIPE}", 0.4),
    "The experiment `plan-rent`": ("run plan-rent -o rent --workers 1", 0.8),
}


def write_tables(folder):
    """Write 100 measured runs; and 100 series of ten sizes, of which the first three are measured."""
    noise = random.Random(0)

    def rate(nodes, batch):
        return round(2880 * nodes * (1 - 0.05 * nodes**0.3) * batch / (batch + 6) * noise.uniform(0.98, 1.02), 1)

    rows = [
        f"{nodes},{8 * nodes},{batch},{rate(nodes, batch)}" for nodes in range(1, 26) for batch in (32, 64, 96, 128)
    ]
    (folder / "measured.csv").write_text("\n".join(["nodes,gpus,batch,samples_per_s", *rows]))
    rows = [
        f"s{batch},resnet50,V100,{batch},{nodes},{8 * nodes},{rate(nodes, batch) if nodes < 4 else ''}"
        for batch in range(29, 129)
        for nodes in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    ]
    (folder / "runs.csv").write_text("\n".join(["series,model,gpu,batch_per_gpu,nodes,gpus,samples_per_s", *rows]))


def usage(command, folder):
    """Return the CPU seconds of a command and its workers, and its most memory in MiB."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # idle BLAS threads would count as CPU time
    words = [sys.executable, "-m", "traincast", *shlex.split(command)]
    child = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, child.returncode, used = os.wait4(child.pid, 0)
    if child.returncode:
        raise SystemExit(f"failed: traincast {command}")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def main():
    ring_s, rows, missed = time_ring().cpu_s, [], False
    print(f"     SimGrid, one ring on 1,024 hosts: {ring_s:.1f} s of CPU")
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder))
        for name, (command, target) in COMMANDS.items():
            cpu_s, mib = usage(command, folder)
            rows.append([name, f"{cpu_s:.1f} s", f"{mib:.0f} MiB", f"{cpu_s / ring_s:.2f}", f"{target}"])
            missed |= cpu_s > target * ring_s
            print("MISS" if cpu_s > target * ring_s else "ok  ", *rows[-1], sep="  ", flush=True)
    if "--write" in sys.argv:
        write_table("plan", [["Command", "CPU", "Memory", "Times SimGrid's ring", "Target"], *rows])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
