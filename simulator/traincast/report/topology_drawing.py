"""Drawings of a node and of a fabric, with each GPU, NIC, rail and link named."""

import math
from collections import Counter
from itertools import combinations
from statistics import fmean

import plotly.graph_objects as go

from traincast.network.cluster import Cluster
from traincast.network.node import NodeGraph
from traincast.network.shapes.graph import Graph
from traincast.network.shapes.torus import Torus
from traincast.report.sketch import MAX_LINES, Drawing, Look, Point
from traincast.report.theme import INK, SERIES, series_colour
from traincast.units import counted, format_bit_rate, format_seconds

_LOOKS = {
    "GPU": Look(SERIES[0], "square", "bottom center"),
    "node": Look(SERIES[0], "square", "bottom center"),
    "NIC": Look(SERIES[4], "diamond", "bottom center"),
    "NVSwitch": Look(SERIES[2], "circle", "bottom center"),
    "socket": Look(INK, "square"),
    "leaf": Look(SERIES[2], "circle"),
    "spine": Look(INK, "diamond"),
    "core": Look(SERIES[8], "star"),
}
_GROUP_SYMBOLS = ("square", "diamond", "triangle-up", "hexagon", "cross")


def draw_node(node_graph: NodeGraph) -> go.Figure:
    sketch, x, node = Drawing(), 0.0, node_graph.node
    speed = {link.name.replace("device", "GPU"): f"{link.bandwidth / 1e9:.3g} GB/s" for link in node_graph.links}
    order = sorted(enumerate(node_graph.switches), key=lambda each: each[1].socket)
    for at, switch in order:
        ends = [("GPU", index) for index in switch.devices] + [("NIC", index) for index in switch.nics]
        sketch.point("PCIe switch", name := f"PCIe switch {at}", x + (len(ends) - 1) / 2, 2, label="")
        for kind, index in ends:
            y, detail = (0.9, node.device or "") if kind == "GPU" else (1.45, node_graph.nic_link.label)
            sketch.point(kind, end := f"{kind} {index}", x, y, f"{kind}\n{index}", detail)
            sketch.line("PCIe", end, name, speed[f"{end} to {name}"])
            x += 1
        x += 0.5
    mesh = "xGMI" if node_graph.generation.link == "xgmi" else "NVLink"
    sockets = sorted({switch.socket for switch in node_graph.switches})
    for socket in sockets:
        below = [f"PCIe switch {at}" for at, switch in order if switch.socket == socket]
        sketch.point("socket", name := f"socket {socket}", fmean(sketch.points[each][0] for each in below), 2.8)
        for each in below:
            sketch.line("PCIe", each, name, speed[f"{each} to {name}"])
    for first, second in combinations(sockets, 2):
        one, other = f"socket {first}", f"socket {second}"
        sketch.line("between sockets", one, other, speed[f"{one} to {other}"], (0, 0.15 * (second - first - 1)))
    if node_graph.has_nvswitch:
        sketch.point(
            "NVSwitch", "NVSwitch", (x - 1.5) / 2, 0, detail=f"joins {node.nvlink_domain or node.devices} GPUs"
        )
    for first in range(node.devices):
        one = f"GPU {first}"
        if node_graph.has_nvswitch:
            sketch.line("NVLink", one, "NVSwitch", speed[f"{one} to NVSwitch"])
        for second, lanes in enumerate(node_graph.lanes[first][:first] if node_graph.lanes else ()):
            if lanes:
                other = f"GPU {second}"
                depth = 0.2 + 1.6 * abs(sketch.points[one][0] - sketch.points[other][0]) / x
                sketch.line(f"{mesh}, {counted(lanes, 'lane')}", other, one, speed[f"{one} to {other}"], (0, -depth))
    nvlinks = sorted(kind for kind in sketch.lines if kind.startswith(("NVLink", mesh)))
    colours = dict(zip(nvlinks, SERIES[2:4] + SERIES[5:], strict=False))
    return sketch.drawn(420, colours | {"between sockets": SERIES[1]}, _LOOKS)


