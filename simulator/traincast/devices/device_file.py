"""A device that the user describes in YAML, by its data sheet or as a change to a catalogue entry."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import BeforeValidator, Field

from traincast.config.choices import Precision
from traincast.devices.device import Device, TrainsLike
from traincast.devices.op import Kind
from traincast.devices.price import sustained_factor
from traincast.errors import InputError
from traincast.files.document import read_document
from traincast.files.schema import AnyCase, Bandwidth, Count, Positive, Section, Size, validate
from traincast.files.text import is_yaml
from traincast.units import GIB, MIB

VERSION = 1

_FLOPS = re.compile(r"\s*(\d{1,9}(?:\.\d{0,12})?)\s*([gtp])flop(?:s|/s|s/s)\s*", re.IGNORECASE)
_PLAIN_KEYS = ("power_w", "sms", "sxm", "lanes", "pcie", "peer_to_peer", "trains_like")  # as on a Device
_LIKE_HOPPER = ("hopper", "blackwell", "cdna3", "cdna4")  # for a file that says neither trains_like nor extends
_PREFIXES = {"g": 1e9, "t": 1e12, "p": 1e15}


def _parse_flops(value: object) -> float:
    match = _FLOPS.fullmatch(str(value))
    if not match or not float(match[1]):
        raise InputError(f'"{value}" is not a peak rate above zero with its unit; write it like "125 TFLOP/s"')
    return float(match[1]) * _PREFIXES[match[2].lower()]


_Flops = Annotated[float, BeforeValidator(_parse_flops)]
_Factor = Annotated[Positive, Field(ge=1e-3, le=1e3)]


class _DeviceFile(Section):
    version: Literal[1] = 1
    name: str | None = None
    extends: str | None = None
    architecture: str | None = None
    memory: Size | None = None
    memory_bandwidth: Bandwidth | None = None
    fp32: _Flops | None = None
    tf32: _Flops | None = None
    fp16: _Flops | None = None
    bf16: _Flops | None = None
    fp8: _Flops | None = None
    power_w: Positive | None = None
    host_bandwidth: Bandwidth | None = None
    sms: Annotated[int, Field(ge=1, le=100_000)] | None = None
    compute_capability: Annotated[float, Field(ge=1, lt=100)] | None = None
    sxm: bool | None = None
    link: Annotated[Literal["none", "nvlink1", "nvlink2", "nvlink3", "nvlink4", "nvlink5", "xgmi"], AnyCase] | None = (
        None
    )
    lanes: Count | None = None
    link_bandwidth: Bandwidth | None = None
    pcie: Annotated[Literal["pcie3", "pcie4", "pcie5", "pcie6"], AnyCase] | None = None
    peer_to_peer: bool | None = None
    trains_like: Annotated[TrainsLike, AnyCase] | None = None
    source: str | None = None
    factors: dict[Precision, dict[Kind, _Factor]] = Field(default_factory=dict)
    floor_factor: _Factor | None = None
    parameter_factor: _Factor | None = None
    product_factor: _Factor | None = None
    fitted_on: str | None = None


def read_device(path: Path, named: Callable[[str], Device], architectures: Collection[str]) -> Device:
    """Read a device file; `named` gives the device that it extends. Raises InputError naming the line and the cause."""
    document = read_document(path)
    document.check_version(VERSION)
    written = validate(_DeviceFile, document)
    fields: dict[str, Any] = {
        "name": written.name or path.stem,
        "architecture": written.architecture and written.architecture.lower(),
        "memory_bytes": written.memory,
        "memory_bandwidth": written.memory_bandwidth,
        **{f"{precision}_flops": getattr(written, precision) for precision in get_args(Precision)},
        **{key: getattr(written, key) for key in _PLAIN_KEYS},
        "compute_capability": written.compute_capability and round(written.compute_capability * 10),
        "link": "" if written.link == "none" else written.link,
        "link_bandwidth": written.link_bandwidth,
        "host_bandwidth": written.host_bandwidth,
        "source": written.source or f"Described in {path.name}.",
        "factors": tuple((p, kind, factor) for p, kinds in written.factors.items() for kind, factor in kinds.items()),
        "floor_factor": written.floor_factor,
        "parameter_factor": written.parameter_factor,
        "fitted_on": written.fitted_on,
    }
    given = {key: value for key, value in fields.items() if value is not None}
    near = get_close_matches(
        given.get("architecture", ""), architectures, n=1, cutoff=0.82
    )  # any other may be a new one
    if near and near[0] != given["architecture"] and not given["architecture"][-1].isdigit():
        raise document.error(("architecture",), f'"{written.architecture}" is not known; did you mean "{near[0]}"?')
    for key in ("name", "fitted_on"):
        if given.get(key) == "cpu":
            raise document.error((key,), '"cpu" is kept for traces recorded without a GPU; choose another name')
    if written.extends is None:
        for key in ("memory", "memory_bandwidth", "fp32"):
            if getattr(written, key) is None:
                raise document.error((key,), 'this key is required, unless "extends" names a catalogue device')
        given.setdefault("architecture", "unknown")
        is_new = given["architecture"] in _LIKE_HOPPER or (written.fp8 and given["architecture"] not in architectures)
        given.setdefault("trains_like", "hopper" if is_new else "ampere")
        return _with_product_factor(Device(**given), written.product_factor)
    if is_yaml(written.extends):
        raise document.error(("extends",), "name a catalogue device, not a file")
    try:
        return _with_product_factor(replace(named(written.extends), **given), written.product_factor)
    except InputError as error:
        raise document.error(("extends",), str(error)) from None


def _with_product_factor(device: Device, over_kernel_alone: float | None) -> Device:
    """Migrate `product_factor`, which f759b94 stored: the time of products over that of each kernel timed alone."""
    if not over_kernel_alone:
        return device
    precisions = dict.fromkeys(precision for precision, _, _ in device.factors) or get_args(Precision)
    products: list[tuple[Precision, Kind, float]] = [
        (precision, "matmul", over_kernel_alone / sustained_factor(device, precision)) for precision in precisions
    ]
    return replace(device, factors=(*(one for one in device.factors if one[1] != "matmul"), *products))


def device_yaml(device: Device) -> str:
    """Return the file that `read_device` reads back as `device`."""
    peaks = {precision: getattr(device, f"{precision}_flops") for precision in get_args(Precision)}
    factors: dict[str, dict[str, float]] = {}
    for precision, kind, factor in device.factors:
        factors.setdefault(precision, {})[kind] = float(f"{factor:.4g}")
    data = {
        "version": VERSION,
        "name": device.name,
        "architecture": device.architecture,
        "memory": f"{device.memory_bytes / MIB:.0f} MiB"
        if device.memory_bytes % GIB
        else f"{device.memory_bytes // GIB} GiB",
        "memory_bandwidth": f"{device.memory_bandwidth / 1e9:g} GB/s",
        **{precision: f"{peak / 1e12:g} TFLOP/s" for precision, peak in peaks.items() if peak},
        **{key: getattr(device, key) for key in _PLAIN_KEYS},
        "compute_capability": device.compute_capability and device.compute_capability / 10,
        "link": "none" if device.link == "" else device.link,
        "link_bandwidth": device.link_bandwidth and f"{device.link_bandwidth / 1e9:g} GB/s",
        "host_bandwidth": device.host_bandwidth and f"{device.host_bandwidth / 1e9:g} GB/s",
        "source": device.source,
        "fitted_on": device.fitted_on,
        "factors": factors,
        "floor_factor": None if device.floor_factor == 1 else float(f"{device.floor_factor:.4g}"),
        "parameter_factor": None if device.parameter_factor == 1 else float(f"{device.parameter_factor:.4g}"),
    }
    stated = {key: value for key, value in data.items() if value or value is False}
    return yaml.safe_dump(stated, sort_keys=False, width=120)
