"""`toy.json` computes for 100 ms and then all-reduces 100 MB, so on two nodes a step is 100 ms + 100 MB / rate."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

import traincast
from traincast.studies.decision.rule import Rule
from traincast.workloads.load import load_workload
from traincast.workloads.workload_file import save_workload

TWO_NODES = {"library": "ideal", "nodes": 2, "samples": 72_000_000}


def link(gbit, **more):
    return {
        "name": f"{gbit}g",
        "transport": "rdma",
        "bandwidth": f"{gbit} Gbit/s",
        "latency": 0,
        "efficiency": 1,
    } | more


def cluster(gbit=8, **node):
    return {"node": {"devices": 1, **node}, "network": {"shape": "switch", "link": link(gbit)}}


def rented(study, extra, **keys):
    """A step takes 200.6 ms at 8 Gbit/s, and 110.6 at 80, which costs `extra` on top of a node's 10 an hour."""
    links = [link(8, price_per_hour=0), link(80, price_per_hour=extra)]
    return study(topology=cluster(price_per_hour=10), sweep={"network.link": links}, **TWO_NODES, **keys).summary


def figure_after(words, summary):
    return float(re.search(re.escape(words) + r" ?([\d,.]*\d)", summary)[1].replace(",", ""))


def test_the_cheapest_training_wins_and_its_break_even_price_and_bandwidth_are_given(study):
    summary = rented(study, 1, currency="EUR")
    assert summary.startswith("Rent 80g: 10% more an hour than 8g, and on 2 nodes toy.json trains 1.8 times as fast.")
    assert figure_after("a node costs less than", summary) == pytest.approx(10 * 200.6 / 110.6, rel=2e-3)
    assert "(now 11.00 EUR)" in summary and "USD" not in summary
    # At 11 an hour it ties, within 1%, at a step of 1.01 x 200.6 x 10 / 11 = 184.2 ms: 9.6 Gbit/s, or 12% of 80.
    assert figure_after("its links reach", summary) == 12


@pytest.mark.parametrize(("extra", "winner"), [(7.8, "80g"), (8.6, "8g")])
def test_the_choice_turns_at_the_break_even_price(study, extra, winner):
    assert rented(study, extra).startswith(f"Rent {winner}:")


def test_a_much_faster_option_for_a_little_more_money_is_pointed_out(study):
    # 20 x 110.6 over 10 x 200.6 is 1.10.
    assert "If time matters: with 80g training costs 10% more, and toy.json trains 1.8 times" in rented(study, 10)
    assert "If time matters" not in rented(study, 20)


def test_a_tie_in_speed_goes_to_the_cheaper_wherever_it_is_listed(study):
    machines = [cluster(price_per_hour=price) | {"name": name} for name, price in (("dear", 20), ("cheap", 16))]
    for order in (machines, machines[::-1]):
        summary = study(sweep={"topology": order}, **TWO_NODES).summary
        assert summary.startswith("Rent cheap: 20% less an hour than dear, and on 2 nodes toy.json trains as fast.")
        assert "the cheapest way to train, or within 1% of it, is over 95%" in summary  # they share every unknown


def test_equal_options_are_called_a_tie(study):
    summary = study(topology=cluster(), sweep={"bucket_size": ["200 MiB", "400 MiB"]}, **TWO_NODES).summary
    assert summary.startswith("Choose bucket_size 200 MiB: it ties with bucket_size 400 MiB in speed")


def test_a_near_miss_is_called_one(study):
    # 100 / (100.6 + 1.5 x 100 MB / 48.87 Gbit/s) is 79.9% on 4 nodes.
    summary = study(topology=cluster(48.87), library="ideal", sweep={"nodes": [2, 4]}).summary
    assert summary.startswith("Use up to 2 nodes")
    assert "A near miss: toy.json on 4 nodes keeps 79.9% against 80%." in summary


def test_a_condition_is_never_recommended(study):
    summary = study(topology=cluster(), library="ideal", nodes=1, sweep={"input_samples_per_s": [50, 500]}).summary
    assert "Choose" not in summary and "toy.json, input_samples_per_s 50" in summary


def test_the_best_single_change_gains_what_predict_says(study):
    summary = study(workloads="vgg16", topology="aws-p3", nodes=4).summary
    key, value, gain = re.search(r"single change: .* \((\S+): (\S+)\)\. .* trains ([\d.]+) times", summary).groups()
    before, after = (traincast.predict("vgg16", "aws-p3", 4, one)["samples_per_s"][0] for one in ({}, {key: value}))
    assert float(gain) == pytest.approx(after / before, abs=0.05)


def test_where_one_unknown_decides_both_ends_and_the_measurement_are_given(study):
    """Ethernet's rent is set so that it ties with RDMA at the expected TCP rate."""
    links, keys = ["ethernet-100g", "roce-25g"], {"node.nics": 1}
    tcp, rdma = (traincast.predict("vgg16", "dgx1-v100", 4, keys | {"network.link": one})["step_s"][0] for one in links)
    priced = [{"name": links[0], "price_per_hour": float(10 * rdma / tcp)}, {"name": links[1], "price_per_hour": 10}]
    keys |= {"node.price_per_hour": 0, "nodes": 4, "sweep": {"network.link": priced}}
    summary = study(workloads="vgg16", topology="dgx1-v100", **keys).summary
    assert 20 < figure_after("within 1% of it, is", summary) < 80
    assert "The choice depends on the hosts' TCP rate" in summary
    assert 'low end roce-25g wins, and at the high end ethernet-100g. To settle it, run "traincast bench"' in summary


