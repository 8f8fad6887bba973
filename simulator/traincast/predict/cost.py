"""What a job's nodes cost for an hour, rented or bought, in the currency of its topology's prices."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from traincast.devices.catalogue import match_device
from traincast.errors import InputError
from traincast.network.cluster import Cluster
from traincast.network.topology import NodeKind
from traincast.predict.case import Case
from traincast.strategies.allocation import Allocation
from traincast.units import format_amount

Pricing = Literal["rent", "buy", "own"]  # what one already owns costs only what it takes to run

HOURS_PER_YEAR = 365 * 24
DEFAULT_CURRENCY = "USD"  # that of the ready-made topologies' prices


class _Owning(NamedTuple):
    price: float
    per_hour: float  # the price written off, and power


def cost_per_hour(allocation: Allocation, pricing: Pricing) -> float | None:
    """Return None for a rented node with no price. A whole node is paid for, however few devices are used."""
    groups = allocation.nodes_by_group.items()
    if pricing == "buy":
        return sum(count * _owning_a_node(allocation.cluster, group.kind).per_hour for group, count in groups)
    if pricing == "own":
        return sum(count * _running_a_node(allocation.cluster, group.kind) for group, count in groups)
    total = 0.0
    for group, count in groups:
        node, link = group.kind.node, group.kind.network.link
        if node.price_per_hour is None:
            return None
        total += count * (node.price_per_hour + node.nics * (link.price_per_hour or 0))
    return total


def purchase_cost(allocation: Allocation) -> float:
    """Return what the job's nodes and their share of the network cost to buy."""
    groups = allocation.nodes_by_group.items()
    return sum(count * _owning_a_node(allocation.cluster, group.kind).price for group, count in groups)


def stated_watts(allocation: Allocation) -> float | None:
    """Return what the job's nodes and their share of the network draw, if `purchase` states it for all."""
    watts = [count * _watts(allocation.cluster, group.kind) for group, count in allocation.nodes_by_group.items()]
    return sum(watts) if all(watts) else None


def format_money(amount: float, currency: str) -> str:
    """Return `12,345 USD`, or `1.23 million USD`."""
    return f"{amount / 1e6:,.2f} million {currency}" if amount >= 1e6 else f"{format_amount(amount)} {currency}"


def stale_prices(cases: Iterable[Case]) -> list[str]:
    """Return a warning for each priced topology whose GPU the setting `device` replaces."""
    moved = {
        (case.topology.name, own, asked): None
        for case in cases
        if (own := case.topology.node.device) and (asked := case.settings.device)
        if case.topology.node.price_per_hour is not None or case.topology.purchase
    }
    return [
        f"Costs are at {name}'s price, although its device is set to {asked}: the price is that of its {own}."
        for name, own, asked in moved
        if (match_device(own) or own) != (match_device(asked) or asked)
    ]


def _network_share(cluster: Cluster, kind: NodeKind) -> tuple[int, float, float]:
    """Return a node's NICs, and its share of the switch ports and of the cables."""
    nics, trunks = 0 if cluster.size == 1 else kind.node.nics, trunk_cables(cluster) / cluster.size
    return nics, nics + 2 * trunks, nics + trunks


def _watts(cluster: Cluster, kind: NodeKind) -> float:
    if not (purchase := kind.purchase):
        return 0.0
    nics, ports, _ = _network_share(cluster, kind)
    return purchase.node_watts + (nics + ports) * purchase.port_watts


def _running_a_node(cluster: Cluster, kind: NodeKind) -> float:
    """Return an hour's power; without `purchase`, the hourly price if there is one."""
    if kind.purchase:
        return _watts(cluster, kind) / 1000 * kind.purchase.price_per_kwh
    return kind.node.price_per_hour or 0.0


def _owning_a_node(cluster: Cluster, kind: NodeKind) -> _Owning:
    """A node comes with its share of the network."""
    topology, link, purchase = cluster.topology, kind.network.link, kind.purchase
    if purchase is None:
        raise InputError(
            f'{topology.name}: "pricing: buy" needs purchase, with node_price, node_watts and price_per_kwh'
        )
    if link.nic_price is None or link.port_price is None or link.cable_price is None:
        raise InputError(f'{topology.name}: "pricing: buy" needs nic_price, port_price and cable_price of {link.label}')
    nics, ports, cables = _network_share(cluster, kind)
    price = purchase.node_price + nics * link.nic_price + ports * link.port_price + cables * link.cable_price
    hours = purchase.years * HOURS_PER_YEAR * purchase.utilisation
    return _Owning(price, price / hours + _running_a_node(cluster, kind))


def trunk_cables(cluster: Cluster) -> float:
    """Return how many cables, at a NIC's line rate, join switches to one another."""
    one_way = float(cluster.fabric.capacity.sum()) / (cluster.nic_link.bandwidth * cluster.nic_link.payload_share)
    match cluster.topology.network.shape:
        case "dragonfly":  # its links are pooled at both ends, so each direction counts twice
            return one_way / 4
        case "graph":  # its links include the hosts' own cables
            return max(0.0, one_way / 2 - cluster.size * cluster.topology.node.nics)
    return one_way / 2
