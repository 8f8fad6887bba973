"""Networks that NCCL reaches through a plugin: Slingshot, and Google's GPUDirect over TCP."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from traincast.calibration.timing import communicator
from traincast.cli.main import app
from traincast.files.table import read_table
from traincast.network.load import load_topology, overridden, to_topology, topology_document
from traincast.network.write import topology_yaml
from traincast.predict.one_collective import outcome
from traincast.runs.cells import Cells
from traincast.runs.hardware import stated_hardware, usual_cluster
from traincast.units import GIB, MIB


def cluster(link, devices=4, nics=2):
    changes = {"node.devices": devices, "node.nics": nics, "network.link": link}
    return to_topology(overridden(topology_document("dgx-h100"), changes))


def timed(topology, operation, nodes, size):
    return outcome(communicator(topology, nodes, None, "nccl"), "nccl", operation, size)


@pytest.mark.parametrize(
    ("link", "devices", "nics", "operation", "nodes", "size", "published_us"),
    [  # the sources are beside these links in topologies/parts/links.yaml
        ("slingshot-11", 4, 2, "all-reduce", 16, 4 * MIB, 2305.9),
        ("slingshot-11", 4, 2, "all-gather", 16, 4 * MIB, 1126.6),
        ("slingshot-11", 4, 2, "all-reduce", 16, GIB, 49081),
        ("tcpx-200g", 8, 4, "all-gather", 2, 16 * MIB, 1010.3),
        ("tcpx-200g", 8, 4, "all-gather", 2, GIB, 20431),
        ("tcpxo-200g", 8, 8, "all-gather", 2, 16 * MIB, 204.6),
        ("tcpxo-200g", 8, 8, "all-gather", 2, GIB, 5532.7),
    ],
)
def test_published_times_are_met_within_a_quarter(link, devices, nics, operation, nodes, size, published_us):
    timing = timed(cluster(link, devices, nics), operation, nodes, size)
    assert timing.seconds == pytest.approx(published_us * 1e-6, rel=0.25)


def test_the_gap_between_messages_bounds_small_rings_and_costs_large_ones_nothing():
    slingshot, plain = cluster("slingshot-11"), cluster("roce-200g")
    assert (
        timed(slingshot, "all-gather", 16, MIB).seconds > 63 * 18e-6 > 3 * timed(plain, "all-gather", 16, MIB).seconds
    )
    for nodes, size in ((16, 4 * GIB), (1, MIB)):
        alike = pytest.approx(timed(plain, "all-gather", nodes, size).seconds, rel=0.01)
        assert timed(slingshot, "all-gather", nodes, size).seconds == alike


def test_an_all_to_all_on_slingshot_takes_twice_as_long_and_its_interval_allows_much_less():
    slow, plain = (timed(cluster(link), "all-to-all", 4, GIB) for link in ("slingshot-11", "roce-200g"))
    assert slow.seconds == pytest.approx(2 * plain.seconds, rel=0.03)
    assert slow.interval[0] < 1.3 * plain.seconds


def test_a_plugin_limits_the_methods_only_between_nodes():
    def methods(link, nodes):
        return {str(each.method) for each in timed(cluster(link, 8, 8), "all-reduce", nodes, GIB).candidates}

    assert methods("tcpx-200g", 2) == {"ring"}
    assert methods("tcpxo-200g", 2) == {"ring", "tree"}
    assert "ring/LL128" not in methods("slingshot-11", 2)
    assert methods("tcpx-200g", 1) == methods("slingshot-11", 1) == methods("roce-200g", 1)


def test_a_plugins_figures_survive_being_written(tmp_path):
    topology = cluster({"name": "tcpx-200g", "bandwidth": "100 Gbit/s"})
    (tmp_path / "t.yaml").write_text(topology_yaml(topology))
    link = load_topology(str(tmp_path / "t.yaml")).network.link
    assert (link.message_gap, link.algorithms) == (pytest.approx(55e-6), ("ring",))


@pytest.mark.parametrize(
    ("words", "gbps", "link", "nics"),
    [
        ("GPUDirect-TCPX", "", "tcpx-200g", 4),
        ("GPUDirect-TCPXO", "", "tcpxo-200g", 8),
        ("FasTrak", 1600, "tcpxo-200g", 8),
        ("tcpxo-200g", "", "tcpxo-200g", 8),
        ("HPE Slingshot11", 400, "slingshot-11", 2),
        ("Slingshot", "", "slingshot-11", 4),
    ],
)
def test_a_table_of_runs_knows_their_names(tmp_path, words, gbps, link, nics):
    (tmp_path / "runs.csv").write_text(f"gpu,gpus,nodes,network,network_gbps\nH100,16,2,{words},{gbps}\n")
    cells = Cells(read_table(tmp_path / "runs.csv").rows[0])
    _, keys = usual_cluster(cells, stated_hardware(cells), 8)
    assert (keys["network.link"], keys["node.nics"]) == (link, nics)


def test_cards_with_their_own_guids_under_one_pci_device_stay_apart(tmp_path):
    dump = Path(__file__).parents[1] / "importers/files/merged_nics.xml"
    shown = CliRunner().invoke(app, ["topology", "import", str(dump), "-o", str(tmp_path / "t.yaml")]).stdout
    assert "8 x 400 Gbit/s" in shown
    assert "each GUID is taken to be a card" in shown
    for operation in ("all-reduce", "all-gather"):
        usual = pytest.approx(timed(load_topology("dgx-h100"), operation, 4, GIB).seconds, rel=0.01)
        assert timed(load_topology(str(tmp_path / "t.yaml")), operation, 4, GIB).seconds == usual
