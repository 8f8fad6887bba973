"""Offloading, the frameworks' own traffic, experts and power limits."""

from collections import Counter

import pytest

import traincast
from traincast.engine.program import counted_tasks
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.shortfall import shortfall
from traincast.strategies.build import build_program, host_memory_of, memory_of
from traincast.studies.sizes import requests_of

PARAMETERS = 8_030_261_248
TUNING = {"framework": "deepspeed", "recompute": "full", "sequence": 2048}
MOE = "qwen-3-30b-a3b:layers=4"


def case_of(model, topology="dgx-h100", nodes=1, **values):
    return requests_of((model,), topology, [nodes], Document(values, "test"))[0].case


def step_s(*where, **values):
    return simulate(build_program(case_of(*where, **values).job())).step_s


def sent(*where, **values):
    """Return the first stage's bytes in a step, by operation."""
    found = Counter()
    for task, count in counted_tasks(build_program(case_of(*where, **values).job()).classes[0].streams):
        if task.transfer and task.transfer.phases:
            found[task.transfer.operation] += count * task.transfer.bytes
    return found


def test_hybrid_sharding_reduces_between_replicas_once_a_step():
    traffic = sent("llama-3-8b", "dgx-h100", 2, framework="torchtitan", shard_gpus=8, accumulation=4, sequence=512)
    assert traffic["reduce-scatter"] == pytest.approx(4 * 4 * PARAMETERS)
    assert traffic["all-reduce"] == pytest.approx(4 * PARAMETERS / 8)


@pytest.mark.parametrize("job", [{"framework": "huggingface"}, {"framework": "torchtitan"}, {"framework": "megatron"}])
def test_reduce_bits_set_the_width_of_gradients_on_the_wire(job):
    for bits in (16, 32):
        traffic = sent("llama-3-8b", reduce_bits=bits, sequence=512, **job)
        assert traffic["all-reduce"] + traffic["reduce-scatter"] == pytest.approx(PARAMETERS * bits / 8)


def test_megatron_overlaps_only_an_interleaved_pipelines_sends():
    assert not case_of("llama-3-8b", pp=2).config.pp_overlap
    assert case_of("llama-3-8b", pp=2, virtual_stages=2).config.pp_overlap


def test_an_offloaded_optimiser_leaves_the_gpu_and_fills_the_host():
    kept, moved = (case_of("llama-3-8b", zero_stage=2, offload=what, **TUNING).job() for what in ("none", "optimizer"))
    assert memory_of(kept).optimizer == pytest.approx(12 * PARAMETERS / 8)
    assert memory_of(moved).optimizer == 0
    assert (host_memory_of(kept), host_memory_of(moved)) == (0, pytest.approx(16 * PARAMETERS))  # as DeepSpeed counts


def test_offloaded_weights_cross_pcie_for_each_pass_and_gradients_go_back():
    job = {"devices_per_node": 1, "accumulation": 3, "offload": "parameters", **TUNING}
    traffic = sent("llama-3-8b", "rtx-4090-server", **job)
    assert traffic == pytest.approx({"copy from host": 3 * 2 * 2 * PARAMETERS, "copy to host": 3 * 2 * PARAMETERS})
    slow = step_s("llama-3-8b", "rtx-4090-server", **job, **{"node.link": {"kind": "pcie", "bandwidth": "1 GB/s"}})
    assert slow > traffic["copy from host"] / 1e9


def test_copies_to_the_host_share_pcie_with_collectives():
    def times(topology):
        return [step_s("llama-3-8b", topology, offload=what, lora_rank=8, **TUNING) for what in ("none", "parameters")]

    alone, shared = times("rtx-4090-server")  # the gathers already fill the links
    assert shared > 1.03 * alone


def test_offloaded_activations_leave_two_layers_on_the_gpu():
    job = {"framework": "torchtitan", "recompute": "full", "sequence": 8192, "loss": "chunked"}
    moved = case_of("llama-3-8b", offload="activations", **job).job()
    layer_input = 8192 * 4096 * 2
    assert memory_of(moved).activations <= 2 * layer_input
    assert host_memory_of(moved) == 8 * 32 * layer_input


def test_a_host_with_too_little_memory_does_not_fit():
    job = {"offload": "parameters", **TUNING}
    small = case_of("llama-3-8b", "rtx-4090-server", **job, **{"node.host_memory": "64 GiB"})
    assert small.fits(small.job()) is False
    assert "of each host" in shortfall(small)
    (row,) = traincast.predict("llama-3-8b", "rtx-4090-server", 1, job).to_dict("records")
    assert row["fits"] and row["host_memory_bytes"] == pytest.approx(20 * PARAMETERS)


