"""Tables of transformer runs, as `extrapolate` reads them."""

import csv

import pytest

import traincast
from traincast.runs.series import extrapolate
from traincast.runs.table_runs import read_runs

ROW = {
    "framework": "megatron", "year": "", "layers": 8, "hidden": 4096, "heads": 32, "ffn": 11008, "gated": "yes",
    "vocab": 32000, "sequence": 4096, "precision": "bf16", "gpu": "A100-SXM4-80GB", "gpus": 8, "gpus_per_node": 8,
    "topology": "", "tp": 2, "pp": 2, "cp": 1, "dp": "", "schedule": "1f1b", "virtual_stages": 1, "cp_method": "",
    "recompute": "none", "zero": 1, "micro_batch": 1, "global_batch": 16, "step_s": "",
}  # fmt: skip


@pytest.fixture
def estimates(tmp_path):
    def of(*changes):
        with (tmp_path / "runs.csv").open("w", newline="") as file:
            csv.writer(file).writerows([ROW, *((ROW | one).values() for one in changes)])
        return extrapolate(read_runs(tmp_path / "runs.csv").rows)

    return of


def width(estimate):
    return estimate.high / estimate.low


def test_a_row_gets_the_number_of_predict(estimates):
    (row,) = estimates({"topology": "dgx-a100"})
    layout = {"tp": 2, "pp": 2, "batch": 1, "global_batch": 16, "device": "a100-80gb"}
    table = traincast.predict("llama-2-7b:layers=8", "dgx-a100", 1, layout)
    assert row.step_s == pytest.approx(table["step_s"].iloc[0])


def test_a_measured_row_is_passed_through_and_moves_other_layouts(estimates):
    cold, other = estimates({}, {"tp": 4})
    shown, moved = estimates({"step_s": 1.3 * cold.step_s}, {"tp": 4})
    assert shown.step_s == pytest.approx(1.3 * cold.step_s, rel=0.01)
    assert 1.15 < moved.step_s / other.step_s < 1.35


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"schedule": "ZB-H1"}, {"schedule": "zb-1p"}),
        ({"schedule": "Interleaved1F1B", "virtual_stages": 2}, {"schedule": "interleaved", "virtual_stages": 2}),
        ({"virtual_stages": 2}, {"schedule": "interleaved", "virtual_stages": 2}),
        ({"cp": 2, "cp_method": "Ulysses"}, {"cp": 2, "cp_method": "all-to-all"}),
        ({"recompute": "Yes"}, {"recompute": "full"}),
        ({"gpu": "H100", "precision": "MXFP8"}, {"gpu": "H100", "precision": "fp8"}),
    ],
)
def test_the_fields_other_words_mean_the_same(estimates, typed, plain):
    one, other, unchanged = estimates(typed, plain, {})
    assert one == other and one.step_s != unchanged.step_s


@pytest.mark.parametrize("column", ["schedule", "recompute", "precision", "gpu"])
def test_an_unknown_word_takes_a_listed_default_and_a_wider_interval(estimates, column):
    known, unknown = estimates({}, {column: "acme"})
    assert any(note.startswith(f"{column}: acme is not known; took") for note in unknown.notes)
    assert width(unknown) > 1.15 * width(known)


@pytest.mark.parametrize(("typed", "taken"), [("A100-SXM-64GB", "a100"), ("MI250", "mi250x")])
def test_another_variant_of_a_chip_is_not_a_guess(estimates, typed, taken):
    known, variant = estimates({"gpu": taken}, {"gpu": typed})
    assert (variant.step_s, width(variant)) == (known.step_s, width(known))
    assert f"gpu: {typed} is not known; took {taken}" in variant.notes


def test_a_step_that_the_host_limits_is_less_sure(estimates):
    busy, idle = estimates({}, {"sequence": 128})
    assert width(idle) > 1.2 * width(busy)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": "V100"}, "no fast bf16"),
        ({"dp": 8}, "dp: tp x pp x cp x dp is not the 8 GPUs"),
        ({"gpus_per_node": ""}, "gpus_per_node: not given; took 8"),
        ({"ffn": ""}, "ffn: not given; took 4 x hidden"),
        ({"framework": "DeepSpeed", "zero": 3, "year": 2021}, "ZeRO-3 before 2022 was far slower"),
    ],
)
def test_a_row_says_what_it_assumed_or_cannot_model(estimates, changes, words):
    assert words in " ".join(estimates(changes)[0].notes)
