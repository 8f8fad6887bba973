"""Topologies with several kinds of node, or several sites: their files, routes and placement."""

from pathlib import Path

import numpy as np
import pytest

from traincast.calibration.timing import communicator
from traincast.engine.simulate import transfer_s
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.cluster import Cluster
from traincast.network.load import extended, load_topology, overridden, to_topology, topology_document
from traincast.network.write import topology_yaml
from traincast.predict.cost import cost_per_hour
from traincast.strategies.allocation import allocate
from traincast.units import GIB, MIB

MIXED, TWO_SITES = (str(Path(__file__).with_name("files") / name) for name in ("mixed.yaml", "two_sites.yaml"))


def changed(name, **changes):
    return to_topology(overridden(topology_document(name), {k.replace("__", "."): v for k, v in changes.items()}))


def written(**data):
    return to_topology(extended(Document(data, "lab.yaml")))


def seconds(topology, nodes, size, library="nccl", operation="all-reduce", **options):
    return transfer_s(communicator(topology, nodes, None, library, **options).collective(operation, size))[0]


def sites(count=4, latency="20 ms", bandwidth="100 Gbit/s", hosts=None, **network):
    links = [
        {"between": [f"a[1-{count}]", "east"]},
        {"between": [f"b[1-{count}]", "west"]},
        {"between": ["east", "west"], "bandwidth": bandwidth, "latency": latency},
    ]
    link = {"transport": "tcp", "bandwidth": "100 Gbit/s", "efficiency": 1, "latency": 0}
    hosts = hosts or [f"a[1-{count}]", f"b[1-{count}]"]
    network |= {"shape": "graph", "link": link, "hosts": hosts, "links": links}
    return written(node={"devices": 1, "tcp_bandwidth": "100 Gbit/s"}, network=network)


def test_a_group_takes_the_node_and_nics_of_what_it_extends_and_set_changes_all_groups():
    new, old = load_topology(MIXED).node_groups
    assert (new.name, new.node, new.network.link.name) == ("h100", load_topology("dgx-h100").node, "infiniband-ndr")
    assert (old.name, old.node.link.name, old.network.link.name) == ("a100-80gb", "nvlink3", "infiniband-hdr")
    for kind in changed(MIXED, node__nics=2, network__link="roce-100g").node_groups:
        assert (kind.node.nics, kind.network.link.name) == (2, "roce-100g")


def test_a_written_file_loads_as_the_same_cluster(tmp_path):
    plain = {"count": 2, "extends": "pcie-server", "name": "old", "slowdown": 1.5}
    for topology in (load_topology(TWO_SITES), written(extends="aws-p5", node_groups=[{"count": 2}, plain])):
        (tmp_path / "copy.yaml").write_text(topology_yaml(topology))
        assert load_topology(str(tmp_path / "copy.yaml")).model_dump() == topology.model_dump()


def test_each_group_has_its_own_price_and_another_gpu_does_not_inherit_one():
    groups = [{"count": 2}, {"count": 3, "extends": "aws-p4d"}]
    cost = cost_per_hour(allocate(written(extends="aws-p5", node_groups=groups), 5), "rent")
    assert cost == pytest.approx(2 * 55.04 + 3 * 21.96, abs=0.015)  # the listed prices, in whole cents
    groups[1] = {"count": 3, "node": {"device": "h200"}}
    assert cost_per_hour(allocate(written(extends="aws-p5", node_groups=groups), 5), "rent") is None


@pytest.mark.parametrize("operation", ["all-reduce", "all-gather", "all-to-all"])
def test_one_group_alone_is_its_own_topology_and_together_the_slower_nics_set_the_rate(operation):
    def time(topology, nodes):
        return seconds(topology, nodes, GIB, operation=operation)

    old = changed("dgx-a100", node__device="a100-80gb")
    assert time(load_topology(MIXED), 4) == pytest.approx(time(load_topology("dgx-h100"), 4))
    assert time(changed(MIXED, only="a100-80gb"), 4) == pytest.approx(time(old, 4))
    assert time(load_topology(MIXED), 8) == pytest.approx(time(old, 8))


def test_one_group_without_rdma_makes_all_speak_tcp():
    topology = written(extends="dgx-h100", node_groups=[{"count": 2}, {"count": 2, "extends": "aws-p3"}])
    assert [allocate(topology, nodes).cluster.groups[0].graph.nic_link.transport for nodes in (2, 3)] == ["rdma", "tcp"]


def test_a_small_sum_crosses_between_sites_and_comes_back():
    assert seconds(load_topology(TWO_SITES), 8, 1024) == pytest.approx(2 * 0.030, rel=0.02)
    assert seconds(sites(64), 128, 1024) == pytest.approx(2 * 0.020, rel=0.05)
    assert seconds(load_topology(TWO_SITES), 4, 1024) < 1e-3


def test_a_connection_sends_one_window_for_each_round_trip_until_the_link_is_full():
    def send_s(topology):
        return seconds(topology, 2, GIB, "ideal", "send-receive")

    assert send_s(sites(1, window="4 MiB")) == pytest.approx(0.020 + GIB / (4 * MIB) * 0.040, rel=1e-4)
    assert send_s(sites(1, window="1 GiB", bandwidth="8 Gbit/s")) == pytest.approx(0.020 + GIB / 1e9, rel=1e-4)


def test_gloo_asks_across_the_link_at_every_hop_of_its_ring():
    """On the testbed, 10 kB took 162 ms on two nodes and 485 ms on four, at 40 ms."""
    assert seconds(sites(1, "40 ms"), 2, 10_000, "gloo") == pytest.approx(0.162, rel=0.02)
    assert seconds(sites(2, "40 ms"), 4, 10_000, "gloo") == pytest.approx(0.485, rel=0.02)


@pytest.mark.parametrize(("nodes", "split"), [(3, [3, 0]), (4, [4, 0]), (6, [3, 3]), (7, [4, 3]), (8, [4, 4])])
def test_a_job_takes_the_fewest_sites_and_equal_parts_of_them_however_hosts_are_listed(nodes, split):
    allocation = allocate(sites(hosts=[f"{site}{at}" for at in range(1, 5) for site in "ab"]), nodes)
    site = allocation.cluster.fabric.sites.of_node[allocation.nodes]
    assert site.tolist() == np.repeat([0, 1], split).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_groups": [{"count": 2, "extends": "dgx-a10"}]}, r"node_groups.0.extends: .*dgx-a100"),
        ({"node_groups": [{"node": {"nics": 2}}]}, "node_groups.0.count: this key is required"),
        ({"node_groups": [{"count": 2, "device": "a100"}]}, "node_groups.0.device: unknown key"),
        ({"node_groups": [{"count": 1, "name": "a"}] * 2}, "same name"),
        ({"node_groups": [3]}, "expected keys and values"),
        ({"network__nodes": 9}, "add up to 8, and network.nodes is 9"),
        ({"only": "a100"}, 'only: "a100" is no node group or site.*a100-80gb'),
        ({"only": "h100"}, "h100 has 4 nodes, and 5 were asked for"),
    ],
)
def test_a_bad_group_gets_one_clear_error(changes, message):
    with pytest.raises(InputError, match=message):
        Cluster(changed(MIXED, **changes), 5)
