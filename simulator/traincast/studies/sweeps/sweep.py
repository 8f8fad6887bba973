"""Runs an experiment's points, wherever the workers are, and returns them as one table."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from traincast.errors import InputError
from traincast.predict.case import Case, check_one_batch
from traincast.predict.caveats import caveats
from traincast.predict.cost import stale_prices
from traincast.predict.request import MeasuredCase, Request, Row, misfits, predict_rows, surprises
from traincast.progress import progress
from traincast.runs.measured import Measurement, evidence_of, left_out, read_measurements
from traincast.studies.experiment import Entry, Experiment, Grid, Point
from traincast.studies.sweeps.choices import with_choices
from traincast.studies.sweeps.point_cache import Digests, Store
from traincast.units import counted
from traincast.workers import Options, workers_for

POINTS_PER_TASK = 50
TRANSFORMER_POINT = 25  # takes about as long as this many of a CNN's
WORDS = ["remedy", "methods", "notes"]  # columns for the report, which results.csv leaves out

Solver = Callable[[list[Request]], list[Row]]

_NETWORK_KEYS = ("network", "node.nics")
_MACHINE_KEYS = ("device", "node.device", "node.devices")


@dataclass(frozen=True)
class Sweep:
    grid: Grid
    points: list[Point]
    requests: list[Request]
    table: pd.DataFrame  # a row for each point, in order
    measured: pd.DataFrame
    inputs: dict[Path, str]  # the files that were read, and their SHA-256
    notes: list[str]  # where the file did not do what it seems to
    unpriced: str | None  # why costs were left out
    surprises: list[str]  # measured runs that are far from what was expected; an answer opens with them
    background: list[str]  # what the figures count

    @property
    def ran(self) -> pd.DataFrame:
        return self.table[self.table["error"].isna()]


def run_sweep(
    grid: Grid,
    experiment: Experiment,
    options: Options,
    keep: Callable[[Case], bool] = lambda case: True,
    solve: Solver | None = None,
) -> Sweep:
    """Raises InputError for a fault in the files, or if no point can run.

    A `solve` that searches gives each row the `settings` that it chose. Its `repr` is part of each point's digest.
    """
    points = list(grid.points())
    _check_workloads(grid, points, {})
    points = [point for point in points if keep(point.case)] or points
    paths = [grid.document.folder / name for name in experiment.measured]
    measurements = read_measurements(paths, list(grid.axes))
    measured = measured_by_workload(grid, measurements)
    if measurements:
        _check_workloads(grid, points, measured)
    timed = {name: tuple(one for _, one in found) for name, found in measured.items()}
    evidence = timed if experiment.fit_to_measured else dict.fromkeys(timed, ())
    requests = [
        Request(point.case, point.pricing or experiment.pricing, evidence[str(point.labels["workload"])])
        for point in points
    ]
    digests = Digests(repr(solve))
    rows = _rows(requests, [digests.of(request) for request in requests], options, solve)
    if solve:
        points = _with_chosen(points, rows)
        requests = [replace(request, case=point.case) for request, point in zip(requests, points, strict=True)]
    notes = left_out(measurements, [name for entry in grid.entries for name in (entry.name, *entry.workload)])
    notes += [line for own in evidence.values() for line in misfits(own)]
    priced = any(row.get("cost_per_hour") is not None for row in rows)
    if unpriced := _unpriced(grid, experiment, points) if priced else None:
        rows = [{key: row[key] for key in row if key != "purchase_cost"} | {"cost_per_hour": None} for row in rows]
        notes.append(f"Costs are left out: {unpriced}")
    rows = [_with_lengths(request, row, experiment) for request, row in zip(requests, rows, strict=True)]
    if all("error" in row for row in rows):
        raise InputError(f"{grid.document.origin}: no point can run: {rows[0]['error']}")
    table = pd.DataFrame([{**point.labels, **row, **point.labels} for point, row in zip(points, rows, strict=True)])
    table["nodes"] = [point.case.settings.nodes for point in points]
    if same := _measured_at(points, measured):
        table["measured_samples_per_s"] = pd.Series(same)
        errors = (table["samples_per_s"].astype(float) / table["measured_samples_per_s"] - 1).abs().dropna()
        if len(errors) and not experiment.fit_to_measured:
            off = f"a median of {errors.median():.1%}, and at most {errors.max():.1%}"
            notes.append(f"Against {counted(len(errors), 'measured run')}, throughput is off by {off}.")
    table = table.reindex(columns=[*table.columns.drop("error", errors="ignore"), "error"])
    if "pricing" not in grid.document.data and any(one.case.topology.purchase and not one.pricing for one in points):
        notes.append('purchase has no effect without "pricing: buy" or "pricing: own": any costs here are rent.')
    notes += _caveats(grid, points, table[table["error"].isna()])
    background = []
    if experiment.training:
        largest = max((at for at, row in enumerate(rows) if "error" not in row), key=lambda at: rows[at]["devices"])
        background.append(experiment.training.assumptions(requests[largest], rows[largest]))
    opening = [line for own in timed.values() for line in surprises(own, fitted=experiment.fit_to_measured)]
    runs = _measured_table(measured)
    return Sweep(grid, points, requests, table, runs, digests.files, notes, unpriced, opening, background)


def _caveats(grid: Grid, points: list[Point], ran: pd.DataFrame) -> list[str]:
    """Return where the settings of the points that ran did less than they seem to."""
    cases = [points[row].case for row in ran.index]
    notes = caveats(cases)
    if ran["cost_per_hour"].notna().any():
        notes += stale_prices(cases)
    notes += [
        f"{key} changes nothing here: all its values give the same step, memory and cost."
        for key in _idle_axes(grid, ran)
        if not any(note.startswith(f"{key} has no effect") for note in notes)
    ]
    if ran["samples_per_s"].isna().any():
        notes.append("A trace does not state its batch size: set batch to get samples/s, and training times.")
    return list(dict.fromkeys(notes))


def _idle_axes(grid: Grid, ran: pd.DataFrame) -> Iterator[str]:
    """Yield each swept key whose values all give the same results, whatever the other keys are."""
    results = ran[["step_s", "samples_per_s", "memory_bytes", "cost_per_hour"]].astype(float).fillna(0.0)
    for key in grid.axes:
        groups = results.groupby([ran[other].astype(str) for other in ("workload", *grid.axes) if other != key])
        if groups.ngroups < len(ran) and np.allclose(groups.min(), groups.max(), rtol=1e-9, atol=0):
            yield key


def _check_workloads(
    grid: Grid, points: list[Point], measured: Mapping[str, list[tuple[Measurement, MeasuredCase]]]
) -> None:
    """A workload that cannot be read is a fault of the file, not of one point."""
    for at, entry in enumerate(grid.entries):
        cases = [point.case for point in points if point.labels["workload"] == entry.name]
        try:
            first = _first_that_loads(cases)
            check_one_batch([first, *cases, *(one.case for _, one in measured.get(entry.name, ()))])
            varied = len({case.settings.image_size for case in cases} - {None}) > 1
            if varied and not first.changed(image_size=None).workload().image_size:
                raise InputError(
                    "image_size cannot be varied, since the trace does not state the size that it ran with"
                )
        except InputError as error:
            raise grid.document.error(("workloads", at), str(error)) from None


def _first_that_loads(cases: list[Case]) -> Case:
    """One swept device or precision that fails is no fault of the others."""
    faults: dict[object, InputError] = {}
    for case in cases:
        bare = case.changed(nodes=1, devices_per_node=None, batch=None, global_batch=None)
        if (kind := (bare.settings, case.topology.node.device)) not in faults:
            try:
                bare.workload()
                return case
            except InputError as error:
                faults[kind] = error
    raise next(iter(faults.values()))


def _unpriced(grid: Grid, experiment: Experiment, points: list[Point]) -> str | None:
    """Return why costs would mislead, if the sweep compares hardware that it prices alike."""
    if any(len(grid.axes.get(key, ())) > 1 for key in _MACHINE_KEYS):
        return "the machines differ and their price does not. Sweep topology or node, with a price for each."
    if experiment.pricing == "rent" and _network_is_free(grid, points):
        return "the networks differ and their rent does not. Give each link a price_per_hour."
    return None


def _network_is_free(grid: Grid, points: list[Point]) -> bool:
    """Whether the sweep compares networks that it prices alike."""
    keys = [key for key, values in grid.axes.items() if key.startswith(_NETWORK_KEYS) and len(values) > 1]
    return bool(keys) and any(point.case.topology.network.link.price_per_hour is None for point in points)


def _rows(requests: list[Request], keys: list[str], options: Options, solve: Solver | None) -> list[Row]:
    store = Store(options.store)
    left = {key: request for key, request in zip(keys, requests, strict=True) if key not in store.rows}
    # Neighbours then share their routes.
    order = sorted(left, key=lambda key: (id(left[key].case.topology), left[key].case.settings.nodes))
    work = sum(TRANSFORMER_POINT if left[key].case.architecture else 1 for key in order)
    size = max(1, min(POINTS_PER_TASK * len(order) // max(1, work), len(order) // 16))
    tasks = [order[start : start + size] for start in range(0, len(order), size)]
    with workers_for(options, work if len(order) > 1 else 1) as workers, progress("Simulating", len(order)) as advance:
        for at, rows in workers.as_finished(solve or predict_rows, [[left[key] for key in task] for task in tasks]):
            store.add(dict(zip(tasks[at], rows, strict=True)))
            advance(len(rows))
    return [dict(store.rows[key]) for key in keys]


def _with_chosen(points: list[Point], rows: list[Row]) -> list[Point]:
    """Return the points with the settings that a search chose, which it takes out of their rows."""
    chosen = [row.pop("settings", {}) for row in rows]
    keys = dict.fromkeys(key for choices in chosen for key in choices)
    return [
        Point(
            {**point.labels, **{key: own.get(key, row.get(key, "default")) for key in keys}},
            with_choices(point.case, own),
            point.pricing,
        )
        for point, row, own in zip(points, rows, chosen, strict=True)
    ]


def _with_lengths(request: Request, row: Row, experiment: Experiment) -> Row:
    """Return the row with the time and cost of an epoch and of the whole training, or with why it cannot be trained."""
    if "error" in row:
        return row
    try:
        training = experiment.training.figures(request, row) if experiment.training else {}
    except InputError as error:
        return {"nodes": row["nodes"], "devices": row["devices"], "error": str(error)}
    rate = row["samples_per_s"] and row["samples_per_s"] * training.get("goodput", 1.0)
    per_hour = (row | training)["cost_per_hour"]
    per_million = per_hour * 1e6 / 3600 / rate if rate and per_hour is not None else math.nan
    epoch = {"epoch_s": experiment.epoch_samples / rate if rate else math.nan} if experiment.epoch_samples else {}
    lengths = {key: math.nan if value is None and "train_" in key else value for key, value in training.items()}
    return row | {"cost_per_million_samples": per_million} | epoch | lengths


def measured_by_workload(
    grid: Grid, measurements: Sequence[Measurement]
) -> dict[str, list[tuple[Measurement, MeasuredCase]]]:
    """A measurement was made on the experiment's (first) topology and fixed keys, unless its own columns differ."""

    def case_with(entry: Entry, values: dict[str, Any]) -> Case:
        names, own = [str(name) for name in grid.labels.get("topology", [])], dict(values)
        topology = str(own.pop("topology", "")) or next(iter(names), "")
        if names and topology not in names:
            raise InputError(f'topology: "{topology}" is not one of those swept: {", ".join(names)}')
        placed = {key: (value, ("measured",)) for key, value in own.items()}
        return grid.case(entry, placed, names.index(topology) if names else 0)

    if len(grid.entries) > 1 and (vague := [one for one in measurements if one.model is None]):
        raise InputError(f"{vague[0].place}: the experiment has several workloads, so the table needs a model column")
    matched = {
        entry.name: [
            (one, evidence_of(one, lambda values: case_with(entry, values)))  # noqa: B023 (called at once)
            for one in measurements
            if one.is_of(entry.name, *entry.workload)
        ]
        for entry in grid.entries
    }
    if measurements and not any(matched.values()):
        raise grid.document.error(
            ("measured",), f'no row is of these workloads; the first is of "{measurements[0].model}"'
        )
    return matched


