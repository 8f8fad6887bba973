"""Each command that needs no extra, once. `make test-oldest` runs this on the lowest declared dependencies."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from traincast.cli.main import app, main

SAMPLES = Path(__file__).parents[1] / "samples"
TABLE = (
    "series;model;gpu;batch_per_gpu;nodes;gpus;samples_per_s\né;resnet50;V100;64;1;1;360,5\né;resnet50;V100;64;1;8;\n"
)
LOG = "# nThread 1 nGpus 1\n" + "".join(f"#  Rank {n} Pid 1 on host{n} device 0 [0x00] Tesla V100\n" for n in range(2))
LOG += "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
for size in (2**power for power in range(10, 30, 2)):
    microseconds = 20 + size / 10e3
    LOG += (
        f"{size} {size // 4} float sum -1"
        + f" {microseconds:.1f}{f' {size / microseconds / 1e3:.2f}' * 2} 0" * 2
        + "\n"
    )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "runs.csv").write_bytes(TABLE.encode("cp1252"))
    (tmp_path / "all_reduce.log").write_text(LOG)
    (tmp_path / "step.json.gz").write_bytes(gzip.compress((SAMPLES / "workload-v1.json").read_bytes()))
    shutil.copy(SAMPLES.parent / "launch/files/megatron_launch.sh", tmp_path)
    (tmp_path / "train.log").write_text(" iteration 9/ 10 | elapsed time per iteration (ms): 19000.0 |\n")
    monkeypatch.chdir(tmp_path)

    def run_(line, status=0):
        monkeypatch.setattr(sys, "argv", ["traincast", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed.err if status else printed.out

    return run_


def test_every_command_has_help_and_a_misspelt_flag_is_a_usage_error(run):
    for name, command in get_command(app).commands.items():
        for inner in getattr(command, "commands", [""]):
            assert "Usage:" in run(f"{name} {inner} --help")
    assert "--nodse" in run("predict resnet50 --nodse 2", status=2)


@pytest.mark.parametrize(
    ("line", "printed", "written"),
    [
        ("init new", "Next: traincast run", "new/experiment.schema.json"),
        ("run experiment-v1.yaml -o out", "resnet50", "out/report.html"),
        ("predict step.json.gz -t topology-v1.yaml --nodes 2", "samples/s", None),
        ("check train.log -t dgx-h100 --from megatron_launch.sh -o out", "healthy", "out/report.html"),
        ("inspect trace-v1 -o trace.html", "step", "trace.html"),
        ("extrapolate runs.csv -o filled.csv", "with a prediction", "filled.csv"),
        ("calibrate all_reduce.log -o fitted.yaml", "fitted.yaml", "fitted.yaml"),
        ("collective all-reduce -t dgx-h100 --nodes 2 --bytes 1MiB", "GB/s", None),
        ("topology show dgx1-v100 -o cluster.html", "Wrote cluster.html", "cluster.html"),
        ("device show device-v1.yaml", "lab-card", None),
    ],
    ids=lambda value: str(value).split(" ")[0],
)
def test_a_command_gives_its_result(run, line, printed, written):
    assert printed in run(line)
    assert written is None or Path(written).stat().st_size


def test_a_language_model_is_predicted(run):
    (row,) = json.loads(run("predict llama-3-8b -t dgx-h100 --nodes 1 --tp 2 --pp 2 --global-batch 8 --json"))
    assert 0 < row["mfu"] < 1
