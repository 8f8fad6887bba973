"""Trainer, TRL and DeepSpeed on fake tensors, unmodified, beside the same models by name."""

import json
import sys

import pytest

from tracers.recordings import JOBS, TRACERS, run
from traincast.workloads.load import load_workload

SCRIPT = JOBS / "hugging_face.py"
TOKENS = 4096
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 6}
CONFIGS = {
    "llama": {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256} | _HEADS,
    "gemma": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "sliding_window": 1024}
    | _HEADS,
    "experts": {"model_type": "qwen3_moe", "hidden_size": 2048, "num_experts": 64, "num_experts_per_tok": 8} | _HEADS,
}
SETTINGS = {
    "full": {},
    "checkpointed": {"state_precision": "bf16", "recompute": "full"},
    "lora": {"lora_rank": 16, "lora_targets": "all", "recompute": "full"},
}
JOBS_BY_NAME = [("full", "llama"), ("lora", "gemma"), ("checkpointed", "experts")]
LLAMA = 2 * 128256 * 2048 + 2048 + 6 * (2 * 2048 * (2048 + 512) + 3 * 2048 * 8192 + 2 * 2048)  # parameters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    jobs = [word for style, name in [*JOBS_BY_NAME, ("sft", "llama")] for word in (style, f"{name}.json", TOKENS)]
    run(sys.executable, SCRIPT, *jobs, cwd=folder)
    return folder


def predicted(traincast, workload, **settings):
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    machine = ["-t", "dgx-h100", "--nodes", 1, "--devices-per-node", 1]
    return json.loads(traincast("predict", workload, *machine, *flags, "--json").stdout)[0]


@pytest.mark.parametrize(("style", "name"), JOBS_BY_NAME)
def test_a_recording_and_the_same_model_by_name_agree(folder, traincast, style, name):
    recorded = predicted(traincast, folder / f"{style}-{name}")
    job = SETTINGS[style] | {"framework": "huggingface", "sequence": TOKENS, "batch": 1}
    named = predicted(traincast, folder / f"{name}.json", **job)
    assert recorded["memory_bytes"] == pytest.approx(named["memory_bytes"], rel=0.05)
    assert recorded["step_s"] == pytest.approx(named["step_s"], rel=0.1)
    assert recorded["tokens_per_s"] == pytest.approx(TOKENS / recorded["step_s"])


def test_a_checkpointed_layer_keeps_its_input_and_the_head_its_logits(folder):
    workload = load_workload(folder / "lora-gemma", device="h100")
    assert [block.activation_bytes for block in workload.blocks[2:-2]] == [2 * TOKENS * 2560] * 4  # others keep masks
    head, logits = workload.blocks[-1], TOKENS * 262208
    assert head.activation_bytes + head.working_bytes == pytest.approx(3 * 4 * logits, rel=0.01)  # three in fp32


def test_a_plan_from_a_recording_gives_the_time_for_some_tokens(folder, traincast):
    flags = ["-t", "dgx-h100", "--nodes", 1, "--global-batch", 8, "--tokens", "1e9"]
    assert "tokens takes about" in traincast("plan", folder / "full-llama", *flags).stdout


def test_trls_supervised_fine_tuning_is_recorded_with_its_defaults(folder):
    workload = load_workload(folder / "sft-llama", device="h100")
    assert (workload.model.parameters, workload.batch, workload.model.sequence) == (LLAMA, 8, 1024)  # it cuts texts
    assert any(op.name.startswith("triton::") for op in workload.ops)


def test_deepspeeds_zero_3_is_recorded_whole_and_without_its_exchanges(folder):
    ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 8}
    script = [sys.executable, SCRIPT, "zero3", "llama.json", TOKENS]
    run(*TRACERS, "trace", "--fake", "-o", folder / "zero3", "--", *script, cwd=folder, **ranks)
    workload, plain = (load_workload(folder / name, device="h100") for name in ("zero3", "full-llama"))
    assert dict(workload.defaults).items() >= {"accumulation": 2, "strategy": "fsdp", "zero_stage": 3}.items()
    assert (workload.gradient_bytes, workload.batch) == (2 * LLAMA, 1)
    assert workload.optimizer_bytes == pytest.approx(12 * LLAMA, rel=0.001)
    assert workload.model.flops == plain.model.flops
    assert not any("reduce_scatter" in note for note in workload.provenance.notes)
