"""What a user wrote either counts, or is pointed out."""

from pathlib import Path

import pytest

import traincast
from traincast import InputError
from traincast.files.document import Document
from traincast.runs.series import extrapolate
from traincast.runs.table_runs import read_runs
from traincast.studies.sizes import requests_of, warnings_of

PURCHASE = {"node_price": 100_000, "node_watts": 0, "price_per_kwh": 0}
LINK = {"name": "roce-100g", "nic_price": 1000, "port_price": 500, "cable_price": 100}
BOUGHT = {"node": {"devices": 1}, "network": {"shape": "switch", "link": LINK}, "purchase": PURCHASE}
PLAN = {"study": "plan", "samples": 1e6, "max_global_batch": 1000, "batch": 10, "strategy": "ddp", "topology": BOUGHT}


def test_a_purchase_shows_its_price_and_keeps_to_its_budget(study):
    results = study(**PLAN, pricing="buy", purchase_budget=500_000, sweep={"nodes": [2, 4, 8]})
    table = results.table.drop_duplicates("nodes")
    assert table["purchase_cost"].tolist() == [nodes * 101_600 for nodes in (2, 4, 8)]  # a node, NIC, port and cable
    assert table["misses"].tolist() == ["", "", "purchase budget"]
    assert "fastest: 4 x" in results.summary.lower() and "406,400 USD" in results.summary
    assert "purchase_budget limits" in study(**PLAN, pricing="buy", budget=500_000, nodes=2).summary


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"purchase": PURCHASE}, 'purchase has no effect without "pricing: buy"'),
        ({"slow_nodes": {"node": 2, "slowdown": 3}}, "slow_nodes: node 2 has no effect"),
        ({"degraded_links": {"node": 7, "factor": 0.1}}, "degraded_links: node 7 has no effect"),
        ({"device": "rtx-4090"}, "rtx-4090 does not come on an NVLink board"),
    ],
)
def test_a_key_that_does_less_than_it_seems_to_is_pointed_out(study, keys, words):
    usual = {"workloads": "alexnet", "topology": "aws-p4d", "nodes": 2}
    assert words in study(**usual, **keys).summary
    summary = study(**usual, slow_nodes={"node": 1, "slowdown": 3}, device="h100").summary
    assert "no effect" not in summary and "NVLink board" not in summary


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (PLAN | {"pricing": "buy", "max_nodes": 1, "nodes": 2}, "max_nodes: is below the nodes"),
        (PLAN | {"purchase_budget": 1e6}, 'goes with "pricing: buy"'),
        ({"network.link.bandwidth": "10G", "sweep": {"network.link": ["roce-25g"]}}, "would override every swept"),
        ({"epoch_samples": 1.281}, "epoch_samples: should be a valid integer"),
        ({"batch": "60%"}, "write a plain number"),
    ],
)
def test_keys_that_contradict_themselves_are_refused(study, keys, words):
    with pytest.raises(InputError, match=words):
        study(**{"topology": "aws-p4d"} | keys)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("samples: 50.000", 'a.yaml:3: "50.000" could be 50 or 50000'),
        ("purchase: {node_price: 150,000}", "remove the comma from the number"),
        ("purchase: {node_price: 0}", "node_price: must be above zero"),
        ("network.link.bandwidth: 1,250 Mbit/s", "no thousands separator"),
        ("---\nnodes: 2", "a.yaml:3: not valid YAML: keep one document"),
    ],
)
def test_a_number_or_a_file_that_reads_two_ways_is_refused(tmp_path, line, words):
    (tmp_path / "a.yaml").write_text(f"workloads: alexnet\ntopology: aws-p4d\n{line}\n")
    with pytest.raises(InputError, match=words):
        traincast.run(tmp_path / "a.yaml")


def test_a_decimal_comma_before_a_unit_is_a_decimal():
    comma, point = (
        traincast.predict("alexnet", "aws-p3", 2, {"network.link.bandwidth": rate}) for rate in ("2,5 Gbps", "2.5 Gbps")
    )
    assert comma.equals(point)


def test_measured_runs_take_extrapolates_columns_and_name_the_rest(study, tmp_path):
    def run(header, cells):
        (tmp_path / "m.csv").write_text(f"{header},nodes,gpus,samples_per_s\n{cells},2,16,2700\n")
        return study(workloads="resnet50", topology="dgx-a100", nodes=4, measured="m.csv")

    own = run("model,device,strategy,network.link", "resnet50,v100,horovod,ethernet-10g")
    loose = run("workload,gpu,sync,network,operator", "ResNet-50,v100,horovod,ethernet-10g,me")
    assert loose.table["step_s"][0] == own.table["step_s"][0]
    assert "Not read" not in own.summary and "Not read from the measured runs: operator." in loose.summary
    assert "Not read from the measured runs: network." in run("network", "some-wire").summary
    with pytest.raises(InputError, match="no row is of these workloads"):
        run("workload", "vgg16")


def test_extrapolate_takes_an_experiments_columns(tmp_path):
    def rate(header):
        (tmp_path / "t.csv").write_text(f"{header},nodes,gpus,samples_per_s\nvgg16,64,t4,horovod,ethernet-10g,2,16,\n")
        return extrapolate(read_runs(tmp_path / "t.csv").rows)[0].samples_per_s

    assert rate("workload,batch,device,strategy,network.link") == rate("model,batch_per_gpu,gpu,sync,network")


def test_a_stated_tcp_rate_is_taken_at_its_word():
    settings = {"node.tcp_bandwidth": "1 GB/s", "network.link": "ethernet-100g", "overlap": False, "algorithm": "ring"}
    row = traincast.predict("vgg16", "pcie-server", 2, settings | {"devices_per_node": 1}).iloc[0]
    assert row["exposed_comm_s"] == pytest.approx(0.5534, rel=0.02)  # each of two ranks sends VGG16's 553.4 MB once


def test_jitter_on_a_host_bound_step_counts_as_waiting_for_the_slowest_rank():
    calm, shaky = (
        traincast.predict("resnet50", "dgx-h100", 8, {"batch": 1, "jitter": jitter}).iloc[0] for jitter in (0, 0.1)
    )
    assert calm["host_s"] > calm["compute_s"] / 10
    assert shaky["host_s"] == pytest.approx(calm["host_s"], rel=0.02)
    assert shaky["step_s"] > 1.15 * calm["step_s"]


def test_control_codes_in_a_name_reach_no_file(study, tmp_path):
    study(tmp_path / "out", workloads=[{"workload": "toy.json", "name": "a\x1b[2J"}], topology="aws-p3", nodes=1)
    assert "a?[2J" in (tmp_path / "out/results.csv").read_text()
    assert "a\x1b[2J" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "topologies").glob("*.yaml")), ids=lambda one: one.stem
)
def test_a_ready_made_topology_gives_no_warning(path):
    assert warnings_of(requests_of(("resnet50",), path.stem, [2], Document({}, "test"))) == []
