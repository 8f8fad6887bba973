"""Options that several commands take, and their values as a file would hold them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from traincast.config.settings import ABOUT, Settings
from traincast.errors import InputError
from traincast.files.document import Document, Place, key_name, parse_value, scalar

Command = TypeVar("Command", bound=Callable[..., None])

TopologyName = Annotated[str, Option("--topology", "-t", help="A ready-made name or a YAML file.")]
DevicesPerNode = Annotated[int | None, Option(help="Use only this many of a node's devices.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting or topology key; repeatable.")
]
Measured = Annotated[list[Path] | None, Option(help="Fit to measured runs: a CSV table or a log; repeatable.")]
From = Annotated[
    list[Path] | None,
    Option(
        "--from", metavar="FILE", help="Take settings from a launch script, a framework's file or a log; repeatable."
    ),
]
Explain = Annotated[bool, Option("--explain", help="Give every note, and not only the three that matter most.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]


def with_setting_flags(*keys: str) -> Callable[[Command], Command]:
    """Give a command's `**settings` a flag for each of these settings; by default, for all that declare one."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        wanted = keys or [key for key, about in ABOUT.items() if about.flag and key not in signature.parameters]
        flags = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_option(key))
            for key in wanted
        ]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *flags])
        command.__annotations__ |= {one.name: one.annotation for one in flags}
        return command

    return add


def _option(key: str) -> object:
    flag, declared = "--" + key.replace("_", "-"), Settings.model_fields[key]
    is_count = "int" in str(declared.annotation)
    return Annotated[str | None, Option(flag, metavar="N" if is_count else "TEXT", help=declared.description)]


def flag_values(flags: dict[str, Any], assignments: list[str]) -> Document:
    """Return flags and `--set` assignments as if a file had held them."""
    data = {key: value for key, value in flags.items() if value is not None}
    data |= {key: scalar(value) for key, value in data.items() if key in ABOUT and isinstance(value, str)}
    lines: dict[Place, str] = {(key,): "--" + key.replace("_", "-") for key in data}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f'--set: "{assignment}" is not KEY=VALUE, such as bucket_size=50MiB')
        if (key := key_name(key)) in data:
            raise InputError(f"--set: {key} is already given by {lines[key,]}")
        data[key], lines[key,] = parse_value(value, "--set"), "--set"
    return Document(data, "--set", lines)
