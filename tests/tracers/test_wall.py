"""`trace --fake` leaves every file as it was, however the script writes and however it ends."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tracers.recordings import JOBS, TRACERS, environment, run
from traincast_tracers.output import FAKE_FILE, write_fake

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
FAKE = [*TRACERS, "trace", "--fake"]
WRITER = [sys.executable, JOBS / "writer.py"]
NOBODY = 65534


def tree(*folders):
    paths = [path for folder in folders for path in folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.open("rb").read(2**16)) for path in paths}


@pytest.fixture
def logger():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture
def work(tmp_path, logger):
    """The options that run the writer among real files, which must be the same afterwards."""
    folder = tmp_path / "work"
    for name in ("ckpt/step-100/model.pt", "outputs/model.pt", "data/train.txt", "home/notes", "train.log"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real")
    for name in ("old.pt", "best.pt", "last.pt", "model.tar", "history.bz2", "data/big.bin"):
        (folder / name).write_text("real")
    os.truncate(folder / "data/big.bin", 2**28)
    with closing(sqlite3.connect(folder / "runs.db")) as database, database:
        database.execute("create table best as select 0.1")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:  # another mount
        before = tree(folder, Path(elsewhere))
        yield {"cwd": folder, "HOME": folder / "home", "ELSEWHERE": elsewhere, "LOGGER_PORT": logger.getsockname()[1]}
        assert tree(folder, Path(elsewhere)) == before


def heard(logger):
    try:
        with logger.accept()[0] as client:
            return client.recv(100)
    except BlockingIOError:
        return b""


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("train", 0, "recorded"),
        ("crash", 1, "a fault of the script's"),
        ("exit", 2, "nothing was recorded"),
        ("SIGTERM", 128 + signal.SIGTERM, None),
        ("SIGKILL", 128 + signal.SIGKILL, None),
    ],
)
def test_only_the_recording_comes_out(tmp_path, work, logger, ending, status, words):
    said = run(*FAKE, "-o", tmp_path / "out", "--", *WRITER, ending, status=status, **work).stderr
    assert words in said if words else not said
    assert [path.name for path in (tmp_path / "out").iterdir()] == ([FAKE_FILE] if ending == "train" else [])
    assert not heard(logger)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_killing_the_command_ends_the_script_and_spares_what_others_saved_meanwhile(tmp_path, work, number):
    added = {name: value for name, value in work.items() if name != "cwd"} | {"TMPDIR": tmp_path}
    command = [str(word) for word in (*FAKE, "-o", tmp_path / "out", "--", *WRITER, "wait")]
    with subprocess.Popen(command, cwd=work["cwd"], env=environment(**added), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"waiting\n"
        (tmp_path / "out/other.pt").write_text("real")
        process.send_signal(number)
        assert process.communicate(timeout=60)[0] == b""  # the pipe closes only once the script is gone
    assert process.returncode != 0
    assert (tmp_path / "out/other.pt").read_text() == "real"


def test_a_download_is_explained_in_one_line_and_the_network_can_be_allowed(tmp_path, work, logger):
    [line] = run(*FAKE, "-o", tmp_path / "out", "--", *WRITER, "download", status=2, **work).stderr.splitlines()
    assert "--allow-network" in line
    run(*FAKE, "--allow-network", "-o", tmp_path / "out", "--", *WRITER, "crash", status=1, **work)
    assert heard(logger) == b"loss 1.0"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun inside", "mpirun outside"])
def test_it_works_under_launchers(tmp_path, work, mpirun, launcher):
    trace, first_rank_only = [*FAKE, "-o", tmp_path / "out", "--"], 'test "$RANK$OMPI_COMM_WORLD_RANK" = 1 || exec "$@"'
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "--no-python"]
    start = {
        "torchrun": [*trace, *torchrun, "sh", "-c", first_rank_only, "sh"],
        "mpirun inside": [*trace, *mpirun, "-n", 2, "sh", "-c", first_rank_only, "sh"],
        "mpirun outside": [*mpirun, "-n", 2, *trace],
    }
    run(*start[launcher], *WRITER, "train", **work)
    assert json.loads((tmp_path / "out" / FAKE_FILE).read_text())["facts"]["world_size"] == 2


@needs_root
def test_an_ordinary_user_writes_below_folders_of_others_and_on_mounts_inside_their_own():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        Path(top).chmod(0o755)
        shutil.copytree(Path(sys.modules["traincast_tracers"].__file__).parent, Path(top, "traincast_tracers"))
        own = Path(top, "project/me")
        for name in ("data", "runs", "out"):
            (own / name).mkdir(parents=True)
        (own / "runs/old.pt").write_text("real")
        for path in (own, *own.rglob("*")):
            os.chown(path, NOBODY, NOBODY)
        script = "cat data/set && rm runs/old.pt && echo fake > runs/new.pt && echo fake > data/set && touch ../me/log"
        as_user = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups /usr/bin/python3 -m traincast_tracers"
        mount = f"mount -t tmpfs -o uid={NOBODY},gid={NOBODY} none data && echo real > data/set && chown nobody: data/*"
        line = f"{mount} && {as_user} trace --fake -o out -- sh -c '{script} && echo done'; cat data/set"
        before = tree(own / "runs")
        done = run("unshare", "--mount", "sh", "-c", line, cwd=own, PYTHONPATH=top, HOME=own)
        assert done.stdout.split() == ["real", "done", "real"], done.stderr
        assert tree(own / "runs") == before
        assert not (own / "log").exists()


@pytest.mark.parametrize("bwrap", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_with_no_wall_the_script_is_not_started(tmp_path, work, bwrap):
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}\n")
        (tmp_path / "bwrap").chmod(0o755)
    done = run(*FAKE, "-o", tmp_path / "out", "--", *WRITER, "train", status=2, PATH=tmp_path, **work)
    [line] = done.stderr.splitlines()
    assert "bubblewrap 0.11" in line
    assert "--unprotected" in line


SAVER = """
import contextlib, sys, torch
from shutil import rmtree
from torch import save
from traincast_tracers import FakeTracer
with FakeTracer(sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        rmtree("ckpt", ignore_errors=True)
        save(model.state_dict(), "last.pt")
        torch.save(model, f"new-{step}.pt")
        model(torch.randn(8, 64)).mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("way", ["--unprotected", "FakeTracer"])
def test_without_the_wall_nothing_is_deleted_and_no_checkpoint_is_written(tmp_path, work, way):
    script, out = [sys.executable, "-c", SAVER], tmp_path / "out"
    run(*([*script, out] if way == "FakeTracer" else [*FAKE, way, "-o", out, "--", *script]), **work)
    assert (out / FAKE_FILE).exists()


def test_without_the_wall_nothing_is_deleted_before_torch_is_imported(tmp_path, work):
    script = [sys.executable, "-c", "import shutil; shutil.rmtree('ckpt')"]
    done = run(*FAKE, "--unprotected", "-o", tmp_path / "out", "--", *script, status=1, **work)
    assert "may not delete or replace a real file" in done.stderr


TWO_BLOCKS = """
import torch
from traincast_tracers import FakeTracer
for width in (64, 128):
    with FakeTracer(f"width-{width}") as tracer:
        tracer.record(torch.nn.Linear(width, width), torch.randn(4, width))
"""


def test_of_a_scripts_own_recordings_the_last_comes_out_and_that_is_said(tmp_path, work):
    done = run(*FAKE, "--name", "mine", "-o", tmp_path / "out", "--", sys.executable, "-c", TWO_BLOCKS, **work)
    assert "keeps only the last" in done.stderr
    assert "no trace was written" not in done.stderr
    recording = (tmp_path / "out" / FAKE_FILE).read_text()
    assert "[128,128]" in recording
    assert '"mine"' in recording


@needs_root
def test_a_recording_that_cannot_be_written_is_a_failure(tmp_path):
    (tmp_path / "out").mkdir()
    line = 'mount -t tmpfs -o size=4k none out && head -c 4096 /dev/zero > out/full && exec "$@"'
    command = [*FAKE, "-o", "out", "--", sys.executable, "-c", SAVER]
    done = run("unshare", "--mount", "sh", "-c", line, "sh", *command, status=2, cwd=tmp_path)
    assert done.stderr.splitlines()[-1].endswith("cannot be written: no space left on device")
    assert "Traceback" not in done.stderr


def test_an_earlier_recording_is_kept_unless_it_is_the_same(tmp_path):
    for operations in ([1], [1], [2]):
        write_fake(tmp_path, {"notes": [], "operations": operations})
    kept = {path.parent.name: json.loads(path.read_text())["operations"] for path in tmp_path.rglob(FAKE_FILE)}
    assert kept == {"earlier-1": [1], tmp_path.name: [2]}
