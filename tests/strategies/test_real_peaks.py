"""The allocated peak, against the lifetimes of the tensors in transformers' own models."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import traincast
from traincast.strategies import sharded_memory


def llama(layers, hidden, ffn, vocabulary, *, tied=False, kind="llama"):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn, "vocab_size": vocabulary}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": hidden // 16}
    return {"model_type": kind, "tie_word_embeddings": tied, **sizes, **heads}


WIDE, TIED, FEW_WORDS = (
    llama(4, 4096, 14336, 128256),
    llama(4, 2048, 8192, 128256, tied=True),
    llama(6, 4096, 11008, 8000),
)
QWEN, SMALL = llama(4, 2048, 6144, 32000, kind="qwen3"), llama(4, 256, 768, 2048)
EXPERTS = llama(4, 2048, 6144, 8000, kind="qwen3_moe")
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
GEMMA = llama(4, 2048, 8192, 256000, tied=True, kind="gemma2")
BF16, FULL, LORA = {"state_precision": "bf16"}, {"recompute": "full"}, {"lora_rank": 16}
SHORT, TWICE = {"sequence": 256}, {"accumulation": 2}
FSDP = {"devices_per_node": 8, "strategy": "fsdp", "zero_stage": 3, "reduce_bits": 16}
# A script that wraps the layers and the root. Its model is transformers', which does not repeat keys.
BY_HAND = FSDP | {"framework": "pytorch", "attention": "flash-2", "reduce_each_pass": False}
DDP = {"devices_per_node": 2, "sequence": 128}
ZERO = {**DDP, "framework": "deepspeed"}

IN_A_LOOP = {
    "autocast": (FEW_WORDS, {}),
    "autocast, checkpointed, accumulating": (WIDE, FULL | TWICE),
    "bf16": (WIDE, BF16),
    "bf16, norms by head": (QWEN, BF16),
    "bf16, tied": (TIED, BF16),
    "bf16, tied, short": (TIED, BF16 | SHORT),
    "tied, short, accumulating": (TIED, SHORT | TWICE),
    "bf16, padded": (FEW_WORDS, BF16 | {"padding": 0.2}),
    "bf16, checkpointed, long": (FEW_WORDS, BF16 | FULL | {"batch": 16}),
    "half checkpointed": (FEW_WORDS, BF16 | FULL | {"recompute_share": 0.5, "batch": 8}),
    "eager attention": (FEW_WORDS, BF16 | {"attention": "standard"}),
    "eager attention, checkpointed": (FEW_WORDS, BF16 | FULL | {"attention": "standard", "batch": 4}),
    "experts": (EXPERTS, BF16),
    "experts, checkpointed": (EXPERTS, BF16 | FULL | {"batch": 8}),
    "gemma 2": (GEMMA, BF16 | {"attention": "standard", "sequence": 2048}),
    "gemma 3": (GEMMA | {"model_type": "gemma3_text", "vocab_size": 8000, "sliding_window": 1024}, BF16),
    "gpt-2": ({"model_type": "gpt2", "n_layer": 6, "attn_pdrop": 0}, BF16 | {"sequence": 1024, "batch": 8}),
    "chunked loss": (WIDE, BF16 | {"loss": "chunked", "batch": 8}),
    "foreach adamw": (FEW_WORDS, BF16 | FULL | {"fused_optimizer": False}),
    "adafactor": (WIDE, FULL | SHORT | {"optimizer": "adafactor"}),
    "adafactor, bf16": (WIDE, BF16 | FULL | SHORT | {"optimizer": "adafactor"}),
    "muon": (FEW_WORDS, FULL | SHORT | {"optimizer": "muon"}),
    "sgd": (FEW_WORDS, FULL | SHORT | {"optimizer": "sgd"}),
    "lora": (FEW_WORDS, LORA),
    "lora, bf16, attention": (FEW_WORDS, LORA | BF16 | {"lora_targets": "attention"}),
    "lora, checkpointed": (FEW_WORDS, LORA | FULL | {"batch": 4}),
    "fsdp": (WIDE, BY_HAND),
    "fsdp, checkpointed": (FEW_WORDS, BY_HAND | FULL),
    "fsdp, short, reduced in fp32": (WIDE, BY_HAND | FULL | SHORT | {"reduce_bits": 32}),
    "fsdp, short, few words": (FEW_WORDS, BY_HAND | FULL | SHORT),
    "fsdp, tied": (TIED, BY_HAND | FULL),
    "fsdp, tied, short": (TIED, BY_HAND | FULL | SHORT),
    "fsdp, not resharded": (FEW_WORDS, BY_HAND | {"zero_stage": 2}),
    "fsdp, accumulating": (FEW_WORDS, BY_HAND | FULL | TWICE),
    "fsdp, lora": (FEW_WORDS, BY_HAND | FULL | LORA | BF16),
}
WITH_TRAINER = {
    "ddp": (SMALL, DDP),
    "ddp, checkpointed, accumulating": (SMALL, DDP | FULL | TWICE),
    "ddp, lora": (SMALL, DDP | LORA),
    "trainer's fsdp": (SMALL, FSDP | DDP),
    "trainer's fsdp, accumulating": (SMALL, FSDP | DDP | FULL | TWICE),
    "zero-1": (SMALL, ZERO | {"zero_stage": 1}),
    "zero-2": (SMALL, ZERO | FULL | {"zero_stage": 2}),
    "zero-3": (SMALL, ZERO | TWICE | {"zero_stage": 3}),
}
USUAL = {"framework": "huggingface", "devices_per_node": 1, "batch": 2, "sequence": 4096, "fused_optimizer": True}
JOBS = {
    name: {"name": name, "config": config, "settings": USUAL | settings, "trainer": name in WITH_TRAINER}
    for name, (config, settings) in (IN_A_LOOP | WITH_TRAINER).items()
}


def real_peaks(names):
    script, jobs = Path(__file__).with_name("real_peaks.py"), json.dumps([JOBS[name] for name in names])
    done = subprocess.run([sys.executable, script], input=jobs, capture_output=True, text=True, timeout=900)
    peaks = {name: int(size) for size, name in re.findall(r"^peak (\d+) (.*)", done.stdout, re.MULTILINE)}
    assert peaks.keys() == set(names), done.stderr[-3000:]
    return peaks


def predicted(name, folder):
    (config := folder / "config.json").write_text(json.dumps(JOBS[name]["config"]))
    return traincast.predict(config, "dgx-h100", 1, JOBS[name]["settings"])["memory_bytes"][0]


@pytest.fixture(scope="module")
def peaks():
    return real_peaks(list(JOBS))


@pytest.mark.frameworks
@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_3_percent_of_the_real_frameworks(name, peaks, tmp_path, monkeypatch):
    monkeypatch.setattr(sharded_memory, "DEEPSPEED_BUCKET_ELEMENTS", SMALL["hidden_size"] ** 2)  # Trainer's "auto"
    assert predicted(name, tmp_path) == pytest.approx(peaks[name], rel=0.03)
