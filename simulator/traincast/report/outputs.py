"""What a study hands over, and the files that it becomes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import yaml

from traincast.errors import InputError, too_new
from traincast.files.document import Document
from traincast.files.output import UNRELATED, start_of, write_files
from traincast.files.table import csv_text
from traincast.report.page import MARK, Block, Folded, Text, render_page

FORMAT, VERSION = "traincast-results", 1
RECORD = "run.json"
_RECORD_START = re.compile(rf'\W*format": "{FORMAT}",\s*"version": (\d{{1,9}})')


@dataclass(frozen=True)
class Report:
    title: str
    subtitle: str
    blocks: Sequence[Block]
    table: pd.DataFrame  # results.csv
    summary: Sequence[str]  # for the terminal
    inputs: Mapping[Path, str] = field(default_factory=dict)  # files read, besides the experiment, and their SHA-256
    record: Mapping[str, object] = field(default_factory=dict)  # all else that it takes to repeat the run
    timeline: str | None = None  # a Chrome trace
    explained: Sequence[str] = ()  # the summary with every note, where it leaves some out


def check_folder(folder: Path) -> None:
    """Raise InputError if writing results there would replace a file that traincast did not write."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder; choose another output")
    earlier = _RECORD_START.match(start_of(folder / RECORD))
    if earlier and int(earlier[1]) > VERSION:
        raise InputError(f"{folder / RECORD}: {too_new(int(earlier[1]), VERSION)}")
    for path in (folder / name for name in (RECORD, "results.csv", "timeline.json", "report.html")):
        if path.exists() and not (MARK in start_of(path) if path.suffix == ".html" else earlier):
            raise InputError(f"{path}: {UNRELATED}")


def write_report(report: Report, document: Document, folder: Path) -> None:
    """Write report.html, results.csv, and run.json, which records what it takes to repeat the run."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "traincast": version("traincast"),
        "experiment": document.data,
        "inputs": {str(path): digest for path, digest in report.inputs.items()},
        **report.record,
    }
    written = yaml.safe_dump(document.data, sort_keys=False, default_flow_style=None, allow_unicode=True)
    repeat = Folded("The experiment that made this report", [Text(written, "code")])
    table = report.table.astype(object)
    contents = {
        folder / RECORD: json.dumps(record, indent=1),
        folder / "results.csv": csv_text(list(table.columns), table.where(table.notna(), None).to_numpy().tolist()),
        folder / "report.html": render_page(report.title, report.subtitle, [*report.blocks, repeat]),
    }
    timeline = folder / "timeline.json"
    write_files(
        contents | ({timeline: report.timeline} if report.timeline else {}),
        marks=None,  # by check_folder, since results.csv has no room for one
        inputs=[Path(document.origin), *report.inputs],
    )
    if not report.timeline:
        timeline.unlink(missing_ok=True)  # an earlier run's
