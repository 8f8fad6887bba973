"""The files that were dropped on the page. Each drop makes a new folder, so that earlier addresses keep theirs."""

import base64
import os
import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from werkzeug.utils import secure_filename

from traincast.config.settings import ABOUT
from traincast.errors import InputError
from traincast.files.confined import confined_to
from traincast.files.document import read_document
from traincast.files.shipped import shipped
from traincast.files.text import hyphenated, is_yaml
from traincast.launch.read.options import UsersJob
from traincast.runs.job_files import is_job_file, read_job
from traincast.traces import facts
from traincast.units import format_bytes
from traincast.workloads.from_fake.recording import fake_file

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


def controls_of(paths: list[Path]) -> dict[str, str]:
    """Return the controls that these files fill, and those that they clear. Raises InputError."""
    folder, files = paths[0].parent, defaultdict[str, list[Path]](list)
    with confined_to(folder):
        for path in paths:
            files[_kind(path)].append(path)
        job = read_job(files["from"]).job if "from" in files else UsersJob()
    for kind in ("model", "topology", "device"):
        if names := [path.name for path in files.get(kind, ())][1:]:
            raise InputError(f"drop one {kind} at a time: {files[kind][0].name} or {names[0]}")
    filled = {kind: " ".join(path.name for path in own) for kind, own in files.items() if kind}
    if job.model:
        filled.setdefault("model", "config.json" if job.model == str(folder) else without_folder(job.model, folder))
    # Controls would win over the files, and another model's settings seldom suit this one.
    stale = [*ABOUT.keys() - {"nodes"}, "from", "measured"] if "model" in filled else list(job.settings)
    return dict.fromkeys([*stale, *(["nodes"] if job.gpus or "nodes" in job.settings else [])], "") | filled


def _kind(path: Path) -> str:
    """Return the control that takes this file. A trace's facts need none, since they are read beside it."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return "measured"
    if path.name.endswith(facts.SUFFIX) and not fake_file(path):
        return ""
    with suppress(InputError):
        data = read_document(path).data if is_yaml(path) else {}
        base = hyphenated(str(data.get("extends")))
        if data.keys() & {"node", "network", "node_groups"} or base in shipped("topologies") or is_yaml(base):
            return "topology"
    return "from" if is_job_file(path) else "device" if is_yaml(path) else "model"
