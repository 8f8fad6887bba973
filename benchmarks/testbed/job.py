"""The training script. `traincast trace` records it as it would anyone's, and the measured runs take the same steps.

python -m benchmarks.testbed.job MODEL STEPS [--pace FILE] [--fsdp]
"""

import argparse
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from benchmarks.testbed.paced import Clock, Paced, PacedUpdate
from benchmarks.testbed.servers import Worker
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

# For real compute: torchvision's name, the batch and the image's side. One core then takes a second or two a step.
REAL = {
    "resnet50": ("resnet50", 2, 224),
    "inception3": ("inception_v3", 2, 299),
    "alexnet": ("alexnet", 8, 224),
    "vgg16": ("vgg16", 1, 224),
}


@dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Tensor
    labels: Tensor | None = None
    clock: Clock | None = None
    worker: Worker | None = None

    def step(self, passes: int = 1) -> None:
        self.optimizer.zero_grad()
        for _ in range(passes - 1):
            with self.model.no_sync():
                self._forward_and_backward()
        if self.worker:
            self.worker.expect()
        self._forward_and_backward()
        if self.worker:
            self.worker.wait()
        self.optimizer.step()

    def _forward_and_backward(self) -> None:
        output = self.model(self.batch)
        (output.sum() if self.labels is None else nn.functional.cross_entropy(output, self.labels)).backward()


def real(name: str, group: dist.ProcessGroup | None = None, bucket_mib: float | None = None) -> Training:
    from torchvision import models

    builder, batch, side = REAL[name]
    torch.set_flush_denormal(True)  # gradients vanish on one repeated batch, and a CPU is slow on denormals
    torch.manual_seed(0)
    options = {"inception3": {"aux_logits": False, "init_weights": False}}.get(name, {})
    network = models.get_model(builder, weights=None, **options)
    model = DistributedDataParallel(network, process_group=group, bucket_cap_mb=bucket_mib, init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    return Training(model, optimizer, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))


def paced(
    pace_file: Path, strategy: str, group: dist.ProcessGroup | None = None, bucket_mib: float | None = None
) -> Training:
    """Under any strategy but ddp and fsdp the model is left unwrapped."""
    pace = json.loads(pace_file.read_text())
    model = network = Paced(pace)
    if strategy == "ddp":
        # A GPU copies gradients back in no time to speak of; eight ranks on two cores would queue to do it.
        model = DistributedDataParallel(
            network, process_group=group, bucket_cap_mb=bucket_mib, init_sync=False, gradient_as_bucket_view=True
        )
    elif strategy == "fsdp":
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
        for unit in (*network.blocks, network):
            fully_shard(unit, mesh=mesh)
        network.restart_in_blocks()
    signal = torch.zeros(1, requires_grad=True)
    return Training(model, PacedUpdate(network, pace["update_s"]), signal, clock=network.clock)


def join() -> None:
    """Meet the other ranks that mpirun started, if it started any."""
    rank, size = (int(os.environ.get(f"OMPI_COMM_WORLD_{key}", alone)) for key, alone in (("RANK", 0), ("SIZE", 1)))
    if size == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore() if size == 1 else None, rank=rank, world_size=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("steps", type=int)
    parser.add_argument("--pace", type=Path)
    parser.add_argument("--fsdp", action="store_true")
    options = parser.parse_args()
    join()
    training = paced(options.pace, "fsdp" if options.fsdp else "ddp") if options.pace else real(options.model)
    for _ in range(options.steps):
        training.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
