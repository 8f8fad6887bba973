"""A job is resolved once and priced in one place, so every door gives one number."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import traincast
from traincast.cli.main import app
from traincast.config.resolve import WorkloadFacts, resolve
from traincast.config.settings import checked
from traincast.devices.catalogue import catalogue, load_device
from traincast.fitted import register
from traincast.workloads.load import load_workload

L8 = "predict llama-3-8b -t dgx-h100 --sequence 4096 --nodes 1 --global-batch 32"
SMALL = "llama:layers=4,hidden=1024,heads=8,kv_heads=8,ffn=4096,vocabulary=32000"


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def row_of(command):
    return json.loads(run(f"{command} --json"))[0]


def test_the_default_framework_does_not_follow_the_layout_and_the_heading_names_it():
    for tp in (1, 2):
        assert row_of(f"{L8} --tp {tp}")["step_s"] == row_of(f"{L8} --tp {tp} --set framework=megatron")["step_s"]
        assert "megatron" in run(f"{L8} --tp {tp}").splitlines()[0]
    assert "megatron" not in run(f"{L8} --set lora_rank=8").splitlines()[0]


def test_convolutions_use_tf32_from_ampere_on_and_plain_products_do_not():
    assert [load_workload("resnet50", device=gpu).precision for gpu in ("v100", "a100")] == ["fp32", "tf32"]
    assert load_workload("bert-base", device="a100").precision == "fp32"


def test_each_value_has_its_origin():
    facts = WorkloadFacts(checked({"framework": "megatron", "batch": 2}), has_shape=True)
    config = resolve(checked({"pp": 2, "virtual_stages": 2}), facts, 8)
    found = {key: (getattr(config, key), config.origins[key]) for key in ("pp", "batch", "zero_stage", "schedule")}
    assert found == {
        "pp": (2, "given"),
        "batch": (2, "workload"),
        "zero_stage": (1, "framework"),
        "schedule": ("interleaved", "assumed"),
    }


def test_a_fit_on_convolutions_leaves_a_language_model_as_it_was(data, tmp_path):
    run(f"device fit {data}/traces/kineto/vgg13-h100.json.gz -o {tmp_path}/h.yaml")
    fitted = row_of(f"{L8} --tp 2 --device {tmp_path}/h.yaml")["step_s"]
    assert fitted == pytest.approx(row_of(f"{L8} --tp 2")["step_s"], rel=0.01)


@pytest.mark.parametrize("model", ["llama-3-1b", "qwen-3-30b-a3b", "bert-base", "resnet50"])
@pytest.mark.parametrize("kind", ["conv", "matmul", "attention", "elementwise"])
def test_a_factor_of_one_changes_nothing(model, kind):
    gpu = catalogue()["h100"]
    fitted = replace(gpu, factors=(("bf16", kind, 1.0),))
    assert (
        load_workload(model, device=fitted, precision="bf16").ops
        == load_workload(model, device=gpu, precision="bf16").ops
    )


@given(
    st.sampled_from(["v100", "a100", "rtx-4090", "h100", "b200", "mi300x"]),
    st.sampled_from(["llama-3-1b", "gpt-350m", "mixtral-8x7b"]),
    st.floats(1.01, 4),
    st.booleans(),
)
def test_a_faster_gpu_is_never_slower(name, model, times, in_memory):
    gpu = catalogue()[name]
    keys = ["memory_bandwidth"] if in_memory else [f"{kind}_flops" for kind in ("fp32", "fp16", "bf16")] + ["power_w"]
    faster = replace(gpu, **{key: getattr(gpu, key) * times for key in keys if getattr(gpu, key)})
    assert load_workload(model, device=faster).compute_s <= load_workload(model, device=gpu).compute_s


def test_no_threshold_of_speed_stands_for_a_generation(tmp_path):
    steps = []
    for peak in (399, 401):
        (tmp_path / f"{peak}.yaml").write_text(f"extends: a100\nfp16: {peak} TFLOP/s\nbf16: {peak} TFLOP/s\n")
        steps.append(load_workload("llama-3-8b", device=load_device(f"{peak}.yaml", tmp_path)).compute_s)
    assert steps[0] > steps[1] > 0.99 * steps[0]


def test_efficiency_is_against_the_best_size_within_a_node():
    row = row_of("predict llama-2-13b -t mi300x --nodes 1 --sequence 2048 --set accumulation=4")
    assert 0.8 < row["efficiency"] <= 1


LAYOUTS = st.fixed_dictionaries(
    {
        "tp": st.sampled_from([1, 2]),
        "pp": st.sampled_from([1, 2]),
        "framework": st.sampled_from(["megatron", "megatron-bridge", "torchtitan", "deepspeed", "pytorch"]),
        "attention": st.sampled_from(["flash", "standard"]),
        "recompute": st.sampled_from(["none", "full"]),
        "year": st.sampled_from([2021, 2026]),
        "batch": st.sampled_from([1, 2]),
        "virtual_stages": st.just(1),
        "global_batch": st.just(64),
        "sequence": st.just(1024),
    }
)


@settings(max_examples=12)
@given(LAYOUTS)
def test_every_door_gives_a_split_transformer_one_step(tmp_path_factory, layout):
    folder = tmp_path_factory.mktemp("doors")
    sets = " ".join(f"--set {key}={value}" for key, value in layout.items())
    step_s = row_of(f"predict {SMALL} -t dgx-h100 --nodes 2 {sets}")["step_s"]
    assert traincast.predict(SMALL, "dgx-h100", 2, layout)["step_s"][0] == step_s
    assert (
        traincast.run({"workloads": SMALL, "topology": "dgx-h100", "nodes": 2, **layout}).table["step_s"][0] == step_s
    )

    shape = {"layers": 4, "hidden": 1024, "heads": 8, "ffn": 4096, "gated": "yes", "vocab": 32000}
    row = shape | layout | {"topology": "dgx-h100", "gpus": 16, "nodes": 2, "step_s": ""}
    Path(folder, "runs.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    run(f"extrapolate {folder}/runs.csv -o {folder}/out.csv")
    [filled] = csv.DictReader(Path(folder, "out.csv").read_text().splitlines())
    assert float(filled["predicted_step_s"]) == pytest.approx(step_s, rel=1e-5)

    # A run whose columns are honoured, and that took the expected time, leaves another job's step as it was.
    row = layout | {"nodes": 2, "gpus": 16, "step_s": step_s}
    Path(folder, "measured.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    other = f"predict {SMALL} -t dgx-h100 --nodes 2 --sequence 1024 --global-batch 64"
    assert row_of(f"{other} --measured {folder}/measured.csv")["step_s"] == pytest.approx(
        row_of(other)["step_s"], rel=0.05
    )


def test_every_fitted_constant_says_what_it_means_and_what_it_rests_on():
    rows = register()
    assert len({row["name"] for row in rows}) == len(rows)
    assert all(row["meaning"] and row["rests_on"] for row in rows)
