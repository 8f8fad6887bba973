"""The end of a sweep's report: what failed, what the numbers rest on, and what is not modelled."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from traincast.network.topology import Topology
from traincast.predict.energy import energy_note
from traincast.report.assumptions import BASES, MAX_LISTED, describe, some
from traincast.report.notes import Notes
from traincast.report.page import Block, Bullets, Heading, Text
from traincast.studies.experiment import Experiment
from traincast.studies.sweeps.sweep import WORDS, Sweep
from traincast.units import counted

NOT_MODELLED = (
    "Not modelled: other jobs' traffic, and convergence. A larger global batch may need more samples to reach the same "
    "accuracy."
)


def sweep_notes(sweep: Sweep, experiment: Experiment, decisive: Sequence[str], background: Sequence[str]) -> Notes:
    """Return a study's own notes, with those that any sweep has."""
    table, warnings, rest = sweep.table, list(sweep.notes), [*background, *sweep.background]
    if failures := Counter(table["error"].dropna()):
        first = "; ".join(list(failures)[:3])
        count = f"{failures.total():,} of {counted(len(table), 'point')}"
        warnings.append(f"{count} could not run (see results.csv): {first}")
    if too_big := int(table["fits"].eq(False).sum()):
        rest.append(
            f"{too_big:,} of {counted(len(table), 'point')} would not fit in memory, and are never recommended."
        )
    if table["bottleneck"].str.contains("TCP stack", na=False).any():
        rest.append(
            "Where the hosts' TCP stack is the limit, faster Ethernet hardly helps, and a few percent between such "
            "links means nothing. RDMA helps, and so do more sockets. If you know your hosts' rate, set "
            "node.tcp_bandwidth."
        )
    if table["cost_per_hour"].notna().any() and "currency" not in experiment.model_fields_set:
        rest.append(f'Prices are taken to be in {experiment.currency}; the key "currency" names another.')
    if (energies := sweep.ran["energy_kwh"].dropna()).size:
        rest.append(energy_note(sweep.points[energies.index[0]].case))
    return Notes(warnings, [*decisive, trust(sweep)], [*rest, in_brief(sweep)])


def trust(sweep: Sweep) -> str:
    """Return a sentence or two on how far the figures can be trusted."""
    rows = sweep.ran
    low, high = ((rows[f"{bound}_step_s"] / rows["step_s"] - 1).median() for bound in ("low", "high"))
    bases = " or ".join(sorted(set(rows["basis"])))
    remedy = Counter(remedy for remedy in rows["remedy"] if remedy).most_common(1)
    advice = f" To narrow it most, {remedy[0][0]}." if remedy else ""
    return f"These figures are {bases}. A step's 80% interval is typically {low:+.0%} to {high:+.0%}.{advice}"


def in_brief(sweep: Sweep) -> str:
    """Return the assumptions in a line."""
    rows = sweep.ran
    cases = [sweep.points[row].case for row in rows.drop_duplicates(["workload"]).index[:MAX_LISTED]]
    workloads = [case.workload() for case in cases]
    precisions = "/".join(dict.fromkeys(one.precision for one in workloads))
    batches = sorted(set(rows["batch"].dropna().astype(int)))
    batch = f", batch {' to '.join(dict.fromkeys(map(str, (batches[0], batches[-1]))))} a GPU" if batches else ""
    placements = " or ".join(dict.fromkeys(one.placement for one in topologies(sweep)))
    return f"Assumes {precisions}{batch}, {placements} placement, and no other job on the network."


def assumptions(sweep: Sweep) -> list[Block]:
    rows = sweep.ran
    sources = []
    for row in rows.drop_duplicates([key for key in ("workload", "topology", "device") if key in rows]).index[
        :MAX_LISTED
    ]:
        provenance = sweep.points[row].case.workload().provenance
        sources.append(f"{sweep.points[row].labels['workload']} ({provenance.basis}): {provenance.source}")
    notes = list(dict.fromkeys(note for notes in rows["notes"] for note in notes))
    methods = sorted({method for methods in rows["methods"] for method in methods})
    general = [BASES, NOT_MODELLED]
    if methods:
        general.insert(0, f"Collectives that ran: {', '.join(methods)}.")
    if any(request.evidence for request in sweep.requests):
        general.insert(0, "The predictions were fitted to the measured rows, so agreeing with those proves nothing.")
    if rows["fits"].isna().any():
        general.insert(
            0, "Where the trace recorded no activations or the device's memory is unknown, fit was not checked."
        )
    return [
        Heading("Assumptions"),
        Heading("Compute times", 3),
        Bullets(list(dict.fromkeys(sources))),
        Heading("Clusters", 3),
        Bullets(some(list(dict.fromkeys(map(describe, topologies(sweep)))))),
        Heading("The model", 3),
        Bullets(some(notes)),
        *(Text(line, "note") for line in general),
    ]


def topologies(sweep: Sweep) -> list[Topology]:
    return list({id(point.case.topology): point.case.topology for point in sweep.points}.values())


def results(sweep: Sweep) -> pd.DataFrame:
    """Return results.csv: the predicted rows, then the measured ones."""
    table = sweep.table.drop(columns=WORDS)
    table = pd.concat([table, sweep.measured], ignore_index=True) if len(sweep.measured) else table
    whole = [key for key in ("batch", "global_batch", "memory_bytes") if pd.api.types.is_float_dtype(table[key])]
    return table.astype(dict.fromkeys(whole, "Int64"))
