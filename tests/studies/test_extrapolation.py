import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traincast.errors import InputError
from traincast.runs.proxy_models import stand_in
from traincast.runs.series import Estimate, extrapolate
from traincast.runs.table_runs import read_runs, run_of

LEAST = "model,batch_per_gpu,nodes,gpus,samples_per_s\n"
FULL = {
    "model": "vgg16", "framework": "pytorch", "sync": "ddp", "precision": "fp32", "batch_per_gpu": "64", "gpu": "V100",
    "gpus_per_node_installed": "4", "intra_node": "nvlink2", "network": "ethernet-tcp", "network_gbps": "1",
    "nics_per_node": "1", "overlap": "no", "fusion_mib": "25", "servers": "", "server_placement": "",
    "data": "synthetic", "comm_library": "NCCL", "parameters": "", "nodes": "1", "gpus": "1", "samples_per_s": "200",
}  # fmt: skip


def rows_of(folder, content):
    path = folder / "runs.csv"
    if isinstance(content, str):
        path.write_text(content)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([FULL, *((FULL | changes).values() for changes in content)])
    return read_runs(path).rows


def test_a_wire_bound_job_takes_its_compute_plus_its_wire_time(tmp_path):
    asked = {"nodes": "4", "gpus": "4", "samples_per_s": ""}
    slow, fast = extrapolate(rows_of(tmp_path, [{}, asked, asked | {"network_gbps": "2"}]))[1:]
    wire_s = 2 * 3 / 4 * 138_357_544 * 4 / (1e9 / 8 * 1448 / 1514)
    assert slow.samples_per_s == pytest.approx(4 * 64 / (64 / 200 + wire_s), rel=0.05)
    assert fast.samples_per_s == pytest.approx(4 * 64 / (64 / 200 + wire_s / 2), rel=0.05)
    assert slow.low < slow.samples_per_s < slow.high


def test_the_command_keeps_rows_and_order_and_reports_what_it_cannot_predict(tmp_path, traincast):
    rows = ["resnet50;64;2;16;;=1+1", "ResNet-50;64;1;8;2400,5;", "resnet50;64;4;2;;", "mystery;8;2;16;;"]
    (tmp_path / "in.csv").write_text("Runs\n\nModel;Batch per GPU;Nodes;GPUs;Samples/s;Who\n" + "\n".join(rows))
    done = traincast("extrapolate", tmp_path / "in.csv", "-o", tmp_path / "out.csv")
    asked, measured, impossible, unknown = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    low, middle, high = (float(asked[f"{name}_samples_per_s"]) for name in ("low", "predicted", "high"))
    assert 3600 < low < middle < high
    assert middle < 2 * 2400.5
    assert (asked["Who"], asked["Samples/s"], measured["Samples/s"]) == ("'=1+1", "", "2400,5")
    assert float(measured["predicted_samples_per_s"]) == pytest.approx(2400.5, rel=0.01)
    assert impossible["predicted_samples_per_s"] == unknown["predicted_samples_per_s"] == ""
    assert "in.csv:6: gpus: 2 cannot fill 4 nodes" in done.stderr
    assert "needs a measured row" in unknown["prediction_notes"]
    assert "gpu: not given; took v100" in done.stdout


def test_the_command_never_overwrites_its_table(tmp_path, traincast):
    (table := tmp_path / "in.csv").write_text(text := LEAST + "vgg16,64,1,1,200\n")
    assert "this is an input" in traincast("extrapolate", table, "-o", table, status=2).stderr
    assert table.read_text() == text


def test_unknown_words_take_listed_defaults_and_widen_the_interval(tmp_path):
    asked = {"nodes": "2", "gpus": "8", "samples_per_s": ""}
    odd = {"model": "acme-net", "framework": "jax", "gpu": "TPU v9", "precision": "fp4", "comm_library": "xccl"}
    known = extrapolate(rows_of(tmp_path, [{}, asked]))[1]
    fitted, unknown = extrapolate(rows_of(tmp_path, [odd, odd | asked]))
    assert {note.partition(":")[0] for note in unknown.notes} == set(odd)
    assert not known.notes
    assert fitted.samples_per_s == pytest.approx(200, rel=0.01)
    assert unknown.high / unknown.low > 2 * known.high / known.low


@pytest.mark.parametrize(
    ("changes", "gradient_bytes"),
    [({"model": "VGG-19"}, 4 * 143.7e6), ({"model": "llama-7b"}, 4 * 7e9), ({"parameters": "5e7"}, 4 * 5e7)],
)
def test_a_model_that_is_not_built_in_has_gradients_of_its_own_size(tmp_path, changes, gradient_bytes):
    workload = run_of(rows_of(tmp_path, [changes])[0]).case.job().workload
    assert workload.gradient_bytes == pytest.approx(gradient_bytes, rel=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "mobilenet_v2", "vgg19", "resnext50_32x4d"])
def test_listed_sizes_are_torchvisions(name):
    torch, models = pytest.importorskip("torch"), pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in models.get_model(name).parameters())
    assert stand_in(name, None)[1] == pytest.approx(count, abs=0.05e6)


