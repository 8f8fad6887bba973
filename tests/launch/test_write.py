"""Launch files: that they say what was timed, keep users' text as text, and lose nobody's edits."""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

import traincast
from launch.plans import case_of, launched, written
from traincast.cli.main import app
from traincast.errors import InputError, InputWarning
from traincast.launch.write.files import launch_of
from traincast.studies.plan.search import sample_s

SIZE = {"global_batch": 64, "sequence": 4096, "batch": 1}
FULL = {"recompute": "full"}
LAYOUTS = [
    ("llama-3-8b", {"tp": 2, "pp": 2, "virtual_stages": 4, "precision": "fp8", "tp_overlap": True}),
    ("llama-3-8b", {"pp": 4, "balance_stages": True, "recompute_share": 0.25, "shard_gpus": 2} | FULL),
    ("llama-3-8b", {"pp": 2, "virtual_stages": 17, "embedding_slots": True}),
    ("llama-3-8b", {"cp": 2, "zero_stage": 3, "shard_gpus": 8, "recompute": "selective"}),
    ("llama-3-8b", {"zero_stage": 2, "reduce_bits": 16}),
    ("gpt-7b", {"tp": 4, "offload": "optimizer", "precision": "fp16"}),
    ("mistral-7b", {"tp": 8, "strategy": "ddp"}),
    ("qwen-3-30b-a3b", {"ep": 8, "ep_dispatch": "deepep", "pp": 2}),
    ("deepseek-v3", {"ep": 2, "tp": 2, "pp": 4}),
    ("llama-3-8b", {"framework": "torchtitan", "tp": 2, "shard_gpus": 4, "loss": "plain"} | FULL),
    ("llama-3-8b", {"framework": "torchtitan", "pp": 2, "schedule": "zb-v", "zero_stage": 2, "balance_stages": True}),
    ("qwen-3-8b", {"framework": "torchtitan", "cp": 2, "cp_method": "all-to-all", "recompute_share": 0.5} | FULL),
    ("qwen-3-30b-a3b", {"framework": "torchtitan", "ep": 8, "ep_dispatch": "deepep", "cuda_graphs": False}),
    ("qwen-3-32b", {"framework": "deepspeed", "zero_stage": 3, "lora_rank": 16, "loss": "fused"} | FULL),
    ("llama-3-8b", {"framework": "deepspeed", "zero_stage": 2, "offload": "optimizer", "fused_kernels": True}),
    ("llama-3-8b", {"framework": "huggingface", "strategy": "fsdp", "zero_stage": 3, "shard_gpus": 8} | FULL),
    ("llama-3-1b", {"framework": "huggingface", "lora_rank": 8, "lora_targets": "attention", "compiled": True}),
]


def run(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return done.stdout


@pytest.mark.parametrize(("model", "keys"), LAYOUTS, ids=str)
def test_a_launch_is_read_back_as_the_job_that_was_timed(model, keys, tmp_path):
    case = case_of(model, "dgx-h100", 2, **{"framework": "megatron"} | SIZE | keys)
    assert not launch_of(case).differences
    (row,) = json.loads(run("predict", written(case, tmp_path) / "launch.sh", "-t", "dgx-h100", "--json"))
    assert (row["devices"], row["global_batch"]) == (16, 64)
    assert row["step_s"] == pytest.approx(64 * sample_s(case), rel=1e-6)


def test_llama_3s_own_pipeline_is_spelt_out(tmp_path):
    """126 layers in 128 slots: the embedding and the head each have a chunk to themselves."""
    case = case_of("llama-3-405b", "dgx-h100", 16, **SIZE, tp=8, pp=16, virtual_stages=8, embedding_slots=True)
    words, environment = launched(written(case, tmp_path))
    assert re.fullmatch(r"E(\|t\*1){126}\|,?L", words[words.index("--pipeline-model-parallel-layout") + 1])
    assert environment["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_what_a_launch_cannot_do_is_said():
    case = case_of("llama-3-8b", "dgx-h100", 2, **SIZE, pp=2, schedule="zb-v", compiled=True)
    rule, unwritten = launch_of(case).differences
    assert "megatron cannot run schedule zb-v" in rule
    assert "do not set compiled" in unwritten


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed"])
def test_a_users_text_stays_text(framework, tmp_path):
    name = "a'b\" $(touch gone) `touch gone`\ntouch gone #"
    (model := tmp_path / name).mkdir()
    shape = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024} | shape))
    folder = written(case_of(model, "dgx-h100", 1, **SIZE, framework=framework), tmp_path / "a $(touch gone) b")
    words, _ = launched(folder, MODEL=name, DATA_PATH=name, TOKENIZER=name)
    assert not list(tmp_path.rglob("gone"))
    if framework == "torchtitan":
        compile((folder / "recipe.py").read_text(), "recipe.py", "exec")
    else:
        assert name in words


def test_a_new_plan_keeps_edits_and_removes_what_is_stale(tmp_path):
    deepspeed, megatron = (
        case_of("llama-3-1b", "dgx-h100", 1, **SIZE, framework=one) for one in ("deepspeed", "megatron")
    )
    for _ in range(2):
        written(deepspeed, tmp_path)
    (settings := tmp_path / "ds_config.json").write_text(settings.read_text().replace('"stage": 3', '"stage": 2'))
    with pytest.raises(InputError, match="was edited"):
        written(deepspeed, tmp_path)
    (script := tmp_path / "launch.sh").write_text(script.read_text().replace("29500", "29501"))
    with pytest.warns(InputWarning, match="kept as"):
        written(megatron, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"launch.sh", "launch.earlier-1.sh", "ds_config.json"}


def test_the_api_gives_the_first_layout_in_each_frameworks_words():
    table = traincast.plan("llama-3-1b", "dgx-h100", 1, 8, sequence=1024, top=1, settings={"tp": 2})
    assert ["--tensor-model-parallel-size", "2"] in map(shlex.split, table.attrs["launch"]["Megatron-LM flags"])
    assert "config.parallelism.tensor_parallel_degree = 2" in table.attrs["launch"]["torchtitan settings"]
