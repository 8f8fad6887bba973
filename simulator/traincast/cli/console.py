"""Terminal output. Names from users' files are printed as text, never as markup or control codes."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from traincast.errors import InputError
from traincast.files.text import printable
from traincast.report.text_table import table_lines


def say(text: str = "", *, bullet: bool = False, aside: bool = False) -> None:
    """Print a paragraph, wrapped on a terminal unless it is indented. An `aside` goes to standard error."""
    stream, line = sys.stderr if aside else sys.stdout, ("- " if bullet else "") + printable(text)
    if stream.isatty() and not line.startswith(" "):
        width = min(120, shutil.get_terminal_size().columns)
        line = textwrap.fill(
            line, width, subsequent_indent="  " if line.startswith("- ") else "", break_long_words=False
        )
    print(line, file=stream)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    print("\n".join(table_lines(header, rows, left)))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def parse_counts(text: str, flag: str) -> list[int]:
    """Return the numbers of a flag such as `--nodes 1,2,4`."""
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"[1-9][0-9]{0,17}", part) for part in parts):
        raise InputError(f'{flag}: "{text}" is not a list of whole numbers above zero, such as 1,2,4')
    return [int(part) for part in parts]
