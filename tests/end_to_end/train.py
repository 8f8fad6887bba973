"""A small ordinary training script, with no knowledge of traincast. Under Open MPI it trains with DDP."""

import os
from pathlib import Path

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 30 * 30, 10))
if ranks := os.environ.get("OMPI_COMM_WORLD_SIZE"):
    rank, store = int(os.environ["OMPI_COMM_WORLD_RANK"]), Path("store").resolve().as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=int(ranks))
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.randn(1600, 3, 32, 32), torch.randint(10, (1600,)))
for images, labels in torch.utils.data.DataLoader(data, batch_size=16):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
