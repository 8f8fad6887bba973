"""Whether everyday jobs fit, what would make them fit, and the settings that change their operations."""

from pathlib import Path

import pytest
from msgspec.structs import replace

import traincast
from traincast.devices.op import Op
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.shortfall import remedies, shortfall
from traincast.strategies.build import memory_of, place
from traincast.studies.sizes import requests_of
from traincast.units import GIB
from traincast.workloads.load import load_workload
from traincast.workloads.workload_file import read_workload

LLAMA, PARAMETERS = "llama-3-8b", 8_030_261_248
TABLES, IN_LAYERS = 2 * 128_256 * 4096, 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
ONE_A100 = {"device": "a100-80gb", "devices_per_node": 1}
QWEN_ON_ZERO = {"device": "a100-80gb", "sequence": 8192, "global_batch": 16, "framework": "deepspeed"}
QWEN_ON_ZERO |= {"recompute": "full"}


def case_of(model, topology="dgx-h100", nodes=1, **values):
    return requests_of((model,), topology, [nodes], Document(values, "test"))[0].case


def workload(model=LLAMA, **values):
    return load_workload(model, device="h100", **{"framework": "huggingface", "sequence": 4096} | values)


def seconds(workload, kind):
    return sum(op.seconds for op in workload.ops if op.kind == kind)


def test_all_bf16_state_runs_in_the_published_60_gib():
    """torchtune's README."""
    job = {"batch": 2, "sequence": 4096, "framework": "pytorch", **ONE_A100}
    case = case_of("llama-3-3b", "dgx-a100", state_precision="bf16", **job)
    assert memory_of(case.job()).total == pytest.approx(60.0 * GIB, rel=0.03)
    assert case.fits(case.job())
    assert "may change, it would also fit with" in (advice := shortfall(case_of("llama-3-3b", "dgx-a100", **job)))
    assert "state_precision bf16" in advice


def test_the_update_of_foreach_adamw_sets_the_published_peak_of_mistral():
    job = {"batch": 4, "sequence": 4096, "recompute": "full", "state_precision": "bf16", "year": 2024, **ONE_A100}
    memory = memory_of(case_of("mistral-7b", framework="huggingface", **job).job())
    assert memory.total == pytest.approx(67.46 * GIB, rel=0.005)
    assert memory.temporaries == memory.parameters


def test_a_fused_loss_is_the_first_remedy_where_logits_are_too_large():
    """An example of ms-swift runs with Liger's."""
    case = case_of("qwen-2.5-32b", "dgx-a100", **QWEN_ON_ZERO)
    assert case.fits(case.job()) is False
    assert memory_of(case.job()).logits == pytest.approx(12 * 8192 * 152_064, rel=0.03)
    found = remedies(case)
    assert found[0].settings == {"loss": "fused"}
    assert not {"tp", "pp", "cp"} & {key for one in found for key in one.settings}


def test_remedies_fit_keep_the_global_batch_and_come_fastest_first():
    job = {"framework": "other", "batch": 4, "sequence": 4096}
    case = case_of(LLAMA, **job)
    found = [one for one in remedies(case) if "nodes" not in one.settings]
    rows = [traincast.predict(LLAMA, "dgx-h100", 1, job | one.settings).iloc[0] for one in found]
    assert len(rows) > 3 and all(row["fits"] for row in rows)
    rates = [row["tokens_per_s"] for row in rows]
    assert rates == sorted(rates, reverse=True)
    assert {row["global_batch"] for row, one in zip(rows, found, strict=True) if "batch" in one.settings} == {32}


def test_zero_2_runs_out_of_memory_in_the_update():
    """It held 28.3 GiB inside Adam (hiyouga/LlamaFactory issue 1221)."""
    job = {"device": "v100-32gb", "batch": 1, "sequence": 512, "zero_stage": 2, "recompute": "full"}
    case = case_of("llama-2-7b", "dgx1-v100", framework="deepspeed", **job)
    memory = memory_of(case.job())
    assert (memory.total, memory.activations) == (pytest.approx(28.3 * GIB, rel=0.01), 0)
    assert case.fits(case.job()) is False


def test_a_job_near_the_limit_is_tight():
    job = {"framework": "huggingface", "lora_rank": 16, "sequence": 1024, **ONE_A100}
    rows = [traincast.predict(LLAMA, "dgx-a100", 1, job | {"batch": batch}).iloc[0] for batch in (2, 7, 9)]
    assert [(row["fits"], row["tight"]) for row in rows] == [(True, False), (True, True), (False, False)]
    for row in rows:
        assert row["low_device_memory_bytes"] < row["device_memory_bytes"] < row["high_device_memory_bytes"]
        assert row["memory_bytes"] < row["device_memory_bytes"]
        assert (row["high_device_memory_bytes"] > 80 * GIB) == (row["tight"] or not row["fits"])


def test_each_split_adds_communicators_and_all_together_take_what_was_measured():
    """7 to 10 GB outside PyTorch (verl issue 6266)."""
    splits = [{}, {"tp": 2}, {"tp": 2, "pp": 2}, {"tp": 2, "pp": 2, "ep": 4}]
    outside = [memory_of(case_of("mixtral-8x7b", nodes=4, **split).job()).outside for split in splits]
    assert outside == sorted(set(outside))
    assert 7e9 < outside[-1] < 10e9


