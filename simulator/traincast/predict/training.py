"""From a predicted step to the days and the money of a whole training run."""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from traincast.errors import InputError
from traincast.files.schema import AsText, PlainNumber
from traincast.predict.energy import power_w
from traincast.predict.goodput import GoodputSettings, Reliability, goodputs_at_ends, reliability_of
from traincast.predict.request import Request, Row
from traincast.uncertainty.priors import DEVIATIONS
from traincast.units import counted, format_bytes, format_seconds

MIN_GOODPUT = 1e-3  # below it, a job fails before it can save its work
LEFT_OUT = 'Training times leave out checkpoints and failures; "goodput: true" counts them.'

_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "million": 1e6, "billion": 1e9, "trillion": 1e12}


def _token_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?)\s*([a-z]*?)(?:\s*tokens)?\s*", value.lower())
    if not match or (match[2] and match[2] not in _MULTIPLES):
        raise InputError(f'"{value}" is not a number of tokens, such as 300B, 1.4T or 2e12')
    return float(match[1]) * _MULTIPLES.get(match[2], 1)


Tokens = Annotated[float, Field(ge=1, le=1e18), PlainNumber, BeforeValidator(_token_count), AsText]


@dataclass(frozen=True)
class Training:
    """How long a model trains, in samples or in tokens, and whether checkpoints and failures count."""

    samples: float | None = None
    tokens: float | None = None
    goodput: GoodputSettings | None = None

    @property
    def length(self) -> str:
        """Return `300 billion tokens` or `115 million samples`."""
        count, unit = (self.tokens, "tokens") if self.tokens else (self.samples or 0, "samples")
        for name in ("trillion", "billion", "million"):
            if count >= _MULTIPLES[name]:
                return f"{count / _MULTIPLES[name]:,.4g} {name} {unit}"
        return f"{count:,.0f} {unit}"

    def reliability(self, request: Request, row: Row) -> Reliability | None:
        if not (self.goodput and row["global_batch"]):
            return None
        return reliability_of(request.case.job(), row["step_s"], row["global_batch"], self.goodput, request.pricing)

    def figures(self, request: Request, row: Row) -> Row:
        """Return `train_s` and `train_cost` with their intervals, `energy_kwh`, and what goodput adds or changes.

        Raises InputError if the model has no tokens, if they fill no step, or if the job would never finish.
        """
        if self.tokens and not row.get("tokens_per_s"):
            name = request.case.workload().name
            raise InputError(f"tokens: the sequence length of {name} is not known; give the length in samples")
        if self.tokens and self.tokens < (step := round(row["tokens_per_s"] * row["step_s"])):
            raise InputError(f"tokens: {self.tokens:,.0f} is less than one step of {step:,}; 300 billion is 300B")
        length, rate = (self.tokens, row["tokens_per_s"]) if self.tokens else (self.samples, row["samples_per_s"])
        if not (length and rate):
            return dict.fromkeys(f"{end}train_{key}" for end in ("", "low_", "high_") for key in ("s", "cost"))
        times = {end: length / rate * row[f"{end}step_s"] / row["step_s"] for end in ("", "low_", "high_")}
        figures: Row = {}
        if self.goodput and (reliability := self.reliability(request, row)):
            times = _interrupted(times, reliability, self.goodput)
            figures = _goodput_figures(request, row, reliability)
        per_hour = (row | figures)["cost_per_hour"]
        for end, seconds in times.items():
            figures |= {f"{end}train_s": seconds, f"{end}train_cost": per_hour and per_hour * seconds / 3600}
        watts = power_w(request.case, request.case.job())
        return figures | {"energy_kwh": watts and watts * times[""] / 3.6e6}

    def assumptions(self, request: Request, row: Row) -> str:
        """Return what the training time of this row counts, and with which figures."""
        if not (self.goodput and (one := self.reliability(request, row))):
            return LEFT_OUT
        given, nodes = self.goodput, request.case.job().allocation.node_count

        def source(value: object) -> str:
            return " (assumed)" if value is None else ""

        rate = f"{one.failures_per_s * 86400e3 / nodes:.3g} failures in 1,000 node-days"
        spares = "a failed node is replaced at once"
        if one.spare_nodes is not None:
            spares = (
                f"{counted(one.spare_nodes, 'spare node')} paid for, and a repair takes {format_seconds(one.repair_s)}"
            )
        saved = f"{given.checkpoint} checkpoints of {format_bytes(one.checkpoint_bytes)}"
        interval_s = one.checkpoint_interval_s
        parts = [
            rate + source(given.failures_per_1000_node_days),
            f"restarts of {format_seconds(one.restart_s)}{source(given.restart)}",
            spares,
            f"{saved} every {format_seconds(interval_s)}" if math.isfinite(interval_s) else "no checkpoints",
            f"storage of {format_bytes(one.storage_bandwidth)}/s{source(given.storage_bandwidth)}",
        ]
        if one.input_share < 1:
            parts[-1] += f", which feeds only {one.input_share:.0%} of the job's speed"
        return f"Goodput is {one.goodput:.1%} on {counted(nodes, 'node')}: {'; '.join(parts)}."


def _interrupted(times: dict[str, float], reliability: Reliability, settings: GoodputSettings) -> dict[str, float]:
    """The step, the defaults of goodput and the luck of failures are independent, so they add in quadrature."""
    if (goodput := reliability.goodput) < MIN_GOODPUT:
        raise InputError(
            f"goodput: the job would hardly advance ({goodput:.2%}), with a failure every "
            f"{format_seconds(1 / max(reliability.failures_per_s, 1e-12))} and checkpoints that take "
            f"{format_seconds(reliability.write_s)}; check the failure rate, restart, repair, checkpoint_interval "
            "and storage_bandwidth"
        )
    seconds, ends = times[""] / goodput, goodputs_at_ends(reliability, settings)
    for end in ("low_", "high_"):
        ratio = times[end] / times[""]
        ends.append((replace(reliability, step_s=reliability.step_s * ratio).goodput / ratio, goodput))
    effects = [[math.log(goodput / max(one, MIN_GOODPUT)) for one in pair] for pair in ends]
    luck = math.log1p(DEVIATIONS * reliability.luck(seconds))
    down = math.hypot(min(luck, -math.log(goodput)), *(min(0.0, *pair) for pair in effects))
    up = math.hypot(luck, *(max(0.0, *pair) for pair in effects))
    return {"": seconds, "low_": max(times["low_"], seconds * math.exp(-down)), "high_": seconds * math.exp(up)}


def _goodput_figures(request: Request, row: Row, reliability: Reliability) -> Row:
    spares, interval_s = reliability.spare_nodes or 0, reliability.checkpoint_interval_s
    with_spares = 1 + spares / request.case.job().allocation.node_count
    return {
        "goodput": reliability.goodput,
        "checkpoint_bytes": round(reliability.checkpoint_bytes),
        "checkpoint_interval_s": interval_s if math.isfinite(interval_s) else None,
        "spare_nodes": spares,
        **{key: row[key] * with_spares for key in ("cost_per_hour", "purchase_cost") if row.get(key)},
    }
