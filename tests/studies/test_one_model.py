"""Every command holds the same model of the cluster."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from typer.testing import CliRunner

import traincast
from traincast.cli.main import app
from traincast.config.settings import Settings
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import simulate
from traincast.files.document import Document
from traincast.network.load import load_topology
from traincast.predict.prediction import predict
from traincast.predict.request import predict_row
from traincast.runs.series import extrapolate
from traincast.runs.table_runs import read_runs
from traincast.runs.validation import trials
from traincast.strategies.build import build_program, place
from traincast.studies.sizes import requests_of
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Input

QUESTIONS = st.fixed_dictionaries(
    {
        "workload": st.sampled_from(["resnet50", "vgg16", "bert-base"]),
        "topology": st.sampled_from(["aws-p3", "dgx-a100", "pcie-server"]),
        "nodes": st.sampled_from([1, 2, 5, 32]),
        "devices_per_node": st.sampled_from([1, 4]),
        "batch": st.sampled_from([8, 32]),
        "precision": st.sampled_from(["fp32", "fp16"]),
        "strategy": st.sampled_from(["ddp", "horovod", "fsdp", "parameter-server"]),
        "accumulation": st.sampled_from([1, 3]),
        "network.link": st.sampled_from(["ethernet-10g", "roce-100g"]),
    }
)
FIGURES = ("samples_per_s", "low_samples_per_s", "high_samples_per_s")


def figures_of(row):
    return [row[name] for name in FIGURES]


@settings(max_examples=12)
@given(QUESTIONS)
def test_the_same_question_through_every_door_gets_one_answer(tmp_path_factory, question):
    folder, keys = tmp_path_factory.mktemp("doors"), dict(question)
    workload, topology, nodes = keys.pop("workload"), keys.pop("topology"), keys.pop("nodes")
    expected = pytest.approx(figures_of(traincast.predict(workload, topology, nodes, keys).iloc[0]), rel=1e-9)

    flags = [flag for key, value in keys.items() for flag in ("--set", f"{key}={value}")]
    done = CliRunner().invoke(app, ["predict", workload, "-t", topology, "--nodes", str(nodes), "--json", *flags])
    assert figures_of(json.JSONDecoder().raw_decode(done.stdout)[0][0]) == expected

    (folder / "a.yaml").write_text(json.dumps({"workloads": workload, "topology": topology, "nodes": nodes} | keys))
    assert figures_of(traincast.run(folder / "a.yaml").table.iloc[0]) == expected

    cells = question | {"gpus": nodes * keys["devices_per_node"], "samples_per_s": ""}
    (folder / "a.csv").write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n")
    (estimate,) = extrapolate(read_runs(folder / "a.csv").rows)
    assert [estimate.samples_per_s, estimate.low, estimate.high] == expected


def test_measured_runs_give_one_answer_through_extrapolate_predict_and_validate(tmp_path):
    header = "topology,model,batch_per_gpu,gpu,precision,network,nodes,gpus,samples_per_s\n"
    runs = [f"aws-p3,resnet50,64,v100,fp32,ethernet-25g,{run}\n" for run in ("1,1,380", "1,8,2850", "2,16,5200")]
    large = "aws-p3,resnet50,64,v100,fp32,ethernet-25g,64,512,"
    for name, last in {"runs": "", "asked": large, "known": f"{large}99999"}.items():
        (tmp_path / f"{name}.csv").write_text("".join([header, *runs, last]))
    (request,) = requests_of(("resnet50",), "aws-p3", [64], Document({"batch": 64}, ""), [tmp_path / "runs.csv"])
    expected = pytest.approx(figures_of(predict_row(request)[1]), rel=1e-9)
    estimate = extrapolate(read_runs(tmp_path / "asked.csv").rows)[-1]
    (trial,) = trials(read_runs(tmp_path / "known.csv").rows, "two-nodes")
    assert [estimate.samples_per_s, estimate.low, estimate.high] == expected
    assert list(trial.rates) == expected


def test_a_calibrated_tcp_rate_is_kept_at_the_size_that_was_measured():
    calibration = {"source": "a log", "measured": ["network"], "error": 0.03, "nodes": 1024}
    keys = {"node.tcp_bandwidth": "1 GB/s", "network.link": "ethernet-100g", "calibration": calibration}
    keys |= {"network.link.latency": 0, "overlap": False, "algorithm": "ring", "bucket_size": "1 GB", "batch": 1}
    row = traincast.predict("gpt-1.3b", "pcie-server", 1024, keys | {"devices_per_node": 1}).iloc[0]
    assert row["exposed_comm_s"] == pytest.approx(2 * 4 * row["parameters"] / 1e9, rel=0.05)


def test_a_loader_that_takes_no_time_changes_nothing():
    workload = load_workload("resnet50", device="a100")
    loaded = structs.replace(workload, input=Input(batch_s=1e-6, prefetch=2))
    bare, fed = (predict(place(one, Settings(), load_topology("dgx-a100"), 128)) for one in (workload, loaded))
    assert fed.efficiency == pytest.approx(bare.efficiency, rel=1e-3)


def test_horovods_cycle_and_fusion_copy_are_not_scaled_with_compute_or_latency():
    def step_s(scales, **keys):
        job = place(load_workload("vgg16"), Settings(strategy="horovod", overlap=False, **keys), dgx, 1)
        return simulate(build_program(job), scales).step_s

    dgx, slow = load_topology("dgx-a100"), ScaleFactors(compute=4)
    assert step_s(slow, cycle_time="100 ms") - step_s(slow, cycle_time=0) == pytest.approx(0.05)  # half a cycle
    fused, alone = (
        step_s(ScaleFactors(latency=2), fusion_threshold=size) - step_s(ScaleFactors(), fusion_threshold=size)
        for size in ("1 GB", 0)
    )
    assert fused < alone / 10  # one all-reduce's latency, against that of 32


def test_more_servers_never_slow_a_job():
    keys = {"strategy": "byteps", "network.link": "roce-25g", "node.nics": 1, "server_placement": "dedicated"}
    steps = [traincast.predict("vgg16", "dgx1-v100", 4, keys | {"servers": n})["step_s"][0] for n in (4, 16, 128)]
    assert steps == pytest.approx([steps[0]] * 3, rel=0.01)
