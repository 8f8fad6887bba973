"""Tells a recorder of the job's backward passes and input, by wrapping the few torch functions that all jobs call."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import record_function
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from traincast_tracers.patches import uncompiled
from traincast_tracers.recorder import Recorder
from traincast_tracers.settings import Stage


class _Engine:
    """Stands in for autograd's engine, which Megatron's pipeline schedules call directly."""

    def __init__(self, engine: Any, backward: Callable[..., Any]) -> None:
        self._engine, self._backward = engine, backward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    @uncompiled
    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):  # torch.autograd.grad
            return self._engine.run_backward(tensors, *args, **kwargs)
        return self._backward(self._engine.run_backward, tensors, *args, **kwargs)


class Watch:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.in_backward = False
        self.thread = threading.get_ident()  # the one that trains; a prefetching thread's waits are not the step's
        self._in_loader = False

    def install(self) -> None:
        around = self.recorder.patches.around
        around(torch.autograd, "backward", self._backward, compilable=True)
        engine = _Engine(torch.autograd.Variable._execution_engine, self._backward)
        self.recorder.patches.put(torch.autograd.Variable, "_execution_engine", engine)
        around(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        around(fetch._MapDatasetFetcher, "fetch", self._fetch)
        around(fetch._IterableDatasetFetcher, "fetch", self._fetch)
        around(torch.autograd.profiler.profile, "_prepare_trace", self._prepare_profiler)
        around(torch.autograd.profiler.profile, "__exit__", self._release_profiler)
        for name, tell in (("capture_begin", self.begin_capture), ("replay", self.recorder.replay)):
            around(torch.cuda.CUDAGraph, name, partial(self._graph_call, tell))
        around(torch.cuda.CUDAGraph, "capture_end", partial(self._graph_call, self.recorder.end_capture))

    def _graph_call(self, tell: Any, original: Callable[..., Any], cuda_graph: Any, *args: Any, **kwargs: Any) -> Any:
        self.recorder.safely(tell, cuda_graph)
        return original(cuda_graph, *args, **kwargs)

    def begin_capture(self, cuda_graph: object) -> None:
        self.recorder.begin_capture(cuda_graph)

    def before_backward(self, outputs: list[object]) -> None:
        self.recorder.before_backward(outputs)

    def after_backward(self) -> None:
        self.recorder.after_backward()

    @uncompiled
    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:  # a reentrant checkpoint runs a pass inside the pass
            return original(tensors, *args, **kwargs)
        self.thread = threading.get_ident()
        self.recorder.safely(self.before_backward, list(tensors) if isinstance(tensors, list | tuple) else [tensors])
        self.in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self.in_backward = False
        self.recorder.safely(self.after_backward)
        return result

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        recorder = self.recorder
        if self._in_loader or not (recorder.listening and recorder.step) or threading.get_ident() != self.thread:
            return original(iterator)
        marks: list[Any] = []
        if recorder.stage is Stage.TIMED:
            recorder.safely(lambda: marks.append(recorder.stopwatch.mark()))
        start, self._in_loader = time.perf_counter(), True
        try:
            with record_function("traincast::input") if recorder.stage is Stage.PROFILED else contextlib.nullcontext():
                batch = original(iterator)
        finally:
            self._in_loader = False
        wait_s = time.perf_counter() - start
        for mark in marks:
            recorder.safely(recorder.stopwatch.waited_since, mark)
        recorder.safely(recorder.loaders.took, recorder.step, iterator, batch, wait_s)
        return batch

    def _fetch(self, original: Callable[..., Any], fetcher: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        batch = original(fetcher, *args, **kwargs)
        with contextlib.suppress(Exception):
            if worker := get_worker_info():
                self.recorder.loaders.made_in_worker(worker.id, fetcher.dataset, time.perf_counter() - start)
        return batch

    def _prepare_profiler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.recorder.profiling:  # the job's own comes first
            self.recorder.close("the job started a profiler of its own")
        result = original(*args, **kwargs)
        self.recorder.profiler_taken = True
        return result

    def _release_profiler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.recorder.profiler_taken = False
        return original(*args, **kwargs)
