"""From what files say of a node to a topology's `node`, with a note for each gap that had to be filled."""

from collections import Counter
from dataclasses import fields, replace
from typing import Any

from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.network.generations import generation_of
from traincast.network.importers.device_links import generation_shown, link_keys
from traincast.network.importers.facts import NOT_USED, WARNING, NodeFacts, PcieSlot
from traincast.network.links import NetworkLink, catalogue
from traincast.network.node import NodeGraph
from traincast.network.topology import Node, PcieSwitch
from traincast.units import counted


def merged(nodes: list[NodeFacts]) -> NodeFacts:
    """Join the files of one node. The one that knows the PCIe tree best leads, and the others fill its gaps."""
    first, *rest = sorted(nodes, key=lambda facts: (facts.pcie is None, not facts.whole_tree, facts.lanes is not None))
    for other in rest:
        alike = (other.pcie is None, other.lanes is None) == (first.pcie is None, first.lanes is None)
        if other.devices != first.devices or alike:
            raise InputError(f"{first.source} and {other.source} describe two nodes; give the files of one")
        gaps = {each.name: getattr(other, each.name) for each in fields(first) if getattr(first, each.name) is None}
        faults = tuple(note for note in other.notes if note.startswith((WARNING, NOT_USED)))
        first = replace(first, **gaps, xgmi=first.xgmi or other.xgmi, notes=first.notes + faults)
    return first


def node_of(facts: NodeFacts, device: Device | None, nics: int | None, rated: bool) -> tuple[Node, list[str]]:
    """`nics` is how many the fabric shows on each host, and `rated` whether their rate is known. Raises InputError."""
    notes = list(facts.notes)
    _check_model(facts, device, notes)
    pcie, switches = _pcie(facts, device, notes), _with_nics(facts.switches, nics, rated, notes)
    keys: dict[str, Any] = {"devices": facts.devices, "nics": sum(len(switch.nics) for switch in switches)}
    if facts.devices > 1 or facts.switch_lanes:
        keys |= link_keys(facts, device, notes)
    if facts.devices > 1 and keys.get("layout") != "nvswitch":
        keys |= _peer_to_peer(facts, device, "link" in keys, notes)
    keys |= {"pcie": pcie} if "link" in keys or facts.devices == 1 else {"link": pcie}
    if not facts.gpu_direct:
        keys["gpu_direct"] = False
        notes.append(f"{WARNING}the file shows no GPUDirect RDMA, so traffic passes through host memory.")
    return _simplified(Node.model_validate(keys | {"pcie_switches": switches})), notes


def _check_model(facts: NodeFacts, device: Device | None, notes: list[str]) -> None:
    if device and facts.device and facts.device != device.name:
        notes.append(f"{WARNING}the file's GPU is {facts.device}, and {device.name} was asked for.")
    elif device and facts.like and facts.like.architecture != device.architecture:
        notes.append(
            f"{WARNING}the file's GPU is of the {facts.like.architecture} generation, and {device.name} is not."
        )


def _pcie(facts: NodeFacts, device: Device | None, notes: list[str]) -> str | dict[str, str]:
    own, slot = generation_shown(facts, device).pcie, facts.pcie
    if slot is None:
        notes.append(f"The node's PCIe is taken to be {own}, with 16 lanes.")
        return own
    if device and f"pcie{slot.generation}" > own:
        notes.append(f"The file states {slot}, but {device.name} has only {own}, which is taken instead.")
        slot = PcieSlot(int(own.removeprefix("pcie")), slot.width)
    if slot.width == 16 and (name := f"pcie{slot.generation}") in catalogue("node"):
        return name
    notes.append(
        f"{WARNING}the GPUs have only {slot}, {slot.bandwidth / 1e9:g} GB/s; that is taken for every PCIe link."
    )
    return {"kind": "pcie", "bandwidth": f"{slot.bandwidth} B/s"}


