"""A topology built at a size that shows its shape, with a sample all-reduce in one node and on all of them."""

from dataclasses import dataclass

import numpy as np

from traincast.calibration.timing import communicator
from traincast.engine.simulate import transfer_s
from traincast.errors import InputError
from traincast.network.cluster import Cluster
from traincast.network.topology import Topology
from traincast.units import GIB

SAMPLE_BYTES = GIB
MAX_SITES_SHOWN = 4


@dataclass(frozen=True)
class SampleAllReduce:
    nodes: int
    among: str  # a group or a site, or nothing for the whole cluster
    seconds: float | None  # None if it cannot run
    method: str  # the library and its algorithm, or why it cannot run


@dataclass(frozen=True)
class TopologyOverview:
    cluster: Cluster
    nodes: int
    all_reduces: tuple[SampleAllReduce, ...]


def overview_of(topology: Topology, nodes: int | None = None) -> TopologyOverview:
    """Raises InputError if the cluster has fewer than `nodes`."""
    nodes = nodes or _shown_nodes(topology)
    cluster = Cluster(topology, nodes)
    samples = [(1, "")] if topology.node.devices > 1 else []
    if not topology.only:
        samples += [(kind.count, kind.name) for kind in topology.node_groups if len(topology.node_groups) > 1]
        if sites := cluster.fabric.sites:
            samples += list(zip(np.bincount(sites.of_node).tolist(), sites.names, strict=True))[:MAX_SITES_SHOWN]
    samples = [one for one in samples if one[0] > 1 or not one[1]] + ([(nodes, "")] if nodes > 1 else [])
    return TopologyOverview(cluster, nodes, tuple(_all_reduce(topology, *one) for one in samples))


def _shown_nodes(topology: Topology) -> int:
    """Return the cluster's size; for one that grows, enough nodes to show its shape."""
    network = topology.network
    if topology.only:
        return len(Cluster(topology, 1).placement())
    if network.nodes or network.shape == "graph" or len(network.dimensions or ()) > 1:
        return network.nodes or Cluster(topology, 1).size
    if network.shape == "torus":
        return int(4 ** min(3, (network.dimensions or (2,))[0]))
    unit = (network.nodes_per_leaf or 1) * (network.leaves_per_pod or 1)
    unit *= (network.nodes_per_router or 1) * (network.routers_per_group or 1)
    return min(4096, max(8, unit * (2 if unit > 16 else 4)))


def _all_reduce(topology: Topology, nodes: int, among: str) -> SampleAllReduce:
    topology = topology.model_copy(update={"only": (among,)}) if among else topology
    library = topology.calibration.library if topology.calibration else "nccl"
    try:
        transfer = communicator(topology, nodes, None, library).collective("all-reduce", SAMPLE_BYTES)
    except InputError as error:
        return SampleAllReduce(nodes, among, None, str(error))
    return SampleAllReduce(nodes, among, transfer_s(transfer)[0], f"{library}'s {transfer.algorithm}")
