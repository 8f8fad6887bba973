"""Writing a topology as the file that a person would have written: defaults left out, quantities with units."""

from typing import Any

import yaml
from pydantic import BaseModel

from traincast.network.links import NetworkLink, NodeLink, catalogue
from traincast.network.topology import NodeKind, Topology


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


class _Inline(dict[str, Any]):
    """A mapping that takes one line."""


_Dumper.add_representer(_Inline, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True))
_Dumper.add_representer(tuple, lambda dumper, data: dumper.represent_sequence("tag:yaml.org,2002:seq", data, True))


def topology_yaml(topology: Topology, comment: str = "") -> str:
    """Return the text of a file that loads as `topology`, to eight digits."""
    data = {"version": topology.version} | _section(topology)
    if topology.node_groups:
        data["node_groups"] = [_group(kind, topology) for kind in topology.node_groups]
    heading = "".join(f"# {line}\n" for line in comment.splitlines())
    return heading + yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=True)


def _group(kind: NodeKind, topology: Topology) -> dict[str, Any]:
    """A group is read over the topology's node, so it states what differs from that, defaults too, and its price."""
    node = {key: value for key, value in kind.node if value != getattr(topology.node, key)}
    if kind.node.price_per_hour is not None:
        node["price_per_hour"] = kind.node.price_per_hour
    return _section(kind) | {"node": {key: _value(key, value, False) for key, value in node.items()}}


def _section(section: BaseModel) -> dict[str, Any]:
    fields = type(section).model_fields
    given = {key: value for key, value in section if value != fields[key].default}
    in_bits = "transport" in fields or "between" in fields
    return {key: _value(key, value, in_bits) for key, value in given.items()}


def _value(key: str, value: Any, in_bits: bool) -> Any:
    if isinstance(value, NodeLink | NetworkLink):
        if value.name in catalogue(value.side):
            named = type(value).model_validate(value.name)
            in_bits = value.side == "network"
            changes = {key: _value(key, new, in_bits) for key, new in value if new != getattr(named, key)}
            if "bandwidth" not in changes:
                return _Inline({"name": value.name} | changes) if changes else value.name
        figures = _section(value.model_copy(update={"name": None}))
        return _Inline({"kind": value.kind} | figures if isinstance(value, NodeLink) else figures)
    if isinstance(value, BaseModel):
        return _section(value)
    if isinstance(value, tuple):
        items = [_Inline(_section(item)) if isinstance(item, BaseModel) else item for item in value]
        on_lines = key == "notes" or any(isinstance(item, dict | tuple) for item in items)
        return items if on_lines else tuple(items)
    if not isinstance(value, float):
        return value
    if key.endswith("bandwidth"):
        return f"{value * 8e-9:.8g} Gbit/s" if in_bits else f"{value * 1e-9:.8g} GB/s"
    if key in ("latency", "launch_latency", "plugin_latency", "message_gap"):
        return f"{value * 1e6:.8g} us"
    return float(f"{value:.8g}")
