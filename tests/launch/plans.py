"""Seeded plans, and what their launch scripts really run."""

import json
import os
import random
import subprocess
import sys

from traincast.files.document import Document
from traincast.launch.write.files import launch_of, write_launch
from traincast.predict.runnable import rules_broken_by
from traincast.studies.plan.search import search
from traincast.studies.sizes import requests_of
from traincast.studies.sweeps.choices import with_choices

TORCHTITANS = ["llama-3-1b", "llama-3-8b", "llama-3-70b", "qwen-3-4b", "qwen-3-32b", "qwen-3-30b-a3b", "deepseek-v3"]
MODELS = {
    "megatron": [*TORCHTITANS, "gpt-7b", "mistral-7b", "mixtral-8x7b", "qwen-2.5-14b", "qwen-2-57b-a14b"],
    "torchtitan": TORCHTITANS[:-1],  # DeepSeek-V3 is slow to search where it barely fits; its layouts are listed
    "deepspeed": ["llama-3-1b", "mistral-7b", "qwen-3-32b", "qwen-3-30b-a3b"],
    "huggingface": ["llama-3-1b", "mistral-7b", "qwen-3-32b", "qwen-3-30b-a3b"],
}
MACHINES = ["dgx-h100", "dgx-a100", "aws-p4d", "dgx-b200", "gb200-nvl72", "pcie-server"]
EXTRAS = {
    "megatron": [{"precision": "fp8"}, {"tp_overlap": True}, {"precision": "fp16"}, {"reduce_bits": 16}, {"pp": 4}],
    "torchtitan": [{"tp_overlap": True}, {"reduce_bits": 16}, {"pp": 4}, {"cp": 2}, {"state_precision": "bf16"}],
    "deepspeed": [{"lora_rank": 16}, {"fused_kernels": True}, {"precision": "fp16"}, {"attention": "flash-2"}],
    "huggingface": [{"lora_rank": 8, "lora_targets": "attention"}, {"compiled": True}, {"optimizer": "adafactor"}],
}


def case_of(model, topology, nodes, **keys):
    return requests_of((str(model),), topology, [nodes], Document(keys, "test"))[0].case


def seeded_plan(framework, seed, top=1):
    """Return the best layouts of a random question that has an answer."""
    draw = random.Random(f"{framework} {seed}")
    while True:
        model, machine = draw.choice(MODELS[framework]), draw.choice(MACHINES)
        nodes = draw.choice([256] if model == "deepseek-v3" else [1, 2, 4, 6, 16])
        keys = {"sequence": draw.choice([2048, 4096, 16384]), "global_batch": nodes * draw.choice([4, 8, 32, 96])}
        case = case_of(model, machine, nodes, framework=framework, **keys, **draw.choice([{}, *EXTRAS[framework]]))
        best = search(case, top=top).best
        # The question itself may break a rule, as fp16 does under torchtitan. The launch then says so.
        broken = rules_broken_by(with_choices(case, best[0])) if best else []
        if best and not any(best[0].keys().isdisjoint(rule.keys) for rule in broken):
            return [with_choices(case, choices) for choices in best]


def written(case, folder):
    write_launch(launch_of(case), folder)
    return folder


def launched(folder, **environment):
    """Run launch.sh with a stand-in for its launcher, and return the launcher's arguments and environment."""
    (stubs := folder / "bin").mkdir(exist_ok=True)
    for name in ("torchrun", "accelerate"):
        program = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (stubs / name).write_text(f"#!{sys.executable} -S\n{program}\n")
        (stubs / name).chmod(0o755)
    environment = {"PATH": f"{stubs}:{os.defpath}", "MASTER_ADDR": "127.0.0.1", "MODEL": "model"} | environment
    done = subprocess.run(["bash", folder / "launch.sh"], env=environment, capture_output=True, check=True, cwd=stubs)
    return json.loads(done.stdout)
