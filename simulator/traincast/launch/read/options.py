"""A framework's options as a user wrote them, and the job that they describe."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from traincast.errors import InputError

Dialect = Literal["launcher", "accelerate", "deepspeed", "trainer", "torchtitan", "megatron"]

_OFF = (None, False, "", "false", "no", "none", "null", "off", "0", "[]", "{}", "()")
_UNKNOWN = re.compile(r"\$\{([^{}]*)\}")


def flattened(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested keys joined by dots."""
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass
class GivenOptions:
    """Options in one dialect. Where a method takes several spellings, the first that is given counts."""

    values: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)  # where each was written
    unknown: dict[str, str] = field(default_factory=dict)  # options that were asked for, and the variable each lacks

    def add(self, values: Mapping[str, Any], file: Path) -> None:
        """Later values replace earlier ones, but `auto` and a variable that is not known replace nothing."""
        for written, value in values.items():
            key = written.lower().replace("-", "_")
            if key not in self.values or not (value == "auto" or _UNKNOWN.fullmatch(str(value))):
                self.values[key], self.files[key] = value, file

    def __bool__(self) -> bool:
        return bool(self.values)

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)

    def _given(self, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for key in keys:
            value = self.values.get(key)
            if isinstance(value, str) and (variable := _UNKNOWN.fullmatch(value)):
                self.unknown[key] = variable[1]
            elif value is not None and str(value).strip().lower() not in ("", "auto", "none", "null"):
                yield key, value

    def text(self, *keys: str) -> str:
        return next((str(value).strip("'\" ") for _, value in self._given(keys)), "")

    def word(self, *keys: str) -> str:
        return self.text(*keys).lower()

    def number(self, *keys: str) -> float | None:
        for key, value in self._given(keys):
            if not re.fullmatch(r"-?(\d{1,30}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?", str(value).strip().lower()):
                raise InputError(f'{self.files[key]}: {key}: "{str(value)[:40]}" is not a number')
            return float(value)
        return None

    def count(self, *keys: str) -> int | None:
        """Frameworks write -1 or 0 for a count that is left open."""
        return next((int(number) for key in keys if (number := self.number(key)) and number >= 1), None)

    def on(self, *keys: str) -> bool:
        """Whether any of them is switched on."""
        values = (self.values.get(key) for key in keys)
        return any(value and str(value).strip("'\" ").lower() not in (*_OFF, "auto", "0.0") for value in values)

    def off(self, *keys: str) -> bool:
        """Whether any of them is switched off in so many words."""
        return any(str(self.values.get(key)).lower() == "false" for key in keys)

    def active(self, pattern: str) -> list[str]:
        """Return the options that match and are switched on."""
        return [key for key in self.values if re.fullmatch(pattern, key) and self.on(key)]


@dataclass
class UsersJob:
    """What a user's files say of a job."""

    model: str | None = None  # as a workload is named
    named_model: str = ""  # as the files name it, even where it is not a known one
    settings: dict[str, Any] = field(default_factory=dict)  # as `--set` takes them
    gpus: int | None = None
    gpus_per_node: int | None = None
    assumed: list[str] = field(default_factory=list)  # sentences
    unmodelled: list[str] = field(default_factory=list)  # options that change speed or memory
    missing: dict[str, str] = field(default_factory=dict)  # essential settings, and why each is not known

    def set(self, **settings: object) -> None:
        """None leaves a setting as it is."""
        self.settings |= {key: value for key, value in settings.items() if value is not None}
