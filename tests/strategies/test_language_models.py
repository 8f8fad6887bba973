"""Transformers under each kind of parallelism: their bytes, memory, results and refusals."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import traincast
from traincast.cli.main import app
from traincast.engine.program import counted_tasks
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.shortfall import shortfall
from traincast.strategies.build import build_program, memory_of, stage_memories
from traincast.studies.sizes import requests_of
from traincast.workloads.workload_file import read_workload, save_workload

SMALL = "llama-3-8b:layers=8"
TOKENS, HIDDEN = 8192, 4096


def case_of(model, nodes=1, **values):
    return requests_of((model,), "dgx-h100", [nodes], Document(values, "test"))[0].case


def sent(job, stage=0):
    """Return the bytes of a stage's step, by axis and operation."""
    found = Counter()
    for task, count in counted_tasks(build_program(job, fold=False).classes[stage].streams):
        if task.transfer and task.transfer.phases:
            found[f"{task.serves} {task.transfer.operation}"] += count * task.transfer.bytes
    return found


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_each_axis_carries_the_bytes_of_a_real_run_on_gloo(tmp_path):
    pytest.importorskip("torch")
    script, loopback = Path(__file__).with_name("split_llama.py"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, script, tmp_path / "store"], capture_output=True, text=True, timeout=600, env=loopback
    )
    assert done.returncode == 0, done.stderr
    real = json.loads(done.stdout.splitlines()[-1])
    model = "llama:layers=4,hidden=64,heads=4,kv_heads=4,head_dim=16,ffn=128,vocabulary=256,sequence=32"
    same = {
        "framework": "torchtitan",
        "precision": "fp32",
        "devices_per_node": 4,
        "tp": 2,
        "batch": 2,
        "accumulation": 3,
    }
    assert sent(case_of(model, **same).job()) == pytest.approx(real["sharded"])
    assert sent(case_of(model, **same | {"tp": 1, "shard_gpus": 2}).job()) == pytest.approx(real["hybrid"])
    assert sent(case_of(model, pp=2, **same).job()) == pytest.approx(real["pipelined"])


def test_a_ring_passes_keys_and_values_and_in_backward_their_gradients():
    keys_and_values = TOKENS // 4 * 2 * 1024 * 2
    assert sent(case_of(SMALL, cp=4).job())["cp send-receive"] == 8 * (3 + 7) * keys_and_values


def test_all_to_all_context_parallelism_moves_queries_keys_values_and_outputs_each_way():
    expected = 8 * 2 * TOKENS // 4 * (4096 + 2 * 1024 + 4096) * 2
    assert sent(case_of(SMALL, cp=4, cp_method="all-to-all").job())["cp all-to-all"] == expected


def test_each_token_goes_to_its_experts_and_back_in_each_pass_and_deepep_sends_it_once_to_a_node():
    job = {"nodes": 2, "ep": 16, "sequence": 4096, "routing": "balanced"}
    plain = sent(case_of("qwen3-30b-a3b:layers=2", **job).job())["ep all-to-all"]
    assert plain == 2 * 4 * 4096 * 8 * 2048 * 2
    once = sent(case_of("qwen3-30b-a3b:layers=2", ep_dispatch="deepep", **job).job())["ep all-to-all"]
    assert once / plain == pytest.approx(2 * (1 - 0.5**8) / 8)


def test_uneven_routing_slows_the_step():
    even, uneven = (
        traincast.predict(
            "mixtral-8x7b:layers=2", "dgx-h100", 1, {"ep": 8, "routing": "balanced", "expert_imbalance": by}
        )["step_s"][0]
        for by in (1, 2)
    )
    assert 1.2 * even < uneven < 2 * even


@pytest.mark.parametrize(
    ("values", "per_element"),
    [  # Korthikanti et al. (arXiv:2205.05198), table 2, with a = 96, s = 2,048, h = 12,288 and t = 8
        ({"sequence_parallel": False}, 10 + 24 / 8 + 5 * 96 * 2048 / 12288 / 8),
        ({}, (34 + 5 * 96 * 2048 / 12288) / 8),
        ({"recompute": "selective"}, 34 / 8),
        ({"recompute": "full", "sequence_parallel": False}, 2),
    ],
)
def test_a_gpt_layer_saves_the_published_activations(values, per_element):
    case = case_of("gpt-175b", tp=8, batch=1, framework="megatron-legacy", attention="standard", **values)
    assert case.workload().blocks[1].activation_bytes == pytest.approx(2048 * 12288 * per_element, rel=0.01)


