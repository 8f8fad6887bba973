"""The top of a scaling report: the chart and the tables that the recommendation rests on."""

from collections.abc import Sequence

import numpy as np

from traincast.predict.cost import format_money
from traincast.predict.request import Row
from traincast.report.page import Block, Chart, Heading, TableBlock, Text
from traincast.report.rounding import duration, money, rounded
from traincast.report.sweeps.answer import Answer
from traincast.report.theme import INK, figure, plain, series_colour
from traincast.report.wording import listed, share_near, times_as_fast
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import TIE
from traincast.studies.decision.size import Reach
from traincast.studies.sweeps.scaling import Findings
from traincast.units import counted, format_seconds

MAX_UNFIT, _UNFIT = 4, "does not fit, or cannot run"
MAX_CHANGES = 3  # listed for a workload


def speed_chart(findings: Findings, decision: Decision) -> Chart:
    """Return each option's speed beside the winner's, with the interval of that ratio."""
    speeds = 100 * decision.seconds[decision.winner] / decision.seconds
    low, high = np.quantile(100 * decision.draws[:, [decision.winner]] / decision.draws, [0.1, 0.9], axis=0)
    bars = [
        {
            "type": "bar",
            "name": plain(option.name),
            "x": [plain(name) for name in findings.workloads],
            "y": speeds[at].tolist(),
            "error_y": {
                "array": np.maximum(0, high[at] - speeds[at]).tolist(),
                "arrayminus": np.maximum(0, speeds[at] - low[at]).tolist(),
                "visible": at != decision.winner,
                "color": INK,
                "thickness": 1,
                "width": 2,
            },
            "marker": {"color": series_colour(at)},
            "hovertemplate": f"{plain(option.name)}: %{{y:.0f}}%<extra></extra>",
        }
        for at, option in enumerate(decision.options)
    ]
    chart = figure("", "Speed (%)", 260, barmode="group").update_xaxes(type="category")
    caption = f"On {_sizes(findings)}, against {findings.chosen.name}. Whiskers are 80% intervals of the ratio."
    return Chart(chart, caption, bars)


def _sizes(findings: Findings) -> str:
    sizes = {row["nodes"] for option in findings.options for row in option.rows}
    return counted(sizes.pop(), "node") if len(sizes) == 1 else "the largest size of each"


def _outcome(row: Row, answer: Answer) -> dict[str, str]:
    """Return a point's time, or else its speed; and its cost, where there are prices. Each says its unit."""
    known = {key for key, value in row.items() if isinstance(value, float) and value > 0}
    currency = answer.experiment.currency
    if "train_s" in known:
        cells = {"Training time": duration(row["train_s"])}
    elif "samples_per_s" in known:
        unit = "tokens" if "tokens_per_s" in known else "samples"
        cells = {"Speed": f"{rounded(row[f'{unit}_per_s'])} {unit}/s"}
    else:
        cells = {"Time": f"{format_seconds(row['step_s'])} a step"}
    if "train_cost" in known:
        cells["Training cost"] = money(row["train_cost"], currency)
    elif "cost_per_million_samples" in known:
        cells["Cost"] = f"{money(row['cost_per_million_samples'], currency)} a million samples"
    if "mfu" in known:
        cells["Use of the GPUs"] = f"{row['mfu']:.0%} MFU"
    return cells


