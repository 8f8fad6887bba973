"""The ready-made topologies, and showing and writing any topology."""

import pytest
from typer.testing import CliRunner

from traincast.cli.main import app
from traincast.devices.catalogue import catalogue
from traincast.files.shipped import shipped
from traincast.network.cluster import Cluster
from traincast.network.load import load_topology, overridden, to_topology, topology_document
from traincast.predict.overview import overview_of
from traincast.report.topology import summary
from traincast.report.topology_drawing import draw_fabric, draw_node

PIXELS_OF = """(plot, name) => {
  const trace = plot.data.findLast(each => each.name && each.hovertext?.some(text => text.split(":")[0] === name));
  const at = trace.hovertext.findIndex(text => text.split(":")[0] === name);
  const {xaxis, yaxis} = plot._fullLayout, box = plot.getBoundingClientRect();
  return [box.x + xaxis._offset + xaxis.l2p(trace.x[at]), box.y + yaxis._offset + yaxis.l2p(trace.y[at])];
}"""


def run(*arguments):
    return CliRunner().invoke(app, ["topology", *map(str, arguments)], catch_exceptions=False).stdout


def counts(chart):
    """Points, or lines, by kind."""
    return {trace.name: trace.x.count(None) or len(trace.x) for trace in chart.data}


@pytest.mark.parametrize("name", shipped("topologies"))
def test_a_ready_made_topology_is_listed_simulates_and_is_written_back_unchanged(name, tmp_path):
    topology = load_topology(name)
    assert topology.node.device in catalogue()
    assert bool(topology.node.price_per_hour) == name.startswith(("aws", "azure"))
    assert f"\n{name} " in run("list")
    assert summary(overview_of(topology, 4))[-1][1].startswith("1 GiB in")
    (tmp_path / "copy.yaml").write_text(run("show", name, "--yaml"))
    assert load_topology(str(tmp_path / "copy.yaml")) == topology


def test_a_cube_mesh_is_drawn_with_its_sixteen_links():
    drawn = counts(draw_node(Cluster(load_topology("dgx1-v100"), 1).node_graph))
    assert (drawn["NVLink, 1 lane"], drawn["NVLink, 2 lanes"], drawn["GPU"], drawn["NIC"]) == (8, 8, 8, 4)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ({"shape": "leaf-spine", "nodes_per_leaf": 4}, {"node": 16, "leaf": 4, "switch link": 4}),
        ({"shape": "rail", "nodes_per_leaf": 4}, {"leaf": 4 * 8, "rail 0": 16, "rail 7": 16}),
        ({"shape": "fat-tree", "nodes_per_leaf": 2, "leaves_per_pod": 2}, {"leaf": 8, "spine": 4, "core": 1}),
        ({"shape": "torus", "dimensions": [3, 5]}, {"node": 15, "switch link": 30}),
        ({"shape": "dragonfly", "nodes_per_router": 2, "routers_per_group": 3}, {"router": 12, "global link": 6}),
    ],
)
def test_each_shape_is_drawn_with_its_own_parts(network, expected):
    topology = to_topology(overridden(topology_document("dgx-a100"), {f"network.{k}": v for k, v in network.items()}))
    nodes = overview_of(topology).nodes
    assert counts(draw_fabric(Cluster(topology, nodes), nodes)[0]).items() >= expected.items()


def test_the_page_draws_a_graph_and_keeps_names_as_text(tmp_path, open_page):
    (tmp_path / "lab.yaml").write_text(
        "extends: dgx1-v100\nname: <img src=x onerror=alert(1)>\n"
        "network: {shape: graph, hosts: 'n[1-3]', links: [{between: ['n[1-3]', '</script><b>'], count: 4}]}\n"
    )
    assert "graph of 3 hosts, 1 switch, 12 cables" in run("show", tmp_path / "lab.yaml", "-o", tmp_path / "lab.html")
    page = open_page(tmp_path / "lab.html")
    page.wait_for_selector(".scatterlayer .point")
    assert page.inner_text("h1") == "<img src=x onerror=alert(1)>"


def test_a_tooltip_names_what_is_under_the_pointer(tmp_path, open_page):
    run("show", "dgx-h100", "--nodes", 4, "-o", tmp_path / "dgx.html")
    page = open_page(tmp_path / "dgx.html")
    page.wait_for_selector(".scatterlayer .point")

    def tooltip(chart, one, other, share):
        """Point `share` of the way from one named point to another."""
        plot = page.locator(".js-plotly-plot").nth(chart)
        plot.scroll_into_view_if_needed()
        page.wait_for_function("plot => plot._fullLayout", arg=plot.element_handle())
        (x0, y0), (x1, y1) = (plot.evaluate(PIXELS_OF, name) for name in (one, other))
        page.mouse.move(0, 0)
        page.wait_for_function("!document.querySelector('.hovertext')")
        page.mouse.move(x0 + share * (x1 - x0), y0 + share * (y1 - y0))
        return page.wait_for_selector(".hovertext").text_content()

    assert tooltip(0, "GPU 3", "NVSwitch", 0.02) == "GPU 3: h100"
    assert tooltip(0, "NIC 5", "NIC 5", 0) == "NIC 5: infiniband-ndr"
    assert tooltip(0, "GPU 0", "NVSwitch", 0.2) == "GPU 0 to NVSwitch: 371 GB/s"
    assert tooltip(1, "node 0", "leaf 0, rail 0", 0.7) == "node 0 to leaf 0, rail 0: 400 Gbit/s, by NIC 0"
    assert tooltip(1, "leaf 0, rail 6", "node 0", 0) == "leaf 0, rail 6"
    assert {"GPU3", "NIC5", "leaf0.6"} <= set(page.locator(".textpoint text").all_text_contents())
