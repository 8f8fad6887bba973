"""Communication as the engine runs it: phases, one after another, of bundles that share links."""

import math
from dataclasses import dataclass, replace

from traincast.network.cluster import Load
from traincast.network.node import LinkKind


@dataclass(frozen=True, slots=True)
class Bundle:
    load: Load
    bytes: float  # of the collective, with the protocol's overhead
    efficiency: float = 1.0  # the share of its links' rate that its pipeline can keep up
    max_rate: float = math.inf  # bytes/s that its channels can move, whatever the links


@dataclass(frozen=True, slots=True)
class Phase:
    """A wait, and then bundles that run side by side."""

    latency_s: float
    bundles: tuple[Bundle, ...]
    hops_s: float = 0.0  # further latency, which sending can overlap
    # The fraction of that which is not overlapped at the links' nominal rates. Slower links hide more of it.
    exposed_latency_share: float = math.inf
    fixed_s: float = 0.0  # a wait that is not the network's, such as a copy

    def wait_s(self, rate_factor: float = 1.0) -> float:
        """Return the network's latency, with links that are `rate_factor` times as fast as their nominal rate."""
        return self.latency_s + self.hops_s * min(1.0, self.exposed_latency_share * rate_factor)


@dataclass(frozen=True, slots=True)
class Transfer:
    operation: str
    bytes: float
    algorithm: str
    phases: tuple[Phase, ...]
    slowdown: float = 0.0  # compute that it overlaps takes this much longer: 0.1 is a tenth

    def at_efficiency(self, share: float) -> "Transfer":
        """Return it keeping up only this share of its rate."""
        phases = (
            replace(phase, bundles=tuple(replace(one, efficiency=one.efficiency * share) for one in phase.bundles))
            for phase in self.phases
        )
        return replace(self, phases=tuple(phases))

    @property
    def longest_delay_s(self) -> float:
        """What links with a latency of their own add to its longest route."""
        return max((one.load.longest_delay_s for phase in self.phases for one in phase.bundles), default=0.0)

    def repeated(self, times: float) -> "Transfer":
        """Return one transfer that takes as long, and loads the links as much, as so many in a row."""
        if times == 1:
            return self
        phases = (
            Phase(
                phase.latency_s * times,
                tuple(replace(one, bytes=one.bytes * times) for one in phase.bundles),
                phase.hops_s * times,
                phase.exposed_latency_share,
                phase.fixed_s * times,
            )
            for phase in self.phases
        )
        return replace(self, bytes=self.bytes * times, phases=tuple(phases))

    def link_seconds(self) -> dict[LinkKind, float]:
        """Return how long it keeps the busiest link of each kind that it uses busy."""
        seconds: dict[LinkKind, float] = {}
        for bundle in (bundle for phase in self.phases for bundle in phase.bundles):
            for kind, rate in bundle.load.limits.items():
                if kind == "fabric" and bundle.load.longest_delay_s:  # its connections are busy for longer
                    rate = min(rate, bundle.max_rate)
                seconds[kind] = seconds.get(kind, 0.0) + bundle.bytes / rate
        return seconds
