"""What a writer returns, and what all launch scripts share."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from traincast.files.text import printable
from traincast.strategies.job import Job
from traincast.units import counted

SCRIPT = "launch.sh"
FIRST_STEPS = 100  # a first run only shows that the job starts, and how fast it is

_NCCL_ALGORITHMS = ("ring", "tree", "nvls", "pat")


@dataclass
class Launch:
    title: str
    lines: list[str]  # the options that decide the speed, in the framework's words
    files: dict[str, str]  # by name
    differences: list[str] = field(default_factory=list)  # from the job that was timed


def comment(text: str) -> str:
    """Return one line of comment in a script, whatever a user's name for something holds."""
    return f"# {' '.join(printable(text).split())}"


def flag_lines(flags: Mapping[str, object]) -> list[str]:
    """Return each flag with its quoted value. True is a bare flag; False and None are left out."""
    return [
        f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]


def script(
    job: Job, about: Iterable[str], command: Iterable[str], environment: Mapping[str, str] = {}, setup: str = ""
) -> str:
    """Return a script that each node runs. `command` and `setup` are shell text, in which users' words are quoted."""
    nodes, config = len(job.allocation.nodes), job.config
    exports = dict(environment)
    if config.algorithm in _NCCL_ALGORITHMS:
        exports["NCCL_ALGO"] = f"{'allgather' if config.algorithm == 'pat' else 'allreduce'}:{config.algorithm}"
    if config.protocol != "auto":
        exports["NCCL_PROTO"] = config.protocol.upper()
    gpus = f"{job.ranks:,} GPUs in all" if job.allocation.uneven else counted(job.allocation.per_node, "GPU")
    where = "Run it once on each node, with MASTER_ADDR and NODE_RANK set; srun sets the rank. " if nodes > 1 else ""
    lines = [
        "#!/usr/bin/env bash",
        comment(f"{job.workload.name} on {counted(nodes, 'node')} of {gpus}."),
        comment(f"{where}Arguments are passed on."),
        *map(comment, about),
        "set -euo pipefail",
        'HERE=$(cd "$(dirname "$0")" && pwd)' if "$HERE" in " ".join(command := list(command)) + setup else "",
        'NODE_RANK="${NODE_RANK:-${SLURM_NODEID:-0}}"',
        'MASTER_ADDR="${MASTER_ADDR:?the address of the first node}"' if nodes > 1 else "MASTER_ADDR=127.0.0.1",
        'MASTER_PORT="${MASTER_PORT:-29500}"',
        *(f"export {name}={shlex.quote(value)}" for name, value in exports.items()),
        setup,
        " \\\n  ".join([*command, '"$@"']),
    ]
    return "\n".join(filter(None, lines)) + "\n"


def torchrun(job: Job) -> list[str]:
    per_node = "gpu" if job.allocation.uneven else job.allocation.per_node
    return [
        f"torchrun --nnodes {len(job.allocation.nodes)} --nproc-per-node {per_node}",
        '--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"',
    ]


def layers_by_chunk(job: Job) -> list[int]:
    return [sum(block.is_layer for block in chunk.blocks) for chunk in job.chunks]


def shard_gpus(job: Job) -> int:
    """Return how many data-parallel GPUs share one copy of the state."""
    return job.shard_groups["dp"][0].size if job.config.sharded_stage else 1
