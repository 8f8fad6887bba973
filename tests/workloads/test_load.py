"""From a name or a file to a workload, and back to a file."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.errors import InputError
from traincast.workloads import workload_file
from traincast.workloads.load import builtin_names, load_workload
from traincast.workloads.workload import lone_step_seconds
from traincast.workloads.workload_file import save_workload

SAMPLE = Path(__file__).parents[1] / "samples/workload-v1.json"


@pytest.mark.parametrize(
    ("spelling", "name"), [("ResNet-50", "resnet50"), ("inception_v3", "inception3"), ("BERT base", "bert-base")]
)
def test_built_in_names_may_be_spelt_loosely(spelling, name):
    assert load_workload(spelling) == load_workload(name)


def test_a_folder_named_like_a_built_in_does_not_hide_it(tmp_path):
    (tmp_path / "resnet50").mkdir()
    assert load_workload("resnet50", folder=tmp_path).name == "resnet50"
    with pytest.raises(InputError, match="holds no trace"):
        load_workload("./resnet50", folder=tmp_path)


def test_a_built_in_loads_without_the_heavy_libraries():
    code = "import sys; from traincast.workloads.load import *; load_workload('vgg16'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "scipy", "numpy"} & set(modules)


def test_the_first_version_of_the_workload_file_still_reads():
    workload = load_workload(SAMPLE)
    assert (workload.compute_s, workload.gradient_bytes, workload.traced.ranks) == (pytest.approx(0.031), 4_000_000, 2)


@pytest.mark.parametrize("name", ["step.json", "step.json.gz"])
def test_a_saved_workload_reads_back_the_same(tmp_path, name):
    workload = load_workload("alexnet", device="a100", precision="amp")
    save_workload(workload, tmp_path / name)
    assert load_workload(name, folder=tmp_path) == workload


def test_results_are_reused_until_a_file_changes(tmp_path):
    step, card = tmp_path / "step.json", tmp_path / "card.yaml"
    step.write_text(SAMPLE.read_text())
    card.write_text("extends: v100\n")

    def load():
        return load_workload("step.json", device="card.yaml", folder=tmp_path)

    first = load()
    assert load() is first
    card.write_text("extends: v100\nfp32: 1 TFLOP/s\n")
    assert load().compute_s > 10 * first.compute_s
    step.write_text(SAMPLE.read_text().replace('"batch": 32', '"batch": 128'))
    assert load().batch == 128


def test_several_files_of_one_job_are_interpolated(tmp_path):
    larger = SAMPLE.read_text().replace('"batch": 32', '"batch": 64').replace('"seconds": 0.02', '"seconds": 0.04')
    (tmp_path / "64.json").write_text(larger)
    assert load_workload([SAMPLE, "64.json"], folder=tmp_path, batch=48).compute_s == pytest.approx(0.041)


def test_a_real_v100_trace_moves_to_within_a_fifth_of_the_same_job_on_an_a100(data):
    traces = data / "traces/kineto"
    moved = load_workload(traces / "resnet50-ddp-1xv100.json.gz", device="a100", precision="tf32")
    assert moved.compute_s == pytest.approx(0.0385, rel=0.2)  # the A100 trace's kernels, from the data's manifest


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet51", {}, 'did you mean "resnet50"?'),
        ("missing/trace.json", {}, "no such file"),
        ("", {}, "neither a file nor a built-in"),
        ([], {}, "no workload given"),
        ("vgg16", {"batch": 0}, "batch: should be greater than or equal to 1"),
        ("vgg16", {"precision": "int8"}, '"int8" is not a precision'),
        ("vgg16", {"device": "h1000"}, 'did you mean "h100"?'),
        ("vgg16", {"device": "cpu"}, 'record it with "traincast trace"'),
        ("bert-base", {"image_size": 64}, "takes no images"),
        (SAMPLE, {"device": "cpu"}, "cannot be moved to a CPU"),
    ],
)
def test_an_impossible_request_is_refused(name, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_workload(name, **settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "version 99 is newer"),
        ('"ready_after": 1', '"ready_after": 3', "gradients[0].ready_after must be from 0 to 2"),
        ('"awaited_before": 1', '"awaited_before": 4', "exchanges[0]"),
        ("0.02", "-0.02", "$.workload.ops[1].seconds"),
        ("0.02", "NaN", "damaged workload file"),
        ('"batch"', '"btach"', "btach"),
    ],
)
def test_a_bad_workload_file_is_refused_with_the_place(tmp_path, old, new, message):
    (tmp_path / "step.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=re.escape(message)):
        load_workload(tmp_path / "step.json")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workload_file, "MAX_WORKLOAD_BYTES", 10_000)
    (tmp_path / "step.json.gz").write_bytes(gzip.compress(SAMPLE.read_bytes() + b" " * 100_000))
    with pytest.raises(InputError, match="larger than the limit of 10 kB"):
        load_workload(tmp_path / "step.json.gz")


@given(st.booleans(), st.integers(0, 900), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_workload_file_is_refused_or_usable(tmp_path_factory, packed, start, length, insert):
    content = gzip.compress(SAMPLE.read_bytes(), mtime=0) if packed else SAMPLE.read_bytes()
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(content[:start] + insert + content[start + length :])
    try:
        workload = workload_file.read_workload(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert lone_step_seconds(workload) > 0


def test_the_command_lists_every_built_in(traincast):
    listed = [line.split()[0] for line in traincast("workload", "list").stdout.splitlines() if line]
    assert set(builtin_names()) <= set(listed)


def test_the_command_saves_a_moved_workload_but_never_over_its_input(traincast, tmp_path):
    output = tmp_path / "moved.json"
    assert "(projected)" in traincast("workload", "save", SAMPLE, "--device", "t4", "--batch", 8, "-o", output).stdout
    assert (load_workload(output).device, load_workload(output).batch) == ("t4", 8)
    assert "this is an input" in traincast("workload", "save", output, "-o", output, status=2).stderr


@pytest.mark.parametrize("source", ["alexnet", SAMPLE, SAMPLE.with_name("trace-v1")])
def test_like_says_so_where_it_has_nothing_to_lend(source):
    plain, lent = load_workload(source), load_workload(source, like="vgg16")
    assert lent.gradients == plain.gradients
    (note,) = set(lent.provenance.notes) - set(plain.provenance.notes)
    assert "like has no effect" in note


@pytest.mark.parametrize("sample", ["fake-v1", "fake-v2"])
def test_a_fake_recording_of_each_version_opens(sample):
    """It is of Linear(256, 512), ReLU and Linear(512, 10) at batch 32, under SGD with momentum."""
    workload = load_workload(str(SAMPLE.with_name(sample)), device="a100")
    assert workload.gradient_bytes == workload.optimizer_bytes == 4 * (257 * 512 + 513 * 10)
    products = sum(op.flops for op in workload.ops if op.kind == "matmul")
    assert (workload.batch, products) == (32, 2 * 32 * (2 * 256 * 512 + 3 * 512 * 10))
