"""What a row says of its cluster, as topology keys; and the usual cluster of its GPU for all that it leaves open.

That cluster has one switch, and nodes laid out as most servers are.
"""

import math
import re
from difflib import get_close_matches
from string import ascii_lowercase
from typing import Any

from traincast.devices.catalogue import catalogue, match_device
from traincast.devices.device import Device
from traincast.files.text import hyphenated
from traincast.network.generations import generation_of, is_sxm
from traincast.network.links import catalogue as link_catalogue
from traincast.network.topology import MAX_DEVICES_PER_NODE
from traincast.runs.cells import Cells
from traincast.units import parse_bandwidth
from traincast.workloads.load import DEFAULT_DEVICE

USUAL_PER_NODE = 8
# The first common training GPU with each of the newer types.
_FIRST_WITH = {"(mx)?fp8|float8": "h100", "bf16|bfloat ?(16)?|tf32": "a100"}
DEFAULT_TCP_GBPS = 10.0  # the commonest rate of a server's Ethernet
MOST_TCP_GBPS = 25.0  # a network of unknown kind is taken to have RDMA if it is faster than this

# Words, most telling first, and how the names of their links start in the catalogue.
_NETWORKS = {
    "tcpxo|fastrak": "tcpxo",
    "tcpx|gpu ?direct (over )?tcp": "tcpx-",
    "tcp|sockets?|ipoib|ip over (infiniband|ib)": "ethernet",
    "efa(v?[1-4])?": "efa",
    "slingshot ?(1[01])?|ss ?1[01]|cassini|cxi": "slingshot",
    "omni ?path|opa": "omni-path",
    "roce(v[12])?": "roce",
    "infiniband|ib|[efhnqx]dr": "infiniband",
    "rdma": "roce",
    r"eth(ernet)?|\d*gb?e|gige|ena|gvnic": "ethernet",
}
# The NICs of a node, where a network comes with one design of node.
_USUAL_NICS = {"slingshot-11": 4, "tcpx-200g": 4, "tcpxo-200g": 8}
_INFINIBAND_RATES = {"qdr": 32.0, "fdr": 54.5, "edr|hdr ?100": 100.0, "hdr|ndr ?200": 200.0, "ndr": 400.0, "xdr": 800.0}


def shape_of(cells: Cells) -> tuple[int, int]:
    """Return a row's nodes, and the GPUs on the fullest."""
    cells.read.add("gpus")
    gpus, per_node = cells.row.count("gpus"), cells.count("gpus_per_node")
    if "nodes" not in cells.row.table.columns and not per_node:
        cells.assume("gpus_per_node", per_node := USUAL_PER_NODE)
    nodes = cells.count("nodes") or (math.ceil(gpus / per_node) if per_node else cells.row.count("nodes"))
    if gpus < nodes:
        raise cells.row.error("gpus", f"{gpus} cannot fill {nodes} nodes; give the total over all nodes")
    return nodes, math.ceil(gpus / nodes)


def stated_hardware(cells: Cells) -> dict[str, Any]:
    """Return the keys that the row states in full. A network with no rate, or an unknown GPU, stays unread."""
    device = match_device(cells.row.text("gpu"))
    values = {
        "device": device and device.name,
        "node.devices": cells.count("gpus_per_node_installed"),
        "node.link": _node_link(cells, device),
        "node.nics": cells.count("nics_per_node"),
        "node.nvlink_domain": cells.count("nvlink_domain"),
    }
    if device:
        cells.read.add("gpu")
    return {key: value for key, value in values.items() if value} | _stated_network(cells, device)


def _node_link(cells: Cells, device: Device | None) -> str | None:
    generation, links = generation_of(device), link_catalogue("node")
    named = {re.sub(r"(?<=[a-z])(?=\d)|-", " ?(?:gen ?)?", name): name for name in reversed(links)}
    usual = {
        "nvlink|nvswitch|sxm[2-6]?": generation.nvlink or "nvlink2",
        "infinity fabric": "xgmi",
        "pcie?": generation.pcie,
    }
    link: str | None = cells.meaning("intra_node", named | usual)
    return link


def _board_link(device: Device, domain: int | None) -> str:
    """A PCIe card has NVLink only if a domain says that it is bridged."""
    generation = generation_of(device)
    linked = domain > 1 if domain else generation.sxm
    return generation.link if linked and generation.link else generation.pcie


def _stated_network(cells: Cells, device: Device | None) -> dict[str, Any]:
    was_read = set(cells.read)
    name, kind = hyphenated(cells.row.text("network")), cells.meaning("network", _NETWORKS)
    gbps = cells.number("network_gbps", zero=True)
    if name in link_catalogue("network") and not gbps:
        cells.read.add("network")
        nics = cells.count("nics_per_node") or _USUAL_NICS.get(name)
        return {"network.link": name} | ({"node.nics": nics} if nics else {})
    in_words = re.search(r"\b(\d{1,4}) ?g(b|be|e|bps|bit)?\b", cells.words("network"))
    each = float(in_words[1]) if in_words else cells.meaning("network", _INFINIBAND_RATES)
    if kind and (gbps := gbps or (each and each * (cells.count("nics_per_node") or 1))):
        return _network(cells, kind, gbps, device)
    cells.read = was_read
    return {}


