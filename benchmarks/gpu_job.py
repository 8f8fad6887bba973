"""One training job of `benchmarks.gpu`: `python -m benchmarks.gpu_job MODEL BATCH SIZE DEVICE FOLDER`.

On a real DEVICE it times plain steps, prints them and the peak of memory as JSON, and only then records a trace.
With DEVICE `fake` it records the same loop on fake tensors. SIZE is an image's side, or a sample's tokens.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from traincast_tracers import FakeTracer, Tracer

ROUNDS, STEPS_A_ROUND = 3, 5  # after a round to warm up
WIDTH, LAYERS, HEADS, VOCABULARY, POSITIONS, DROPOUT = 768, 12, 12, 50257, 1024, 0.1  # the smallest GPT-2


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(DROPOUT)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), self.drop
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=DROPOUT, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layers, self.norm = nn.Sequential(*(Layer() for _ in range(LAYERS))), nn.LayerNorm(WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return functional.linear(self.norm(self.layers(x)), self.words.weight).flatten(0, 1)


def training(name: str, batch: int, size: int, device: str) -> tuple[nn.Module, Callable[[], None]]:
    """Return the model and its step: GPT-2 under fp16 autocast with AdamW, or a classifier in fp32 with SGD."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if name == "gpt2":
        model: nn.Module = Gpt2().to(device)
        inputs = torch.randint(VOCABULARY, (batch, size), device=device)
        labels, optimizer = inputs.flatten(), torch.optim.AdamW(model.parameters(), lr=1e-5)
    else:
        from torchvision.models import get_model

        plain = {"aux_logits": False, "init_weights": False}
        model = (get_model("inception_v3", **plain) if name == "inception3" else get_model(name)).to(device)
        inputs, labels = torch.randn(batch, 3, size, size, device=device), torch.randint(1000, (batch,), device=device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> None:
        with torch.autocast(device, torch.float16, enabled=name == "gpt2"):
            loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def measure(step: Callable[[], None], device: str) -> dict[str, object]:
    """Return the median step, and on a GPU its name and the most that was allocated after cuDNN's trials."""
    on_gpu = device == "cuda"

    def round_s() -> float:
        count, start = STEPS_A_ROUND if on_gpu else 1, time.perf_counter()
        for _ in range(count):
            step()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    round_s()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return {
        "gpu": torch.cuda.get_device_name() if on_gpu else "cpu",
        "step_s": statistics.median(round_s() for _ in range(ROUNDS)),
        "memory_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
    }


def main(name: str, batch: str, size: str, device: str, folder: str) -> None:
    if device == "fake":
        with FakeTracer(folder):
            _, step = training(name, int(batch), int(size), "cuda")
            step()
            step()
        return
    model, step = training(name, int(batch), int(size), device)
    print(json.dumps(measure(step, device)), flush=True)
    with Tracer(folder, model, steps=3 if device == "cuda" else 1, warmup=2) as tracer:
        while not tracer.done:
            step()
            tracer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
