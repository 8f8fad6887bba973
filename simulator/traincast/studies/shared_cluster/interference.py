"""Jobs that run side by side: each one's slowdown against running alone, and the links that they fight over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.schema import AnyCase, Count, Index, OneOrMany
from traincast.network.cluster import Cluster
from traincast.network.load import overridden, to_topology
from traincast.network.shapes.fabric import Fabric
from traincast.network.topology import Placement, Topology
from traincast.predict.case import Case
from traincast.predict.prediction import Prediction, predict
from traincast.strategies.allocation import Allocation
from traincast.strategies.build import build_program, extra_nodes, job_on
from traincast.strategies.job import Job
from traincast.studies.experiment import Named, part
from traincast.studies.shared_cluster.contention import Flags, Tenant, contested, rivals, slowdowns, staggered
from traincast.studies.shared_cluster.setup import (
    Cases,
    Shared,
    fixed_size,
    names_of,
    read_study,
    with_defaults,
)
from traincast.uncertainty.interval import transfer_extremes
from traincast.units import counted

MAX_JOBS = 64
STARTS = 4  # alignments of the jobs' steps that are averaged
PINNED = "as given"


class InterferenceFile(Shared):
    jobs: Annotated[tuple[dict[str, Any], ...], Field(min_length=1, max_length=MAX_JOBS)]
    placements: Annotated[tuple[Placement, ...], OneOrMany, Field(min_length=1)] | None = None
    """By default all three, unless `placement` stands beside these keys."""
    draws: Annotated[Count, Field(le=32)] = 1
    """Random placements to try, from the topology's `seed` on."""
    starts: Annotated[Literal["staggered", "together"], AnyCase] = "staggered"
    """`together` starts every job's first step at the same moment."""


class Neighbour(Named):
    on_nodes: Annotated[tuple[Index, ...], OneOrMany, Field(min_length=1)] | None = None
    """The job's own nodes in rank order, counted from 0, in place of `nodes`. No placement moves them."""


@dataclass(frozen=True)
class Placed:
    name: str
    tenant: Tenant
    alone: Prediction
    slowdown: float = 1.0
    slowdown_range: tuple[float, float] = (1.0, 1.0)
    step_factors: tuple[float, float] | None = None  # the 80% interval of its step among the others

    @property
    def step_s(self) -> float:
        return self.alone.step_s * self.slowdown

    @property
    def step_range(self) -> tuple[float, float]:
        low, high = self.step_factors or self.alone.interval.step
        return self.step_s * low, self.step_s * high


@dataclass(frozen=True)
class ContendedLink:
    """A link that several jobs can together ask too much of."""

    link: str
    bytes_per_s: float
    demand: float  # what they would send at once if nothing held them back, over its bandwidth
    use: dict[str, float]  # by job: the share of its bandwidth that the job takes, over a whole step


@dataclass(frozen=True)
class Arrangement:
    name: str
    jobs: list[Placed]
    contended_links: list[ContendedLink]  # busiest first


@dataclass(frozen=True)
class Interference:
    title: str | None
    topology: Topology
    layouts: list[Arrangement]
    staggered: bool
    warnings: list[str]
    inputs: dict[Path, str]

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([_row(layout, job) for layout in self.layouts for job in layout.jobs])


def _row(layout: Arrangement, job: Placed) -> dict[str, object]:
    allocation, samples = job.tenant.job.allocation, job.alone.samples_per_step
    contended_links = [contended_link for contended_link in layout.contended_links if job.name in contended_link.use]
    return {
        "placement": layout.name,
        "job": job.name,
        "workload": job.tenant.job.workload.name,
        "nodes": job.alone.nodes,
        "devices": job.alone.devices,
        "alone_step_s": job.alone.step_s,
        "step_s": job.step_s,
        "low_step_s": job.step_range[0],
        "high_step_s": job.step_range[1],
        "slowdown": job.slowdown,
        "low_slowdown": job.slowdown_range[0],
        "high_slowdown": job.slowdown_range[1],
        "samples_per_s": samples and samples / job.step_s,
        "contested_link": contended_links[0].link if contended_links else None,
        "rivals": "; ".join(
            dict.fromkeys(name for contended_link in contended_links for name in contended_link.use if name != job.name)
        ),
        "on_nodes": " ".join(map(str, allocation.nodes)),
        "basis": job.alone.basis,
    }


def run_interference(document: Document) -> Interference:
    """Raises InputError for a fault in the file, or jobs that do not fit on the cluster together."""
    study, topology = read_study(InterferenceFile, document)
    cases, entries = (
        Cases(topology),
        [with_defaults(part(document, "jobs", at), document) for at in range(len(study.jobs))],
    )
    jobs = [_sized(*cases.read(Neighbour, entry), entry) for entry in entries]
    names = names_of([(job, entry) for (job, _), entry in zip(jobs, entries, strict=True)])
    needed = sum(case.settings.nodes + extra_nodes(case.settings, case.settings.nodes) for _, case in jobs)
    highest = max(node for job, _ in jobs for node in job.on_nodes or (0,))
    topology = fixed_size(document, topology, study.nodes, otherwise=max(needed, highest + 1))
    base = to_topology(topology)
    _check_room(document, entries, jobs, needed, base.network.nodes or 0)
    warnings = []
    for name, (_, case), entry in zip(names, jobs, entries, strict=True):
        try:
            build_program(job := case.job())
            if case.fits(job) is False:
                warnings.append(f"{name} would not fit in its devices' memory.")
        except InputError as error:
            raise entry.error((), f"{name}: {error}") from None
    layouts = []
    for label, changes in _placements(study, document, base, all(job.on_nodes for job, _ in jobs)).items():
        cluster = cases.cluster(document, to_topology(overridden(topology, changes)))
        layouts.append(
            arrange(label, dict(zip(names, _placed(jobs, cluster), strict=True)), study.starts == "staggered")
        )
    return Interference(study.title, base, layouts, study.starts == "staggered", warnings, cases.inputs())


