"""The validation report: predictions of published throughputs, against what was measured."""

from collections.abc import Callable, Sequence

import pandas as pd

from traincast.report.outputs import Report
from traincast.report.page import Block, Bullets, Chart, Dropdown, Folded, Heading, TableBlock, Text
from traincast.report.theme import MUTED, SYMBOLS, figure, plain, series_colour
from traincast.runs.cells import Cells
from traincast.runs.hardware import shape_of
from traincast.runs.validation import PROTOCOLS, HeldBackRun, Score, score, scores_by, source_of

SCORE_HEADER = ("points", "median error", "within 10%", "inside the 80% interval", "median width", "linear scaling")
WORST_SHOWN = 10

_HOW_SCORED = (
    "Each figure is found for each source and then averaged, so that a source counts once whatever its size. The last "
    "column is the error of assuming that each GPU stays as fast as in the largest job shown."
)
_LIMITS = (
    "The priors were fitted to these same runs, so expect larger errors on other clusters. benchmarks/README.md gives "
    "the errors with each source left out of that fit.",
    "Repeats of one set-up differ by about 5%, and some series by far more. No point was dropped.",
    "Most large misses promise too much: a cluster can be far slower than its links suggest, but not far faster.",
    "The data-parallel runs end at 256 GPUs, the transformers at 6,144. Beyond that there is only the model.",
)


def score_cells(one: Score) -> list[str]:
    shares = [f"{one.median_error:.1%}", f"{one.within_tenth:.0%}", f"{one.coverage:.0%}", f"{one.median_width:.0%}"]
    return [f"{one.points:,}", *shares, "-" if one.linear_error is None else f"{one.linear_error:.1%}"]


def protocol_rows(trials: Sequence[HeldBackRun]) -> list[list[str]]:
    return _score_rows(trials, lambda trial: PROTOCOLS[trial.protocol].shown)


def _score_rows(trials: Sequence[HeldBackRun], key: Callable[[HeldBackRun], str]) -> list[list[str]]:
    return [[name, *score_cells(one)] for name, one in scores_by(trials, key).items()]


def validation_report(trials: Sequence[HeldBackRun]) -> Report:
    by_protocol = {name: [trial for trial in trials if trial.protocol == name] for name in PROTOCOLS}
    by_protocol = {PROTOCOLS[name].shown: some for name, some in by_protocol.items() if some}
    medians = "; ".join(f"{score(some).median_error:.1%} from {shown}" for shown, some in by_protocol.items())
    answer = f"The median error in throughput is {medians}."
    blocks: list[Block] = [
        Text(answer, "answer"),
        TableBlock(["shown to traincast", *SCORE_HEADER], protocol_rows(trials)),
        Text(_HOW_SCORED, "note"),
        Heading("Predicted against measured", tag="calibrated"),
        Dropdown("Shown to traincast", {shown: _details(some) for shown, some in by_protocol.items()}),
        Heading("How far this goes"),
        Bullets(_LIMITS),
    ]
    subtitle = "Published training throughput, predicted from a part of each series"
    return Report("How accurate is traincast?", subtitle, blocks, pd.DataFrame(map(_record, trials)), [answer])


def _details(trials: Sequence[HeldBackRun]) -> list[Block]:
    worst = sorted(trials, key=lambda trial: -abs(trial.error))[:WORST_SHOWN]
    misses = [[one.row.text("series"), one.row.text("gpus"), f"{one.error:+.0%}"] for one in worst]
    return [
        _against_measured(trials),
        _errors(trials),
        TableBlock(["source", *SCORE_HEADER], _score_rows(trials, lambda trial: source_of(trial.row))),
        Folded(
            "By model", [TableBlock(["model", *SCORE_HEADER], _score_rows(trials, lambda one: one.row.text("model")))]
        ),
        Folded("The largest misses", [TableBlock(["series", "GPUs", "error"], misses)]),
    ]


def _against_measured(trials: Sequence[HeldBackRun]) -> Chart:
    ends = [min(trial.measured for trial in trials) / 1.5, max(trial.measured for trial in trials) * 1.5]
    chart = figure("Measured throughput (samples/s)", "Predicted throughput (samples/s)", height=480)
    chart.update_xaxes(type="log", dtick=1).update_yaxes(type="log", dtick=1)
    chart.add_scatter(x=ends, y=ends, mode="lines", line={"color": MUTED, "width": 1}, name="exact", hoverinfo="skip")
    for style, some in _by_network(trials):
        rates = [trial.rates for trial in some]
        bars = {
            "array": [high - rate for rate, _, high in rates],
            "arrayminus": [rate - low for rate, low, _ in rates],
            "thickness": 1,
            "width": 0,
        }
        chart.add_scatter(x=[one.measured for one in some], y=[rate for rate, _, _ in rates], error_y=bars, **style)
    return Chart(chart, "Each mark is a measurement that was held back. Bars are 80% intervals.")


def _errors(trials: Sequence[HeldBackRun]) -> Chart:
    chart = figure("GPUs", "Predicted over measured throughput (%)")
    chart.update_xaxes(type="log", tickvals=[2**power for power in range(14)])
    chart.update_yaxes(type="log", tickvals=[25, 50, 75, 90, 100, 110, 125, 150, 200, 300, 400])
    chart.add_hrect(y0=90, y1=110, fillcolor=MUTED, opacity=0.12, line_width=0)
    for style, some in _by_network(trials):
        chart.add_scatter(x=[one.row.count("gpus") for one in some], y=[100 * (1 + one.error) for one in some], **style)
    return Chart(chart, "The band is 10% either way. Above it, traincast promised more than was measured.")


def _by_network(trials: Sequence[HeldBackRun]) -> list[tuple[dict[str, object], list[HeldBackRun]]]:
    """Return the points within a node, over RDMA and over TCP, each with its look."""

    def kind(trial: HeldBackRun) -> str:
        return "one node" if _nodes(trial) == 1 else "TCP" if "tcp" in trial.row.text("network") else "RDMA"

    groups: list[tuple[dict[str, object], list[HeldBackRun]]] = []
    for at, name in enumerate(["RDMA", "TCP", "one node"]):
        if some := [trial for trial in trials if kind(trial) == name]:
            labels = [plain(f"{one.row.text('series')}, {one.row.text('gpus')} GPUs: {one.error:+.1%}") for one in some]
            marker = {"color": series_colour(at, 0.7), "symbol": SYMBOLS[at], "size": 7}
            groups.append(
                ({"name": name, "mode": "markers", "marker": marker, "text": labels, "hoverinfo": "text"}, some)
            )
    return groups


def _nodes(trial: HeldBackRun) -> int:
    return shape_of(Cells(trial.row))[0]


def _record(trial: HeldBackRun) -> dict[str, object]:
    row, (rate, low, high) = trial.row, trial.rates
    return {
        "protocol": trial.protocol,
        **{column: row.text(column) for column in ("series", "model", "network")},
        "nodes": _nodes(trial),
        "gpus": row.count("gpus"),
        "samples_per_s": trial.measured,
        "predicted_samples_per_s": rate,
        "low_samples_per_s": low,
        "high_samples_per_s": high,
        "error": trial.error,
        "source": row.text("source"),
    }
