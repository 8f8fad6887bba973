"""One collective on an otherwise idle cluster, by the simulator's own path."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from traincast.calibration.evidence import SizeSweep
from traincast.collectives.communicator import Communicator
from traincast.collectives.group import Group
from traincast.config.choices import AlgorithmName, LibraryName, ProtocolName
from traincast.engine.simulate import transfer_s
from traincast.network.topology import Topology
from traincast.strategies.allocation import allocate

SectionT = TypeVar("SectionT", bound=BaseModel)


def communicator(
    topology: Topology,
    nodes: int,
    per_node: int | None,
    library: LibraryName,
    algorithm: AlgorithmName = "auto",
    protocol: ProtocolName = "auto",
    groups: tuple[tuple[int, ...], ...] = (),
) -> Communicator:
    """Return all the ranks of a job of this size. Raises InputError if the cluster cannot hold it.

    With `groups`, the devices of each node that it lists form a communicator each, and all run at once.
    """
    job = allocate(topology, nodes, per_node, sockets_only=library == "gloo")
    group = Group(job.nodes[None], groups or (tuple(range(job.per_node)),))
    return Communicator(job.cluster, group, library, algorithm, protocol)


def predict(topology: Topology, sweep: SizeSweep) -> list[float]:
    """Return the simulated seconds for each size of a sweep, under the NCCL_ALGO and NCCL_PROTO that it ran with."""
    forced = {
        f"collectives.{key}": names for key in ("algorithms", "protocols") if (names := getattr(sweep.setup, key))
    }
    ranks = communicator(with_values(topology, forced), sweep.nodes, sweep.devices, sweep.library, groups=sweep.groups)
    return [transfer_s(ranks.collective(sweep.operation, size))[0] for size, _ in sweep.times]


def with_values(topology: Topology, values: Mapping[str, object]) -> Topology:
    """Return the topology with these dotted keys set, unchecked. Those of a node or its NICs hold in every group."""
    for key, value in values.items():
        topology = _with_value(topology, key.split("."), value)
        if key.startswith(("node.", "network.link")):
            kinds = tuple(_with_value(kind, key.split("."), value) for kind in topology.node_groups)
            topology = topology.model_copy(update={"node_groups": kinds})
    return topology


def _with_value(section: SectionT, path: list[str], value: object) -> SectionT:
    new: Any = _with_value(getattr(section, path[0]), path[1:], value) if len(path) > 1 else value
    return section.model_copy(update={path[0]: new})
