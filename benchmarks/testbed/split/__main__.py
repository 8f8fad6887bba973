"""Run split models on rate-limited networks and score traincast's predictions of them. Needs root.

python -m benchmarks.testbed.split

The predictions are written before anything runs. What the folder already holds is not measured again.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
from benchmarks.testbed import network
from benchmarks.testbed.cases import Job
from benchmarks.testbed.measure import bench, prepared
from benchmarks.testbed.score import report_steps
from benchmarks.testbed.split.cases import CASES
from benchmarks.testbed.split.predict import predicted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=network.ROOT / "out/testbed-split")
    parser.add_argument("--write", action="store_true", help="put the results in benchmarks/README.md")
    options = parser.parse_args()
    store = prepared(parser, options.output)
    steps = {}
    with network.built() as built:
        bench({case.gbit for case in CASES}, store, built)
        table = pd.DataFrame({"predicted_s": {case.name: predicted(case, store).step_s for case in CASES}})
        table.to_csv(store.folder / "predicted.csv", index_label="case")
        for nodes, gbit in sorted({(case.nodes, case.gbit) for case in CASES}):
            if not (output := store.folder / f"steps-{nodes}n-{gbit:g}g.json").exists():
                built.limit(gbit)
                built.mpirun(
                    Job("", nodes).hosts, [sys.executable, "-m", "benchmarks.testbed.split.ranks", gbit, output]
                )
            steps |= json.loads(output.read_text())
    table["measured_s"] = pd.Series(steps)
    return 0 if report_steps("split", table, store, write=options.write) else 1


if __name__ == "__main__":
    sys.exit(main())
