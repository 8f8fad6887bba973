"""The one error that users see: bad input, with its place and its cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, flag or request cannot be used. The command line prints the message and exits 2."""


class InputWarning(UserWarning):
    """Something that the user must know about their files. The command line prints the message once."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown `word`: the nearest known one, or else the choices."""
    choices = sorted(known)
    if near := get_close_matches(word.lower(), choices, n=1, cutoff=0.7):
        return f'did you mean "{near[0]}"?'
    return "choose from " + ", ".join(choices)


def too_new(version: int, newest: int) -> str:
    """Return the cause to give for a file of a later format version."""
    return f"format version {version} is newer than this traincast reads ({newest}); upgrade traincast"
