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


def test_twice_linear_scaling_at_one_global_batch_is_not_carried_on():
    done = run(f"predict {L8} --tp 2 --json", "nodes,gpus,tp,batch,step_s\n1,8,2,1,4.0\n2,16,2,1,1.0\n")
    assert "on 16 devices (tp 2) is" in done.stderr
    assert "200% of linear scaling from 8 to 16 GPUs" in done.stderr
    assert json.loads(done.stdout)[0]["step_s"] > 4.0 / 2


def test_a_row_that_states_no_sequence_may_have_had_a_short_one():
    # At 128 tokens this is 25% of the peak, and at GPT-3's 2,048 four times the peak.
    table = "layers,hidden,heads,gpu,nodes,gpus,global_batch,step_s,sequence\n24,1024,16,A100,1,8,256,0.13,{}\n"
    assert "impossible" not in run("extrapolate runs.csv", table.format("")).output
    with pytest.raises(InputError, match="impossible"):
        run("extrapolate runs.csv", table.format(2048))


@pytest.mark.parametrize("rate", [9_000, 30_000])
def test_a_run_on_small_images_is_told_to_state_their_size(rate):
    rows = f"resnet50,512,fp32,V100,ethernet,25,1,1,{rate}\nresnet50,512,fp32,V100,ethernet,25,1,8,\n"
    assert "smaller than 224 pixels, give image_size" in run("extrapolate runs.csv", SERIES + rows).output
    stated = run("extrapolate runs.csv", SERIES.replace("\n", ",image_size\n") + rows.replace("\n", ",32\n")).output
    assert "impossible" not in stated
    assert "give image_size" not in stated


def test_a_trace_without_shapes_is_bounded_by_its_own_kernels(data):
    # Its step is about 100 ms on this very GPU.
    command = f"predict {data}/traces/kineto/resnet50-ddp-1xv100.json.gz -t dgx1-v100 --batch 32 --measured runs.csv"
    with pytest.raises(InputError, match="impossible: at 10 times the speed of its traced kernels"):
        run(command, "nodes,gpus,step_s\n1,8,0.002\n")
    assert run(command, "nodes,gpus,step_s\n1,8,0.04\n").exit_code == 0


def test_a_vits_sequence_must_agree_with_its_image_size():
    settings = {"image_size": 384, "sequence": (384 // 16) ** 2 + 1}
    assert len(traincast.predict("vit-base", "dgx-a100", 1, settings)) == 1
    with pytest.raises(InputError, match="an image_size of 384 makes it 577"):
        traincast.predict("vit-base", "dgx-a100", 1, settings | {"sequence": 100})


def test_an_experiment_that_only_shows_its_runs_opens_with_a_sick_one_too():
    Path("runs.csv").write_text("nodes,gpus,batch,samples_per_s\n1,8,64,900\n")
    study = {"workloads": "resnet50", "topology": "dgx1-v100", "nodes": 1, "measured": "runs.csv"}
    opening = traincast.run(study | {"fit_to_measured": False}).summary.splitlines()[0]
    assert "times as slow as this hardware should be" in opening
    assert "carry that on" not in opening
