"""The tables of measured figures in benchmarks/README.md are written by the benchmarks that measure them."""

import re
from collections.abc import Sequence
from pathlib import Path

EVIDENCE = Path(__file__).with_name("README.md")
README = Path(__file__).parents[1] / "README.md"


def write_table(name: str, rows: Sequence[Sequence[object]], page: Path = EVIDENCE) -> None:
    """Replace what stands between a page's two comments of that name. The first row is the header."""
    header, *lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
    table = "\n".join([f"<!-- {name} -->", header, "|---" * len(rows[0]) + "|", *lines, f"<!-- /{name} -->"])
    text, count = re.subn(rf"(?s)<!-- {name} -->.*<!-- /{name} -->", lambda _: table, page.read_text("utf-8"))
    if not count:
        raise LookupError(f"{page} has no table named {name}")
    page.write_text(text, "utf-8")


def show_table(name: str, rows: Sequence[Sequence[object]], write: bool, page: Path = EVIDENCE) -> None:
    """Print a table, and put it in its page if asked to."""
    print(*(" | ".join(map(str, row)) for row in rows), sep="\n", end="\n\n", flush=True)
    if write:
        write_table(name, rows, page)
