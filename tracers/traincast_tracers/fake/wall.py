"""Builds the bubblewrap command that walls a script in: it sees the real files, and all that it writes is thrown away.

Every real mount is read-only inside. Over each folder lies an overlay whose upper layer is in memory, so a file is
copied only when the script opens it for writing. The script also gets its own processes and its own loopback.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from traincast_tracers.errors import UsageError

_KERNEL_FOLDERS = {Path("/proc"), Path("/sys"), Path("/dev")}
_SHARED_MEMORY = Path("/dev/shm")
_REMEDY = (
    "Install bubblewrap 0.11 or later on Linux (apt install bubblewrap, or conda install -c conda-forge bubblewrap), "
    "or give --unprotected in a container that you will throw away"
)

Arguments = list[str]


def wall(written: Iterable[Path], *, network: bool) -> Arguments:
    """Return bwrap and its options. `written` are places where the script is likely to write.

    Raises UsageError if this system cannot build the wall.
    """
    if not (bwrap := shutil.which("bwrap")):
        raise UsageError(f"--fake needs bubblewrap to keep the script from changing your files. {_REMEDY}")
    start = [bwrap, "--die-with-parent", "--unshare-pid", "--unshare-ipc"]
    if not network:
        start += ["--unshare-net", "--unshare-uts", "--hostname", "localhost"]
    mounts = _mounts()
    layers = [*_entries(Path("/"), mounts), ["--proc", "/proc"], ["--ro-bind", "/sys", "/sys"], ["--dev", "/dev"]]
    for folder in sorted({_SHARED_MEMORY.resolve(), *filter(None, map(_last_foreign_folder, written))}):
        if _overlay(folder) not in layers and folder.is_dir() and not _holds_mounts(folder, mounts):
            layers.append(_overlay(folder))
    if _failure(start + _joined(layers)):
        bare = [*start, "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
        if cause := _failure([*bare, "--overlay-src", str(Path(__file__).parent), "--tmp-overlay", "/dev/shm"]):
            raise UsageError(f"--fake cannot keep the script from changing your files here ({cause}). {_REMEDY}")
        layers = [_usable(layer, bare) for layer in layers]
        if cause := _failure(start + _joined(layers)):
            raise UsageError(f"--fake cannot keep the script from changing your files here ({cause}). {_REMEDY}")
    return start + _joined(layers)


def _mounts() -> dict[Path, str]:
    """Return the type of the file system at each mount point."""
    mounts = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, place, kind, *_ = line.split()
        unescaped = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), place)
        mounts[Path(os.fsdecode(unescaped))] = kind.decode()
    return mounts


def _holds_mounts(folder: Path, mounts: dict[Path, str]) -> bool:
    return any(folder in place.parents for place in mounts)


def _entries(folder: Path, mounts: dict[Path, str]) -> Iterator[Arguments]:
    """Yield a layer for each entry of a folder.

    An overlay does not show the mounts below it, so a folder that holds any is rebuilt in memory, entry by entry.
    """
    for path in sorted(set(folder.iterdir()) - _KERNEL_FOLDERS):
        if os.path.islink(path):  # noqa: PTH114 (Path's tests raise for a mount that is closed to this user)
            yield ["--symlink", str(path.readlink()), str(path)]
        elif not os.path.exists(path):  # noqa: PTH110
            continue
        elif mounts.get(path) == "autofs" or not (path.is_dir() and os.access(path, os.X_OK)):
            if not path.is_socket():  # a server outside would act for the script
                yield _read_only(path)
        elif not _holds_mounts(path, mounts):
            yield _overlay(path)
        elif os.access(path, os.R_OK):
            yield ["--dir", str(path)]
            yield from _entries(path, mounts)
        else:
            yield _read_only(path)


def _last_foreign_folder(place: Path) -> Path | None:
    """Return the deepest folder on the way to `place` that belongs to another user or group.

    Without root, an overlay cannot copy such a folder to its upper layer, so it must start there or below.
    """
    own = os.getuid(), os.getgid()
    for folder in (place, *place.parents) if os.getuid() else ():
        if os.access(folder, os.X_OK) and folder.is_dir() and (folder.stat().st_uid, folder.stat().st_gid) != own:
            return (
                None if _KERNEL_FOLDERS & {folder, *folder.parents} and _SHARED_MEMORY not in folder.parents else folder
            )
    return None


def _overlay(folder: Path) -> Arguments:
    return ["--overlay-src", str(folder), "--tmp-overlay", str(folder)]


def _read_only(path: Path) -> Arguments:
    return ["--ro-bind-try", str(path), str(path)]  # another process may have removed it since it was listed


def _usable(layer: Arguments, bare: Arguments) -> Arguments:
    """Return the layer, or a read-only view where the file system takes no overlay, as FAT does not."""
    is_refused = layer[0] == "--overlay-src" and _failure([*bare, *layer[:-1], "/dev/shm"])
    return _read_only(Path(layer[-1])) if is_refused else layer


def _joined(layers: Iterable[Arguments]) -> Arguments:
    return [word for layer in layers for word in layer]


def _failure(bwrap: Arguments) -> str:
    """Return why bubblewrap cannot start with these options, or nothing if it can."""
    tried = subprocess.run([*bwrap, "--", "true"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return (tried.stderr.strip() or "bwrap failed").splitlines()[0] if tried.returncode else ""
