"""Another GPU, batch, image size or precision, on steps small enough to work out."""

from dataclasses import replace as replace_field

import pytest
from benchmarks.pair_factors import learn_factors
from msgspec.structs import replace

from traincast.devices.catalogue import load_device
from traincast.devices.op import Op
from traincast.errors import InputError
from traincast.workloads.device_pairs import factors_at
from traincast.workloads.interpolate import interpolate
from traincast.workloads.retarget import retarget
from traincast.workloads.workload import Exchange, Gradient, Input, Provenance, Traced, Workload, lone_step_seconds

V100, A100, T4 = map(load_device, ("v100", "a100", "t4"))
CONV = Op("conv", "forward", "conv", 1.0, launch_s=0.001, flops=1e13, bytes=1e9)
RELU = Op("relu", "backward", "elementwise", 1.0, launch_s=0.001, flops=0, bytes=8e11)
UPDATE = Op("sgd", "optimizer", "elementwise", 1.0, launch_s=0.001, flops=0, bytes=0, fixed_bytes=8e11)


def step(*ops, device="v100", batch=32, **fields):
    fields = {"image_size": 100, "gradients": (Gradient(400, 0),)} | fields
    return Workload("job", device, ops, provenance=Provenance("measured", "A test."), batch=batch, **fields)


def seconds(workload):
    return [op.seconds for op in workload.ops]


def test_the_traced_settings_change_nothing():
    job = step(CONV)
    assert retarget(job, V100, batch=32, precision="fp32", image_size=100) is job


def test_a_variant_with_more_memory_keeps_the_measured_times():
    job = step(CONV, device="Tesla V100-SXM2-32GB", traced=Traced(step_s=1.0))
    assert retarget(job, V100) == replace(job, device="v100")


def test_a_gpu_for_a_trace_that_names_none_is_its_own():
    stated = retarget(step(CONV, device="unknown GPU"), A100)
    assert (stated.device, seconds(stated)) == ("a100", [1.0])
    assert "does not name its GPU" in stated.provenance.notes[0]


def test_arithmetic_follows_peak_flops_and_streaming_follows_memory_bandwidth():
    moved = retarget(step(replace(CONV, kind="matmul"), RELU, traced=Traced(step_s=2.0, copy_in_s=1.555)), A100)
    assert seconds(moved) == pytest.approx([15.7 / 19.5, 900 / 1555], rel=0.001)
    assert (moved.device, moved.traced.step_s, moved.traced.copy_in_s) == ("a100", None, pytest.approx(0.9))
    assert moved.provenance.basis == "projected"
    assert "by the data-sheet model" in moved.provenance.source
    assert moved.provenance.error > 0


@pytest.mark.parametrize("source", ["v100", "k80"])
def test_a_host_bound_step_gains_nothing_from_a_faster_gpu(source):
    job = step(replace(CONV, launch_s=3.0), device=source)
    assert lone_step_seconds(retarget(job, A100)) == pytest.approx(3.0)


def test_the_host_waits_at_a_synchronisation():
    ops = [replace(CONV, launch_s=0.5), replace(RELU, launch_s=0.5)]
    assert lone_step_seconds(step(*ops)) == 2.0
    assert lone_step_seconds(step(ops[0], replace(ops[1], sync=True))) == 2.5


def test_a_larger_batch_grows_all_but_the_parameters_share():
    exchanges = (Exchange("all-to-all", 100, 0, 1), Exchange("all-reduce", 100, 0, 1))
    job = step(CONV, RELU, UPDATE, activation_bytes=1e9, optimizer_bytes=400, input=Input(0.1), exchanges=exchanges)
    moved = retarget(job, batch=96)
    assert seconds(moved) == pytest.approx([3, 3, 1], rel=0.001)
    assert (moved.activation_bytes, moved.optimizer_bytes, moved.gradient_bytes) == (3e9, 400, 400)
    assert [exchange.bytes for exchange in moved.exchanges] == [300, 100]
    assert moved.input.batch_s == pytest.approx(0.3)
    assert [op.launch_s for op in moved.ops] == [0.001] * 3


def test_a_tiny_kernel_keeps_its_floor():
    tiny = Op("add", "forward", "elementwise", 3e-6, flops=0, bytes=100)
    assert seconds(retarget(step(tiny), batch=1)) == pytest.approx([3e-6], rel=0.001)


def test_a_larger_image_grows_a_cnns_convolutions_but_not_its_classifier():
    linear = replace(CONV, kind="matmul")
    assert seconds(retarget(step(CONV, linear), image_size=200)) == pytest.approx([4, 1], rel=0.001)


def test_a_larger_image_grows_attention_with_the_square_of_the_tokens():
    ops = replace(CONV, kind="matmul"), replace(CONV, kind="attention")
    assert seconds(retarget(step(*ops), image_size=200)) == pytest.approx([4, 16], rel=0.001)


def test_half_precision_halves_activations_and_leaves_gradients():
    job = step(replace(CONV, kind="matmul"), RELU, UPDATE, activation_bytes=1e9, optimizer_bytes=400)
    moved = retarget(job, precision="fp16")
    assert 15.7 / 125 < moved.ops[0].seconds < 0.25
    assert seconds(moved)[1:] == pytest.approx([0.5, 1], rel=0.001)
    assert (moved.activation_bytes, moved.optimizer_bytes, moved.gradient_bytes) == (0.5e9, 400, 400)


