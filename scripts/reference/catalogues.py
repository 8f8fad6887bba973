"""What traincast knows by name, and the limits of its inputs."""

from collections.abc import Callable, Iterator
from importlib import import_module

import yaml
from scripts.reference.markdown import MEANINGS, code, table

from traincast.config.frameworks import FRAMEWORKS
from traincast.devices.catalogue import catalogue as devices
from traincast.files.shipped import shipped
from traincast.models.dimensions import LIMITS
from traincast.models.model_types import MODEL_TYPES
from traincast.models.named import _SWITCHES
from traincast.models.wrappers import WRAPPERS
from traincast.network.links import catalogue as links
from traincast.network.load import load_topology
from traincast.report.topology import one_line
from traincast.units import GIB, MIB
from traincast.workloads.load import builtin_names

_WEIGHTS = {"autocast": "fp32, under autocast", "sharded": "fp32, gathered in 16 bits", "master": "16-bit and a master"}


def ready_made() -> Iterator[str]:
    yield "# Ready-made names"
    yield from ("## Models", code(builtin_names()))
    yield f"After a colon, a name takes {code(LIMITS)}; and, as 0 or 1, {code(_SWITCHES)}."
    yield f"A `config.json` of these types is read without torch: {code(sorted(MODEL_TYPES))}."
    yield f"So is one of these, with its vision or sound tower: {code(sorted(WRAPPERS))}."
    yield "## Frameworks"
    frameworks = (
        [
            code([name]),
            _WEIGHTS[one.weights],
            code(f"{key}={str(value).lower()}" for key, value in one.defaults.items()),
        ]
        for name, one in FRAMEWORKS.items()
    )
    yield table(["`framework`", "Weights", "Its defaults for the [settings](settings.md)"], frameworks)
    yield "## Topologies"
    clusters = (one_line(load_topology(str(path))) for path in shipped("topologies").values())
    header = ["Name", "Devices", "Joined by", "NICs", "Fabric", "USD a node-hour"]
    yield table(header, ([code([name]), *cells] for name, *cells in clusters))
    yield "## Links"
    yield from (f"Between devices: {code(links('node'))}.", f"Between nodes: {code(links('network'))}.")
    yield from ("## GPUs", code(devices()))
    yield "## Experiments"
    titles = {name: yaml.safe_load(path.read_text("utf-8"))["title"] for name, path in shipped("experiments").items()}
    yield table(["Name", "Title"], ([code([name]), title] for name, title in titles.items()))


def _size(size: int) -> str:
    return f"{size // GIB} GiB" if size >= GIB else f"{size // MIB} MiB"


def limits() -> Iterator[str]:
    yield "# Limits of inputs"
    yield "An input past its limit gets one error. Sizes are those of a file once it is unpacked."
    rows = []
    for path, what in MEANINGS["limits"].items():
        module, _, name = path.rpartition(".")
        shown: Callable[[int], str] = _size if name.endswith("BYTES") else "{:,}".format
        rows.append([what, shown(getattr(import_module(f"traincast.{module}"), name))])
    rows += [[f"A model's `{key}`", f"{most:,}"] for key, most in LIMITS.items() if key != "sequence"]
    yield table(["What", "At most"], rows)