def draw_fabric(cluster: Cluster, nodes: int) -> tuple[go.Figure, str]:
    """Return the drawing of the first `nodes` nodes, and what to know when reading it."""
    sketch, network = Drawing(), cluster.topology.network
    if isinstance(cluster.fabric, Graph):
        remark = _graph(sketch, cluster.fabric, nodes)
    elif isinstance(cluster.fabric, Torus):
        remark = _torus(sketch, cluster.fabric.sides, nodes)
    elif network.shape == "dragonfly":
        remark = _dragonfly(sketch, network.nodes_per_router or 1, network.routers_per_group or 1, nodes)
    else:
        remark = _tree(sketch, cluster, nodes)
    looks = _LOOKS | _split_by_group(sketch, cluster)
    if any(len(lines) > MAX_LINES for lines in sketch.lines.values()):
        remark += f" Only {MAX_LINES:,} links of a kind are drawn."
    rails = {f"rail {rail}": series_colour(rail, 0.7) for rail in range(_most_nics(cluster))}
    colours = {
        "node link": series_colour(5, 0.7),
        "switch link": INK if "rail 0" in sketch.lines else series_colour(1, 0.8),
        "global link": SERIES[3],
        "link with latency": SERIES[3],
    }
    return sketch.drawn(460, rails | colours, looks), remark


def _most_nics(cluster: Cluster) -> int:
    return max(group.kind.node.nics for group in cluster.groups)


def _split_by_group(sketch: Drawing, cluster: Cluster) -> dict[str, Look]:
    """Make each group's nodes a kind of point of their own, and return how those look."""
    if not cluster.topology.node_groups:
        return {}
    nodes, looks = sketch.kinds.pop("node"), {}
    for at, group in enumerate(cluster.groups):
        if own := nodes[group.numbers.start : group.numbers.stop]:
            sketch.kinds[kind := f"{group.kind.name} node"] = own
            sketch.details |= dict.fromkeys(own, f"{group.kind.name}, {counted(group.kind.node.devices, 'GPU')}")
            looks[kind] = Look(SERIES[at % len(SERIES)], _GROUP_SYMBOLS[at % len(_GROUP_SYMBOLS)], "bottom center")
    return looks


