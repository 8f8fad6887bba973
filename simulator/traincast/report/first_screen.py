"""What an answer opens with, on a page and on a terminal alike: one recommendation, one table, and a few notes."""

from collections.abc import Sequence
from dataclasses import dataclass

from traincast.report.notes import Notes
from traincast.report.page import Block, Bullets, Folded, TableBlock, Text
from traincast.report.text_table import table_lines
from traincast.units import counted


@dataclass(frozen=True)
class FirstScreen:
    surprises: Sequence[str]  # measured runs that are far from what was expected
    answer: str
    support: Sequence[str]
    table: TableBlock | None  # holds every option that the text names
    notes: Notes
    found: bool = True  # whether there is anything to recommend

    def blocks(self) -> list[Block]:
        return [
            *(Text(line, "warning") for line in self.surprises),
            Text(self.answer, "answer" if self.found else "warning"),
            *(Text(line) for line in self.support if line),
            *filter(None, [self.table]),
            *note_blocks(self.notes),
        ]

    def lines(self, *, explain: bool) -> list[str]:
        lines = [*self.surprises, self.answer, *filter(None, self.support), ""]
        if table := self.table:
            rows = [[str(cell).replace("\n", ", ") for cell in row] for row in table.rows]
            lines += [*(f"  {line}" for line in table_lines(table.header, rows, range(table.text_columns))), ""]
        return [*lines, *self.notes.lines(explain=explain)]


def note_blocks(notes: Notes) -> list[Block]:
    blocks: list[Block] = [Text(note, "warning") for note in notes.shown if note in notes.warnings]
    if others := [note for note in notes.shown if note not in notes.warnings]:
        blocks.append(Bullets(others))
    return [*blocks, Folded(counted(len(notes.rest), "more note"), [Bullets(notes.rest)])] if notes.rest else blocks
