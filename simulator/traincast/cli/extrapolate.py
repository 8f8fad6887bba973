"""`traincast extrapolate`: fill the empty throughputs of a measurement table."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from traincast.cli.console import print_table, say
from traincast.errors import InputError
from traincast.units import counted, format_amount, format_seconds

if TYPE_CHECKING:
    from traincast.files.table import Row
    from traincast.runs.series import Estimate

SHOWN_ROWS, SHOWN_SURPRISES = 40, 8


def extrapolate(
    table: Annotated[
        Path, typer.Argument(help="A CSV file with model, batch_per_gpu, nodes, gpus and samples_per_s, some empty.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the rows with their predictions.")
    ] = None,
) -> None:
    """Fit each series of a table to its measured throughputs, and predict the empty ones.

    Optional columns: series, framework, sync, precision, gpu, gpus_per_node_installed, intra_node, network,
    network_gbps, nics_per_node, overlap, fusion_mib, servers, server_placement, data, comm_library, parameters,
    year, topology, and any setting or dotted topology key. A table of transformer runs has step_s as its measurement.

    Example: traincast extrapolate runs.csv -o predicted.csv
    """
    from traincast.files.output import write_files
    from traincast.runs import series
    from traincast.runs.table_runs import format_of, read_runs

    given = read_runs(table)
    answers = series.extrapolate(given.rows)
    errors = [answer for answer in answers if isinstance(answer, InputError)]
    if len(errors) == len(answers):
        raise errors[0]
    if output:
        contents = {output: series.filled_csv(given, answers)}
        edited = [output] if series.holds_more(output, given) else []
        write_files(contents, marks=series.ADDED_COLUMNS[:1], inputs=[table], edited=edited)
    estimates = {row: one for row, one in zip(given.rows, answers, strict=True) if not isinstance(one, InputError)}
    surprises = [f"Line {row.line}: {one.surprise}" for row, one in estimates.items() if one.surprise]
    for line in surprises[:SHOWN_SURPRISES]:
        say(line)
    if more := len(surprises[SHOWN_SURPRISES:]):
        say(f"Outside the expected range too: {counted(more, 'more row')}.")
    _print_estimates(estimates, format_of(given).measurement, SHOWN_ROWS if output else None)
    for error in errors:
        say(f"Not predicted: {error}", aside=True)
    if output:
        say(f"Wrote {output}: {counted(len(estimates), 'row')} with a prediction, {len(errors):,} without.")


def _print_estimates(estimates: dict["Row", "Estimate"], measurement: str, most: int | None) -> None:
    asked = {row: one for row, one in estimates.items() if not row.text(measurement)}
    rows = []
    for row, one in list(asked.items())[:most]:
        if measurement == "step_s":
            centre, low, high = map(format_seconds, (one.step_s, *one.step_range))
        else:
            centre, low, high = map(format_amount, (one.samples_per_s, one.low, one.high))
        words = [row.text("series") or row.text("model"), row.text("network") or "-", row.text("nodes") or "-"]
        fits = "does not fit in memory" if one.fits is False else ""
        rows.append([row.line, *words, f"{row.count('gpus'):,}", centre, f"{low} to {high}", fits])
    if rows:
        figure = "step" if measurement == "step_s" else "samples/s"
        print_table(["line", "series", "network", "nodes", "GPUs", figure, "80% interval", ""], rows, left=(1, 2, 7))
        say(f"and {counted(len(asked) - len(rows), 'more row')}\n" if len(asked) > len(rows) else "")
    for note, count in Counter(note for one in estimates.values() for note in one.notes).items():
        say(f"{note} ({counted(count, 'row')}).", bullet=True)
    if remedies := Counter(one.remedy for one in asked.values() if one.remedy):
        say(f"To narrow the intervals most, {remedies.most_common(1)[0][0]}.", bullet=True)