def _tree(sketch: Drawing, cluster: Cluster, nodes: int) -> str:
    network, nics = cluster.topology.network, _most_nics(cluster)
    rails = nics if network.shape == "rail" else 1
    size, rate = min(nodes, network.nodes_per_leaf or nodes), network.link.bandwidth * nics / rails
    leaves = -(-nodes // size)
    per_pod = min(leaves, network.leaves_per_pod or leaves)
    pods = -(-leaves // per_pod) if leaves > 1 else 0
    uplink = size * rate / network.oversubscription
    if pods > 1:
        sketch.point("core", "core", (nodes - 1) / 2, 3)
    for pod in range(pods):
        first, last = pod * per_pod * size, min(nodes, (pod + 1) * per_pod * size) - 1
        sketch.point("spine", f"spine {pod}", (first + last) / 2, 2)
        if pods > 1:
            speed = format_bit_rate(uplink * rails * per_pod / network.core_oversubscription)
            sketch.line("switch link", f"spine {pod}", "core", speed)
    for node in range(nodes):
        sketch.point("node", f"node {node}", node, 0, str(node))
    for leaf in range(leaves):
        below = range(leaf * size, min(nodes, (leaf + 1) * size))
        for rail in range(rails):
            name = (f"leaf {leaf}" if pods or rails > 1 else "switch") + (f", rail {rail}" if rails > 1 else "")
            x, label = below[0] - 0.5 + len(below) * (rail + 0.5) / rails, f"leaf\n{leaf}.{rail}" if rails > 1 else name
            sketch.point("leaf" if pods else "switch", name, x, 1, label)
            kind, by = (f"rail {rail}", f", by NIC {rail}") if rails > 1 else ("node link", "")
            for group in (group for group in cluster.groups if rail < group.kind.node.nics):
                own = group.kind.network.link.bandwidth * (1 if network.shape == "rail" else group.kind.node.nics)
                for node in (node for node in below if node in group.numbers):
                    sketch.line(kind, f"node {node}", name, format_bit_rate(own) + by)
            if pods:
                sketch.line("switch link", name, f"spine {leaf // per_pod}", format_bit_rate(uplink))
    remark = "Parallel cables, and the spine switches that they spread over, are drawn as one."
    of_rails = "A rail joins the NICs of one number, in every node: leaf 0.1 is the first leaf of rail 1."
    return f"{of_rails} {remark}" if rails > 1 else remark


def _graph(sketch: Drawing, graph: Graph, nodes: int) -> str:
    wiring = graph.wiring
    level = graph.distance[sorted({switch for ports in wiring.ports for switch, _ in ports})].min(axis=0)
    below: dict[int, list[float]] = {}
    for at, ports in enumerate(wiring.ports[:nodes]):
        sketch.point("node", wiring.hosts[at], (at + 0.5) / nodes, 0)
        for switch, _ in ports:
            below.setdefault(switch, []).append(at)
    for height in sorted({int(each) for each in level if math.isfinite(each)}):
        row = [at for at in range(graph.size) if level[at] == height and (height or at in below)]
        kind = "spine" if height else "leaf" if (level == 1).any() else "switch"
        for turn, at in enumerate(sorted(row, key=lambda at: fmean(below.get(at, [nodes + at])))):
            sketch.point(kind, wiring.switches[at], (turn + 0.5) / len(row), height + 1)
    drops = [
        (host, wiring.switches[at], rate, delay_s)
        for host, own, delay_s in zip(wiring.hosts, wiring.ports, wiring.host_delay_s, strict=True)
        for at, rate in own
    ]
    trunks = [
        (wiring.switches[one], wiring.switches[other], rate, wiring.trunk_delay_s.get((one, other), 0.0))
        for one, other, rate in wiring.trunks
    ]
    for kind, cables in (("node link", drops), ("switch link", trunks)):
        for (one, other, rate, delay_s), count in Counter(cables).items():
            if one in sketch.points and other in sketch.points:
                flat = sketch.points[one][1] == sketch.points[other][1]
                speed = f"{count} x {format_bit_rate(rate)}" + (f", {format_seconds(delay_s)}" if delay_s else "")
                sketch.line("link with latency" if delay_s else kind, one, other, speed, (0, 0.25 * flat))
    return "Switches stand by their distance from a node; parallel cables are drawn as one."


def _torus(sketch: Drawing, sides: tuple[int, ...], nodes: int) -> str:
    width, height = sides[0], sides[1] if len(sides) > 1 else 1
    shown = min(nodes, width * height)
    for node in range(shown):
        sketch.point("node", f"node {node}", node % width, node // width, str(node))
    for node in range(shown):
        x, y = node % width, node // width
        for other, bow in ((y * width + (x + 1) % width, (0, 0.3)), ((y + 1) % height * width + x, (0.3, 0))):
            if node != other < shown:
                sketch.line("switch link", f"node {node}", f"node {other}", bow=bow if other < node else (0, 0))
    plane = " One plane is drawn; the other dimensions join such planes alike." * (len(sides) > 2)
    return f"Its sides are {' x '.join(map(str, sides))}.{plane}"


def _dragonfly(sketch: Drawing, per_router: int, per_group: int, nodes: int) -> str:
    routers = -(-nodes // per_router)
    groups = -(-routers // per_group)

    def on_circle(group: int, radius: float, along: float = 0.5) -> Point:
        angle = 2 * math.pi * (group + 0.1 + 0.8 * along) / groups
        return radius * math.cos(angle), radius * math.sin(angle)

    for group in range(groups):
        sketch.point("group's global links", f"group {group}", *on_circle(group, 0.45))
        for other in range(group):
            sketch.line("global link", f"group {other}", f"group {group}")
    for router in range(routers):
        group, turn = divmod(router, per_group)
        sketch.point("router", name := f"router {router}", *on_circle(group, 0.8, (turn + 0.5) / per_group), label="")
        sketch.line("switch link", name, f"group {group}")
        for other in range(router - turn, router):
            sketch.line("switch link", f"router {other}", name)
    for node in range(nodes):
        group, turn = divmod(node, per_router * per_group)
        sketch.point("node", f"node {node}", *on_circle(group, 1.0, (turn + 0.5) / (per_router * per_group)), label="")
        sketch.line("node link", f"node {node}", f"router {node // per_router}")
    return "A group's global links are pooled, and drawn from one point."
