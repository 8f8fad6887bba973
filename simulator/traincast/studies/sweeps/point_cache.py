"""Finished points, kept as they come so that an interrupted sweep resumes, under a digest of all their inputs."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from traincast.errors import InputError
from traincast.files.text import file_digest
from traincast.predict.case import Case
from traincast.predict.request import Request, Row


@cache
def _code_digest() -> str:
    package = Path(__file__).parents[2]
    files = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()


class Digests:
    """Names each request by its settings, its files' content and traincast's own code. Each part is read once."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._parts: dict[object, str] = {}
        self.files: dict[Path, str] = {}

    def _section(self, section: BaseModel) -> str:
        """A framework's defaults, and a search, fill only the keys that were not given."""
        if section not in self._parts:
            self._parts[section] = hashlib.sha256(section.model_dump_json().encode()).hexdigest()
        return self._parts[section] + repr(sorted(section.model_fields_set))

    def _case(self, case: Case) -> str:
        size = case.settings
        key = (case.workload_name, case.folder, size.like, size.device, size.traced_on, case.topology.node.device)
        if key not in self._parts:
            self.files |= {path: file_digest(path) for path in case.files() if path not in self.files}
            self._parts[key] = repr((key, [self.files[path] for path in case.files()]))
        return self._parts[key] + "".join(map(self._section, (case.topology, case.settings)))

    def of(self, request: Request) -> str:
        if request.evidence not in self._parts:
            self._parts[request.evidence] = repr(
                [(self._case(one.case), one.samples_per_s) for one in request.evidence]
            )
        text = (
            _code_digest() + self._method + self._case(request.case) + request.pricing + self._parts[request.evidence]
        )
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class Store:
    """One line of JSON for each batch of points. A line that a crash cut short is passed over."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.rows: dict[str, Row] = {}
        for line in path.read_bytes().splitlines() if path and path.is_file() else ():
            try:
                self.rows.update(json.loads(line))
            except (ValueError, TypeError):
                continue

    def add(self, rows: Mapping[str, Row]) -> None:
        self.rows.update(rows)
        finished = {key: row for key, row in rows.items() if "error" not in row}
        if self.path and finished:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("a") as file:
                    file.write("\n" + json.dumps(finished))
            except OSError as error:
                raise InputError(f"{self.path}: cannot be written: {(error.strerror or '').lower()}") from None
