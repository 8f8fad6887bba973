import json

import pandas as pd
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

import traincast
from traincast.cli.main import app
from traincast.cli.run import default_folder
from traincast.errors import InputError
from traincast.workloads.load import load_workload
from traincast.workloads.workload_file import save_workload


def nic_link(gbit):
    return {"name": f"{gbit}g", "transport": "rdma", "bandwidth": f"{gbit} Gbit/s", "latency": 0, "efficiency": 1}


def plain(gbit=8, **node):
    return {"node": {"devices": 1, **node}, "network": {"shape": "switch", "link": nic_link(gbit)}}


def test_the_answer_names_the_largest_cluster_and_the_slowest_good_network(study):
    # The ring sends 2 (N - 1) / N x 100 MB after 100 ms of compute, and copies take 0.6 ms. 80% allows 24.4 ms of it:
    # at 52 Gbit/s that is 23.1 ms on 4 nodes and 26.9 on 8. On 16 nodes, 200 Gbit/s gives 108.1 ms, against 102.5.
    links = [nic_link(gbit) for gbit in (8, 52, 200, 400, 800)]
    results = study(topology=plain(), library="ideal", sweep={"nodes": [1, 2, 4, 8, 16], "network.link": links})
    assert (
        "up to 16 nodes (the most tried) with 200g, 400g or 800g; up to 4 nodes with 52g; on 1 node only with 8g"
        in results.summary
    )
    assert (
        "toy.json needs 200g. For speed, choose 400g, the most modest network that comes within 5%" in results.summary
    )


def test_the_efficiency_floor_can_be_set(study):
    results = study(topology=plain(52), library="ideal", min_efficiency="85%", sweep={"nodes": [1, 2, 4]})
    assert "Keeps 85% efficiency up to 2 nodes" in results.summary  # 100 / 116.0, and 100 / 123.7


def test_exposed_communication_is_the_wire_time_when_nothing_overlaps(study):
    row = study(topology=plain(), library="ideal", nodes=4).table.iloc[0]
    assert (row["exposed_comm_s"], row["hidden_comm_s"]) == pytest.approx((0.15, 0), abs=1e-9)
    assert row["busiest_link_utilisation"] == pytest.approx(0.15 / row["step_s"])
    assert row["bottleneck"] == "communication: NIC bandwidth"


@pytest.mark.parametrize("algorithm", ["auto", "ring", "tree"])
def test_faster_ethernet_behind_the_same_tcp_stack_is_no_slower(algorithm):
    settings = {"node.nics": 1, "algorithm": algorithm}
    slow, fast = (
        traincast.predict("resnet50", "dgx1-v100", [8, 32, 64], settings | {"network.link": link})["step_s"]
        for link in ("ethernet-25g", "ethernet-100g")
    )
    assert (fast <= slow * (1 + 1e-9)).all()


@pytest.mark.parametrize("stated", [{}, {"node.tcp_bandwidth": "8 Gbit/s"}])
def test_where_the_stack_limits_even_10_gbit_faster_links_are_no_slower(stated):
    """Unless it is stated, the hosts of a faster link are taken to have a faster stack."""
    steps = [
        traincast.predict(
            "inception3", "dgx1-v100", [64], {"node.nics": 1, "network.link": f"ethernet-{gbit}g"} | stated
        )
        for gbit in (10, 25, 100)
    ]
    assert all("TCP stack" in one["bottleneck"][0] for one in (steps if stated else steps[:1]))
    assert steps[0]["step_s"][0] >= steps[1]["step_s"][0] >= steps[2]["step_s"][0]


def test_strong_scaling_divides_the_batch(study):
    table = study(workloads="resnet50", topology="dgx-a100", global_batch=512, sweep={"nodes": [1, 2, 3]}).table
    alone_s = traincast.predict("resnet50", "dgx-a100", 1, {"devices_per_node": 1, "batch": 512})["step_s"][0]
    assert table["batch"].tolist()[:2] == [64, 32]
    assert table["efficiency"][1] == pytest.approx(alone_s / (16 * table["step_s"][1]))
    assert "512 samples cannot be divided among 24" in table["error"][2]


def test_epochs_and_rent_follow_from_the_step(study):
    row = study(topology=plain(price_per_hour=3.6), nodes=1, epoch_samples=1000, epochs=30).table.iloc[0]
    assert (row["epoch_s"], row["train_s"], row["train_cost"]) == pytest.approx((10, 300, 0.30))


def test_a_rented_network_is_never_free(study):
    free = study(topology=plain(price_per_hour=1), nodes=2, sweep={"network.link": [nic_link(8), nic_link(80)]})
    assert free.table["cost_per_hour"].isna().all()
    assert "Give each link a price_per_hour" in free.summary
    priced = [nic_link(8) | {"price_per_hour": 0}, nic_link(80) | {"price_per_hour": 0.5}]
    table = study(topology=plain(price_per_hour=1), nodes=2, sweep={"network.link": priced}).table
    assert table["cost_per_hour"].tolist() == [2, 3]


