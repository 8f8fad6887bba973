"""One workload under every combination of a few topologies, sizes and settings: the table that `predict` gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.case import case_of, check_one_batch
from traincast.predict.prediction import Prediction
from traincast.predict.request import Request, Row, details, predict_row
from traincast.progress import tracked
from traincast.studies.experiment import Experiment, labels_of, settings_of
from traincast.studies.from_files import Asked, with_files
from traincast.studies.sizes import requests_of, warnings_of

MAX_COMBINATIONS = 500
RUN_KEYS = ("tokens", "samples", "epochs", "epoch_samples", "goodput", "pricing", "currency")


@dataclass(frozen=True)
class Variant:
    """One combination of the listed values, at one size."""

    labels: Mapping[str, object]  # the listed keys' values
    asked: Asked
    run: Experiment  # the length of training, and how it is paid for
    nodes: int = 0  # none, if no size was given and none can run
    request: Request | None = None
    error: str | None = None  # why it cannot run


@dataclass(frozen=True)
class Predicted:
    labels: Mapping[str, object]
    run: Experiment
    request: Request
    prediction: Prediction
    row: Row


@dataclass(frozen=True)
class Compared:
    variants: Sequence[Predicted | Variant]  # in the order asked; a Variant could not run
    asked: Asked  # what the user's files say
    warnings: Sequence[str]

    @property
    def ran(self) -> list[Predicted]:
        return [one for one in self.variants if isinstance(one, Predicted)]

    def rows(self) -> list[Row]:
        """Return the rows of `predict --json`."""
        return [
            {**one.labels, **one.row, **details(one.request.case.job(), one.prediction), **one.labels}
            if isinstance(one, Predicted)
            else {**one.labels, "nodes": one.nodes or None, "error": one.error}
            for one in self.variants
        ]


def compare(
    workload: Sequence[str],
    topologies: Sequence[Document],
    nodes: Sequence[int] | None,
    values: Document,
    lists: Mapping[str, Sequence[Any]] = {},
    files: Sequence[Path] = (),
    measured: Sequence[Path] = (),
) -> Compared:
    """Predict each combination of `topologies`, `lists` and `nodes`, with `values` fixed.

    As in a sweep, `measured` runs were made on the first topology with the fixed values, unless their columns differ.
    Raises InputError for a value that is wrong in itself, or if no combination can run.
    """
    if empty := [key for key, own in {"topology": topologies, **lists}.items() if not own]:
        raise values.error((empty[0],), "needs at least one value")
    if (count := len(topologies) * prod(map(len, lists.values()))) > MAX_COMBINATIONS:
        raise InputError(f"{count:,} combinations pass the limit of {MAX_COMBINATIONS}; sweep them in an experiment")
    variants = list(_variants(workload, topologies, nodes, values, lists, files))
    requests = [one.request for one in variants if one.request]
    if requests:
        check_one_batch([one.case for one in requests])
    evidence = requests[0].evidence if requests else ()
    if requests and measured:
        fixed, _ = _split(workload, topologies[0], values, files)
        size = [requests[0].case.settings.nodes]
        evidence = requests_of(fixed.workload, topologies[0], size, fixed.values, measured)[0].evidence
    done = [
        _predicted(one, replace(one.request, pricing=one.run.pricing, evidence=evidence)) if one.request else one
        for one in tracked(variants, "Simulating")
    ]
    if not (ran := [one.request for one in done if isinstance(one, Predicted)]):
        raise InputError(next(one.error for one in done if isinstance(one, Variant)))
    return Compared(done, variants[0].asked, warnings_of(ran, measured))


def _split(
    workload: Sequence[str], topology: Document, values: Document, files: Sequence[Path]
) -> tuple[Asked, Experiment]:
    """Return the job with its own settings, and the keys that describe the whole run."""
    of_run = {key: value for key, value in values.data.items() if key.partition(".")[0] in RUN_KEYS}
    of_job = {key: value for key, value in values.data.items() if key not in of_run}
    run = settings_of(Experiment, replace(values, data={"workloads": list(workload), **of_run}))
    return with_files(workload, files, topology, replace(values, data=of_job)), run


def _variants(
    workload: Sequence[str],
    topologies: Sequence[Document],
    nodes: Sequence[int] | None,
    values: Document,
    lists: Mapping[str, Sequence[Any]],
    files: Sequence[Path],
) -> Iterator[Variant]:
    sources = [one.data if one.origin == values.origin else one.origin for one in topologies]
    axes: dict[str, list[Any]] = {"topology": sources, **{key: list(own) for key, own in lists.items()}}
    names = {key: labels_of(key, own, list(topologies)) for key, own in axes.items()}
    invalid: dict[tuple[str, int], InputError] = {}
    valid: set[tuple[str, int]] = set()
    for places in product(*(range(len(own)) for own in axes.values())):
        picks = dict(zip(axes, places, strict=True))
        labels = {key: names[key][at] for key, at in picks.items() if key in lists or topologies[1:]}
        own = replace(values, data=values.data | {key: lists[key][picks[key]] for key in lists})
        topology = topologies[picks["topology"]]
        asked, run = _split(workload, topology, own, files)
        variant, sizes = Variant(labels, asked, run), nodes or ([asked.nodes] if asked.nodes else None)
        try:
            case_of(asked.workload, topology, asked.values)
            valid.update(picks.items())
            for request in requests_of(asked.workload, topology, sizes, asked.values):
                yield replace(variant, nodes=request.case.settings.nodes, request=request)
        except InputError as error:
            invalid = dict.fromkeys(picks.items(), error) | invalid
            yield from (replace(variant, nodes=size, error=str(error)) for size in sizes or [0])
    if mistyped := [error for pick, error in invalid.items() if pick not in valid]:
        raise mistyped[0]


def _predicted(variant: Variant, request: Request) -> Predicted | Variant:
    try:
        prediction, row = predict_row(request)
        if training := variant.run.training:
            row |= training.figures(request, row)
    except InputError as error:
        return replace(variant, error=str(error))
    return Predicted(variant.labels, variant.run, request, prediction, row)
