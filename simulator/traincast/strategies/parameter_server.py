"""Parameter servers: workers push each gradient to the server that holds it, and pull the new value back.

Whole variables go, in creation order, to the server that holds least so far, as in TensorFlow's
benchmarks; partitioned ones are spread evenly, as in BytePS. Each server works through its pushes,
and its pulls, in order. The update's time stays on the worker, as the traced optimiser step.
"""

import heapq
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from traincast.collectives.algorithms.ring import ring
from traincast.collectives.group import Group, over_nics
from traincast.collectives.transfer import Bundle, Phase, Transfer
from traincast.config.settings import Settings
from traincast.engine.program import After
from traincast.errors import InputError
from traincast.fitted import FITTED
from traincast.network.cluster import Load
from traincast.network.node import LinkKind
from traincast.network.traffic import HOST, AllToAll, Flow, IntraNode, Ints, Traffic
from traincast.strategies.buckets import bucket_of, piece_bytes_of, sent_bytes, single_gradients
from traincast.strategies.chunks import Chunk
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy
from traincast.units import MIB, counted, format_bytes
from traincast.workloads.workload import Gradient

PARTITION_BYTES = 4 * MIB  # BytePS's default
# What keeps the cost of a step bounded. Small variables travel together, in about this many messages a step;
MESSAGES = 64
# the servers beyond this many of the fullest are taken to share the rest evenly;
SEPARATE_SERVERS = 16
# and workers drift apart in about this many groups.
WORKER_GROUPS = 8
# Each asynchronous group sends messages of its own, so there the first two figures are divided by this.
ASYNCHRONOUS_THINNING = 2

_REMOTE_CALLS = (
    "Parameter servers over TCP are taken to use remote procedure calls, as TensorFlow's do, which reach only "
    "a part of the hosts' TCP rate. The strategy byteps does not."
)
_UNEVEN_TCP = (  # benchmarks/README.md has the measurements
    "Workers are taken to share a server's link evenly. TCP may not, unless the servers limit how far one worker "
    "pushes ahead of the others; a step can then take a fifth longer, and more on busy hosts."
)


@dataclass(frozen=True)
class Shard:
    """Servers that act as one, and the messages that they take: for each, when it is ready and its bytes."""

    name: str
    servers: Ints
    messages: list[tuple[int, float]]


class ParameterServer(Strategy):
    uses_collectives = False
    bookkeeping_figure = "bookkeeping/servers"  # its sends and receives are operations of the graph
    # By kind of link, the figure for the share that its messaging fills. Remote calls copy and encode each tensor.
    messaging: ClassVar[dict[LinkKind, str]] = {"tcp": "tcp/remote-calls"}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.mesh.dp < job.ranks or job.mesh.ep > 1:
            raise InputError("strategy: parameter servers need a whole model on each GPU; use ddp or fsdp")
        settings = job.config
        self._shards, notes = shards_of(job, settings.partitioned)
        self.notes += notes
        if not settings.synchronous:
            self.notes.append(
                "Asynchronous steps use stale parameters; what that costs in convergence is not modelled."
            )
        elif job.allocation.cluster.nic_link.transport == "tcp" and len(job.allocation.nodes) > 1:
            self.notes.append(_UNEVEN_TCP)
        over_tcp = job.allocation.cluster.nic_link.transport == "tcp" and job.allocation.node_count > 1
        if over_tcp and job.config.library == "nccl" and "tcp" in self.messaging:
            self.notes.append(_REMOTE_CALLS)

    @classmethod
    def applies(cls, job: Job) -> bool:
        return job.ranks > 1 or job.config.server_placement == "dedicated"

    @classmethod
    def extra_nodes(cls, settings: Settings, nodes: int) -> int:
        return (settings.servers or nodes) if settings.server_placement == "dedicated" else 0

    def drifting_groups(self) -> list[tuple[float, Ints]]:
        return [] if self.job.config.synchronous else _worker_groups(self.job, self._shards)

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        self._workers = nodes

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        if not last:
            return
        job, shards = self.job, self._shards
        # Under gloo, or the ideal library, the servers use its messaging, which the links' own figures describe.
        own = self.messaging if job.config.library in ("nccl", "mpi") else {}
        efficiency = {kind: FITTED[figure] for kind, figure in own.items()}

        def route(workers: Ints, shard: Shard, push: bool) -> Load:
            return _route(job, workers, shard.servers, push).using(efficiency)

        routes = [
            [
                (shard.name + label, route(part, shard, push=True), route(part, shard, push=False))
                for label, part in _by_leaf(job, self._workers, shard.servers).items()
            ]
            for shard in shards
        ]
        messages = [(ready_at, at, size) for at, shard in enumerate(shards) for ready_at, size in shard.messages]
        pulled: dict[str, After] = {}

        def send(operation: str, stream: str, load: Load, size: float, after: tuple[After, ...] | None = None) -> After:
            transfer = Transfer(operation, size, "direct", (Phase(load.hop_s, (Bundle(load, size),)),))
            return step.send(stream, transfer, after, stream)

        for ready_at, at, size in sorted(messages, key=lambda message: message[0]):
            step.run(ready_at if job.config.overlap else None)
            pushed = tuple(send("push", f"push to {name}", push, size) for name, push, _ in routes[at])
            pulled |= {name: send("pull", f"pull from {name}", pull, size, pushed) for name, _, pull in routes[at]}
        step.run()
        step.wait(*pulled.values())

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        """The servers keep the optimiser's state."""
        return (
            replace(whole, optimizer=0, temporaries=whole.temporaries * (moment.at != "update"))
            if self.job.ranks > 1
            else whole
        )


