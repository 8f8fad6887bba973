"""The keys of settings and of files, from the classes that declare them."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from pydantic import BaseModel
from scripts.reference.markdown import MEANINGS, code, table

from traincast.config.settings import ABOUT, Settings
from traincast.devices import device_file
from traincast.devices.op import Op
from traincast.network import topology
from traincast.network.links import NetworkLink, NodeLink
from traincast.predict.goodput import GoodputSettings
from traincast.report import outputs
from traincast.runs.columns import WORDS
from traincast.studies import experiment
from traincast.studies.plan.study import Plan
from traincast.studies.shared_cluster.allocation import AllocationFile
from traincast.studies.shared_cluster.curves import CurveSource
from traincast.studies.shared_cluster.interference import InterferenceFile, Neighbour
from traincast.studies.shared_cluster.queue import Arrivals, Drawn, Listed
from traincast.studies.shared_cluster.setup import Shared
from traincast.studies.sweeps.scaling import Scaling
from traincast.traces import facts
from traincast.units import format_seconds
from traincast.workloads import workload, workload_file
from traincast.workloads.from_fake import recording

_TIMES = ("launch_cost", "cycle_time", "repair", "resize_cost")


def _choices(schema: dict[str, Any]) -> list[str]:
    inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
    return [*schema.get("enum", []), *(word for one in inner for word in _choices(one))]


def _meaning(model: type[BaseModel], key: str, schema: dict[str, Any]) -> str:
    written = (MEANINGS.get(base.__name__, {}).get(key) for base in model.__mro__)
    if not (meaning := next(filter(None, written), model.model_fields[key].description)):
        raise LookupError(f"{model.__name__}.{key} needs a docstring, or a line in scripts/reference/meanings.yaml")
    choices = _choices(schema)
    return meaning + (f" Values: {code(choices)}." if choices else "")


def _default(model: type[BaseModel], key: str) -> str:
    field = model.model_fields[key]
    if field.is_required():
        return "required"
    if key in _TIMES:
        return format_seconds(field.default)
    return code([field.default]) if isinstance(field.default, str | int | float) and field.default != "" else ""


def _section(title: str, model: type[BaseModel], *besides: type[BaseModel]) -> str:
    """Return a heading and a table of a model's keys, without those of the models `besides`."""
    schemas = model.model_json_schema()["properties"]
    keys = [key for key in model.model_fields if not any(key in other.model_fields for other in besides)]
    rows = [[code([key]), _meaning(model, key, schemas[key]), _default(model, key)] for key in keys]
    return f"## {title}\n\n{table(['Key', 'Meaning', 'Default'], rows)}"


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Each is a key of `--set`, of an experiment, of a table of runs and of the API. A value is the first of: the "
        "one given, the workload's own, the [framework's](ready-made.md#frameworks), and the default below. A setting "
        "that applies to none of a study's jobs gets a warning."
    )
    schemas, topics = Settings.model_json_schema()["properties"], dict[str, list[list[str]]]()
    for key, about in ABOUT.items():
        name = code([key, f"--{key.replace('_', '-')}"] if about.flag else [key])
        default = _default(Settings, key) if key in _TIMES else about.default or _default(Settings, key)
        needs = f"`{about.needs}` {' or '.join(about.values)}" if about.needs else ""
        topics.setdefault(about.topic, []).append([name, _meaning(Settings, key, schemas[key]), default, needs])
    for topic, rows in topics.items():
        yield from (f"## {topic}", table(["Setting", "Meaning", "Default", "Needs"], rows))


def topologies() -> Iterator[str]:
    yield "# Topology and device files"
    yield (
        "[Clusters](../clusters.md) has examples. `--set` and an experiment take any key of a topology in dotted form, "
        "such as `network.link.latency`. Nodes, devices, NICs and leaves count from 0."
    )
    yield _section("A topology", topology.Topology)
    yield "`extends` names a ready-made topology, or a path from this file's folder. Only what differs is then given."
    yield _section("`node`", topology.Node)
    yield _section("`node.link` and `node.pcie`", NodeLink)
    yield _section("`node.pcie_switches`", topology.PcieSwitch)
    yield _section("`network`", topology.Network)
    shapes = ([code([shape]), *(code(sorted(one)) for one in keys)] for shape, keys in topology._SHAPE_KEYS.items())
    yield table(["Shape", "Needs", "May have"], shapes)
    yield _section("`network.link`", NetworkLink)
    yield _section("`network.links`, of a graph", topology.GraphLink)
    yield _section("`node_groups`", topology.NodeKind)
    yield _section("`slow_nodes`", topology.SlowNode)
    yield _section("`degraded_links`", topology.DegradedLink)
    yield _section("`purchase`", topology.Purchase)
    yield _section("`collectives`", topology.Library)
    yield _section("`calibration`", topology.Calibration)
    yield _section("A device", device_file._DeviceFile)


