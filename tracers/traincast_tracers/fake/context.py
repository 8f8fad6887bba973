"""The context manager, for a script that cannot run on fake tensors as a whole."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from traincast_tracers.errors import say
from traincast_tracers.inject import requested_fake
from traincast_tracers.output import check_fake_folder
from traincast_tracers.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


class FakeTracer:
    """Records a model's training step into the folder `output`, with no GPU and none of its memory.

        with FakeTracer("traces/mine") as tracer:
            tracer.record(build_model(), batch)

    Weights that are made inside the block are fake, and CUDA seems to be there. In place of `record`, the block may
    run two steps of a training loop; it ends at the first checkpoint after them, and none is written. There is no
    wall: the block's other output is real. Raises ValueError for a folder that cannot be used.
    """

    def __init__(self, output: "str | os.PathLike[str]", *, batch: int | None = None, name: str | None = None) -> None:
        self._settings = Settings(os.fspath(output), batch=batch, name=name, fake=True)
        if outer := requested_fake():  # only that command's output leaves its wall
            self._settings = dataclasses.replace(outer, stop=False, batch=outer.batch or batch, name=outer.name or name)
        check_fake_folder(Path(self._settings.output))

    def __enter__(self) -> "FakeTracer":
        from traincast_tracers.fake.session import Session
        from traincast_tracers.script import stand_down

        stand_down()
        self._session = Session(self._settings)
        self._session.start()
        return self

    def __exit__(self, kind: object, *_: object) -> bool:
        from traincast_tracers.fake.saving import Recorded

        self._session.close("the job failed" if kind else "the block ended")
        if kind is Recorded:
            say("the block was ended at its first checkpoint, since its tensors are fake")
        return kind is Recorded

    def record(
        self,
        model: "Module",
        batch: Any,
        *,
        loss: "Callable[[Any], Tensor] | None" = None,
        optimizer: "Callable[[list[Tensor]], Optimizer] | None" = None,
        autocast: Any = None,
    ) -> None:
        """Train `model` on `batch`: a tensor, a tuple of arguments, or a mapping of keyword arguments.

        `loss` takes the model's output; by default it is the output's own `loss`, or else the mean of its first tensor.
        `optimizer` takes the trainable parameters, and is AdamW by default. `autocast` is a dtype. A model with real
        weights is left as it is. Raises RuntimeError, naming the line, if the model's shapes depend on its weights.
        """
        import torch

        if any(each.is_meta for each in model.parameters()):
            model = copy.deepcopy(model).to_empty(device="cpu")
        elif not all(map(self._session.fakes.is_fake, model.parameters())):
            model = copy.deepcopy(model)
        update = (optimizer or torch.optim.AdamW)([each for each in model.train().parameters() if each.requires_grad])
        args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
        for _ in range(2):
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                value = (loss or own_loss)(model(*args, **(batch if isinstance(batch, Mapping) else {})))
            value.backward()
            update.step()
            update.zero_grad()


def own_loss(output: Any) -> "Tensor":
    from traincast_tracers.fake.values import tensors_in

    stated = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return next(each for each in tensors_in([stated, output]) if each.requires_grad).float().mean()
