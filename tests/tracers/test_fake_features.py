"""Routers, Triton, FlexAttention, CUDA graphs and torch.compile on fake tensors."""

import json
import sys

import pytest

from tracers.recordings import JOBS, run
from traincast.workloads.load import load_workload

SCRIPT = JOBS / "gpu_features.py"
TOKENS, WIDTH = 2048, 256
MLP = 8 * WIDTH**2  # weights
ROWS = 4 * TOKENS * WIDTH  # the bytes of one activation


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    run(sys.executable, SCRIPT, folder := tmp_path_factory.mktemp("features"))
    return lambda style, **settings: load_workload(folder / style, device="h100", **settings)


def flops(workload, kind="matmul", phase=None):
    return sum(op.flops for op in workload.ops if op.kind == kind and phase in (None, op.phase))


def notes(workload):
    return " ".join(workload.provenance.notes)


@pytest.mark.parametrize(("style", "top_k"), [("best_expert", 1), ("two_experts", 2)])
def test_a_router_shares_tokens_evenly_and_says_so(recorded, style, top_k):
    workload = recorded(style)
    assert workload.gradient_bytes == 4 * (8 * MLP + 8 * (WIDTH + 1))
    assert flops(workload, phase="forward") == 2 * TOKENS * (top_k * MLP + 8 * WIDTH)
    assert {op.shape.m for op in workload.ops if op.phase == "forward" and op.shape} == {TOKENS, TOKENS * top_k // 8}
    assert "tokens are shared evenly" in notes(workload)


def test_a_stand_in_that_leaves_weights_idle_names_its_line(tmp_path):
    line = next(n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "# reads a value" in text)
    command = ["trace", "--fake", "-o", tmp_path, "--", sys.executable, SCRIPT, "-", "threshold"]
    message = run(sys.executable, "-m", "traincast", *command, status=2).stderr.splitlines()[-1]
    assert f"gpu_features.py:{line}: " in message
    assert f"{8 * MLP:,} trainable weights" in message
    assert not list(tmp_path.iterdir())


def test_weights_that_a_script_never_uses_are_noted(recorded):
    assert "110 trainable weights (from spare.weight) get no gradient" in notes(recorded("spare_weights"))


def test_a_triton_kernel_is_priced_by_its_arguments_bytes(recorded):
    [kernel] = [op for op in recorded("triton_loss").ops if op.name == "triton::row_squares"]
    assert kernel.bytes == ROWS + 4 * TOKENS
    assert kernel.seconds > kernel.bytes / 3.35e12


@pytest.mark.parametrize("style", ["flex", "flex_large"])
def test_flex_attention_is_priced_by_the_blocks_of_its_mask(recorded, style):
    blocks = 1 + 2 + 14 * 3  # a window of 256 reaches three blocks of 128
    forward = 4 * blocks * 128**2 * WIDTH
    assert flops(recorded(style), "attention", "forward") == pytest.approx(forward)
    assert flops(recorded(style), "attention", "backward") == pytest.approx(2.5 * forward)


def test_packed_attention_is_priced_by_its_documents(recorded):
    assert flops(recorded("packed"), "attention", "forward") == pytest.approx(4 * (512**2 + 1536**2) / 2 * WIDTH)


@pytest.mark.parametrize(("style", "defaults"), [("whole_graph", {}), ("graphed_passes", {"accumulation": 2})])
def test_a_cuda_graph_runs_what_it_captured_and_needs_no_launches(recorded, style, defaults):
    workload, eager = recorded(style), recorded("eager")
    assert (flops(workload), workload.batch, dict(workload.defaults)) == (flops(eager), TOKENS, defaults)
    assert workload.gradient_bytes == 4 * MLP
    assert workload.activation_bytes == pytest.approx(eager.activation_bytes, rel=0.01)
    assert not any(op.launch_s for op in workload.ops if op.phase != "optimizer")
    assert all(op.launch_s for op in eager.ops)


def test_compiled_layers_fuse_their_pointwise_work_and_save_less(recorded):
    eager, compiled = recorded("gated"), recorded("compiled")
    assert flops(compiled) == flops(eager)
    layer = compiled.blocks[2]
    forward = compiled.ops[slice(*layer.forward)]
    assert [op.kind == "matmul" for op in forward] == [False, True, True, False, True, False]
    assert forward[3].bytes == 3 * 4 * ROWS  # reads the gate and the up projection, and writes their product
    # Its output, the normed input, and three wide tensors; eagerly also the gate's activation.
    assert layer.activation_bytes == pytest.approx((2 + 3 * 4) * ROWS, rel=0.01)
    assert eager.blocks[2].activation_bytes == pytest.approx((2 + 4 * 4) * ROWS, rel=0.01)


def test_a_loss_in_chunks_is_one_pass_that_holds_one_chunks_logits(recorded):
    workload = recorded("chunked_loss")
    assert (workload.batch, workload.defaults, len(workload.blocks)) == (TOKENS, (), 5)
    head, logits = workload.blocks[-1], 4 * TOKENS // 4 * 8192
    assert 2.9 * logits < head.activation_bytes + head.working_bytes < 4 * logits


def test_the_default_adam_holds_a_copy_of_its_moments_in_the_update(recorded):
    assert recorded("eager").update_bytes == pytest.approx(4 * MLP, abs=64)


def test_the_script_finds_the_gpu_that_was_asked_for(tmp_path):
    command = ["trace", "--fake", "--device", "h100", "-o", tmp_path, "--", sys.executable, SCRIPT, "-", "card"]
    card = json.loads(run(sys.executable, "-m", "traincast", *command).stdout)
    assert (card["name"], card["major"], card["multi_processor_count"]) == ("NVIDIA H100", 9, 132)
    assert card["memory_clock_rate"] * card["memory_bus_width"] / 4e6 == pytest.approx(3350)
    assert card["clock_rate"] == pytest.approx(1.98e6, rel=0.01)  # its boost clock, in kHz
