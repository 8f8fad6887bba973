"""The choices of a router whose scores are fake: its tokens take each expert in turn."""

from typing import Any

import torch
from torch import Tensor

CHOOSERS = ("topk", "max", "min", "argmax", "argmin", "sort", "argsort", "multinomial")
MAX_CHOICES = 2**22
# DeepSpeed replaces torch.empty and other factories while it builds a model; these stay as they are.
FACTORIES: Any = torch._C._VariableFunctions


def even_choices(name: str, given: dict[str, Any], scores: Tensor, places: Tensor) -> Tensor | None:
    """Return real indices for the fake `places` that an operation picks, or None if it picks none or too many."""
    dim = given.get("dim", None if name in ("argmax", "argmin") else -1)
    if places.is_floating_point() or dim is None or not 0 < places.numel() <= MAX_CHOICES:
        return None
    options = scores.shape[dim] if scores.dim() else 1
    picks = places.shape[dim] if places.dim() == scores.dim() > 0 else 1
    turns = FACTORIES.arange(places.numel() // picks)[:, None] * (picks if picks < options else 1)
    even: Tensor = (turns + FACTORIES.arange(picks)) % options
    return even.view(places.movedim(dim, -1).shape).movedim(-1, dim).contiguous() if picks > 1 else even.view_as(places)
