"""Run real jobs on rate-limited networks and score traincast's predictions of them. Needs root.

python -m benchmarks.testbed --only 'resnet50-4n' --runs 1
"""

import argparse
import re
import signal
import sys
from pathlib import Path

from benchmarks.doc_tables import write_table
from benchmarks.testbed import network
from benchmarks.testbed.cases import CASES
from benchmarks.testbed.measure import measure
from benchmarks.testbed.score import manual_table, results, summary
from benchmarks.testbed.store import Store

from traincast.errors import InputError


def main() -> int:
    """Return 0 if every target is met, and 1 if not."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=network.ROOT / "out/testbed", help="what it holds is kept")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--write", action="store_true", help="put the results in benchmarks/README.md and beside this file"
    )
    scope.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--runs", type=int, default=2, help="of each case; 0 only predicts what was measured before")
    parser.add_argument("--list", action="store_true", help="print the cases' names")
    options = parser.parse_args()
    try:
        cases = [case for case in CASES if re.search(options.only, case.name)]
    except re.error as error:
        parser.error(f"--only: not a regular expression: {error}")
    if not cases:
        parser.error("--only: no case matches; --list names them")
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0
    if options.runs > 0 and (reason := network.missing()):
        parser.error(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the namespaces are removed
    store = Store(options.output.resolve())
    try:
        if options.runs > 0:
            measure(cases, store, options.runs)
        table = results(cases, store)
    except (network.RunFailedError, InputError) as error:
        parser.exit(2, f"{error}\n")
    if table.empty:
        parser.error(f"{store.folder}: holds no run of these cases; leave out --runs 0")
    table.to_csv(store.folder / "results.csv", index=False)
    if options.write:
        table.to_csv(Path(__file__).with_name("results.csv"), index=False)
        write_table("testbed", manual_table(table, cases))
    scores = summary(table)
    print(table.drop(columns=["job", "kind"]).to_string(index=False), scores.round(2).to_string(), sep="\n\n")
    return 0 if scores["met"].all() else 1


if __name__ == "__main__":
    sys.exit(main())
