"""A plan keeps to what its framework runs, tries what pays, and says when another size is much better."""

import pytest

import traincast
from traincast.engine.simulate import simulate
from traincast.files.document import Document
from traincast.strategies import stage, step
from traincast.strategies.build import build_program
from traincast.studies.sizes import requests_of


def test_deepspeed_is_offered_only_data_parallelism_and_only_what_safely_fits():
    settings = {"framework": "deepspeed", "lora_rank": 16, "device": "l40s"}
    table = traincast.plan("qwen-3-32b", "dgx-a100", 1, 32, sequence=8192, settings=settings)
    assert (table[["tp", "cp", "pp", "ep"]] == 1).all(axis=None)
    assert set(table["zero_stage"]) == {3}
    assert not table["tight"].any()
    assert "Trainer's arguments" in table.attrs["launch"]


def test_torchtitan_is_offered_no_pipeline_for_tied_weights():
    table = traincast.plan(
        "llama-3-1b", "pcie-server", 2, 16, sequence=1024, top=9, settings={"framework": "torchtitan"}
    )
    assert set(table["pp"]) == {1}


def test_uneven_stages_are_searched():
    """The output layer of Llama 3 1B takes as long as four of its sixteen layers."""
    keys = {"pp": 4, "tp": 1, "batch": 1, "schedule": "1f1b"}
    best = traincast.plan("llama-3-1b", "pcie-server", 2, 64, sequence=2048, top=1, settings=keys).iloc[0]
    even = traincast.predict("llama-3-1b", "pcie-server", 2, keys | {"global_batch": 64, "sequence": 2048}).iloc[0]
    assert best["balance_stages"]
    assert best["step_s"] < even["step_s"] / 1.15


def test_only_as_many_layers_are_recomputed_as_must_be():
    keys = {"tp": 1, "cp": 1, "pp": 1, "batch": 2, "zero_stage": 3, "offload": "none"}
    best = traincast.plan("llama-3-8b", "dgx-h100", 1, 16, sequence=8192, top=1, settings=keys).iloc[0]
    fewer = best["settings"] | {"recompute_share": best["recompute_share"] - 1 / 32}
    row = traincast.predict("llama-3-8b", "dgx-h100", 1, fewer).iloc[0]
    assert 0 < best["recompute_share"] < 1
    assert row["tight"] or not row["fits"]


def notes(*question, **keys):
    return " ".join(traincast.plan(*question, top=1, **keys).attrs["notes"])


def test_an_awkward_batch_is_pointed_out():
    """Only two replicas, of twelve GPUs each, can share 62 samples."""
    said = notes("llama-3-1b", "dgx-h100", 3, 62, sequence=2048)
    assert "A global batch of 72 would be" in said
    assert "would be" not in notes("llama-3-1b", "dgx-h100", 3, 72, sequence=2048)


def test_fewer_nodes_are_named_when_they_are_faster():
    assert "Fewer nodes are faster: 1 would be" in notes("gpt-350m", "pcie-server", 2, 8, sequence=1024)


@pytest.mark.parametrize(
    ("model", "topology", "keys"),
    [
        ("llama-3-8b", "dgx-h100", {"tp": 2, "cp": 2, "zero_stage": 3, "accumulation": 2}),
        ("llama-3-8b", "pcie-server", {"framework": "torchtitan", "shard_nodes": 1}),
        ("llama-3-8b", "aws-p3dn", {"tp": 4, "zero_stage": 1, "sequence": 512}),
        ("llama-3-8b", "dgx-a100", {"tp": 2, "pp": 2, "accumulation": 32, "recompute": "full", "recompute_share": 0.5}),
        ("qwen-3-30b-a3b", "aws-p4d", {"ep": 16, "zero_stage": 2}),
    ],
)
def test_a_stretched_layer_stands_for_the_others_within_a_percent(model, topology, keys, monkeypatch):
    job = requests_of((model,), topology, [4], Document({"sequence": 2048} | keys, "test"))[0].case.job()
    short = build_program(job)
    monkeypatch.setattr(stage, "stretches", lambda *_: [])
    monkeypatch.setattr(step, "NEGLIGIBLE_DELAY", -1.0)
    whole = build_program.__wrapped__(job)
    assert len(short.traffic) < len(whole.traffic) or topology.startswith("aws")  # crowded links are spelt out
    assert simulate(short).step_s == pytest.approx(simulate(whole).step_s, rel=0.01)


@pytest.mark.parametrize("keys", [{"balance_stages": True}, {"tp": 2, "pp_overlap": False, "sequence": 256}])
def test_three_rounds_of_gpipe_stand_for_all_within_a_percent(keys):
    values = Document({"pp": 4, "schedule": "gpipe", "accumulation": 101, "sequence": 2048} | keys, "test")
    job = requests_of(("llama-3-1b",), "pcie-server", [4], values)[0].case.job()
    short, whole = build_program(job), build_program(job, shorten=False)
    assert short.skipped_microbatches == 101 - 12
    assert simulate(short).step_s == pytest.approx(simulate(whole).step_s, rel=0.01)
