"""Learns the factors between two GPUs that `workloads/device_pairs.py` applies."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from traincast.workloads.device_pairs import CLASSES, STEP_SIZES_S, Factors, class_of, size_weights
from traincast.workloads.workload import Workload, lone_step_seconds

_CLASS_WEIGHT = 0.5  # of each class's own time in the fit, against the whole step's
_PRIOR_WEIGHT = 0.3  # of a class's median ratio, which settles factors that few measurements touch
_PRIOR_RANGE = 3.0  # no factor falls more than this many times below that ratio
_ERROR_FLOOR = 0.03  # relative errors below this weigh as squares, larger ones by their size
_REWEIGHTINGS = 6


def _class_seconds(workload: Workload) -> list[float]:
    totals = dict.fromkeys(CLASSES, 0.0)
    for op in workload.ops:
        totals[class_of(op.kind)] += op.seconds
    return list(totals.values())


def learn_factors(jobs: Sequence[tuple[Workload, Workload]]) -> Factors:
    """Return the factors that best turn each job's step on one GPU into its step on another, by relative error."""
    source, target = (np.array([_class_seconds(job[side]) for job in jobs]) for side in (0, 1))
    host_s = np.array([lone_step_seconds(job[0]) for job in jobs]) - source.sum(axis=1)
    step_s = np.array([lone_step_seconds(job[1]) for job in jobs])
    weights = np.array([size_weights(total) for total in source.sum(axis=1)])
    design = (source[:, :, None] * weights[:, None, :]).reshape(len(jobs), -1) / step_s[:, None]
    wanted = 1 - host_s / step_s

    overall = target.sum() / source.sum()
    seen = (source > 0) & (target > 0)
    medians = [
        np.median(t[on] / s[on]) if on.any() else overall for s, t, on in zip(source.T, target.T, seen.T, strict=True)
    ]
    prior = np.repeat(medians, len(STEP_SIZES_S))
    owner = np.repeat(np.arange(len(CLASSES)), len(STEP_SIZES_S))
    anchors = np.vstack([np.diag(_PRIOR_WEIGHT / prior), *(_CLASS_WEIGHT * design * (owner == k) for k in set(owner))])
    anchored = np.concatenate([np.full(len(prior), _PRIOR_WEIGHT), _CLASS_WEIGHT * (target.T / step_s).ravel()])

    lowest, trust = prior / _PRIOR_RANGE, np.ones(len(jobs))
    for _ in range(_REWEIGHTINGS):
        rows = np.vstack([design * trust[:, None], anchors])
        factors = lowest + nnls(rows, np.concatenate([wanted * trust, anchored]) - rows @ lowest)[0]
        trust = np.sqrt(0.1 / np.maximum(np.abs(design @ factors - wanted), _ERROR_FLOOR))
    return dict(zip(CLASSES, factors.reshape(len(CLASSES), -1).tolist(), strict=True))
