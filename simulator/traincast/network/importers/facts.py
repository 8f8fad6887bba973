"""What an operator's file says of a node or of a fabric. What it does not say is None or empty."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from traincast.devices.device import Device
from traincast.network.topology import PcieSwitch

Lanes = tuple[tuple[int, ...], ...]

NOT_USED, WARNING = "Not used: ", "Warning: "  # how the notes begin that are no assumptions


@dataclass(frozen=True)
class PcieSlot:
    generation: int
    width: int = 16

    @property
    def bandwidth(self) -> float:
        """Usable bytes/s in each direction, as NCCL reckons it: 12 GB/s for 16 lanes of the third generation."""
        return 12e9 * 2.0 ** (self.generation - 3) * self.width / 16

    def __str__(self) -> str:
        return f"PCIe {self.generation} x{self.width}"


@dataclass(frozen=True)
class NodeFacts:
    source: str
    devices: int
    switches: tuple[PcieSwitch, ...]
    lanes: Lanes | None = None  # links between each pair of devices; zeros if it is known to have none
    switch_lanes: tuple[int, ...] = ()  # NVLinks from each device to an NVSwitch
    xgmi: bool = False  # the links are AMD's
    device: str | None = None
    like: Device | None = None  # a device of the same chip, where the file gives only that
    pcie: PcieSlot | None = None
    nic_slot: PcieSlot | None = None
    network: dict[str, Any] | None = None  # the network's link
    peer_to_peer: bool | None = None
    gpu_direct: bool = True
    hosts: int = 1  # that NVLink joins
    whole_tree: bool = False  # NVLinks hide no part of its PCIe tree
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cable:
    host: str
    switch: str
    rate: float | None = None  # bytes/s


@dataclass(frozen=True)
class Trunk:
    """A cable between switches. Where its rate is not known, `lower` is the child."""

    lower: str
    upper: str
    rate: float | None = None


@dataclass(frozen=True)
class FabricFacts:
    source: str
    cables: tuple[Cable, ...]  # each host's in the order of its NICs, and hosts in the order that jobs take them
    trunks: tuple[Trunk, ...]
    nics: int | None = None  # known only where the file lists real cables, with their rates
    notes: tuple[str, ...] = ()
    blocks: tuple[int, ...] = ()  # the hosts in each of Slurm's blocks


def some(names: Iterable[object], most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    listed = [str(name)[:40] for name in dict.fromkeys(names)]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


_NUMBERED = re.compile(r"(.*?)(\d{1,18})")


def host_lists(hosts: Iterable[str]) -> list[str]:
    """Return host lists that expand to these names in this order: gpu01, gpu02 and gpu04 are gpu[01-02,04]."""
    split = [(match[1], match[2]) if (match := _NUMBERED.fullmatch(host)) else (host, "") for host in hosts]
    lists = []
    for (prefix, width), alike in groupby(split, key=lambda parts: (parts[0], len(parts[1]))):
        numbers = [digits for _, digits in alike]
        if not width or len(numbers) == 1:
            lists += [prefix + digits for digits in numbers]
            continue
        runs = [[d for _, d in run] for _, run in groupby(enumerate(numbers), key=lambda at: int(at[1]) - at[0])]
        lists.append(f"{prefix}[{','.join(run[0] if len(run) == 1 else f'{run[0]}-{run[-1]}' for run in runs)}]")
    return lists


def components(names: Iterable[str], joined: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Return a number for each name, the same for those that a path joins, counting in order of first appearance."""
    neighbours: dict[str, list[str]] = {name: [] for name in names}
    for one, other in joined:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    found: dict[str, int] = {}
    count = 0
    for start in neighbours:
        waiting, is_new = [start], start not in found
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = count
                waiting += neighbours[name]
        count += is_new
    return found
