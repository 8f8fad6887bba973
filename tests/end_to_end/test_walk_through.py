"""Every `sh` block of the README and the manual runs as a reader would type it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from calibration.benchmark_logs import nccl_log
from calibration.test_health import A100, healthy
from launch.logs import megatron_arguments, megatron_steps
from traincast.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?s)(?:Save\s+\w+\s+as\s+`([^`]+)`:\s+)?```(\w+)\n(.*?)```")
# What a page says that its commands will show, in order.
PROMISES = {
    "fine-tuning.md": ["does not fit", "loss fused", "launch"],
    "choosing-a-network.md": ["Buy ", "EUR"],
    "planning.md": ["--global-batch-size 64", "Rent 2 x dgx-h100"],
    "check.md": ["--overlap-grad-reduce"],
    "calibration.md": ["18 nodes", "calibrated"],
}


def commands_of(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words for words in lines if "traincast" in words and "serve" not in words]  # a server never ends


def case(page):
    """A page that records a job, or whose searches take seconds, runs with the slow tests."""
    slow = re.search(r"(?m)^(mpirun .*)?traincast (trace|plan)", page.read_text("utf-8"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.frameworks] if slow else [])


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """A folder with what the pages take the reader to have: a script, a job's files, and a cluster's logs."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/end_to_end/train.py", "train.py")
    shutil.copy(ROOT / "tests/launch/files/megatron_launch.sh", "pretrain.sh")
    shutil.copy(ROOT / "tests/launch/files/ds_config.json", "ds_config.json")
    shutil.copy(ROOT / "tests/importers/files/scontrol.txt", "slurm.txt")
    Path("train.log").write_text(megatron_arguments() + megatron_steps([2.4] * 10))
    for nodes, name in ((1, "one"), (2, "two"), (4, "four")):
        Path(f"{name}.log").write_text(nccl_log(healthy(nodes, slowdown=1.05).times, nodes, 8, device=A100))


def run(words, request):
    if "trace" not in words:
        done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output
    if words[0] == "mpirun":
        words = request.getfixturevalue("mpirun") + words[1:]
    if "--fake" in words and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(words, capture_output=True, text=True, timeout=900, env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("readers_files")
@pytest.mark.parametrize("page", [case(page) for page in PAGES if "```sh" in page.read_text("utf-8")])
def test_a_page_runs_and_shows_what_it_says(page, request):
    printed = []
    for name, language, block in BLOCK.findall(page.read_text("utf-8")):
        if name:
            Path(name).write_text(block, "utf-8")
        elif language == "sh":
            printed += [run(words, request) for words in commands_of(block)]
        elif language == "text":
            assert printed[-1].startswith(block.strip())
    assert printed
    text = " ".join(" ".join(printed).split())
    for promise in PROMISES.get(page.name, []):
        assert promise in text
        text = text[text.index(promise) :]
