"""How close collectives come to published nccl-tests runs, from each cluster's data sheet alone.

    python -m benchmarks.collectives [--sizes]   the errors with the shipped figures
    python -m benchmarks.collectives fit         fit those of collectives/nccl.py, also with each cluster left out
    python -m benchmarks.collectives --write     do both, and put the errors in benchmarks/README.md

Reads $TRAINCAST_DATA (default ../shared/data). Only messages of 1 MiB and up count. An error is the median over a
cluster's messages, and a table's figure is the median over its clusters. --sizes prints every message's error.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
from benchmarks.doc_tables import show_table
from benchmarks.public_data import PUBLIC_DATA
from scipy.optimize import least_squares

from traincast.calibration.read import read_log
from traincast.calibration.timing import communicator
from traincast.collectives.communicator import Communicator
from traincast.devices.catalogue import match_device
from traincast.devices.op import Operation
from traincast.engine.simulate import transfer_s
from traincast.files.document import Document
from traincast.fitted import FITTED, under
from traincast.network.generations import generation_of
from traincast.network.load import to_topology
from traincast.predict.one_collective import outcome

MIN_BYTES = 2**20
TABLES = "Tables of 16 clusters, from TCP to GB200 NVL72"
LOGS = "Logs of 9 more"
NVLINK = "One NVLink node, A100 to GB300, four operations"
PCIE = "One PCIe node of 2 to 8 GPUs, its tree unknown"
# The clusters of the logs, as their owners describe them: device, devices, their link, NICs, and the network's link.
LOGGED = {
    "a100": ("a100", 8, "nvlink3", 8, "infiniband-hdr"),
    "abci-a100": ("a100", 8, "nvlink3", 4, "infiniband-hdr"),
    "abci-v100": ("v100", 4, "nvlink2", 2, "infiniband-edr"),
    "aws-p3dn": ("v100-32gb", 8, "nvlink2", 1, "efa-100g"),
    "aws-p4d-efa": ("a100", 8, "nvlink3", 4, "efa-100g"),
    "azure-ndv4": ("a100", 8, "nvlink3", 8, "infiniband-hdr"),
    "dgx1-roce": ("v100-32gb", 8, "nvlink2", 2, "roce-100g"),
    "h100-xxrjun": ("h100", 8, "nvlink4", 8, "infiniband-ndr"),
    "snellius-h100": ("h100", 4, "nvlink4", 4, "infiniband-ndr"),
}


class Run(NamedTuple):
    cluster: str
    ranks: Communicator
    operation: Operation
    times: list[tuple[int, float]]  # bytes and seconds


def ranks_of(hardware: tuple[Any, ...], nodes: int, per_node: int | None = None, domain: str = "") -> Communicator:
    node = dict(zip(("device", "devices", "link", "nics"), hardware, strict=False)) | {"nvlink_domain": domain or None}
    topology = to_topology(Document({"node": node, "network": {"shape": "switch", "link": hardware[4]}}, "benchmark"))
    return communicator(topology, nodes, per_node, "nccl")


def grouped(table: str, *columns: str) -> Iterable[list[dict[str, Any]]]:
    groups = defaultdict(list)
    for row in csv.DictReader((PUBLIC_DATA / table).read_text(encoding="utf-8").splitlines()):
        if int(row["bytes"]) >= MIN_BYTES:
            groups[tuple(row[column] for column in columns)].append(row)
    return groups.values()


def tabled_runs() -> Iterator[Run]:
    for rows in grouped("networks/collectives.csv", "cluster", "operation", "nodes"):
        run = rows[0]
        hardware = tuple(run[column] for column in ("device", "devices", "node_link", "nics", "network_link"))
        times = [(int(row["bytes"]), float(row["microseconds"]) / 1e6) for row in rows]
        ranks = ranks_of(hardware, int(run["nodes"]), domain=run["nvlink_domain"])
        yield Run(run["cluster"], ranks, run["operation"], times)


def logged_runs() -> Iterator[Run]:
    for row in csv.DictReader((PUBLIC_DATA / "collectives/MANIFEST.csv").read_text(encoding="utf-8").splitlines()):
        cluster = row["file"].partition("_n")[0]
        if cluster in LOGGED and row["file"].endswith(".log"):
            ranks = ranks_of(LOGGED[cluster], int(row["nodes"]), int(row["gpus_per_node"]))
            for sweep in read_log(PUBLIC_DATA / "collectives" / row["file"]).sweeps:
                yield Run(cluster, ranks, sweep.operation, [time for time in sweep.times if time[0] >= MIN_BYTES])


def one_node_runs(nvlink: bool) -> Iterator[Run]:
    """Each operation stands in for a cluster."""
    for rows in grouped("kernels/one_node_collectives.csv", "gpu", "operation", "gpus"):
        run = rows[0]
        device = match_device(run["gpu"])
        generation = generation_of(device)
        if device and generation.sxm == nvlink:
            hardware = (device.name, 8, generation.link if nvlink else generation.pcie, 1, "infiniband-ndr")
            times = [(int(row["bytes"]), float(row["ms"]) / 1e3) for row in rows]
            yield Run(run["operation"], ranks_of(hardware, 1, int(run["gpus"])), run["operation"], times)


def report(title: str, runs: Iterable[Run], sizes: bool) -> tuple[float, float, float]:
    """Print each cluster's error, bias and coverage, and return those of all."""
    errors, inside = defaultdict(list), defaultdict(list)
    print(title)
    for cluster, ranks, operation, times in runs:
        pairs = [(outcome(ranks, "nccl", operation, size), real) for size, real in times]
        errors[cluster] += [timing.seconds / real - 1 for timing, real in pairs]
        inside[cluster] += [timing.interval[0] <= real <= timing.interval[1] for timing, real in pairs]
        if sizes:
            each = " ".join(f"{timing.seconds / real - 1:+4.0%}{timing.algorithm[0]}" for timing, real in pairs)
            shape = f"{ranks.group.node_count}x{ranks.group.per_node} {ranks.cluster.topology.node.device}"
            print(f"    {cluster} {operation} {shape} from {times[0][0] >> 20} MiB: {each}")
    rows = {name: (median(map(abs, each)), median(each), mean(inside[name])) for name, each in errors.items()}
    error, bias, coverage = zip(*rows.values(), strict=True)
    rows["all"] = median(error), median(bias), mean(coverage)
    for name, row in rows.items():
        print(f"  {name:16} error {row[0]:6.1%}   bias {row[1]:+6.1%}   inside the 80% interval {row[2]:4.0%}")
    return rows["all"]


