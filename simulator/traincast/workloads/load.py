"""From what a user names to a Workload: a built-in name, a workload file, a trace, or several of one job.

Sweeps ask for the same workloads again and again, so results are cached, by each file's size and time of change.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

from traincast.config.choices import Precision
from traincast.config.frameworks import MOST_SCRIPT_PARAMETERS, usual_framework, usual_precision
from traincast.config.resolve import JobConfig, WorkloadFacts, resolve
from traincast.config.settings import ABOUT, Settings, checked
from traincast.devices.catalogue import catalogue, held_to, load_device
from traincast.devices.device import Device
from traincast.errors import InputError, suggest
from traincast.files.text import is_yaml, path_from
from traincast.models.architecture import Architecture
from traincast.models.config_keys import NotMapped
from traincast.models.counts import image_patches, parameter_count
from traincast.models.hugging_face import is_config, read_config, read_keys
from traincast.models.named import MODELS, architecture_of, label_of
from traincast.workloads.cnns import DEFAULT_BATCH, cnn_workload
from traincast.workloads.from_config import RECORDED_SETTINGS, Unmapped, recorded_step
from traincast.workloads.from_fake.price import fake_workload
from traincast.workloads.from_fake.recording import fake_file
from traincast.workloads.from_fake.step import FakeStep, read_step
from traincast.workloads.interpolate import interpolate
from traincast.workloads.model_caveats import with_caveats
from traincast.workloads.retarget import CPU, retarget
from traincast.workloads.transformer import transformer_workload
from traincast.workloads.workload import Workload
from traincast.workloads.workload_file import is_workload_file, read_workload

DEFAULT_DEVICE = "v100"
USUAL_DOMAIN = 8
_NO_LIKE = "has gradient sizes of its own, so like has no effect."
LEAST_POWER_SHARE = 0.2  # of its rating; drivers accept no lower limit
MAX_BATCH = 2**24
MAX_IMAGE_SIZE = 2**14


@dataclass(frozen=True)
class _File:
    path: Path
    stamp: tuple[object, ...]  # changes when the file, or any file in the folder, does


def builtin_names() -> list[str]:
    return [*DEFAULT_BATCH, *MODELS]


@lru_cache(maxsize=1024)
def is_builtin(name: str) -> bool:
    """Tell whether `name`, however it is spelt, is a built-in workload. Raises InputError for bad dimensions."""
    return squashed(name) in DEFAULT_BATCH or architecture_of(name) is not None


@dataclass(frozen=True)
class WorkloadSource:
    """What a user named, located, with the GPU that it is to run on."""

    parts: tuple[str | _File, ...]  # several traces of one job are interpolated in batch and image size
    device: Device | None
    like: str | _File | None = None
    traced_on: Device | None = None

    @classmethod
    def of(cls, names: Sequence[str | Path], given: Settings, device: str | Device | None, folder: Path) -> Self:
        """Paths start at `folder`. Raises InputError for a name that means nothing."""
        parts, like = tuple(_locate(name, folder) for name in names), given.like and _locate(given.like, folder)
        gpu = _device(device, folder)
        if given.power_limit_w:
            gpu = _power_limited(gpu, given.power_limit_w)
        return cls(parts, gpu, like or None, _device(given.traced_on, folder))

    @property
    def architecture(self) -> Architecture | None:
        """The shape of a transformer that is given by its name or its config.json."""
        found = _architecture(self.parts[0]) if len(self.parts) == 1 else None
        return found[1] if found else None

    @property
    def _unmapped(self) -> Unmapped | None:
        found = _model(self.parts[0]) if len(self.parts) == 1 else None
        return found if isinstance(found, Unmapped) else None

    def _without_shape(self, settings: Settings) -> Workload:
        if model := self._unmapped:
            _check_gpu(model.label, self.device)
            own = {key: getattr(settings, key) for key in ("image_size", *RECORDED_SETTINGS)}
            return _recorded(model, Settings.of_checked(own), self.gpu, settings.batch, settings.precision)
        return _load(self, settings.batch, settings.precision, settings.image_size)

    def facts(self, given: Settings) -> WorkloadFacts:
        """Return what resolving a job of this workload must know. Raises InputError if it cannot be read."""
        for what, value, most in (("batch", given.batch, MAX_BATCH), ("image size", given.image_size, MAX_IMAGE_SIZE)):
            if value and value > most:
                raise InputError(f"the {what} must be from 1 to {most:,}, not {value}")
        if self.architecture:
            return _model_facts(self.parts[0], self.gpu, given.image_size, fine_tuned=bool(given.lora_rank))
        if len(self.parts) == 1 and isinstance(name := self.parts[0], str):
            precision = usual_precision("convolutions", has_tf32=bool(self.gpu.tf32_flops), has_bf16=False)
            return WorkloadFacts(checked({"batch": DEFAULT_BATCH[squashed(name)], "precision": precision}))
        return facts_of(self._without_shape(given))

    @property
    def gpu(self) -> Device:
        """The GPU on which a workload with no times of its own is priced."""
        return self.device or catalogue()[DEFAULT_DEVICE]

    def workload(self, config: JobConfig, domain_gpus: int = USUAL_DOMAIN) -> Workload:
        """Return one pass, on a cluster in which NVLink joins `domain_gpus`. Raises InputError."""
        if self.architecture:
            workload = _transformer(self.parts[0], self.gpu, config.for_operations, domain_gpus)
            return workload.noted(f"{workload.name} {_NO_LIKE}") if self.like else workload
        workload = self._without_shape(config)
        for key, value in config.stated.items():
            changes = ABOUT[key].operations and value != Settings.model_fields[key].default
            if key == "framework":
                changes = not config.trainer.general
            if key in RECORDED_SETTINGS and self._unmapped:
                continue
            if changes and config.origins[key] == "given" and getattr(workload.sharding, key, None) != value:
                cause = f"{key} changes a transformer's operations, and the shape of {workload.name} is not known"
                if self._unmapped:
                    raise InputError(f"{cause}: it is recorded on fake tensors, since its {self._unmapped.reason}")
                raise InputError(f"{cause}; name a built-in transformer, or give the model's config.json")
        return workload


def load_workload(
    name_or_path: str | Path | Sequence[str | Path],
    *,
    folder: Path = Path(),
    device: str | Device | None = None,
    **settings: object,
) -> Workload:
    """Return a workload under any settings; None keeps the traced or usual one. Raises InputError."""
    names = [name_or_path] if isinstance(name_or_path, str | Path) else name_or_path
    given = checked(settings)
    source = WorkloadSource.of(names, given, device, folder)
    return source.workload(resolve(given, source.facts(given), given.tp * given.cp * given.pp))


def facts_of(workload: Workload) -> WorkloadFacts:
    """Return the settings that a workload was recorded or saved with, and how it is already split."""
    traced, split = workload.traced, workload.sharding
    defaults: dict[str, object] = {"library": traced.library}
    if traced.strategy == "fsdp":
        defaults["strategy"] = "fsdp"
    stored = checked(defaults | dict(workload.defaults), "the workload's defaults")
    return WorkloadFacts(stored, split.tp * split.cp * split.pp)


@lru_cache(maxsize=256)
def _model(source: str | _File) -> tuple[str, Architecture] | Unmapped | None:
    if isinstance(source, str):
        return (label_of(source), model) if (model := architecture_of(source)) else None
    if not is_config(source.path):
        return None
    path = source.path.absolute()
    label = path.parent.name if path.name.lower() == "config.json" else path.name.removesuffix(".json")
    try:
        return label, read_config(source.path)
    except NotMapped as error:
        return Unmapped(source.path, label, str(error), json.dumps(read_keys(source.path), sort_keys=True))


def _architecture(source: str | _File) -> tuple[str, Architecture] | None:
    """Return a transformer's label and shape."""
    return found if isinstance(found := _model(source), tuple) else None


