"""Scripts that use what only a GPU has. `python gpu_features.py FOLDER` records each on fake tensors.

`python gpu_features.py - STYLE` runs one as it is.
"""

import json
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional

TOKENS, WIDTH = 2048, 256


def train(model, make_loss=None, steps=3):
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(steps):
        x = torch.randn(TOKENS, WIDTH).cuda()
        (make_loss(x) if make_loss else model(x).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, bias=False))


class Mixture(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.router, self.experts, self.choose = nn.Linear(WIDTH, 8), nn.ModuleList(mlp() for _ in range(8)), choose

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        chosen, out = self.choose(scores), x * scores[:, :1]
        for number, expert in enumerate(self.experts):
            if not chosen[:, number].any():  # reads a value
                continue
            rows = chosen[:, number].nonzero()[:, 0]
            out = out.index_add(0, rows, expert(x[rows]))
        return out


def best_expert():
    train(Mixture(lambda scores: functional.one_hot(scores.max(-1).indices, 8)))


def two_experts():
    train(Mixture(lambda scores: torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1).bool()))


def threshold():
    train(Mixture(lambda scores: scores > 0.2))


def spare_weights():
    model = nn.ModuleDict({"used": mlp(), "spare": nn.Linear(10, 10)})
    train(model, lambda x: model["used"](x).mean())


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 8)], key=[])
@triton.jit
def row_squares(source, target, WIDTH: tl.constexpr):
    values = tl.load(source + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))
    tl.store(target + tl.program_id(0), tl.sum(values * values))


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        row_squares[(len(x),)](x, out := torch.empty(len(x), device=x.device), WIDTH=x.shape[1])
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient[:, None]


def triton_loss():
    model = mlp()
    train(model, lambda x: Squares.apply(model(x)).mean())


def _attend(attention):
    model = nn.Linear(WIDTH, 3 * WIDTH).bfloat16()
    train(model, lambda x: attention(*model(x.bfloat16()).view(TOKENS, 3, 4, 64).unbind(1)).mean())


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 256), None, None, TOKENS, TOKENS, device="cuda")
    _attend(lambda *qkv: torch.compile(flex_attention)(*(x.transpose(0, 1)[None] for x in qkv), block_mask=mask))


def flex_large():
    import traincast_tracers.fake.attention as attention

    most, attention.MAX_MASK_ELEMENTS = attention.MAX_MASK_ELEMENTS, 0
    flex()
    attention.MAX_MASK_ELEMENTS = most


def packed():
    from torch.nn.attention.varlen import varlen_attn

    edges = torch.tensor([0, 512, 2048], dtype=torch.int32, device="cuda")
    _attend(lambda *qkv: varlen_attn(*qkv, edges, edges, 1536, 1536, window_size=(-1, 0)))


def eager():
    train(mlp())


def whole_graph():
    model, x, graph = mlp().cuda(), torch.randn(TOKENS, WIDTH).cuda(), torch.cuda.CUDAGraph()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    with torch.cuda.graph(graph):
        step()
    graph.replay()


def graphed_passes():
    """Two passes a step come from a graph that is captured before the first update."""
    model, x, graph = mlp().cuda(), torch.randn(TOKENS, WIDTH).cuda(), torch.cuda.CUDAGraph()
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).mean().backward()
    with torch.cuda.graph(graph):
        model(x).mean().backward()
    for _ in range(3):
        graph.replay()
        graph.replay()
        optimizer.step()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 4 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def gated(compile_layers=False):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Gated() for _ in range(3)))
    for layer in model[1:] if compile_layers else ():
        layer.compile()
    train(model)


def compiled():
    gated(compile_layers=True)


def chunked_loss():
    body, head = nn.Sequential(*(Gated() for _ in range(3))), nn.Linear(WIDTH, 8192, bias=False)

    def loss(x):
        hidden = body(x)
        cut = hidden.detach().requires_grad_()
        for rows in cut.chunk(4):
            head(rows).log_softmax(-1).mean().backward()
        return (hidden * cut.grad).sum()

    train(nn.ModuleDict({"body": body, "head": head}), loss)


def card():
    properties = torch.cuda.get_device_properties(0)
    names = [name for name in dir(torch._C._CudaDeviceProperties) if not name.startswith("_")]
    print(json.dumps(vars(properties) | {name: getattr(properties, name) for name in names}, default=str))
    eager()


STYLES = (best_expert, two_experts, spare_weights, triton_loss, flex, flex_large, packed, eager, whole_graph)
STYLES += (graphed_passes, gated, compiled, chunked_loss)

if __name__ == "__main__" and sys.argv[1] == "-":
    globals()[sys.argv[2]]()
elif __name__ == "__main__":
    from traincast_tracers import FakeTracer

    for style in STYLES:
        with FakeTracer(Path(sys.argv[1], style.__name__)):
            style()
