"""The keys of a `config.json` as transformers reads them: with its defaults and aliases, and without what it ignores.

`scripts/model_defaults.py` writes the defaults and aliases from transformers' own classes.
"""

import json
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

from traincast.errors import InputError
from traincast.files.document import scalar
from traincast.models.dimensions import LIMITS

DEFAULTS_FILE = Path(__file__).parent / "data" / "transformers_defaults.json"
# Keys that transformers reads though its classes do not declare them.
_UNDECLARED = {
    "head_dim", "rope_scaling", "id2label", "num_labels", "token_classification_bias", "per_layer_config",
    "sliding_window_pattern", "full_attention_interval", "global_head_dim", "num_global_key_value_heads",
    "hybrid_override_pattern", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset",
    "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules",
}  # fmt: skip
_EARLIER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class NotMapped(InputError):
    """No list of layers describes this model, though transformers may build it."""


@cache
def _classes() -> dict[str, dict[str, Any]]:
    return dict(json.loads(DEFAULTS_FILE.read_bytes()))


def shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:40]


class Keys:
    """One config of type `kind`. `place` is the key under which a wrapper holds it. Methods raise InputError."""

    def __init__(self, kind: str, data: object, place: str = "") -> None:
        if not isinstance(data, dict):
            raise InputError(f"{place}: expected an object of keys and values, not {shown(data)}")
        self.kind, self.given, self._prefix = kind, data, f"{place}." if place else ""
        own = _classes()[kind]
        defaults, aliases = own["defaults"], own.get("aliases", {})
        self._values = defaults | {key: value for key, value in data.items() if key in defaults or key in _UNDECLARED}
        self._values |= {key: data[alias] for alias, key in aliases.items() if alias in data}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def first(self, *keys: str) -> str:
        """Return the one of these names for the same thing that this type uses."""
        return next((key for key in keys if key in self), keys[0])

    def wrong(self, key: str, expected: str) -> InputError:
        return InputError(f"{self._prefix}{key}: expected {expected}, not {shown(self.get(key))}")

    def size(self, key: str, limit: str, null: int | None = None, *, least: int = 1) -> int:
        """Return a whole number within the named entry of `LIMITS`, or `null` if the key has no value."""
        value = self.get(key)
        if isinstance(value, str):
            value = scalar(value.strip())
        if value is None:
            if null is None:
                raise InputError(f"{self._prefix}{key}: this key is required")
            return null
        if type(value) not in (int, float) or not least <= value <= LIMITS[limit] or value % 1:
            raise self.wrong(key, f"a whole number from {least} to {LIMITS[limit]:,}")
        return int(value)

    def optional(self, key: str, limit: str) -> int:
        """Return a size for which zero and null both mean that there is no such part."""
        return self.size(key, limit, 0, least=0)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            raise self.wrong(key, "true or false")
        return bool(self.get(key))

    def numbers(self, key: str) -> list[int]:
        value = self.get(key) or []
        if not isinstance(value, list) or any(type(one) is not int or not 0 <= one <= 2**20 for one in value):
            raise self.wrong(key, "a list of whole numbers")
        return value

    def only(self, key: str, *mapped: object) -> None:
        if (value := self.get(key)) is not None and value not in mapped:
            raise NotMapped(f"{self._prefix}{key} is {shown(value)}")

    @property
    def hidden(self) -> int:
        return self.size(self.first("hidden_size", "n_embd"), "hidden")

    @property
    def layers(self) -> range:
        return range(self.size(self.first("num_hidden_layers", "n_layer", "depth"), "layers"))

    def each_layer(self, key: str, kinds: Collection[str], usual: Callable[[int], str]) -> list[str]:
        """Return the list that the key holds, or else what `usual` gives for each layer's number."""
        if self.get(key) is None:
            return [usual(at) for at in self.layers]
        listed = self.kinds(key, kinds)
        if len(listed) != len(self.layers):
            raise InputError(f"{self._prefix}{key}: it lists {len(listed)} layers, and there are {len(self.layers)}")
        return listed

    def kinds(self, key: str, kinds: Collection[str]) -> list[str]:
        value = self.get(key)
        listed = (
            [_EARLIER_LAYER_TYPES.get(str(one), str(one)) for one in value] if isinstance(value, list | str) else []
        )
        if not 0 < len(listed) <= LIMITS["layers"] or set(listed) - set(kinds):
            raise self.wrong(key, f"one of {', '.join(kinds)} for each layer")
        return listed
