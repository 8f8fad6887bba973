"""The links between a node's devices: what a file shows, checked against what its GPU can have."""

from collections import Counter
from itertools import combinations
from typing import Any

from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.network.generations import Generation, generation_of
from traincast.network.importers.facts import WARNING, Lanes, NodeFacts, components, some
from traincast.network.links import NodeLink
from traincast.units import counted

MOST_LANES = 18  # on any device so far
BRIDGE_LANE = 12e9  # bytes/s of an NVLink on Ampere's workstation cards: NCCL's figure for sm86
XGMI_USABLE = 0.75  # of an xGMI link's data-sheet rate: RCCL's 48 of 64 GB/s on the MI300X
NVLINK_BOARD = 8  # a node with this many devices, whose file is silent on NVLink, is taken to have it


def generation_shown(facts: NodeFacts, device: Device | None) -> Generation:
    """Return the device's generation; or else the likeliest, by its links and then by its PCIe."""
    if known := device or facts.like:
        return generation_of(known)
    if facts.xgmi:
        return generation_of(None, link="xgmi")
    lanes = max(_to_switch(facts, MOST_LANES) or map(sum, facts.lanes or ((0,),)))
    if lanes and facts.devices <= 2:
        lanes = max(lanes, 6)  # a bridge between two cards is no sign of Pascal
    return generation_of(None, lanes=lanes, pcie=f"pcie{facts.pcie.generation}" if facts.pcie else "")


def link_keys(facts: NodeFacts, device: Device | None, notes: list[str]) -> dict[str, Any]:
    """Return the node's `link`, with its `layout` or `nvlinks`; nothing if PCIe alone joins its devices.

    Raises InputError if the file shows a kind of link that the device lacks.
    """
    era, kind = generation_shown(facts, device), "xGMI" if facts.xgmi else "NVLink"
    if facts.lanes is None:
        assumed = era.sxm if device else facts.devices >= NVLINK_BOARD
        name = era.link or "nvlink2"
        notes.append(
            f"The file does not show NVLinks: the devices are taken to have {name if assumed else 'none'}. "
            "Add the output of nvidia-smi topo -m to be sure."
        )
        return {"link": name} if assumed else {}
    if not any(facts.switch_lanes) and not any(map(any, facts.lanes)):
        if device and era.sxm:
            cause = "its driver or fabric manager may be down, or the virtual machine may lack it"
            notes.append(f"{WARNING}{device.name} has {era.link}, and the file shows none: {cause}. PCIe is simulated.")
        return {}
    if device and (not era.link or facts.xgmi != (era.link == "xgmi")):
        raise InputError(f"{facts.source}: shows {kind} between its GPUs, which {device.name} lacks; check --device")
    link = NodeLink.model_validate("xgmi" if facts.xgmi else era.nvlink or "nvlink2")
    most = era.lanes if device else max(MOST_LANES, era.lanes)
    to_switch = _to_switch(facts, most)
    lanes = _usual_lanes(to_switch, facts, notes) if to_switch else max(map(sum, facts.lanes))
    if not device and not facts.like:
        notes.append(
            f"With {counted(lanes, 'link')} on a device, they are taken to be {link.name}; --device settles it."
        )
    lane = _lane_bandwidth(link, era)
    if lanes > most:
        notes.append(f"{WARNING}the file shows {lanes} links on a GPU that can have {most}; their rate is cut to that.")
        lanes, lane = (most, lane) if to_switch else (lanes, lane * most / lanes)
    if not to_switch and era.sxm and (alone := [at for at, row in enumerate(facts.lanes) if not any(row)]):
        notes.append(f"{WARNING}GPU {some(alone)} is cut off from {kind}, so jobs that use it are held to PCIe.")
    if lane != link.bandwidth / link.lanes or (to_switch and lanes != link.lanes):
        link = link.model_copy(update={"name": None, "bandwidth": lane * lanes, "lanes": lanes})
    return {"link": link} | ({"layout": "nvswitch"} if to_switch else {"nvlinks": facts.lanes})


def _lane_bandwidth(link: NodeLink, era: Generation) -> float:
    usual, data_sheet = link.bandwidth / link.lanes, era.link_bandwidth / max(1, era.lanes)
    if era.link == "xgmi" and era.architecture != generation_of(None, link="xgmi").architecture:
        return XGMI_USABLE * data_sheet
    return BRIDGE_LANE if 0 < data_sheet < usual else usual


def _groups(table: Lanes) -> list[list[int]]:
    """Return the sets of devices that links join, the largest first."""
    names = [str(at) for at in range(len(table))]
    joined = [(names[one], names[other]) for one, other in combinations(range(len(table)), 2) if table[one][other]]
    group_of = components(names, joined)
    groups = [[int(name) for name in names if group_of[name] == group] for group in sorted(set(group_of.values()))]
    return sorted(groups, key=len, reverse=True)


def _to_switch(facts: NodeFacts, most: int) -> tuple[int, ...]:
    """Return each device's links to a switch; none if there is no switch.

    Behind a switch, nvidia-smi shows all of a GPU's links to every peer, so a row adds up to more than a GPU has.
    """
    if facts.switch_lanes or not facts.lanes or facts.xgmi:
        return facts.switch_lanes
    table, joined = facts.lanes, _groups(facts.lanes)[0]
    all_pairs = len(joined) > 2 and all(table[one][other] for one, other in combinations(joined, 2))
    return tuple(map(max, table)) if all_pairs and max(map(sum, table)) > most else ()


def _usual_lanes(to_switch: tuple[int, ...], facts: NodeFacts, notes: list[str]) -> int:
    """Every node of the topology is a copy of this one, so one node's fault is reported and not copied."""
    counts = Counter(filter(None, to_switch))
    usual = max(counts, key=lambda lanes: (counts[lanes], lanes))
    cut_off = [at for at, lanes in enumerate(to_switch) if not lanes]
    if not facts.switch_lanes and facts.lanes:
        cut_off = sorted(at for group in _groups(facts.lanes)[1:] for at in group)
    repaired = "The topology describes the node once that is repaired; until then, jobs that use it are slower."
    if cut_off:
        notes.append(f"{WARNING}GPU {some(cut_off, 8)} is cut off from NVLink. {repaired}")
    if short := [at for at, lanes in enumerate(to_switch) if 0 < lanes < usual]:
        notes.append(f"{WARNING}GPU {some(short, 8)} has fewer than the others' {usual} NVLinks. {repaired}")
    return usual
