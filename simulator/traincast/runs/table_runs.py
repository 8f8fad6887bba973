"""A row of a table that names its own cluster, as an ordinary Case.

columns.py reads what the row states. A format then names its workload, and notes each default that is taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from traincast.config.frameworks import FRAMEWORKS
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.files.table import Row, Table, read_table
from traincast.models.named import architecture_of
from traincast.network.load import topology_document
from traincast.predict.case import Case, case_of
from traincast.runs.cells import SYNONYMS, Cells
from traincast.runs.columns import stated_keys
from traincast.runs.hardware import shape_of, usual_cluster
from traincast.runs.proxy_models import ProxyCase, stand_in
from traincast.runs.transformer_rows import transformer_job
from traincast.workloads.load import is_builtin


@dataclass(frozen=True)
class TableFormat:
    required: tuple[str, ...]
    measurement: Literal["samples_per_s", "step_s"]
    same_series: tuple[str, ...]  # without a `series` column, rows are fitted together if they agree in these
    job: Callable[[Cells, dict[str, Any]], tuple[str, dict[str, Any]]]  # from the stated keys: a workload, and all keys


@dataclass(frozen=True)
class TableRun:
    case: Case
    load: float  # the row's GPUs over the case's, which fills all nodes like the fullest
    stands_in: bool  # the model is not built in, so nothing but a measurement gives its step time
    notes: tuple[str, ...]


def _data_parallel_job(cells: Cells, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if not (model := cells.text("model")[:200]):
        raise cells.row.error("model", "this cell is empty; it needs a name such as resnet50")
    if not cells.row.text("global_batch"):
        cells.row.count("batch_per_gpu")
    if "precision" not in values:
        cells.assume("precision", "the framework's usual one")
    strategy = values.get("strategy") or FRAMEWORKS[values.get("framework", "pytorch")].defaults.get("strategy", "ddp")
    if {"sync", "comm_library"}.intersection(cells.unread()):
        cells.guessed.add("strategy")
    for column, default in {"sync": strategy, "overlap": "yes", "data": "synthetic"}.items():
        if column not in cells.read:
            cells.assume(column, "no" if column == "overlap" and values.get("overlap") is False else default)
    for column, default in {"framework": "pytorch", "comm_library": "nccl", "server_placement": "its usual"}.items():
        if column in cells.unread():
            cells.assume(column, default)
    return model, values


DATA_PARALLEL = TableFormat(
    required=("model", "batch_per_gpu", "nodes", "gpus", "samples_per_s"),
    measurement="samples_per_s",
    same_series=("model", "framework", "sync", "precision", "gpu", "intra_node", "overlap", "fusion_mib", "data"),
    job=_data_parallel_job,
)
TRANSFORMER = TableFormat(
    required=("layers", "hidden", "heads", "gpus", "global_batch", "step_s"),
    measurement="step_s",
    same_series=("layers", "hidden", "heads", "ffn", "experts", "sequence", "framework", "precision", "gpu"),
    job=transformer_job,
)
FORMATS = (DATA_PARALLEL, TRANSFORMER)


def format_of(table: Table) -> TableFormat:
    """Return the format of whose columns the table lacks the smallest share."""
    return min(FORMATS, key=lambda one: len(set(one.required) - table.columns.keys()) / len(one.required))


def read_runs(path: Path) -> Table:
    """Return a table in any of the formats. Raises InputError."""
    try:
        likeliest = format_of(read_table(path, ["gpus"], SYNONYMS))
    except InputError:
        likeliest = DATA_PARALLEL
    return read_table(path, likeliest.required, SYNONYMS)


def run_of(row: Row, fullest: int = 1) -> TableRun:
    """Return the row's run. `fullest` is the most GPUs that its series uses on a node. Raises InputError."""
    table_format, folder = format_of(row.table), row.table.path.parent
    cells = Cells(row, read={table_format.measurement})
    nodes, per_node = shape_of(cells)
    named = cells.text("topology")
    model, values = table_format.job(cells, stated_keys(cells))
    workload, parameters = _workload(cells, model)
    if not architecture_of(workload) and not FRAMEWORKS[values.get("framework", "pytorch")].general:
        cells.notes.append(f"framework: {values.pop('framework')} trains transformers; took pytorch")
    if not named:
        data, values = usual_cluster(cells, values, max(fullest, per_node))
    try:
        topology = topology_document(named, folder) if named else Document(data, "")
        case = case_of((workload,), topology, Document(values, "", folder=folder))
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    if (load := row.count("gpus") / (nodes * per_node)) != 1:
        cells.notes.append("gpus: not the same on every node; took the step of nodes that are all like the fullest")
    cells.notes += [f"{column}: not read, so it changes nothing" for column in cells.unread()]
    if stands_in := workload != model:
        case = ProxyCase(**vars(case), model=model, parameters=parameters, guessed=frozenset(cells.guessed))
    elif parameters or cells.guessed:
        case = ProxyCase(**vars(case), parameters=parameters, guessed=frozenset(cells.guessed))
    return TableRun(case, load, stands_in, tuple(dict.fromkeys(cells.notes)))


def _workload(cells: Cells, model: str) -> tuple[str, float | None]:
    """Return the built-in model that is simulated, and the number of parameters if that differs from its own."""
    parameters = cells.number("parameters")
    if parameters is not None and not 1e3 <= parameters <= 1e13:
        raise cells.row.error("parameters", f"{parameters:g} is not a count from 1e3 to 1e13; 25 million is 25e6")
    try:
        if is_builtin(model):
            return model, parameters
    except InputError as error:
        raise cells.row.error("model", str(error)) from None
    relative, size = stand_in(model, parameters)
    if size:
        cells.assume("model", f"the layers of {relative} with {size / 1e6:,.1f} million parameters")
    else:
        cells.assume("model", f'{relative} (a column "parameters" would give its size)')
        cells.guessed.add("model")
    return relative, size
