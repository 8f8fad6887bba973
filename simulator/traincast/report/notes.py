"""An answer's notes: the few that could change the decision are shown, and the rest wait to be asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from traincast.units import counted

MAX_SHOWN = 3


@dataclass(frozen=True)
class Notes:
    warnings: Sequence[str] = ()  # the question was not understood as it was meant; none is ever left out
    decisive: Sequence[str] = ()  # could change the decision, the likeliest first
    background: Sequence[str] = ()

    @property
    def every(self) -> list[str]:
        return _once([*self.warnings, *self.decisive, *self.background])

    @property
    def shown(self) -> list[str]:
        return _once([*self.warnings, *self.decisive])[: max(MAX_SHOWN, len(_once(self.warnings)))]

    @property
    def rest(self) -> list[str]:
        return self.every[len(self.shown) :]

    def lines(self, *, explain: bool) -> list[str]:
        """Return them as a terminal lists them."""
        lines = [f"- {note}" for note in (self.every if explain else self.shown)]
        return lines if explain or not self.rest else [*lines, f"--explain adds {counted(len(self.rest), 'note')}."]


def _once(notes: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, notes)))
