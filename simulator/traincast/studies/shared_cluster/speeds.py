"""The speed of each running job, from the engine: a steady step is simulated once for each distinct case.

A job under one leaf meets no other on the network, so only its workload and size matter. For a job that spans
leaves, so do how its nodes fall on them, and which other such jobs it can overload a link with. Jobs that share a
node are taken not to slow each other, and each runs as it would on the node's first devices.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from traincast.network.cluster import Cluster
from traincast.network.shapes.tree import Tree
from traincast.network.traffic import Floats
from traincast.strategies.allocation import Allocation
from traincast.strategies.build import job_on
from traincast.studies.shared_cluster.contention import Tenant, costly, rivals, slowdowns, staggered
from traincast.studies.shared_cluster.device_sets import DeviceSet
from traincast.studies.shared_cluster.request import JobRequest

# Steps of the slowest of some jobs that contend; a schedule averages over many cases, so each can be short.
STEPS_TOGETHER = 6
TENANTS_KEPT = 64  # each holds its routes

RunningJob = tuple[JobRequest, DeviceSet]


class _Alone(NamedTuple):
    device_set: DeviceSet
    samples_per_s: float
    demand: Floats | None  # its peak and its mean bytes/s on each link between switches, if it uses any


class SpeedCache:
    """Without `contention`, each job runs as it would alone on its own nodes."""

    def __init__(self, requests: Sequence[JobRequest], cluster: Cluster, contention: bool) -> None:
        self._requests, self._cluster, self._contention = requests, cluster, contention
        topology, fabric = cluster.topology, cluster.fabric
        self._tiers = fabric.tiers if isinstance(fabric, Tree) else None
        self._alike = topology.network.routing == "adaptive" and all(f.leaf is None for f in topology.degraded_links)
        self._faulty = {slow.node for slow in topology.slow_nodes} | {fault.node for fault in topology.degraded_links}
        self._tenant = lru_cache(TENANTS_KEPT)(self._new_tenant)
        self._running: dict[int, _Alone] = {}
        self._alone: dict[Hashable, _Alone] = {}
        self._together: dict[Hashable, list[float]] = {}

    @property
    def count(self) -> int:
        return len(self._alone) + len(self._together)

    def __call__(self, device_sets: Mapping[int, DeviceSet]) -> dict[int, float]:
        rates, spanning = {}, []
        for job, device_set in device_sets.items():
            if job not in self._running or self._running[job].device_set is not device_set:
                self._running[job] = self._as_alone(self._requests[job], device_set)
            _, rates[job], demand = self._running[job]
            if demand is not None:
                spanning.append((device_set, job, demand))
        if len(spanning) > 1:
            spanning.sort(key=lambda one: one[0])
            peaks, means = np.stack([demand for *_, demand in spanning], axis=1)
            for group in rivals(costly(peaks, means, self._cluster.fabric.capacity)):
                jobs = [spanning[at][1] for at in group]
                factors = self._slowdowns([(self._requests[job], device_sets[job]) for job in jobs])
                rates |= {job: rates[job] / factor for job, factor in zip(jobs, factors, strict=True)}
        return rates

    def _spans(self, device_set: DeviceSet) -> bool:
        if self._tiers is None:
            return len(device_set.nodes) > 1
        return any(min(device_set.nodes) // tier.size != max(device_set.nodes) // tier.size for tier in self._tiers)

    def _cache_key(self, jobs: Sequence[RunningJob]) -> Hashable:
        """In a sound tree a tier's switches are alike, so they are numbered in the order that the jobs meet them."""
        what = tuple((id(request.case), device_set.size) for request, device_set in jobs)
        nodes = [node for _, device_set in jobs for node in device_set.nodes]
        if self._faulty.intersection(nodes) or (self._spans(jobs[0][1]) and (self._tiers is None or not self._alike)):
            return what, tuple(nodes)
        numbers: dict[tuple[int, int], int] = {}
        switches = ((tier.size, node // tier.size) for tier in self._tiers or () for node in nodes)
        return what, None, tuple(numbers.setdefault(switch, len(numbers)) for switch in switches)

    def _new_tenant(self, request: JobRequest, device_set: DeviceSet) -> Tenant:
        case, per_node = request.case, len(device_set.devices)
        case = case.changed(nodes=len(device_set.nodes), devices_per_node=per_node)
        return Tenant(
            job_on(case.workload(), case.config, Allocation(self._cluster, np.array(device_set.nodes), per_node))
        )

    def _as_alone(self, request: JobRequest, device_set: DeviceSet) -> _Alone:
        if (key := self._cache_key([(request, device_set)])) not in self._alone:
            tenant, contends = self._tenant(request, device_set), self._contention and self._spans(device_set)
            demand = np.array([tenant.peak, tenant.sent / tenant.alone_s]) if contends else None
            self._alone[key] = _Alone(device_set, tenant.samples_per_step / tenant.alone_s, demand)
        first, rate, demand = self._alone[key]
        if demand is not None and first.nodes != device_set.nodes:
            demand = self._moved(demand, first, device_set)
        return _Alone(device_set, rate, demand)

    def _moved(self, demand: Floats, first: DeviceSet, device_set: DeviceSet) -> Floats:
        """Return the demand of a job on `first`, on the like switches of `device_set`."""
        parts, start = [], 0
        for tier in self._tiers or ():
            old = demand[:, start : (start := start + int(np.prod(tier.shape)))].reshape(2, *tier.shape)
            new = np.zeros_like(old)
            new[..., np.array(device_set.nodes) // tier.size, :] = old[..., np.array(first.nodes) // tier.size, :]
            parts.append(new.reshape(2, -1))
        return np.concatenate(parts, axis=1)

    def _slowdowns(self, jobs: Sequence[RunningJob]) -> list[float]:
        if (key := self._cache_key(jobs)) not in self._together:
            tenants = [self._tenant(*one) for one in jobs]
            lateness, scales = staggered(len(jobs), 1), tenants[0].uncertainty.centre
            self._together[key] = slowdowns(tenants, lateness, scales, STEPS_TOGETHER)[0].tolist()
        return self._together[key]
