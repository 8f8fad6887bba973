"""From Slurm's switches or blocks, however they were written down, to hosts and cables."""

import re
from dataclasses import dataclass

from traincast.config.settings import MAX_NODES
from traincast.errors import InputError
from traincast.network.hostlist import expand_hosts
from traincast.network.importers.facts import NOT_USED, Cable, FabricFacts, Trunk, some

_ROOT = "root (assumed)"
_MAX_LISTED = 4 * MAX_NODES  # scontrol lists each host again under every switch above it


@dataclass(frozen=True)
class SlurmEntry:
    """A switch or a block, with its host lists; None for one that is not given."""

    place: str
    name: str
    is_block: bool
    nodes: str | None
    switches: str | None


def fabric_of(entries: list[SlurmEntry], source: str, notes: list[str]) -> FabricFacts:
    """Raises InputError."""
    places: dict[str, str] = {}
    hosts: dict[str, list[str]] = {}
    trunks: list[Trunk] = []
    listed = 0
    for entry in entries:
        try:
            if not entry.name or re.search(r"[\[\],]", entry.name):
                raise InputError("expected one name, as in SwitchName=leaf1")
            if entry.name in places:
                raise InputError(f'"{entry.name}" is already defined at {places[entry.name]}')
            if entry.nodes is None and entry.switches is None and not entry.is_block:
                raise InputError(f'"{entry.name}" has neither Nodes= nor Switches=')
            room = min(MAX_NODES, _MAX_LISTED - listed)
            own, children = (
                list(dict.fromkeys(expand_hosts(text or "", room))) for text in (entry.nodes, entry.switches)
            )
        except InputError as error:
            raise InputError(f"{entry.place}: {error}") from None
        places[entry.name], hosts[entry.name], listed = entry.place, own, listed + len(own) + len(children)
        trunks += [Trunk(child, entry.name) for child in children]
    for trunk in trunks:
        if trunk.lower not in places:
            raise InputError(f'{places[trunk.upper]}: the switch "{trunk.lower}" is not defined')
    uppers = {trunk.upper for trunk in trunks}
    on_leaves = {host for name, own in hosts.items() if name not in uppers for host in own}
    cables = [
        Cable(host, name) for name, own in hosts.items() for host in own if name not in uppers or host not in on_leaves
    ]
    if not cables:
        raise InputError(f"{source}: lists no hosts; a leaf switch or a block needs nodes")
    if len(cables) > MAX_NODES:
        raise InputError(f"{source}: passes the limit of {MAX_NODES:,} hosts")
    assumed = ["Slurm does not count cables: every switch is taken to have as much bandwidth up as down."]
    if empty := [name for name, own in hosts.items() if not own and name not in uppers]:
        notes = [*notes, f"{NOT_USED}{some(empty)}, with no hosts."]
    blocks = [entry.name for entry in entries if entry.is_block and hosts[entry.name]]
    if blocks:
        trunks += [Trunk(name, _ROOT) for name in blocks]
        assumed.append("Each block is taken to be a leaf switch under one spine.")
    sizes = tuple(len(hosts[name]) for name in blocks)
    return FabricFacts(source, tuple(cables), tuple(trunks), notes=(*assumed, *notes), blocks=sizes)
