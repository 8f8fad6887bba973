"""Where a sweep's points are computed: this process, local processes, or the other ranks of an MPI job."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import TypeVar, cast

from traincast.errors import InputError

# Fewer points than this are done sooner than processes start.
POINTS_WORTH_PROCESSES = 400

_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_MPI_RANK_VARIABLES = ("PALS_RANKID", "PMIX_RANK")  # Cray PALS and PMIx state no size


T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Options:
    store: Path | None = None  # for finished points
    workers: int | None = None
    executor: Executor | None = None  # MPI's


def under_mpi() -> bool:
    """Raises InputError if only MPI can tell, and it is not installed."""
    if sizes := [size for name in _MPI_SIZE_VARIABLES if (size := os.environ.get(name))]:
        return set(sizes) != {"1"}
    ranks = {rank for name in _MPI_RANK_VARIABLES if (rank := os.environ.get(name))}
    return bool(ranks) and (ranks != {"0"} or _world_size() > 1)


def _world_size() -> int:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        remedy = "install it with: pip install mpi4py"
        raise InputError(f"a sweep across ranks needs an MPI library and the extra traincast[mpi]; {remedy}") from None
    return MPI.COMM_WORLD.size


@contextmanager
def mpi_workers() -> Iterator[Executor | None]:
    """Yield the executor on rank 0. The other ranks work until rank 0 leaves, and then get None."""
    if _world_size() == 1:
        raise InputError("several tasks were started, but MPI does not join them; use mpirun, or srun --mpi=pmix")
    from mpi4py import MPI
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor(MPI.COMM_WORLD) as executor:
        yield cast(Executor | None, executor)


@dataclass(frozen=True)
class Workers:
    executor: Executor | None  # None is this process
    count: int

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield the results in order."""
        return self.executor.map(work, items) if self.executor else map(work, items)

    def as_finished(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Yield each item's place and result."""
        if self.executor is None:
            return enumerate(map(work, items))
        futures = {self.executor.submit(work, item): at for at, item in enumerate(items)}
        return ((futures[future], future.result()) for future in as_completed(futures))


@contextmanager
def workers_for(options: Options, points: int) -> Iterator[Workers]:
    """Yield MPI's other ranks, local processes, or this process where it is enough."""
    if options.executor:
        yield Workers(options.executor, _world_size() - 1)
        return
    remedy = "the same command resumes the sweep" if options.store else "try again"
    with local_workers(options.workers, points, remedy) as pool:
        yield Workers(pool, _processes(options.workers, points))


@contextmanager
def local_workers(count: int | None, points: int, remedy: str = "try again") -> Iterator[Executor | None]:
    """Yield a pool of `count` processes (by default one for each core), or None where this process is enough.

    `points` is the work to do, in predictions of a small model. Raises InputError if a process is killed.
    """
    if (count := _processes(count, points)) == 1:
        yield None
        return
    pool = ProcessPoolExecutor(count, initializer=_follow_parent)
    try:
        yield pool
    except BrokenExecutor:
        cause = "a worker was killed, perhaps for lack of memory (--workers sets how many)"
        raise InputError(f"{cause}; {remedy}") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _processes(count: int | None, points: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(points, count or (cores if points >= POINTS_WORTH_PROCESSES else 1)))


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            wait([parent.sentinel])
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
