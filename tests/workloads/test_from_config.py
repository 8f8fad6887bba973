"""Models that no mapping covers, recorded on fake tensors from their configs by the ordinary commands."""

import json
import subprocess
import sys

import pytest

from traincast.errors import InputError
from traincast.workloads import from_config
from traincast.workloads.load import load_workload

T5 = {
    "model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "d_model": 256, "d_ff": 1024, "d_kv": 32,
    "num_layers": 2, "num_heads": 8, "vocab_size": 1000, "decoder_start_token_id": 0,
}  # fmt: skip
WHISPER = {"model_type": "whisper", "d_model": 384, "encoder_layers": 2, "decoder_layers": 2}
LLAVA = {
    "model_type": "llava",
    "text_config": {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    "vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 2},
}
EXPERTS = {
    "model_type": "phimoe", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1000,
}  # fmt: skip


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write(keys, name="model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(keys))
        return tmp_path / name

    return write


def parameters_in_transformers(keys, head):
    import torch
    import transformers

    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(**keys))
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("keys", "head"), [(WHISPER, "SpeechSeq2Seq"), (LLAVA, "ImageTextToText"), (EXPERTS, "CausalLM")], ids=range(3)
)
def test_a_recording_has_the_parameters_of_transformers_model(config, keys, head):
    workload = load_workload(config(keys), device="h100")
    assert workload.gradient_bytes // 4 + workload.frozen_parameters == parameters_in_transformers(keys, head)
    assert (keys is LLAVA) == any("not in time" in note for note in workload.provenance.notes)


@pytest.mark.frameworks
def test_predict_and_plan_share_one_recording_and_run_no_remote_code(config, tmp_path):
    folder = config(T5 | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForSeq2SeqLM": "own.Model"}})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    def run(command):
        words = [sys.executable, "-m", "traincast", command, folder, "-t", "dgx-h100", "--nodes", "1", "--json"]
        words += ["--sequence", "128", "--global-batch", "64"]
        return subprocess.run(words, capture_output=True, text=True, check=True, cwd=folder)

    assert "A sample is 128 tokens" in run("predict").stderr
    (kept,) = (tmp_path / "cache").rglob("fake.traincast.json")
    written = kept.stat().st_mtime_ns
    assert json.loads(run("plan").stdout)
    assert [file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob(kept.name)] == [written]
    assert not (tmp_path / "ran").exists()

    workload = load_workload(folder, device="h100", sequence=128, batch=1)
    attention = (2 + 2 * 2) * 4 * 256**2  # the encoder's layers attend once, and the decoder's twice
    weights = attention + 4 * 2 * 256 * 1024 + 1000 * 256
    products = sum(op.flops for op in workload.ops if op.kind == "matmul")
    assert products == pytest.approx(3 * 2 * 128 * weights, rel=0.1)  # the scores may be plain products too
    with pytest.raises(InputError, match=r'tp changes .* its model_type is "t5"'):
        load_workload(folder, sequence=128, tp=2)


@pytest.mark.frameworks
def test_a_model_that_only_its_own_code_builds_is_refused(config):
    with pytest.raises(InputError, match=r'does not know "tomorrow", and a model\'s own code is never run'):
        load_workload(config({"model_type": "tomorrow", "auto_map": {"AutoConfig": "own.Config"}}))


def test_without_transformers_the_message_gives_the_command_to_run(config, monkeypatch):
    monkeypatch.setattr(from_config, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"""model_type is "t5".* -m pip install 'traincast\[trace\]'$"""):
        load_workload(config(T5))


def test_too_many_layers_are_refused_before_anything_is_built(config, monkeypatch):
    monkeypatch.setattr(from_config, "find_spec", lambda name: True)
    with pytest.raises(InputError, match="more than 1,024 layers"):
        load_workload(config(T5 | {"num_layers": 10**9}))
