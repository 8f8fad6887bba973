"""torchtitan's debug models on fake tensors, unmodified. `make test-torchtitan` runs this."""

import json
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tracers.recordings import TRACERS, run
from traincast.workloads.load import load_workload


@pytest.fixture
def record(tmp_path):
    """Its configurations look for a tokeniser and texts in the working folder. These are of 512 tokens each."""
    for part in ("tokenizer", "c4_test"):
        (assets := tmp_path / "tests/assets").joinpath(part).mkdir(parents=True)
    words = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(assets / "tokenizer/tokenizer.json"))
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (assets / "c4_test/data.json").write_text((json.dumps({"text": "a " * 510}) + "\n") * 2000)

    def recorded(model):
        train = [sys.executable, "-m", "torchtitan.train", "--module", model, "--config", f"{model}_debugmodel"]
        done = run(
            *TRACERS, "trace", "--fake", "-o", "run", "--", *train, cwd=tmp_path, RANK=0, LOCAL_RANK=0, WORLD_SIZE=8
        )
        return load_workload(tmp_path / "run", device="h100"), done.stdout + done.stderr

    return recorded


@pytest.mark.parametrize("model", ["llama3", "deepseek_v3"])
def test_a_debug_model_is_recorded_with_its_graph_its_attention_and_its_chunked_loss(record, model):
    workload, log = record(model)
    assert f"size: {workload.model.parameters:,} total parameters" in log
    assert (workload.batch, workload.model.sequence, dict(workload.defaults)["zero_stage"]) == (8, 2048, 3)
    assert workload.optimizer_bytes == pytest.approx(8 * workload.model.parameters, rel=0.001)
    attention = [op for op in workload.ops if op.kind == "attention"]
    assert len(attention) == 2 * sum(block.is_layer for block in workload.blocks) > 0  # none is recomputed
    # Of 16 x 16 blocks, each of four texts visits a triangle of side 4, or of 5 where it straddles them.
    assert all(4 * 10 <= 256 * op.shape.times <= 4 * 15 and not op.launch_s for op in attention)
