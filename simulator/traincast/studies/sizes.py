"""One workload on one topology at a few sizes: the questions that `predict` asks."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import topology_document
from traincast.predict.case import Case, case_of, check_one_batch
from traincast.predict.caveats import caveats
from traincast.predict.request import Request, misfits
from traincast.runs.measured import evidence_of, left_out, read_measurements


def requests_of(
    workload: tuple[str, ...],
    topology: str | Document,
    nodes: Sequence[int] | None,
    values: Document,
    measured: Sequence[Path] = (),
) -> list[Request]:
    """`measured` runs were made on the same topology with the same `values`, unless their own columns differ."""
    argument = "--nodes" if values.origin == "--set" else "predict()"
    if "nodes" in values.data:
        raise values.error(("nodes",), f"is not a setting here; give the sizes to {argument} directly")
    cluster = topology_document(topology) if isinstance(topology, str) else topology

    def case_with(changes: dict[str, Any]) -> Case:
        lines = {**values.lines, ("nodes",): argument}
        return case_of(workload, cluster, replace(values, data=values.data | changes, lines=lines))

    nodes = nodes or _usual_sizes(case_with({}))
    cases = [case_with({"nodes": count}) for count in nodes]
    rows = read_measurements(measured)
    own = [row for row in rows if row.is_of(*workload, cases[0].workload().name)]
    if rows and not own:
        raise InputError(f'{rows[0].place}: no row is of {workload[0]}; this one is of "{rows[0].model}"')
    evidence = tuple(evidence_of(row, case_with) for row in own)
    check_one_batch([*cases, *(one.case for one in evidence)])
    return [Request(case, evidence=evidence) for case in cases]


def _usual_sizes(case: Case) -> list[int]:
    """Return five doublings of the least size, without those that the batch or the cluster does not allow."""
    config = case.changed(global_batch=None).config
    replica = lcm(config.tp * config.cp, config.expert_tp * config.ep) * config.pp
    sizes = [lcm(replica, case.devices) // case.devices * 2**doubling for doubling in range(5)]
    return [nodes for nodes in sizes if _runs(case.changed(nodes=nodes))] or sizes[:1]


def _runs(case: Case) -> bool:
    try:
        case.job()
    except InputError:
        return False
    return True


def warnings_of(requests: Sequence[Request], measured: Sequence[Path] = ()) -> list[str]:
    """Return what the asker must know about settings and measured runs that did not do what they seem to."""
    case = requests[0].case
    others = left_out(read_measurements(measured), [*case.workload_name, case.workload().name])
    return caveats([one.case for one in requests]) + others + misfits(requests[0].evidence)
