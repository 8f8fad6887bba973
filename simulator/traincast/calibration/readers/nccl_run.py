"""One run of nccl-tests, from its text or its JSON: which collective it timed, and on which ranks.

Old versions name neither. The count, root and #wrong columns then tell the collective, and bus bandwidth the ranks.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import median

from traincast.calibration.evidence import TRAINING_BYTES, Evidence, HealthFinding, RunSetup, SizeSweep
from traincast.calibration.readers.nccl_debug import setup_of, uneven_nics
from traincast.config.choices import LibraryName
from traincast.devices.op import Operation
from traincast.errors import InputError
from traincast.traces.bus import bus_factor

AGREEMENT = 1.1  # a row's two times are averaged if this close; otherwise something disturbed the longer
PRECISE_BYTES_PER_S = 0.5e9  # from here up, a bandwidth printed to two decimals is good to 1%

_MODELLED: dict[str, Operation] = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "broadcast": "broadcast",
    "alltoall": "all-to-all",
    "sendrecv": "send-receive",
}
_TESTS = {*_MODELLED, "reduce", "gather", "scatter", "hypercube", "alltoallv", "bisection"}
_NAMED_TYPE_BYTES = {"float": 4, "double": 8, "half": 2}


@dataclass(frozen=True)
class ResultRow:
    size: int
    count: int
    type: str
    redop: str | None  # None where the layout has no such column
    root: int | None  # likewise
    seconds: tuple[float, ...]  # out of place and in place, or one of the two
    bus_bandwidth: float  # bytes/s, of the first of them
    checked: tuple[bool, ...]  # whether each one's results were verified

    @property
    def time(self) -> float:
        shorter, longer = min(self.seconds), max(self.seconds)
        return (shorter + longer) / 2 if longer <= shorter * AGREEMENT else shorter

    @property
    def bus_factor(self) -> float | None:
        """None if too few digits were printed. A single rank's is zero."""
        rate = self.size / self.seconds[0]
        return self.bus_bandwidth / rate if rate >= PRECISE_BYTES_PER_S and 0 <= self.bus_bandwidth < 1e18 else None

    @property
    def slices(self) -> int:
        """How many times `count` elements make `size`: the ranks, where each has a slice of the buffer."""
        bits = [bits for bits in (64, 32, 16, 8) if str(bits) in self.type]
        element = _NAMED_TYPE_BYTES.get(self.type) or (bits[0] // 8 if bits else 1)
        return max(1, round(self.size / element / max(1, self.count)))


@dataclass(frozen=True)
class RankPlace:
    host: str
    group: int = 0
    gpu: tuple[str, str] = ("", "")  # its number, and its bus id
    device: str = ""


@dataclass
class NcclRun:
    source: str
    library: LibraryName = "nccl"
    test: str = ""  # as its banner or its arguments name it
    command: str = ""  # the test that a command above it names
    ranks: dict[int, RankPlace] = field(default_factory=dict)
    rows: list[ResultRow] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    small_rows_differ: str = ""  # the option that makes its small messages' times unlike a lone collective's
    wrong_results: bool = False

    def evidence(self) -> Evidence:
        """Raises InputError if lines are missing, or the ranks are spread unevenly."""
        messages = "\n".join(self.messages)
        problems = [uneven_nics(messages)]
        if self.wrong_results:
            problems.append("The test reports wrong results: a GPU, a link or the library is faulty.")
        if self.ranks and not self.rows:
            problems.append(f"A run on {len(self.ranks)} ranks printed no results: it failed or hung.")
        found = Evidence(findings=tuple(HealthFinding(self.source, problem) for problem in problems if problem))
        setup = setup_of(messages, self.variables) if self.library == "nccl" else RunSetup("tcp")
        return found + self._measured(setup) if self.rows else found

    def _measured(self, setup: RunSetup) -> Evidence:
        placed = self._communicators()
        if placed is None:
            return self._warning("left out a run whose communicators differ in shape, or share nodes unevenly.")
        ranks, per_node, groups = placed
        factors = [row.bus_factor for row in sorted(self.rows, key=lambda row: row.size) if row.bus_factor is not None]
        factor = median(factors[-3:]) if factors else None
        test, sure = self._test(ranks, factor)
        if (operation := _MODELLED.get(test)) is None:
            return self._warning(f"left out a table of {test}, which is not modelled.")
        ranks = ranks or self._implied_ranks(operation, factor)
        if ranks == 1:
            return self._warning("a run on one rank moves no data; run it on two or more.")
        self._check_ranks(operation, ranks)
        device = next((place.device for place in self.ranks.values()), "")
        sweep = SizeSweep(self.source, self.library, operation, self._times(), ranks, per_node, device, setup, groups)
        evidence = Evidence((sweep,))
        overlapped = "a root sends its next broadcast before the last has arrived" if operation == "broadcast" else ""
        cause = f"it ran with {self.small_rows_differ}" if self.small_rows_differ else overlapped
        if cause and self.library == "nccl" and sweep.times[0][0] < TRAINING_BYTES:
            large = tuple(row for row in sweep.times if row[0] >= TRAINING_BYTES)
            evidence = Evidence((replace(sweep, times=large),) if large else ())
            evidence += self._warning(f"left out its rows below 1 MiB, since {cause}.")
        if not sure:
            evidence += self._warning(f"names no collective, and its columns fit several; took it for {operation}.")
        if others := {place.device for place in self.ranks.values()} - {device}:
            evidence += self._warning(f"ran on {device} and {min(others)}; took all its devices for the first.")
        return evidence

    def _warning(self, text: str) -> Evidence:
        return Evidence(warnings=(f"{self.source}: {text}",))

    def _times(self) -> tuple[tuple[int, float], ...]:
        by_size: dict[int, list[float]] = {}
        for row in self.rows:
            by_size.setdefault(row.size, []).append(row.time)
        return tuple((size, median(seconds)) for size, seconds in sorted(by_size.items()))

    def _test(self, ranks: int | None, factor: float | None) -> tuple[str, bool]:
        """Return the test's name, and whether that is certain."""
        if self.test in _TESTS:
            return self.test, True
        possible = _tests_with_columns(max(self.rows, key=lambda row: row.size), ranks, factor)
        if self.command in possible:
            return self.command, True
        return possible[0], len(_MODELLED.keys() & possible) < 2 or possible[0] == "all_reduce"

    def _implied_ranks(self, operation: Operation, factor: float | None) -> int | None:
        if (slices := max(self.rows, key=lambda row: row.size).slices) > 1:
            return slices
        if factor is None or bus_factor(operation, 1):
            return None
        gap = 1 - factor / (2 if operation == "all-reduce" else 1)
        return max(1, round(1 / gap)) if gap > 1 / 70 else None  # beyond that, the printed digits cannot tell

    def _check_ranks(self, operation: Operation, ranks: int | None) -> None:
        """Bus bandwidth was worked out from the true number of ranks, so it shows lines that are lost or stray."""
        row = max(self.rows, key=lambda row: row.size / row.seconds[0])
        if not (self.ranks and ranks and row.bus_factor):
            return
        rounding = 0.002 + 0.015e9 * row.seconds[0] / row.size + 0.05e-6 / row.seconds[0]
        ratio = row.bus_factor / bus_factor(operation, ranks)
        if ratio > 1 + rounding:
            raise InputError(
                f"{self.source}: lists {ranks} ranks, but its bus bandwidth is that of more; give the whole log"
            )
        if ratio < 0.98 - rounding:
            cause = f"lists {ranks} ranks in a communicator, but its bus bandwidth is that of fewer"
            raise InputError(f"{self.source}: {cause}; give the log as the test printed it")

    def _nodes(self) -> list[list[RankPlace]]:
        """Return each node's ranks. NCCL refuses a GPU twice, so a GPU that repeats is in a host of the same name."""
        if missing := set(range(len(self.ranks))) - set(self.ranks):
            raise InputError(f"{self.source}: the line of rank {min(missing)} is missing; give the whole log")
        places = [self.ranks[rank] for rank in sorted(self.ranks)]
        told_apart = len({place.gpu for place in places}) > 1 or all(":" in place.gpu[1] for place in places)
        seen: Counter[tuple[str, tuple[str, str]]] = Counter()
        nodes: dict[tuple[str, int], list[RankPlace]] = {}
        for place in places:
            seen[place.host, place.gpu] += told_apart and self.library == "nccl"
            nodes.setdefault((place.host, seen[place.host, place.gpu]), []).append(place)
        if len(counts := {len(node) for node in nodes.values()}) > 1:
            sizes = " and ".join(map(str, sorted(counts)))
            raise InputError(f"{self.source}: its hosts hold {sizes} ranks; run the test with the same number on each")
        return list(nodes.values())

    def _communicators(self) -> tuple[int | None, int | None, tuple[tuple[int, ...], ...]] | None:
        """Return a communicator's ranks, its ranks on a node, and the devices of each that shares its nodes.

        NCCL_TESTS_SPLIT runs several communicators at once. Returns None unless they are all alike.
        """
        if not self.ranks:
            return None, None, ()
        nodes = self._nodes()
        on_nodes = [Counter(place.group for place in node) for node in nodes]
        sizes = set(Counter(place.group for place in self.ranks.values()).values())
        shares = {count for node in on_nodes for count in node.values()}
        if len(sizes) > 1 or len(shares) > 1:
            return None
        devices = [tuple(at for at, place in enumerate(nodes[0]) if place.group == group) for group in on_nodes[0]]
        return sizes.pop(), shares.pop(), tuple(devices) if len(devices) > 1 else ()


def _tests_with_columns(row: ResultRow, ranks: int | None, factor: float | None) -> list[str]:
    """Return the tests that can print such a row, the likeliest first."""
    reduces, sliced = row.redop not in (None, "", "none"), row.slices > 1
    # All-to-all and send/receive have no in-place form, so they verify only the first half of a row.
    exchanges = row.checked == (True, False)
    only_collectives = row.checked == (True, True) and row.root is not None
    if row.root is not None and row.root >= 0:
        return ["reduce"] if reduces else ["gather", "scatter"] if sliced else ["broadcast"]
    if not reduces:
        if exchanges or (row.redop == "" and row.root is None):  # old versions leave all-to-all's redop empty
            return ["alltoall", "alltoallv"] if sliced or factor is None or factor < 0.995 else ["sendrecv"]
        return ["all_gather", "hypercube"] + ([] if only_collectives or row.redop is None else ["alltoall"])
    if sliced:
        return ["reduce_scatter"]
    if exchanges or (factor is not None and 0.9 < factor < 1.1 and (ranks or 2) > 2):
        return ["sendrecv"]
    return ["all_reduce", "sendrecv"]