class BytePs(ParameterServer):
    bookkeeping_figure = Strategy.bookkeeping_figure
    messaging: ClassVar[dict[LinkKind, str]] = {"nic": "network/byteps"}  # its pushes and pulls take turns

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        """Its servers only add; the workers keep the optimiser."""
        return whole


def _worker_groups(job: Job, shards: list[Shard]) -> list[tuple[float, Ints]]:
    """Return asynchronous workers by their speed. One that hosts much of the model sends less, and runs ahead."""
    held = [sum(size for _, size in shard.messages) for shard in shards]
    much = sum(held) / WORKER_GROUPS
    hosts = [shard.servers for shard, size in zip(shards, held, strict=True) if size > much * len(shard.servers)]
    groups = []
    for slowdown, nodes in job.nodes_by_slowdown.items():
        hosting = np.isin(nodes, np.concatenate(hosts) if hosts else [])
        others = nodes[~hosting]
        parts = [*nodes[hosting, None], *np.array_split(others, WORKER_GROUPS)]
        groups += [(slowdown, part) for part in sorted(filter(len, parts), key=lambda part: int(part[0]))]
    return groups


def _server_nodes(job: Job) -> Ints:
    settings, nodes = job.config, job.allocation.nodes
    if settings.server_placement == "dedicated":
        return job.allocation.server_nodes
    if settings.server_placement == "host" and len(nodes) > 1:
        raise InputError(f"server_placement: host is for one node; on {len(nodes)} use colocated or dedicated")
    count = min(settings.servers or len(nodes), len(nodes))
    return nodes[np.arange(count) * len(nodes) // count]


def shards_of(job: Job, partitioned: bool) -> tuple[list[Shard], tuple[str, ...]]:
    settings, servers = job.config, _server_nodes(job)
    gradients, notes = single_gradients(job.workload, max(PARTITION_BYTES, piece_bytes_of(job.workload)))
    if (settings.servers or 0) > len(servers):
        notes += (f"A node holds one colocated server, so there are {len(servers)} and not {settings.servers}.",)
    total = sum(gradient.bytes for gradient in gradients)
    thinning = 1 if settings.synchronous else ASYNCHRONOUS_THINNING
    piece, separate = total * thinning // MESSAGES, SEPARATE_SERVERS // thinning
    if partitioned:
        piece = max(PARTITION_BYTES, piece)
        if max((gradient.bytes for gradient in gradients), default=0) > total / len(servers) < PARTITION_BYTES:
            notes += (
                f"Each of {len(servers):,} servers is taken to hold an even {format_bytes(total / len(servers))}; "
                f"that needs partitions smaller than BytePS's default of {format_bytes(PARTITION_BYTES)}.",
            )
        # A partition goes whole to one server, so a round over the busy servers is pulled only once it is all pushed.
        cut = max(piece, PARTITION_BYTES * min(len(servers), len(job.allocation.nodes)))
        return [Shard("servers", servers, _messages(job, gradients, piece, cut))], notes
    held = _assign(gradients, len(servers))
    sizes = {server: sum(gradient.bytes for gradient in own) for server, own in held.items()}
    fullest = sorted(held, key=lambda server: -sizes[server])
    shards = [
        Shard(f"server {server}", servers[server : server + 1], _messages(job, held[server], piece))
        for server in fullest[:separate]
    ]
    if rest := fullest[separate:]:
        others = sorted((gradient for server in rest for gradient in held[server]), key=lambda one: one.ready_after)
        shards.append(Shard("other servers", servers[rest], _messages(job, others, piece)))
    if fullest and sizes[fullest[0]] > 1.5 * total / len(servers):
        largest = max(gradient.bytes for gradient in held[fullest[0]])
        notes += (
            f"Server {fullest[0]} of {counted(len(servers), 'server')} is overloaded: it holds "
            f"{sizes[fullest[0]] / total:.0%} of the model, with a whole variable of {format_bytes(largest)}.",
        )
    return shards, notes


def _assign(gradients: list[Gradient], servers: int) -> dict[int, list[Gradient]]:
    """Return each server's gradients, in the order they become ready; variables were created in the reverse."""
    emptiest = [(0, server) for server in range(min(servers, len(gradients)))]
    held: dict[int, list[Gradient]] = {}
    for gradient in reversed(gradients):
        size, server = emptiest[0]
        heapq.heapreplace(emptiest, (size + gradient.bytes, server))
        held.setdefault(server, []).append(gradient)
    return {server: own[::-1] for server, own in held.items()}


def _messages(job: Job, gradients: list[Gradient], piece: int, cut: int = 0) -> list[tuple[int, float]]:
    """Join gradients until they make a `piece`; split those that make several of `cut` bytes."""
    groups: list[list[Gradient]] = []
    size = piece
    for gradient in gradients:
        if size >= piece:
            groups.append([])
            size = 0
        groups[-1].append(gradient)
        size += gradient.bytes
    messages = []
    for bucket in map(bucket_of, groups):
        parts = max(1, round(bucket.bytes / cut)) if cut else 1
        messages += [(bucket.ready_at, sent_bytes(job.config, bucket.bytes, bucket.dtype) / parts)] * parts
    return messages


def _by_leaf(job: Job, workers: Ints, servers: Ints) -> dict[str, Ints]:
    """Full uplinks hold one leaf's workers up while the others go on, so each leaf's send apart.

    Under many leaves the server's own links are what all wait for.
    """
    fabric = job.allocation.cluster.fabric
    if fabric.blocks and len(servers) == 1 and job.config.synchronous:
        leaf_of = fabric.leaf_of[workers]
        if 1 < len(leaves := np.unique(leaf_of)) <= WORKER_GROUPS:
            return {f", leaf {leaf}": workers[leaf_of == leaf] for leaf in leaves}
    return {"": workers}


def _route(job: Job, workers: Ints, servers: Ints, push: bool) -> Load:
    """Return the flows of one message, from devices to the servers' memory or back, as one pipeline."""
    cluster, devices = job.allocation.cluster, tuple(range(job.allocation.per_node))
    node_graph = cluster.node_graph

    def directed(lanes: list[Flow]) -> tuple[Flow, ...]:
        return tuple(lane if push else lane._replace(source=lane.target, target=lane.source) for lane in lanes)

    traffic: list[Traffic] = []
    aggregate = job.config.local_aggregation and job.config.server_placement != "host"
    if aggregate:  # the devices add up a shard each, and the host sends the sum
        if len(devices) > 1:
            traffic += ring("reduce-scatter", Group(workers[:, None], (devices,)), node_graph)[0].bundles[0]
        traffic.append(IntraNode(workers, directed([Flow(device, HOST, 1 / len(devices)) for device in devices])))
        lanes = over_nics(HOST, HOST, 1 / len(servers), tuple(range(node_graph.node.nics)))
    else:
        own = [Flow(device, HOST, 1 / len(servers)) for device in devices]
        traffic.append(IntraNode(np.intersect1d(workers, servers), directed(own)))
        lanes = [part for lane in own for part in over_nics(*lane[:3], node_graph.nics_of[lane.source])]
    traffic.append(AllToAll(*((workers, servers) if push else (servers, workers)), directed(lanes)))
    return cluster.route(traffic)
