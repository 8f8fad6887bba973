"""The Python API. It imports pandas and plotly only when it is called.

Every function raises InputError for whatever the command line would refuse. A table's `attrs` hold the `settings` that
it was made with, and the `notes` that the command would print.
"""

import html
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from traincast.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from traincast.files.document import Document
    from traincast.network.topology import Topology

Source = str | Path | Mapping[str, Any]  # a ready-made name, a file, or the keys that such a file would hold
Paths = str | Path | Sequence[str | Path]

# Topology keys whose one value is itself a list. A list of lists sweeps them.
_LISTS = (
    "slow_nodes",
    "degraded_links",
    "notes",
    "dimensions",
    "hosts",
    "links",
    "pcie_switches",
    "algorithms",
    "protocols",
)


@dataclass(frozen=True, repr=False)
class Results:
    """What a study found: its `table`, its `figures` and its `summary`. A notebook shows it as its report."""

    table: "pd.DataFrame"
    """The rows of results.csv."""
    figures: "list[go.Figure]"
    """The report's charts, in its order."""
    summary: str
    """The answer in words, with every note."""
    _page: list[Callable[[], str]] = field(default_factory=list, init=False, compare=False)

    def __repr__(self) -> str:
        return f"{self.summary}\n\n[Results: a table of {len(self.table):,} rows, and {len(self.figures)} figures]"

    def _repr_html_(self) -> str | None:
        frame = '<iframe srcdoc="{}" title="Report" style="width: 100%; height: 900px; border: 0"></iframe>'
        return next((frame.format(html.escape(render())) for render in self._page), None)


def predict(
    workload: str | Path,
    topology: Source | Sequence[Source],
    nodes: int | Sequence[int] | None = None,
    settings: Mapping[str, object] | None = None,
    *,
    files: Paths = (),
) -> "pd.DataFrame":
    """Return a row for each size, with the keys of `traincast predict --json` as columns.

    `settings` holds any keys that an experiment can set, such as `{"batch": 32, "network.link": "roce-100g"}`. A list
    of values, or of topologies, is swept, and a combination that cannot run gets an `error`. `tokens` adds days, cost
    and energy. It warns of a setting that has no effect. The workload may be a launch script or a log, and `files` give
    further settings. The size is by default that of the files, or 1 to 16 times the least that the layout needs.
    """
    from traincast.report import prediction_text
    from traincast.studies.comparison import compare
    from traincast.studies.experiment import topology_of

    given = _document(settings or {}, "settings")
    if (sizes := _plain(nodes)) == []:
        raise InputError("nodes: give at least one size")
    clusters = _plain(topology)
    topologies = [topology_of(given, value=one) for one in (clusters if isinstance(clusters, list) else [clusters])]
    lists = {key: value for key, value in given.data.items() if _is_swept(key, value)}
    fixed = replace(given, data={key: value for key, value in given.data.items() if key not in lists})
    sizes = sizes if sizes is None or isinstance(sizes, list) else [sizes]
    found = compare([str(workload)], topologies, sizes, fixed, lists, _paths(files))
    for line in found.warnings:
        warnings.warn(line, stacklevel=2)
    named = {"workload": str(workload), "topology": found.ran[0].request.case.topology.name}
    notes = replace(prediction_text.comparison_notes(found), warnings=found.warnings).every
    notes += prediction_text.read_from(found)
    keys = dict(found.asked.read) | {"topology": clusters} | given.data
    return _table([named | row for row in found.rows()], keys, notes)


def plan(
    model: str | Path,
    topology: Source,
    nodes: int | None = None,
    global_batch: int | None = None,
    *,
    sequence: int | None = None,
    tokens: float | str | None = None,
    top: int = 3,
    settings: Mapping[str, object] | None = None,
    files: Paths = (),
) -> "pd.DataFrame":
    """Return the `top` fastest layouts, with the keys of `traincast plan --json` and each setting as columns.

    Whatever `settings` gives is not searched. `attrs["launch"]` holds the first one's options for each framework.
    With a launch script as the model, or with `files`, the last row is the present layout.
    """
    from traincast.launch.write.files import options_by_framework
    from traincast.report.layouts import notes_of, opening_lines
    from traincast.run_plan import run_layouts

    keys = {"topology": topology, "nodes": nodes, "global_batch": global_batch, "sequence": sequence, "tokens": tokens}
    values = _document({**{k: v for k, v in keys.items() if v is not None}, "top": top, **(settings or {})}, "plan()")
    found = run_layouts(str(model), values, None, workers=1, files=_paths(files))
    notes = [*found.surprises, *opening_lines(found), *notes_of(found).every]
    table = _table([_scalars(one.row["settings"]) | one.row for one in found.shown], values.data, notes)
    table.attrs["launch"] = options_by_framework(found.finalists[0].request.case)
    return table


def check(
    log: str | Path,
    topology: Source,
    model: str | Path | None = None,
    *,
    files: Paths = (),
    settings: Mapping[str, object] | None = None,
) -> "pd.DataFrame":
    """Return one row that judges a logged run, with the keys of `traincast check --json` as columns.

    `files` are the job's script and configurations; `settings`, such as `nodes`, win over them. `attrs["steps"]` holds
    each logged step's number and seconds, and whether it was counted.
    """
    from traincast.report import check_text
    from traincast.studies.check.judge_run import check_run
    from traincast.studies.experiment import topology_of

    cluster, values = topology_of(_document({"topology": topology}, "topology")), _document(settings or {}, "settings")
    checked = check_run(Path(log), cluster, str(model) if model else None, _paths(files), values)
    table = _table(
        [checked.figures()], checked.asked.values.data, [check_text.answer(checked), *check_text.notes(checked)]
    )
    table.attrs["steps"] = checked.steps
    return table


