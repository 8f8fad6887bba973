"""One topology from a node's file, a fabric's file, or both. Each file's kind is told by its content."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from traincast.devices.catalogue import load_device
from traincast.devices.device import Device
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.schema import validate
from traincast.files.text import is_yaml, read_text
from traincast.network.cluster import Cluster
from traincast.network.generations import generation_of
from traincast.network.importers import ibnetdiscover, nccl_xml, rocm_smi, slurm, slurm_yaml, smi
from traincast.network.importers.device_links import generation_shown
from traincast.network.importers.fabric import network_of
from traincast.network.importers.facts import NOT_USED, WARNING, FabricFacts, NodeFacts
from traincast.network.importers.node import merged, node_of
from traincast.network.links import NetworkLink, catalogue
from traincast.network.racks import RACK_DEVICES, comes_in_racks
from traincast.network.topology import MAX_DEVICES_PER_NODE, Node, Topology
from traincast.units import counted

FORMATS: dict[str, tuple[Callable[[str], bool], Callable[[str, str], NodeFacts | FabricFacts]]] = {
    "NCCL's topology XML": (nccl_xml.recognise, nccl_xml.read),
    "nvidia-smi topo -m": (smi.recognise, smi.read),
    "rocm-smi --showtopo": (rocm_smi.recognise, rocm_smi.read),
    "Slurm's topology.conf": (slurm.recognise, slurm.read),
    "Slurm's topology.yaml": (slurm_yaml.recognise, slurm_yaml.read),
    "ibnetdiscover": (ibnetdiscover.recognise, ibnetdiscover.read),
}
_INFINIBAND = {100: "infiniband-edr", 200: "infiniband-hdr", 400: "infiniband-ndr", 800: "infiniband-xdr"}


def import_topology(
    paths: Sequence[Path],
    name: str = "cluster",
    device: str | None = None,
    link: NetworkLink | None = None,
    like: Topology | None = None,
) -> Topology:
    """Return the topology, with its assumptions under `notes`. Raises InputError.

    `device` and `link` settle what the files leave open, and `like` lends its node where no file describes one.
    """
    found = [facts for path in dict.fromkeys(paths) for facts in _read(path)]
    nodes, fabrics = [f for f in found if isinstance(f, NodeFacts)], [f for f in found if isinstance(f, FabricFacts)]
    if len(fabrics) > 1:
        raise InputError(f"{fabrics[0].source} and {fabrics[1].source} both describe the fabric; give one of them")
    if nodes and like:
        raise InputError(f"{nodes[0].source} and {like.name} both describe the node; give one of them")
    facts, fabric = merged(nodes) if nodes else None, fabrics[0] if fabrics else None
    nics = min(fabric.nics, MAX_DEVICES_PER_NODE) if fabric and fabric.nics else None
    device = device or (facts.device if facts else like.node.device if like else None)
    gpu = load_device(device) if device else None
    stated = _stated_link(facts, fabric)
    if facts:
        node, notes = node_of(facts, gpu, nics, rated=bool(link or stated))
    elif like:
        node, notes = like.node, []
        if nics and nics != node.nics:
            notes.append(f"The node has {counted(node.nics, 'NIC')}, which take turns on each host's {nics} cables.")
    else:
        node = Node(devices=1, nics=nics or 1)
        notes = [f"No file describes a node: each is taken to hold one device and {counted(node.nics, 'NIC')}."]
    if device:
        node = node.model_copy(update={"device": str(Path(device).resolve()) if is_yaml(device) else gpu and gpu.name})
    node = _with_domain(node, gpu, facts, fabric, notes)
    if link and stated and link.bandwidth != stated.bandwidth:
        notes.append(f"{NOT_USED}the files' own rate, {stated.label}, since --link gives {link.label}.")
    link = link or stated or (like.network.link if like else None)
    if link is None:
        era = generation_shown(facts, gpu) if facts else generation_of(gpu)
        link = NetworkLink.model_validate(_INFINIBAND[era.nic_gbits])
        notes.append(f"No file gives the network's speed: it is taken to be {link.label}; --link settles it.")
    if facts and (slot := facts.nic_slot) and slot.bandwidth < link.bandwidth * link.payload_share:
        share = round(slot.bandwidth / link.bandwidth, 4)
        if not facts.pcie or slot.bandwidth < facts.pcie.bandwidth:  # otherwise the node's own PCIe is the limit
            link = link.model_copy(update={"efficiency": share})
        notes.append(f"{WARNING}a NIC's slot is {slot}, which carries only {share:.0%} of its rate.")
    network: dict[str, Any] = {"shape": "switch"}
    more = ["No file describes the fabric: it is taken to be one switch."]
    if fabric:
        network, more = network_of(fabric, node.nics, link.bandwidth)
    sources = ", ".join(dict.fromkeys(path.name for path in paths))
    data = {"name": name, "description": f"Imported from {sources}", "notes": notes + more, "node": node}
    topology = validate(Topology, Document(data | {"network": network | {"link": link}}, sources))
    Cluster(topology, 1)  # refuses a fabric past the simulator's limits
    return topology


def _with_domain(
    node: Node, gpu: Device | None, facts: NodeFacts | None, fabric: FabricFacts | None, notes: list[str]
) -> Node:
    """Return the node with the NVLink domain that Slurm's blocks, NCCL's dump or the kind of GPU imply."""
    blocks, dumped = fabric.blocks if fabric else (), facts.hosts if facts else 1
    switched = node.link is not None and node.link.kind == "nvlink" and not node.nvlinks
    switched &= node.domain_devices == node.devices
    if not switched or not (comes_in_racks(gpu) or dumped > 1 or node.nvlink_domain):
        if blocks:
            notes.append("NVLink is taken to end at each node; if it spans a block, set node.nvlink_domain.")
        return node
    if blocks:
        hosts, basis = max(blocks), "a Slurm block"
        if len(set(blocks[:-1])) > 1 or blocks[-1] > blocks[0]:
            notes.append(f"{WARNING}the blocks differ in size, and NVLink domains are all simulated as the largest.")
    elif node.nvlink_domain:
        return node
    elif comes_in_racks(gpu):
        hosts, basis = max(dumped, RACK_DEVICES // node.devices), "an NVL72 rack"
    else:
        hosts, basis = dumped, "the dump's hosts"
    notes.append(f"NVLink is taken to join {hosts * node.devices} devices, those of {basis} (node.nvlink_domain).")
    return node.model_copy(update={"nvlink_domain": hosts * node.devices})


def _read(path: Path) -> list[NodeFacts | FabricFacts]:
    """A paste of a terminal session can hold several."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a regular file; name the files themselves")
    text = read_text(path)
    found = [read(text, str(path)) for recognise, read in FORMATS.values() if recognise(text)]
    if not found:
        what = "is in no known format" if text.strip() else "is empty"
        raise InputError(f"{path}: {what}; traincast imports {', '.join(FORMATS)}")
    return found


def _stated_link(node: NodeFacts | None, fabric: FabricFacts | None) -> NetworkLink | None:
    rates = Counter(cable.rate for cable in fabric.cables if cable.rate) if fabric else None
    if rates:
        rate = rates.most_common(1)[0][0]
        named = (NetworkLink.model_validate(name) for name in catalogue("network") if name.startswith("infiniband"))
        unnamed = NetworkLink.model_validate({"transport": "rdma", "bandwidth": f"{rate} B/s"})
        return next((link for link in named if abs(link.bandwidth / rate - 1) < 0.001), unnamed)
    return NetworkLink.model_validate(node.network) if node and node.network else None
