"""The OSU micro-benchmarks: latency and bandwidth between two ranks, and MPI's collectives.

Their output names no hosts, so a test between two ranks is taken to cross the network.
"""

import re

from traincast.calibration.evidence import MAX_ROWS, Evidence, LinkTest, SizeSweep, figure
from traincast.devices.op import Operation
from traincast.errors import InputError

_TITLE = re.compile(r"#\s*OSU (?:MPI|NCCL)\S* (.{1,80}?) Test")
_ROW = re.compile(r"\s*(\d{1,15})\s+([-+]?[\d.]+(?:e[-+]?\d+)?|-?nan|-?inf)(?:\s|$)")
_PAIRS = re.compile(r"\[ pairs: (\d{1,9}) \]")
# Those whose size is the whole buffer. The others count one rank's part.
_COLLECTIVES: dict[str, Operation] = {"Allreduce Latency": "all-reduce", "Broadcast Latency": "broadcast"}


def recognise(text: str) -> bool:
    return _TITLE.search(text) is not None


def read(lines: list[str], source: str) -> Evidence:
    starts = [at for at, line in enumerate(lines) if _TITLE.search(line)]
    evidence = Evidence()
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        evidence += _test(lines[start:end], source, start + 1)
    return evidence


def _test(lines: list[str], source: str, first_line: int) -> Evidence:
    title = _TITLE.findall(lines[0])[0]
    rows = {int(row[1]): (row[2], at) for at, line in enumerate(lines, first_line) if (row := _ROW.match(line))}
    if len(rows) > MAX_ROWS:
        raise InputError(f"{source}: holds more than the limit of {MAX_ROWS:,} rows")
    values = {size: figure(text, f"{source}:{at}", "result") for size, (text, at) in sorted(rows.items()) if size}
    if not values:
        return Evidence()
    if title in _COLLECTIVES:
        times = tuple((size, microseconds * 1e-6) for size, microseconds in values.items())
        return Evidence((SizeSweep(source, "nccl" if "OSU NCCL" in lines[0] else "ideal", _COLLECTIVES[title], times),))
    if title in ("Latency", "Multi Latency"):
        return Evidence(links=(LinkTest(source, "latency", min(values.values()) * 1e-6),))
    if "Bandwidth" not in title:
        return Evidence(warnings=(f"{source}: left out OSU's {title} test, which is not read.",))
    pairs = _PAIRS.search("\n".join(lines[:10]))
    several = (f"{source}: its pairs of ranks are taken to share one NIC.",)
    bandwidth = max(values.values()) * 1e6 / (2 if title.startswith("Bi-Directional") else 1)
    return Evidence((), (LinkTest(source, "bandwidth", bandwidth),), several if pairs and int(pairs[1]) > 1 else ())