def test_bought_cost_counts_nics_ports_cables_and_power(study):
    link = nic_link(100) | {"nic_price": 800, "port_price": 400, "cable_price": 100}
    topology = {
        "node": {"devices": 1},
        "network": {"shape": "leaf-spine", "nodes_per_leaf": 4, "link": link},
        "purchase": {"node_price": 10_000, "node_watts": 1000, "port_watts": 10, "price_per_kwh": 0.2, "years": 1},
    }
    table = study(topology=topology, pricing="buy", nodes=8, sweep={"network.oversubscription": [1, 4]}).table
    expected = [
        (8 * 10_800 + (8 + 2 * up) * 400 + (8 + up) * 100) / 8760 + (8000 + (16 + 2 * up) * 10) / 1000 * 0.2
        for up in (8, 2)  # uplinks of both leaves
    ]
    assert table["cost_per_hour"].tolist() == pytest.approx(expected)


def test_what_does_not_fit_is_marked_and_never_recommended(study):
    results = study(workloads="gpt-7b", topology="dgx-a100", nodes=4, sweep={"strategy": ["ddp", "fsdp"]})
    assert results.table["fits"].tolist() == [False, True]  # 6.7e9 x 16 bytes is over any A100
    assert "ddp does not fit" in results.summary and results.summary.startswith("Choose fsdp")


def test_the_cookbooks_worked_example(study, tmp_path):
    rows = "".join(f"1,{gpus},10,{10 * gpus / ms * 1e3}\n" for gpus, ms in ((1, 913.44), (2, 1029.24), (4, 1065.12)))
    (tmp_path / "runs.csv").write_text("nodes,gpus,batch_per_gpu,samples_per_s\n" + rows)
    table = study(topology="dgx1-v100", nodes=1, measured="runs.csv", fit_to_measured=False).table
    assert table["basis"].tolist() == ["projected", "measured", "measured", "measured"]
    assert (100 * table["efficiency"][1:]).round(1).tolist() == [100, 88.7, 85.8]


def test_measured_points_move_the_prediction_and_narrow_it(study, tmp_path, traincast):
    (tmp_path / "runs.csv").write_text("Nodes;GPUs;Samples/s\n1;1;300\n1;8;2300\n")
    keys = {"workloads": "resnet50", "topology": "dgx1-v100", "nodes": 2}
    before, after = study(**keys).table.iloc[0], study(**keys, measured="runs.csv").table.iloc[0]
    assert after["samples_per_s"] == pytest.approx(2 * 2300, rel=0.06)
    assert after["high_step_s"] / after["low_step_s"] < 0.8 * before["high_step_s"] / before["low_step_s"]
    asked = traincast(
        "predict", "resnet50", "-t", "dgx1-v100", "--nodes", 2, "--measured", tmp_path / "runs.csv", "--json"
    )
    assert json.loads(asked.stdout)[0]["samples_per_s"] == pytest.approx(after["samples_per_s"])


def test_dlbs_logs_appear_as_measured_rows(study, data):
    logs = [str(data / "dlbs" / name) for name in ("resnet50_16.log", "alexnet_owt_16.log")]
    table = study(workloads="resnet50", topology="dgx1-p100", nodes=1, measured=logs, fit_to_measured=False).table
    assert table[table["basis"] == "measured"]["samples_per_s"].tolist() == pytest.approx([166.1], rel=1e-3)


def test_results_record_what_repeats_them(study, tmp_path):
    study(tmp_path / "out", topology=plain() | {"seed": 7}, nodes=2)
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert (record["version"], record["topologies"][0]["seed"], record["experiment"]["nodes"]) == (1, 7, 2)
    assert list(record["inputs"]) == [str(tmp_path / "toy.json")]
    events = json.loads((tmp_path / "out/timeline.json").read_text())["traceEvents"]
    end_us = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert end_us / 1e6 == pytest.approx(pd.read_csv(tmp_path / "out/results.csv")["step_s"][0])


def test_an_unrelated_file_is_not_overwritten(study, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="not an earlier output"):
        study(tmp_path, topology=plain(), nodes=1)
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"nodes": list(range(1, 1001)), "batch": list(range(1, 1001))}}, "pass the limit of 200,000"),
        ({"nodes": 2**20 + 1}, "nodes"),
        ({"nodes": 2, "sweep": {"nodes": [1]}}, "swept and also set"),
        ({"sweep": {"stratgy": ["ddp"]}}, r'study.yaml:\d+: stratgy: unknown key; did you mean "strategy"'),
        ({"sweep": {"network.link": ["roce-100g", "rocé"]}}, r"study.yaml:\d+: network.link: unknown link"),
        ({"workloads": "nothing.json"}, r"study.yaml:1: workloads.0: .*no such file"),
    ],
)
def test_a_faulty_experiment_is_refused_before_any_work(study, keys, message):
    with pytest.raises(InputError, match=message):
        study(**{"topology": "dgx-a100"} | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bucket_size": 25}, 'would be bytes; write "25 MiB"'),
        ({"link": "roce-100g"}, 'did you mean "network.link"'),
        ({"nodes": [1, 2]}, "takes one value; .* sweep"),
        ({"min_efficiency": 80}, 'write "80%"'),
        ({"sweep": {"workloads": ["vgg16"]}}, "cannot be swept"),
        ({"topology": "~no-such-user/lab.yaml"}, "no such file"),
    ],
)
def test_a_common_slip_is_told_its_remedy(study, keys, message):
    with pytest.raises(InputError, match=message):
        study(**{"topology": "dgx-a100"} | keys)