def test_a_precision_that_the_gpu_lacks_is_no_faster_and_says_so():
    moved = retarget(step(CONV), precision="tf32")
    assert seconds(moved) == [1.0]
    assert "v100 has no fast tf32 arithmetic" in moved.provenance.notes[0]


@pytest.mark.parametrize("device", [A100, load_device("mi300x")])
def test_there_and_back_returns_the_traced_times(device):
    there = retarget(step(CONV, RELU, UPDATE), device, batch=7, precision="bf16", image_size=333)
    assert seconds(retarget(there, V100, batch=32, precision="fp32", image_size=100)) == pytest.approx([1, 1, 1])


def test_a_trace_without_shapes_moves_by_class_and_says_so():
    bare = [replace(op, flops=None, bytes=None, fixed_bytes=0) for op in (RELU, UPDATE)]
    moved = retarget(step(*bare), A100, batch=64)
    assert seconds(moved) == pytest.approx([2 * 900 / 1555, 900 / 1555], rel=0.001)
    assert "100% of the device time has no recorded shapes" in moved.provenance.notes[0]


def test_a_batch_for_a_trace_that_states_none_is_its_own():
    stated = retarget(step(CONV, batch=None), batch=64)
    assert (stated.batch, seconds(stated), stated.provenance.basis) == (64, [1.0], "measured")
    assert "does not state its batch" in stated.provenance.notes[0]


def test_a_cpu_trace_moves_to_a_gpu_by_its_costs_alone():
    gap = Op("python", "forward", "host", 5.0)
    ops = [replace(op, seconds=100.0, launch_s=0.0) for op in (replace(CONV, kind="matmul"), RELU)]
    moved = retarget(step(gap, *ops, device="cpu", jitter=0.2, traced=Traced(library="gloo")), V100)
    assert moved.ops[0].seconds == 0
    assert 1 < moved.ops[1].seconds / (1e13 / 15.7e12) < 1.5
    assert 1 < moved.ops[2].seconds / (8e11 / 900e9) < 1.5
    assert moved.ops[1].launch_s > 0
    assert (moved.traced.library, moved.jitter) == ("nccl", None)


def test_an_unknown_gpu_without_shapes_needs_describing():
    job = step(replace(RELU, flops=None, bytes=None), device="Mystery 9000")
    with pytest.raises(InputError, match=r"Mystery 9000.*--traced-on"):
        retarget(job, A100)
    described = replace_field(A100, name="mystery", memory_bandwidth=A100.memory_bandwidth * 2)
    assert seconds(retarget(job, A100, traced_on=described)) == pytest.approx([2], rel=0.001)


def test_a_measured_pair_takes_its_learned_factors_and_is_named():
    pairs = {("v100", "t4"): {"conv": [3.0] * 4, "elementwise": [5.0] * 4}}
    moved = retarget(step(CONV, RELU), T4, pairs=pairs)
    assert seconds(moved) == pytest.approx([3, 5])
    assert "learned from v100 to t4" in moved.provenance.source
    assert "learned from v100 to t4" in retarget(step(CONV), T4).provenance.source


def test_learning_recovers_the_factors_behind_exact_measurements():
    def job(conv_s, relu_s):
        return step(replace(CONV, seconds=conv_s, launch_s=0), replace(RELU, seconds=relu_s, launch_s=0))

    sizes = [(a, b) for a in (0.002, 0.03, 0.4) for b in (0.001, 0.02, 0.5)]
    factors = factors_at(learn_factors([(job(a, b), job(3 * a, 5 * b)) for a, b in sizes]), 0.05)
    assert (factors["conv"], factors["elementwise"]) == pytest.approx((3, 5))


def sized(batch, conv_s, relu_s, **fields):
    return step(replace(CONV, seconds=conv_s), replace(RELU, seconds=relu_s), batch=batch, **fields)


def test_each_operation_lies_on_the_line_between_the_two_nearest_batches():
    traces = [sized(64, 9, 9), sized(8, 2, 1, activation_bytes=100), sized(24, 4, 5, activation_bytes=260)]
    between = interpolate(traces, batch=12)
    assert (seconds(between), between.batch, between.activation_bytes) == ([2.5, 2], 12, 140)
    assert between.provenance.basis == "calibrated"
    assert interpolate(traces, batch=24) is traces[2]


def test_image_sizes_are_interpolated_by_area():
    traces = [sized(8, 1, 1, image_size=100), sized(8, 9, 1, image_size=300)]
    assert seconds(interpolate(traces, image_size=200)) == [4, 1]


def test_steps_that_ran_different_kernels_are_interpolated_by_class():
    small = step(replace(CONV, seconds=1), replace(CONV, seconds=1), replace(RELU, seconds=1), batch=8)
    assert seconds(interpolate([small, sized(24, 4, 5)], batch=16)) == [3, 3]


def test_beyond_the_measured_batches_is_a_projection():
    traces = [sized(8, 2, 1), sized(16, 3, 6)]
    above, below = interpolate(traces, batch=32), interpolate(traces, batch=2)
    assert seconds(above) == [5, 16]
    assert seconds(below) == pytest.approx([0.5, 0.25], rel=0.001)
    assert above.provenance.basis == below.provenance.basis == "projected"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"batch": None}, "does not state its batch"),
        ({"device": "t4"}, "they must agree"),
        ({"gradients": (Gradient(800, 0),)}, "only traces of one model"),
    ],
)
def test_different_jobs_are_not_interpolated(other, message):
    with pytest.raises(InputError, match=message):
        interpolate([step(CONV, batch=8), step(CONV, **other)], batch=16)
