"""The clusters of the published nccl-tests logs: each one's files, and its data sheet."""

from dataclasses import replace

from traincast.calibration.read import read_evidence, settled
from traincast.network.load import overridden, to_topology, topology_document

# The nearest ready-made topology, and where the cluster's own description differs from it.
CLUSTERS = {
    "Azure NDv4": ("azure-ndv4_*", "azure-ndv4", {}),
    "ABCI V100": ("abci-v100_*.log", "dgx1-v100", {"node.devices": 4, "node.nics": 2}),
    "ABCI A100": ("abci-a100_*", "dgx-a100", {"node.nics": 4}),
    "DGX H100": ("h100-*", "dgx-h100", {}),
    "AWS p3dn": ("aws-p3dn_*", "aws-p3dn", {}),
}


def published(folder, cluster):
    """Return a cluster's data sheet and its sweeps."""
    pattern, name, changes = CLUSTERS[cluster]
    data_sheet = to_topology(overridden(topology_document(name), changes))
    return data_sheet, settled(read_evidence(sorted(folder.glob(pattern))), data_sheet).sweeps


def with_hump(sweep, times):
    """Return a sweep whose message of 1 MiB takes so many times as long, if it crosses the network."""
    factors = {2**20: times} if sweep.crosses_network else {}
    return replace(sweep, times=tuple((size, seconds * factors.get(size, 1)) for size, seconds in sweep.times))