def _network(cells: Cells, kind: str, gbps: float, device: Device | None) -> dict[str, Any]:
    """A node's rate is taken to come from the NICs sold with its GPU, or from one faster NIC if it has one GPU."""
    installed = cells.count("gpus_per_node_installed") or cells.count("gpus_per_node") or USUAL_PER_NODE
    rates = _rates(kind)
    each = min(generation_of(device).nic_gbits, max(rates.values()))
    nics = cells.count("nics_per_node") or min(installed, math.ceil(gbps / each))
    nearest = min(rates, key=lambda name: abs(math.log(rates[name] * nics / gbps)))
    exact = rates[nearest] * nics == gbps
    return {
        "network.link": nearest if exact else {"name": nearest, "bandwidth": f"{gbps / nics} Gbit/s"},
        "node.nics": nics,
    }


def _rates(kind: str) -> dict[str, float]:
    """Return the Gbit/s of each link of this kind, slowest first."""
    links = link_catalogue("network")
    return {name: parse_bandwidth(links[name]["bandwidth"]) * 8 / 1e9 for name in links if name.startswith(kind)}


def usual_cluster(cells: Cells, stated: dict[str, Any], fullest: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a topology for a row, and keys to lay over it, noting each default.

    `fullest` is the most GPUs that the row's series uses on a node.
    """
    nodes, per_node = shape_of(cells)
    installed = stated.get("node.devices") or cells.count("gpus_per_node") or fullest
    if per_node > installed:
        raise cells.row.error("gpus", f"{per_node} on a node, where gpus_per_node_installed is {installed}")
    device = match_device(stated.get("device", "")) or _likely_device(cells)
    keys = {"device": device.name} | stated
    if installed > 1 and "node.link" not in keys:
        keys["node.link"] = _board_link(device, stated.get("node.nvlink_domain"))
        cells.assume("intra_node", keys["node.link"])
    if installed == 1:
        keys.setdefault("node.pcie", generation_of(device).pcie)
    if "network.link" not in keys:
        keys = _usual_network(cells, device, installed, nodes) | keys
    node: dict[str, Any] = {"devices": installed}
    nics = keys.get("node.nics", 1)
    on_pcie = str(keys.get("node.link")).startswith("pcie")
    if on_pcie and type(nics) is int and installed <= MAX_DEVICES_PER_NODE >= nics:
        node["pcie_switches"] = _pcie_tree(installed, nics)
    return {"name": "its cluster", "node": node, "network": {"shape": "switch"}}, keys


def _likely_device(cells: Cells) -> Device:
    """Another variant of a chip that the cell names is as good as known. Any other stand-in is a guess."""
    text, known = cells.row.text("gpu")[:200].lower(), catalogue()
    words = re.findall(r"[a-z]+\d+[a-z\d]*", text)
    stems = {word.rstrip(ascii_lowercase) for word in words}  # an MI250 is a cut-down MI250X
    kin = (one for name, one in known.items() if name.rstrip(ascii_lowercase) in stems)
    if not (device := next(filter(None, map(match_device, words)), None) or next(kin, None)):
        boards = [name for name, one in known.items() if is_sxm(one) and one.architecture in text]
        alike = [name for word in words for name in get_close_matches(word, known, cutoff=0.8) if name[0] == word[0]]
        able = [name for types, name in _FIRST_WITH.items() if re.search(types, cells.words("precision"))]
        device = known[[*boards, *alike, *able, DEFAULT_DEVICE][0]]
        cells.guessed.add("device")
    cells.assume("gpu", device.name)
    return device


def _usual_network(cells: Cells, device: Device, installed: int, nodes: int) -> dict[str, Any]:
    """From Ampere on, a server with NVLink has a NIC for every two GPUs: the makers' designs have more, many fewer."""
    generation, gbps = generation_of(device), cells.number("network_gbps", zero=nodes == 1)
    kind = cells.meaning("network", _NETWORKS)
    if not kind:
        kind = "ethernet" if gbps and gbps <= MOST_TCP_GBPS else "infiniband"
        if nodes > 1:
            cells.assume("network", kind)
            cells.guessed.add("network")
    if not gbps:
        usual = -(-installed // 2) if generation.sxm and generation.nic_gbits > 100 else 1
        nics = cells.count("nics_per_node") or usual
        gbps = DEFAULT_TCP_GBPS if kind == "ethernet" else generation.nic_gbits * nics
        fastest, each = list(_rates(kind).items())[-1]
        if fastest in _USUAL_NICS and each <= generation.nic_gbits:
            gbps = each * (cells.count("nics_per_node") or min(installed, _USUAL_NICS[fastest]))
        if nodes > 1:
            cells.assume("network_gbps", f"{gbps:g}")
            cells.guessed.add("network")
    cells.read.add("network")
    return _network(cells, kind, gbps, device)


def _pcie_tree(devices: int, nics: int) -> list[dict[str, Any]]:
    """GPUs in pairs behind switches, on two sockets from four up, and each NIC in a slot of its own."""
    pairs, sockets = [list(range(at, min(devices, at + 2))) for at in range(0, devices, 2)], 1 + (devices >= 4)
    switches = [{"socket": at * sockets // len(pairs), "devices": pair} for at, pair in enumerate(pairs)]
    return switches + [{"socket": nic * sockets // nics, "nics": [nic]} for nic in range(nics)]