def test_a_setting_that_no_strategy_reads_is_warned_of(study):
    keys = {"topology": plain(), "nodes": 2, "zero_stage": 2}
    assert "zero_stage has no effect with ddp" in study(**keys, sweep=None).summary
    assert "no effect" not in study(**keys, sweep={"strategy": ["ddp", "fsdp"]}).summary
    with pytest.warns(UserWarning, match="servers has no effect"):
        traincast.predict("alexnet", "aws-p3", pd.Series([1]).iloc[0], {"servers": 2})


@pytest.mark.parametrize("devices", [["v100", "v001"], ["v001", "v100"]])
def test_one_bad_swept_value_fails_alone_wherever_it_stands(study, devices):
    table = study(topology=plain(), nodes=1, sweep={"device": devices}).table
    assert table[table["error"].notna()]["device"].tolist() == ["v001"]


def test_a_measured_batch_is_read_or_refused_but_never_ignored(study, tmp_path):
    keys = {"topology": plain(), "nodes": 1, "batch": 10, "measured": "runs.csv", "fit_to_measured": False}
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s,Global batch\n2,2,100,40\n")
    assert study(**keys).table.iloc[-1][["batch", "step_s"]].tolist() == [20, 0.4]
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s,Batch size\n2,2,100,40\n")
    with pytest.raises(InputError, match="batch_size: rename this column"):
        study(**keys)


def test_measurements_that_are_dropped_or_not_explained_are_warned_of(study, tmp_path):
    keys = {"workloads": "resnet50", "topology": "dgx1-v100", "nodes": 2, "measured": "runs.csv"}
    head = "model,nodes,gpus,samples_per_s\n"
    (tmp_path / "runs.csv").write_text(head + "resnet50,1,1,380\nresnet50,1,8,360\nresnet5O,2,16,340\n")  # per GPU
    summary = study(**keys).summary
    assert all(words in summary for words in ("one GPU's throughput", "times as slow", "1 measured run of resnet5O")), (
        summary
    )
    (tmp_path / "runs.csv").write_text(head + "resnet50,1,1,380\nresnet50,1,8,2900\n")
    assert "was measured at" not in study(**keys).summary


def test_a_chart_shows_only_the_runs_of_its_own_settings(study, tmp_path):
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s,batch_per_gpu\n1,1,101,10\n1,1,102,20\n")
    sweep = {"network.link": [nic_link(8), nic_link(80)], "batch": [10, 20]}
    figures = study(topology=plain(), nodes=1, sweep=sweep, measured="runs.csv", fit_to_measured=False).figures
    shown = [list(trace.y) for figure in figures for trace in figure.data if trace.name == "measured"]
    assert shown[::2] == [[101], [102]]


def test_a_timeline_replaces_only_a_timeline(tmp_path):
    target = tmp_path / "train.py"
    asked = [
        "predict",
        "alexnet",
        "-t",
        "aws-p3",
        "--nodes",
        "1,2",
        "--set",
        "global_batch=512",
        "--timeline",
        str(target),
    ]
    for _ in range(2):
        assert "global batch 512" in CliRunner().invoke(app, asked, catch_exceptions=False).output
    target.write_text("mine")
    with pytest.raises(InputError, match="not an earlier output"):
        CliRunner().invoke(app, asked, catch_exceptions=False)
    assert target.read_text() == "mine"


def test_two_studies_from_init_keep_their_own_results():
    folders = [default_folder(name).as_posix() for name in ("a/experiment.yaml", "b", "c/wide.yaml", "experiment.yaml")]
    assert folders == ["out/a", "out/b", "out/wide", "out/experiment"]


def test_a_batch_that_the_trace_does_not_state_is_never_varied(study, tmp_path):
    path = tmp_path / "bare.json"
    save_workload(replace(load_workload(str(tmp_path / "toy.json")), batch=None), path)
    with pytest.raises(InputError, match="cannot be varied"):
        traincast.predict(path, "dgx1-v100", [1, 2], {"global_batch": 64})
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s,batch_per_gpu\n1,1,100,20\n")
    with pytest.raises(InputError, match="cannot be varied"):
        study(workloads="bare.json", topology=plain(), nodes=1, batch=10, measured="runs.csv")
    assert "set batch to get samples/s" in study(workloads="bare.json", topology=plain(), nodes=1).summary