def test_bought_networks_are_compared_in_money_and_in_speed(study):
    prices = {"ethernet-25g": (200, 150, 40), "infiniband-edr": (700, 400, 120)}
    links = [
        dict(zip(("name", "nic_price", "port_price", "cable_price"), (name, *own), strict=True))
        for name, own in prices.items()
    ]
    purchase = {"node_price": 30_000, "node_watts": 3000, "price_per_kwh": 0.15, "utilisation": 0.7}
    topology = {"extends": "dgx1-v100", "node": {"nics": 1}, "purchase": purchase}
    keys = {"workloads": ["resnet50", "vgg16"], "pricing": "buy", "precision": "fp16", "batch": 128, "nodes": 8}
    results = study(topology=topology, sweep={"network.link": links}, **keys)
    slow, fast = results.table.query("workload == 'vgg16'")["samples_per_s"]
    speed = f"on 8 nodes vgg16 trains {fast / slow:.1f} times as fast."
    assert results.summary.startswith(
        f"Buy infiniband-edr: 3% more money than ethernet-25g, and {speed}"
    )  # 31,220 / 30,390
    dearer = figure_after("a node costs less than", results.summary) - 31_220
    links[1]["nic_price"] += dearer
    costs = study(topology=topology, sweep={"network.link": links}, **keys).table.groupby("network.link")
    ethernet, infiniband = costs["cost_per_million_samples"].prod()
    assert infiniband == pytest.approx(ethernet, rel=1e-3)


def test_a_thin_fabric_that_wins_when_packed_is_tried_scattered_with_ecmp(study):
    thin = {"link": "roce-400g", "oversubscription": 2}
    fabrics = [
        {"extends": "dgx-h100", "name": "infiniband", "node": {"price_per_hour": 20}},
        {"extends": "dgx-h100", "name": "roce", "node": {"price_per_hour": 16}, "network": thin},
    ]
    job = {"framework": "pytorch", "strategy": "fsdp", "batch": 2}
    summary = study(workloads="gpt-13b", nodes=128, sweep={"topology": fabrics}, **job).summary
    assert summary.startswith("Rent roce: 20% less an hour than infiniband, and on 128 nodes gpt-13b trains as fast.")
    job |= {f"network.{key}": value for key, value in thin.items()}
    packed, hashed = (
        traincast.predict("gpt-13b", "dgx-h100", 128, job | more)["step_s"][0]
        for more in ({}, {"placement": "random", "network.routing": "ecmp"})
    )
    assert hashed > 2 * packed
    assert re.search(f"ECMP, .* {hashed / packed:.2g} times as long", summary)


def test_where_nothing_fits_the_answer_says_what_would(study):
    summary = study(workloads="gpt-7b", topology="dgx-a100", nodes=1, strategy="ddp").summary
    assert summary.startswith("At no size tried does it fit") and "It would fit with" in summary


def test_accumulation_counts_as_work_where_the_batch_is_unknown(study, tmp_path):
    save_workload(replace(load_workload(str(tmp_path / "toy.json")), batch=None), tmp_path / "bare.json")
    summary = study(
        workloads="bare.json", topology=cluster(), library="ideal", nodes=2, sweep={"accumulation": [1, 2]}
    ).summary
    assert summary.startswith("Choose accumulation 2: on 2 nodes bare.json trains 33% faster")  # 2 x 200.6 / 300.6


def test_a_study_of_measured_points_opens_with_its_error(study, tmp_path):
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s\n1,1,80\n")  # and the toy does 100
    results = study(topology=cluster(), nodes=1, measured="runs.csv", fit_to_measured=False)
    surprise, error, *_ = filter(None, results.summary.splitlines())
    assert "25% slower than this hardware should be" in surprise
    assert error.startswith("Against 1 measured run, throughput is off by a median of 25.0%")
    assert results.summary.count("Against") == 1 and "The 80% interval holds 0 of them" in results.summary
    assert list(results.figures[0].data[0].y) == pytest.approx([25])


def test_chances_count_a_tie_for_both():
    values = np.array([[1.0, 1.0, 2.0, 2.0], [1.005, 2.0, 1.0, 1.0], [3.0, 3.0, 3.0, 3.0]])
    assert Rule().wins(values.T[:, :, None]).mean(axis=0).tolist() == [0.5, 0.75, 0.0]


def test_without_prices_no_workload_is_sacrificed_to_the_mean():
    seconds = np.array([[1.0, 1.0, 1.5], [1.2, 1.2, 1.0]])  # the first is 50% off on one, the second 20% on two
    assert Rule().pick(seconds) == 1
    assert Rule(per_hour=np.ones((2, 3))).pick(seconds[:, [0, 1, 1]]) == 0
