"""How fast traces are read: against HolisticTraceAnalysis on the same file, and from 0.1 to 1 GB.

    python -m venv /tmp/hta && /tmp/hta/bin/pip install HolisticTraceAnalysis
    python -m benchmarks.reading --hta-python /tmp/hta/bin/python [--write]

Each read runs in a process of its own, timed after its imports. The large files repeat a real trace's events.
Exits 1 if a target is missed.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.doc_tables import show_table
from benchmarks.public_data import PUBLIC_DATA

FASTER = 5  # times HolisticTraceAnalysis
PEAK_BYTES = 2 * 2**30  # for 1 GB
LINEAR = 1.5  # seconds a byte at 1 GB over those at 0.1 GB
FILES = ("resnet50-ddp-1xv100", "resnet50-ddp-2xa100-rank0", "ddp-2xv100-rank1", "mixed-16xa100-rank0")

TIMED = """
import re, sys, time
from pathlib import Path
{imports}
path, seconds = Path(sys.argv[1]), []
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    {read}
    seconds.append(time.perf_counter() - start)
print(sorted(seconds)[len(seconds) // 2], re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
OURS = TIMED.format(imports="from traincast.traces.read import read_trace", read="assert read_trace(path).step_s")
THEIRS = TIMED.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    read="TraceAnalysis(trace_files={0: str(path)}, trace_dir=str(path.parent))",
)


def measure(python: str, code: str, path: Path, repeats: int) -> tuple[float, int]:
    """Return the median read's seconds, and the process's peak bytes."""
    done = subprocess.run([python, "-c", code, str(path), str(repeats)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{python} could not read {path}:\n{done.stderr[-2000:]}")
    seconds, kibibytes = done.stdout.split()[-2:]
    return float(seconds), int(kibibytes) * 1024


def write_repeated(source: Path, target: Path, size: float) -> None:
    """Write a trace of at least `size` bytes that runs the source's steps again and again."""
    document = json.loads(gzip.decompress(source.read_bytes()))
    events = [event for event in document.pop("traceEvents") if "ts" in event]
    length_us = max(e["ts"] + e.get("dur", 0) for e in events) - min(e["ts"] for e in events)
    launches = [event["args"] for event in events if "correlation" in event.get("args", {})]
    ids = max(args["correlation"] for args in launches)
    with target.open("w") as file:
        opening = json.dumps(document)[:-1] + ', "traceEvents": ['
        while file.tell() < size:
            file.write(opening + json.dumps(events)[1:-1])
            opening = ", "
            for event in events:
                event["ts"] += length_us
            for args in launches:
                args["correlation"] += ids
        file.write("]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hta-python", help="an interpreter that has HolisticTraceAnalysis; leave out to skip it")
    parser.add_argument("--data", type=Path, default=PUBLIC_DATA, help="the folder of real data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="put the results in benchmarks/README.md")
    options = parser.parse_args()
    paths = [options.data.resolve() / f"traces/kineto/{name}.json.gz" for name in FILES]
    met, rows = [], [["File", "Time", "For comparison"]]
    for path in paths if options.hta_python else []:
        ours, _ = measure(sys.executable, OURS, path, options.repeats)
        theirs, _ = measure(options.hta_python, THEIRS, path, options.repeats)
        met.append(theirs / ours >= FASTER)
        rows.append([f"`{path.name.partition('.')[0]}`", f"{ours:.2f} s", f"{theirs / ours:.0f} times as fast"])
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (1e8, 1e9):
            write_repeated(paths[0], large := Path(folder) / "large.json", size)
            seconds, peak = measure(
                sys.executable, OURS, large, options.repeats * round(1e9 / size)
            )  # as many bytes in all
            rates.append(seconds / large.stat().st_size)
    growth = f"{rates[1] / rates[0]:.2f} times the time a byte of 0.1 GB"
    rows.append(["1 GB, by repeating a trace", f"{seconds:.1f} s, with a peak of {peak / 2**30:.2f} GiB", growth])
    show_table("reading", rows, options.write)
    return 0 if all(met) and peak < PEAK_BYTES and rates[1] / rates[0] < LINEAR else 1


if __name__ == "__main__":
    sys.exit(main())
