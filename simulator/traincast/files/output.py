"""Writing results so that a full disk or an interrupt leaves earlier ones whole."""

import hashlib
import io
import itertools
import os
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

from traincast.errors import InputError, InputWarning
from traincast.files.packed import unpacked_start
from traincast.units import KIB

MARKED_BYTES = 64 * KIB  # a file's mark is this near its start
UNRELATED = "exists, and is not an earlier output of this kind; move it or choose another output"
_SEAL = "# Checksum, by which traincast tells whether this file was edited: "


def sealed(text: str) -> str:
    """Return a YAML file that people may edit, with a last line by which `write_files` tells whether they have."""
    return f"{text}{_SEAL}{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}\n"


def _has_broken_seal(path: Path, new: bytes) -> bool:
    """Tell whether a sealed file is about to replace one whose own seal is not whole."""
    if _SEAL.encode() not in new[-KIB:] or not path.exists() or not (old := path.read_bytes()):
        return False
    return old != sealed(old.decode(errors="replace").rpartition(_SEAL)[0]).encode(errors="replace")


def _set_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.earlier-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{path} may have been edited, so it is kept as {kept}.", InputWarning, stacklevel=2)


def write_files(
    contents: Mapping[Path, str | bytes],
    *,
    marks: Sequence[str] | None,
    inputs: Iterable[Path] = (),
    edited: Container[Path] = (),
) -> None:
    """Write every file beside its target first, and only then move them all into place.

    A file is replaced only if it is empty, or shares one of `marks` with its new content, as an earlier output of the
    same kind does. With None the caller vouches for the targets. A file that is among `edited`, or was edited since
    it was `sealed`, is kept beside the new one.
    Raises InputError if a target is unrelated, one of `inputs` or not a plain file, or cannot be written.
    """
    encoded = {path: one.encode(errors="replace") if isinstance(one, str) else one for path, one in contents.items()}
    sources = list(filter(os.path.exists, inputs))
    for path in filter(os.path.exists, contents):  # unlike Path.exists, false for a name that cannot be looked up
        if not path.is_file():
            raise InputError(f"{path}: not a plain file; choose another output")
        if any(path.samefile(source) for source in sources):
            raise InputError(f"{path}: this is an input; choose another output")
        if marks is not None and path.stat().st_size:
            old, new = start_of(path), unpacked_start(io.BytesIO(encoded[path]), MARKED_BYTES)
            if not any(mark in old and mark in new for mark in marks):
                raise InputError(f"{path}: {UNRELATED}")
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    try:
        for path, content in encoded.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            if path in edited or _has_broken_seal(path, encoded[path]):
                _set_aside(path)
            draft.replace(path)
    except FileExistsError as error:
        raise InputError(f"{path}: cannot be written: {error.filename} is not a folder") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {(error.strerror or str(error)).lower()}") from None
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


def start_of(path: Path) -> str:
    """Return the start of a file, unpacked if it is gzipped; nothing if it cannot be read."""
    if not os.path.isfile(path):  # noqa: PTH113 (opening a pipe would wait for ever; Path.is_file can raise)
        return ""
    try:
        return unpacked_start(path.open("rb"), MARKED_BYTES)
    except OSError:
        return ""