@pytest.mark.parametrize(
    ("values", "state"),
    [
        ({}, 8 * PARAMETERS),
        ({"state_precision": "bf16"}, 4 * PARAMETERS),
        ({"framework": "megatron"}, 12 * PARAMETERS),
        ({"framework": "megatron", "state_precision": "bf16"}, 4 * PARAMETERS),
        ({"optimizer": "adamw-8bit"}, 2 * (1 + 4 / 256) * PARAMETERS),
        ({"optimizer": "muon"}, 4 * IN_LAYERS + 8 * TABLES),
        ({"optimizer": "sgd"}, 4 * PARAMETERS),
    ],
)
def test_each_optimiser_keeps_its_own_state(values, state):
    assert workload(**values).optimizer_bytes == pytest.approx(state, rel=1e-4)


def test_bf16_state_needs_16_bit_arithmetic():
    with pytest.raises(InputError, match="state_precision: bf16 needs a 16-bit precision"):
        workload(state_precision="bf16", precision="fp32")


@pytest.mark.parametrize(("packing", "bits"), [("nf4", 4.127), ("int8", 8)])
def test_a_quantised_base_packs_only_the_layers_and_takes_time_to_unpack(packing, bits):
    plain, packed = workload(lora_rank=16), workload(lora_rank=16, frozen_precision=packing)
    assert packed.frozen_bytes == pytest.approx(IN_LAYERS * bits / 8 + 2 * TABLES, rel=1e-3)
    assert plain.compute_s < packed.compute_s < 1.2 * plain.compute_s


def test_adapters_on_attention_are_pefts_count():
    adapters = 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024))
    assert workload(lora_rank=16, lora_targets="attention").gradient_bytes == 4 * adapters


@pytest.mark.parametrize("pp", [1, 4])
def test_a_share_of_the_layers_is_recomputed_on_every_stage(pp):
    def job(**values):
        return case_of(LLAMA, pp=pp, sequence=4096, **values).job()

    none, half, full = job(), job(recompute="full", recompute_share=0.5), job(recompute="full")
    assert half.workload.compute_s == pytest.approx((none.workload.compute_s + full.workload.compute_s) / 2)
    for least, middle, most in zip(full.chunks, half.chunks, none.chunks, strict=True):
        assert middle.activation_bytes == pytest.approx((least.activation_bytes + most.activation_bytes) / 2)


def test_packed_documents_are_attended_one_by_one():
    packed, apart = workload(sequence=32768, document_length=2048), workload(sequence=2048, batch=16)
    assert packed.model.flops == pytest.approx(16 * apart.model.flops)
    assert seconds(packed, "attention") == pytest.approx(seconds(apart, "attention"), rel=0.3)


def test_padding_is_computed_but_not_counted_and_only_flash_attention_skips_it():
    job = {"framework": "huggingface", "sequence": 2048, "lora_rank": 8, "padding": "25%", "devices_per_node": 1}
    row = traincast.predict(LLAMA, "dgx-h100", 1, job).iloc[0]
    assert row["tokens_per_s"] == pytest.approx(0.75 * 2048 / row["step_s"])
    for kernel, share in (("flash-2", 0.75**2), ("flash", 2)):
        padded, full = (workload(attention=kernel, padding=padding) for padding in (0.25, 0))
        assert seconds(padded, "attention") == pytest.approx(share * seconds(full, "attention"), rel=0.05)
        assert seconds(padded, "matmul") == seconds(full, "matmul")


def test_cuda_graphs_free_a_small_job_from_the_host():
    job = {"framework": "pytorch", "sequence": 64, "batch": 1, "devices_per_node": 1}
    eager, graphs = (
        traincast.predict("gpt2", "dgx-h100", 1, job | {"cuda_graphs": on}).iloc[0] for on in (False, True)
    )
    assert eager["host_s"] > eager["compute_s"] and graphs["host_s"] < 0.01 * graphs["compute_s"]


def test_transformer_engine_keeps_two_fp8_copies_of_the_layers():
    bf16, fp8 = (memory_of(case_of(LLAMA, precision=precision).job()).parameters for precision in ("bf16", "fp8"))
    assert fp8 - bf16 == pytest.approx(2 * IN_LAYERS, rel=1e-3)


def test_a_trace_gets_temporaries_from_its_own_kernels():
    case = case_of("resnet50", "dgx1-v100", devices_per_node=1, batch=1)
    traced = replace(case.workload(), activation_bytes=0.0)
    roots = Op("multi_tensor_apply_kernel<UnaryOpFunctor, Sqrt>", "optimizer", "elementwise", 1e-4)
    fused, foreach = (
        memory_of(place(replace(traced, ops=(*traced.ops, *more)), case.config, case.topology, 1, 1))
        for more in ((), (roots,))
    )
    assert 0 < fused.temporaries < foreach.temporaries == 4 * 25_557_032


def test_a_stored_workload_keeps_its_padding_and_its_updates_temporaries():
    sample = read_workload(Path(__file__).parents[1] / "samples/workload-v4.json")
    assert (sample.model.tokens, sample.update_bytes) == (12, 4 * sample.model.parameters)
