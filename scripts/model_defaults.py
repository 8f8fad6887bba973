"""Write the defaults and aliases of transformers' config classes, for the keys that traincast's mappings read.

Run it after adding a model type or a key: python -m scripts.model_defaults
"""

import dataclasses
import json
import re
from typing import Any

from traincast.models.config_keys import DEFAULTS_FILE
from traincast.models.model_types import MODEL_TYPES
from traincast.models.wrappers import WRAPPERS

READERS = ("config_keys.py", "model_types.py", "wrappers.py", "hugging_face.py")
# Aliases that these classes apply in code, and so do not list.
IN_CODE = {
    "deepseek_v32": {"num_experts": "n_routed_experts"},
    "glm_moe_dsa": {"num_experts": "n_routed_experts"},
    "nemotron_h": {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_chunk_size": "chunk_size",
    },
}
# Every class inherits these, and only some models use them.
INHERITED = ("architectures", "id2label")


def described(kind: str, read: set[str]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[kind]
    defaults = {one.name: one.default for one in dataclasses.fields(config) if one.name in read - set(INHERITED)}
    for key, part in config.sub_configs_defaults.items():
        if own := getattr(part, "init_kwargs", None):
            defaults[key] = {name: value for name, value in own.items() if name in read}
    pairs = [*config.attribute_map.items(), *IN_CODE.get(kind, {}).items()]
    aliases = {
        alias: key for pair in pairs for alias, key in (pair, pair[::-1]) if key in defaults and alias not in defaults
    }
    return {"defaults": defaults} | ({"aliases": aliases} if aliases else {})


def main() -> None:
    source = "".join((DEFAULTS_FILE.parents[1] / name).read_text() for name in READERS)
    read = set(re.findall(r'"(\w+)"', source))
    towers = [part.kind for wrapper in WRAPPERS.values() for part in (wrapper.vision, wrapper.audio) if part]
    lines = [f'"{kind}": {json.dumps(described(kind, read))}' for kind in sorted({*MODEL_TYPES, *WRAPPERS, *towers})]
    DEFAULTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
