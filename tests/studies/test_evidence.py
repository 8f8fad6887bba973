"""A measured run is judged before it is believed."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import traincast
from traincast import InputError
from traincast.cli.main import app

L8 = "llama-3-8b -t dgx-h100 --sequence 4096 --nodes 2 --global-batch 64 --measured runs.csv"
SERIES = "model,batch_per_gpu,precision,gpu,network,network_gbps,nodes,gpus,samples_per_s\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, table):
    Path("runs.csv").write_text(table)
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.mark.parametrize("command", ["predict", "plan"])
@pytest.mark.parametrize(("step_s", "slip"), [(0.24, "one micro-step, and a step has 8"), (0.8, "micro-step")])
def test_a_step_past_the_peak_is_refused_with_its_likely_slip(command, step_s, slip):
    # 32 x 4,096 tokens of 48 GFLOP, on 8 GPUs of 989 TFLOP/s, take 0.8 s.
    with pytest.raises(InputError, match=f"runs.csv:2: .* impossible: at h100's peak in bf16 .*{slip}"):
        run(f"{command} {L8}", f"nodes,gpus,tp,batch,global_batch,step_s\n1,8,2,1,32,{step_s}\n")


def test_a_step_past_the_wire_is_reported_and_left_out():
    # VGG16's 553 MB take over 4 s at 1 Gbit/s, and this row's step is 0.3 s.
    rows = "".join(f"vgg16,64,fp32,V100,ethernet,1,{row}\n" for row in ("1,1,220", "4,4,850", "8,8,"))
    done = run("extrapolate runs.csv", SERIES + rows)
    assert "runs.csv:3: a step of 301 ms is impossible: at the network's line rate" in done.stderr
    assert float(next(line for line in done.stdout.splitlines() if "ethernet" in line).split()[5]) < 8 * 64 / 4


def test_a_run_far_above_linear_scaling_is_questioned_and_not_carried_on():
    rows = "".join(f"resnet50,128,fp32,V100,ethernet,25,{row}\n" for row in ("1,8,2750", "2,16,9000", "8,64,"))
    out = run("extrapolate runs.csv -o out.csv", SERIES + rows).stdout
    assert "line 3 would mean 164% of linear scaling" in out
    assert float(Path("out.csv").read_text().splitlines()[-1].split(",")[9]) < 8 * 2750


def test_one_gpus_throughput_given_for_the_job_is_named_first():
    out = run("extrapolate runs.csv", SERIES + "resnet50,128,fp32,V100,ethernet,25,1,8,344\n").stdout
    assert "times as slow as this hardware should be" in out.splitlines()[0]
    assert "one GPU's throughput" in out.splitlines()[0]


SICK = "nodes,gpus,tp,batch,step_s\n2,16,2,1,4.6\n"


@pytest.mark.parametrize("command", ["predict", "plan"])
def test_an_answer_opens_with_a_sick_run(command):
    assert "times as slow as this hardware should be" in run(f"{command} {L8}", SICK).stdout.splitlines()[0]


def test_a_sick_run_names_no_bottleneck_and_a_healthy_one_is_not_remarked_on():
    [row] = json.loads(run(f"predict {L8} --tp 2 --json", SICK).stdout)
    assert (row["step_s"], row["bottleneck"]) == (pytest.approx(4.6, rel=0.01), "not known: slower than expected")
    assert "should be" not in run(f"predict {L8} --tp 2", SICK.replace("4.6", "2.0")).output


def test_an_experiment_opens_with_a_sick_run():
    Path("runs.csv").write_text("nodes,gpus,batch,samples_per_s\n1,8,64,900\n")
    study = {"workloads": "resnet50", "topology": "dgx1-v100", "sweep": {"nodes": [1, 2]}, "measured": "runs.csv"}
    assert "times as slow as this hardware should be" in traincast.run(study).summary.splitlines()[0]


def test_the_fastest_measured_layout_wins_a_plan_at_its_measured_time():
    table = "nodes,gpus,tp,batch,global_batch,step_s\n2,16,1,1,64,3.0\n2,16,2,1,64,2.6\n2,16,4,2,64,2.0\n"
    done = run(f"plan {L8} --json", table)
    best = json.loads(done.stdout)[0]
    assert (best["tp"], best["batch"], best["step_s"]) == (4, 2, pytest.approx(2.0, rel=0.01))
    assert "contradicts" not in done.stderr
