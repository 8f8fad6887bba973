import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from traincast import progress
from traincast.errors import InputError
from traincast.predict import request as requests
from traincast.workloads.load import load_workload
from traincast.workloads.workload_file import save_workload

BIG = "workloads: [resnet50, alexnet]\ntopology: dgx1-v100\nsweep:\n  devices_per_node: [2, 4, 8, 9]\n  nodes: {}\n"
RUN = [sys.executable, "-m", "traincast", "run"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, traincast):
    """An experiment, and its results from one undisturbed process."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "big.yaml").write_text(BIG.format(list(range(1, 31))))
    done = traincast("run", folder / "big.yaml", "-o", folder, "--workers", 1)
    assert "60 of 240 points could not run" in done.stdout  # a node has no ninth device
    return folder / "big.yaml", (folder / "results.csv").read_bytes()


def test_local_workers_give_identical_results(alone, tmp_path, traincast):
    traincast("run", alone[0], "-o", tmp_path, "--workers", 2)
    assert (tmp_path / "results.csv").read_bytes() == alone[1]


def test_mpi_ranks_give_identical_results(alone, tmp_path, mpirun):
    done = subprocess.run(
        [*mpirun, "-n", "3", *RUN, alone[0], "-o", tmp_path], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count("Wrote") == 1, done.stderr
    assert (tmp_path / "results.csv").read_bytes() == alone[1]


def test_bad_input_under_mpi_is_reported_once(tmp_path, mpirun):
    done = subprocess.run([*mpirun, "-n", "2", *RUN, tmp_path / "no.yaml"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("no such file")) == (2, 1)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_sweep_resumes(alone, tmp_path, traincast, blow):
    command, points = [*RUN, alone[0], "-o", tmp_path, "--workers", "2"], tmp_path / ".points.jsonl"
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not (points.exists() and b"}}" in points.read_bytes()):
            time.sleep(0.005)
        process.send_signal(blow)
        assert b"Traceback" not in process.communicate(timeout=60)[1]  # it returns once the workers have gone too
    assert not (tmp_path / "results.csv").exists()
    traincast("run", alone[0], "-o", tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == alone[1]


def test_a_killed_worker_gives_one_line(alone, tmp_path):
    command, points = [*RUN, alone[0], "-o", tmp_path, "--workers", "2"], tmp_path / ".points.jsonl"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not points.exists():
            time.sleep(0.005)
        worker = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0]
        os.kill(int(worker), signal.SIGKILL)
        (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 2
    assert "a worker was killed" in line
    assert "the same command resumes" in line


def test_progress_shows_on_a_terminal_only_once_the_work_is_slow(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for quiet_s, shown in ((60, False), (0, True)):
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        monkeypatch.setattr(progress, "QUIET_S", quiet_s)
        for _ in progress.tracked(range(3), "[b]Counting"):
            time.sleep(0.05)
        assert ("[b]Counting" in terminal.getvalue() and "3/3" in terminal.getvalue()) == shown


def test_a_measured_run_stands_beside_its_own_point(study, tmp_path):
    (tmp_path / "runs.csv").write_text("nodes,gpus,samples_per_s\n2,16,1000\n4,16,900\n")  # the second uses half nodes
    results = study(topology="dgx1-v100", measured="runs.csv", fit_to_measured=False, sweep={"nodes": [2, 4]})
    two, four = results.table.iloc[0], results.table.iloc[1]
    assert two["measured_samples_per_s"] == 1000
    assert four.isna()["measured_samples_per_s"]
    assert (
        f"1 measured run, throughput is off by a median of {abs(two['samples_per_s'] / 1000 - 1):.1%}"
        in results.summary
    )


def test_a_swept_key_that_changes_nothing_is_named(study):
    keys = {"topology": "dgx1-v100", "nodes": 1, "sweep": {"network.link": ["roce-25g", "roce-100g"], "batch": [5, 10]}}
    summary = study(**keys).summary
    assert "network.link changes nothing here" in summary  # one node uses no network
    assert "batch changes nothing" not in summary
    assert "changes nothing" not in study(**keys | {"nodes": 2}).summary


def test_the_image_size_of_a_trace_that_states_none_cannot_be_swept(study):
    with pytest.raises(InputError, match="image_size cannot be varied"):
        study(topology="dgx1-v100", sweep={"image_size": [112, 224]})


def test_only_new_or_changed_points_are_simulated(study, tmp_path, monkeypatch):
    simulated, predict_row = [], requests.predict_row
    monkeypatch.setattr(requests, "predict_row", lambda request: simulated.append(request) or predict_row(request))

    def sizes_run(nodes, topology="dgx1-v100"):
        simulated.clear()
        study(tmp_path / "out", topology=topology, sweep={"nodes": nodes})
        return [request.case.settings.nodes for request in simulated]

    assert sizes_run([1, 2]) == [1, 2]
    with (tmp_path / "out/.points.jsonl").open("a") as file:
        file.write('\n{"cut sho')
    assert sizes_run([1, 2, 4]) == [4]
    assert sizes_run([1, 2, 4]) == []
    assert sizes_run([2], {"extends": "dgx1-v100", "node": {"nics": 1}}) == [2]
    save_workload(replace(load_workload(tmp_path / "toy.json"), batch=20), tmp_path / "toy.json")
    assert sizes_run([2]) == [2]
