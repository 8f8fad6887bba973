"""The parts of a script that torch.compile would fuse, or that a CUDA graph would launch. Here they run eagerly."""

import functools
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from traincast_tracers.patches import ModuleHook, Patches

_GRAPH_MODES = ("reduce-overhead", "max-autotune")


class Region:
    """Tells whether the running operation, or the one whose gradient it computes, is inside wrapped code."""

    def __init__(self) -> None:
        self._depth = 0
        self._edges: list[int] = []  # autograd's node numbers as the code was entered and left, in turns

    def enter(self, *_: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self._edges.append(torch.autograd._get_sequence_nr())

    def leave(self, *_: object) -> None:
        if self._depth == 1:
            self._edges.append(torch.autograd._get_sequence_nr())
        self._depth = max(0, self._depth - 1)

    def holds(self, node_number: int | None) -> bool:
        return self._depth > 0 or (node_number is not None and bisect_right(self._edges, node_number) % 2 == 1)

    def wrap(self, code: Any) -> Any:
        if isinstance(code, Module):
            code.register_forward_pre_hook(ModuleHook(self.enter))
            code.register_forward_hook(ModuleHook(self.leave), always_call=True)
            return code

        @functools.wraps(code)
        def inside(*args: Any, **kwargs: Any) -> Any:
            self.enter()
            try:
                return code(*args, **kwargs)
            finally:
                self.leave()

        return inside


class Regions:
    def __init__(self) -> None:
        self.compiled, self.graphed = Region(), Region()
        self.may_capture = False  # the script has made a graph, or a stream to warm one up on

    def expect_capture(self) -> None:
        self.may_capture = True

    def install(self, patches: Patches) -> None:
        patches.put(torch, "compile", self._compile)
        patches.put(Module, "compile", self._compile)
        for owner in (torch.cuda, torch.cuda.graphs):
            patches.put(owner, "CUDAGraph", self._graph_class() if owner is torch.cuda else torch.cuda.CUDAGraph)
            patches.put(owner, "graph", _Capture)
            patches.put(owner, "graph_pool_handle", lambda: (0, 1))
            patches.put(owner, "make_graphed_callables", self._graphed)

    @property
    def _compile(self) -> Callable[..., Any]:
        def compile(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(compile, **options)
            if options.get("disable") or options.get("backend") not in (None, "inductor"):
                return model
            model = self.compiled.wrap(model)
            return self.graphed.wrap(model) if options.get("mode") in _GRAPH_MODES else model

        return compile

    def _graphed(self, callables: Any, *_: Any, **__: Any) -> Any:
        many = isinstance(callables, tuple)
        return tuple(map(self.graphed.wrap, callables)) if many else self.graphed.wrap(callables)

    def _graph_class(self) -> type:
        regions = self

        class CUDAGraph:
            """The recorder watches these methods, as it does a real graph's."""

            def __init__(self, *_: Any, **__: Any) -> None:
                regions.expect_capture()

            def capture_begin(self, *_: Any, **__: Any) -> None:
                regions.graphed.enter()

            def capture_end(self) -> None:
                regions.graphed.leave()

            def replay(self, *_: Any) -> None:
                pass

            reset = instantiate = pool = enable_debug_mode = register_generator_state = replay

        return CUDAGraph


class _Capture:
    def __init__(self, cuda_graph: Any, *_: Any, **__: Any) -> None:
        self._graph = cuda_graph

    def __enter__(self) -> None:
        self._graph.capture_begin()

    def __exit__(self, *_: object) -> None:
        self._graph.capture_end()
