"""What a script's saves do on fake tensors, whose checkpoints would be gigabytes of zeros.

Behind the wall a checkpoint is written empty, so that the script can go on to move or copy it. With no wall, none is
written, and the script may not delete older files.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from traincast_tracers.errors import say
from traincast_tracers.fake.older_files import OlderFiles
from traincast_tracers.fake.values import FakeTensors, NeedsValues
from traincast_tracers.inject import requested_fake
from traincast_tracers.patches import Patches

LARGE_FILE_BYTES = 2**26


class Recorded(BaseException):
    """Ends a FakeTracer's block at a checkpoint, once the recording is complete."""


class Saves:
    def __init__(self, fakes: FakeTensors, *, walled: bool, may_end: Callable[[], bool]) -> None:
        self._fakes, self._walled, self._may_end = fakes, walled, may_end

    def install(self, patches: Patches) -> None:
        patches.everywhere(torch, "save", self._save)
        patches.everywhere(torch.jit, "save", self._save_script)
        patches.around(torch.jit.RecursiveScriptModule, "save", self._save_script)
        with contextlib.suppress(ImportError):
            import safetensors.torch

            patches.everywhere(safetensors.torch, "save_file", self._save_safetensors)
        if self._walled:
            with contextlib.suppress(ImportError):
                import numpy

                patches.around(numpy.memmap, "__new__", _map_privately)
        elif not requested_fake():  # which has guarded them since Python started
            patches.keep(OlderFiles())

    def _skip(self, target: object) -> None:
        """Write no checkpoint. An open file or a buffer would be left empty, so that stops the script."""
        if self._may_end():
            raise Recorded
        if not isinstance(target, str | os.PathLike):
            raise NeedsValues("the script saves a checkpoint before its second step")
        say(f"note: {os.fsdecode(target)} was not written: the model is fake")

    def _save(self, original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        # A schedule's or a generator's state belongs to the checkpoint too, and a real run would resume from it.
        is_part = not self._walled and self._fakes.any_made and isinstance(f, str | os.PathLike)
        if not is_part and not self._holds_fakes(obj):
            original(obj, f, *args, **kwargs)
        elif self._walled:
            original({}, f, *args, **kwargs)
        else:
            self._skip(f)

    def _save_safetensors(self, original: Callable[..., None], tensors: Any, filename: Any, *a: Any, **k: Any) -> None:
        self._save(original, tensors, filename, *a, **k)

    def _save_script(self, original: Callable[..., None], m: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not self._walled:
            self._skip(f)
        elif isinstance(f, str | os.PathLike):
            Path(f).touch()

    def _holds_fakes(self, value: object) -> bool:
        found, fakes = [], self._fakes

        class Search(pickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                if isinstance(item, torch.Tensor):
                    found.append(fakes.is_fake(getattr(item, "_local_tensor", item)))
                elif isinstance(item, torch.TypedStorage | torch.UntypedStorage):  # pickle saves a tensor so
                    found.append(fakes.is_fake_storage(getattr(item, "_untyped_storage", item)))
                else:
                    return None
                return 0

        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # saving it will say so
            Search(io.BytesIO()).dump(value)
        return any(found)


def _map_privately(original: Callable[..., Any], kind: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """Map a large data set copy-on-write. NumPy opens it for writing by default, which would copy all of it."""
    options = dict(zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False)) | kwargs
    for_update = options.get("mode", "r+") in ("r+", "readwrite") and isinstance(filename, str | os.PathLike)
    if for_update and Path(filename).stat().st_size >= LARGE_FILE_BYTES:
        options["mode"] = "c"
    return original(kind, filename, **options)
