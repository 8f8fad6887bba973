"""The strategy, options and groups of real four-rank jobs on gloo, and that the tracer does them no harm."""

import signal
import sys

import pytest

from tracers.recordings import JOBS, TRACERS, read, run
from traces.simulated import job_of, simulated
from traincast.strategies.build import memory_of, stage_memories

MATRIX = 4 * 32 * 32  # the model has three layers of two such weights, and one more as its head
ALL = [0, 1, 2, 3]
SHARDED = {"strategy": "fsdp", "zero_stage": 3, "shard_ranks": 4}
REPLICATED = {"strategy": "ddp", "zero_stage": None, "shard_ranks": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    assert "tracing failed" not in run(sys.executable, JOBS / "parallel.py", folder).stderr
    return folder


def axes(recording):
    return {group["axis"]: group["ranks"] for group in recording.facts["groups"] if group["axis"]}


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("ddp", REPLICATED | {"bucket_bytes": 2**32, "find_unused_parameters": True, "accumulation": 3}),
        ("replicated", REPLICATED | {"wrapper": "replicate", "accumulation": 2, "synced_passes": 2}),
        ("zero_redundancy", SHARDED | {"zero_stage": 1, "wrapper": "zero-redundancy"}),
        (
            "fsdp2_mixed",
            SHARDED | {"param_dtype": "bfloat16", "reduce_dtype": "float32", "precision": "bf16", "synced_passes": 2},
        ),
        ("fsdp2_kept", SHARDED | {"zero_stage": 2, "reshard_after_forward": False, "accumulation": 2}),
        ("fsdp1", SHARDED | {"wrapper": "fsdp1", "reshard_after_forward": True}),
        ("fsdp1_unsharded", REPLICATED | {"wrapper": "fsdp1"}),
        ("one_loader", {"batch": 8}),
    ],
)
def test_the_strategy_is_recorded_with_its_options_and_the_whole_models_sizes(folder, style, expected):
    recording = read(folder / style)
    recording.assert_has(**{"model": "Net", "synced_passes": 1, "complete": True} | expected)
    assert recording.gradient_bytes == 7 * MATRIX
    assert recording.facts["optimizer_bytes"] == pytest.approx(2 * 7 * MATRIX, abs=7 * 4)  # Adam's step counters
    assert [block["name"] for block in recording.facts["blocks"]][1:-1] == ["layers.0", "layers.1", "layers.2"]
    assert axes(recording)["dp"] == ALL


def test_hybrid_sharding_and_frozen_weights_are_recorded(folder):
    recording = read(folder / "fsdp2_hybrid_frozen")
    recording.assert_has(shard_ranks=2, frozen_bytes=3 * MATRIX)
    assert recording.gradient_bytes == 4 * MATRIX
    assert (axes(recording)["dp_shard"], axes(recording)["dp_replicate"]) == ([0, 1], [0, 2])
    sizes = [(block["parameter_bytes"], block["frozen_bytes"]) for block in recording.facts["blocks"]]
    assert sizes == [(0, 0), *[(MATRIX, MATRIX)] * 3, (MATRIX, 0)]


def test_a_tensor_parallel_rank_holds_its_part_of_the_weights(folder):
    recording = read(folder / "tensor_parallel")
    assert (axes(recording)["tp"], axes(recording)["dp"]) == ([0, 1], [0, 2])
    assert recording.gradient_bytes == (6 / 2 + 1) * MATRIX


def test_a_pipelines_stages_know_their_group_and_micro_batches(folder):
    for rank in ALL:
        recording = read(folder / "pipeline", rank)
        assert axes(recording)["pp"] == ALL
        recording.assert_has(accumulation=4, batch=8)


def test_stop_ends_all_ranks_at_one_step_though_one_recorded_later(folder):
    [step] = {(folder / f"delayed.{rank}").read_text() for rank in ALL}
    assert int(step) in (11, 12)  # rank 0 primes the profiler in step 9, and profiles steps 10 and 11
    assert all(read(folder / "delayed", rank).facts["complete"] for rank in ALL)


def test_stop_ends_no_rank_if_one_recording_was_cut_short(folder):
    assert {(folder / f"interrupted.{rank}").read_text() for rank in ALL} == {"None"}


def test_a_rank_that_waits_in_a_collective_dies_of_sigterm(tmp_path):
    done = run(*TRACERS, "trace", "-o", tmp_path / "out", "--", sys.executable, JOBS / "stalled_peer.py", tmp_path)
    assert int(done.stdout.split()[-1]) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("ddp", {"all-reduce": 7}),
        ("replicated", {"all-reduce": 2 * 7}),
        ("zero_redundancy", {"all-reduce": 7, "broadcast": 7}),
        ("fsdp1", {"all-gather": 7 + 6, "reduce-scatter": 7}),  # the root, which holds the head, stays gathered
        ("fsdp1_unsharded", {"all-reduce": 7}),
        ("fsdp2_mixed", {"all-gather": 2 * (7 + 6) / 2, "reduce-scatter": 2 * 7}),
        ("fsdp2_kept", {"all-gather": 2 * 7, "reduce-scatter": 7}),
        ("fsdp2_hybrid_frozen", {"all-gather": 7 + 6, "reduce-scatter": 4, "all-reduce": 4 / 2}),
        ("tensor_parallel", {"all-gather": 4 + 3, "reduce-scatter": 4, "all-reduce": 5 * 8 / 32}),
    ],
)
def test_the_simulated_job_sends_what_the_real_one_did(folder, style, expected):
    sent, notes = simulated(folder / style, 4)
    # Besides, find_unused_parameters sends a flag for each parameter.
    assert sent == pytest.approx({operation: count * MATRIX for operation, count in expected.items()}, abs=100)
    assert "At the traced size" not in notes


@pytest.mark.parametrize(("style", "replicas"), [("fsdp2_mixed", 8), ("tensor_parallel", 4), ("pipeline", 2)])
def test_more_ranks_are_more_replicas_of_the_traced_layout(folder, style, replicas):
    passes = 2 if style == "fsdp2_mixed" else 1
    assert job_of(folder / style, 8).samples == 8 * passes * replicas
    assert "At the traced size" not in simulated(folder / style, 8)[1]


def test_frozen_weights_take_memory_and_are_gathered_by_any_strategy(folder):
    assert memory_of(job_of(folder / "fsdp2_hybrid_frozen", 4, strategy="ddp")).parameters == 7 * MATRIX
    assert memory_of(job_of(folder / "fsdp2_hybrid_frozen", 4)).parameters == 7 * MATRIX / 2


def test_a_recording_is_cut_into_pipeline_stages_by_its_blocks(folder):
    job = job_of(folder / "ddp", 3, pp=3)
    assert [memory.parameters for memory in stage_memories(job)] == [2 * MATRIX, 2 * MATRIX, 3 * MATRIX]
    assert [len(chunk.own(job.workload.gradients)) for chunk in job.chunks] == [2, 2, 3]
    sent, notes = simulated(folder / "ddp", 3, pp=3, accumulation=3)
    assert sent["send-receive"] == 3 * 2 * 2 * (8 * 32 * 4)  # three micro-batches cross two cuts, there and back
    assert "find_unused_parameters" in notes
