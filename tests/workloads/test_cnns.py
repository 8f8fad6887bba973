"""The built-in CNNs: their sizes, their pins, and that the script which remakes them still gives the same."""

from dataclasses import replace
from itertools import permutations

import pytest
from scripts.remake_workloads import remake

from traincast.devices.catalogue import catalogue
from traincast.workloads.cnns import recorded
from traincast.workloads.load import load_workload
from traincast.workloads.workload import lone_step_seconds


@pytest.mark.parametrize(
    ("name", "parameters", "multiply_adds"),
    [  # from torchvision's table of weights; Inception without its auxiliary head of 3,326,696 parameters
        ("resnet50", 25_557_032, 4.09e9),
        ("inception3", 27_161_264 - 3_326_696, 5.71e9),
        ("alexnet", 61_100_840, 0.71e9),
        ("vgg16", 138_357_544, 15.47e9),
        ("resnet101", 44_549_160, 7.80e9),
        ("resnet152", 60_192_808, 11.51e9),
    ],
)
def test_sizes_are_torchvisions(name, parameters, multiply_adds):
    workload = load_workload(name, batch=10)
    assert workload.gradient_bytes == workload.optimizer_bytes == 4 * parameters
    forward = sum(op.flops for op in workload.ops if op.phase == "forward")
    assert forward == pytest.approx(2 * 10 * multiply_adds, rel=0.01)
    assert {workload.ops[gradient.ready_after].phase for gradient in workload.gradients} == {"backward"}
    assert (workload.device, workload.traced.strategy, workload.traced.library) == ("v100", "none", "nccl")


@pytest.mark.parametrize(
    ("name", "device", "precision", "batch", "samples_per_s"),
    [  # lambdal/lambda-tensorflow-benchmark@c17619db95dc
        ("resnet50", "V100-SXM3-32GB", "fp32", 192, 432),
        ("vgg16", "RTX 2080 Ti", "fp16", 120, 248),
        ("inception3", "A100-SXM4-40GB", "fp32", 224, 380),
    ],
)
def test_a_published_setting_gives_the_published_speed_and_names_it(name, device, precision, batch, samples_per_s):
    workload = load_workload(name, device=device, precision=precision, batch=batch)
    assert batch / lone_step_seconds(workload) == pytest.approx(samples_per_s, rel=0.005)
    assert workload.provenance.basis == "projected"
    assert f"pinned to {samples_per_s} samples/s" in workload.provenance.source


def test_a_gpu_without_a_pin_has_a_wider_interval():
    errors = [load_workload("resnet50", device=gpu).provenance.error for gpu in ("v100-sxm3", "t4", "b200")]
    assert 0 < errors[0] < errors[1] < errors[2]


def test_a_small_batch_on_a_fast_gpu_is_bound_by_the_host():
    a100, b200 = (lone_step_seconds(load_workload("resnet50", device=gpu, batch=2)) for gpu in ("a100", "b200"))
    assert a100 == pytest.approx(b200)


@pytest.mark.parametrize("name", ["alexnet", "vgg16"])
def test_on_every_gpu_a_narrower_precision_is_not_much_slower(name):
    for gpu in catalogue():
        fp32, tf32, fp16 = (load_workload(name, device=gpu, precision=p).compute_s for p in ("fp32", "tf32", "fp16"))
        assert tf32 <= fp32, gpu
        assert fp16 < 1.25 * fp32, gpu  # not 1: each precision has its own pin


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gpus_of_equal_figures_are_equally_fast_whatever_their_names(precision):
    def step(device):
        workload = load_workload("resnet50", device=device, precision=precision)
        return workload.compute_s, workload.provenance.error

    assert step("a800") == step("a100-80gb")
    for name in ("t4", "a100", "quadro-rtx-8000"):
        assert step(replace(catalogue()[name], name="mine")) == step(name)


@pytest.mark.parametrize(("name", "precision"), [("resnet50", "fp16"), ("vgg16", "fp32"), ("alexnet", "fp16")])
def test_a_better_gpu_is_not_slower_unless_it_is_of_a_kind_that_was_measured_to_be(name, precision):
    """Cards before Volta, Turing's and the Radeon follow their own published runs, as benchmarks/README.md says."""
    own_runs = ("kepler", "maxwell", "pascal", "turing", "vega")
    seconds = {gpu: load_workload(name, device=gpu, precision=precision).compute_s for gpu in catalogue().values()}
    slower = sorted(
        (round(seconds[better] / seconds[worse], 3), better.name, worse.name)
        for better, worse in permutations(seconds, 2)
        if better.architecture not in own_runs
        and better.memory_bandwidth >= worse.memory_bandwidth
        and all(better.peak_flops(each) >= worse.peak_flops(each) for each in ("fp32", precision))
        and seconds[better] > seconds[worse] * (1 + 1e-9)
    )
    assert slower == []


def test_remaking_a_workload_gives_the_shipped_costs(tmp_path):
    pytest.importorskip("torchvision")
    remake("alexnet", tmp_path / "alexnet.json.gz")
    fresh, shipped = load_workload(tmp_path / "alexnet.json.gz"), recorded("alexnet")
    assert [(g.name, g.bytes) for g in fresh.gradients] == [(g.name, g.bytes) for g in shipped.gradients]
    for cost in ("flops", "bytes", "fixed_bytes"):
        totals = [sum(getattr(op, cost) for op in workload.ops) for workload in (fresh, shipped)]
        assert totals[0] == pytest.approx(totals[1], rel=0.02)
