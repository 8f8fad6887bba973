"""`traincast validate`: predictions of published throughputs, against what was measured."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_table, say
from traincast.errors import InputError, suggest


def validate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder of the report.")] = Path("out/validation"),
    protocol: Annotated[list[str] | None, typer.Option(help="What is shown of each series; repeatable.")] = None,
    source: Annotated[str, typer.Option(help="Only the series whose source has this in its name.")] = "",
) -> None:
    """Predict published measurements from a part of each series, and draw predicted against measured.

    By default it runs the protocols one-gpu, one-node, two-nodes and new-network on data-parallel jobs, in about two
    minutes of one core. Those on language models are transformer-cold and transformer-one-run for tuned pre-training,
    and everyday-cold and everyday-one-run for fine-tuning and untuned jobs.

    Example: traincast validate -o out/validation
    """
    from traincast.files.document import Document
    from traincast.files.table import read_table
    from traincast.report.outputs import check_folder, write_report
    from traincast.report.validation import SCORE_HEADER, protocol_rows, validation_report
    from traincast.runs.validation import DATA_PARALLEL_PROTOCOLS, PROTOCOLS, source_of, trials

    protocols = list(dict.fromkeys(protocol or DATA_PARALLEL_PROTOCOLS))
    for name in protocols:
        if name not in PROTOCOLS:
            raise InputError(f'--protocol: "{name}" is not known; {suggest(name, PROTOCOLS)}')
    check_folder(output)
    tables = {path: read_table(path).rows for path in dict.fromkeys(PROTOCOLS[name].table for name in protocols)}
    rows = {path: [row for row in own if source.lower() in source_of(row).lower()] for path, own in tables.items()}
    if not any(rows.values()):
        sources = {source_of(row) for own in tables.values() for row in own}
        raise InputError(f'--source: "{source}" is not in the table; {suggest(source, sources)}')
    say(f"Predicting {sum(map(len, rows.values())):,} published runs from parts of their series...", aside=True)
    done = [trial for name in protocols for trial in trials(rows[PROTOCOLS[name].table], name)]
    if not done:
        raise InputError(f'--source: "{source}" has nothing to predict under {", ".join(protocols)}; choose another')
    asked = Document(
        {"study": "validation", "protocols": protocols, "source": source or "all"}, str(next(iter(tables))), {}
    )
    write_report(validation_report(done), asked, output)
    print_table(["shown", *SCORE_HEADER], protocol_rows(done))
    say(f"\nWrote {output / 'report.html'} and results.csv beside it.")
