"""Replaces attributes for a while, out of torch.compile's sight."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

_INHERITED = object()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a wrapper, while it still compiles what the wrapper calls."""
    return torch._disable_dynamo(function, recursive=False)


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._handles: list[Any] = []

    def keep(self, handle: Any) -> None:
        """Have a hook removed along with the patches."""
        self._handles.append(handle)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any], *, compilable: bool = False) -> None:
        """Turn `owner.name(...)` into `wrapper(original, ...)`; `compilable` if compiled code calls it."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self._applied else original(*args, **kwargs)

        self.put(owner, name, uncompiled(patched) if compilable else patched)

    def everywhere(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Do as `around`, also in the modules that have already imported the function, or an earlier patch of it."""
        original = getattr(owner, name)
        for module in list(sys.modules.values()):
            for alias, value in list(getattr(module, "__dict__", {}).items()):
                if type(value) is FunctionType and original in (value, vars(value).get("__wrapped__")):
                    self.around(module, alias, wrapper)

    def put(self, owner: Any, name: str, value: Any) -> None:
        self._applied.append((owner, name, vars(owner).get(name, _INHERITED), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        """Where the job has since wrapped a patch in its own, both stay, and ours passes calls through."""
        while self._handles:
            self._handles.pop().remove()
        while self._applied:
            owner, name, original, value = self._applied.pop()
            if vars(owner).get(name) is value and original is _INHERITED:
                delattr(owner, name)
            elif vars(owner).get(name) is value:
                setattr(owner, name, original)


class ModuleHook:
    """A module's hook that compiled code skips, and that a copied or pickled model holds only as a call of nothing."""

    def __init__(self, action: Callable[..., None], *first: Any) -> None:
        self._action, self._first = action, first

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._action(*self._first, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")
