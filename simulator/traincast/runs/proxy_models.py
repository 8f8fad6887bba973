"""Workloads for the models that a measurement table names.

A measured throughput gives a step's length, so what is left to know of a model is how many bytes of gradients it has
and when they come. One that is not built in borrows the layers of a relative, with gradients scaled to its own size.
"""

import dataclasses
import re
from dataclasses import dataclass
from math import log

from msgspec.structs import replace

from traincast.models.named import NAMED
from traincast.predict.case import Case
from traincast.strategies.job import Guess, Job
from traincast.workloads.load import is_builtin, squashed
from traincast.workloads.workload import Workload

DEFAULT_MODEL = "resnet50"
# Standard deviation of the logarithm of a step's compute time, when the model or the GPU is only a stand-in.
STAND_IN_ERROR = 1.0

# Millions of parameters, by the built-in model that is most alike. CNNs and ViTs are counted in torchvision, and the
# language models in Hugging Face's transformers.
_RELATIVES = {
    "resnet50": {
        "resnet18": 11.7, "resnet34": 21.8, "resnet50v1.5": 25.6, "resnet50v1": 25.6, "resnet50v2": 25.6,
        "resnext50": 25.0, "resnext5032x4d": 25.0,
        "wideresnet50": 68.9, "mobilenetv2": 3.5, "mobilenetv3": 5.5, "shufflenetv2": 2.3,
        "squeezenet": 1.2, "efficientnetb0": 5.3, "efficientnetb4": 19.3,
    },
    "resnet101": {"resnext101": 88.8, "wideresnet101": 126.9, "densenet121": 8.0, "densenet161": 28.7,
                  "densenet169": 14.1, "densenet201": 20.0},
    "inception3": {"googlenet": 6.6, "inception1": 6.6},
    "vgg16": {"vgg11": 132.9, "vgg13": 133.0, "vgg19": 143.7},
    "bert-base": {"bert": 109.5, "robertabase": 124.6, "distilbert": 66.4, "vitb16": 86.6, "vitbase": 86.6},
    "bert-large": {"robertalarge": 355.4, "vitl16": 304.3, "vitlarge": 304.3},
    "gpt-125m": {"gpt2": 124.4, "gpt2small": 124.4},
    "gpt-350m": {"gpt2medium": 354.8},
    "gpt-760m": {"gpt2large": 774.0},
    "gpt-1.3b": {"gpt2xl": 1557.6},
}  # fmt: skip
_FAMILIES = {
    "vgg": "vgg16",
    "inception": "inception3",
    "bert": "bert-base",
    "gpt": "gpt-125m",
    "transformer": "bert-base",
}
_SIZED = re.compile(r"(?<![\d.])(\d{1,4}(?:\.\d+)?) ?([mb])(?![a-z\d])")  # llama-7b, opt-350m


def stand_in(model: str, parameters: float | None) -> tuple[str, float | None]:
    """Return the built-in model to use, and the number of parameters where one is known."""
    if is_builtin(model):
        return model, parameters
    plain = squashed(model)
    for relative, sizes in _RELATIVES.items():
        if plain in sizes:
            return relative, parameters or sizes[plain] * 1e6
    if size := _size_in(model):
        nearest = min((name for name in NAMED if _size_in(name)), key=lambda name: abs(log(_size_in(name) / size)))
        return nearest, parameters or size
    return next((relative for word, relative in _FAMILIES.items() if word in plain), DEFAULT_MODEL), parameters


def _size_in(name: str) -> float:
    match = _SIZED.search(name.lower())
    return float(match[1]) * (1e6 if match[2] == "m" else 1e9) if match else 0.0


@dataclass(frozen=True)
class ProxyCase(Case):
    """A case in which a built-in model, or a GPU or network, stands in for one that is not known."""

    model: str = ""  # the name of the model that the built-in one stands in for, if it does
    parameters: float | None = None
    guessed: frozenset[Guess] = frozenset()

    def workload(self) -> Workload:
        workload = super().workload()
        if self.parameters:
            scale = self.parameters * 4 / workload.gradient_bytes
            gradients = tuple(replace(one, bytes=max(4, round(one.bytes * scale))) for one in workload.gradients)
            model = workload.model and replace(workload.model, parameters=round(self.parameters))
            workload = replace(workload, gradients=gradients, model=model)
        if self.model or "device" in self.guessed:
            provenance = replace(workload.provenance, error=STAND_IN_ERROR)
            workload = replace(workload, name=squashed(self.model) or workload.name, provenance=provenance)
        return workload

    def job(self) -> Job:
        return dataclasses.replace(super().job(), guessed=self.guessed)
