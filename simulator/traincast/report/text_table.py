"""A table as lines of text."""

from collections.abc import Collection, Iterable, Sequence

from traincast.files.text import printable


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], left: Collection[int] = (0,)) -> list[str]:
    """Return columns set right, except those listed in `left`. No cell is ever cut short."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join((cell.ljust if at in left else cell.rjust)(widths[at]) for at, cell in enumerate(line)).rstrip()
        for line in lines
    ]
