"""The pages of the reference, by file name."""

from scripts.reference import catalogues, interfaces, keys
from scripts.reference.markdown import ROOT

FOLDER = ROOT / "docs/reference"
NOTICE = "<!-- Written by `python -m scripts.reference`. Change the code, or scripts/reference/meanings.yaml. -->"
WRITERS = {
    "commands.md": interfaces.commands,
    "settings.md": keys.settings,
    "ready-made.md": catalogues.ready_made,
    "topology.md": keys.topologies,
    "experiment.md": keys.experiments,
    "tables.md": keys.tables,
    "results.md": interfaces.results,
    "python.md": interfaces.python,
    "formats.md": keys.formats,
    "limits.md": catalogues.limits,
}


def pages() -> dict[str, str]:
    return {name: "\n\n".join([NOTICE, *paragraphs()]) + "\n" for name, paragraphs in WRITERS.items()}
