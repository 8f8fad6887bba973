"""DeepSpeed and Accelerate accept seeded plans, and small ones really train on two CPU ranks over gloo."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from launch.plans import case_of, launched, seeded_plan, written
from traincast.studies.plan.search import search
from traincast.studies.sweeps.choices import with_choices

pytestmark = pytest.mark.frameworks

TINY = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
ADAPTERS = {"use_peft", "lora_r", "lora_target_modules"}
PLANS = {
    "ZeRO-2": ({"framework": "deepspeed", "zero_stage": 2, "batch": 1}, "DeepSpeedZeroOptimizer"),
    "ZeRO-3 with LoRA": ({"framework": "deepspeed", "zero_stage": 3, "lora_rank": 4}, "DeepSpeedZeroOptimizer_Stage3"),
    "FSDP": ({"framework": "huggingface", "zero_stage": 3, "recompute": "full"}, "FSDPLlamaForCausalLM"),
    "DDP": ({"framework": "huggingface", "strategy": "ddp"}, "DistributedDataParallel"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """What each plan's Trainer reported after its steps. One process imports the libraries for all of them."""
    folder, commands = tmp_path_factory.mktemp("plans"), {}
    (folder / "config.json").write_text(json.dumps(TINY | {"num_attention_heads": 4}))
    for name, (keys, _) in PLANS.items():
        case = case_of(folder, "dgx-h100", 1, devices_per_node=2, global_batch=4, sequence=16, loss="plain", **keys)
        own = written(with_choices(case, search(case).best[0]), folder / name)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        commands[name] = launched(own, MODEL=str(folder), MASTER_PORT=str(port))[0][1:]
    (folder / "commands.json").write_text(json.dumps(commands))
    program = [sys.executable, "-m", "launch.gloo_launcher", folder]
    done = subprocess.run(program, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    return folder, done.stderr[-4000:]


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_trains_as_it_was_written(trained, name):
    folder, errors = trained
    assert (folder / f"{name}.json").exists(), errors
    result = json.loads((folder / f"{name}.json").read_text())
    assert (result["steps"], result["samples"]) == (2, 4)
    assert result["loss"] == pytest.approx(5.55, abs=0.2)  # ln 256, for random tokens
    assert PLANS[name][1] in result["wrappers"]


@pytest.mark.parametrize("framework", ["deepspeed", "huggingface"])
def test_25_seeded_plans_pass_the_trainers_own_validators(framework, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from accelerate.commands.config.config_args import load_config_from_file
    from deepspeed.runtime.config import DeepSpeedConfig
    from transformers import TrainingArguments
    from transformers.training_args import OptimizerNames

    for seed in range(25):
        (case,) = seeded_plan(framework, seed)
        folder = written(case, tmp_path / str(seed))
        assert load_config_from_file(str(folder / "accelerate.yaml")).num_processes == case.devices
        values = yaml.safe_load((folder / "training_args.yaml").read_text())
        models = {"model_name_or_path", "max_length", "dtype", "attn_implementation"}
        assert values.keys() - TrainingArguments.__dataclass_fields__.keys() - models <= ADAPTERS
        assert OptimizerNames(values["optim"])
        if framework == "deepspeed":
            text = (folder / "ds_config.json").read_text().replace('"gradient_clipping": "auto",', "")
            ranks = SimpleNamespace(get_data_parallel_world_size=lambda size=case.devices: size)
            monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 0)
            assert DeepSpeedConfig(json.loads(text), ranks).train_batch_size == case.settings.global_batch
