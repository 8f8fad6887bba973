"""Runs real trainers on CPUs over gloo, and writes down the collectives of their last step.

    python gloo_trainers.py FOLDER      reads FOLDER/config.json and FOLDER/cases.json, and writes FOLDER/NAME.json

The libraries are imported once, and each case's ranks are forked from there.
"""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}

import accelerate.state
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from accelerate.utils import DistributedType
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

STEPS, SEQUENCE = 3, 16
# The operators of c10d, and the argument that holds the whole buffer.
KINDS = {
    "allreduce_": ("all-reduce", 0),
    "_allgather_base_": ("all-gather", 0),
    "allgather_": ("all-gather", 0),
    "allgather_into_tensor_coalesced_": ("all-gather", 0),
    "_reduce_scatter_base_": ("reduce-scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce-scatter", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "alltoall_base_": ("all-to-all", 0),
}


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if func.namespace == "c10d" and func._opname in KINDS:
            kind, at = KINDS[func._opname]
            self.sent.append((kind, sum(one.nbytes for one in torch.utils._pytree.tree_leaves(args[at]))))
        return func(*args, **(kwargs or {}))


class LastStep(TrainerCallback):
    def __init__(self):
        self.collectives = Collectives()

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == STEPS - 1:
            self.collectives.__enter__()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEPS:
            self.collectives.__exit__(None, None, None)


def as_if_on_gpus():
    """Accelerate wraps a model in FSDP or DeepSpeed only where it finds accelerators."""
    found = accelerate.state.PartialState._prepare_backend

    def prepare(self, *args, **kwargs):
        return "gloo", DistributedType.MULTI_GPU if os.environ.get("WRAPPED") else found(self, *args, **kwargs)[1]

    accelerate.state.PartialState._prepare_backend = prepare
    accelerate.state.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    deepspeed.comm.torch.build_shm_op = lambda: None  # its shared-memory all-reduce would have to be compiled
    torch.cpu.set_device = lambda device: None


def train(folder, arguments):
    wrapped = bool(arguments.keys() & {"fsdp", "deepspeed"})
    os.environ["WRAPPED"] = "yes" if wrapped else ""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    TrainingArguments._validate_args = lambda self: None  # it refuses bf16 where it finds no GPU
    args = TrainingArguments(
        str(folder / "out"),
        **{"max_steps": STEPS, "per_device_train_batch_size": 1, "bf16": True, "use_cpu": not wrapped} | arguments,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    tokens, last = torch.arange(SEQUENCE), LastStep()
    samples = [{"input_ids": tokens, "labels": tokens}] * 64
    model = LlamaForCausalLM(AutoConfig.from_pretrained(folder))
    Trainer(model, args, train_dataset=samples, callbacks=[last]).train()
    return last.collectives.sent


def run_rank(folder, name, case, rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case["ranks"], "LOCAL_WORLD_SIZE": case["ranks"]}
    os.environ |= {key: str(value) for key, value in (place | {"MASTER_PORT": port}).items()}
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    dist.init_process_group("gloo")
    sent = train(folder, case["arguments"])
    if rank == 0:
        (folder / f"{name}.json").write_text(json.dumps(sent))
    dist.barrier()


def run_forked(target, arguments_by_rank, timeout_s):
    ranks = [multiprocessing.get_context("fork").Process(target=target, args=own) for own in arguments_by_rank]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join(timeout_s)
        one.kill()


def main(folder):
    as_if_on_gpus()
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        run_forked(run_rank, [(folder, name, case, at, port) for at in range(case["ranks"])], timeout_s=120)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
