"""Measures collectives through torch.distributed, as a training job calls them, and logs them as nccl-tests does.

A time is the mean of calls made back to back, on the slowest rank. torch.distributed offers one form of each
collective, so the log's out-of-place and in-place columns are two rounds of the same call.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from traincast_tracers.errors import UsageError, advice, describe, say
from traincast_tracers.output import check_folder, draft_of
from traincast_tracers.world import World, barrier, joined, sized_launch

_OPENING = "# traincast bench"
ROUND_S = 0.25  # what a round aims to last, unless --iterations is given
MIN_ITERATIONS, MAX_ITERATIONS = 3, 50
LONG_CALL_S = 0.4  # with no --max-bytes the sweep ends at the first such call: latency no longer shows in it
DEFAULT_MAX_BYTES = {"gloo": 2**27, "nccl": 2**30}
MAX_BYTES = 2**36
_FLOAT_BYTES = 4
_SHARD_ALIGNMENT = 16  # bytes; nccl-tests rounds each rank's slice down to it, since NCCL is slower on other sizes


@dataclass(frozen=True)
class Call:
    """A collective that is ready to run. Each rank gives its rank plus one; `expected` has a value for each slice."""

    run: Callable[[], object]
    result: Tensor
    expected: list[float]


def _all_reduce(data: Tensor, world: World) -> Call:
    return Call(lambda: dist.all_reduce(data), data, [world.size * (world.size + 1) / 2])


def _all_gather(data: Tensor, world: World) -> Call:
    part = data[: len(data) // world.size].clone()
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return Call(lambda: gather(data, part), data, [rank + 1 for rank in range(world.size)])


def _reduce_scatter(data: Tensor, world: World) -> Call:
    part = data[: len(data) // world.size].clone()
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return Call(lambda: scatter(part, data), part, [world.size * (world.size + 1) / 2])


def _broadcast(data: Tensor, _world: World) -> Call:
    return Call(lambda: dist.broadcast(data, 0), data, [1])


def _all_to_all(data: Tensor, world: World) -> Call:
    result = torch.empty_like(data)
    return Call(lambda: dist.all_to_all_single(result, data), result, [rank + 1 for rank in range(world.size)])


def _send_receive(data: Tensor, world: World) -> Call:
    result, after, before = torch.empty_like(data), (world.rank + 1) % world.size, (world.rank - 1) % world.size
    both = [dist.P2POp(dist.irecv, result, before), dist.P2POp(dist.isend, data, after)]
    return Call(lambda: [work.wait() for work in dist.batch_isend_irecv(both)], result, [before + 1])


@dataclass(frozen=True)
class Operation:
    test: str  # nccl-tests' name
    prepare: Callable[[Tensor, World], Call]
    bus_factor: Callable[[int], float]  # bus over algorithm bandwidth, by the number of ranks, as nccl-tests has it
    split: bool = False  # whether each rank has a slice of the buffer
    reduction: str = "none"
    root: int = -1

    def count(self, size: int, ranks: int) -> int:
        """Return the log's count for about `size` bytes: the elements of one rank's slice, or of the whole buffer."""
        if not self.split:
            return size // _FLOAT_BYTES
        return max(1, size // ranks // _SHARD_ALIGNMENT) * _SHARD_ALIGNMENT // _FLOAT_BYTES


OPERATIONS = {
    "all-reduce": Operation("all_reduce_perf", _all_reduce, lambda n: 2 * (n - 1) / n, reduction="sum"),
    "all-gather": Operation("all_gather_perf", _all_gather, lambda n: (n - 1) / n, True),
    "reduce-scatter": Operation("reduce_scatter_perf", _reduce_scatter, lambda n: (n - 1) / n, True, "sum"),
    "broadcast": Operation("broadcast_perf", _broadcast, lambda n: 1, root=0),
    "all-to-all": Operation("alltoall_perf", _all_to_all, lambda n: (n - 1) / n, True),
    "send-receive": Operation("sendrecv_perf", _send_receive, lambda n: 1, reduction="sum"),
}


def parse_operations(text: str) -> tuple[str, ...]:
    known = {name.replace("-", ""): name for name in OPERATIONS} | {"sendrecv": "send-receive"}
    names: list[str] = []
    for word in text.split(","):
        plain = word.strip().lower().replace("-", "").replace("_", "")
        if plain != "all" and plain not in known:
            raise UsageError(f'--operations: "{word}" is not known; choose from {", ".join(OPERATIONS)}, or all')
        names += list(OPERATIONS) if plain == "all" else [known[plain]]
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Sweep:
    operations: tuple[str, ...]
    min_bytes: int
    max_bytes: int | None
    factor: int
    iterations: int | None

    def __post_init__(self) -> None:
        if not _FLOAT_BYTES <= self.min_bytes <= MAX_BYTES:
            raise UsageError(f"--min-bytes: must be from {_FLOAT_BYTES} bytes to 64 GiB; got {self.min_bytes}")
        if self.max_bytes is not None and not self.min_bytes <= self.max_bytes <= MAX_BYTES:
            raise UsageError(
                f"--max-bytes: must be from --min-bytes ({self.min_bytes}) to 64 GiB; got {self.max_bytes}"
            )
        if self.factor < 2:
            raise UsageError(f"--factor: must be at least 2; got {self.factor}")
        if self.iterations is not None and self.iterations < 1:
            raise UsageError(f"--iterations: must be at least 1; got {self.iterations}")

    def sizes(self, backend: str) -> list[int]:
        sizes = [self.min_bytes]
        while sizes[-1] * self.factor <= (self.max_bytes or DEFAULT_MAX_BYTES[backend]):
            sizes.append(sizes[-1] * self.factor)
        return sizes


def bench(sweep: Sweep, log: Path, *, cpu: bool, anonymize: bool) -> None:
    """Rank 0 prints the log as it grows, and writes it when it is whole. Raises UsageError."""
    launch = sized_launch()
    if launch.size < 2:
        raise UsageError("bench needs at least 2 ranks; start it with a launcher: mpirun -n 2 traincast bench -o LOG")
    if launch.rank == 0:
        check_folder(log.parent)
        _check_replaceable(log)
    lines = []
    with joined(cpu=cpu) as world:
        try:
            devices = _rank_lines(world, anonymize=anonymize)
            for name in sweep.operations:
                for line in _section(OPERATIONS[name], sweep, world, devices):
                    lines.append(line)
                    if world.rank == 0:
                        print(line, flush=True)
        except RuntimeError as error:
            remedy = advice(error, if_out_of_memory="lower --max-bytes")
            raise UsageError(f"the benchmark failed on rank {world.rank}: {describe(error)}{remedy}") from None
    if launch.rank == 0:
        try:
            with draft_of(log) as draft:
                draft.write_text("\n".join(lines) + "\n")
                if log.exists() and log.stat().st_size:
                    names = (log.with_name(f"{log.name}.earlier-{number}") for number in itertools.count(1))
                    say(f"the earlier log is kept as {log.rename(next(one for one in names if not one.exists()))}")
        except OSError as error:
            raise UsageError(f"{log}: cannot be written: {(error.strerror or str(error)).lower()}") from None


def _check_replaceable(log: Path) -> None:
    if not log.exists():
        return
    if not log.is_file():
        raise UsageError(f"{log}: not a plain file; choose another output")
    with log.open("rb") as file:
        if file.read(len(_OPENING)) not in (b"", _OPENING.encode()):
            raise UsageError(f"{log}: exists, and is not an earlier log of this command; choose another output")


def _rank_lines(world: World, *, anonymize: bool) -> list[str]:
    host = world.host_names[world.rank]
    if anonymize:
        host = f"node{list(dict.fromkeys(world.host_names)).index(host):03}"
    on_gpu = world.device.type == "cuda"
    bus = getattr(torch.cuda.get_device_properties(world.device), "pci_bus_id", 0) if on_gpu else 0
    device = (
        f"{world.device.index or 0:2} [0x{bus:02x}] {torch.cuda.get_device_name(world.device) if on_gpu else 'cpu'}"
    )
    return world.gather("bench", f"#  Rank {world.rank:2} Group  0 Pid {os.getpid():6} on {host:>10} device {device}")


def _section(operation: Operation, sweep: Sweep, world: World, devices: list[str]) -> Iterator[str]:
    sizes = sweep.sizes(world.backend)
    yield f"{_OPENING}, torch {torch.__version__}; the two halves of a row are two rounds of one call"
    yield f"# backend: {world.backend}"
    yield f"# Collective test starting: {operation.test}"
    yield (
        f"# nThread 1 nGpus 1 minBytes {sizes[0]} maxBytes {sizes[-1]} step: {sweep.factor}(factor) "
        f"warmup iters: 2 iters: {sweep.iterations or MAX_ITERATIONS} agg iters: 1 validation: 1 graph: 0"
    )
    yield from ["#", "# Using devices", *devices, "#"]
    yield f"#{'out-of-place':>76}{'in-place':>38}"
    yield "#       size         count      type   redop    root" + "       time     algbw     busbw  #wrong" * 2
    yield "#        (B)    (elements)                          " + "       (us)    (GB/s)    (GB/s)        " * 2
    parts = world.size if operation.split else 1
    bus_bandwidths, faults = [], 0
    for count in dict.fromkeys(operation.count(size, world.size) for size in sizes):
        size = count * parts * _FLOAT_BYTES
        call = operation.prepare(torch.full((count * parts,), world.rank + 1.0, device=world.device), world)
        wrong, rounds = _measure(call, sweep.iterations, world)
        del call
        faults += wrong
        row = f"{size:12}  {count:12}  {'float':>8}  {operation.reduction:>6}  {operation.root:6}"
        for seconds in rounds:
            bandwidth = size / seconds / 1e9
            bus_bandwidths.append(bandwidth * operation.bus_factor(world.size))
            row += f" {seconds * 1e6:10.2f} {bandwidth:9.5f} {bus_bandwidths[-1]:9.5f} {wrong:7}"
        yield row
        if sweep.max_bytes is None and min(rounds) > LONG_CALL_S:
            break
    yield f"# Out of bounds values : {faults} {'FAILED' if faults else 'OK'}"
    yield f"# Avg bus bandwidth    : {sum(bus_bandwidths) / len(bus_bandwidths):.5g}"
    yield from ["#", f"# Collective test concluded: {operation.test}", ""]


def _measure(call: Call, iterations: int | None, world: World) -> tuple[int, list[float]]:
    """Return the wrong elements of a first call, and the seconds a call takes in each round. All ranks agree."""
    call.run()
    expected = torch.tensor(call.expected, device=world.device).unsqueeze(1)
    wrong = (call.result.view(len(expected), -1) != expected).sum().item()
    call.result.zero_()  # or summing in place would overflow
    first_s = _round(call, 1, world)
    iterations = iterations or max(MIN_ITERATIONS, min(MAX_ITERATIONS, round(ROUND_S / first_s)))
    return int(_largest(wrong, world)), [_round(call, iterations, world) for _ in range(2)]


def _round(call: Call, iterations: int, world: World) -> float:
    barrier(world)
    start = time.perf_counter()
    for _ in range(iterations):
        call.run()
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
    return _largest((time.perf_counter() - start) / iterations, world)


def _largest(value: float, world: World) -> float:
    shared = torch.tensor([value], dtype=torch.float64, device=world.device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return float(shared.item())
