import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from typer.main import get_command

from traincast.cli.main import app
from traincast.files.document import read_document

ROOT = Path(__file__).parents[2]


def shell(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url_each_run_without_torch(tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    shell(sys.executable, "-m", "venv", tmp_path / "env")
    pip, command = (tmp_path / "env/bin" / name for name in ("pip", "traincast"))
    shell(pip, "wheel", "--no-deps", "-w", tmp_path, ROOT)
    for number, source in enumerate([*tmp_path.glob("traincast-*.whl"), f"git+{ROOT.as_uri()}"]):
        shell(pip, "install", "--no-compile", *["--force-reinstall", "--no-deps"] * number, source)
        assert "and vgg16 need infiniband" in shell(command, "run", "four-cnns", "-o", str(number), cwd=tmp_path)
        assert (tmp_path / f"{number}/report.html").exists()
    done = subprocess.run(
        [command, "trace", "--model", "resnet50", "-o", "t"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, "[trace]" in done.stderr) == (2, True)


def commands(group, path=()):
    for name, command in group.commands.items():
        yield from commands(command, (*path, name)) if hasattr(command, "commands") else [((*path, name), command)]


def test_every_command_shows_an_example():
    for path, command in commands(get_command(app)):
        assert re.search(rf"(?s)Examples?:.*traincast {' '.join(path)}", command.help), path


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "traincast", "--help"], capture_output=True, text=True
    )
    assert "predict" in done.stdout
    assert not re.search(r"\| +(pandas|plotly|torch|scipy)$", done.stderr, re.MULTILINE)


def test_init_writes_a_study_that_runs_and_overwrites_nothing(tmp_path, traincast):
    traincast("init", tmp_path)
    assert "resnet50 scales to" in traincast("run", "experiment.yaml", cwd=tmp_path).stdout
    assert "exists already" in traincast("init", tmp_path, status=2).stderr


def test_the_schemas_accept_our_files_and_refuse_a_misspelt_key(tmp_path, traincast):
    traincast("init", tmp_path)
    topology, experiment = (
        json.loads((tmp_path / f"{kind}.schema.json").read_text()) for kind in ("topology", "experiment")
    )
    for schema, folder, starter in ((topology, "topologies", "cluster"), (experiment, "experiments", "experiment")):
        for path in [*(ROOT / folder).glob("*.yaml"), tmp_path / f"{starter}.yaml"]:
            jsonschema.validate(read_document(path).data, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"node": {"devises": 8}}, topology)


def test_the_documented_python_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert "efficiency" in shell(sys.executable, "-c", example, cwd=tmp_path)
    assert (tmp_path / "throughput.html").exists()