@lru_cache(maxsize=64)
def _recorded(
    model: Unmapped, given: Settings, gpu: Device, batch: int | None, precision: Precision | None
) -> Workload:
    usual = usual_precision("decoder", has_tf32=bool(gpu.tf32_flops), has_bf16=bool(gpu.bf16_flops))
    return fake_workload(recorded_step(model, given), gpu, batch, precision or usual, None)


@lru_cache(maxsize=256)
def _model_facts(source: str | _File, device: Device, image_size: int | None, *, fine_tuned: bool) -> WorkloadFacts:
    found = _architecture(source)
    assert found
    name, model = found
    _check_gpu(name, device)
    if image_size and not model.patch and not model.vision:
        raise InputError(f'"{name}" takes no images; set its length with sequence=512, for example')
    decodes = model.family == "decoder"
    is_large = decodes and (not model.positions or parameter_count(model) > MOST_SCRIPT_PARAMETERS)
    work: Literal["decoder", "encoder"] = "encoder" if model.family == "bert" else "decoder"
    usual = {
        "framework": usual_framework(is_large_decoder=is_large, fine_tuned=fine_tuned),
        "precision": usual_precision(work, has_tf32=bool(device.tf32_flops), has_bf16=bool(device.bf16_flops)),
        "batch": 32 if not decodes else 8 if model.hidden <= 1024 and model.positions else 1,
    }
    sequence = _image_tokens(model, image_size) if image_size and model.patch else model.sequence
    own = {
        "images": 1 if image_size and model.vision else None,
        "frozen_precision": (fine_tuned and model.quantised) or None,
    }
    return WorkloadFacts(checked(usual).changed(sequence=sequence, **own), has_shape=True)


