"""Trains a small Llama on four gloo ranks with PyTorch's own parallelism, and prints the bytes that rank 0 exchanges.

python split_llama.py STORE_FILE
"""

import json
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAYERS, HIDDEN, HEAD_DIM, FFN, WORDS, SEQUENCE, BATCH, MICROBATCHES = 4, 64, 16, 128, 256, 32, 2, 3
OPERATIONS = {
    "gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "reduce": "all-reduce",
    "send": "send-receive",
}


class Counting(TorchDispatchMode):
    """A collective's size is its whole buffer, as nccl-tests counts it."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = operator(*args, **kwargs or {}), str(operator)
        if "c10d" in name and (operation := next((OPERATIONS[word] for word in OPERATIONS if word in name), None)):
            axis = "tp" if "functional" in name else "pp" if operation == "send-receive" else "dp"
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.bytes[f"{axis} {operation}"] += max(tensor.nbytes for tensor in tensors)
        return result


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.qkv, self.output = nn.RMSNorm(HIDDEN), linear(HIDDEN, 3 * HIDDEN), linear(HIDDEN, HIDDEN)
        self.second, self.up, self.down = nn.RMSNorm(HIDDEN), linear(HIDDEN, 2 * FFN), linear(FFN, HIDDEN)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        x = x + self.output(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.second(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * value)


def split_blocks(mesh):
    """Return the model's blocks under tensor and sequence parallelism."""
    by_columns, by_rows = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    words = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
    plan = {"qkv": by_columns, "up": by_columns, "output": by_rows, "down": by_rows}
    return [
        parallelize_module(nn.Embedding(WORDS, HIDDEN), mesh, words),
        *(parallelize_module(Layer(), mesh, plan) for _ in range(LAYERS)),
        parallelize_module(nn.Sequential(nn.RMSNorm(HIDDEN), linear(HIDDEN, WORDS)), mesh, {"1": by_columns}),
    ]


def sharded():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    blocks = split_blocks(mesh["tp"])
    for block in blocks:  # as torchtitan does, which keeps the head
        fully_shard(block, mesh=mesh["dp"], reshard_after_forward=block is not blocks[-1])
    model = fully_shard(nn.Sequential(*blocks), mesh=mesh["dp"])

    def step():
        for _ in range(MICROBATCHES):
            model(torch.zeros(BATCH, SEQUENCE, dtype=torch.long)).sum().backward()

    return step


def hybrid():
    """Two replicas of two shards, driven as torchtitan's training_engine.py drives them."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    head = nn.Sequential(nn.RMSNorm(HIDDEN), linear(HIDDEN, WORDS))
    blocks = [nn.Embedding(WORDS, HIDDEN), *(Layer() for _ in range(LAYERS)), head]
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=block is not head)
    model = fully_shard(nn.Sequential(*blocks), mesh=mesh)

    def step():
        for at in range(MICROBATCHES):
            model.set_requires_all_reduce(at == MICROBATCHES - 1)
            model(torch.zeros(BATCH, SEQUENCE, dtype=torch.long)).sum().backward()

    return step


def pipelined():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    at, blocks = mesh.get_local_rank("pp"), split_blocks(mesh["tp"])
    own = nn.Sequential(*(blocks[3:] if at else blocks[:3]))
    stage = PipelineStage(own, at, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=lambda output, _: output.sum())
    text = torch.zeros(MICROBATCHES * BATCH, SEQUENCE, dtype=torch.long)
    return lambda: schedule.step(target=text) if at else schedule.step(text)


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    sent = {}
    for build in (sharded, hybrid, pipelined):
        step = build()
        step()
        with Counting() as counting:
            step()
        sent[build.__name__] = counting.bytes
    if rank == 0:
        print(json.dumps(sent), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 4, start_method="fork")
