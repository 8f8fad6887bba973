"""What every shape provides, and ECMP's hash."""

from abc import ABC, abstractmethod

import numpy as np

from traincast.network.sites import Sites
from traincast.network.traffic import AllToAll, Floats, InSwitchReduce, Ints, PointToPoint

# Up to this many flows, ECMP hashes each flow of an all-to-all pattern; past it, collisions are statistical.
MAX_HASHED_FLOWS = 2**18


class Fabric(ABC):
    """The links between the NICs of `nodes` nodes. A NIC's own cable belongs to its node."""

    nodes: int
    capacity: Floats  # payload bytes/s of each directed link
    leaf_of: Ints  # for each node, the group that spread placement takes turns over
    blocks = True  # its links can be full while the NICs are not
    first_hops = 0  # links on the shortest route, which the link's latency already covers
    delay_s: Floats | None = None  # one way on each link, where any states a latency of its own
    sites: Sites | None = None  # where there are several

    @abstractmethod
    def pairs(self, flows: PointToPoint) -> Floats:
        """Return the bytes on each link."""

    @abstractmethod
    def everyone(self, flows: AllToAll) -> Floats:
        """Return the bytes on each link, in time linear in the nodes."""

    def reduced(self, flows: InSwitchReduce) -> Floats:
        """Return the bytes on each link when switches add the flows. Topology files allow it on trees alone."""
        raise NotImplementedError

    def longest_delay_s(self, flows: PointToPoint | AllToAll) -> float:
        """Return the most that the links' own latencies add up to for any of the flows."""
        return 0.0

    @abstractmethod
    def link_name(self, link: int) -> str: ...


def flow_hash(seed: int, sources: Ints, targets: Ints, salt: int) -> Ints:
    """Return a well-mixed, non-negative number for each flow (the SplitMix64 finaliser)."""
    start = np.uint64((seed * 0x9E3779B97F4A7C15 + salt * 0xD1B54A32D192ED03) % 2**64)
    mixed = (sources.astype(np.uint64) << np.uint64(32) | targets.astype(np.uint64)) + start
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(multiplier)
    return np.asarray((mixed ^ mixed >> np.uint64(31)) >> np.uint64(1), dtype=np.int64)


def is_few(flows: AllToAll) -> bool:
    return len(flows.sources) * len(flows.targets) * len(flows.lanes) <= MAX_HASHED_FLOWS


def with_collisions(load: Floats, flows: AllToAll, seed: int) -> Floats:
    """Return even loads as hashing would leave them: a link's count of flows is Poisson, here taken as normal."""
    share = max(lane.share for lane in flows.lanes)
    noise = np.random.default_rng(seed).standard_normal(len(load))
    uneven: Floats = np.maximum(load + noise * np.sqrt(load * share), 0.0)
    return uneven