def collective(
    operation: str,
    topology: Source,
    nodes: int | Sequence[int] = 2,
    sizes: int | str | Sequence[int | str] = ("64KiB", "1MiB", "25MiB", "1GiB"),
    *,
    devices_per_node: int | None = None,
    library: str | None = None,
    algorithm: str = "auto",
    protocol: str = "auto",
) -> "pd.DataFrame":
    """Return a row for each number of nodes and each buffer, with the keys of `traincast collective --json`."""
    from traincast.files.schema import Count, OneOrMany, Section, Size, validate
    from traincast.predict.one_collective import time_collectives

    class Asked(Section):
        nodes: Annotated[list[Count], OneOrMany]
        sizes: Annotated[list[Size], OneOrMany]

    asked, cluster = validate(Asked, _document({"nodes": nodes, "sizes": sizes}, "collective()")), _topology(topology)
    timings = time_collectives(
        operation, cluster, asked.nodes, asked.sizes, devices_per_node, library, algorithm, protocol
    )
    settings = {"topology": _plain(topology), "library": library, "algorithm": algorithm, "protocol": protocol}
    return _table(
        [{"topology": cluster.name} | one.figures() for one in timings],
        settings,
        [*cluster.notes, *(note for one in timings for note in one.notes)],
    )


def calibrate(
    logs: Paths,
    topology: Source | None = None,
    *,
    nodes: int | None = None,
    devices_per_node: int | None = None,
) -> "pd.DataFrame":
    """Return the figures that benchmark logs give a cluster, starting from `topology`. It warns of what is unhealthy.

    `attrs["topology"]` is the fitted topology, which the other functions take; `attrs["findings"]` lists the problems.
    """
    import yaml

    from traincast.calibration.fit_topology import calibrate_logs
    from traincast.network.write import topology_yaml
    from traincast.report.calibration import health_verdict

    if not (paths := _paths(logs)):
        raise InputError("logs: give at least one")
    fit = calibrate_logs(paths, _topology(topology) if topology else None, "cluster", nodes, devices_per_node)
    for line in (*fit.warnings, *(f"{one['log']}: {one['problem']}" for one in fit.findings())):
        warnings.warn(line, stacklevel=2)
    settings = _plain({"logs": paths, "topology": topology, "nodes": nodes, "devices_per_node": devices_per_node})
    table = _table(fit.figures(), settings, [health_verdict(fit), *fit.warnings, *fit.topology.notes])
    table.attrs |= {"topology": yaml.safe_load(topology_yaml(fit.topology, "")), "findings": fit.findings()}
    return table


def inspect(trace: str | Path, table: str = "summary") -> "pd.DataFrame":
    """Return one table of a traced run: `parts`, `ranks`, `operations`, `copies`, `collectives`, `traffic` or `hints`.

    The `summary` is one row, with the keys of `traincast inspect --json`; nested keys are joined by dots.
    """
    import pandas as pd

    from traincast.report.inspection.summary import as_json, describe
    from traincast.studies.inspection.run import inspect as inspected
    from traincast.studies.inspection.tables import inspection_tables
    from traincast.traces.read import read_trace

    run = inspected(read_trace(Path(trace)))
    tables = {"summary": pd.json_normalize(as_json(run)), **inspection_tables(run)}
    if table not in tables:
        raise InputError(f'table: "{table}" is not known; {suggest(table, tables)}')
    tables[table].attrs = {"settings": {"trace": str(trace)}, "notes": [describe(run), *run.notes]}
    return tables[table]


def run(experiment: Source, output: str | Path | None = None) -> Results:
    """Run an experiment in this process; with `output`, also write its report there."""
    from traincast.report.page import figures_of, render_page
    from traincast.run_experiment import run_experiment
    from traincast.studies.experiment import read_experiment

    document = (
        _document(experiment, "experiment") if isinstance(experiment, Mapping) else read_experiment(str(experiment))
    )
    report = run_experiment(document, None if output is None else Path(output), workers=1)
    lines = report.explained or report.summary
    report.table.attrs = {"settings": document.data, "notes": [line for line in lines if line]}
    results = Results(report.table, list(figures_of(report.blocks)), "\n".join(lines))
    results._page.append(lambda: render_page(report.title, report.subtitle, report.blocks))
    return results


def _is_swept(key: str, value: object) -> bool:
    if not isinstance(value, list):
        return False
    if key == "node.nvlinks":  # a table
        return False
    return key.rpartition(".")[2] not in _LISTS or any(isinstance(item, list) for item in value)


def _plain(value: Any) -> Any:
    """Return a value as a YAML file would give it: NumPy's numbers, paths, tuples and ranges become plain data."""
    from traincast.files.document import key_name

    if isinstance(value, Mapping):
        return {key_name(str(key)): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _paths(given: Paths) -> list[Path]:
    return [Path(one) for one in ([given] if isinstance(given, str | Path) else given)]


def _document(keys: Mapping[str, Any], origin: str) -> "Document":
    from traincast.files.document import Document

    return Document(_plain(keys), origin)


def _topology(topology: Source) -> "Topology":
    from traincast.network.load import to_topology
    from traincast.studies.experiment import topology_of

    return to_topology(topology_of(_document({"topology": topology}, "topology")))


def _scalars(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if not isinstance(value, dict | list)}


def _table(
    rows: Sequence[Mapping[str, object]], settings: Mapping[str, object], notes: Iterable[str]
) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(rows)
    table.attrs = {"settings": dict(settings), "notes": list(dict.fromkeys(notes))}
    return table