def _cells(answer: Answer, outcomes: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return a column for each of one workload's figures, or for each of several workloads."""
    if len(outcomes) == 1:
        return outcomes[0]
    return {name: "\n".join(own.values()) for name, own in zip(answer.findings.workloads, outcomes, strict=True)}


def _table(
    corner: str, lines: Sequence[tuple[str, dict[str, str]]], marked: Sequence[int | tuple[int, int]]
) -> TableBlock:
    columns = list(dict.fromkeys(key for _, cells in lines for key in cells))
    rows = [[name, *(cells.get(key, "") for key in columns)] for name, cells in lines]
    return TableBlock([corner, *columns], rows, marked=marked)


def options_table(answer: Answer, decision: Decision) -> TableBlock:
    """Return the options, best first, and then those that cannot be compared."""
    regrets, lines, currency = decision.rule.regrets(decision.seconds), [], answer.experiment.currency
    chance = f"Chance to be {'fastest' if decision.rule.per_hour is None else 'cheapest'}"
    for at in sorted(range(len(decision.options)), key=lambda at: (at != decision.winner, regrets[at])):
        option, cells = decision.options[at], {}
        if (price := option.rows[0].get("purchase_cost") or 0) > 0:
            cells["To buy"] = format_money(price, currency)
        if decision.rule.per_hour is not None:
            cells["An hour"] = format_money(option.rows[0]["cost_per_hour"], currency)
        cells |= _cells(answer, [_outcome(row, answer) for row in option.rows])
        lines.append((option.name, cells | {chance: answer.narrator.chance_of(at)}))
    lines += [(name, {chance: _UNFIT}) for name in answer.findings.unfit[:MAX_UNFIT]]
    return _table(f"On {_sizes(answer.findings)}", lines, [0])


def sizes_table(answer: Answer) -> TableBlock:
    """Return the options of a study that varies only the size."""
    reaches, floor = list(answer.chosen_reaches().values()), answer.experiment.min_efficiency
    outcomes = [
        {
            row["nodes"]: _outcome(row, answer) | {"Scaling": f"{share_near(row['efficiency'], floor)} efficient"}
            for row in reach.rows
        }
        for reach in reaches
    ]
    sizes = sorted({nodes for own in outcomes for nodes in own})
    lines = [(counted(nodes, "node"), _cells(answer, [own.get(nodes, {}) for own in outcomes])) for nodes in sizes]
    marked = [(sizes.index(reach.nodes), at) for at, reach in enumerate(reaches, 1) if reach.nodes]
    column = next(iter(lines[0][1]), "")
    lines += [(name, {column: _UNFIT}) for name in answer.findings.unfit[:MAX_UNFIT]]
    return _table(
        answer.findings.chosen.name if answer.findings.unfit else "",
        lines,
        marked if reaches[1:] else [row for row, _ in marked],
    )


def _reach_cell(reach: Reach, *, with_range: bool) -> str:
    """Return the most nodes, and their range where an unknown decides it."""
    words = counted(reach.nodes, "node") if reach.nodes else "too slow"
    return "{} ({:,} to {:,})".format(words, *reach.open_range) if with_range and reach.open_range else words


def reach_table(answer: Answer, *, with_ranges: bool = False) -> TableBlock:
    """Return the most nodes that keep the efficiency, for each workload and option."""
    findings, lines, marked = answer.findings, [], []
    names = [option.name for option in findings.options]
    for at, workload in enumerate(findings.workloads):
        cells = {name: _reach_cell(findings.reaches[workload, name], with_range=with_ranges) for name in names}
        best = findings.chosen.name
        if answer.asks_how_far:
            best, _ = answer.least_network(workload)
            cells = {"Least network": best} | cells
        lines.append((workload, cells))
        marked.append((at, 1 + list(cells).index(best)))
    return _table("", lines, marked)


def placement_blocks(findings: Findings, decision: Decision) -> list[Block]:
    if not decision.placements:
        return []
    factors = np.array(list(decision.placements.values())) / decision.seconds
    if np.abs(factors - 1).max() < TIE:  # the reasons say so in a line
        return []
    at = int((factors.max(axis=0) / factors.min(axis=0)).max(axis=0).argmax())
    lines = [
        [option.name, *(format_seconds(option.rows[at]["step_s"] * factor) for factor in factors[:, place, at])]
        for place, option in enumerate(decision.options)
    ]
    marked = [
        (decision.rule.pick(seconds, holder=decision.winner), column)
        for column, seconds in enumerate(decision.placements.values(), 1)
    ]
    note = (
        "The choice under each placement is marked. Scattered nodes are in one random order. ECMP hashes each flow to "
        "one path, as Ethernet switches do unless they route adaptively; a torus or a dragonfly keeps its own routing."
    )
    header = [f"A step of {findings.workloads[at]}", *(name[0].upper() + name[1:] for name in decision.placements)]
    return [Heading("If the job's nodes are scattered"), TableBlock(header, lines, marked=marked), Text(note, "note")]


def change_blocks(findings: Findings) -> list[Block]:
    if not findings.options:
        return []
    heading = Heading("Single changes that would help most")
    lines = [
        [workload, f"{change.words} ({change.key}: {change.value})", times_as_fast(1 + change.gain)]
        for workload, changes in findings.changes.items()
        for change in changes[:MAX_CHANGES]
    ]
    untried = listed([name for name in findings.workloads if name not in findings.changes])
    skipped = f" None was tried for the long pipelines of {untried}." if untried else ""
    if not lines:
        return [heading, Text(f"No single change of buckets, compression, sharding or NICs gains 1%.{skipped}")]
    chosen = f" with {findings.chosen.name}" if findings.decision else ""
    note = (
        f"Each is simulated alone on {_sizes(findings)}{chosen}, so the gains do not add up. 16-bit gradients or a "
        f"larger global batch can change how the model converges.{skipped}"
    )
    return [heading, TableBlock(["", "Change", "Gain"], lines, 2), Text(note, "note")]
