"""Run jobs on hosts of two speeds and across two sites, and score traincast's predictions of them. Needs root.

python -m benchmarks.testbed.sites

The predictions are written before anything runs. What the folder already holds is not measured again.
"""

import argparse
import json
import sys
from pathlib import Path

import msgspec
import pandas as pd
from benchmarks.testbed import network
from benchmarks.testbed.cases import Job
from benchmarks.testbed.measure import prepared, trace_alone
from benchmarks.testbed.score import report_steps
from benchmarks.testbed.sites.cases import CASES, MODEL, PACE, SiteCase
from benchmarks.testbed.sites.predict import predicted
from benchmarks.testbed.store import Store


def measured(store: Store) -> pd.DataFrame:
    path = store.folder / "steps.jsonl"
    return pd.read_json(path, lines=True).set_index("case") if path.exists() else pd.DataFrame()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=network.ROOT / "out/testbed-sites")
    parser.add_argument("--predict-only", action="store_true", help="stop before the runs")
    parser.add_argument("--write", action="store_true", help="put the results in benchmarks/README.md")
    options = parser.parse_args()
    store = prepared(parser, options.output)
    store.pace(MODEL).write_text(json.dumps(PACE))
    trace_alone([Job(MODEL)], store)
    predictions = {case.name: predicted(case, store) for case in CASES}
    if orders := {name: row for name, row in predictions.items() if name not in measured(store).index}:
        (store.folder / "orders.json").write_text(json.dumps(orders, indent=1))
        if options.predict_only:
            print(pd.DataFrame(orders).T.round(3).to_string())
            return 0
        with network.built(sites=True) as built:
            (description := Path(built.folder, "network.json")).write_bytes(msgspec.json.encode(built))
            # Linux shares the CPU out by session, so on a busy machine each rank needs its own.
            ranks = ["setsid", "--wait", sys.executable, "-m", "benchmarks.testbed.sites.ranks"]
            built.mpirun(SiteCase(4).hosts, [*ranks, store.folder, description])
    table = pd.DataFrame(predictions).T.join(measured(store))
    return 0 if report_steps("sites", table, store, write=options.write) else 1


if __name__ == "__main__":
    sys.exit(main())
