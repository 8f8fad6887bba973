"""Comma lists on a command line: `--tp 2,4` and `--set network.link=roce-100g,infiniband-hdr`."""

import re
from dataclasses import replace
from os.path import exists
from typing import Any

from traincast.files.document import Document, scalar

_DECIMAL_COMMA = re.compile(r"\d+,\d\d?\s*[^\d\s,.][^,]*")  # as in `2,5 Gbit/s`
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def items_of(text: str) -> list[str]:
    """Return a list's distinct items. A path, a quantity or a model's shape that holds a comma is one item."""
    if exists(text) or "=" in text or _DECIMAL_COMMA.fullmatch(text):  # noqa: PTH110 (Path.exists raises for a long name)
        return [text]
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) or [text]


def split_lists(values: Document) -> tuple[Document, dict[str, list[Any]]]:
    """Return the keys with one value, and those with several. Raises InputError for a number such as `8,192`."""
    fixed, lists = {}, {}
    for key, value in values.data.items():
        if not isinstance(value, str) or "," not in value or key == "notes":
            fixed[key] = value
            continue
        if _GROUPED.fullmatch(value) and (",0" in value or int(value.replace(",", "")).bit_count() == 1):
            whole = value.replace(",", "")
            raise values.error((key,), f'a comma separates values to compare; write "{value}" as {whole}')
        first, *others = items = [scalar(item) for item in items_of(value)]
        if others:
            lists[key] = items
        else:
            fixed[key] = first
    return replace(values, data=fixed), lists