def _image_tokens(model: Architecture, image_size: int) -> int:
    """Return a ViT's sequence: its patches, and the class token."""
    return (image_size // model.patch) ** 2 + 1


@lru_cache(maxsize=256)
def _transformer(source: str | _File, device: Device, config: JobConfig, domain_gpus: int) -> Workload:
    found = _architecture(source)
    assert found
    name, model = found
    if config.image_size and model.patch and config.sequence != (own := _image_tokens(model, config.image_size)):
        raise InputError(f"sequence: an image_size of {config.image_size} makes it {own:,}; leave one out")
    if config.images:
        if not model.vision:
            raise InputError(f"images: {name} has no vision encoder")
        tokens = config.images * (image_patches(model.vision, config.image_size) // model.vision.merged)
        if tokens > (config.sequence or 0):
            raise InputError(f"images: they make {tokens:,} tokens, more than the sequence of {config.sequence:,}")
    return with_caveats(transformer_workload(name, model, device, config, domain_gpus), model, config)


def _power_limited(device: Device | None, watts: float) -> Device:
    if not device or not device.power_w:
        raise InputError("power_limit_w: name a GPU whose rated power is known, with device")
    if watts < LEAST_POWER_SHARE * device.power_w:
        raise InputError(f"power_limit_w: {device.name} is rated at {device.power_w:g} W, and cannot run on {watts:g}")
    return held_to(device, watts)


def _check_gpu(name: str, device: Device | None) -> None:
    if device is CPU:
        raise InputError(
            f'the built-in "{name}" is projected to GPUs only; for a CPU, record it with "traincast trace"'
        )


def squashed(name: str) -> str:
    """Return what the spellings of a model have in common: `ResNet-50` is `resnet50`, `inception_v3` `inception3`."""
    return re.sub(r"[\s_-]", "", name.lower()).replace("inceptionv", "inception").replace("alexnetowt", "alexnet")


def _stamped(path: Path) -> _File | None:
    try:
        files = [path, *sorted(path.iterdir())] if path.is_dir() else [path]
        stats = [file.stat() for file in files if file == path or file.exists()]
    except (OSError, ValueError):
        return None
    return _File(path, (os.path.realpath(path), *((s.st_ino, s.st_size, s.st_mtime_ns) for s in stats)))


def _locate(name: str | Path, folder: Path) -> str | _File:
    """A built-in name wins over a folder of that name, such as an earlier run's output; `./name` means the folder."""
    if isinstance(name, str) and is_builtin(name):
        return name
    path = path_from(folder, name)
    if str(name).strip() and (file := _stamped(path)):
        return file
    if isinstance(name, Path) or len(Path(name).parts) > 1 or re.search(r"\.[a-z]{2,}$", name):
        raise InputError(f"{path}: no such file or folder, or it cannot be read")
    raise InputError(f'"{name}" is neither a file nor a built-in workload; {suggest(name, builtin_names())}')


def _device(device: str | Device | None, folder: Path) -> Device | None:
    if not isinstance(device, str):
        return device
    if device.strip().lower() == "cpu":
        return CPU
    return _cached_device(device, folder, _stamped(path_from(folder, device)) if is_yaml(device) else None)


@lru_cache(maxsize=256)
def _cached_device(name: str, folder: Path, _file: _File | None) -> Device:
    return load_device(name, folder)


@lru_cache(maxsize=128)
def _load(source: WorkloadSource, batch: int | None, precision: Precision | None, image_size: int | None) -> Workload:
    sources, device, like, traced_on = source.parts, source.device, source.like, source.traced_on
    if like and all(isinstance(part, str) or is_workload_file(part.path) for part in sources):
        workload = _load(replace(source, like=None), batch, precision, image_size)
        return workload.noted(f"{workload.name} {_NO_LIKE}")
    if len(sources) == 1 and isinstance(name := sources[0], str):
        assert batch and precision
        _check_gpu(name, device)
        return cnn_workload(squashed(name), source.gpu, batch, precision, image_size)
    if step := next(filter(None, map(_fake_step, sources)), None):
        if len(sources) > 1 or like or traced_on or device is CPU:
            cause = "it is priced on a GPU at any batch, and takes no other trace, like, traced_on or cpu"
            raise InputError(f"{step.workload.name} is a fake recording: {cause}")
        return fake_workload(step, source.gpu, batch, precision, image_size)
    workloads = [_as_it_is(part, like) for part in sources]
    workload = workloads[0] if len(workloads) == 1 else interpolate(workloads, batch, image_size)
    if device is CPU and not workload.on_cpu:
        raise InputError(f"{workload.name} was traced on a GPU and cannot be moved to a CPU; trace it on the CPU")
    target = None if device is CPU else device
    return retarget(workload, target, batch=batch, precision=precision, image_size=image_size, traced_on=traced_on)


@lru_cache(maxsize=8)
def _fake_step(source: str | _File) -> FakeStep | None:
    file = fake_file(source.path) if isinstance(source, _File) else None
    return read_step(file) if file else None


@lru_cache(maxsize=32)
def _as_it_is(source: str | _File, like: str | _File | None) -> Workload:
    if isinstance(source, str):
        return load_workload(source)
    if _model(source) or _fake_step(source):
        return load_workload(source.path)
    if is_workload_file(source.path):
        return read_workload(source.path)
    from traincast.traces.read import read_trace  # built-in workloads load without the readers' libraries
    from traincast.workloads.from_trace.distil import distil

    return distil(read_trace(source.path), like=None if like is None else _as_it_is(like, None))
