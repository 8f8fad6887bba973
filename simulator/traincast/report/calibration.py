"""A calibration as people read it: the fitted figures, and each log beside the simulator."""

import math
from pathlib import Path
from statistics import median

import plotly.graph_objects as go

from traincast.calibration.evidence import LARGE_BYTES
from traincast.calibration.fit_topology import FittedCurve, FittedFigure, TopologyFit
from traincast.report.page import Block, Bullets, Chart, Heading, TableBlock, Text, render_page
from traincast.report.theme import SYMBOLS, figure, plain, series_colour
from traincast.traces.bus import bus_factor
from traincast.units import counted, format_bit_rate, format_bytes, format_seconds

GOOD_FIT, FAIR_FIT = 0.05, 0.15  # median errors


def health_verdict(fit: TopologyFit) -> str:
    """Return one or two sentences: whether anything is wrong, and what could not be checked."""
    health = fit.health
    if health.findings:
        logs = len({finding.log for finding in health.findings})
        left_out = list(dict.fromkeys(Path(sweep.source).name for sweep in health.left_out))
        named = ", ".join(left_out[:4]) + (f" and {len(left_out) - 4} more" if left_out[4:] else "")
        found = f"Something is wrong: {counted(len(health.findings), 'problem')} in {counted(logs, 'log')}."
        return f"{found} Left out of the fit: {named}." if left_out else found
    if not health.checks:
        return "No collective was measured, so the cluster's health is not known."
    if all(check.sweep.times[-1][0] < LARGE_BYTES for check in health.checks):
        return "No message reaches 16 MiB, so the cluster's bandwidth was not checked."
    if all(check.has_data_sheet for check in health.checks):
        return "The cluster looks healthy: no run is far below its data sheet, or out of line with the others."
    if any(check.sweep.library != "nccl" for check in health.checks):
        return "No run is out of line with the others. Only NCCL's runs are checked against a data sheet."
    return "No run is out of line with the others. Give --topology to check them against the data sheet too."


def health_table(fit: TopologyFit) -> TableBlock:
    """Bus bandwidth on each run's largest messages."""
    rows = [
        [
            Path(check.sweep.source).name,
            check.sweep.operation,
            check.sweep.shape,
            f"{check.expected / 1e9:.3g} GB/s",
            f"{check.measured / 1e9:.3g} GB/s",
            f"{check.measured / check.expected:.0%}",
        ]
        for check in fit.health.checks
        if check.has_data_sheet
    ]
    return TableBlock(["log", "of", "on", "expected", "measured", "share"], rows, text_columns=3)


def problems(fit: TopologyFit) -> list[str]:
    return [f"{Path(finding.log).name}: {finding.problem}" for finding in fit.health.findings]


def figures_table(fit: TopologyFit) -> TableBlock:
    rows = [
        [
            each.parameter.key,
            _quantity(each, each.parameter.nominal),
            _quantity(each, each.value),
            f"{math.expm1(each.spread):.0%}" if each.spread is not None else "not determined",
        ]
        for each in fit.estimates
    ]
    return TableBlock(["figure", "prior", "fitted", "uncertainty"], rows)


def runs_table(fit: TopologyFit) -> TableBlock:
    """Errors are medians over the sizes of training, 1 MiB and up."""
    rows: list[list[object]] = []
    for curve in fit.curves:
        sweep = curve.sweep
        before, after = ([abs(math.expm1(e)) for e in curve.errors(times)] for times in (curve.before, curve.after))
        rows.append(
            [
                Path(sweep.source).name,
                sweep.operation + ("" if curve.fitted else f" ({curve.use})"),
                sweep.shape,
                f"{sweep.peak_bus_bandwidth / 1e9:.4g} GB/s",
                *(f"{error:.1%}" for error in (median(before), median(after), max(after))),
            ]
        )
    for test in fit.links:
        value = format_seconds(test.value) if test.quantity == "latency" else f"{test.value / 1e9:.4g} GB/s"
        rows.append([Path(test.source).name, f"one link's {test.quantity}", "2 nodes", value, "-", "-", "-"])
    return TableBlock(["log", "of", "on", "best", "error before", "fitted", "worst"], rows, text_columns=3)


def accuracy(fit: TopologyFit) -> str:
    errors = [abs(math.expm1(e)) for curve in fit.curves if curve.fitted for e in curve.errors(curve.after)]
    if not errors:
        return "Only single links were measured; collectives keep their nominal figures."
    error, nodes = median(errors), max(curve.sweep.nodes for curve in fit.curves if curve.fitted)
    grade = "good" if error <= GOOD_FIT else "fair" if error <= FAIR_FIT else "poor, so do not rely on it"
    return (
        f"The fit is {grade}: its median error on large messages is {error:.1%}. "
        f"Expect larger errors beyond {counted(nodes, 'node')}."
    )


def calibration_page(fit: TopologyFit) -> str:
    verdict = Text(health_verdict(fit), "alarm" if fit.health.findings else "answer")
    blocks: list[Block] = [verdict, *(Text(line, "warning") for line in problems(fit)), Text(accuracy(fit))]
    if (checked := health_table(fit)).rows:
        blocks.append(checked)
    for operation in dict.fromkeys(curve.sweep.operation for curve in fit.curves):
        curves = [curve for curve in fit.curves if curve.sweep.operation == operation]
        caption = "Points are measured, and lines simulated on the fitted topology."
        blocks += [Heading(operation, tag="calibrated"), Chart(_chart(curves), caption)]
    blocks += [Heading("Fitted figures"), figures_table(fit), Heading("Logs"), runs_table(fit)]
    if fit.topology.notes or fit.warnings:
        blocks += [Heading("Assumptions and limits"), Bullets((*fit.topology.notes, *fit.warnings))]
    return render_page(f"Calibration of {fit.topology.name}", fit.topology.description, blocks)


def _chart(curves: list[FittedCurve]) -> go.Figure:
    chart = figure("Message size (bytes)", "Bus bandwidth (GB/s)", xaxis_type="log", xaxis_exponentformat="SI")
    for at, curve in enumerate(curves):
        sweep, colour = curve.sweep, series_colour(at)
        sizes, factor = [size for size, _ in sweep.times], bus_factor(sweep.operation, sweep.ranks or 2) / 1e9
        name = plain(f"{Path(sweep.source).name}: {sweep.shape}" + (" (left out)" if curve.use == "left out" else ""))
        marker = {"color": colour, "symbol": SYMBOLS[at % len(SYMBOLS)], "size": 7}
        looks = (
            ([seconds for _, seconds in sweep.times], {"mode": "markers", "marker": marker}),
            (list(curve.after), {"mode": "lines", "line": {"color": colour}, "showlegend": False}),
        )
        for times, look in looks:
            rates = [size / seconds * factor for size, seconds in zip(sizes, times, strict=True)]
            text = [f"{format_bytes(size)}: {format_seconds(s)}" for size, s in zip(sizes, times, strict=True)]
            chart.add_scatter(x=sizes, y=rates, name=name, legendgroup=str(at), hovertext=text, **look)
    return chart


def _quantity(estimate: FittedFigure, value: float) -> str:
    match estimate.parameter.unit:
        case "seconds":
            return format_seconds(value)
        case "bits/s":
            return format_bit_rate(value)
        case "bytes/s":
            return f"{value / 1e9:.4g} GB/s"
        case "factor":
            return f"{value:.3g}"
