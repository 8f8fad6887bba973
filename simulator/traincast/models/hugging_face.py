"""A Hugging Face `config.json`, read as `transformers` would build it. Limits: 16 MiB, and `LIMITS`."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from traincast.errors import InputError
from traincast.files.text import read_text
from traincast.models.architecture import Architecture, Classifier
from traincast.models.config_keys import Keys, NotMapped, shown
from traincast.models.model_types import MODEL_TYPES, labels, type_of
from traincast.models.wrappers import WRAPPERS, read_wrapper
from traincast.units import MIB

MAX_CONFIG_BYTES = 16 * MIB
_USUAL_HEADS = ("", "CausalLM", "LMHeadModel", "ConditionalGeneration", "PreTraining", "ImageClassification")


def architecture_from(data: dict[str, Any]) -> Architecture:
    """Return the model that a config's keys describe. Raises NotMapped, or InputError naming a wrong key."""
    if not (kind := type_of(data)):
        raise InputError("model_type: this key is required")
    if kind not in MODEL_TYPES and kind not in WRAPPERS:
        raise NotMapped(f"model_type is {shown(kind)}")
    keys, classes = Keys(kind, data), data.get("architectures")
    name = str(classes[0] if classes and isinstance(classes, list) else classes or "")[:200]
    task = found[1] if (found := re.search(r"(?:For(?=[A-Z])|(?=(?:LMHead|DoubleHeads)?Model$))(\w+)", name)) else ""
    model = read_wrapper(keys, text_only=task == "CausalLM") if kind in WRAPPERS else MODEL_TYPES[kind](keys)
    model = _with_quantisation(model, data.get("quantization_config") or _of_text(keys, "quantization_config"))
    if task in _USUAL_HEADS:
        return model
    if task == "MaskedLM" and model.family == "bert":
        return replace(model, next_sentence=False)
    if task in ("DoubleHeadsModel", "MaskedImageModeling"):
        raise NotMapped(f"architectures is {shown(name)}")
    if not (classifier := _classifier(task, keys, model)):  # the head is in the model's own code
        classifier = Classifier(1) if "Reward" in task else None
        model = replace(model, omitted=(*model.omitted, f"the head of {name[:60]} (a usual one is counted)"))
    return replace(model, classifier=classifier, tied_embeddings=model.tied_embeddings and not classifier)


def _of_text(keys: Keys, key: str) -> object:
    return text.get(key) if isinstance(text := keys.get("text_config"), dict) else None


def _classifier(task: str, keys: Keys, model: Architecture) -> Classifier | None:
    is_encoder = model.family != "decoder"
    if task == "Model":
        return Classifier(0, pooler=is_encoder)
    if task == "SequenceClassification":
        return Classifier(labels(keys), bias=is_encoder, pooler=is_encoder, per_token=not is_encoder)
    if task in ("MultipleChoice", "NextSentencePrediction") and is_encoder:
        return Classifier(1 if task == "MultipleChoice" else 2, pooler=True, per_token=False)
    if task == "TokenClassification":
        return Classifier(labels(keys), bias=keys.get("token_classification_bias") is not False)
    return Classifier(labels(keys) if is_encoder else 2) if task == "QuestionAnswering" else None


def _with_quantisation(model: Architecture, config: object) -> Architecture:
    """Each method is taken for the frozen precision that has its width."""
    if not config:
        return model
    if not isinstance(config, dict):
        raise InputError(f"quantization_config: expected an object of keys and values, not {shown(config)}")
    method = str(config.get("quant_method", "")).lower()
    bits = re.search(r'"(?:bits|num_bits|nbits|w_bit)": (\d+)', json.dumps(config))
    precision: Literal["nf4", "int4", "int8"] = "int8"
    if config.get("load_in_4bit") or config.get("_load_in_4bit"):
        precision = "nf4"
    elif (
        int(bits[1]) <= 4 if bits else re.search(r"awq|gptq|(fp|int)4", f"{method} {config.get('quant_algo')}".lower())
    ):
        precision = "int4"
    return replace(model, quantised=precision)


def _file_of(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def is_config(path: Path) -> bool:
    """Whether `path` is a model's config, under any name, or a folder that holds one."""
    file = _file_of(path)
    if not file.is_file() or file.suffix.lower() != ".json":
        return False
    if file == path and file.stem.lower() == "config":
        return True
    try:
        text = read_text(file, MAX_CONFIG_BYTES)
    except InputError:
        return False
    return bool(re.search(r'"(model_type|num_hidden_layers)"\s*:', text)) and '"traceEvents"' not in text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise InputError(f"{key[:80]}: given twice, with different values")
        data[key] = value
    return data


def read_keys(path: Path) -> dict[str, Any]:
    """Read the keys of a `config.json`, or of the one in a folder. Raises InputError."""
    file = _file_of(path)
    text = read_text(file, MAX_CONFIG_BYTES)
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: not valid JSON: {error.msg.lower()}") from None
    except RecursionError:
        raise InputError(f"{file}: nested too deeply for a model's config") from None
    except ValueError as error:  # an InputError, or a number of thousands of digits
        raise InputError(f"{file}: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{file}: expected a JSON object of keys and values")
    return data


def read_config(path: Path) -> Architecture:
    """Read a `config.json`, or the one in a folder. Raises NotMapped, or InputError naming a wrong key."""
    data = read_keys(path)
    try:
        return architecture_from(data)
    except NotMapped:
        raise
    except InputError as error:
        raise InputError(f"{_file_of(path)}: {error}") from None
