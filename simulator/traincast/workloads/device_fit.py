"""Fitting a device to what was measured on it: a factor on the price of each precision and class that ran.

A trace gives each class's time, so each gets its own factor. A benchmark log gives only the step, so its classes
move nearly as one. Several batch sizes also settle what does not grow with the batch: the floor of a kernel, and the
traffic of parameters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from traincast.config.choices import Precision
from traincast.devices.device import Device
from traincast.devices.op import Kind
from traincast.devices.roofline import ARITHMETIC
from traincast.errors import InputError
from traincast.units import counted
from traincast.workloads.dlbs import DlbsRun
from traincast.workloads.load import is_builtin, load_workload
from traincast.workloads.retarget import describe, project, retarget
from traincast.workloads.workload import Workload, lone_step_seconds

_KINDS = tuple(kind for kind in get_args(Kind) if kind not in ("host", "copy"))
# Weights, against one measurement's error, that pull a factor's logarithm to the mean of its precision's.
_TRACED_PULL, _UNTRACED_PULL = 0.01, 0.3
_SHEET_PULL = 0.005  # and every factor to the data sheet
_LOG_LIMIT = np.log(100)


@dataclass(frozen=True)
class Comparison:
    """One measurement beside what the device gave before and after the fit."""

    label: str
    measured_s: float
    before_s: float
    after_s: float


@dataclass(frozen=True)
class _TracedStep:
    workload: Workload
    reference: Workload | None

    def predict(self, device: Device) -> Workload:
        traced = self.workload
        if self.reference is None and all(op.bytes is None for op in traced.ops if op.kind in ARITHMETIC):
            raise InputError(f"{traced.name} has no recorded shapes; give the same job on a known GPU as --reference")
        if self.reference is None:
            return project(traced, device, (traced.batch, traced.image_size, traced.precision))
        return retarget(
            self.reference, device, batch=traced.batch, image_size=traced.image_size, precision=traced.precision
        )


def _class_seconds(workload: Workload) -> dict[Kind, float]:
    totals: dict[Kind, float] = defaultdict(float)
    for op in workload.ops:
        totals[op.kind] += op.seconds
    return totals


def fit_device(
    device: Device, traces: Sequence[Workload], runs: Sequence[DlbsRun], reference: Workload | None = None
) -> tuple[Device, list[Comparison]]:
    """Return `device` with fitted factors, and how well it then fits. Raises InputError for unusable measurements.

    `reference` is the traced job on a known GPU; without it the traces need recorded shapes.
    """
    measured_on = _the_gpu(traces, runs)
    device = replace(device, fitted_on=None)
    steps = [_TracedStep(trace, reference) for trace in traces]
    measured = [_class_seconds(trace) for trace in traces]
    seen: set[tuple[Precision, Kind]] = {
        (trace.precision, kind)
        for trace, totals in zip(traces, measured, strict=True)
        for kind in totals
        if totals[kind]
    }
    logged = {(run.precision, op.kind) for run in runs for op in load_workload(run.model).ops if op.seconds}
    slots = sorted(slot for slot in seen | logged if slot[1] in _KINDS)  # other kernels were not measured
    alike = np.array([[other == precision for other, _ in slots] for precision, _ in slots])
    pull = np.array([_TRACED_PULL if slot in seen else _UNTRACED_PULL for slot in slots])
    several_batches = len({run.batch for run in runs} | {trace.batch for trace in traces}) > 1
    files = [counted(count, noun) for count, noun in ((len(traces), "trace"), (len(runs), "DLBS log")) if count]
    source = f"{device.source} Factors fitted to {' and '.join(files)}.".strip()

    def candidate(logs: NDArray[np.float64]) -> Device:
        factors = tuple((*slot, factor) for slot, factor in zip(slots, np.exp(logs[2:]).tolist(), strict=True))
        floor, parameters = np.exp(logs[:2] * several_batches).tolist()
        return replace(device, factors=factors, floor_factor=floor, parameter_factor=parameters, source=source)

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        trial = candidate(logs)
        errors = [np.log(_predict_run(run, trial) / run.step_s) for run in runs]
        for step, totals in zip(steps, measured, strict=True):
            predicted, whole = _class_seconds(step.predict(trial)), sum(totals.values())
            errors += [
                np.sqrt(totals[kind] / whole) * np.log(predicted[kind] / totals[kind])
                for kind in _KINDS
                if totals[kind] and predicted[kind]
            ]
        apart = logs[2:] - alike @ logs[2:] / alike.sum(axis=1)
        return np.concatenate([errors, pull * apart, _SHEET_PULL * logs])

    solution = least_squares(
        residuals, np.zeros(2 + len(slots)), bounds=(-_LOG_LIMIT, _LOG_LIMIT), ftol=1e-4, max_nfev=30
    )
    fitted = candidate(solution.x)
    comparisons = [
        Comparison(
            f"{step.workload.name}, {describe(step.workload)}",
            step.workload.compute_s,
            step.predict(device).compute_s,
            step.predict(fitted).compute_s,
        )
        for step in steps
    ]
    comparisons += [
        Comparison(
            f"{run.model}, {run.precision}, batch {run.batch}",
            run.step_s,
            _predict_run(run, device),
            _predict_run(run, fitted),
        )
        for run in runs
    ]
    return replace(fitted, fitted_on=measured_on), comparisons


def _predict_run(run: DlbsRun, device: Device) -> float:
    return lone_step_seconds(load_workload(run.model, device=device, batch=run.batch, precision=run.precision))


def _the_gpu(traces: Sequence[Workload], runs: Sequence[DlbsRun]) -> str | None:
    """Return the one GPU that the measurements name, if any. Raises InputError for those that cannot be fitted."""
    if not traces and not runs:
        raise InputError("nothing to fit; give traces, or DLBS logs of a built-in model on one GPU")
    for run in runs:
        if run.gpus != 1 or run.device == "cpu":
            raise InputError(f"{run.path}: a device is fitted to runs on one GPU; leave this log out")
        if not is_builtin(run.model):
            raise InputError(f'{run.path}: "{run.model}" is not a built-in workload; leave this log out')
    for trace in traces:
        if trace.on_cpu or trace.provenance.basis == "projected":
            raise InputError(f"{trace.name} was not measured on a GPU, so no device can be fitted to it")
    names = {name for name in (*(trace.device for trace in traces), *(run.device for run in runs)) if name}
    if len(names) > 1:
        raise InputError(f"these measurements come from different GPUs ({', '.join(sorted(names))}); fit one at a time")
    return next(iter(names), None)
