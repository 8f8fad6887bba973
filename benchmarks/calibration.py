"""Calibrated all-reduces against published nccl-tests logs that the fit did not see.

    python -m benchmarks.calibration [--write]

Reads $TRAINCAST_DATA (default ../shared/data).
"""

import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.doc_tables import show_table
from benchmarks.public_data import PUBLIC_DATA

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/calibration"))

from published import CLUSTERS, published, with_hump  # noqa: E402

from traincast.calibration.evidence import Evidence  # noqa: E402
from traincast.calibration.fit_topology import calibrate  # noqa: E402
from traincast.calibration.timing import communicator  # noqa: E402
from traincast.predict.one_collective import outcome  # noqa: E402
from traincast.units import MIB  # noqa: E402

COLUMNS = ("Fitted on up to 2 nodes", "Fitted on up to 4", "The same, with a hump", "Each log left out")


def scored(topology, sweeps):
    """Return each row's error, and whether its interval holds the measured time."""
    rows = []
    for sweep in sweeps:
        ranks = communicator(topology, sweep.nodes, sweep.per_node, "nccl")
        for size, seconds in sweep.times:
            if size >= MIB and sweep.operation == "all-reduce":
                simulated = outcome(ranks, "nccl", "all-reduce", size)
                rows.append(
                    (simulated.seconds / seconds - 1, simulated.interval[0] <= seconds <= simulated.interval[1])
                )
    return rows


def larger_runs(sweeps, most, hump=1.0):
    shown = tuple(with_hump(sweep, hump) for sweep in sweeps if sweep.nodes <= most)
    if all(sweep.nodes != most for sweep in shown) or len(shown) == len(sweeps):
        return []
    started = time.process_time()
    fitted = calibrate(Evidence(shown)).topology
    print(f"{len({sweep.source for sweep in shown})} logs fitted in {time.process_time() - started:.1f} CPU s")
    return scored(fitted, [sweep for sweep in sweeps if sweep.nodes > most])


def each_left_out(sweeps, data_sheet):
    rows = []
    for log in dict.fromkeys(sweep.source for sweep in sweeps if sweep.operation == "all-reduce"):
        fitted = calibrate(Evidence(tuple(sweep for sweep in sweeps if sweep.source != log)), data_sheet).topology
        rows += scored(fitted, [sweep for sweep in sweeps if sweep.source == log])
    return rows


def cell(rows):
    errors = [error for error, _ in rows]
    return f"{median(map(abs, errors)):.1%} ({max(errors, key=abs):+.0%})" if rows else ""


def main():
    folder = PUBLIC_DATA / "collectives"
    table, everything = [["Cluster (nodes in the logs)", *COLUMNS]], [[] for _ in COLUMNS]
    for cluster in CLUSTERS:
        data_sheet, sweeps = published(folder, cluster)
        columns = [larger_runs(sweeps, 2), larger_runs(sweeps, 4), larger_runs(sweeps, 4, hump=3.0)]
        columns.append(each_left_out(sweeps, data_sheet))
        everything = [old + new for old, new in zip(everything, columns, strict=True)]
        nodes = [sweep.nodes for sweep in sweeps]
        table.append([f"{cluster} ({min(nodes)} to {max(nodes)})", *map(cell, columns)])
    shares = [f"{sum(inside for _, inside in rows) / len(rows):.0%}" for rows in everything]
    table.append(["Rows inside the 80% interval", *shares])
    show_table("calibration", table, write="--write" in sys.argv)


if __name__ == "__main__":
    main()
