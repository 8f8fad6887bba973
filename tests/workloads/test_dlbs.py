"""Reading DLBS logs, and fitting a device to logs and traces."""

import math
from dataclasses import replace as replace_field

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from traincast.devices.catalogue import load_device
from traincast.errors import InputError
from traincast.workloads.device_fit import fit_device
from traincast.workloads.dlbs import read_dlbs, read_dlbs_logs
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Provenance, lone_step_seconds
from traincast.workloads.workload_file import save_workload

LOG = """\
__exp.model__="vgg16"
__exp.status__="ok"
__exp.phase__="training"
__exp.dtype__="float16"
__exp.device_title__="Tesla P100-PCIE-16GB"
__exp.gpus__="0,1,2,3"
__exp.num_nodes__=2
__exp.replica_batch__=32
step 10 of 100
__results.time__= 250.0
"""


def read(tmp_path, text):
    (tmp_path / "run.log").write_text(text)
    return read_dlbs(tmp_path / "run.log")


def test_a_log_of_two_nodes_counts_all_its_gpus(tmp_path):
    run = read(tmp_path, LOG)
    assert (run.model, run.device, run.gpus, run.nodes, run.batch) == ("vgg16", "p100-pcie", 8, 2, 32)
    assert (run.precision, run.step_s, run.samples_per_s) == ("fp16", 0.25, 8 * 32 / 0.25)


def test_real_logs_give_the_throughput_that_they_print(data):
    runs = {(run.model, run.precision, run.batch): run for run in read_dlbs_logs([data / "dlbs"])}
    assert len(runs) == 5
    assert {(run.device, run.gpus) for run in runs.values()} == {("rtx-2080-super", 1)}
    assert runs["resnet50", "fp16", 16].samples_per_s == pytest.approx(206.45)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "not a DLBS log"),
        (LOG.partition("step")[0], "did not finish"),
        (LOG + '__exp.status__="failure"', 'run.log:11: exp.status: the run ended with "failure"'),
        (LOG.replace("training", "inference"), "run.log:3: exp.phase"),
        (LOG.replace("250.0", "nan"), "run.log:10: results.time"),
        (LOG.replace("=32", "=-32"), "run.log:8: exp.replica_batch"),
        (LOG.replace("float16", "int8"), "run.log:4: exp.dtype"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_unusable_log_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(st.integers(0, len(LOG)), st.integers(0, 12), st.text('"-_=.\\\n019einf', max_size=5))
def test_a_damaged_log_is_refused_or_sane(tmp_path_factory, start, length, insert):
    try:
        run = read(tmp_path_factory.getbasetemp(), LOG[:start] + insert + LOG[start + length :])
    except InputError as error:
        assert "run.log" in str(error)
    else:
        assert all(0 < value < math.inf for value in (run.step_s, run.samples_per_s, run.gpus, run.nodes, run.batch))


@pytest.mark.parametrize("left_out", range(4))
def test_a_device_fitted_to_three_logs_predicts_the_fourth(data, left_out):
    runs = [run for run in read_dlbs_logs([data / "dlbs"]) if run.precision == "fp32"]
    held_out = runs[left_out]
    fitted, comparisons = fit_device(load_device(held_out.device), [], [run for run in runs if run is not held_out])
    assert all(each.after_s == pytest.approx(each.measured_s, rel=0.1) for each in comparisons)
    predicted = load_workload(held_out.model, device=fitted, batch=held_out.batch)
    assert lone_step_seconds(predicted) == pytest.approx(held_out.step_s, rel=0.07)


def measured_with_slow_products(name):
    """A made-up trace of a GPU whose matrix products take twice as long as its data sheet suggests."""
    step = load_workload(name, device="a100")
    ops = tuple(replace(op, seconds=op.seconds * (2 if op.kind == "matmul" else 1)) for op in step.ops)
    return replace(step, ops=ops, provenance=Provenance("measured", "A test."))


def test_a_device_fitted_to_one_trace_carries_over_to_another_model(traincast, tmp_path):
    save_workload(measured_with_slow_products("bert:layers=2"), tmp_path / "step.json")
    traincast("device", "fit", tmp_path / "step.json", "-o", tmp_path / "mine.yaml")
    moved = load_workload("bert-large", device="mine.yaml", folder=tmp_path)
    assert moved.device == "mine"
    assert moved.compute_s == pytest.approx(measured_with_slow_products("bert-large").compute_s, rel=0.02)
    again = load_workload("step.json", device="mine.yaml", folder=tmp_path)
    assert again.compute_s == load_workload(tmp_path / "step.json").compute_s


def test_a_trace_without_shapes_is_fitted_through_the_same_job_on_a_known_gpu():
    trace = measured_with_slow_products("bert:layers=2")
    bare = replace(trace, ops=tuple(replace(op, flops=None, bytes=None) for op in trace.ops))
    with pytest.raises(InputError, match="--reference"):
        fit_device(load_device("a100"), [bare], [])
    fitted, _ = fit_device(load_device("a100"), [bare], [], reference=load_workload("bert:layers=2"))
    factors = {kind: factor for _, kind, factor in fitted.factors}
    assert (factors["matmul"], factors["norm"]) == pytest.approx((2, 1), rel=0.05)


def test_only_one_gpu_is_fitted_at_a_time(tmp_path):
    run = read(tmp_path, LOG)
    with pytest.raises(InputError, match="runs on one GPU"):
        fit_device(load_device("p100"), [], [run])
    alone = replace_field(run, gpus=1)
    with pytest.raises(InputError, match="different GPUs"):
        fit_device(load_device("p100"), [], [alone, replace_field(alone, device="t4")])
