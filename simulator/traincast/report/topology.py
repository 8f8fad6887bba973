"""A topology in words and in two drawings: one node's insides, and the fabric."""

from collections import Counter

import numpy as np

from traincast.collectives.library import window_bytes
from traincast.network.cluster import Cluster
from traincast.network.node import NodeGraph
from traincast.network.node_groups import NodeGroup
from traincast.network.shapes.graph import Graph
from traincast.network.topology import Topology
from traincast.network.traffic import AllToAll
from traincast.network.write import topology_yaml
from traincast.predict.overview import MAX_SITES_SHOWN, SAMPLE_BYTES, SampleAllReduce, TopologyOverview
from traincast.report.page import Block, Bullets, Chart, Folded, Heading, TableBlock, Text, render_page
from traincast.report.topology_drawing import draw_fabric, draw_node
from traincast.units import GIB, MIB, counted, format_bit_rate, format_seconds

MAX_DRAWN_NODES = 256


def one_line(topology: Topology) -> list[str]:
    node, network = topology.node, topology.network
    inside = (node.link.name or node.link.kind) if node.link and node.devices > 1 else "-"
    price = f"{node.price_per_hour:.2f}" if node.price_per_hour else "-"
    devices, nics = f"{node.devices} x {node.device or 'any'}", f"{node.nics} x {network.link.label}"
    return [topology.name, devices, inside, nics, network.shape, price]


def summary(overview: TopologyOverview) -> list[tuple[str, str]]:
    cluster, topology = overview.cluster, overview.cluster.topology
    network, rows = topology.network, list[tuple[str, str]]()
    for group in cluster.groups:
        if topology.node_groups:
            rows.append((f"group {group.kind.name}", _group(group)))
        rows += _node_rows(group)
    rows += [
        ("fabric", _fabric(cluster)),
        *_site_rows(cluster),
        ("placement", f"{topology.placement}, with {'ECMP' if network.routing == 'ecmp' else 'adaptive'} routing"),
    ]
    if topology.slow_nodes or topology.degraded_links:
        faults = counted(len(topology.slow_nodes), "slow node"), counted(len(topology.degraded_links), "degraded link")
        rows.append(("faults", ", ".join(faults)))
    if fit := topology.calibration:
        measured = " and ".join(fit.measured) or "nothing"
        rows.append(("calibration", f"{measured} measured with {fit.library}, to {fit.error:.0%}: {fit.source}"))
    for each in overview.all_reduces:
        rows.append((f"all-reduce, {each.among or counted(each.nodes, 'node')}", _all_reduce(each)))
    return rows


def _group(group: NodeGroup) -> str:
    numbers, slowdown = group.numbers, group.kind.slowdown
    nodes = f"nodes {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"node {numbers[0]}"
    return nodes if slowdown == 1 else f"{nodes}, whose compute takes {slowdown:g} times as long"


def _node_rows(group: NodeGroup) -> list[tuple[str, str]]:
    node_graph, node, link = group.graph, group.kind.node, group.kind.network.link
    sockets = len({switch.socket for switch in node_graph.switches})
    pcie = max(each.bandwidth for each in node_graph.links if each.kind == "pcie")
    rows = [
        ("devices", f"{node.devices} x {node.device or 'the traced device'} in a node"),
        ("between devices", _inside(node_graph)),
        (
            "PCIe",
            f"{counted(len(node_graph.switches), 'switch')} on {counted(sockets, 'socket')}, {pcie / 1e9:.3g} GB/s",
        ),
        ("NICs", f"{node.nics} x {link.label}: {format_bit_rate(node.nics * link.bandwidth)} a node"),
        ("transport", f"{link.transport.upper()}, {link.payload_share:.1%} payload, {format_seconds(link.latency_s)}"),
    ]
    return rows + ([("price", f"{node.price_per_hour:g} a node-hour")] if node.price_per_hour else [])


