"""The same job on one site, or on fewer kinds of node: more GPUs are not always faster."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.predict.case import Case
from traincast.strategies.allocation import Allocation
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.units import counted

LEAVE_OUT = "Leave nodes out"


class Subcluster(NamedTuple):
    case: Case
    words: str  # "the 4 h100 nodes alone"

    @property
    def flags(self) -> str:
        first, *others = only = self.case.topology.only
        names = f"[{','.join(only)}]" if others else first
        return shlex.join(["--nodes", str(self.case.settings.nodes), "--set", f"only={names}"])


def subclusters(case: Case, allocation: Allocation) -> Iterator[Subcluster]:
    """Yield each group and each site of the job alone; and of three or more groups, all but one."""

    def kept_to(names: list[str], nodes: int) -> Case:
        topology = case.topology.model_copy(update={"only": tuple(names)}).settled()
        return replace(case, topology=topology).changed(nodes=min(nodes, case.settings.nodes))

    if case.topology.only:
        return
    counts = {group.kind.name: group.kind.count for group in allocation.nodes_by_group}
    for name, count in counts.items() if len(counts) > 1 else ():
        alone = kept_to([name], count)
        yield Subcluster(alone, f"{counted(alone.settings.nodes, f'{name} node')} alone")
        if len(others := [other for other in counts if other != name]) > 1:
            yield Subcluster(kept_to(others, sum(counts[other] for other in others)), f"all but the {name} nodes")
    if (sites := allocation.cluster.fabric.sites) and len(allocation.site_edges) > 2:
        groups = {
            site: allocation.cluster.group_numbers(np.flatnonzero(sites.of_node == site))
            for site in sites.of_node[allocation.nodes]
        }
        for kinds, site in {
            tuple(kinds): site for site, kinds in reversed(groups.items())
        }.items():  # one of like sites
            alone = kept_to([sites.names[site]], len(kinds))
            yield Subcluster(alone, f"{sites.names[site]}'s {counted(alone.settings.nodes, 'node')} alone")


def rate_of(job: Job, scales: ScaleFactors) -> float:
    """Return its samples a second; or its passes, where the batch is not known."""
    return job.work_per_step / simulate(build_program(job), scales).step_s


def faster_subcluster(case: Case, job: Job, scales: ScaleFactors) -> list[str]:
    """Return a note on the fastest part of the cluster, if the same layout fits on it and is faster there."""
    rates = {}
    for one in subclusters(case, job.allocation):
        try:
            if one.case.fits(own := one.case.job()) is not False or case.fits(job) is False:
                rates[f"{one.words} ({one.flags})"] = rate_of(own, scales) / rate_of(job, scales)
        except InputError:  # the layout or the global batch does not divide these nodes
            continue
    best = max(rates, key=rates.__getitem__, default=None)
    if best is None or rates[best] < 1.005:
        return []
    ratio = f"{rates[best]:,.{2 if rates[best] < 10 else 0}f}"
    return [f"{LEAVE_OUT}: the same layout is {ratio} times as fast on {best} as on {job.allocation.node_count:,}."]
