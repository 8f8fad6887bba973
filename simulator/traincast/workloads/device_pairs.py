"""Factors between two GPUs that were measured on the same jobs: one per operation class and size of step.

A short step leaves a big GPU idle, so each factor is a broken line in the logarithm of the step's device time, level
beyond its ends. Host time takes no factor. Forward and backward share a factor: they grow together in the
measurements, which therefore cannot tell them apart.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from math import log10

from traincast.devices.op import Kind
from traincast.workloads.workload_file import DATA

Factors = Mapping[Kind, Sequence[float]]  # target time over source time, at each of STEP_SIZES_S
DevicePairs = Mapping[tuple[str, str], Factors]  # by the names of source and target

STEP_SIZES_S = (0.001, 0.01, 0.1, 1.0)
CLASSES: tuple[Kind, ...] = ("conv", "matmul", "norm", "pool", "elementwise", "copy")
HUB = "v100"  # the measured GPU that stands in for an unmeasured one: the data-sheet model's constants come from it


def class_of(kind: Kind) -> Kind:
    return kind if kind in CLASSES else "matmul" if kind == "attention" else "elementwise"


def size_weights(device_s: float) -> list[float]:
    """Return how much each of STEP_SIZES_S counts for a step of this device time."""
    position = log10(min(max(device_s, STEP_SIZES_S[0]), STEP_SIZES_S[-1]))
    return [max(0.0, 1 - abs(position - log10(size))) for size in STEP_SIZES_S]


def factors_at(factors: Factors, device_s: float) -> dict[Kind, float]:
    """Return each class's factor for a step that keeps the source device busy for `device_s`."""
    weights = size_weights(device_s)
    return {kind: sum(w * f for w, f in zip(weights, line, strict=True)) for kind, line in factors.items()}


@cache
def measured_pairs() -> DevicePairs:
    """Return the shipped factors, which were learned from PROFET's profiles."""
    stored = json.loads((DATA / "pairs.json").read_text(encoding="utf-8"))
    return {(pair["from"], pair["to"]): pair["factors"] for pair in stored["pairs"]}
