"""What a report's predictions rest on, in the words that all kinds of study use."""

from collections.abc import Iterable, Sequence

from traincast.network.links import NetworkLink
from traincast.network.topology import Node, Topology
from traincast.predict.prediction import Prediction
from traincast.report.page import Block, Bullets, Folded, Heading, Text
from traincast.units import counted, format_bit_rate, format_seconds
from traincast.workloads.workload import Workload

MAX_LISTED = 12
BASES = (
    "Measured: taken from a trace or a run. Calibrated: simulated with figures fitted to measurements. Projected: "
    "simulated with a device or a link known only from data sheets and published runs. Every range is an 80% interval."
)


def some(items: list[str]) -> list[str]:
    more = len(items) - MAX_LISTED
    return [*items[:MAX_LISTED], f"{more:,} more of this kind are not listed."] if more > 0 else items


def describe(topology: Topology) -> str:
    network = topology.network
    groups = [
        f"{counted(kind.count, 'node')} of {_node(kind.node, kind.network.link)}" for kind in topology.node_groups
    ]
    nodes = ". ".join(groups) or _node(topology.node, network.link)
    thin = f", oversubscribed {network.oversubscription:g}:1" if network.oversubscription != 1 else ""
    delay_s = max((link.latency for link in network.links or ()), default=0.0)
    far = f", with a link of {format_seconds(delay_s)}" if delay_s else ""
    return f"{topology.name}: {nodes}; {network.shape}{thin}{far}; {topology.placement}."


def _node(node: Node, link: NetworkLink) -> str:
    devices = f"{node.devices} x {node.device or 'the traced device'}"
    inside = f" on {node.link.name or node.link.kind}" if node.link and node.devices > 1 else ""
    return (
        f"{devices}{inside}; {node.nics} x {link.label} ({format_bit_rate(link.bandwidth)}, {link.transport.upper()})"
    )


def trust_in(predictions: Sequence[Prediction]) -> str:
    widest = max(predictions, key=lambda one: one.interval.step[1])
    bases = " or ".join(sorted({one.basis for one in predictions}))
    advice = f" To narrow the intervals most, {widest.interval.remedy}." if widest.interval.remedy else ""
    return f"The jobs' speeds are {bases}.{advice}"


def rests_on(
    topology: Topology, workloads: Iterable[Workload], predictions: Iterable[Prediction], model: Sequence[str]
) -> list[Block]:
    sources = {f"{one.name} ({one.provenance.basis}): {one.provenance.source}": None for one in workloads}
    notes = {note: None for one in predictions for note in one.notes}
    return [
        Heading("Assumptions"),
        Bullets([describe(topology), *model, *list(notes)[:MAX_LISTED]]),
        Folded("Where the compute times come from", [Bullets(list(sources)[:MAX_LISTED])]),
        Text(BASES, "note"),
    ]


def record_of(topologies: Iterable[Topology]) -> dict[str, object]:
    """Return each topology as it was simulated, in seconds and bytes, with its seed."""
    return {"topologies": [one.model_dump(mode="json", exclude_none=True) for one in topologies]}
