"""Small clusters and workloads for tests. Links have round rates and no overhead, so that sums can be done by hand."""

import numpy as np

from traincast.collectives.communicator import Communicator
from traincast.collectives.group import Group
from traincast.config.settings import Settings
from traincast.devices.op import Op
from traincast.engine.simulate import simulate, transfer_s
from traincast.files.document import Document
from traincast.network.cluster import Cluster
from traincast.network.load import to_topology
from traincast.strategies.build import build_program, place
from traincast.workloads.workload import Gradient, Provenance, Traced, Workload

GB, MB = 10**9, 10**6
WIRE = {"transport": "rdma", "bandwidth": "1 GB/s", "efficiency": 1, "latency": "0 s"}

ONE_DEVICE = {"devices": 1}
PCIE_SERVER = {"devices": 4, "link": "pcie3"}
DGX1 = {"devices": 8, "link": "nvlink2", "nics": 4}
NVSWITCH_PAIR = {"devices": 2, "link": "nvlink4", "nics": 2}
NVSWITCH_FOUR = {"devices": 4, "link": "nvlink4", "layout": "nvswitch", "nics": 4, "devices_per_switch": 1}
DGX_H100 = {"devices": 8, "link": "nvlink4", "nics": 8, "devices_per_switch": 1}


def topology(node=ONE_DEVICE, more=None, **network):
    """`more` holds keys of the topology itself."""
    data = {"node": node, "network": {"shape": "switch", "link": WIRE} | network} | (more or {})
    return to_topology(Document(data, "test"))


def cluster(nodes, node=ONE_DEVICE, more=None, **network):
    return Cluster(topology(node, more, **network), nodes)


def communicator(on, nodes, algorithm="auto", library="ideal", devices=None, protocol="auto"):
    group = Group(np.array([list(nodes)]), (tuple(devices or range(on.topology.node.devices)),))
    return Communicator(on, group, library, algorithm, protocol)


def collective_s(on, nodes, size, operation="all-reduce", algorithm="auto", **options):
    return transfer_s(communicator(on, nodes, algorithm, **options).collective(operation, size))[0]


def named_load(load):
    """Return the bytes on each link that a load uses, by the link's name."""
    links = load.cluster.links([load], np.arange(load.cluster.size))
    return {load.cluster.link_name(int(at)): size for at, size in zip(links.ids, links.load[0], strict=True) if size}


def random_network(rng, shape, nodes):
    """Return the keys of a network of this shape, with random sizes."""
    leaf, thinning = int(rng.integers(2, max(3, nodes // 2 + 1))), int(rng.integers(1, 9))
    tree = {"nodes_per_leaf": leaf, "oversubscription": thinning, "routing": str(rng.choice(["adaptive", "ecmp"]))}
    cables = [{"between": [f"n{node}", f"s{rng.integers(4)}"]} for node in range(nodes)]
    cables += [{"between": [f"s{at}", f"s{(at + 1) % 4}"], "count": int(rng.integers(1, 3))} for at in range(4)]
    sizes = {
        "switch": {},
        "leaf-spine": tree,
        "rail": tree,
        "fat-tree": tree | {"leaves_per_pod": 2, "core_oversubscription": 2},
        "torus": {"dimensions": int(rng.integers(1, 4))},
        "dragonfly": {"nodes_per_router": 2, "routers_per_group": 2, "oversubscription": thinning},
        "graph": {"hosts": [f"n{node}" for node in range(nodes)], "links": cables, "routing": tree["routing"]},
    }
    return {"shape": shape} | sizes[shape]


def layers(sizes, forward_s=0.1, backward_s=0.2, optimizer_s=0.0, **fields):
    """Return a model of equal layers, with gradients of `sizes` in backward's order, and copies that take no time."""
    count = len(sizes)
    ops = [Op("forward", "forward", "matmul", forward_s / count)] * count
    ops += [Op("backward", "backward", "matmul", backward_s / count)] * count
    ops += [Op("update", "optimizer", "elementwise", optimizer_s)]
    gradients = [Gradient(int(size), count + at, f"layers.{count - at}.weight") for at, size in enumerate(sizes)]
    fields = {"device": "v100", "traced": Traced(copy_in_s=0.0, copy_out_s=0.0), "jitter": 0.0} | fields
    return Workload(
        "layers", ops=tuple(ops), gradients=tuple(gradients), provenance=Provenance("measured", ""), **fields
    )


def program(workload, on, nodes, **settings):
    return build_program(place(workload, Settings(**{"library": "ideal"} | settings), on, nodes))


def step_s(workload, on, nodes, **settings):
    return simulate(program(workload, on, nodes, **settings)).step_s
