"""The experiment file: a study's own keys, with settings beside them, and a sweep that gives a Case for each point."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from traincast.errors import InputError, suggest
from traincast.files.document import Document, Place, read_document
from traincast.files.schema import (
    AnyCase,
    AsText,
    Fraction,
    OneOrMany,
    OrPercent,
    PlainNumber,
    Positive,
    Section,
    validate,
)
from traincast.files.shipped import locate
from traincast.files.text import hyphenated
from traincast.network.load import extended, topology_document
from traincast.predict.case import KEYS, Case, case_of, unknown_key
from traincast.predict.cost import DEFAULT_CURRENCY, Pricing
from traincast.predict.goodput import GoodputSettings
from traincast.predict.training import Tokens, Training

VERSION = 1
MAX_POINTS = 200_000
# How a swept value is named, where that is not by its key.
_SPOKEN = dict.fromkeys(("workload", "machine", "topology", "device", "network.link", "network.shape"), "{}")
_SPOKEN |= dict.fromkeys(("strategy", "precision", "framework"), "{}")
_SPOKEN |= {"node.nics": "{} NICs", "network.oversubscription": "{}:1 uplinks"}


def _switched(value: Any) -> Any:
    """`true` asks for a section with all its defaults."""
    return {"true": {}, "yes": {}, "on": {}, "false": None, "no": None, "off": None}.get(str(value).lower(), value)


Samples = Annotated[int, Field(ge=1, le=10**18), PlainNumber]
Share = Annotated[Fraction, OrPercent, AsText]


class Study(Section):
    """The keys of every experiment file."""

    version: Literal[1] = 1
    study: str = "scaling"
    title: str | None = None
    topology: str | dict[str, Any] | None = None
    """A ready-made name, a path, or a topology written in place."""


class Named(Section):
    """A job. Any setting, such as `batch` or `strategy`, may stand beside its own keys."""

    name: str | None = None
    workload: Annotated[tuple[str, ...], OneOrMany, Field(min_length=1)]
    """A built-in name, a workload file or a trace; or several traces of one job."""


class Machine(Section):
    """One of a sweep's machines. Any setting or topology key, such as `nodes`, may stand beside its own keys."""

    name: str | None = None
    topology: str | dict[str, Any] | None = None
    pricing: Annotated[Pricing | None, AnyCase] = None


class Experiment(Study):
    """The keys of every study that sweeps. Any setting or dotted topology key may stand beside them."""

    workloads: Annotated[tuple[Any, ...], OneOrMany, Field(min_length=1)]
    """Each a built-in name or a path, or a mapping of `workload` (one, or several traces), `name` and its own keys."""
    sweep: dict[str, Any] = Field(default_factory=dict)
    """Every combination is simulated. Any setting or topology key, and `topology`, may be swept.

    `machine` lists mappings of keys that go together, such as a `topology` with its `nodes`, price and `pricing`.
    """
    pricing: Annotated[Pricing, AnyCase] = "rent"
    """What one already owns (`own`) costs only its power, or its `node.price_per_hour`."""
    currency: Annotated[str, Field(min_length=1, max_length=20)] = DEFAULT_CURRENCY
    """The name of the currency that the prices are in. Nothing is converted."""
    epoch_samples: Samples | None = None
    samples: Samples | None = None
    """The length of training; or give `tokens`, or `epochs` and `epoch_samples`."""
    tokens: Tokens | None = None
    """The length of training, such as 300B or 2T."""
    epochs: Positive | None = None
    goodput: Annotated[GoodputSettings | None, BeforeValidator(_switched)] = None
    """True, or its figures: training times count checkpoints and failures. By default, only with `tokens`."""
    measured: Annotated[tuple[str, ...], OneOrMany] = ()
    """CSV tables, or DLBS logs or folders of them, with throughputs that were really measured."""
    fit_to_measured: bool = True
    """False shows them beside the predictions without letting them change any."""

    @property
    def train_samples(self) -> float | None:
        return self.samples or (self.epochs * self.epoch_samples if self.epochs and self.epoch_samples else None)

    @property
    def training(self) -> Training | None:
        """The length of training and its failures; None if no length is given."""
        by_default = self.tokens and "goodput" not in self.model_fields_set
        goodput = GoodputSettings() if by_default else self.goodput
        return Training(self.train_samples, self.tokens, goodput) if self.train_samples or self.tokens else None


