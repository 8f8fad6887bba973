"""A workload, the configuration that it trains with, and the nodes that it was given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, lcm
from typing import Literal

import numpy as np

from traincast.collectives.communicator import Communicator
from traincast.collectives.group import Group
from traincast.collectives.mesh import Mesh, Stride, neighbours
from traincast.config.resolve import JobConfig
from traincast.devices.device import Device
from traincast.devices.op import Axis
from traincast.errors import InputError
from traincast.network.node import LinkKind
from traincast.network.traffic import Ints
from traincast.strategies.allocation import Allocation, RankSpan
from traincast.strategies.chunks import Chunk, chunks_of
from traincast.strategies.long_pipelines import passes_of, shortened
from traincast.strategies.schedules.schedule import Pass, Pipeline, Schedule
from traincast.strategies.schedules.table import SCHEDULES
from traincast.units import counted
from traincast.workloads.workload import Workload

Guess = Literal["setting", "model", "device", "network", "strategy", "overlap"]


@dataclass(frozen=True, eq=False)
class Job:
    workload: Workload
    config: JobConfig
    allocation: Allocation
    guessed: frozenset[Guess] = frozenset()  # what only stands in for the real thing; intervals are wider for it
    # On mixed nodes, a part is the same job as one `span` of its ranks runs it, on that span's `device`.
    parts: tuple["Job", ...] = ()
    span: RankSpan | None = None
    device: Device | None = None
    whole: "Job | None" = None  # of a pipeline's part: the job that times the sends between stages for all parts
    cuts: tuple[int, ...] | None = None  # the blocks at which chunks begin, where the parts must agree on them
    paces: tuple[float, ...] = ()  # the factor on each span's compute, in place of its group's slowdown
    mean_speed: float = 1.0  # of its GPUs, against the kind that `workload` is timed on

    @property
    def ranks(self) -> int:
        return self.allocation.ranks

    @property
    def passes_per_step(self) -> int:
        """Micro-batches that all replicas together take in a step."""
        if self._sums_parts:
            return sum(part.config.accumulation * part.replicas for part in self.parts)
        return self.config.accumulation * self.mesh.dp

    @property
    def samples(self) -> int | None:
        """That all ranks together take in a step, if the batch is known."""
        if self._sums_parts and self.workload.batch:
            return sum((part.workload.batch or 0) * part.config.accumulation * part.replicas for part in self.parts)
        return self.workload.batch and self.workload.batch * self.passes_per_step

    @property
    def work_per_step(self) -> int:
        """Its samples; or its passes, where the batch is not known."""
        return self.samples or self.passes_per_step

    def chunks_on(self, stage: int | None) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.stage == stage]

    @property
    def _sums_parts(self) -> bool:
        return not self.config.global_batch and any(part.config is not self.config for part in self.parts)

    @property
    def own_ranks(self) -> int:
        """All of them, or a part's."""
        return len(self.span.ranks) if self.span else self.ranks

    @property
    def replicas(self) -> int:
        """Of the whole job, or in a part; none if a replica reaches beyond the part."""
        if not self.span:
            return self.mesh.dp
        replica = self.ranks // self.mesh.dp
        return len(self.span.ranks) // replica if self.span.holds(Stride(replica)) else 0

    @property
    def stages(self) -> range:
        """The pipeline stages that its ranks hold: all, or a part's."""
        if not self.span or self.pipeline.stages == 1:
            return range(self.pipeline.stages)
        return range(self.span.ranks[0] // self.mesh.stage_ranks, self.span.ranks[-1] // self.mesh.stage_ranks + 1)

    @property
    def slowdown(self) -> float:
        """That of a part's kind of node."""
        return self.span.group.kind.slowdown if self.span else 1.0

    @cached_property
    def mesh(self) -> Mesh:
        """Raises InputError if the layout does not divide the ranks."""
        split, ranks = self.workload.sharding, self.ranks
        pp = self.config.pp * split.pp
        for names, size in (("tp x cp", split.tp * split.cp), ("expert_tp x ep", split.expert_tp * split.ep)):
            if ranks % (size * pp):
                raise InputError(f"{names} x pp is {size * pp:,}, which must divide the {counted(ranks, 'GPU')}")
        if pp > 1 and self.allocation.uneven:
            raise self.allocation.needs_even_nodes()
        mesh = Mesh(ranks, split.tp, split.cp, pp, split.ep, split.expert_tp)
        return replace(mesh, islands=self._islands(mesh)) if self.config.sync_every else mesh

    def _islands(self, mesh: Mesh) -> int:
        """Under local SGD an island is a site, or without several a node; or as much more as one replica needs."""
        allocation, replica = self.allocation, lcm(mesh.tp * mesh.cp, mesh.expert_tp * mesh.ep)
        if gpus := self.config.island_gpus:
            if mesh.ranks % gpus or gpus % (replica * mesh.pp):
                cause = f"must divide the {counted(mesh.ranks, 'GPU')}, and be a multiple of {replica * mesh.pp:,}"
                raise InputError(f"island_gpus: {gpus:,} {cause}")
            return mesh.ranks // gpus
        nodes = gcd(*allocation.site_edges) if len(allocation.site_edges) > 2 else 1
        return mesh.stage_ranks // lcm(gcd(nodes * allocation.per_node, mesh.stage_ranks), replica)

    @cached_property
    def schedule(self) -> Schedule:
        """Raises InputError if the workload cannot run under it."""
        name = self.config.schedule
        if self.config.splits_backward and not any(block.weight_ops for block in self.workload.blocks):
            cause = f"which operations of {self.workload.name} compute only the weights' gradients is not known"
            raise InputError(f"schedule: {name} splits backward, and {cause}; use 1f1b or interleaved")
        return SCHEDULES[name]

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.config.pp, self.config.virtual_stages, self.config.accumulation)

    @cached_property
    def shard_groups(self) -> dict[Axis, tuple[Stride, Stride]]:
        """For dense and for expert weights: the ranks that share one copy, and those that hold the same shard.

        Raises InputError if the data-parallel ranks cannot be grouped so.
        """
        config, dense, experts = self.config, self.mesh.stride("dp"), self.mesh.stride("expert_dp")
        shards = config.shard_gpus or dense.size
        if config.shard_nodes:
            shards = max(1, config.shard_nodes * self.allocation.per_node // self.mesh.tp)
        if dense.size % (shards := min(shards, dense.size)):
            nodes = len(self.allocation.nodes)
            raise InputError(
                f"shard_nodes: {nodes} nodes cannot be divided into groups of {config.shard_nodes}"
                if config.shard_nodes
                else f"shard_gpus: {dense.size} data-parallel GPUs cannot be divided into groups of {shards}"
            )
        return {"dp": dense.split(shards), "expert_dp": experts.split(max(1, experts.size * shards // dense.size))}

    @cached_property
    def chunks(self) -> list[Chunk]:
        """Raises InputError if the model cannot be cut so."""
        stages, virtual, _ = self.pipeline
        owners = [self.schedule.stage_of(chunk, stages) for chunk in range(stages * virtual)]
        return chunks_of(self.workload, owners, self.config, self.cuts)

    @cached_property
    def shortened(self) -> Pipeline:
        return shortened(self.schedule, self.pipeline)

    def passes(self, pipeline: Pipeline, stage: int) -> list[Pass]:
        """Return a stage's passes, in the order that it runs them."""
        return passes_of(self.schedule, pipeline, stage)

    def communicator(self, stride: Stride, stage: int | None = None) -> Communicator:
        """Return the collectives of an axis's groups on one pipeline stage, or on all at once."""
        ranks = self.mesh.stage(stage if stride.size * stride.step <= self.mesh.stage_ranks else None)
        if self.span and self.span.holds(stride) and (stage is None or self.mesh.pp == 1):
            ranks = self.span.ranks
        return self._communicator((ranks, stride), lambda: self.allocation.group(ranks, stride))

    def between_stages(self, sender: int, receiver: int) -> Communicator:
        ends = self.mesh.stage(sender), self.mesh.stage(receiver)
        return self._communicator(ends, lambda: neighbours(self.allocation.nodes, self.allocation.per_node, *ends))

    def _communicator(self, members: object, group: Callable[[], Group]) -> Communicator:
        known, choice = (
            self.allocation.communicators,
            (self.config.library, self.config.algorithm, self.config.protocol),
        )
        if (members, choice) not in known:
            known[members, choice] = Communicator(self.allocation.cluster, group(), *choice)
        return known[members, choice]

    @cached_property
    def model_links(self) -> frozenset[LinkKind]:
        """The kinds of link that the model's own exchanges use."""
        exchanges = {(one.axis, one.operation): one.bytes for one in self.workload.exchanges}
        return frozenset(
            kind
            for (axis, operation), size in exchanges.items()
            for kind in self.communicator(self.mesh.stride(axis)).collective(operation, size).link_seconds()
        )

    @cached_property
    def slowdowns(self) -> np.typing.NDArray[np.float64]:
        """How many times longer compute takes on each of the job's nodes."""
        slowdown = np.ones(self.allocation.cluster.size)
        for slow in self.allocation.cluster.topology.slow_nodes:
            if slow.node < len(slowdown):
                slowdown[slow.node] = max(slowdown[slow.node], slow.slowdown)
        slowdown = slowdown[self.allocation.nodes]
        for at, span in enumerate(self.allocation.spans if self.allocation.cluster.topology.node_groups else ()):
            slowdown[span.places] *= self.paces[at] if self.paces else span.group.kind.slowdown
        return slowdown

    @cached_property
    def nodes_by_slowdown(self) -> dict[float, Ints]:
        own = self.span.places if self.span else slice(None)
        nodes, slowdowns = self.allocation.nodes[own], self.slowdowns[own]
        return {float(factor): nodes[slowdowns == factor] for factor in np.unique(slowdowns)}
