"""Comparisons and chances, as a sentence says them."""

from collections.abc import Sequence

from traincast.studies.decision.rule import TIE
from traincast.studies.decision.unknowns import Unknown


def listed(names: Sequence[str], joint: str = "and") -> str:
    """Return `a, b and c`."""
    names = [f"({name})" if "," in name and names[1:] else name for name in names]
    return f" {joint} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def at_most(names: Sequence[str], count: int) -> Sequence[str]:
    """Return the names, or the first few and `5 more`."""
    return names if len(names) <= count else [*names[: count - 1], f"{len(names) - count + 1:,} more"]


def chance_words(chance: float) -> str:
    """The tails of the intervals are not known well enough for more."""
    return "over 95%" if chance > 0.95 else "under 5%" if chance < 0.05 else f"{chance:.0%}"


def times_as_fast(ratio: float) -> str:
    """Return `2.8 times as fast`, `7% faster`, `as fast` or `4% slower`."""
    if abs(ratio - 1) < TIE:
        return "as fast"
    if ratio >= 1.5:
        return f"{ratio:.{int(ratio < 10)}f} times as fast"
    return f"{ratio - 1:.0%} faster" if ratio > 1 else f"{1 - ratio:.0%} slower"


def than(comparison: str) -> str:
    """Return a comparison with the word that joins it to what it is against."""
    return f"{comparison} {'as' if 'as ' in comparison else 'than'}"


def times_as_much(ratio: float) -> str:
    """Return `2.8 times as much`, `3% more`, `as much` or `20% less`."""
    if abs(ratio - 1) < 0.0005:
        return "as much"
    if ratio >= 2:
        return f"{ratio:.{int(ratio < 10)}f} times as much"
    return f"{abs(ratio - 1):.{int(abs(ratio - 1) < TIE)}%} {'more' if ratio > 1 else 'less'}"


def range_words(unknown: Unknown) -> str:
    """Return `the hosts' TCP rate, which may be 30% to 210% of what is expected`."""
    low, high = (max(1, 5 * round(20 * share)) for share in unknown.shares)
    return f"{unknown.name}, which may be {low}% to {high}% of what is expected"


def share_near(share: float, limit: float) -> str:
    """Return a percentage with the digits that it takes to tell it from a limit: `79.9%` beside 80%."""
    digits = next((digits for digits in range(3) if f"{share:.{digits}%}" != f"{limit:.{digits}%}"), 0)
    return f"{share:.{digits}%}"
