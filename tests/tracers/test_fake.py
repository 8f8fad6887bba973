"""`trace --fake` and `FakeTracer`: scripts written for CUDA, recorded with no GPU, and what is predicted from them."""

import json
import sys

import pytest

from tracers.recordings import JOBS, TRACERS, run
from traincast.errors import InputError
from traincast.workloads.load import load_workload
from traincast.workloads.workload import lone_step_seconds
from traincast.workloads.workload_file import read_workload, save_workload
from traincast_tracers.__main__ import main

SCRIPT = JOBS / "for_cuda.py"
SMALL_LLAMA = 2 * 2000 * 256 + 256 + 4 * (4 * 256**2 + 3 * 256 * 688 + 2 * 256)  # parameters
LLAMA_2_7B = 6_738_415_616


def fake(style, folder, **options):
    return run(*TRACERS, "trace", "--fake", "-o", folder / "out", "--", sys.executable, SCRIPT, style, **options)


def flops(workload):
    return sum(op.flops or 0 for op in workload.ops)


def memory(workload):
    return workload.weight_bytes + workload.gradient_bytes + workload.optimizer_bytes + workload.activation_bytes


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake")
    done = run(sys.executable, JOBS / "fake_blocks.py", folder, cwd=folder)
    (folder / "stdout").write_text(done.stdout)
    return folder


def test_a_cuda_script_is_recorded_and_its_checkpoints_are_left_alone(tmp_path):
    work = tmp_path / "work"
    (work / "old").mkdir(parents=True)
    names = {"model.pt", "replaced.pt", "model.safetensors", "model.pickle", "old/model.pt"}
    for name in names:
        (work / name).write_text("real")
    done = fake("plain", tmp_path, cwd=work)
    assert "loss 1.00" in done.stderr
    assert {str(path.relative_to(work)) for path in work.rglob("*")} == names | {"old"}
    assert {(work / name).read_text() for name in names} == {"real"}

    workload = load_workload(tmp_path / "out", device="h100")
    assert (workload.provenance.basis, workload.precision, workload.batch) == ("projected", "fp16", 4)
    assert dict(workload.defaults) == {"accumulation": 2}
    assert len(workload.blocks) == 1 + 6 + 1
    tokens, matrices = 4 * 512, 6 * 12 * 4096**2 + 4096 * 1000
    assert flops(workload) == 6 * tokens * matrices + 6 * 3.5 * 4 * tokens * 512 * 4096  # flash backward: 2.5 forwards
    assert "torch.compile" in " ".join(workload.provenance.notes)
    assert "1 allreduce" in " ".join(workload.provenance.notes)


def test_a_vit_with_a_data_loader_is_recorded(tmp_path):
    fake("vision", tmp_path)
    workload = load_workload(tmp_path / "out", device="a100")
    assert (workload.batch, workload.image_size, workload.precision) == (8, 224, "bf16")
    assert workload.gradient_bytes == workload.optimizer_bytes == 4 * 86_567_656  # as torchvision's table has it
    forward = sum(op.flops for op in workload.ops if op.phase == "forward")
    assert forward == pytest.approx(8 * 2 * 17.56e9, rel=0.01)  # likewise, in multiply-adds
    assert sum(block.is_layer for block in workload.blocks) == 12


def test_a_shape_that_depends_on_data_names_its_line(tmp_path):
    line = next(n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "# depends on values" in text)
    [message] = fake("routed", tmp_path, status=2).stderr.splitlines()
    assert f"for_cuda.py:{line}: " in message
    assert "FakeTracer" in message
    assert not list((tmp_path / "out").iterdir())


def test_seven_billion_parameters_take_under_two_gib_and_count_as_the_named_models_do(recorded):
    assert int((recorded / "stdout").read_text().partition("peak ")[2].split()[0]) < 2 * 2**20
    workload = load_workload(recorded / "seven_billion", device="h100")
    named = load_workload("llama-2-7b", device="h100", batch=1, sequence=4096, framework="pytorch")
    assert workload.gradient_bytes == 4 * LLAMA_2_7B
    assert flops(workload) == pytest.approx(flops(named), rel=0.01)


def test_autocasts_copies_of_the_weights_do_not_grow_with_the_batch(recorded):
    one, two = (load_workload(recorded / "seven_billion", device="h100", batch=batch) for batch in (1, 2))
    copies = 2 * (LLAMA_2_7B - 32000 * 4096)  # all but the embedding
    assert 2 * one.activation_bytes - two.activation_bytes == pytest.approx(copies, rel=0.01)
    assert sum(block.activation_bytes for block in two.blocks) == pytest.approx(two.activation_bytes)
    assert flops(two) == pytest.approx(2 * flops(one))