def test_offloading_is_refused_under_parameter_servers():
    with pytest.raises(InputError, match="offload: needs GPUs"):
        step_s("resnet50", "aws-p3", 2, strategy="parameter-server", offload="optimizer")


def test_a_power_limit_slows_a_gpu_and_one_above_its_rating_does_not():
    job = {"devices_per_node": 1, "lora_rank": 8, "sequence": 2048}
    for model, own in (("llama-3-1b", job), ("resnet50", {"devices_per_node": 1})):
        usual, above, held = (step_s(model, "rtx-4090-server", power_limit_w=watts, **own) for watts in (450, 600, 225))
        assert usual == above and 1.03 * usual < held < 2 * usual
    with pytest.raises(InputError, match="rated at 450 W"):
        step_s("llama-3-1b", "rtx-4090-server", power_limit_w=4.5)


def test_finer_fp8_scales_cost_time():
    tensor, row = (step_s("llama-3-8b:layers=4", precision="fp8", fp8_scaling=kind) for kind in ("tensor", "row"))
    assert tensor < row < 1.2 * tensor


def test_the_all_gather_dispatcher_sends_every_token_to_every_gpu():
    traffic = sent(MOE, ep=8, ep_dispatch="all-gather", sequence=4096, strategy="ddp")
    assert traffic["all-gather"] == traffic["reduce-scatter"] == 4 * 2 * 8 * 4096 * 2048 * 2


def test_overlapped_exchanges_send_the_same_bytes_in_less_time():
    job = {"ep": 16, "sequence": 4096, "batch": 4}
    assert sent(MOE, "dgx-h100", 2, ep_overlap=True, **job) == pytest.approx(sent(MOE, "dgx-h100", 2, **job))
    assert step_s(MOE, "dgx-h100", 2, ep_overlap=True, **job) < 0.9 * step_s(MOE, "dgx-h100", 2, **job)


def test_real_routing_and_a_loop_over_experts_each_cost_time():
    job = {"ep": 8, "sequence": 4096, "batch": 4}
    assert step_s(MOE, routing="real", **job) > 1.05 * step_s(MOE, routing="balanced", **job)
    old, new = (step_s(MOE, framework="huggingface", year=year, sequence=2048) for year in (2025, 2026))
    assert old > 2 * new


def test_deepseek_sends_a_token_to_at_most_four_nodes():
    job = {"ep": 64, "routing": "balanced", "sequence": 4096}
    copies = [
        sent("deepseek-v3:layers=4", "dgx-h100", 8, ep_dispatch=kind, **job)["all-to-all"] / (4 * 4096 * 7168 * 2)
        for kind in ("all-to-all", "deepep")
    ]
    assert copies == pytest.approx([8, 4 * (1 - 0.75**8)])


@pytest.mark.parametrize(
    "name", ["rtx-4090-server", "rtx-5090-server", "l40s-server", "a6000-server", "rtx-pro-6000-server", "gb10"]
)
def test_a_small_model_is_fine_tuned_on_each_everyday_machine(name):
    case = case_of("llama-3-1b", name, lora_rank=8, sequence=1024)
    assert case.fits(case.job())


def test_lora_on_a_geforce_card_is_as_fast_as_torchtune_published():
    """pytorch/torchtune@bd2a0fc7c314, README.md: 3,083 tokens/s."""
    job = {"lora_rank": 8, "batch": 2, "sequence": 2048, "compiled": True, "recompute": "full", "devices_per_node": 1}
    assert 2 * 2048 / step_s("llama-3-8b", "rtx-4090-server", **job) == pytest.approx(3083, rel=0.2)


def test_a_real_routers_imbalance_averages_out_over_the_layers_that_a_gpu_holds():
    """A stated imbalance holds in every layer; a router's busiest GPU differs from layer to layer."""
    job = {"nodes": 4, "ep": 32, "batch": 1, "sequence": 4096}
    even, real, doubled = (
        memory_of(case_of("qwen-3-30b-a3b", **job, **routing).job()).activations
        for routing in ({"routing": "balanced"}, {"routing": "real"}, {"expert_imbalance": 2})
    )
    assert even < real < (even + doubled) / 2
