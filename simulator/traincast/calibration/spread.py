"""How far a calibrated collective may be off: the fit's own error, and more with the distance from its logs."""

import math
from dataclasses import replace

import numpy as np

from traincast.calibration.evidence import TRAINING_BYTES, Evidence
from traincast.calibration.timing import predict
from traincast.errors import InputError
from traincast.fitted import FITTED
from traincast.network.topology import RIVAL_SIZES, Calibration, Topology

# Standard deviations of the logarithm of a time, set on the held-out logs of benchmarks/calibration.py.
ANOTHER_RUN = 0.03  # repeats of one run differ by this much
PER_DOUBLING_OF_NODES = FITTED["calibrated/per-doubling-of-nodes"]
PER_DOUBLING_OF_DEVICES = FITTED["calibrated/per-doubling-of-devices"]
PER_HALVING_OF_SIZE = FITTED["calibrated/per-halving-of-size"]
PER_DOUBLING_OF_SIZE = FITTED["calibrated/per-doubling-of-size"]
SMALL_MESSAGE = FITTED["calibrated/small-message"]
OTHER_OPERATION = FITTED["calibrated/other-operation"]


def rival_ratios(kept: Topology, rivals: list[Topology], evidence: Evidence) -> tuple[float, ...]:
    """Return the most that other explanations of the logs differ from the kept one, on up to 32 times the nodes."""
    if not rivals:
        return ()
    largest = max(evidence.sweeps, key=lambda sweep: (sweep.operation == "all-reduce", sweep.ranks or 0))
    times, apart = tuple((size, 0.0) for size in RIVAL_SIZES), np.zeros(len(RIVAL_SIZES))
    for nodes in (4 * largest.nodes, 32 * largest.nodes):
        ranks = min(nodes, kept.network.nodes or nodes) * (largest.per_node or 1)
        try:
            own, *others = np.log(
                [predict(each, replace(largest, times=times, ranks=ranks)) for each in (kept, *rivals)]
            )
        except InputError:  # the cluster is not that large
            break
        apart = np.maximum(apart, np.abs(np.array(others) - own).max(axis=0))
    return tuple(np.exp(apart).round(2).tolist())


def calibrated_spread(calibration: Calibration, operation: str, nodes: int, per_node: int, size: float) -> float:
    """Return the standard deviation of the logarithm of one collective's time."""
    terms = [calibration.error, ANOTHER_RUN, PER_DOUBLING_OF_NODES * _doublings(calibration.nodes or 2, nodes)]
    if calibration.devices_per_node:
        apart = min(abs(math.log2(per_node / measured)) for measured in calibration.devices_per_node)
        terms.append(PER_DOUBLING_OF_DEVICES * apart)
    if calibration.sizes:
        terms.append(PER_HALVING_OF_SIZE * _doublings(size, calibration.sizes[0]))
        terms.append(PER_DOUBLING_OF_SIZE * _doublings(calibration.sizes[1], size))
    if size < TRAINING_BYTES:
        terms.append(SMALL_MESSAGE)
    if calibration.operations and operation not in calibration.operations:
        terms.append(OTHER_OPERATION)
    return math.hypot(*terms)


def _doublings(low: float, high: float) -> float:
    return max(0.0, math.log2(max(1, high) / max(1, low)))
