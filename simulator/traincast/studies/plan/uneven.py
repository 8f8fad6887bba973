"""A plan on mixed nodes or several sites also searches with the work balanced, and with nodes left out."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from traincast.predict.cluster_notes import cannot_launch, is_balanced
from traincast.predict.request import Request
from traincast.predict.subclusters import Subcluster, subclusters
from traincast.strategies.allocation import allocate
from traincast.studies.decision.what_if import speed_of
from traincast.studies.plan.search import SearchResult
from traincast.studies.sweeps.choices import Choices, with_choices

BALANCED_TRIED = 6  # meshes, so that one which the framework can launch is likely among them

Search = Callable[[Request, int], SearchResult]  # for so many of the fastest layouts


class Alternative(NamedTuple):
    """The best layout of a search whose results cannot be finalists."""

    request: Request
    speed: float
    subcluster: Subcluster | None = None  # otherwise it is an uneven split that the framework cannot launch


def search_all(request: Request, top: int, search: Search) -> tuple[SearchResult, list[Alternative]]:
    """Return the fastest layouts on all the nodes, balanced ones among them; and the best of each other kind."""
    case, found, others = request.case, search(request, top), list[Alternative]()
    if not (case.topology.node_groups or case.topology.network.links):
        return found, others
    allocation = allocate(case.topology, case.settings.nodes)

    def laid_out(asked: Request, choices: Choices) -> Request:
        return replace(asked, case=with_choices(asked.case, choices))

    if len(allocation.nodes_by_group) > 1 and "balance_work" not in case.settings.stated:
        balanced = search(replace(request, case=case.changed(balance_work=True)), max(top, BALANCED_TRIED))
        layouts = list(found.best)
        for choices in ({**one, "balance_work": True} for one in balanced.best):
            own = laid_out(request, choices)
            if cannot_launch(job := own.case.job()):
                others = others or [Alternative(own, speed_of(own))]
            elif is_balanced(job):
                layouts.append(choices)
        layouts.sort(key=lambda choices: -speed_of(laid_out(request, choices)))
        found = replace(found, best=layouts[:top], simulated=found.simulated + balanced.simulated)
    for one in subclusters(case, allocation):
        fewer = replace(request, case=one.case)
        for best in search(fewer, 1).best:
            own = laid_out(fewer, best)
            others.append(Alternative(own, speed_of(own), one))
    return found, others
