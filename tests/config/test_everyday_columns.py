"""A table's columns for everyday jobs, in our words and in their sources'."""

import pytest

from traincast.runs.table_runs import read_runs, run_of
from traincast.runs.validation import EVERYDAY_RUNS

ROW = {
    "layers": 2,
    "hidden": 1024,
    "heads": 8,
    "gated": "yes",
    "gpu": "H100",
    "gpus": 8,
    "global_batch": 8,
    "step_s": "",
}


def run_with(tmp_path, **cells):
    row = ROW | cells
    (tmp_path / "runs.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    return run_of(read_runs(tmp_path / "runs.csv").rows[0])


def test_every_cell_of_the_shipped_table_is_read():
    notes = {note for row in read_runs(EVERYDAY_RUNS).rows for note in run_of(row).notes}
    assert not [note for note in notes if "not read" in note or "not known" in note]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("offload", "CPU optimiser", "optimizer"),
        ("offload", "optimizer + params", "parameters"),
        ("offload", "no", "none"),
        ("state_precision", "pure bf16", "bf16"),
        ("state_precision", "mixed (FP32 master)", "fp32"),
        ("optimizer", "paged_adamw_8bit", "adamw-8bit"),
        ("optimizer", "FusedAdam", "adamw"),
        ("loss", "Liger", "fused"),
        ("fused_kernels", "liger", True),
        ("lora_targets", "q_proj v_proj", "attention"),
        ("lora_targets", "all-linear", "all"),
        ("frozen_precision", "NF4", "nf4"),
        ("frozen_precision", "GPTQ 4-bit", "int4"),
        ("ep_dispatch", "AllGather", "all-gather"),
        ("ep_dispatch", "DeepEP", "deepep"),
        ("routing", "force-balanced", "balanced"),
        ("fp8_scaling", "rowwise", "row"),
        ("fp8_scaling", "MXFP8", "block"),
        ("reduce_bits", "bf16", 16),
        ("attention", "flash_attention_2", "flash-2"),
        ("recompute_share", "50%", 0.5),
        ("power_limit_w", "500 W", 500),
        ("document_length", "300", 300),
        ("padding", "0.25", 0.25),
    ],
)
def test_a_cell_is_read_in_its_sources_own_words(tmp_path, column, cell, value):
    assert getattr(run_with(tmp_path, **{column: cell}).case.settings, column) == value


def test_unknown_words_are_named_and_widen_the_interval(tmp_path):
    run = run_with(tmp_path, optimizer="shampoo")
    assert "optimizer: not read, so it changes nothing" in run.notes
    assert "setting" in run.case.job().guessed
