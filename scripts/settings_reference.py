"""Writes docs/reference/settings.md from the settings' declarations: `python -m scripts.settings_reference`."""

from pathlib import Path
from typing import Any

from traincast.config.settings import ABOUT, Settings
from traincast.units import format_seconds

PATH = Path(__file__).parents[1] / "docs/reference/settings.md"
OPENING = """# Settings

Each is a key of `--set`, of an experiment, of a table of runs and of the API. A value is the first of: the one given,
the workload's own, the [framework's](../language-models.md), and the default below. A setting that applies to none of a
study's jobs gets a warning. This page is generated from `config/settings.py`.
"""


def _choices(schema: dict[str, Any]) -> list[str]:
    return [*schema.get("enum", []), *(word for one in schema.get("anyOf", []) for word in _choices(one))]


def _default(key: str) -> str:
    value = Settings.model_fields[key].default
    if key in ("launch_cost", "cycle_time"):
        return format_seconds(value)
    return ABOUT[key].default or ("" if value is None else f"`{str(value).lower()}`")


def page() -> str:
    schemas, lines = Settings.model_json_schema()["properties"], [OPENING]
    for topic in dict.fromkeys(about.topic for about in ABOUT.values()):
        lines += [f"## {topic}\n", "| Setting | Meaning | Default | Needs |", "|---|---|---|---|"]
        for key, about in ABOUT.items():
            if about.topic == topic:
                name = f"`{key}`" + (f", `--{key.replace('_', '-')}`" if about.flag else "")
                choices = ", ".join(f"`{word}`" for word in _choices(schemas[key]))
                meaning = schemas[key]["description"] + (f" One of {choices}." if choices else "")
                needs = f"`{about.needs}` {' or '.join(about.values)}".strip() if about.needs else ""
                lines.append(f"| {name} | {meaning} | {_default(key)} | {needs} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_text(page(), encoding="utf-8")
