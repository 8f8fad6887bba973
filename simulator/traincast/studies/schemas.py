"""JSON Schemas of the files that people write, for editors. They allow the short forms that the readers take."""

from typing import Any

from pydantic import BaseModel

from traincast.config.settings import Settings
from traincast.network.links import catalogue
from traincast.network.topology import Topology
from traincast.predict.case import TOPOLOGY_KEYS
from traincast.studies.experiment import Machine
from traincast.studies.plan.study import Plan
from traincast.studies.shared_cluster.allocation import AllocationFile
from traincast.studies.shared_cluster.interference import InterferenceFile
from traincast.studies.sweeps.scaling import Scaling

Schema = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _loosened(part: Any) -> Any:
    """`extends` can supply any key, so none is required; and one value may stand for a list."""
    if isinstance(part, list):
        return [_loosened(item) for item in part]
    if not isinstance(part, dict):
        return part
    loose = {key: _loosened(value) for key, value in part.items() if key != "required"}
    return {"anyOf": [loose, loose["items"]]} if loose.get("type") == "array" and "items" in loose else loose


def _schema(model: type[BaseModel]) -> Schema:
    schema: Schema = _loosened(model.model_json_schema())
    return schema


def topology_schema() -> Schema:
    schema = _schema(Topology)
    schema["properties"]["extends"] = {"type": "string", "description": "A ready-made name or a path to start from."}
    for name, side in (("NodeLink", "node"), ("NetworkLink", "network")):
        schema["$defs"][name] = {"anyOf": [{"enum": list(catalogue(side))}, schema["$defs"][name]]}
    return {"$schema": _DIALECT, **schema}


def experiment_schema(studies: list[str]) -> Schema:
    topology = topology_schema()
    definitions = topology.pop("$defs") | {"Topology": {key: topology[key] for key in topology if key != "$schema"}}
    keys = _schema(Settings)["properties"]
    keys |= {key: topology["properties"][key] for key in sorted(TOPOLOGY_KEYS)}
    for section in ("node", "network"):
        keys |= {f"{section}.{key}": value for key, value in definitions[section.title()]["properties"].items()}
    keys["topology"] = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Topology"}]}
    sweep = {key: {"anyOf": [{"type": "array", "items": value}, value]} for key, value in keys.items()}
    machine = {"type": "object", "properties": _schema(Machine)["properties"] | keys}
    sweep["machine"] = {"anyOf": [{"type": "array", "items": machine}, machine]}
    own: Schema = {}
    for study in (_schema(InterferenceFile), _schema(AllocationFile), _schema(Plan), _schema(Scaling)):
        own, definitions = own | study["properties"], definitions | study.get("$defs", {})
    own["goodput"]["anyOf"].append({"type": "boolean"})
    properties = own | keys | {"study": {"enum": studies}, "sweep": {"type": "object", "properties": sweep}}
    return {
        "$schema": _DIALECT,
        "title": "Experiment",
        "type": "object",
        "properties": properties,
        "$defs": definitions,
    }
