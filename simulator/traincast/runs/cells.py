"""The cells of one row: their words, the settings among them, and a record of what was read and what was assumed."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from traincast.files.document import key_name, scalar
from traincast.files.table import Row, column_name
from traincast.predict.case import KEYS, TOPOLOGY_KEYS
from traincast.strategies.job import Guess

# Other names for a column: those of experiments and their results.
SYNONYMS = {
    "workload": "model",
    "batch": "batch_per_gpu",
    "device": "gpu",
    "strategy": "sync",
    "network_link": "network",
}
YES_NO = {"yes|y|true|1|on": True, "no|n|false|0|off": False}

# Columns that say where a row is from, or that hold results. Nobody expects them to change a prediction.
_REMARKS = re.compile(
    r"series|job|notes?|comments?|source(_group)?|prediction_notes|(predicted|low|high)_\w+|fits|oom"
    r"|peak_memory_gib|memory_kind|"
)
_DENIED = re.compile(r"\b(no|non|not|without|w o) \w+|\w+ (off|disabled)\b")


@dataclass
class Cells:
    """Each method takes a column's name, and raises InputError for a cell that it cannot read."""

    row: Row
    notes: list[str] = field(default_factory=list)  # the defaults that were taken
    guessed: set[Guess] = field(default_factory=set)
    read: set[str] = field(default_factory=set)

    def text(self, column: str) -> str:
        self.read.add(column)
        return self.row.text(column)

    def count(self, column: str, *, zero: bool = False) -> int | None:
        self.read.add(column)
        return self.row.optional_count(column, zero=zero)

    def number(self, column: str, *, zero: bool = False) -> float | None:
        self.read.add(column)
        return self.row.optional_number(column, zero=zero)

    def words(self, column: str) -> str:
        """Return the cell's words in lower case, without those that it denies: `Ethernet (no RDMA)` is `ethernet`."""
        plain = " ".join(re.findall(r"[a-z\d]+", self.row.text(column)[:200].lower()))
        return " ".join(_DENIED.sub("", plain).split()) or ("no" if plain else "")

    def meaning(self, column: str, meanings: Mapping[str, Any]) -> Any:
        """Return the value of the first pattern that matches whole words of the cell, or None."""
        words = self.words(column)
        found = next((value for pattern, value in meanings.items() if re.search(rf"\b(?:{pattern})\b", words)), None)
        if found is not None:
            self.read.add(column)
        return found

    def assume(self, column: str, default: object) -> None:
        """Note the default that stands for an empty cell or unknown words."""
        given = self.text(column)
        self.notes.append(f"{column}: {f'{given[:60]} is not known' if given else 'not given'}; took {default}")

    def settings(self, also: Iterable[str] = (), but: Collection[str] = ()) -> dict[str, Any]:
        """Return the unread cells whose heading is a setting, a dotted topology key, or one of `also`.

        The columns in `but` stay unread.
        """
        table, values = self.row.table, {}
        named = {column_name(key): key for key in (*KEYS - TOPOLOGY_KEYS, "placement", *also)}
        for column in (one for one in self.unread() if one not in but):
            heading = key_name(table.header[table.columns[column]])
            dotted = "." in heading and heading.partition(".")[0] in TOPOLOGY_KEYS
            if key := heading if dotted else named.get(column_name(heading)):
                is_number = re.fullmatch(r"\d[\d,. ]*", text := self.text(column))
                number = self.number(column, zero=True) if is_number else None
                values[key] = scalar(text) if number is None else int(number) if number.is_integer() else number
        return values

    def unread(self) -> tuple[str, ...]:
        """Return the columns in which the row says something that nothing has read."""
        left = (column for column in self.row.table.columns if column not in self.read)
        return tuple(column for column in left if self.row.text(column) and not _REMARKS.fullmatch(column))
