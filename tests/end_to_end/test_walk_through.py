import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from traincast.cli.main import app

PAGE = (Path(__file__).parents[2] / "docs/choosing-a-network.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)\n```", PAGE, re.DOTALL)


def test_the_commands_of_choosing_a_network_say_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("network.yaml").write_text(*blocks("yaml"))
    runs = [CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False) for line in blocks("sh")]
    assert [run.exit_code for run in runs] == [0, 0, 0]
    look, study, compressed = (run.stdout for run in runs)
    before, after = (re.search(r"^ *8 +64 .*\) +([\d.]+)% .*", text, re.MULTILINE) for text in (look, compressed))
    assert "communication" in before[0] and float(after[1]) > float(before[1])
    assert study.startswith(*blocks("text")) and "EUR" in Path("network/report.html").read_text()
