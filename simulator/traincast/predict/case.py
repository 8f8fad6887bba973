"""One point of a study: a workload, a topology, and the keys that an experiment or `--set` may give."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from traincast.config.resolve import JobConfig, resolve
from traincast.config.settings import Settings
from traincast.devices.catalogue import match_device
from traincast.devices.device import Device
from traincast.errors import InputError, suggest
from traincast.files.document import Document
from traincast.files.schema import validate
from traincast.files.text import path_from
from traincast.models.architecture import Architecture
from traincast.network.load import overridden, to_topology
from traincast.network.topology import Network, Node, Topology
from traincast.strategies.allocation import allocate
from traincast.strategies.build import fullest_part, host_shortfall, memory_of, place
from traincast.strategies.job import Job
from traincast.strategies.mixed import with_parts
from traincast.units import KIB
from traincast.workloads.load import WorkloadSource
from traincast.workloads.workload import Workload

TOPOLOGY_KEYS = frozenset(Topology.model_fields) - {"version", "name", "description"}
KEYS = frozenset({*Settings.model_fields, *TOPOLOGY_KEYS})

# What people write for a key, where its spelling is no guide.
_MEANT = {key: f"node.{key}" for key in Node.model_fields} | {key: f"network.{key}" for key in Network.model_fields}
_MEANT |= {"bandwidth": "network.link.bandwidth", "latency": "network.link.latency", "bucket_cap_mb": "bucket_size"}
_MEANT |= {"batch_size": "batch", "gpus": "devices_per_node", "gpu": "device", "micro_batch": "batch"}


@dataclass(frozen=True)
class Case:
    workload_name: tuple[str, ...]  # several traces of one job are interpolated
    folder: Path
    topology: Topology
    settings: Settings  # as they were given

    @property
    def devices(self) -> int:
        if self.topology.node_groups and not self.settings.devices_per_node:
            with suppress(InputError):  # its job then says that there are too few nodes
                return allocate(self.topology, self.settings.nodes).ranks
        return self.settings.nodes * (self.settings.devices_per_node or self.topology.node.devices)

    @cached_property
    def source(self) -> WorkloadSource:
        return self._source_on(self.topology.node)

    def _source_on(self, node: Node) -> WorkloadSource:
        return WorkloadSource.of(self.workload_name, self.settings, self.settings.device or node.device, self.folder)

    @cached_property
    def architecture(self) -> Architecture | None:
        return WorkloadSource.of(self.workload_name, Settings.of_checked({}), None, self.folder).architecture

    @cached_property
    def config(self) -> JobConfig:
        """Return the resolved settings. Raises InputError for an unreadable workload, or sizes that do not divide."""
        return resolve(self.settings, self.source.facts(self.settings), self.devices)

    @property
    def samples_per_step(self) -> int | None:
        return self.settings.global_batch or self.job().samples

    def changed(self, **changes: object) -> "Case":
        """Return the case with these checked settings; None takes a given one back."""
        return replace(self, settings=self.settings.changed(**changes))

    def workload(self) -> Workload:
        node = self.topology.node
        return self.source.workload(self.config, node.nvlink_domain or node.devices)

    def device(self, job: Job) -> Device | None:
        """Return the job's GPU, if it is a known one; on mixed nodes, the kind whose memory is fullest."""
        if job.parts or job.span:
            return fullest_part(job).device
        if job.workload.on_cpu:
            return None
        return self.source.device or match_device(job.workload.device)

    def fits(self, job: Job) -> bool | None:
        """Return whether the job fits in a device's memory and its host's, or None where that cannot be told."""
        if host_shortfall(job):
            return False
        device = self.device(job)
        return memory_of(job).fits(device.memory_bytes) if device and device.memory_bytes else None

    def is_tight(self, job: Job) -> bool:
        """Tell whether the job is expected to fit, but does not at the high end of its memory's interval."""
        device = self.device(job)
        return bool(device and memory_of(job).is_tight(device.memory_bytes))

    def files(self) -> list[Path]:
        """Return the files that it reads when it runs."""
        given, topology = self.settings, self.topology
        devices = [topology.node.device, *(kind.node.device for kind in topology.node_groups)]
        names = (*self.workload_name, given.like, given.device, given.traced_on, *devices)
        paths = [path_from(self.folder, name) for name in names if name]
        inner = [file for path in paths if path.is_dir() for file in sorted(path.iterdir()) if file.name[0] != "."]
        return [path for path in paths + inner if path.is_file()]

    def job(self) -> Job:
        """Return the job on its nodes. Raises InputError if the hardware or the model cannot take this layout."""
        job = place(self.workload(), self.config, self.topology, self.settings.nodes, self.settings.devices_per_node)
        return _mixed(self, job) if self.topology.node_groups else job

    def priced_on(self, node: Node, config: JobConfig) -> tuple[Workload, Device | None]:
        """Return the workload on one kind of node, and that node's GPU if it is a known one."""
        source = self._source_on(node)
        workload = source.workload(config, node.nvlink_domain or node.devices)
        return workload, None if workload.on_cpu else source.device or match_device(workload.device)