def _measured_at(
    points: list[Point], measured: Mapping[str, list[tuple[Measurement, MeasuredCase]]]
) -> dict[int, float]:
    """Return the measured throughput of each point that is exactly a measured run; of several runs, the median."""

    def key(name: object, case: Case) -> tuple[object, ...]:
        return name, case.topology, case.devices, case.settings.changed(devices_per_node=None).model_dump_json()

    rates: dict[object, list[float]] = {}
    for name, found in measured.items():
        for _, one in found:
            rates.setdefault(key(name, one.case), []).append(one.samples_per_s)
    keys = (key(point.labels["workload"], point.case) for point in points if rates)
    return {at: float(np.median(rates[one])) for at, one in enumerate(keys) if one in rates}


def _hardware(case: Case) -> tuple[str, str, int | None]:
    workload = case.workload()
    return workload.device, workload.precision, case.settings.image_size


def _measured_table(measured: dict[str, list[tuple[Measurement, MeasuredCase]]]) -> pd.DataFrame:
    """Weak efficiency is t1 / tN where a run on one device with the same batch is among the rows."""
    rows = []
    for name, found in measured.items():
        batches = [one.case.workload().batch or 0 for _, one in found]
        alone = {
            (batch, _hardware(one.case)): one.samples_per_s
            for batch, (_, one) in zip(batches, found, strict=True)
            if one.case.devices == 1
        }
        for batch, (measurement, one) in zip(batches, found, strict=True):
            case, base = one.case, alone.get((batch, _hardware(one.case)))
            whole = case.samples_per_step or 0
            strong = alone.get((batch * case.devices, _hardware(case)))
            rows.append(
                {"workload": name, **measurement.values, "devices": case.devices, "batch": batch, "global_batch": whole}
                | {"step_s": whole / one.samples_per_s, "samples_per_s": one.samples_per_s, "basis": "measured"}
                | {"efficiency": base and one.samples_per_s / (base * case.devices)}
                | {"strong_efficiency": strong and one.samples_per_s / (strong * case.devices)}
            )
    return pd.DataFrame(rows)
