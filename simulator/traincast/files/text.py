"""Text files as editors, terminals and Windows save them."""

import hashlib
import os
import re
import warnings
from pathlib import Path

from traincast.errors import InputError, InputWarning
from traincast.files.confined import reachable
from traincast.units import MIB, format_bytes

MAX_TEXT_BYTES = 64 * MIB

# Unicode, and Windows' code pages for Western European languages and Japanese. Each further one makes a file with a
# single accented word likelier to be misread.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp932")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def printable(text: object) -> str:
    """Return text without the control codes that a terminal would obey."""
    return _CONTROL.sub("?", str(text))


def hyphenated(text: str) -> str:
    """Return a choice or a ready-made name as traincast spells it: `Leaf_Spine` is `leaf-spine`."""
    return "-".join(text.lower().replace("_", " ").split())


def is_yaml(name: object) -> bool:
    """Whether a name that may also be a catalogue's means a file."""
    return str(name).lower().endswith((".yaml", ".yml"))


def path_from(folder: Path, name: str | Path) -> Path:
    """Return the path that a user means by `name`, from `folder`."""
    return reachable(folder / os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's content. Raises InputError if it cannot be read or holds more than `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    if len(content) > limit:
        raise InputError(f"{path}: larger than the limit of {format_bytes(limit)} for this kind of file")
    return content


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encoding(content: bytes, limit: int) -> str | None:
    visible = content.translate(None, b"\x1a\x1b")  # chardet takes an end-of-file mark or colour codes for binary
    if visible.isascii() and visible.translate(None, b"\t\n\r").decode().isprintable():
        return "ascii"
    import chardet  # it takes a tenth of a short command's time to load and run

    return chardet.detect(visible, include_encodings=_ENCODINGS, max_bytes=limit)["encoding"]


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a file's text with plain newlines and spaces, and without a byte-order mark or colour codes.

    It warns when a code page had to be guessed, since a few letters can fit more than one.
    """
    content = read_bytes(path, limit)
    encoding = _encoding(content, limit)
    if not encoding or "\0" in (text := content.decode(encoding, errors="replace")):
        raise InputError(f"{path}: not a text file; save it as UTF-8")
    if not text.isascii() and not encoding.lower().startswith("utf"):
        advice = "if a name looks wrong, save it as UTF-8"
        warnings.warn(f"{path} was read as {encoding}; {advice}.", InputWarning, stacklevel=1)
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")
    return COLOUR_CODE.sub("", text)
