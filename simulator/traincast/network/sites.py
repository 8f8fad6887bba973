"""Sites: the parts of a graph that only links with a long latency join, and how a job is placed on them."""

from dataclasses import dataclass

import numpy as np

from traincast.network.traffic import Ints

# A link with this much latency leaves the building: it is 20 km of fibre.
SITE_LATENCY_S = 100e-6


@dataclass(frozen=True, eq=False)
class Sites:
    names: list[str]  # each is called after its end of a long link
    of_node: Ints

    def in_job_order(self, nodes: Ints, wanted: int) -> Ints:
        """Return the nodes with a job's first: in as few sites as hold it, and if possible an equal part of each.

        Pipeline stages and groups of replicas then end where sites do.
        """
        nodes = nodes[np.argsort(self.of_node[nodes], kind="stable")]
        site = self.of_node[nodes]
        sizes = np.bincount(site)
        needed = int(np.searchsorted(np.cumsum(np.sort(sizes)[::-1]), wanted)) + 1
        roomy = np.flatnonzero(sizes * needed >= wanted)[:needed]
        if wanted % needed or len(roomy) < needed:
            return nodes[np.argsort(-sizes[site], kind="stable")]
        turn = np.arange(len(nodes)) - np.searchsorted(site, site)
        taken = np.isin(site, roomy) & (turn < wanted // needed)
        return np.concatenate([nodes[taken], nodes[~taken]])
