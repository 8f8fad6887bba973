"""The engine beside the per-message reference simulator, over every seeded case of tests/reference.

PYTHONPATH=tests python -m benchmarks.agreement [--write]
"""

import sys

import numpy as np
from benchmarks.doc_tables import show_table

from reference.agreement import KINDS

FINE_CHUNKS = 128  # for each hop of a tree's pipeline


def main() -> None:
    rows = [["Case", "Median error", "Worst", "Within 5%", f"Worst with {FINE_CHUNKS} chunks"]]
    for name, kind in KINDS.items():
        errors = kind.errors()
        fine = f"{kind.errors(depth=FINE_CHUNKS).max():.1%}" if "tree" in name else ""
        close = f"{(errors <= 0.05).sum()} of {len(errors)}"
        rows.append([name, f"{np.median(errors):.1%}", f"{errors.max():.1%}", close, fine])
    show_table("agreement", rows, write="--write" in sys.argv)


if __name__ == "__main__":
    main()
