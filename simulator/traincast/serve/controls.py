"""The page's controls. Those of a job's settings are made from their declarations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from traincast.config.choices import Precision
from traincast.config.settings import ABOUT, Settings
from traincast.devices.catalogue import catalogue as devices
from traincast.files.shipped import shipped
from traincast.network.links import catalogue as links
from traincast.workloads.load import builtin_names

JOB, LAYOUT, CLUSTER, OTHER = "The job", "The layout", "The cluster", "Other keys"
# What is in view, in its order, with each one's label. All else is folded under its topic.
IN_VIEW = {
    JOB: {
        "model": "Model",
        "from": "Settings are read from",
        "topology": "Cluster",
        "nodes": "Nodes",
        "framework": "Framework",
        "global_batch": "Global batch",
        "sequence": "Sequence",
        "precision": "Precision",
        "tokens": "Tokens to train on",
        "node.price_per_hour": "Price of a node-hour",
    },
    LAYOUT: {
        "tp": "Tensor (tp)",
        "pp": "Pipeline (pp)",
        "cp": "Context (cp)",
        "ep": "Expert (ep)",
        "batch": "Micro-batch",
        "recompute": "Recompute",
        "strategy": "Strategy",
        "zero_stage": "ZeRO stage",
    },
}


@dataclass(frozen=True)
class Control:
    key: str  # in the address, and of `--set` where it is a setting
    topic: str
    help: str
    choices: Sequence[str] = ()  # with none, it is a text field
    default: str = ""


def spelt(value: object) -> str:
    """Return a value as it would be typed."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def controls() -> dict[str, Control]:
    own = [
        Control("model", JOB, "A name, a name with dimensions, or a file that was dropped here.", builtin_names()),
        Control("from", JOB, "The dropped scripts, configurations and logs. The controls win over them."),
        Control("topology", JOB, "A ready-made cluster, or a file that was dropped here.", list(shipped("topologies"))),
        Control("tokens", JOB, "The length of training, such as 300B or 2T. It gives days and cost."),
        Control("node.price_per_hour", CLUSTER, "What one node costs for an hour."),
        Control("network.link", CLUSTER, "The network between nodes.", list(links("network")), "the cluster's"),
        Control("node.nics", CLUSTER, "Network cards in a node.", default="the cluster's"),
        Control("measured", OTHER, "Dropped tables or logs of real runs, which the predictions then pass through."),
        Control("set", OTHER, "Any other keys of --set, with spaces between: network.oversubscription=4"),
        Control("files", "", "The server's name for the dropped files."),
    ]
    named = {"precision": list(get_args(Precision)), "device": list(devices()), "traced_on": list(devices())}
    schemas = Settings.model_json_schema()["properties"]
    declared = [
        Control(key, about.topic, schemas[key]["description"], named.get(key) or _choices(schemas[key]), about.default)
        for key, about in ABOUT.items()
    ]
    return {control.key: control for control in (*declared, *own)}


def _choices(schema: dict[str, Any]) -> list[str]:
    """Return the values of a setting that has only a few."""
    kinds = [one for one in schema.get("anyOf", [schema]) if one.get("type") != "null"]
    listed = [[True, False] if one.get("type") == "boolean" else one.get("enum") for one in kinds]
    return [spelt(value) for values in listed for value in values or ()] if all(listed) else []
