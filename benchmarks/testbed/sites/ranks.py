"""What mpirun starts on four nodes: times one case after another, and adds each to the folder's steps.

python -m benchmarks.testbed.sites.ranks FOLDER NETWORK
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import msgspec
import psutil
import torch.distributed as dist
from benchmarks.testbed import job as script
from benchmarks.testbed.network import Network
from benchmarks.testbed.sites.cases import CASES, MODEL, SiteCase
from benchmarks.testbed.store import Store
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

TIMED_ROUNDS = 3  # a round is a step, or all the steps from one averaging to the next
ALL_HOSTS = SiteCase(4).hosts


def round_of(case: SiteCase, store: Store, orders: dict[str, float]) -> Callable[[], None] | None:
    """Return this rank's round, warmed up; or None if it has no part in the case."""
    members, half = [ALL_HOSTS.index(host) for host in case.hosts], case.nodes // 2
    everyone, *sites = (dist.new_group(ranks) for ranks in (members, members[:half], members[half:]))
    if dist.get_rank() not in members:
        return None
    is_far = dist.get_rank() in members[half:]
    training = script.paced(store.pace(MODEL), "ddp", sites[is_far] if case.sync_every else everyone, case.bucket_mib)
    averager = PeriodicModelAverager(case.sync_every, process_group=everyone) if case.sync_every else None
    training.clock.stretch = 0.0
    training.step()
    training.step()  # DDP rebuilds its buckets in the second
    training.clock.stretch = case.slowdown if is_far else 1.0

    def run() -> None:
        for _ in range(case.sync_every or 1):
            training.step(int(orders["slow_passes" if is_far else "fast_passes"]))
            if averager:
                averager.average_parameters(training.model.parameters())

    return run


def main(store: Store, network: Network) -> None:
    script.join()
    leads, orders = dist.get_rank() == 0, json.loads((store.folder / "orders.json").read_text())
    for case in (case for case in CASES if case.name in orders):
        if leads:
            network.limit(None)
            network.delay(0.0)
        run = round_of(case, store, orders[case.name])
        dist.barrier()
        if leads:
            network.limit(case.gbit, case.site_gbit)
            network.delay(case.delay_ms / 1000)
        dist.barrier()
        psutil.cpu_percent()
        ends = []
        for _ in range(1 + TIMED_ROUNDS if run else 0):  # the first brings the ranks into step
            run()
            ends.append(time.monotonic())
        if leads:
            round_s = statistics.median(end - start for start, end in pairwise(ends))
            row = {
                "case": case.name,
                "measured_s": round_s / (case.sync_every or 1),
                "cpu_percent": psutil.cpu_percent(),
            }
            with (store.folder / "steps.jsonl").open("a") as lines:
                print(json.dumps(row), file=lines)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Store(Path(sys.argv[1])), msgspec.json.decode(Path(sys.argv[2]).read_bytes(), type=Network))
