"""Which NICs of NCCL's topology XML carry training traffic, and at what rate.

A card's ports count as one NIC, as NCCL merges them. In a virtual machine it can list several cards under one PCI
device; their GUIDs tell them apart. Its socket transport also lists virtual interfaces.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from traincast.network.importers.facts import NOT_USED, some
from traincast.units import counted

UNKNOWN_MBITS = 10_000  # what NCCL writes for an interface that states no speed

_AMAZON = "0x1d0f"
_RDMA_NAME = re.compile(r"mlx|ibp|ibs|roce|bnxt_re|ionic|irdma|erdma|rdmap|efa|cxi|hfi")
_VIRTUAL_NAME = re.compile(
    r"lo$|docker|br[-\d]|virbr|veth|cali|tun|tap|flannel|cni|vxlan|cilium|lxc|kube|nodelocal|dummy|weave|ovs|wg|tailscale"
)


@dataclass(frozen=True)
class XmlNic:
    element: Element  # its `pci`, or a `nic` directly under a CPU
    name: str
    megabits: int  # 0 if not stated
    rdma: bool
    ports: tuple[Element, ...] = ()


def nics_in(slots: list[Element], notes: list[str]) -> list[XmlNic]:
    """Return the NICs of the fastest kind that the node has, and note the others."""
    fused = {name for slot in slots for net in slot.iter("net") for name in _parts(net)}
    devices = [pci for slot in slots for pci in slot.iter("pci") if _is_nic(pci)]
    cards = [card for pci in devices for card in _cards(pci, _ports(pci, fused))]
    if len(cards) > len(devices):
        notes.append("Ports under one PCI device have GUIDs of their own, so each GUID is taken to be a card.")
    # An interface with no PCI device is a bridge or a tunnel; or a bond, or a virtual machine's only NIC.
    loose = [_card(slot, [net]) for slot in slots if slot.tag == "nic" for net in _ports(slot, fused)]
    real = [nic for nic in loose if nic.rdma or nic.name.startswith(("bond", "team"))]
    if not real and not any(card.ports for card in cards):
        real = [nic for nic in loose if not _VIRTUAL_NAME.match(nic.name)][:1]
    if virtual := [nic.name for nic in loose if nic not in real]:
        notes.append(f"{NOT_USED}the virtual interfaces {some(virtual)}.")
    found = cards + real
    kinds = Counter((nic.rdma, nic.megabits) for nic in found if nic.megabits)
    if not kinds:
        return found
    best = max(kinds, key=lambda kind: (kind[0], kind[1] * kinds[kind]))
    kept = [nic for nic in found if (nic.rdma, nic.megabits) == best]
    if others := [nic.name for nic in found if nic not in kept]:
        notes.append(f"{NOT_USED}{counted(len(others), 'NIC')} of another speed or kind ({some(others)}).")
    if kept[0] in real and best == (False, UNKNOWN_MBITS):
        notes.append(f"{kept[0].name[:40]} is taken at 10 Gbit/s, which is also NCCL's guess for an unknown speed.")
    return kept


def link_of(nics: list[XmlNic], notes: list[str]) -> dict[str, Any] | None:
    """Return the keys of the network's link, where the file gives a rate or a kind."""
    if not nics:
        return None
    nic = nics[0]
    if any(port.get("coll") == "1" for port in nic.ports):
        notes.append(f"{NOT_USED}the NICs' support for in-switch reduction; set network.sharp if the switches have it.")
    if any(
        each.element.get("vendor") == _AMAZON and each.element.get("device", "").startswith("0xefa") for each in nics
    ):
        if not nic.megabits:
            notes.append("The file gives no rate for its EFA NICs: they are taken to be efa-100g; --link settles it.")
        if nic.megabits in (0, 100_000, 400_000):
            return {"name": f"efa-{nic.megabits // 1000 or 100}g"}
        return {"name": "efa-400g", "bandwidth": f"{nic.megabits} Mbit/s"}
    if nic.name.startswith("cxi") and nic.megabits in (0, 200_000):
        return {"name": "slingshot-11"}
    return {"transport": "rdma" if nic.rdma else "tcp", "bandwidth": f"{nic.megabits} Mbit/s"} if nic.megabits else None


def _is_nic(pci: Element) -> bool:
    return pci.find("nic") is not None or pci.get("class", "").startswith("0x02")


def _parts(net: Element) -> list[str]:
    """Return the ports that NCCL fused into this one, which it names `mlx5_0+mlx5_1`."""
    return name.split("+") if "+" in (name := net.get("name", "")) else []


def _ports(element: Element, fused: set[str]) -> list[Element]:
    return [net for net in element.iter("net") if net.get("net") != "0" and net.get("name") not in fused]


def _cards(pci: Element, ports: list[Element]) -> list[XmlNic]:
    """An RDMA card has one GUID for all its ports. A socket's GUID is only its number."""
    whole, guids = _card(pci, ports), dict.fromkeys(port.get("guid") for port in ports)
    if not whole.rdma:
        return [whole]
    return [_card(pci, [port for port in ports if port.get("guid") == guid]) for guid in guids]


def _card(element: Element, ports: list[Element]) -> XmlNic:
    speeds = (port.get("speed", "") for port in ports)  # some NICs state -1
    megabits = sum(int(speed) for speed in speeds if re.fullmatch(r"[0-9]{1,8}", speed))
    # RDMA ports are numbered from 1, and sockets have port 0.
    rdma = any(p.get("gdr") == "1" or p.get("port", "0") != "0" or _RDMA_NAME.match(p.get("name", "")) for p in ports)
    name = ports[0].get("name", "") if ports else ""
    return XmlNic(element, name or element.get("busid", "unnamed"), megabits, rdma, tuple(ports))