def experiments() -> Iterator[str]:
    yield "# Experiment files"
    yield "[Experiments](../experiments.md) and [shared clusters](../shared-clusters.md) have examples."
    yield _section("Every study", experiment.Study)
    yield _section("A scaling study or a plan", experiment.Experiment, experiment.Study)
    yield "Any [setting](settings.md) or dotted [topology key](topology.md) may stand beside these."
    yield _section("`sweep.machine`", experiment.Machine)
    yield _section("`study: scaling`", Scaling, experiment.Experiment)
    yield _section("`study: plan`", Plan, experiment.Experiment)
    yield _section("`goodput`", GoodputSettings)
    yield _section("`study: shared-cluster`", Shared, experiment.Study)
    yield _section("Jobs side by side", InterferenceFile, Shared)
    yield _section("One of those jobs", Neighbour)
    yield _section("Jobs with accuracy targets", AllocationFile, Shared)
    yield _section("A job with targets", Listed)
    yield _section("`arrivals`", Arrivals)
    yield _section("A job of `arrivals.mix`", Drawn, Listed)
    yield _section("A learning curve", CurveSource)


def tables() -> Iterator[str]:
    yield "# Columns of a table of runs"
    yield (
        "[Your own measurements](../measured-runs.md) has an example. Any [setting](settings.md) or dotted "
        "[topology key](topology.md) can be a column too. Cells are matched by whole words."
    )
    rows = ([code(names.split(", ")), *text.split(" // ")] for names, text in MEANINGS["columns"].items())
    yield table(["Column", "Holds", "If empty, in `extrapolate`"], rows)
    yield "These columns also take the usual spellings of their values, such as `amp` or `liger`:"
    words = {key: dict.fromkeys(meanings.values()) for key, meanings in WORDS.items()}
    yield table(["Column", "Values"], ([code([key]), code(values)] for key, values in words.items()))


def _record(title: str, record: type[Struct]) -> str:
    """Return a heading and a table of a stored record's keys, each with the comment beside its declaration."""
    comments = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)$", inspect.getsource(record)))
    meanings = {key: f"{text[0].upper()}{text[1:]}." for key, text in comments.items()} | MEANINGS[record.__name__]
    keys = record.__struct_fields__
    rows = [[code([key]), meanings[key]] for key in keys if key in meanings]
    others = [key for key in keys if key not in meanings]
    return f"### {title}\n\n{table(['Key', 'Meaning'], rows)}" + (f"\n\nAlso {code(others)}." if others else "")


def formats() -> Iterator[str]:
    yield "# Stored formats"
    yield "Every earlier version opens, and a newer one is refused. `tests/samples` keeps a sample of each."
    versions = {
        "[Topology](topology.md)": topology, "[Device](topology.md#a-device)": device_file,
        "[Experiment](experiment.md)": experiment, "[Results](results.md)": outputs, "Trace folder": facts,
        "Recording on fake tensors": recording, "Workload": workload_file,
    }  # fmt: skip
    yield table(["Format", "Version"], ([name, module.VERSION] for name, module in versions.items()))
    yield "## Trace folder"
    yield "Rank R writes `rankR.pt.trace.json.gz`: the profiler's Chrome trace, with shapes and these annotations."
    yield table(["Annotation", "Marks"], ([code([name]), text] for name, text in MEANINGS["annotations"].items()))
    yield "`rankR.traincast.json` holds what the profiler lacks. `null` means unknown, and unknown keys are ignored."
    yield _record("`rankR.traincast.json`", facts.Facts)
    yield "## Recording on fake tensors"
    yield _record("`fake.traincast.json`", recording.FakeRecording)
    yield _record("Its `operations`", recording.FakeCall)
    yield "## Workload"
    yield f"JSON, gzipped if its name ends in `.gz`. It has `format` (`{workload_file.FORMAT}`), `version` and this:"
    yield _record("`workload`", workload.Workload)
    yield _record("Its `ops`", Op)