def log_errors(runs: list[Run], logs: np.ndarray) -> np.ndarray:
    """Return the logarithm of each simulated time over the measured one, with these logarithms of the figures."""
    FITTED.update((f"nccl/{name}", value) for name, value in zip(under("nccl"), np.exp(logs), strict=True))
    transfers = (
        (ranks.by_method(operation, size, ranks.choose(operation, size)), real)
        for _, ranks, operation, times in runs
        for size, real in times
    )
    return np.log([transfer_s(transfer)[0] / real for transfer, real in transfers])


def fit(rounds: int = 4, step: float = 0.05) -> dict[str, float]:
    """Minimise the absolute errors, each cluster counted once, by steps on a linear model of them.

    Returns each table's error with its clusters left out in turn.
    """
    tables = {TABLES: list(tabled_runs()), LOGS: list(logged_runs()), NVLINK: list(one_node_runs(nvlink=True))}
    runs = [run for table in tables.values() for run in table]
    table_of = np.array([name for name, table in tables.items() for run in table for _ in run.times])
    scored_as = np.array([run.cluster for run in runs for _ in run.times])
    # In the table of one node, a cluster is a generation of GPU.
    gpus = np.array([run.ranks.cluster.node_graph.generation.architecture for run in runs for _ in run.times])
    clusters = np.where(table_of == NVLINK, gpus, scored_as)
    weights = np.array([1 / np.count_nonzero(clusters == cluster) for cluster in clusters])
    weights[table_of == NVLINK] *= 4  # for its four operations
    logs = np.log(list(under("nccl").values()))

    def best_change(errors: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        def residuals(change: np.ndarray) -> np.ndarray:
            absolute = np.sqrt(weights * np.hypot(errors + slopes @ change, 0.03))
            return np.concatenate([absolute, 0.1 * change])  # the second part keeps steps short

        return least_squares(residuals, np.zeros(len(logs))).x

    for _ in range(rounds):
        start, errors = logs, log_errors(runs, logs)
        slopes = np.array([log_errors(runs, logs + step * unit) - errors for unit in np.eye(len(logs))]).T / step
        logs = start + best_change(errors, slopes, weights)
    print(
        *(f"nccl/{name},{value:.3g}" for name, value in zip(under("nccl"), np.exp(logs), strict=True)),
        sep="\n",
    )
    left_out = np.zeros(len(errors))
    for cluster in set(clusters):
        own = clusters == cluster
        without = start + best_change(errors, slopes, weights * ~own)
        without[[name.startswith(cluster) for name in under("nccl")]] = 0.0  # an unseen GPU has no factors
        left_out[own] = log_errors(runs, without)[own]
    table_errors = {}
    for title, each in (("fitted", log_errors(runs, logs)), ("left out", left_out)):
        for table in tables:
            own = {
                name: np.expm1(each[(table_of == table) & (scored_as == name)])
                for name in dict.fromkeys(scored_as[table_of == table])
            }
            error, bias = median(median(abs(one)) for one in own.values()), median(map(median, own.values()))
            detail = ", ".join(f"{name} {median(abs(one)):.1%}" for name, one in own.items())
            print(f"{title}, {table}: error {error:.1%}, bias {bias:+.1%} ({detail})")
            table_errors[title, table] = error
    return {table: table_errors["left out", table] for table in tables}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=["score", "fit"], default="score")
    parser.add_argument("--sizes", action="store_true")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.task == "fit":
        fit()
        return
    runs = {TABLES: tabled_runs(), LOGS: logged_runs(), NVLINK: one_node_runs(True), PCIE: one_node_runs(False)}
    scores = {title: report(title, table, options.sizes) for title, table in runs.items()}
    if options.write:
        left_out = {title: f"{error:.0%}" for title, error in fit().items()}
        rows = [
            [title, f"{error:.0%}", left_out.get(title, "not fitted"), f"{bias:+z.0%}", f"{inside:.0%}"]
            for title, (error, bias, inside) in scores.items()
        ]
        header = ["Runs", "Error", "Left out", "Bias", "Inside the 80% interval"]
        show_table("collectives", [header, *rows], write=True)


if __name__ == "__main__":
    main()
