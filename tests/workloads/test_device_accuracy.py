"""The accuracy targets of benchmarks/devices.py, and that the shipped figures are the ones it makes."""

import json

import numpy as np
import pytest
from benchmarks import devices as benchmark

from traincast.devices.catalogue import load_device
from traincast.workloads.cnns import recorded
from traincast.workloads.device_pairs import measured_pairs
from traincast.workloads.load import load_workload
from traincast.workloads.retarget import project
from traincast.workloads.workload_file import DATA


@pytest.fixture(scope="module")
def steps(data):
    return benchmark.profet_steps(data)


def test_another_measured_gpu_is_within_12_percent_with_the_model_left_out(steps):
    errors = benchmark.errors_of(benchmark.across_measured_gpus(steps))
    assert len(errors) == 12 * 307
    assert errors.mean() < 0.12


@pytest.mark.parametrize(("axis", "target"), [("batch", 0.05), ("image_size", 0.08)])
def test_sizes_between_two_measured_ones_meet_their_target(steps, axis, target):
    assert benchmark.errors_of(benchmark.between_sizes(steps, axis)).mean() < target


@pytest.mark.parametrize(("precision", "target"), [("fp32", 0.12), ("fp16", 0.18)])
def test_an_unmeasured_gpu_meets_its_target(data, precision, target):
    assert np.median(benchmark.errors_of(benchmark.unmeasured_gpu(data, precision))) < target


@pytest.mark.parametrize("model", benchmark.FOUR_CNNS)
def test_gradients_are_ready_when_a_published_layer_profile_has_them(data, model):
    assert benchmark.backward_spread_gap(data, model) < 0.05


def test_the_shipped_factors_and_pins_come_from_the_published_data(data, steps):
    assert (DATA / "pins.csv").read_text() == benchmark.published_pins(data)
    for pair in json.loads(benchmark.learned_pairs(steps))["pairs"]:
        for kind, factors in pair["factors"].items():
            assert measured_pairs()[pair["from"], pair["to"]][kind] == pytest.approx(factors, rel=0.02)


@pytest.mark.parametrize(
    ("trace", "device", "precision"),
    [("resnet50-ddp-1xv100", "v100", "fp32"), ("resnet50-ddp-2xa100-rank0", "a100", "tf32")],
)
def test_the_data_sheet_model_gives_each_class_its_time_in_a_real_trace(data, trace, device, precision):
    real = load_workload(data / f"traces/kineto/{trace}.json.gz")
    projected = project(recorded("resnet50"), load_device(device), (32, 224, precision))
    for kind in ("conv", "norm", "elementwise"):
        ours, theirs = (sum(op.seconds for op in step.ops if op.kind == kind) for step in (projected, real))
        assert ours == pytest.approx(theirs, rel=0.2), kind
