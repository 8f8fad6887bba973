"""The pieces of a reference page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
# What a key means, where its declaration does not say.
MEANINGS: dict[str, dict[str, str]] = yaml.safe_load((Path(__file__).parent / "meanings.yaml").read_text("utf-8"))


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`{str(word).lower() if isinstance(word, bool) else word}`" for word in words)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
