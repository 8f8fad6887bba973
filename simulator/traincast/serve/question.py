"""What the controls hold, as the arguments of a command."""

import re
import shlex
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from traincast.config.settings import ABOUT, checked
from traincast.errors import InputError, InputWarning
from traincast.files.confined import confined_to, reachable
from traincast.files.document import Document, Place, key_name, parse_value
from traincast.files.text import printable
from traincast.predict.case import KEYS, unknown_key
from traincast.serve.controls import controls
from traincast.serve.uploads import Uploads, without_folder
from traincast.studies.comparison import RUN_KEYS
from traincast.workloads.load import WorkloadSource, is_builtin

MAX_QUERY = 4000  # characters
_ARGUMENTS = ("model", "topology", "from", "measured", "files", "set")
_ONE_AT_A_TIME = threading.RLock()  # warnings are caught for the whole process


class ControlError(InputError):
    """A command's message, and the control that it is about."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Question:
    query: str  # as in the address
    folder: Path  # of its dropped files

    @classmethod
    def of(cls, query: str, uploads: Uploads) -> "Question":
        """Raises ControlError."""
        if len(query) > MAX_QUERY:
            raise ControlError("", f"the settings pass the limit of {MAX_QUERY:,} characters")
        return cls(query, uploads.folder(dict(parse_qsl(query)).get("files", "")))

    @property
    def typed(self) -> dict[str, str]:
        return {
            key: printable(text.strip()) for key, text in parse_qsl(self.query) if key in controls() and text.strip()
        }

    def changed(self, **texts: str) -> "Question":
        """An empty text clears its control."""
        return replace(self, query=urlencode({key: text for key, text in (self.typed | texts).items() if text}))

    @property
    def keys(self) -> dict[str, str]:
        """The text of each flag and each key of `--set`."""
        keys = {key: text for key, text in self.typed.items() if key not in _ARGUMENTS}
        for word in re.split(r"\s+(?=[\w.-]+=)", self.typed["set"]) if "set" in self.typed else ():
            key, equals, text = word.partition("=")
            if not equals:
                raise ControlError("set", f'--set: "{word}" is not KEY=VALUE, such as bucket_size=50MiB')
            if (key := key_name(key)) in keys:
                raise ControlError("set", f"--set: {key} is already given by {_flag(key)}")
            if key.partition(".")[0] not in (*KEYS, *RUN_KEYS):  # an experiment's other keys may name files
                raise ControlError("set", f"--set: {key}: {unknown_key(key)}")
            keys[key] = text
        return keys

    @property
    def values(self) -> Document:
        lines: dict[Place, str] = {(key,): _flag(key) for key in self.keys}
        data = {key: parse_value(text, f"--set: {key}") for key, text in self.keys.items()}
        return Document(data, "--set", lines, self.folder)

    def required(self, key: str) -> str:
        if key not in self.typed:
            raise ControlError(key, "choose a model" if key == "model" else "choose a cluster")
        return self.typed[key]

    @property
    def model(self) -> str:
        """A built-in name, or the path of a dropped file. It raises InputError for any other."""
        name = self.required("model")
        WorkloadSource.of([name], checked({}), None, self.folder)
        return name if is_builtin(name) else str(reachable(Path(name)))

    def paths(self, key: str) -> list[Path]:
        """Return the dropped files that a control lists."""
        return [reachable(Path(name)) for name in self.typed.get(key, "").split()]

    def command(self, name: str = "predict") -> str:
        words = ["traincast", name, self.required("model"), "-t", self.required("topology")]
        for key in ("from", "measured"):
            words += [word for file in self.typed.get(key, "").split() for word in (f"--{key}", file)]
        for key, text in sorted(self.keys.items(), key=lambda one: (one[0] != "nodes", _flag(one[0]) == "--set")):
            words += [_flag(key), f"{key}={text}" if _flag(key) == "--set" else text]
        return printable(shlex.join(words))

    @contextmanager
    def read(self, blame: str = "") -> Iterator[list[warnings.WarningMessage]]:
        """Work on the question, which reaches only its own files. Yields the warnings, and raises ControlError."""
        with _ONE_AT_A_TIME, confined_to(self.folder), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InputWarning)
            try:
                yield caught
            except ControlError:
                raise
            except (InputError, OSError) as error:
                message = self.shown(str(error))
                if "no such file" in message:
                    message += "; the page reads only the files that were dropped on it since the server started"
                raise ControlError(blame or self._named_in(message), message) from None

    def shown(self, text: str) -> str:
        return printable(without_folder(text, self.folder))

    def _named_in(self, message: str) -> str:
        """Return the control that a message opens with; or else the filled one that it names first."""
        if opening := re.match(r"(?:--set: |--)?([\w.-]+): ", message):
            key = key_name(opening[1])
            if any(word.startswith((f"{key}=", f"{key}.")) for word in self.typed.get("set", "").split()):
                return "set"
            if own := [one for one in controls() if f"{key}.".startswith(f"{one}.")]:
                return own[0]
        places = {}
        for key, text in self.typed.items():
            names = [key, f'"{text}"', *(f"{name}:" for name in text.split() if "." in name or key in _ARGUMENTS)]
            if found := re.search(rf"(?<![\w-])({'|'.join(map(re.escape, names))})(?![\w-])", message):
                places[key] = found.start()
        return min(places, key=lambda key: places[key], default="")


def _flag(key: str) -> str:
    is_flag = key in ("nodes", "tokens") or (key in ABOUT and ABOUT[key].flag)
    return f"--{key.replace('_', '-')}" if is_flag else "--set"