@lru_cache(maxsize=32)
def _mixed(case: Case, job: Job) -> Job:
    return with_parts(job, case.priced_on)


def unknown_key(key: str, others: Iterable[str] = ()) -> str:
    """Return the cause to give for a key that is neither a setting nor one of `others`."""
    known = [_MEANT[key]] if key in _MEANT else {*KEYS, "network.link", "node.nics", *others}
    return f"unknown key; {suggest(_MEANT.get(key, key), known)}"


def check_one_batch(cases: Sequence[Case]) -> None:
    """Raise InputError if cases of one trace vary a batch that it does not state: each would get the same step."""
    varied = (
        any(case.settings.global_batch for case in cases) or len({case.settings.batch for case in cases} - {None}) > 1
    )
    if varied and not cases[0].changed(batch=None, global_batch=None).workload().batch:
        raise InputError(
            "the batch cannot be varied, since the trace does not state it; "
            'first save it as a workload, with "traincast workload save --batch"'
        )


def _check_values(values: Document) -> None:
    for key, value in values.data.items():
        if key.partition(".")[0] not in (TOPOLOGY_KEYS if "." in key else KEYS):
            raise values.error((key,), unknown_key(key))
        if isinstance(value, list) and key in Settings.model_fields:
            raise values.error((key,), "takes one value; to try several, list them once under an experiment's sweep")
        if key in ("bucket_size", "fusion_threshold") and type(value) in (int, float) and 0 < value < KIB:
            raise values.error((key,), f'{value} would be bytes; write "{value} MiB", or "{value} B" if that is meant')


def case_of(workload: tuple[str, ...], topology: Document, values: Document) -> Case:
    """Return the case with `values` (`nodes`, `strategy`, `network.link`, ...) set. Errors name their lines."""
    _check_values(values)

    def part(keys: Mapping[str, object]) -> Document:
        return replace(values, data={key: value for key, value in values.data.items() if key in keys})

    changes = {key: value for key, value in values.data.items() if key.partition(".")[0] in TOPOLOGY_KEYS}
    lines = {key: values.lines.get((key,), values.origin) for key in changes}
    return Case(
        workload,
        values.folder,
        _topology(_Change(repr((topology.data, changes)), topology, changes, lines)),
        validate(Settings, part(Settings.model_fields)),
    )


@dataclass(frozen=True, eq=False)
class _Change:
    """A topology and the keys laid over it, compared by content: a sweep asks for the same few again and again."""

    content: str
    topology: Document
    changes: Mapping[str, Any]
    lines: Mapping[str, str]

    def __hash__(self) -> int:
        return hash(self.content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Change) and other.content == self.content


@lru_cache(maxsize=1024)
def _topology(change: _Change) -> Topology:
    return to_topology(overridden(change.topology, change.changes, change.lines))
