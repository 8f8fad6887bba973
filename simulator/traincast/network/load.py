"""Reading a topology: from a name or a path, through `extends`, with some keys overridden."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.document import Document, Place, read_document
from traincast.files.schema import validate
from traincast.files.shipped import locate, shipped
from traincast.files.text import hyphenated, is_yaml
from traincast.network.topology import ALL_SIZE_KEYS, SIZE_KEYS, VERSION, Topology

MAX_EXTENDS = 16

_MISSING_HALF: dict[str, tuple[dict[str, Any], str]] = {
    "node": ({"devices": 1}, "The topology describes no node: each is taken to hold one device and one NIC."),
    "network": (
        {"shape": "switch", "link": "infiniband-edr"},
        "The topology describes no network: it is taken to be one switch of 100 Gbit/s InfiniBand.",
    ),
}


def load_topology(name: str, folder: Path = Path()) -> Topology:
    """Return the ready-made topology `name`, or the one in that file."""
    return to_topology(topology_document(name, folder))


def topology_document(name: str, folder: Path = Path(), depth: int = 0) -> Document:
    path = locate("topologies", name, folder)
    document = read_document(path)
    return extended(replace(document, data={"name": path.stem} | document.data), depth)


def extended(document: Document, depth: int = 0) -> Document:
    """Return `document` laid over the topology that it `extends`, if any."""
    document.check_version(VERSION)
    data = dict(document.data)
    data = _with_full_paths(data, document.folder)
    if isinstance(groups := data.get("node_groups"), list):
        data["node_groups"] = [_with_base(document, at, depth) for at in range(len(groups))]
    parent = data.pop("extends", None)
    if parent is None:
        return replace(document, data=data)
    base = _base(document, ("extends",), parent, depth)
    return replace(document, data=_changed(base.data, data), lines={**base.lines, **document.lines})


def _base(document: Document, place: Place, name: object, depth: int) -> Document:
    if depth >= MAX_EXTENDS:
        raise document.error(place, f"goes in a circle, or more than {MAX_EXTENDS} files deep")
    try:
        locate("topologies", str(name), document.folder)
    except InputError as error:
        raise document.error(place, str(error)) from None
    return topology_document(str(name), document.folder, depth + 1)


def _with_full_paths(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    node = data.get("node")
    if isinstance(node, dict) and is_yaml(node.get("device")):
        return data | {"node": node | {"device": str((folder / node["device"]).resolve())}}
    return data


def _with_base(document: Document, at: int, depth: int) -> Any:
    """Return a node group with the content of the topology that it `extends` in place of its name."""
    group = document.data["node_groups"][at]
    if not isinstance(group, dict):
        return group
    group = _with_full_paths(group, document.folder)
    if isinstance(name := group.get("extends"), dict | None):
        return group
    return group | {"extends": _base(document, ("node_groups", at, "extends"), name, depth).data}


def _whole_group(group: Any, data: dict[str, Any]) -> Any:
    """Return a node group laid over the node and the NICs of what it extends, or else of its own topology."""
    if not isinstance(group, dict):
        return group
    own = {key: value for key, value in group.items() if key != "extends"}
    base = _with_defaults(group.get("extends") or data)
    kept = {"node": base["node"], "purchase": base.get("purchase")}
    if isinstance(base["network"], dict) and "link" in base["network"]:
        kept["network"] = {"link": base["network"]["link"]}
    if isinstance(base["node"], dict) and _other_devices(base["node"], own.get("node")):  # they have another price
        kept |= {"node": base["node"] | {"price_per_hour": None}, "purchase": None}
    return _merged(kept, own)


def overridden(document: Document, changes: Mapping[str, Any], lines: Mapping[str, str] = {}) -> Document:
    """Return `document` with dotted keys (`network.link`) set. `lines` says where each change was written."""
    data, places, changes = document.data, dict(document.lines), dict(changes)
    if "node_groups" in changes:
        given = extended(replace(document, data={"node_groups": changes["node_groups"]}, lines={}))
        changes["node_groups"] = given.data["node_groups"]
    for key in sorted(changes, key=lambda key: (key.count("."), key != "network.shape")):
        path, value = tuple(key.split(".")), changes[key]
        for part in reversed(path):
            value = {part: value}
        if path[0] in _MISSING_HALF and path[0] not in data:
            data = _with_defaults(data)
        data = _changed(data, value)
        if key in lines:
            places = {place: line for place, line in places.items() if place[: len(path)] != path}
            places[path] = lines[key]
    return replace(document, data=data, lines=places)


def to_topology(document: Document) -> Topology:
    if not any(key in document.data for key in (*_MISSING_HALF, "node_groups")):
        names = ", ".join(list(shipped("topologies"))[:3])
        raise document.error((), f'a topology needs "node" or "network", or "extends" with a name such as {names}')
    data = document.data
    if isinstance(groups := data.get("node_groups"), list) and groups:
        data = data | {"node_groups": [_whole_group(group, data) for group in groups]}
        if "node" not in data and isinstance(first := data["node_groups"][0], dict):
            data["node"] = first["node"]
        if "network" not in data and isinstance(groups[0], dict) and groups[0].get("extends"):
            data["network"] = _with_defaults(groups[0]["extends"])["network"]
    return validate(Topology, replace(document, data=_with_defaults(data))).settled()


def _with_defaults(data: dict[str, Any]) -> dict[str, Any]:
    for half, (default, note) in _MISSING_HALF.items():
        if half not in data:
            data = _with_note(data | {half: default}, note)
    return data


def _with_note(data: dict[str, Any], note: str) -> dict[str, Any]:
    notes = data.get("notes") or []
    return data | {"notes": [*(notes if isinstance(notes, list) else [notes]), note]}


def _other_devices(old: dict[str, Any], new: Any) -> bool:
    return isinstance(new, dict) and any(
        new.get(key, old[key]) != old[key] for key in ("device", "devices") if key in old
    )


def _stale_price_note(old: Any, new: Any) -> str:
    """Return a warning if a node's devices change and its price does not."""
    if (
        not (isinstance(old, dict) and old.get("price_per_hour") and _other_devices(old, new))
        or "price_per_hour" in new
    ):
        return ""
    node = f"{old.get('devices')} x {old.get('device', 'the traced device')}"
    return f"Costs are at the price of a node with {node}, unless node.price_per_hour is set for the new one."