def test_a_recorded_transformer_is_pipelined_by_its_blocks_but_not_split_by_tensor(recorded, traincast):
    command = ["predict", recorded / "seven_billion", "-t", "dgx-h100", "--nodes", 1]
    row = json.loads(traincast(*command, "--pp", 4, "--json").stdout)
    row = row[0] if isinstance(row, list) else row
    assert (row["basis"], row["pp"], row["dp"]) == ("projected", 4, 2)
    assert 0.1 < row["bubble_s"] / row["step_s"] < 0.25  # 3 of 16 + 3 turns, with 16 micro-batches
    with pytest.raises(InputError, match=r"config\.json"):
        load_workload(recorded / "seven_billion", tp=2)


def test_trainer_lora_lightning_and_fsdp_are_recorded(recorded):
    trainer, lora, lightning, sharded = (
        load_workload(recorded / name, device="a100") for name in ("trainer", "lora", "lightning", "sharded")
    )
    assert (trainer.gradient_bytes, trainer.batch, trainer.precision) == (4 * SMALL_LLAMA, 4, "bf16")
    assert dict(trainer.defaults) == {"accumulation": 2}
    assert (lora.frozen_bytes, lora.gradient_bytes) == (2 * SMALL_LLAMA, 4 * 4 * 2 * 2 * 8 * 256)
    assert [block.frozen_bytes > 0 for block in lora.blocks] == [True] * 6
    assert lora.activation_bytes < trainer.activation_bytes / 4  # its layers are recomputed
    assert (lightning.batch, lightning.precision) == (8, "fp16")
    assert lightning.gradient_bytes == 4 * (17 * 2048 + 2049 * 4)
    assert (dict(sharded.defaults)["zero_stage"], sharded.gradient_bytes) == (3, 4 * 4 * 2048**2)
    assert sharded.optimizer_bytes == pytest.approx(2 * sharded.gradient_bytes, abs=16)
    assert not [path for path in recorded.rglob("*") if path.suffix in (".ckpt", ".safetensors", ".pt")]


@pytest.mark.parametrize("model", ["llama", "resnet50"])
def test_flops_and_memory_are_those_of_a_real_recording(recorded, model, tmp_path):
    workload, real = load_workload(recorded / model, device="a100"), load_workload(recorded / f"real-{model}")
    assert flops(workload) == pytest.approx(flops(real), rel=0.05)
    assert memory(workload) == pytest.approx(memory(real), rel=0.05)
    assert workload.activation_bytes == pytest.approx(real.activation_bytes, rel=0.05)
    save_workload(workload, tmp_path / "saved.json")
    assert read_workload(tmp_path / "saved.json").blocks == workload.blocks != ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"version": 3}, "version 3"),
        (lambda data: data | {"pass_ends": [10**6]}, "do not match"),
        (lambda data: data | {"operations": [{}]}, "damaged"),
        (lambda d: d | {"facts": d["facts"] | {"groups": [{"name": "1", "ranks": [0, 1], "axis": "tp"}]}}, "by tp"),
    ],
)
def test_a_recording_that_cannot_be_used_is_refused(recorded, tmp_path, change, message):
    data = json.loads((recorded / "lightning/fake.traincast.json").read_text())
    (tmp_path / "fake.traincast.json").write_text(json.dumps(change(data)))
    with pytest.raises(InputError, match=message):
        load_workload(tmp_path)


def test_a_real_trace_is_not_replaced_by_a_fake_one(tmp_path, capsys):
    (tmp_path / "rank0.traincast.json").write_text("real")
    assert main(["trace", "--fake", "-o", str(tmp_path), "--", "no-such-command"]) == 2
    assert "holds a real trace" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "batch", "image_size"), [("llama", 2, None), ("llama", 512, None), ("resnet50", 64, 224)]
)
def test_the_step_is_that_of_the_same_model_by_name(recorded, model, batch, image_size, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 2000} | sizes))
    options = {"device": "a100", "batch": batch, "precision": "tf32"}
    workload = load_workload(recorded / model, image_size=image_size, **options)
    if model == "llama":
        named = load_workload(tmp_path / "config.json", sequence=128, framework="pytorch", **options)
    else:
        named = load_workload(model, **options)
    assert lone_step_seconds(workload) == pytest.approx(lone_step_seconds(named), rel=0.1)


def test_a_step_that_waits_for_the_host_says_that_it_is_uncertain(recorded):
    for batch, noted in ((2, True), (512, False)):
        notes = load_workload(recorded / "llama", device="a100", batch=batch).provenance.notes
        assert any("waits for the host" in note for note in notes) == noted
