"""A command replaces its own earlier output, and no other file."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from calibration.benchmark_logs import perftest_log
from traincast import InputError
from traincast.cli.main import app

SAMPLES = Path(__file__).parents[1] / "samples"
PREDICT = "predict resnet50 -t dgx-a100 --nodes 2"
COMMANDS = {
    "calibrate net.log -o out.yaml": "out.yaml",
    "calibrate net.log -o other.yaml --report out.html": "out.html",
    "device fit run.log -o out.yaml": "out.yaml",
    "export alexnet -t dgx-a100 --devices-per-node 1 -o .": "alexnet.0.et",
    "extrapolate runs.csv -o out.csv": "out.csv",
    "inspect trace -o out.html": "out.html",
    f"{PREDICT} --timeline out.json": "out.json",
    "run study.yaml -o .": "results.csv",
    "topology import slurm.conf -o out.yaml": "out.yaml",
    "topology show dgx-a100 -o out.html": "out.html",
    "workload save alexnet -o out.json": "out.json",
    "workload save alexnet -o out.json.gz": "out.json.gz",
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES / "trace-v1", "trace")
    Path("net.log").write_text(perftest_log("Gb", 92.0))
    settings = {"model": '"alexnet"', "replica_batch": 128, "device_title": '"Tesla V100"'}
    Path("run.log").write_text("".join(f"__exp.{k}__={v}\n" for k, v in settings.items()) + "__results.time__=40\n")
    Path("runs.csv").write_text("model,batch_per_gpu,nodes,gpus,samples_per_s\nalexnet,128,1,1,3000\n")
    Path("slurm.conf").write_text("SwitchName=s Nodes=n[1-4]\n")
    Path("study.yaml").write_text("workloads: alexnet\ntopology: dgx-a100\nnodes: 2\n")


def run(command):
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_an_unrelated_file_is_kept_and_an_earlier_output_is_replaced(command, name):
    output = Path(name)
    output.write_text("my thesis\n")
    with pytest.raises(InputError, match=f"{name}: exists, and is not an earlier output"):
        run(command)
    assert output.read_text() == "my thesis\n"
    output.unlink()
    run(command)
    first = output.stat().st_ino
    run(command)
    assert output.stat().st_ino != first


def test_another_kind_of_output_is_unrelated_too():
    run("workload save alexnet -o out.json")
    with pytest.raises(InputError, match="not an earlier output of this kind"):
        run(f"{PREDICT} --timeline out.json")


def test_results_of_a_newer_version_are_not_replaced():
    run("run study.yaml -o out")
    record = Path("out/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="format version 2 is newer"):
        run("run study.yaml -o out")


@pytest.mark.parametrize("command", [command for command, name in COMMANDS.items() if name == "out.yaml"])
def test_a_file_that_was_edited_is_kept_beside_the_new_one(command):
    run(command)
    run(command)
    assert not list(Path().glob("out.earlier*"))
    edited = Path("out.yaml").read_text().replace("name: out", "name: mine")
    Path("out.yaml").write_text(edited)
    with pytest.warns(UserWarning, match="kept as out.earlier-1.yaml"):
        run(command)
    assert Path("out.earlier-1.yaml").read_text() == edited != Path("out.yaml").read_text()


def test_measurements_typed_into_an_extrapolated_table_are_kept():
    command, table, output = "extrapolate runs.csv -o out.csv", Path("runs.csv"), Path("out.csv")
    table.write_text(table.read_text() + "alexnet,128,1,2,\nalexnet,128,1,4,\n")
    run(command)
    table.write_text(table.read_text().replace(",1,2,", ",1,2,5500"))  # filling in the input loses nothing
    run(command)
    assert not list(Path().glob("out.earlier*"))
    output.write_text(typed := output.read_text().replace(",1,4,", ",1,4,9900"))
    with pytest.warns(UserWarning, match="kept as out.earlier-1.csv"):
        run(command)
    assert Path("out.earlier-1.csv").read_text() == typed != output.read_text()