def _sized(job: Neighbour, case: Case, entry: Document) -> tuple[Neighbour, Case]:
    if job.on_nodes and "nodes" in entry.data and case.settings.nodes != len(job.on_nodes):
        raise entry.error(
            ("on_nodes",), f"lists {counted(len(job.on_nodes), 'node')}, but nodes is {case.settings.nodes}"
        )
    return job, case.changed(nodes=len(job.on_nodes)) if job.on_nodes else case


def _check_room(
    document: Document, entries: list[Document], jobs: list[tuple[Neighbour, Case]], needed: int, has: int
) -> None:
    taken: set[int] = set()
    for entry, (job, case) in zip(entries, jobs, strict=True):
        if case.settings.nodes > has:
            raise entry.error(
                ("nodes",), f"the job is larger than the cluster: {case.settings.nodes:,} nodes of {has:,}"
            )
        for node in job.on_nodes or ():
            if node >= has or node in taken:
                cause = f"node {node} is given twice" if node in taken else f"the cluster's nodes are 0 to {has - 1}"
                raise entry.error(("on_nodes",), cause)
            taken.add(node)
    if needed > has:
        raise document.error(("jobs",), f"together they need {needed:,} nodes, and the cluster has {has:,}")


def _placements(study: InterferenceFile, document: Document, base: Topology, pinned: bool) -> dict[str, dict[str, Any]]:
    """Return the topology keys of each layout to try."""
    if pinned:
        return {PINNED: {}}
    every = (base.placement,) if "placement" in document.data else ("packed", "spread", "random")
    layouts: dict[str, dict[str, Any]] = {}
    for placement in study.placements or every:
        seeds = range(base.seed, base.seed + (study.draws if placement == "random" else 1))
        for seed in seeds:
            layouts[placement if len(seeds) == 1 else f"random, seed {seed}"] = {"placement": placement, "seed": seed}
    return layouts


def _placed(jobs: list[tuple[Neighbour, Case]], cluster: Cluster) -> list[Job]:
    """Jobs take the nodes that are not pinned in the file's order, and nodes come in the placement's."""
    pinned = {node for job, _ in jobs for node in job.on_nodes or ()}
    free = (node for node in cluster.placement().tolist() if node not in pinned)

    def take(count: int) -> np.typing.NDArray[np.int64]:
        return np.fromiter(free, dtype=np.int64, count=count)

    placed = []
    for job, case in jobs:
        nodes = np.array(job.on_nodes) if job.on_nodes else take(case.settings.nodes)
        servers = take(extra_nodes(case.settings, len(nodes)))
        allocation = Allocation(cluster, nodes, case.devices // len(nodes), servers)
        placed.append(job_on(case.workload(), case.config, allocation))
    return placed


def arrange(name: str, jobs: dict[str, Job], stagger: bool = True) -> Arrangement:
    """Return what happens to jobs on separate nodes of one Cluster."""
    placed = [Placed(name, Tenant(job), predict(job)) for name, job in jobs.items()]
    fabric = placed[0].tenant.job.allocation.cluster.fabric
    links = contested(np.array([one.tenant.peak for one in placed]), fabric.capacity)
    for group in rivals(links):
        for at, slowed in zip(group, _slowed([placed[at] for at in group], stagger), strict=True):
            placed[at] = slowed
    return Arrangement(name, placed, _contended_links(placed, fabric, links))


def _slowed(jobs: Sequence[Placed], stagger: bool) -> list[Placed]:
    """A slowdown's range comes from runs with transfers as fast, and as slow, as the least certain job's may be."""
    tenants = [job.tenant for job in jobs]
    least_certain = max(jobs, key=lambda job: job.alone.interval.step[1]).tenant
    lateness = staggered(len(jobs), STARTS) if stagger else np.zeros((1, len(jobs)))
    runs = [least_certain.uncertainty.centre, *transfer_extremes(least_certain.program, least_certain.uncertainty)]
    slow = np.array([1 / np.mean(1 / slowdowns(tenants, lateness, scales), axis=0) for scales in runs])
    slowed = []
    for job, (central, with_fast, with_slow) in zip(jobs, slow.T.tolist(), strict=True):
        fast, slow_end = job.alone.interval.step
        factors = min(1.0, fast * with_fast / central), max(1.0, slow_end * with_slow / central)
        ends = min(central, with_fast, with_slow), max(central, with_fast, with_slow)
        slowed.append(replace(job, slowdown=central, slowdown_range=ends, step_factors=factors))
    return slowed


def _contended_links(jobs: Sequence[Placed], fabric: Fabric, links: Flags) -> list[ContendedLink]:
    contended_links = []
    for link in np.flatnonzero(links.any(axis=0)).tolist():
        capacity, users = float(fabric.capacity[link]), [jobs[at] for at in np.flatnonzero(links[:, link]).tolist()]
        use = {job.name: float(job.tenant.sent[link]) / job.step_s / capacity for job in users}
        demand = float(sum(job.tenant.peak[link] for job in users)) / capacity
        contended_links.append(ContendedLink(fabric.link_name(link), capacity, demand, use))
    return sorted(contended_links, key=lambda contended_link: -round(sum(contended_link.use.values()), 9))
