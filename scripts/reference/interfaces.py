"""The commands, the Python functions and the keys of their results."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

from scripts.reference.markdown import MEANINGS, ROOT, code, table
from typer.main import get_command

import traincast
import traincast_tracers
from traincast.cli.main import app
from traincast.config.settings import ABOUT


def _commands(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def _option(parameter: Any) -> list[str]:
    names = code(name if name.startswith("-") else name.upper() for name in parameter.opts)
    default = parameter.default
    return [names, parameter.help or "", "required" if parameter.required else code([default]) if default else ""]


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Each takes `--help`. Bad input ends a command with one message and exit status 2."
    for name, command in _commands(get_command(app), "traincast"):
        about, examples = re.split(r"Examples?:", command.help.replace("\b", ""))
        settings = [one for one in command.params if one.name in ABOUT and one.metavar and name != "traincast trace"]
        yield from (f"## {name}", about.strip())
        yield "\n".join(["```sh", *(line.strip() for line in examples.strip().splitlines()), "```"])
        if own := [_option(one) for one in command.params if one not in settings]:
            yield table(["Option", "Meaning", "Default"], own)
        if settings:
            yield f"It also takes these [settings](settings.md): {code(one.opts[0] for one in settings)}."


def _call(name: str, function: Any) -> str:
    declared = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in declared.parameters.values() if one.name != "self"]
    return f"## {name}\n\n`{name}{inspect.Signature(bare)}`\n\n{inspect.getdoc(function)}"


def python() -> Iterator[str]:
    yield "# Python"
    yield "[From Python](../api.md) has an example. All that is not named here is internal."
    for package in (traincast, traincast_tracers):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isfunction(thing) or package is traincast_tracers:
                yield _call(path, thing)
            else:
                yield f"## {path}\n\n{inspect.getdoc(thing)}"
            for member, method in vars(thing).items():
                if inspect.isfunction(method) and not member.startswith("_"):
                    yield "#" + _call(f"{name}.{member}", method)


def explained(section: str) -> set[str]:
    """Return the keys of a result that meanings.yaml explains, each also with the ends of its interval."""
    keys = (key for keys in MEANINGS[section] for key in keys.split(", "))
    return {prefix + key for key in keys for prefix in ("", "low_", "high_")}


def results() -> Iterator[str]:
    yield "# Results"
    yield (
        "The keys of each command's `--json`, which are also the columns of the Python functions' tables. Times are in "
        "seconds, sizes in bytes and rates in bytes a second. A key that starts with `low_` or `high_` is an end of "
        "the 80% interval of the key that follows."
    )
    promised = json.loads((ROOT / "tests/samples/interface.json").read_text("utf-8"))  # a test holds it to the code
    for section in (name for name in MEANINGS if "--json" in name or "results.csv" in name):
        keys = promised.get(section, [])
        if missing := {key.partition(".")[0] for key in keys} - explained(section):
            raise LookupError(f"scripts/reference/meanings.yaml: {section} lacks {', '.join(sorted(missing))}")
        rows = []
        for names, meaning in MEANINGS[section].items():
            inner = [key.partition(".")[2] for key in keys if key.startswith(f"{names}.")]
            rows.append([code(names.split(", ")), meaning.replace("{keys}", code(inner))])
        yield from (f"## {section}", table(["Key", "Meaning"], rows))
