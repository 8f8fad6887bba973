"""The logic of `python -m benchmarks.gpu`, on a CPU."""

import csv
import time

import pytest
import torch
from benchmarks import gpu, gpu_job

from traincast.models.counts import parameter_count
from traincast.models.named import architecture_of


def test_a_job_is_measured_and_predicted_in_three_ways(tmp_path):
    rows = list(gpu.compare(gpu.Job("alexnet", 2, 64), tmp_path, time.monotonic() + 300, "cpu", priced_as="a100"))
    gpu.write_results(tmp_path, rows)
    saved = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [(row["source"], row["failure"]) for row in saved] == [("trace", ""), ("name", ""), ("fake", "")]
    state = 3 * 4 * 61_100_840  # weights, gradients and momentum, by torchvision's count
    assert [float(row["predicted_memory_bytes"]) for row in saved] == pytest.approx([state] * 3, rel=0.1)
    assert all(row.measured_step_s > 0 and row.predicted_step_s > 0 for row in rows)


def test_a_job_that_fails_or_runs_out_of_time_gives_a_row_that_says_so(tmp_path):
    [late] = gpu.compare(gpu.JOBS[0], tmp_path, time.monotonic() + 0.01, "cpu")
    [failed] = gpu.compare(gpu.Job("gpt2", "many", 8), tmp_path, time.monotonic() + 300, "cpu")
    assert late.failure == "out of time"
    assert "many" in failed.failure


def test_an_error_is_printed_beside_its_figures():
    row = gpu.Row("vgg16", 64, "name", "T4", 0.2, 0.22, 8e9, 6e9)
    assert str(row).endswith("step 200.00 ms, predicted 220.00 (+10.0%); memory 8.00 GB, predicted 6.00 (-25.0%)")


def test_its_transformer_is_the_model_of_that_name():
    with torch.device("meta"):
        weights = sum(each.numel() for each in gpu_job.Gpt2().parameters())
    assert weights == parameter_count(architecture_of("gpt2")) == 124_439_808


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.main(["-o", str(tmp_path / "out")]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
