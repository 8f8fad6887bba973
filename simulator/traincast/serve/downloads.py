"""The files that the page hands out: a report, an experiment, and a launch."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from traincast.launch.write.files import LAUNCH_FOLDER, WRITERS, launch_of
from traincast.launch.write.launch import comment
from traincast.report.page import Block, Bullets, Folded, Heading, TableBlock, Text, render_page
from traincast.report.sweeps.model_charts import step_blocks
from traincast.report.wording import listed
from traincast.serve import view
from traincast.serve.answer import Reply, at_other_sizes
from traincast.serve.question import ControlError
from traincast.studies.comparison import RUN_KEYS
from traincast.studies.sweeps.step_detail import step_detail


def report(answer: Reply, pinned: Sequence[Reply]) -> str:
    """Return an offline page of the pinned options, and of the present one in full."""
    options, sizes = _options(answer, pinned), list(at_other_sizes(answer))
    with answer.question.read():
        tiles, notes = view.tiles(answer), view.notes(answer)
        said = " ".join(f"{tile.name}: {tile.figure} ({tile.detail})." for tile in tiles if tile.figure != "-")
        blocks: list[Block] = [Text(said, "answer")]
        if options[1:]:
            table = view.options_table(options)
            blocks.append(TableBlock(table.header, table.rows, table.text_columns, marked=[0]))
            blocks.append(Text("The rest of this page is about the marked option.", "note"))
        blocks += [Bullets(notes.shown), Heading("Scaling"), view.scaling_chart(answer, sizes)]
        blocks += [Heading("The step"), view.step_chart(answer)]
        blocks += step_blocks(step_detail(answer.predicted.request), "One step.")
        blocks += [Heading("To repeat it"), Text("\n".join(one.question.command() for one in options), "code")]
        blocks += [Folded("The other assumptions", [Bullets(notes.rest)])]
        return render_page(view.title(answer), f"{view.subtitle(answer)}. Ranges are 80% intervals.", blocks)


def experiment(answer: Reply, pinned: Sequence[Reply]) -> str:
    """Return an experiment of the present model: its pinned options as machines, or else its scaling curve."""
    options = _options(answer, pinned)
    same = [one for one in options if one.case.workload_name == answer.case.workload_name]
    of_run = {key: value for key, value in answer.question.values.data.items() if key.partition(".")[0] in RUN_KEYS}
    data: dict[str, Any] = {"workloads": _model(answer), **of_run}
    if measured := answer.question.typed.get("measured"):
        data["measured"] = measured.split()
    if same[1:]:
        data["sweep"] = {"machine": [_keys(one) | {"nodes": one.row["nodes"]} for one in same]}
    else:
        data |= _keys(answer) | {"sweep": {"nodes": [row["nodes"] for row in at_other_sizes(answer)]}}
    lines = [comment('Run it with "traincast run experiment.yaml", beside any files that it names.')]
    if others := {_model(one): None for one in options if one not in same}:
        lines.append(comment(f"Left out, since an experiment's machines share one model: {listed(list(others))}."))
    return "\n".join([*lines, yaml.safe_dump(data, sort_keys=False, allow_unicode=True)])


def _options(answer: Reply, pinned: Sequence[Reply]) -> list[Reply]:
    return [answer, *(one for one in pinned if one.question.typed != answer.question.typed)]


def _model(answer: Reply) -> str:
    name = answer.case.workload_name[0]
    return "config.json" if Path(name) == answer.question.folder else answer.question.shown(name)


def _keys(answer: Reply) -> dict[str, Any]:
    """Return the cluster and the settings, with those that dropped files gave."""
    return {"topology": answer.question.typed["topology"], **answer.found.asked.values.data}


def launch(answer: Reply) -> bytes:
    """Return launch/ as a ZIP file. Raises ControlError if none is written for this job."""
    with answer.question.read():
        if not (written := launch_of(answer.case)):
            raise ControlError("", f"launch files are written for a transformer under {listed(list(WRITERS), 'or')}")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in written.files.items():
            archive.writestr(f"{LAUNCH_FOLDER}/{name}", answer.question.shown(text))
        if written.differences:
            archive.writestr(f"{LAUNCH_FOLDER}/differences.txt", "\n".join([*written.differences, ""]))
    return content.getvalue()