def _peer_to_peer(facts: NodeFacts, device: Device | None, linked: bool, notes: list[str]) -> dict[str, bool]:
    staged = "the devices exchange data through host memory"
    if facts.peer_to_peer is not None:
        if not facts.peer_to_peer:
            notes.append(f"The file shows GPUs with no peer-to-peer: over PCIe, {staged}.")
        return {"peer_to_peer": facts.peer_to_peer}
    if device and not generation_of(device).peer_to_peer:
        notes.append(f"{device.name} has no peer-to-peer over PCIe, as is usual for GeForce cards: {staged}.")
        return {"peer_to_peer": False}
    if not linked:
        unless = "PCIe ACS or a virtual machine can prevent" if device else "GeForce cards lack"
        notes.append(f"The devices are taken to have peer-to-peer over PCIe, which {unless}; see node.peer_to_peer.")
    return {}


def _with_nics(
    switches: tuple[PcieSwitch, ...], wanted: int | None, rated: bool, notes: list[str]
) -> tuple[PcieSwitch, ...]:
    """Keep the NICs that carry training traffic, and number them in the order of the devices that they serve."""
    switches = tuple(sorted(switches, key=lambda switch: min(switch.devices, default=len(switches) + 999)))
    listed = [at for at, switch in enumerate(switches) for _ in switch.nics]
    kept = [at for at in listed if switches[at].devices] or listed
    if len(kept) < len(listed):
        notes.append(f"Left out {counted(len(listed) - len(kept), 'NIC')} near no device, taken to serve storage.")
    if not wanted:
        kept = _without_spares(switches, kept, rated, notes)
    if not kept:
        homes, count = [at for at, switch in enumerate(switches) if switch.devices], wanted or 1
        kept = [homes[nic * len(homes) // count] for nic in range(count)]
        notes.append(f"The node's file shows no NIC: it is given {count}, near its devices.")
    elif wanted and wanted != len(kept):
        count = min(wanted, len(kept))
        notes.append(
            f"The node has {counted(len(kept), 'NIC')} and the fabric shows {wanted} a host: {count} are used."
        )
        kept = [kept[nic * len(kept) // count] for nic in range(count)]
    own = [tuple(nic for nic, home in enumerate(kept) if home == at) for at in range(len(switches))]
    used = [(switch, nics) for switch, nics in zip(switches, own, strict=True) if switch.devices or nics]
    sockets = list(dict.fromkeys(switch.socket for switch, _ in used))
    return tuple(PcieSwitch(socket=sockets.index(s.socket), devices=s.devices, nics=nics) for s, nics in used)


def _without_spares(switches: tuple[PcieSwitch, ...], homes: list[int], rated: bool, notes: list[str]) -> list[int]:
    """Return the switch of each NIC, with as many NICs for each device on every switch.

    Where their rate is not known, the default is that of a whole card, so a device keeps one.
    """
    if not homes or not switches[homes[0]].devices:
        devices = sum(len(switch.devices) for switch in switches)
        kept = homes if rated or len(homes) <= devices else [homes[at * len(homes) // devices] for at in range(devices)]
    else:
        counts = Counter(homes)
        each = max(1, min(count // len(switches[at].devices) for at, count in counts.items())) if rated else 1
        kept = [at for at, count in counts.items() for _ in range(min(count, each * len(switches[at].devices)))]
    if spare := len(homes) - len(kept):
        notes.append(
            f"Left out {counted(spare, 'NIC')} more than the devices have each, taken for storage or second ports."
        )
    return kept


def _simplified(node: Node) -> Node:
    """Drop the tables that say no more than the short keys, so that a user can change `nics` and the like."""
    nic_link, switches = NetworkLink.model_validate("infiniband-edr"), node.pcie_switches or ()
    sockets, size = len({switch.socket for switch in switches}), len(switches[0].devices)
    for change in ({"nvlinks": None}, {"pcie_switches": None, "sockets": sockets, "devices_per_switch": size}):
        short = node.model_copy(update=change)
        before, after = NodeGraph(node, nic_link, False), NodeGraph(short, nic_link, False)
        node = short if (before.lanes, before.switches) == (after.lanes, after.switches) else node
    return node