@pytest.mark.parametrize(
    ("network", "transport"),
    [("ipoib-tcp", "tcp"), ("InfiniBand", "rdma"), ("RoCE v2", "rdma"), ("10GbE", "tcp"), ("EFA", "rdma")],
)
def test_a_network_is_known_by_its_words(tmp_path, network, transport):
    row = rows_of(tmp_path, [{"network": network, "nodes": "2", "gpus": "2"}])[0]
    assert run_of(row).case.job().allocation.cluster.nic_link.transport == transport


def test_series_do_not_learn_from_one_another(tmp_path):
    text = "series," + LEAST + "a,vgg16,64,1,1,100\nb,vgg16,64,1,1,200\na,vgg16,64,1,2,\nb,vgg16,64,1,2,\n"
    slow, fast = extrapolate(rows_of(tmp_path, text))[2:]
    assert 170 < slow.samples_per_s < 200
    assert 340 < fast.samples_per_s < 400


@settings(max_examples=60)
@given(
    st.sampled_from(list(FULL)),
    st.sampled_from(["", "0", "3", "-1", "1e-9", "200", "1e12", "nan", "x", "gpt:layers=0", "fsdp", "ps", "gloo"]),
    st.integers(0, 1),
)
def test_a_damaged_cell_gives_an_estimate_or_our_own_error(tmp_path_factory, column, cell, at):
    changes = [{}, {"nodes": "2", "gpus": "8", "samples_per_s": ""}]
    changes[at] |= {column: cell}
    for answer in extrapolate(rows_of(tmp_path_factory.mktemp("table"), changes)):
        assert isinstance(answer, Estimate | InputError)
        assert isinstance(answer, InputError) or 0 < answer.low <= answer.samples_per_s <= answer.high < 1e30


def job_of(folder, **changes):
    header = FULL | {"nodes": "2", "gpus": "8"} | changes
    text = f"{','.join(header)}\n{','.join(header.values())}\n"
    return run_of(rows_of(folder, text)[0]).case.job()


@pytest.mark.parametrize(
    ("column", "cell", "setting", "value"),
    [
        ("sync", "ZeRO-1", "zero_stage", 1),
        ("sync", "DeepSpeed ZeRO stage 2", "zero_stage", 2),
        ("sync", "ZeRO-0", "strategy", "ddp"),
        ("sync", "steps", "strategy", "ddp"),
        ("overlap", "No", "overlap", False),
        ("data", "not real", "data", None),
        ("accumulation", "16", "accumulation", 16),
        ("Cycle time", "3 ms", "cycle_time", 3e-3),
        ("gradient_as_bucket_view", "yes", "gradient_as_bucket_view", True),
    ],
)
def test_cells_are_matched_by_whole_words_and_any_setting_is_a_column(tmp_path, column, cell, setting, value):
    assert getattr(job_of(tmp_path, **{column: cell}).config, setting) == value


def test_words_that_a_cell_denies_or_only_contains_do_not_count(tmp_path):
    assert job_of(tmp_path, precision="fp32 (no AMP)").workload.precision == "fp32"
    for words in ("Ethernet (no RDMA)", "default"):
        assert job_of(tmp_path, network=words).allocation.cluster.nic_link.transport == "tcp"


def test_a_dotted_topology_key_is_a_column(tmp_path):
    cluster = job_of(tmp_path, **{"network.link.latency": "80 us", "node.sockets": "1"}).allocation.cluster
    assert cluster.nic_link.latency_s == pytest.approx(80e-6)


def test_horovods_cycle_follows_from_its_stated_release(tmp_path):
    cycles = [job_of(tmp_path, sync="horovod", comm_library=f"Horovod {at}+NCCL") for at in ("0.19.5", "0.22.0", "")]
    assert [job.config.cycle_time for job in cycles] == [5e-3, 1e-3, 1e-3]


def test_a_column_that_is_not_read_is_named(tmp_path):
    (answer,) = extrapolate(rows_of(tmp_path, "acumulation,notes," + LEAST + "4,mine,vgg16,64,1,1,\n"))
    assert [note for note in answer.notes if "not read" in note] == ["acumulation: not read, so it changes nothing"]


@pytest.mark.parametrize("column", ["sync", "comm_library", "network"])
def test_each_unknown_word_widens_the_interval(tmp_path, column):
    asked = {"nodes": "2", "gpus": "8", "samples_per_s": ""}
    _, known, unknown = extrapolate(rows_of(tmp_path, [{}, asked, asked | {column: "acme"}]))
    assert unknown.notes[-1].startswith(f"{column}: acme is not known; took")
    assert unknown.high / unknown.low > 1.3 * known.high / known.low


def test_a_row_that_the_others_contradict_is_named_and_the_rest_are_met(tmp_path):
    rates = {1: 200, 2: 390, 4: 77, 8: 1500}
    rows = rows_of(tmp_path, LEAST + "".join(f"resnet50,64,1,{gpus},{rate}\n" for gpus, rate in rates.items()))
    one, two, mistyped, eight = extrapolate(rows)
    assert mistyped.notes[0].startswith("line 4 contradicts the other runs")
    assert [each.samples_per_s for each in (one, two, eight)] == pytest.approx([200, 390, 1500], rel=0.01)
