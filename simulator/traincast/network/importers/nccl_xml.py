"""The topology XML of NCCL and RCCL: a dump (NCCL_TOPO_DUMP_FILE), or a cloud's hint, which holds only the PCIe tree.

It is read as NCCL's src/graph/topo.cc reads it, except that nested PCIe switches count as one.
"""

import re
from xml.etree.ElementTree import Element, ParseError, fromstring

from traincast.devices.catalogue import catalogue
from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.network.importers.facts import NOT_USED, WARNING, Lanes, NodeFacts, PcieSlot, some
from traincast.network.importers.nccl_nics import link_of, nics_in
from traincast.network.importers.pci_ids import device_named
from traincast.network.topology import MAX_DEVICES_PER_NODE, PcieSwitch
from traincast.units import MIB, format_bytes

MAX_XML_BYTES = 4 * MIB

_GPU_CLASSES, _CPU_CLASS = ("0x03", "0x12"), "0x068001"  # display controllers and accelerators
_PCIE_GENERATIONS = {"2": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # by whole GT/s
_PCIE3_CPUS = ("63", "79", "85")  # Intel's model numbers for Haswell, Broadwell and Skylake
_AMD_CHIPS = {"910": "mi250x", "gfx90a": "mi250x", "gfx942": "mi300x", "gfx950": "mi355x"}
# What is read, or only names something. Anything else in a file is listed as not used.
_KNOWN = {
    "system": "version",
    "cpu": "numaid host_hash arch vendor familyid modelid",
    "pci": "busid class vendor device subsystem_vendor subsystem_device link_speed link_width",
    "gpu": "dev sm rank gdr gcn arch keep",
    "nvlink": "target count tclass",
    "xgmi": "target count tclass",
    "nic": "",
    "net": "name dev speed port guid gdr coll net keep",
}


def recognise(text: str) -> bool:
    return re.search(r"<system\b", text) is not None


def read(text: str, source: str) -> NodeFacts:
    """Raises InputError."""
    root, notes = _parse(text, source), list[str]()
    hosts = list(dict.fromkeys(cpu.get("host_hash") for cpu in root.findall("cpu")))
    cpus = [cpu for cpu in root.findall("cpu") if cpu.get("host_hash") == hosts[0]]
    slots = [(at, slot) for at, cpu in enumerate(cpus) for slot in cpu if slot.tag in ("pci", "nic")]
    gpus = [pci for _, slot in slots for pci in slot.iter("pci") if _is_gpu(pci)]
    ports = sum(1 for cpu in cpus for _ in cpu.iter("net"))
    nics = nics_in([slot for _, slot in slots], notes) if max(len(slots), ports) <= 16 * MAX_DEVICES_PER_NODE else None
    if nics is None or not gpus or max(len(gpus), len(nics), len(cpus)) > MAX_DEVICES_PER_NODE:
        found = f"{len(gpus)} GPUs and {ports if nics is None else len(nics)} NICs"
        raise InputError(f"{source}: lists {found}; expected 1 to {MAX_DEVICES_PER_NODE} GPUs under its cpu elements")
    dumped = all(gpu.find("gpu") is not None for gpu in gpus)
    if dumped:
        gpus.sort(key=lambda pci: _number(pci.findall("gpu")[0], "dev", source))
        notes.append("A dump holds only the GPUs and NICs of the job that wrote it, which are taken to be all.")
    switches = []
    for socket, slot in slots:
        below = set(slot.iter())
        devices = tuple(at for at, pci in enumerate(gpus) if pci in below)
        own = tuple(at for at, nic in enumerate(nics) if nic.element in below)
        switches += [PcieSwitch(socket=socket, devices=devices, nics=own)] if devices or own else []
    if len({nic.element for nic in nics}) < len(nics):
        switches = _beside_devices(switches, notes)
    lanes, switch_lanes = _links(gpus, source, notes) if dumped else (None, ())
    models = [(pci.get("vendor", ""), pci.get("device", "")) for pci in gpus]
    if len(set(models)) > 1:
        notes.append(f"{WARNING}the node's GPUs are of several models; all are taken to be the first.")
    nic_slots = [stated for nic in nics if (stated := _slot(nic.element, source))]
    direct = [each.get("gdr") for each in (*root.iter("gpu"), *(port for nic in nics for port in nic.ports))]
    return NodeFacts(
        source,
        len(gpus),
        tuple(switches),
        lanes,
        switch_lanes,
        xgmi=any(each.tag == "xgmi" or "gcn" in each.attrib for each in root.iter()),
        device=device_named(*models[0]),
        like=_same_chip(gpus[0].find("gpu"), linked=any(switch_lanes) or any(map(any, lanes or ()))),
        pcie=_gpu_slot(cpus, gpus, source, notes),
        nic_slot=min(nic_slots, key=lambda slot: slot.bandwidth, default=None),
        network=link_of(nics, notes),
        gpu_direct="0" not in direct or not any(nic.rdma for nic in nics),
        hosts=len(hosts),
        whole_tree=True,
        notes=(*notes, *_unused(root)),
    )


def _beside_devices(switches: list[PcieSwitch], notes: list[str]) -> list[PcieSwitch]:
    """Spread the cards that share a PCI device, and are near no GPU, over the GPUs of their socket."""
    homes = {at: list(switch.nics) for at, switch in enumerate(switches)}
    for at, switch in enumerate(switches):
        near = [other for other, one in enumerate(switches) if one.devices and one.socket == switch.socket]
        if near and not switch.devices and len(switch.nics) > 1:
            del homes[at]
            for turn, nic in enumerate(switch.nics):
                homes[near[turn * len(near) // len(switch.nics)]].append(nic)
    if len(homes) < len(switches):
        notes.append("The file hides where those cards sit: each is taken to be beside a GPU of its socket.")
    return [switches[at].model_copy(update={"nics": tuple(nics)}) for at, nics in homes.items()]


def _parse(text: str, source: str) -> Element:
    if len(text) > MAX_XML_BYTES:
        raise InputError(f"{source}: larger than the limit of {format_bytes(MAX_XML_BYTES)} for NCCL's XML")
    if re.search(r"<!\s*(?:DOCTYPE|ENTITY)", text, re.IGNORECASE):
        raise InputError(f"{source}: declares a document type or entities, which NCCL's XML never does; remove them")
    start = text.rindex("<system")
    body, closing, _ = text[start:].partition("</system>")
    try:
        return fromstring(body + closing)
    except ParseError as error:
        line = text.count("\n", 0, start) + error.position[0]
        raise InputError(f"{source}:{line}: not valid XML: {error.msg.partition(':')[0]}; is it cut off?") from None


def _is_gpu(pci: Element) -> bool:
    return pci.find("gpu") is not None or pci.get("class", "").startswith(_GPU_CLASSES)


def _number(element: Element, key: str, source: str, most: int = 10**7) -> int:
    text = element.get(key, "0")
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) > most:
        raise InputError(f'{source}: {element.tag} has {key}="{text[:20]}"; expected a whole number from 0 to {most:,}')
    return int(text)


def _links(gpus: list[Element], source: str, notes: list[str]) -> tuple[Lanes, tuple[int, ...]]:
    """Return the NVLinks or xGMI links between each pair of GPUs, and from each GPU to a switch."""
    index = {pci.get("busid", "").lower(): at for at, pci in enumerate(gpus)}
    table, to_switch, unused = [[0] * len(gpus) for _ in gpus], [0] * len(gpus), {}
    for at, pci in enumerate(gpus):
        for link in (each for each in pci.findall("gpu")[0] if each.tag in ("nvlink", "xgmi")):
            count, kind = _number(link, "count", source, 99), link.get("tclass", "")
            peer = index.get(link.get("target", "").lower())
            if kind == _CPU_CLASS:
                unused["the links from GPU to CPU; PCIe stands in for them"] = True
            elif peer is not None and peer != at:
                table[at][peer] = table[peer][at] = count
            elif kind.startswith(_GPU_CLASSES) or link.tag == "xgmi":
                unused["the links to GPUs that the file does not list"] = True
            else:
                to_switch[at] += count
    notes += [f"{NOT_USED}{what}." for what in unused]
    return tuple(map(tuple, table)), tuple(to_switch) if any(to_switch) else ()


def _same_chip(gpu: Element | None, linked: bool) -> Device | None:
    """RCCL names the chip; NCCL gives its compute capability. Of those devices, take one with or without links."""
    if gpu is None:
        return None
    if "gcn" in gpu.attrib:
        return catalogue().get(_AMD_CHIPS.get(gpu.get("gcn", "").partition(":")[0], ""))
    alike = [device for device in catalogue().values() if str(device.compute_capability) == gpu.get("sm")]
    return max(alike, key=lambda device: (bool(device.link) == linked, device.sxm == linked), default=None)


def _slot(pci: Element, source: str) -> PcieSlot | None:
    generation = _PCIE_GENERATIONS.get(re.split(r"[. ]", pci.get("link_speed", ""))[0])
    width = _number(pci, "link_width", source, 255)  # 0 and 255 mean unknown
    return PcieSlot(generation, width if 0 < width <= 32 else 16) if generation else None


def _gpu_slot(cpus: list[Element], gpus: list[Element], source: str, notes: list[str]) -> PcieSlot | None:
    """Return the slowest GPU's. A Grace GPU's traffic takes C2C, whatever its PCIe link."""
    slots = {slot for pci in gpus if pci.find("gpu/c2c") is None and (slot := _slot(pci, source))}
    slowest = min(slots, key=lambda slot: (slot.bandwidth, slot.width), default=None)
    if len(slots) > 1:
        listed = some(sorted(map(str, slots)))
        notes.append(
            f"{WARNING}the GPUs' slots differ ({listed}); all are taken to be the slowest, which paces a ring."
        )
    if any(cpu.get("vendor") == "GenuineIntel" and cpu.get("modelid") in _PCIE3_CPUS for cpu in cpus):
        if slowest and slowest.generation > 3:
            notes.append(f"The file states {slowest}, but its CPU has only PCIe 3, which is taken instead.")
        slowest = PcieSlot(min(3, slowest.generation), slowest.width) if slowest else PcieSlot(3)
    bridges = (pci for cpu in cpus for pci in cpu.iter("pci") if pci.find("pci") is not None)
    slower = {str(s) for pci in bridges if slowest and (s := _slot(pci, source)) and s.bandwidth < slowest.bandwidth}
    if slower:
        notes.append(f"{NOT_USED}the slower links of PCIe switches ({some(sorted(slower))}); node.pcie holds for all.")
    return slowest


def _unused(root: Element) -> list[str]:
    elements = [f"<{each.tag}>" for each in root.iter() if each.tag not in _KNOWN]
    attributes = [
        f"{each.tag} {key}"
        for each in root.iter()
        for key, value in each.attrib.items()
        if each.tag in _KNOWN and key not in _KNOWN[each.tag].split() and value.strip("0.")
    ]
    return [f"{NOT_USED}{some(elements + attributes, 8)}."] if elements or attributes else []
