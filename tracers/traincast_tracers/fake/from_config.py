"""Records a training step of any model that transformers can build, from the keys of its `config.json` alone.

    python -m traincast_tracers.fake.from_config FOLDER < request.json

Only transformers' own classes run: a config's remote code and kernels are never fetched. The last line of standard
error says why a model could not be recorded.
"""

import inspect
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from traincast_tracers.errors import UsageError
from traincast_tracers.fake.context import FakeTracer, own_loss
from traincast_tracers.patches import Patches

USUAL_SEQUENCE, USUAL_DECODER_SEQUENCE = 512, 2048
USUAL_IMAGE = 224
SOUND_SAMPLES, SOUND_FRAMES, SOUND_LABELS = 160_000, 1000, 128  # ten seconds, and their transcript
SMALL_BATCH, MOST_SMALL_PARAMETERS = 8, 1e9  # larger models take one sample at a time

# Keys that name code or weights to fetch, and those that are switched off so that all steps are alike.
_LEFT_OUT = re.compile(r"auto_map|quantization_config|_?name_or_path|.*_implementation.*|use_pretrained_backbone")
_SWITCHED_OFF = re.compile(r".*layerdrop|apply_spec_augment|use_cache")
# The heads that a config with no `architectures` gets, in order of preference.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM",
    "IMAGE_CLASSIFICATION", "CTC",
)  # fmt: skip


def _without_remote_parts(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_remote_parts(one) for key, one in value.items() if not _LEFT_OUT.fullmatch(key)}


def _config(keys: dict[str, Any]) -> Any:
    import transformers

    if (kind := keys["model_type"]) not in transformers.CONFIG_MAPPING:
        cause = "a model's own code is never run" if "auto_map" in keys else "a later release may"
        raise UsageError(f'transformers {transformers.__version__} does not know "{kind}", and {cause}')
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(_without_remote_parts(keys)))
        config = transformers.CONFIG_MAPPING[kind].from_json_file(file)
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        for key in filter(_SWITCHED_OFF.fullmatch, list(vars(part))):
            setattr(part, key, 0.0 if key.endswith("layerdrop") else False)
    return config


def _model_class(config: Any) -> Any:
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    for name in (*(f"MODEL_FOR_{head}_MAPPING" for head in _HEADS), "MODEL_MAPPING"):
        if type(config) in (mapping := getattr(transformers, name)):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model for {type(config).__name__}")


def _first(config: Any, *keys: str, default: Any = None) -> Any:
    return next(filter(None, (getattr(config, key, None) for key in keys)), default)


def _inputs(model: Any, batch: int, request: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return a batch for the model's main input, and what one sample is."""
    import torch

    config, accepted, name = model.config, inspect.signature(model.forward).parameters, type(model).__name__
    text, main = config.get_text_config(), model.main_input_name
    writes = model.can_generate() and "decoder_input_ids" not in accepted
    longest = _first(text, "max_target_positions", "max_position_embeddings", default=2**24)
    if (padding := getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)) is not None:
        longest -= padding + 1  # RoBERTa's positions start after it
    usual = USUAL_DECODER_SEQUENCE if writes else USUAL_SEQUENCE if main == "input_ids" else SOUND_LABELS
    length = request.get("sequence") or min(usual, longest if longest > 0 else usual)
    words = torch.full((batch, length), min(100, _first(text, "vocab_size", default=101) - 1))
    if isinstance(end := getattr(text, "eos_token_id", None), int) and "Classification" in name:
        words[:, -1] = end  # an encoder-decoder classifies from there
    pairs = "return_loss" in accepted  # it matches texts with images
    inputs: dict[str, Any] = {}
    sample = []
    if main == "input_ids" or writes or pairs:
        inputs["input_ids"], sample = words, [f"{length:,} tokens"]
    if main == "pixel_values" or pairs:
        vision = _first(config, "vision_config", "encoder", default=config)
        side = request.get("image_size") or _first(vision, "image_size", default=USUAL_IMAGE)
        sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        inputs["pixel_values"] = torch.zeros(batch, *frames, _first(vision, "num_channels", default=3), *sides)
        sample.append(f"{f'{frames[0]} frames' if frames else 'an image'} of {sides[0]} x {sides[1]} pixels")
    elif main in ("input_values", "input_features") and not writes:
        inputs[main] = torch.zeros(batch, *_sound_shape(config, main))
        sample.append(f"sound of shape {' x '.join(map(str, inputs[main].shape[1:]))}")
    if not inputs:
        raise UsageError(f"{name} takes {main}, for which no batch can be made from its config")
    if pairs:
        inputs["return_loss"] = True
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = words
        sample.append(f"{length:,} tokens of output")
    if "labels" in accepted and (model.can_generate() or name.endswith("MaskedLM")):
        inputs["labels"] = words
    return inputs, " and ".join(sample)


def _sound_shape(config: Any, main: str) -> tuple[int, ...]:
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
        return config.max_length, config.num_mel_bins
    if main == "input_values":
        return (SOUND_SAMPLES,)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # two frames make a position
        return config.num_mel_bins, 2 * config.max_source_positions
    encoder = getattr(config, "encoder_config", config)
    return SOUND_FRAMES, _first(encoder, "feature_projection_input_dim", "num_mel_bins", default=80)


def _freeze_unused(model: Any, output: Any) -> int:
    """Freeze the weights that the output does not depend on, such as a vision tower's, and return their number."""
    reached, waiting = set(), [own_loss(output).grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    used = {id(node.variable) for node in reached if hasattr(node, "variable")}
    unused = [each for each in model.parameters() if each.requires_grad and id(each) not in used]
    return sum(each.requires_grad_(False).numel() for each in unused)


def _in_16_bits(product: Callable[..., Any], left: Any, right: Any, **options: Any) -> Any:
    """Run the experts' grouped product as mixed precision runs any other, which autocast by itself does not."""
    return product(left.bfloat16(), right.bfloat16(), **options)


def record(folder: str, request: dict[str, Any]) -> dict[str, Any]:
    """Record the model of `request["config"]` as Trainer would train it in bf16, and return what was assumed."""
    import torch

    if hasattr(torch.nn.functional, "grouped_mm"):
        Patches().around(torch.nn.functional, "grouped_mm", _in_16_bits)
    config = _config(request["config"])
    kind, rank = _model_class(config), request.get("lora_rank")
    with torch.device("meta"):
        parameters = sum(each.numel() for each in kind._from_config(config).parameters())
    batch = SMALL_BATCH if parameters <= MOST_SMALL_PARAMETERS else 1
    with FakeTracer(folder, batch=batch) as tracer:
        model = kind._from_config(config).to(torch.bfloat16 if rank else torch.float32).train()
        inputs, sample = _inputs(model, batch, request)
        if request.get("recompute"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if rank:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        with torch.autocast("cuda", torch.bfloat16):
            unused = _freeze_unused(model, model(**inputs))
        tracer.record(model, inputs, autocast=torch.bfloat16, optimizer=lambda own: torch.optim.AdamW(own, fused=True))
    return {"model": kind.__name__, "sample": sample, "parameters": parameters, "unused": unused}


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    try:
        print(json.dumps(record(sys.argv[1], json.load(sys.stdin))))
    except Exception as error:
        sys.exit(str(error) if isinstance(error, UsageError) else " ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    main()
