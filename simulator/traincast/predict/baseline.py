"""The job that efficiency is measured against: one GPU, or the smallest size that holds the model."""

from collections.abc import Iterator
from math import lcm

from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.network.links import NetworkLink
from traincast.network.topology import Network, Node, Topology
from traincast.predict.case import Case
from traincast.strategies.build import build_program, place
from traincast.strategies.job import Job

_ONE_DEVICE = Topology(
    node=Node(devices=1), network=Network(shape="switch", link=NetworkLink.model_validate("roce-25g"))
)


def baseline_of(case: Case, job: Job) -> Job:
    """Return the same layout at the smallest size that fits, with the same global batch if one is set.

    A sharded job can be faster for each GPU on more of a node, so there the best size within one node counts. If no
    size up to the job's own fits, memory is ignored.
    """
    smallest, fitting = None, list[Job]()
    for nodes, per_node in _sizes(job):
        if fitting and (nodes > 1 or job.config.strategy != "fsdp"):
            break
        try:
            small = case.changed(nodes=nodes, devices_per_node=per_node).job() if case.settings.global_batch else job
            small = _healthy(small, nodes, per_node)
        except InputError:
            continue
        # A whole global batch in one pass is only a yardstick, so it is the job's own pass that must fit.
        same_pass = small if small.workload.batch == job.workload.batch else _healthy(job, nodes, per_node)
        if case.fits(same_pass) is not False:
            fitting.append(small)
        smallest = smallest or small
    if len(fitting) > 1:
        return max(fitting, key=lambda one: per_gpu_rate(one, simulate(build_program(one)).step_s))
    return fitting[0] if fitting else smallest or job


def per_gpu_rate(job: Job, step_s: float) -> float:
    """Return a GPU's samples a second; or its passes, where the batch is not known. Mixed GPUs count by their speed."""
    return job.work_per_step / (job.ranks * job.mean_speed * step_s)


def one_replica(job: Job) -> Job:
    """Return the job on the fewest GPUs that its layout allows."""
    return _healthy(job, *next(_sizes(job)))


def _sizes(job: Job) -> Iterator[tuple[int, int]]:
    """Yield nodes and GPUs a node, doubling from one replica, and last the job's own."""
    mesh, per_node = job.mesh, job.allocation.per_node
    ranks = lcm(mesh.tp * mesh.cp, mesh.expert_tp * mesh.ep) * mesh.pp
    while ranks < job.ranks:
        ranks = ranks if ranks <= per_node else lcm(ranks, per_node)
        yield -(-ranks // per_node), min(ranks, per_node)
        ranks *= 2
    yield len(job.allocation.nodes), per_node


def _healthy(job: Job, nodes: int, per_node: int) -> Job:
    settings, topology = job.config, job.allocation.cluster.topology
    if nodes * per_node == 1:
        topology, settings = (
            _ONE_DEVICE,
            settings.changed(server_placement="colocated", algorithm="auto"),
        )
    elif topology.slow_nodes or topology.degraded_links:
        topology = topology.model_copy(update={"slow_nodes": (), "degraded_links": ()})
    if topology.node_groups:  # its nodes are all of the first kind, whose times the workload has
        first = next(kind for kind in topology.node_groups if kind.node == topology.node)
        network = topology.network.model_copy(update={"link": first.network.link})
        topology = topology.model_copy(update={"node_groups": (), "only": (), "network": network})
    return place(job.workload, settings, topology, nodes, per_node)
