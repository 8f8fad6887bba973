"""Slurm's host lists: `gpu[01-04,09],login`."""

import re
from itertools import product
from math import prod

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError

MAX_NAME = 253  # characters: the most that DNS allows

_ITEM = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def expand_hosts(text: str, limit: int = MAX_NODES) -> list[str]:
    """Return the names in a host list. Raises InputError if it is malformed or holds more than `limit`."""
    items = _ITEM.findall(text)
    if ",".join(items) != text.strip(","):
        raise InputError(f'"{text[:80]}" is not a host list such as gpu[01-04,09]')
    names: list[str] = []
    for item in items:
        parts = re.split(r"[\[\]]", item.strip())
        ranges = [_ranges(part) for part in parts[1::2]]
        digits = (max(max(width, len(str(numbers[-1]))) for numbers, width in part) for part in ranges)
        if sum(map(len, parts[::2])) + sum(digits) > MAX_NAME:
            raise InputError(f'"{item[:80]}" makes a name longer than the limit of {MAX_NAME} characters')
        if len(names) + prod(sum(len(numbers) for numbers, _ in part) for part in ranges) > limit:
            raise InputError(f'"{text[:80]}" passes the limit of {MAX_NODES:,} hosts')
        spelt = [[f"{number:0{width}}" for numbers, width in part for number in numbers] for part in ranges]
        names += ["".join(map("".join, zip(parts[::2], (*digits, ""), strict=True))) for digits in product(*spelt)]
    return names


def _ranges(text: str) -> list[tuple[range, int]]:
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f'"[{text[:80]}]" is not a rising range such as [01-04,09]')
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
