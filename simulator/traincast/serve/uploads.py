"""The files that were dropped on the page. Each drop makes a new folder, so that earlier addresses keep theirs."""

import base64
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from werkzeug.utils import secure_filename

from traincast.errors import InputError
from traincast.files.confined import confined_to
from traincast.files.document import read_document
from traincast.files.text import is_yaml
from traincast.runs.job_files import is_job_file, read_job
from traincast.units import format_bytes

MAX_DROP_BYTES, MAX_KEPT_BYTES, MAX_FILES, MAX_DROPS = 32_000_000, 512_000_000, 32, 1000
TOO_LARGE = f"files of more than {format_bytes(MAX_DROP_BYTES)} are not taken here; give them to the command line"
_FOLDER = "your-model"  # a config.json is named after its folder


class Uploads:
    def __init__(self, root: Path) -> None:
        self.root, self._kept_bytes = root, 0
        self._folders = {"": root / "none"}
        self._folders[""].mkdir()

    def folder(self, name: str) -> Path:
        """Return the folder that an address names. The name is only ever looked up: an unknown one is empty."""
        return self._folders.get(name, self._folders[""])

    def add(self, earlier: str, dropped: Mapping[str, str]) -> tuple[str, list[Path]]:
        """Keep files, given as data URLs by name, beside the `earlier` ones. Return their folder's name, and them."""
        try:
            files = {_safe(name): base64.b64decode(url.partition(",")[2]) for name, url in dropped.items()}
        except ValueError:
            raise InputError("the file arrived damaged; drop it again") from None
        kept = [path for path in self.folder(earlier).iterdir() if path.name not in files]
        if (size := sum(map(len, files.values()))) > MAX_DROP_BYTES:
            raise InputError(TOO_LARGE)
        if len(files) + len(kept) > MAX_FILES:
            raise InputError(f"a job takes at most {MAX_FILES} files here")
        if self._kept_bytes + size > MAX_KEPT_BYTES or len(self._folders) > MAX_DROPS:
            raise InputError("this server holds all the files that it can; start it again")
        self._kept_bytes += size
        folder = self.root / (name := secrets.token_hex(8)) / _FOLDER
        folder.mkdir(parents=True)
        for path in kept:
            os.link(path, folder / path.name)
        for file, content in files.items():
            (folder / file).write_bytes(content)
        self._folders[name] = folder
        return name, [folder / file for file in files]


def _safe(name: str) -> str:
    return secure_filename(name)[-100:].lstrip("-.") or "file"


def without_folder(text: str, folder: Path) -> str:
    """Return a message in which dropped files have only their own names."""
    return text.replace(f"{folder}{os.sep}", "")


def roles(paths: list[Path]) -> dict[str, str]:
    """Return the controls that these files fill: `topology`, `from`, `measured` and `model`. Raises InputError."""
    folder = paths[0].parent
    with confined_to(folder):
        clusters = [path for path in paths if _is_topology(path)]
        tables = [path for path in paths if path.suffix.lower() in (".csv", ".tsv")]
        job_files = [path for path in paths if path not in clusters + tables and is_job_file(path)]
        models = [path for path in paths if path not in clusters + tables + job_files]
        found = {"topology": clusters[-1].name} if clusters else {}
        if tables:
            found["measured"] = " ".join(path.name for path in tables)
        if job_files:
            found["from"] = " ".join(path.name for path in job_files)
            if model := read_job(job_files).job.model:
                found["model"] = without_folder(model, folder).replace(str(folder), "config.json")
    if models[1:]:
        raise InputError(f"drop one model at a time: {models[0].name} or {models[1].name}")
    return found | ({"model": models[0].name} if models else {})


def _is_topology(path: Path) -> bool:
    with suppress(InputError):
        keys = read_document(path).data.keys() if is_yaml(path) else set()
        return bool(keys & {"extends", "node", "network", "node_groups"})
    return False