def test_the_first_stage_of_1f1b_holds_a_micro_batch_for_each_stage_and_gpipe_holds_all():
    def held(**values):
        job = case_of(SMALL, pp=4, accumulation=12, **values).job()
        head = job.workload.blocks[-1]
        return [
            (memory.activations + (memory.logits and memory.logits - head.working_bytes)) / chunk.activation_bytes
            for memory, chunk in zip(stage_memories(job), job.chunks, strict=True)
        ]

    assert held() == pytest.approx([4, 3, 2, 1])
    assert held(schedule="gpipe") == pytest.approx([12] * 4)


def test_uneven_stages_spare_those_with_the_embedding_and_the_head():
    def layers(count, **values):
        chunks = case_of(f"llama-3-8b:layers={count}", pp=4, **values).job().chunks
        assert (chunks[0].blocks[0].name, chunks[-1].blocks[-1].name) == ("embeddings", "head")
        return [sum(block.is_layer for block in chunk.blocks) for chunk in chunks]

    assert (layers(10), layers(11)) == ([2, 3, 3, 2], [3, 3, 3, 2])
    assert layers(6, embedding_slots=True) == [1, 2, 2, 1]


def test_balanced_stages_count_the_output_layer_at_its_cost():
    # The head has 2,048 x 131,072 weights and a layer 67 million, so it costs about four layers: 12 + 4 = 4 x 4.
    model = "llama:layers=12,hidden=2048,heads=16,kv_heads=16,ffn=8192,vocabulary=131072,sequence=1024"
    even, balanced = (case_of(model, pp=4, batch=8, balance_stages=flag).job() for flag in (False, True))
    assert [sum(block.is_layer for block in chunk.blocks) for chunk in balanced.chunks] == [4, 4, 4, 0]
    assert simulate(build_program(balanced)).step_s < 0.75 * simulate(build_program(even)).step_s


def test_frozen_weights_take_memory_and_are_gathered_but_not_reduced():
    job = case_of("llama-3-8b", lora_rank=8, framework="torchtitan").job()
    adapters = 32 * 8 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    assert job.workload.gradient_bytes == 4 * adapters
    assert memory_of(job).parameters == pytest.approx((2 * 8_030_261_248 + 4 * adapters) / 8)
    traffic = sent(job)
    assert traffic["dp all-gather"] == 2 * (2 * 8_030_261_248 + 2 * adapters) - 2 * 4096 * (128_256 + 1)  # the head
    assert traffic["dp reduce-scatter"] == 4 * adapters


def test_a_result_has_tokens_mfu_the_layout_and_memory_by_part():
    layout = ["--tp", 8, "--pp", 4, "--batch", 1, "--global-batch", 256, "--sequence", 8192]
    small, row = json.loads(command("predict", "llama-3-70b", "-t", "dgx-h100", "--nodes", "4,16", *layout, "--json"))
    assert [row[key] for key in ("tp", "pp", "cp", "ep", "dp", "parameters")] == [8, 4, 1, 1, 4, 70_553_706_496]
    assert row["tokens_per_s"] == pytest.approx(256 * 8192 / row["step_s"])
    per_token = 6 * (70_553_706_496 - 128_256 * 8192) + 6 * 80 * 8192 * 8192
    assert row["mfu"] == pytest.approx(row["tokens_per_s"] * per_token / (128 * 989e12), rel=0.005)
    assert sum(row["memory"].values()) == pytest.approx(row["memory_bytes"])
    assert sum(row["exposed_comm_by_axis"].values()) == pytest.approx(row["exposed_comm_s"])
    assert row["bubble_s"] == pytest.approx(3 / 64 * row["compute_s"], rel=0.2)
    assert small["efficiency"] == pytest.approx(1)
    assert row["efficiency"] == pytest.approx(small["step_s"] / (4 * row["step_s"]))


def test_a_slow_node_holds_the_whole_pipeline_up():
    layout = {"tp": 8, "pp": 2, "accumulation": 64}
    healthy, slow = (
        traincast.predict("llama-3-8b", "dgx-h100", 4, layout | more)["step_s"][0]
        for more in ({}, {"slow_nodes": [{"node": 3, "slowdown": 2}]})
    )
    assert 1.5 * healthy < slow < 2 * healthy


