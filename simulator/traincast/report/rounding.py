"""Predicted figures, rounded to what their intervals support.

A sentence gives a figure with its interval. A table keeps three digits, since options share most of their unknowns and
so differ more surely than any one of them is known.
"""

import math

from traincast.predict.request import Row
from traincast.units import format_seconds

DIGITS = 3
_SPOKEN_TIMES = (("days", 86400.0, 2), ("hours", 3600.0, 2), ("minutes", 60.0, 2), ("seconds", 1.0, 0))


def _decade(value: float) -> int:
    return math.floor(math.log10(value)) if value > 0 else 0


def _to_place(value: float, place: int) -> str:
    return f"{round(value, -place):,.{max(0, -place)}f}"


def rounded(value: float, digits: int = DIGITS) -> str:
    """Return `287,000`, `12.3` or `0.0123`."""
    return _to_place(value, _decade(float(f"{value:.{digits}g}")) + 1 - digits) if value else "0"


def round_down(value: float, digits: int) -> float:
    unit = 10.0 ** (_decade(value) + 1 - digits)
    return math.floor(value / unit) * unit


def supported(value: float, low: float, high: float) -> list[str]:
    """Return a figure and its interval's ends to one decimal place: two digits, or three if the interval is narrow."""
    finest = _decade(value) + 1 - DIGITS
    place = min(max(_decade((high - low) / 5), finest), finest + 1) if high > low else finest
    return [_to_place(one, place if one >= 10.0**place else _decade(one)) for one in (value, low, high)]


def about(value: float, low: float, high: float, unit: str) -> str:
    """Return `about 920,000 USD (800,000 to 1,150,000)`."""
    figure, least, most = supported(value, low, high)
    return f"about {figure} {unit}" + (f" ({least} to {most})" if least != most else "")


def ends(row: Row, key: str, per: float = 1.0) -> tuple[float, float, float]:
    """Return a row's figure, and the low and the high end of its interval."""
    return row[key] / per, row[f"low_{key}"] / per, row[f"high_{key}"] / per


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit in which people speak of a run of this length, and its seconds."""
    return next((name, size) for name, size, least in _SPOKEN_TIMES if seconds >= least * size)


def duration(seconds: float, like_s: float | None = None) -> str:
    """Return `39.1 days`. The cells of a column share the unit of `like_s`."""
    name, size = time_unit(like_s or seconds)
    return f"{rounded(seconds / size)} {name}" if seconds >= 1 else format_seconds(seconds)


def spoken_time(seconds: float) -> str:
    """Return a time that was given, such as a deadline: `3 days`."""
    name, size = time_unit(seconds)
    return f"{seconds / size:,.4g} {name}"


def money(amount: float, currency: str) -> str:
    """Return a predicted cost. A price, which is known exactly, takes `format_money`."""
    return f"{rounded(amount)} {currency}"


def energy(kwh: float) -> str:
    return f"{rounded(kwh / 1e3, 2)} MWh" if kwh >= 1e3 else f"{rounded(kwh, 2)} kWh"


def training_outcome(row: Row, currency: str) -> str:
    """Return `takes about 39 days (33 to 47) and costs about 920,000 USD (800,000 to 1,150,000)`."""
    name, size = time_unit(row["train_s"])
    words = f"takes {about(*ends(row, 'train_s', size), name)}"
    if not (row["train_cost"] or 0) > 0:
        return words
    bought = " in write-off and power" if (row.get("purchase_cost") or 0) > 0 else ""
    return f"{words} and costs {about(*ends(row, 'train_cost'), currency)}{bought}"
