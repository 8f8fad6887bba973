"""A plan for a job that the user already runs: its layout is searched afresh, and shown beside the best."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from traincast.config.settings import ABOUT
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.case import KEYS, Case, case_of
from traincast.studies.experiment import topology_of
from traincast.studies.from_files import Asked, with_files
from traincast.studies.plan.layouts import LayoutPlan, finalist_of

_LAYOUT = (
    "batch", "accumulation", "tp", "cp", "ep", "expert_tp", "sequence_parallel", "cp_method", "offload", "recompute",
    "recompute_share",
)  # fmt: skip
_NOT_TUNED = {"ep_dispatch": ("all-gather", "all-to-all"), "loss": ("plain",)}  # a better one that the job has stays


def is_searched(key: str, value: object) -> bool:
    is_layout = key in _LAYOUT or ABOUT[key].topic in ("Pipelines", "Data parallelism")
    return (is_layout and key != "reduce_bits") or value in _NOT_TUNED.get(key, ())


def read_present(document: Document, paths: Sequence[Path]) -> tuple[Document, Asked]:
    """Return the experiment to search, and the job as the files and the flags give it."""
    asked = with_files([document.data["workloads"]], paths, topology_of(document), document)
    if not asked.files:
        return document, asked
    size = {"nodes": asked.nodes} if asked.nodes else {}
    data = size | asked.values.data | {"workloads": asked.workload[0]}
    asked = replace(asked, values=replace(asked.values, data=data))
    if "global_batch" not in data and "batch" in asked.read and "nodes" in data:
        data["global_batch"] = _case(asked, size).samples_per_step
        data.pop("accumulation", None)
    kept = {key: one for key, one in data.items() if key not in asked.read or not is_searched(key, one)}
    return replace(asked.values, data=kept), asked


def _case(asked: Asked, changes: dict[str, int]) -> Case:
    own = {key: value for key, value in asked.values.data.items() if key.partition(".")[0] in KEYS}
    return case_of(asked.workload, topology_of(asked.values), replace(asked.values, data=own | changes))


def with_present(plan: LayoutPlan, asked: Asked) -> LayoutPlan:
    """Add the present layout, and each layout's gain in throughput over it."""
    settings = {key: one for key, one in asked.values.data.items() if key.partition(".")[0] in KEYS and key != "nodes"}
    try:
        present = finalist_of(replace(plan.finalists[0].request, case=_case(asked, {})), settings, plan.experiment)
    except InputError as error:
        return replace(plan, warnings=[*plan.warnings, f"The present layout cannot run at this size: {error}."])
    plan = replace(plan, present=present)
    for one in plan.shown:
        one.row.update(present=one is plan.present, gain=present.row["step_s"] / one.row["step_s"] - 1)
    return plan
