"""A sweep of 10,000 points, as a whole command with intervals and report, beside SimGrid's one ring.

    python -m benchmarks.sweep

It needs two idle cores, and exits 1 if a target is missed.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.doc_tables import write_table
from benchmarks.simgrid_ring import time_ring

EXPERIMENT = """
workloads: [resnet50, inception3, alexnet, vgg16]
topology: dgx1-v100
sweep:
  nodes: [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]
  network.link: [ethernet-10g, ethernet-25g, roce-25g, roce-100g, infiniband-hdr]
  node.nics: [1, 4]
  batch: [16, 32, 48, 64, 96]
  bucket_size: [10 MiB, 25 MiB, 50 MiB, 100 MiB, 200 MiB]
"""
MOST_RINGS, LEAST_SPEED_UP = 5.0, 1.7


def timed(folder: Path, workers: int) -> float:
    command = [sys.executable, "-m", "traincast", "run", "sweep.yaml", "-o", str(workers), "--workers", str(workers)]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> int:
    ring_s = time_ring().wall_s
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sweep.yaml").write_text(EXPERIMENT)
        one_s, two_s = timed(folder, 1), timed(folder, 2)
        results = (folder / "1/results.csv").read_bytes()
        same, points = results == (folder / "2/results.csv").read_bytes(), results.count(b"\n") - 1
        page_mb = (folder / "2/report.html").stat().st_size / 1e6
    print(f"SimGrid's ring on 1,024 hosts: {ring_s:.1f} s")
    print(f"{points:,} points, one worker: {one_s:.1f} s, or {one_s / ring_s:.2f} rings")
    print(
        f"{points:,} points, two workers: {two_s:.1f} s, or {two_s / ring_s:.2f} rings (target: under {MOST_RINGS:g})"
    )
    print(f"Two workers against one: {one_s / two_s:.2f} times as fast (target: {LEAST_SPEED_UP:g})")
    print(f"Results are {'identical' if same else 'DIFFERENT'}; the report is {page_mb:.1f} MB")
    if "--write" in sys.argv:
        rows = [
            [name, f"{seconds:.0f} s", f"{seconds / ring_s:.1f}"] for name, seconds in (("One", one_s), ("Two", two_s))
        ]
        write_table("sweep", [["Workers", "Wall time", "Times SimGrid's ring"], *rows])
    return int(not (same and two_s < MOST_RINGS * ring_s and one_s / two_s >= LEAST_SPEED_UP))


if __name__ == "__main__":
    sys.exit(main())