def _site_rows(cluster: Cluster) -> list[tuple[str, str]]:
    if not (sites := cluster.fabric.sites):
        return []
    nodes = np.arange(cluster.size)
    delay_s, window = cluster.fabric.longest_delay_s(AllToAll(nodes, nodes, ())), window_bytes(cluster)
    counts = Counter(sites.names[site] for site in sites.of_node).most_common(MAX_SITES_SHOWN)
    names = [f"{name} ({counted(count, 'node')})" for name, count in counts]
    if more := len(sites.names) - len(names):
        names.append(f"and {more:,} more")
    if not delay_s:
        return [("sites", ", ".join(names))]
    limit = f"a window of {window / MIB:.3g} MiB holds a connection to {format_bit_rate(window / (2 * delay_s))}"
    return [("sites", ", ".join(names)), ("between sites", f"up to {format_seconds(delay_s)} one way; {limit}")]


def _inside(node_graph: NodeGraph) -> str:
    node, link = node_graph.node, node_graph.nvlink or node_graph.node.link
    if link is None or node.devices * node.domain_nodes == 1:
        return "-"
    if node_graph.lanes:
        lanes = max(map(sum, node_graph.lanes))
        layout, bandwidth = f"a mesh with {counted(lanes, 'lane')} on a device", link.bandwidth * lanes / link.lanes
    else:
        direct = "peer to peer" if node_graph.peer_to_peer else "through host memory"
        layout, bandwidth = f"NVSwitch, {link.lanes} lanes" if node_graph.has_nvswitch else direct, link.bandwidth
    if node.domain_nodes > 1:
        layout += f", {node.nvlink_domain} devices in a domain"
    return f"{link.name or link.kind}, {layout}, {bandwidth / 1e9:.4g} GB/s a device"


def _fabric(cluster: Cluster) -> str:
    network = cluster.topology.network
    if isinstance(cluster.fabric, Graph):
        wiring = cluster.fabric.wiring
        cables = len(wiring.trunks) + sum(map(len, wiring.ports))
        counts = Counter(host=len(wiring.hosts), switch=len(wiring.switches), cable=cables)
        return "graph of " + ", ".join(counted(count, noun) for noun, count in counts.items())
    keys = ("nodes_per_leaf", "leaves_per_pod", "nodes_per_router", "routers_per_group")
    parts = [network.shape, *(f"{size} {key.replace('_', ' ')}" for key in keys if (size := getattr(network, key)))]
    if sides := network.dimensions:
        parts.append(" x ".join(map(str, sides)) if len(sides) > 1 else counted(sides[0], "dimension"))
    for ratio, where in ((network.oversubscription, ""), (network.core_oversubscription, " at the core")):
        parts += [f"oversubscribed {ratio:g} to 1{where}"] * (ratio != 1)
    fixed = network.nodes or (cluster.size if len(network.dimensions or ()) > 1 else 0)
    return ", ".join([*parts, *["SHARP"] * network.sharp, counted(fixed, "node") if fixed else "grows with the job"])


def _all_reduce(sample: SampleAllReduce) -> str:
    if sample.seconds is None:
        return f"cannot run: {sample.method}"
    return f"{SAMPLE_BYTES // GIB} GiB in {format_seconds(sample.seconds)}, simulated as {sample.method}"


def topology_page(overview: TopologyOverview) -> str:
    cluster, nodes, topology = overview.cluster, overview.nodes, overview.cluster.topology
    drawn = min(nodes, MAX_DRAWN_NODES)
    part = f"The first {drawn} of {nodes:,} nodes." if drawn < nodes else f"{counted(nodes, 'node')}."
    fabric, remark = draw_fabric(cluster, drawn)
    blocks: list[Block] = [TableBlock(["", ""], summary(overview), text_columns=2)]
    if topology.notes:
        blocks += [Heading("Assumptions"), Bullets(topology.notes)]
    for group in cluster.groups:
        blocks += [
            Heading(f"One node of {group.kind.name}" if topology.node_groups else "One node"),
            Chart(draw_node(group.graph), "Point at a part for its name, or at a link for its speed."),
        ]
    blocks += [Heading("The fabric"), Chart(fabric, f"{part} {remark}")]
    blocks.append(Folded("As a file", [Text(topology_yaml(topology), "code")]))
    return render_page(topology.name, topology.description, blocks)