@pytest.mark.parametrize(
    ("model", "values", "rule"),
    [
        (SMALL, {"tp": 3}, "must divide the 32 attention heads"),
        (SMALL, {"tp": 4, "pp": 4}, "tp x cp x pp is 16, which must divide the 8 GPUs"),
        (SMALL, {"pp": 8, "virtual_stages": 2}, "more than the 8 layers"),
        (SMALL, {"pp": 2, "virtual_stages": 2, "accumulation": 5}, "must be a multiple of pp"),
        (SMALL, {"pp": 2, "virtual_stages": 2, "schedule": "gpipe"}, "gpipe has 1"),
        (SMALL, {"ep": 2}, "has no experts"),
        (SMALL, {"cp": 2, "sequence": 1001}, "must divide the sequence"),
        (SMALL, {"tp": 2, "batch": 3, "global_batch": 16}, "among 4 replicas in micro-batches of 3"),
        (SMALL, {"tp": 2, "strategy": "byteps"}, "need a whole model on each GPU"),
        ("mixtral-8x7b", {"ep": 3}, "must divide the 8 experts"),
        ("resnet50", {"tp": 2}, "config.json"),
        ("resnet50", {"pp": 2}, "supports only data parallelism"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_rule(model, values, rule):
    with pytest.raises(InputError, match=rule):
        build_program(case_of(model, **values).job())


def test_where_no_single_change_fits_several_are_named_that_do():
    case = case_of("llama-3-70b", device="a100", framework="torchtitan")
    assert "these together do: recompute full and 8 nodes (" in shortfall(case)
    lean = [case.changed(recompute="full", nodes=nodes) for nodes in (4, 8)]
    assert [case.fits(case.job()) for case in lean] == [False, True]


def test_what_does_not_fit_says_by_how_much_and_what_would():
    case = case_of("llama-3-70b", 8, framework="torchtitan")
    assert case.fits(case.job()) is False
    assert "too much. It would fit with recompute full" in shortfall(case)
    fitting = case.changed(recompute="full")
    assert fitting.fits(fitting.job())


def test_a_stored_workload_keeps_its_shapes():
    sample = read_workload(Path(__file__).parents[1] / "samples/workload-v3.json")
    assert {type(op.shape).__name__ for op in sample.ops} == {"Product", "FusedAttention", "NoneType"}


def test_a_split_model_is_saved_and_read_whole(tmp_path):
    sample = read_workload(Path(__file__).parents[1] / "samples/workload-v2.json")
    assert (sample.sharding.tp, [block.name for block in sample.blocks]) == (2, ["embeddings", "layers.0", "head"])
    save_workload(sample, tmp_path / "again.json")
    assert read_workload(tmp_path / "again.json") == sample
    assert traincast.predict(tmp_path / "again.json", "dgx-h100", 1)["dp"][0] == 4


def test_exports_carry_the_groups_and_the_two_ends_of_each_send(tmp_path):
    from traincast.traces.chakra_file import decode

    job = ["llama-3-8b:layers=2", "-t", "dgx-h100", "--nodes", 1, "--tp", 2, "--pp", 2, "--set", "accumulation=2"]
    command("export", *job, "-o", tmp_path)
    groups = json.loads((tmp_path / "groups.json").read_text())
    first, second = (decode(next(tmp_path.glob(f"*.{rank}.et")))[1] for rank in (1, 5))
    assert {tuple(groups[node.attributes["pg_name"]]) for node in first if "pg_name" in node.attributes} == {
        (0, 1),
        (1, 3),
    }

    def messages(nodes):
        keys = ("comm_src", "comm_dst", "comm_tag", "comm_size")
        return sorted(tuple(node.attributes[key] for key in keys) for node in nodes if node.operation == "send-receive")

    assert messages(first) == messages(second)
    assert [(one[0], one[1], one[3]) for one in messages(first)] == [(1, 5, TOKENS * HIDDEN)] * 2 + [
        (5, 1, TOKENS * HIDDEN)
    ] * 2
    assert all(
        node.attributes["tensor_size"] for node in first if not node.operation and not node.attributes["is_cpu_op"]
    )
    command("predict", *job, "--timeline", tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert {event["args"]["axis"] for event in events if "axis" in event.get("args", {})} == {"tp", "pp", "dp"}


def test_default_sizes_stop_where_the_global_batch_runs_out():
    words = ["predict", "llama-3-1b:layers=2", "-t", "dgx-h100", "--global-batch", "16", "--sequence", "512", "--json"]
    rows = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)
    assert [row["devices"] for row in rows] == [8, 16]
