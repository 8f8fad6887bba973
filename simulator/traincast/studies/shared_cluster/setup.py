"""What both kinds of shared-cluster file have in common: one cluster of a fixed size, and jobs with their own keys."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.schema import Count, Section
from traincast.files.text import file_digest
from traincast.network.cluster import Cluster
from traincast.network.load import overridden, to_topology
from traincast.network.topology import Topology
from traincast.predict.case import KEYS, TOPOLOGY_KEYS, Case, case_of
from traincast.studies.experiment import Named, Study, merged, part, split_keys, topology_of

MAX_NODES = 16_384
JOB_KEYS = KEYS - TOPOLOGY_KEYS


class Shared(Study):
    """Dotted topology keys, such as `network.link`, may stand beside these."""

    study: str = "shared-cluster"
    nodes: Annotated[Count, Field(le=MAX_NODES)] | None = None
    """The size of the whole cluster, if the topology does not fix it."""
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Keys for every job that does not give them itself."""


SectionT = TypeVar("SectionT", bound=Section)
NamedT = TypeVar("NamedT", bound=Named)


def with_defaults(job: Document, experiment: Document) -> Document:
    return merged(part(experiment, "defaults"), job) if experiment.data.get("defaults") else job


def read_study(model: type[SectionT], document: Document) -> tuple[SectionT, Document]:
    """Return the study's own keys, and its topology with the dotted keys laid over it."""
    study, changes = split_keys(model, document, TOPOLOGY_KEYS)
    lines = {key: changes.lines.get((key,), changes.origin) for key in changes.data}
    return study, overridden(topology_of(document), changes.data, lines)


def fixed_size(document: Document, topology: Document, nodes: int | None, otherwise: int | None = None) -> Document:
    """Return `topology` with its size set: to `nodes`, or its own size, or `otherwise`. Raises InputError."""
    given = to_topology(topology)
    if given.node_groups or given.only:
        raise document.error(("topology",), 'this study takes no node_groups, and no "only"')
    grows = not given.network.hosts and len(given.network.dimensions or ()) < 2
    size = nodes or given.network.nodes or (otherwise if grows else Cluster(given, 1).size)
    if not size:
        raise document.error(("nodes",), "required: the number of nodes in the cluster")
    if size > MAX_NODES:
        raise document.error(("nodes",), f"{size:,} nodes pass this study's limit of {MAX_NODES:,}")
    return overridden(topology, {"network.nodes": size})


class Cases:
    """Reads jobs. Those of the same workload and settings get one Case, so that they share simulations."""

    def __init__(self, topology: Document) -> None:
        self._topology = topology
        self.known: dict[str, Case] = {}

    def read(self, model: type[NamedT], job: Document, barred: Iterable[str] = ()) -> tuple[NamedT, Case]:
        own, values = split_keys(model, job, JOB_KEYS - set(barred))
        if (content := repr((own.workload, sorted(values.data.items()), job.folder))) not in self.known:
            case = case_of(own.workload, self._topology, values)
            try:
                case.changed(global_batch=None).workload()
            except InputError as error:
                raise job.error(("workload",), str(error)) from None
            self.known[content] = case
        return own, self.known[content]

    def cluster(self, document: Document, topology: Topology) -> Cluster:
        """Return the one cluster that all the jobs read so far run on."""
        libraries = {case.changed(global_batch=None).config.library for case in self.known.values()}
        if "gloo" in libraries and len(libraries) > 1:
            cause = 'jobs on gloo and on NCCL cannot be simulated together; set one "library" under "defaults"'
            raise document.error(("jobs",), cause)
        return Cluster(topology, topology.network.nodes or 1, "gloo" in libraries)

    def inputs(self, *more: Path | None) -> dict[Path, str]:
        paths = [path for case in self.known.values() for path in case.files()] + [path for path in more if path]
        return {path: file_digest(path) for path in dict.fromkeys(paths)}


def names_of(jobs: Sequence[tuple[Named, Document]]) -> list[str]:
    """Return each job's name; by default its workload and position. Raises InputError if one is given twice."""
    names: dict[str, Document] = {}
    for number, (job, document) in enumerate(jobs, 1):
        if (name := job.name or f"{Path(job.workload[0]).name} {number}") in names:
            raise document.error(("name",), f'"{name}" is also the name of the job at {names[name].origin}')
        names[name] = document
    return list(names)
