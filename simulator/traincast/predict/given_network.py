"""A job whose collectives are answered by a function, so that its step can be built without a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, cast

from traincast.collectives.communicator import Communicator
from traincast.collectives.library import Ideal
from traincast.collectives.mesh import Stride
from traincast.collectives.transfer import Transfer
from traincast.config.settings import Settings
from traincast.files.document import Document
from traincast.network.load import to_topology
from traincast.strategies.allocation import allocate
from traincast.strategies.build import configured
from traincast.strategies.job import Job
from traincast.workloads.workload import Workload


@dataclass(frozen=True)
class _GivenNetwork:
    collective: Callable[[str, float], Transfer]
    library: ClassVar[type[Ideal]] = Ideal  # one collective at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class _GivenJob(Job):
    network: _GivenNetwork
    size: int

    @property
    def ranks(self) -> int:
        return self.size

    def communicator(self, stride: Stride, stage: int | None = None) -> Communicator:
        return cast(Communicator, self.network)


def job_with(workload: Workload, settings: Settings, ranks: int, collective: Callable[[str, float], Transfer]) -> Job:
    """Return a job of `ranks` that asks `collective` for the transfer of each operation and size."""
    unused = allocate(to_topology(Document({"node": {"devices": 1}}, "no cluster")), 2)
    return _GivenJob(
        workload, configured(workload, settings, ranks), unused, network=_GivenNetwork(collective), size=ranks
    )
