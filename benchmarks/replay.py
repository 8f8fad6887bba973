"""Public traces replayed, beside their steps as measured without traincast's reader.

    python -m benchmarks.replay [--write]

Reads $TRAINCAST_DATA (default ../shared/data).
"""

import csv
import gzip
import json
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.doc_tables import show_table
from benchmarks.public_data import PUBLIC_DATA

from traincast.studies.inspection.replay import recordings, replayed_step
from traincast.traces.read import read_trace


def plain_step_ms(path: Path) -> float:
    """A file's step by the manifest's definition, from its JSON alone: the median period between step ends on the GPU.

    A file of one step gives the longer of its step mark and the time from its first kernel to its last.
    """
    events = [e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e.get("ph") == "X"]
    host = [e for e in events if not e.get("cat", "").startswith("gpu_")]
    marks = [e for e in host if e["name"].startswith("ProfilerStep")]
    work = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy")]
    if not work:
        return median(mark["dur"] for mark in marks) / 1e3
    launches = {e["args"]["correlation"]: e["ts"] for e in host if e.get("cat") == "cuda_runtime"}

    def launched_in(span):
        return [e for e in work if 0 <= launches.get(e["args"]["correlation"], -1) - span["ts"] <= span["dur"]]

    updates = [launched_in(e) for e in host if e["name"].startswith("Optimizer.step")]
    if len(marks) != 1 and len(updates) > 1:
        ends = sorted(max(e["ts"] + e["dur"] for e in update) for update in updates)
        return median(later - earlier for earlier, later in pairwise(ends)) / 1e3
    own = launched_in(marks[0]) if marks else work
    return max(max(e["ts"] + e["dur"] for e in own) - min(e["ts"] for e in own), *(m["dur"] for m in marks), 0) / 1e3


def measured_steps_ms(data: Path) -> dict[Path, float | None]:
    """Return the step of each trace, or None for one that holds no training step. A folder gives its median rank's."""
    rows = {row["file"]: row for row in csv.DictReader((data / "traces/MANIFEST.csv").read_text("utf-8").splitlines())}
    steps = {}
    for path in sorted((data / "traces/kineto").iterdir()):
        row = rows.get(f"kineto/{path.name}", {})
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        trains = "not a training step" not in row.get("content", "")
        steps[path] = float(row.get("step_ms") or median(map(plain_step_ms, files))) if trains else None
    return steps


def main() -> None:
    rows = [["Trace", "Step", "Replay error"]]
    for path, step_ms in measured_steps_ms(PUBLIC_DATA).items():
        if step_ms:
            error = replayed_step(recordings(read_trace(path))) * 1e3 / step_ms - 1
            rows.append([f"`{path.name.partition('.')[0]}`", f"{step_ms:,.1f} ms", f"{error:+z.1%}"])
    show_table("replay", rows, write="--write" in sys.argv)


if __name__ == "__main__":
    main()