def _changed(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a topology with `changes` made. A calibration does not vouch for links other than those it measured."""
    data, fitted = _merged(base, changes), base.get("calibration")
    if isinstance(groups := base.get("node_groups"), list) and "node_groups" not in changes:
        for_all = {"node": changes["node"]} if "node" in changes else {}
        if isinstance(network := changes.get("network"), dict) and "link" in network:
            for_all["network"] = {"link": network["link"]}
        data["node_groups"] = [_merged(one, for_all) if isinstance(one, dict) else one for one in groups]
    if note := _stale_price_note(base.get("node"), changes.get("node")):
        data = _with_note(data, note)
    if "calibration" in changes or not isinstance(fitted, dict) or not isinstance(fitted.get("measured"), list):
        return data

    def differs(section: str, key: str) -> bool:
        old, new = (
            half[key] if isinstance(half := one.get(section), dict) and key in half else None for one in (base, data)
        )
        return bool(old != new)

    to_network = any(differs("node", key) for key in ("nics", "nvlink_domain", "gpu_direct"))
    stale = {"node": differs("node", "link"), "network": differs("network", "link") or to_network}
    return data | {
        "calibration": fitted | {"measured": [side for side in fitted["measured"] if not stale.get(str(side))]}
    }


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Lay `changes` over `base`. A whole new link replaces the old, and a new shape drops the old one's sizes."""
    merged = dict(base)
    if "shape" in changes:
        shape = hyphenated(str(changes["shape"]))
        kept = next((keys for name, keys in SIZE_KEYS.items() if name == shape), ALL_SIZE_KEYS)
        merged = {key: value for key, value in base.items() if key not in ALL_SIZE_KEYS - kept}
    for key, value in changes.items():
        old = merged.get(key)
        if key in ("link", "pcie") and isinstance(value, dict):
            whole = "name" in value or ("bandwidth" in value and ("transport" in value or "kind" in value))
            old = None if whole else {"name": old} if isinstance(old, str) else old
        merged[key] = _merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
