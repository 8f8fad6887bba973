"""Each collective's kind, count and bytes, against small real runs of Trainer on gloo.

DeepSpeed's ZeRO-3 gathers tensor by tensor and reduces by buckets, where a layer is simulated as one message, so only
its bytes are compared. Messages of a few numbers, such as a gradient's norm, are not simulated.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from traincast.engine.program import counted_tasks
from traincast.files.document import Document
from traincast.strategies import fsdp_units
from traincast.strategies.build import build_program
from traincast.studies.sizes import requests_of

pytestmark = pytest.mark.frameworks

CONFIG = {
    "model_type": "llama", "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024, "max_position_embeddings": 16,
}  # fmt: skip
FEW_NUMBERS = 4096  # bytes
REUSED = 500_000  # elements: of this model's million, DeepSpeed then keeps the head and about a layer


def deepspeed(stage, **options):
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    return {"deepspeed": config | {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage, **options}}}


SHARDS_ALL = {"stage3_param_persistence_threshold": 1000}  # the default keeps every tensor of so small a model whole
FSDP, ZERO = {"framework": "huggingface", "strategy": "fsdp"}, {"framework": "deepspeed"}
# By name: Trainer's arguments, and the same job's settings.
CASES = {
    "ddp": ({"ddp_bucket_cap_mb": 1}, {"framework": "huggingface", "bucket_size": "1 MiB"}),
    "fsdp": ({"fsdp": True}, FSDP),
    "fsdp-kept": ({"fsdp": True, "fsdp_config": {"reshard_after_forward": False}}, FSDP | {"zero_stage": 2}),
    "zero-1": (deepspeed(1), ZERO | {"zero_stage": 1}),
    "zero-2": (deepspeed(2), ZERO | {"zero_stage": 2}),
    "zero-3": (deepspeed(3, **SHARDS_ALL), ZERO),
    "zero-3-large": (
        deepspeed(3, **SHARDS_ALL, stage3_max_reuse_distance=REUSED, stage3_prefetch_bucket_size=0),
        ZERO | {"batch": 2},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for library in ("transformers", "accelerate", "deepspeed"):
        pytest.importorskip(library)
    folder = tmp_path_factory.mktemp("trainers")
    cases = {
        name: {"ranks": 2, "arguments": {"gradient_accumulation_steps": 2, **one}} for name, (one, _) in CASES.items()
    }
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("gloo_trainers.py")
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True, timeout=900)
    assert all((folder / f"{name}.json").exists() for name in CASES), done.stderr[-4000:]
    return folder


def totals(messages):
    """Return the number of messages, and their bytes, by kind."""
    counts, sizes = Counter(), Counter()
    for kind, size, count in messages:
        if size > FEW_NUMBERS:
            counts[kind] += count
            sizes[kind] += count * size
    return counts, sizes


@pytest.mark.parametrize("name", CASES)
def test_a_step_sends_what_the_real_trainer_sends(folder, name, monkeypatch):
    if name == "zero-3-large":
        monkeypatch.setattr(fsdp_units, "REUSE_ELEMENTS", REUSED)
    settings = {"devices_per_node": 2, "batch": 1, "accumulation": 2, "precision": "bf16", **CASES[name][1]}
    job = requests_of((str(folder / "config.json"),), "dgx-h100", [1], Document(settings, name))[0].case.job()
    tasks = counted_tasks(build_program(job, fold=False, shorten=False).classes[0].streams)
    counts, sizes = totals((task.transfer.operation, task.transfer.bytes, n) for task, n in tasks if task.transfer)
    real_counts, real_sizes = totals((*one, 1) for one in json.loads((folder / f"{name}.json").read_text()))
    assert sizes == pytest.approx(real_sizes, rel=0.03)
    assert counts == real_counts or name.startswith("zero-3")
