"""What benchmarks measured, whatever program wrote it down: collectives by size, and single links."""

from dataclasses import dataclass
from typing import Literal

from traincast.config.choices import LibraryName
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.network.links import Transport
from traincast.traces.bus import bus_factor
from traincast.units import KIB, MIB, counted

MAX_ROWS = 100_000  # in one log
MAX_LINE = 1_000  # characters of a line that are read
TRAINING_BYTES = MIB  # training moves messages of this size and more
LARGE_BYTES = 16 * MIB  # from here up, a collective's time shows its links' bandwidth
SMALL_BYTES = 64 * KIB  # up to here, a collective's time is nearly all latency
TRAINING_OPERATIONS = ("all-reduce", "all-gather", "reduce-scatter")  # where data-parallel training spends its time


@dataclass(frozen=True)
class RunSetup:
    """What a run says of the paths that it took. What it does not say is None or empty."""

    transport: Transport | None = None
    nics: int | None = None  # that carried data, on a node
    gpu_direct: bool | None = None
    peer_to_peer: bool | None = None
    multi_node_nvlink: bool | None = None
    nvlink_domain: int | None = None
    algorithms: tuple[str, ...] = ()  # that NCCL_ALGO left to choose from
    protocols: tuple[str, ...] = ()  # likewise for NCCL_PROTO


@dataclass(frozen=True)
class SizeSweep:
    """One collective on one set of ranks, timed at several sizes. What its source does not say is None or empty."""

    source: str
    library: LibraryName  # ideal stands for MPI, whose own choices are not modelled
    operation: Operation
    times: tuple[tuple[int, float], ...]  # bytes and seconds, by rising size
    ranks: int | None = None  # of one communicator
    per_node: int | None = None  # likewise
    device: str = ""
    setup: RunSetup = RunSetup()
    groups: tuple[tuple[int, ...], ...] = ()  # where communicators ran side by side: each one's devices on a node
    in_one_domain: bool = False  # NVLink joins all its nodes

    @property
    def nodes(self) -> int:
        return (self.ranks or 1) // (self.per_node or 1)

    @property
    def crosses_network(self) -> bool:
        return self.nodes > 1 and not self.in_one_domain

    @property
    def devices(self) -> int:
        """The devices of a node that took part."""
        return (self.per_node or 1) * max(1, len(self.groups))

    @property
    def shape(self) -> str:
        """Its size in words: `2 nodes of 4 ranks`."""
        size = f"{counted(self.nodes, 'node')} of {counted(self.per_node or 1, 'rank')}"
        return f"{len(self.groups)} groups, each on {size}" if self.groups else size

    @property
    def peak_bus_bandwidth(self) -> float:
        return max(size / seconds for size, seconds in self.times) * bus_factor(self.operation, self.ranks or 2)

    @property
    def shows_bandwidth(self) -> bool:
        """On slow links smaller messages do too, if latency is under a twenty-fifth of their time."""
        size, seconds = self.times[-1]
        return size >= LARGE_BYTES or self.library != "nccl" or seconds >= 25 * min(s for _, s in self.times)

    @property
    def node_bandwidth(self) -> float:
        """About the bytes a second that left each node. In an all-to-all, every rank sends its own to other nodes."""
        leaving = (self.per_node or 1) * (self.nodes - 1) / self.nodes if self.operation == "all-to-all" else 1
        return self.peak_bus_bandwidth * leaving * max(1, len(self.groups))


@dataclass(frozen=True)
class LinkTest:
    """One flow between two NICs: its best bytes a second, or the one-way seconds of its smallest message."""

    source: str
    quantity: Literal["bandwidth", "latency"]
    value: float
    transport: Transport | None = None


@dataclass(frozen=True)
class HealthFinding:
    """Something wrong with the cluster that a log shows, and its likely cause."""

    log: str
    problem: str


@dataclass(frozen=True)
class Evidence:
    sweeps: tuple[SizeSweep, ...] = ()
    links: tuple[LinkTest, ...] = ()
    warnings: tuple[str, ...] = ()
    findings: tuple[HealthFinding, ...] = ()

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.sweeps + other.sweeps,
            self.links + other.links,
            self.warnings + other.warnings,
            self.findings + other.findings,
        )


def figure(text: str, place: str, what: str) -> float:
    """Return a measured time or rate. Raises InputError unless it is a finite number above zero."""
    try:
        value = float(text)
    except ValueError:
        value = 0.0
    if not 1e-6 <= value <= 1e12:
        raise InputError(f'{place}: "{text[:40]}" is not a possible {what}; remove the row, or run the test again')
    return value