SectionT = TypeVar("SectionT", bound=Section)
ExperimentT = TypeVar("ExperimentT", bound=Experiment)


@dataclass(frozen=True)
class Point:
    labels: Mapping[str, object]  # `workload`, and each swept key's value as it was written
    case: Case
    pricing: Pricing | None = None  # where its machine has its own


def read_experiment(name: str) -> Document:
    """Return a ready-made experiment, or the one in that file or folder."""
    inside = Path(name, "experiment.yaml")  # of a folder that `init` wrote
    return read_document(locate("experiments", str(inside) if inside.is_file() else name))


def study_of(document: Document, known: Sequence[str]) -> str:
    document.check_version(VERSION)
    study = hyphenated(str(document.data.get("study", "scaling")))
    if study not in known:
        raise document.error(("study",), f'"{document.data["study"]}" is not known; {suggest(study, known)}')
    return study


def part(document: Document, *place: str | int) -> Document:
    """Return the mapping at `place` as a document of its own. Raises InputError if it is not a mapping."""
    data: Any = document.data
    for key in place:
        data = data[key]
    if not isinstance(data, dict):
        raise document.error(place, 'expected keys and values ("key: value")')
    lines: dict[Place, str] = {}

    def collect(value: Any, inner: Place) -> None:
        if line := document.lines.get((*place, *inner)):
            lines[inner] = line
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            collect(value[key], (*inner, key))

    collect(data, ())
    return Document(data, lines.get((), document.origin), lines, document.folder)


def merged(base: Document, over: Document) -> Document:
    """Return `over`, with the keys of `base` that it does not give."""
    return replace(over, data=base.data | over.data, lines={**base.lines, **over.lines})


def split_keys(model: type[SectionT], document: Document, settings: Collection[str]) -> tuple[SectionT, Document]:
    """Return a mapping's own keys, and the `settings` beside them. Raises InputError for any other key.

    An own key with nothing after it, such as a sweep whose lines are commented out, is as good as absent.
    """
    own = {key: value for key, value in document.data.items() if key in model.model_fields and value is not None}
    beside: dict[str, Any] = {}
    for key, value in document.data.items():
        section, _, inner = key.partition(".")
        if key in model.model_fields:
            continue
        if section in settings:
            beside[key] = value
        elif section == "goodput" and section in model.model_fields:
            own[section] = (own[section] if isinstance(own.get(section), dict) else {}) | {inner: value}
        else:
            raise document.error((key,), _unknown(key, model.model_fields, settings))
    lines = {place: line for place, line in document.lines.items() if place and place[0] in beside}
    return validate(model, replace(document, data=own)), replace(document, data=beside, lines=lines)


def _unknown(key: str, own: Collection[str], settings: Collection[str]) -> str:
    if "defaults" in own and key in KEYS:
        return 'unknown key; give it for a job, or under "defaults"'
    return unknown_key(key, own) if settings == KEYS else f"unknown key; {suggest(key, [*own, *settings])}"


def settings_of(model: type[ExperimentT], document: Document) -> ExperimentT:
    """Return the own keys of a study that sweeps. Raises InputError."""
    experiment, _ = split_keys(model, document, KEYS)
    if experiment.epochs and (experiment.samples or not experiment.epoch_samples):
        raise document.error(("epochs",), "goes with epoch_samples, and in place of samples")
    if experiment.tokens and experiment.train_samples:
        raise document.error(("tokens",), "give the length of training once: as tokens, samples or epochs")
    if experiment.goodput and not experiment.training:
        raise document.error(("goodput",), "needs the length of training: tokens, samples, or epochs and epoch_samples")
    return experiment


