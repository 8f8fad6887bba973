"""What runs: twelve paced layers under DDP. Half of the nodes are in each site, and the second half may be slower."""

from dataclasses import dataclass

from benchmarks.testbed.cases import Job

MODEL = "layers"
# Each layer has 0.7 MB of gradients, and takes 8 ms forward and twice that backward. Sizes and rates are small, so that
# the long cable needs little of a busy machine.
PACE = {"blocks": [[[700_000, 0.008, 0.016]]] * 12, "buffers": [], "update_s": 0.01}


@dataclass(frozen=True)
class SiteCase:
    nodes: int
    gbit: float = 1.0  # of each node's link
    site_gbit: float | None = None  # of the link between the sites
    delay_ms: float = 0.0  # one way
    slowdown: float = 1.0  # of the second half of the nodes
    passes: int = 1  # micro-batches in a step, on average over the replicas
    balanced: bool = False
    bucket_mib: int | None = None
    sync_every: int | None = None  # each site runs DDP by itself, and PyTorch's PeriodicModelAverager joins them

    @property
    def hosts(self) -> list[int]:
        return Job(MODEL, self.nodes).hosts

    @property
    def name(self) -> str:
        parts = [
            f"{self.nodes}n",
            f"site{self.site_gbit:g}g-{self.delay_ms:g}ms" if self.site_gbit else f"{self.gbit:g}g",
            self.slowdown != 1 and f"slow{self.slowdown:g}",
            self.passes > 1 and f"{self.passes}mb",
            self.balanced and "balanced",
            self.bucket_mib and f"bucket{self.bucket_mib}",
            self.sync_every and f"sync{self.sync_every}",
        ]
        return "-".join(part for part in parts if part)


CASES = [
    SiteCase(4, 0.1, slowdown=2),
    SiteCase(4, 0.1, slowdown=2, passes=3),
    SiteCase(4, 0.1, slowdown=2, passes=3, balanced=True),
    SiteCase(2, 0.1, slowdown=3, passes=2, balanced=True, bucket_mib=2),
    SiteCase(4, site_gbit=0.1, delay_ms=10),
    SiteCase(4, site_gbit=0.1, delay_ms=30),
    SiteCase(4, site_gbit=0.15, delay_ms=50),
    SiteCase(4, site_gbit=0.1, delay_ms=25, bucket_mib=2),
    SiteCase(4, site_gbit=0.12, delay_ms=40, bucket_mib=3),
    SiteCase(2, site_gbit=0.1, delay_ms=20, bucket_mib=2),
    SiteCase(2, site_gbit=0.1, delay_ms=15),
    SiteCase(2, site_gbit=0.15, delay_ms=50),
    SiteCase(4, site_gbit=0.1, delay_ms=20, slowdown=2, passes=3, balanced=True),
    SiteCase(4, site_gbit=0.1, delay_ms=30, sync_every=4),
    SiteCase(4, site_gbit=0.15, delay_ms=50, slowdown=1.5, sync_every=6),
    SiteCase(2, site_gbit=0.1, delay_ms=10, sync_every=2),
]
