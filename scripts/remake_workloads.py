"""Record the built-in CNNs again with our tracer, and rewrite their workload files.

    python scripts/remake_workloads.py [MODEL ...]

Needs the `trace` extra and no GPU. Only each operation's FLOPs and bytes and the gradients' order reach a prediction,
so neither this machine's speed nor the small batch matters.
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from traincast.devices.op import Op
from traincast.workloads.cnns import DEFAULT_BATCH
from traincast.workloads.load import load_workload
from traincast.workloads.retarget import is_kernel
from traincast.workloads.workload import Provenance, Traced, Workload
from traincast.workloads.workload_file import DATA, save_workload

TRACE_OPTIONS = ["--cpu", "--batch", "2", "--warmup", "2", "--steps", "2", "--timed-steps", "2", "--anonymize"]


def kernels_only(step: Workload) -> Workload:
    """Keep what would be a kernel on a GPU without DDP, with the optimiser's work as one operation."""
    ops: list[Op] = []
    kept_up_to = []
    for op in step.ops:
        buffer_copy = op.name == "aten::copy_" and not op.bytes
        if op.phase != "optimizer" and is_kernel(op) and not buffer_copy:
            ops.append(replace(op, seconds=round(op.seconds, 6)))
        kept_up_to.append(len(ops) - 1)
    updates = [op for op in step.ops if op.phase == "optimizer" and op.kind != "host"]
    traffic = sum((op.bytes or 0) + op.fixed_bytes for op in updates)
    seconds = round(sum(op.seconds for op in updates), 6)
    ops.append(Op("SGD with momentum", "optimizer", "elementwise", seconds, flops=0, bytes=0, fixed_bytes=traffic))
    source = f"Recorded on a CPU with torch {version('torch')} and torchvision {version('torchvision')}."
    return replace(
        step,
        ops=tuple(ops),
        gradients=tuple(replace(g, ready_after=kept_up_to[g.ready_after]) for g in step.gradients),
        provenance=Provenance("measured", source),
        exchanges=(),
        blocks=(),
        defaults=(),
        input=None,
        jitter=None,
        traced=Traced(),
    )


def remake(model: str, output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "traincast", "trace", "--model", model, "-o", folder, *TRACE_OPTIONS]
        subprocess.run(command, check=True)
        save_workload(kernels_only(load_workload(Path(folder))), output)


if __name__ == "__main__":
    for name in sys.argv[1:] or DEFAULT_BATCH:
        remake(name, DATA / f"{name}.json.gz")