def topology_of(document: Document, place: Place = ("topology",), value: Any = None) -> Document:
    """Return the topology that an experiment names, or writes in place, at `place`."""
    value = document.data.get("topology") if value is None else value
    if isinstance(value, dict):
        lines = {key[len(place) :]: line for key, line in document.lines.items() if key[: len(place)] == place}
        named = {"name": Path(str(value.get("extends", "cluster"))).stem} | value
        return extended(replace(document, data=named, lines=lines))
    if not isinstance(value, str):
        raise document.error(place, "required: a ready-made name such as dgx1-v100, a path, or a topology's keys")
    try:
        locate("topologies", value, document.folder)
    except InputError as error:
        raise document.error(place, str(error)) from None
    return topology_document(value, document.folder)


@dataclass(frozen=True)
class Entry:
    """One of an experiment's workloads, with the keys that hold for all its points."""

    name: str
    workload: tuple[str, ...]
    values: Document


class Grid:
    """All the combinations of an experiment. `defaults` are swept where the file does not set them."""

    def __init__(self, document: Document, experiment: Experiment, defaults: Mapping[str, list[Any]] = {}) -> None:
        self.document = document
        own = type(experiment).model_fields
        _, fixed = split_keys(type(experiment), document, KEYS)
        self.entries = [self._entry(at, item, fixed) for at, item in enumerate(experiment.workloads)]
        if len({entry.name for entry in self.entries}) < len(self.entries):
            raise document.error(("workloads",), 'two have the same name; give each a "name"')
        taken = {key for entry in self.entries for key in entry.values.data}
        if clash := sorted(taken & set(experiment.sweep)):
            raise document.error(("sweep", clash[0]), "is swept and also set; remove one of them")
        if "network.link" in experiment.sweep and "network.link.bandwidth" in taken:
            raise document.error(("network.link.bandwidth",), "would override every swept link's; remove one of them")
        self.axes = {key: value if isinstance(value, list) else [value] for key, value in experiment.sweep.items()}
        self.machines = [self._machine(at) for at in range(len(self.axes.get("machine", ())))]
        if self.machines:
            taken |= set.intersection(*(set(values.data) for _, values in self.machines))
        self.axes |= {key: values for key, values in defaults.items() if key not in taken | set(self.axes)}
        for key, values in self.axes.items():
            if key.partition(".")[0] in own and key != "topology":
                raise document.error(("sweep", key), "cannot be swept; write it outside the sweep")
            if not values or len(set(map(repr, values))) < len(values):
                raise document.error(("sweep", key), "needs at least one value, and none twice")
        if (count := len(self.entries) * prod(map(len, self.axes.values()))) > MAX_POINTS:
            raise document.error(("sweep",), f"{count:,} combinations pass the limit of {MAX_POINTS:,}")
        if "topology" in self.axes and experiment.topology is not None:
            raise document.error(("sweep", "topology"), "is swept and also set; remove one of them")
        swept: list[tuple[Place, Any]] = [
            (("sweep", "topology", at), value) for at, value in enumerate(self.axes.get("topology", []))
        ]
        if not swept:
            swept = [(("sweep", "machine", at, "topology"), one.topology) for at, (one, _) in enumerate(self.machines)]
        self.topologies = [topology_of(document, *one) for one in swept] or [topology_of(document)]
        self.labels = {key: labels_of(key, values, self.topologies) for key, values in self.axes.items()}
        if self.machines and "topology" not in self.axes:
            self.labels["machine"] = self._machine_names()

    def _machine(self, at: int) -> tuple[Machine, Document]:
        sweep = self.document.data["sweep"]
        given = part(self.document, *("sweep", "machine", at)[: 3 if isinstance(sweep["machine"], list) else 2])
        if clash := sorted(set(given.data) & set(sweep)):
            raise given.error((clash[0],), "is swept and also set for a machine; remove one of them")
        return split_keys(Machine, given, KEYS)

    def _machine_names(self) -> list[object]:
        """Return `64 x dgx-h100`; machines that would share a name add the keys in which they differ."""
        names = [
            one.name or " x ".join(map(str, filter(None, [values.data.get("nodes"), topology.data["name"]])))
            for (one, values), topology in zip(self.machines, self.topologies, strict=True)
        ]
        given, full = self.axes["machine"], list[object]()
        for name, own in zip(names, given, strict=True):
            alike = [other for same, other in zip(names, given, strict=True) if same == name]
            differing = {key: value for key, value in own.items() if any(value != other.get(key) for other in alike)}
            full.append(f"{name}, {_spelt(differing)}" if differing else name)
        return full

    def _entry(self, at: int, item: Any, fixed: Document) -> Entry:
        document, place = self.document, ("workloads", at)
        if not isinstance(item, dict):
            given = Document({"workload": item}, document.lines.get(place, document.origin), folder=document.folder)
        else:
            given = part(document, *place[: 2 if isinstance(document.data["workloads"], list) else 1])
        job, values = split_keys(Named, given, KEYS)
        return Entry(job.name or job.workload[0], job.workload, merged(fixed, values))

    def case(self, entry: Entry, values: Mapping[str, tuple[Any, Place]], topology: int = 0) -> Case:
        """Return the case of a workload with these keys set, besides its fixed ones. Each has its place in the file."""
        document, where = self.document, self.document.lines
        lines: dict[Place, str] = {
            (key,): where.get(place) or where.get(place[:-1], document.origin) for key, (_, place) in values.items()
        }
        own = replace(document, data={key: value for key, (value, _) in values.items()}, lines=lines)
        return case_of(entry.workload, self.topologies[topology], merged(entry.values, own))

    def points(self) -> Iterator[Point]:
        for entry, picks in product(self.entries, product(*(range(len(values)) for values in self.axes.values()))):
            picked = dict(zip(self.axes, picks, strict=True))
            labels = {"workload": entry.name} | {key: self.labels[key][at] for key, at in picked.items()}
            machine = picked.pop("machine", None)
            topology = picked.pop("topology", machine or 0)
            values = {key: (self.axes[key][at], ("sweep", key, at)) for key, at in picked.items()}
            if machine is None:
                yield Point(labels, self.case(entry, values, topology))
                continue
            one, own = self.machines[machine]
            if not any(picked.get(key) for key in own.data):  # its own key stands for a default that is swept
                keys = {key: (value, ("sweep", "machine", machine, key)) for key, value in own.data.items()}
                yield Point(labels, self.case(entry, {**values, **keys}, topology), one.pricing)


def name_of(keys: Sequence[str], values: Sequence[object]) -> str:
    """Return the name of a combination of swept values: `roce-100g, batch 2`."""
    parts = (_SPOKEN.get(key, f"{key} {{}}").format(value) for key, value in zip(keys, values, strict=True))
    return ", ".join("1 NIC" if part == "1 NICs" else part for part in parts) or "predicted"


def _spelt(value: Any) -> object:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelt(inner)}" for name, inner in value.items())
    if isinstance(value, list):
        return " / ".join(str(_spelt(inner)) for inner in value) or "none"
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else value


def labels_of(key: str, values: list[Any], topologies: list[Document]) -> list[object]:
    """Return a short name for each swept value; two values never share one."""
    short = [value.get("name", _spelt(value)) if isinstance(value, dict) else _spelt(value) for value in values]
    if key == "topology":
        short = [str(topology.data["name"]) for topology in topologies]
    return short if len(set(map(str, short))) == len(short) else [_spelt(value) for value in values]
