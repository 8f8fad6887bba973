"""The register of fitted constants: every figure of the model that was set on measurements, and that no source states.

fitted.csv gives each its `meaning`, the measurements that it `rests_on`, and the benchmark that refits it when a source
is left out (`refitted_by`, empty if none does). The tables of devices and their kernels are in `devices/data`.
"""

import csv
from collections.abc import Mapping
from pathlib import Path

PATH = Path(__file__).with_suffix(".csv")


def register() -> list[dict[str, str]]:
    return list(csv.DictReader(PATH.read_text(encoding="utf-8").splitlines()))


FITTED: dict[str, float] = {row["name"]: float(row["value"]) for row in register()}


def under(prefix: str) -> dict[str, float]:
    """Return the constants whose names start with `prefix/`, by the rest of their names."""
    return {name.removeprefix(f"{prefix}/"): value for name, value in FITTED.items() if name.startswith(f"{prefix}/")}


def store(values: Mapping[str, float]) -> None:
    """Write refitted values into the register."""
    FITTED.update(values)
    rows = [row | {"value": f"{FITTED[row['name']]:.4g}"} for row in register()]
    with PATH.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
