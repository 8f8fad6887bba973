"""The manual is short, its links lead somewhere, and its reference and figures are those of the code."""

import json
import re

import pytest
from benchmarks.doc_tables import EVIDENCE, README
from scripts.reference.interfaces import explained
from scripts.reference.markdown import ROOT
from scripts.reference.pages import FOLDER, pages
from typer.testing import CliRunner

from launch.logs import megatron_arguments, megatron_steps
from traincast.cli.main import app

MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *EVIDENCE.parent.glob("*.md")]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def percents(page, label):
    """Return the percentages in the first row of a page that has a cell with this label."""
    row = next(line for line in prose(page).splitlines() if re.match(rf"(\|[^|]*)?\| {re.escape(label)} \|.*%", line))
    return [float(figure) for figure in re.findall(r"([\d.]+)%", row)]


def test_the_manual_has_at_most_14000_words():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 14_000


def test_the_reference_is_up_to_date():
    written = {page.name: page.read_text("utf-8") for page in FOLDER.iterdir()}
    assert written == pages(), "run: python -m scripts.reference"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in EVERY_PAGE:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", prose(README)))
    assert linked == {page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")}


def test_the_code_names_only_pages_that_exist():
    folders = ("simulator", "tracers", "benchmarks", "scripts", "experiments", "topologies")
    files = [one for folder in folders for kind in ("*.py", "*.yaml") for one in (ROOT / folder).rglob(kind)]
    named = {name for one in files for name in re.findall(r"(?<![\w/:])docs/[\w/-]+\.md", one.read_text("utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_table_of_the_evidence_has_rows_and_one_place():
    tables = re.findall(r"(?s)<!-- ([\w-]+) -->\n(.*?)<!-- /\1 -->", prose(EVIDENCE) + prose(README))
    assert 0 < len(tables) == len(dict(tables))
    assert [name for name, table in tables if len(table.splitlines()) < 3] == []


def test_the_benchmarks_write_the_tables_that_the_pages_hold():
    code = "".join(one.read_text("utf-8") for one in EVIDENCE.parent.rglob("*.py"))
    held = set(re.findall(r"<!-- ([\w-]+) -->", prose(EVIDENCE) + prose(README)))
    assert set(re.findall(r'(?:show|write)_table\("([\w-]+)"', code)) <= held
    assert [name for name in held if f'"{name}"' not in code] == []


@pytest.mark.parametrize(
    ("headline", "row"),
    [("One GPU", "One GPU"), ("One node", "One node"), ("Two nodes", "Up to two nodes")],
)
def test_the_readme_rounds_the_measured_accuracy(headline, row):
    assert percents(README, headline) == pytest.approx(percents(EVIDENCE, row)[:2], abs=0.5)


@pytest.mark.parametrize(
    ("command", "sections"),
    [
        ("check train.log -t dgx-h100 --json", ["check --json"]),
        (
            "plan gpt2 -t aws-p3 --nodes 1 --global-batch 8 --tokens 1B --top 1 --json",
            ["predict --json", "plan --json, besides those of predict"],
        ),
    ],
)
def test_the_reference_explains_keys_that_the_interface_does_not_list(command, sections, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(megatron_arguments(num_layers=2) + megatron_steps([0.3] * 10))
    printed = json.loads(CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout)
    keys = set(printed[0] if isinstance(printed, list) else printed)
    assert keys - set().union(*map(explained, sections)) == set()
