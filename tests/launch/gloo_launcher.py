"""Stands in for `accelerate launch` on a machine with no GPU.

    python -m launch.gloo_launcher FOLDER      reads FOLDER/commands.json, and writes FOLDER/NAME.json

Accelerate's own parser reads each command and its YAML, and makes the ranks' environment. The ranks are forked.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from strategies.gloo_trainers import Trainer, TrainingArguments, as_if_on_gpus, dist, run_forked

from accelerate.commands import launch  # isort: skip (it must see the environment that the import above sets)


def run_rank(args, environment, rank, result):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.num_processes, "LOCAL_WORLD_SIZE": args.num_processes}
    place |= {"MASTER_ADDR": args.main_process_ip, "MASTER_PORT": args.main_process_port}
    os.environ |= environment | {key: str(value) for key, value in place.items()}
    os.environ |= {"WRAPPED": "yes" * ("--deepspeed" in args.training_script_args or args.use_fsdp)}
    os.chdir(result.parent)
    dist.init_process_group("gloo")
    train = Trainer.train

    def report(trainer):
        loss, wrapped = train(trainer).training_loss, trainer.model_wrapped
        wrappers = [type(one).__name__ for one in (wrapped, getattr(wrapped, "optimizer", None))]
        samples = trainer.get_total_train_batch_size(trainer.args)
        if rank == 0:
            result.write_text(
                json.dumps({"loss": loss, "wrappers": wrappers, "steps": trainer.state.global_step, "samples": samples})
            )
        dist.barrier()

    Trainer.train = report
    on_cpu = ["--use_cpu", "false" if os.environ["WRAPPED"] else "true", "--dataloader_pin_memory", "false"]
    sys.argv = [args.training_script, *args.training_script_args, "--max_steps", "2", *on_cpu]
    runpy.run_path(args.training_script, run_name="__main__")


def main(folder):
    as_if_on_gpus()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    TrainingArguments._validate_args = lambda self: None  # it refuses bf16 where it finds no GPU
    for name, words in json.loads((folder / "commands.json").read_text()).items():
        args, _, _ = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))
        environment = launch.prepare_multi_gpu_env(args)
        own = [(args, environment, rank, folder / f"{name}.json") for rank in range(args.num_processes)]
        run_forked(run_rank, own, timeout_s=60)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
