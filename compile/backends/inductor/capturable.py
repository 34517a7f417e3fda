"""Lets Inductor's kernels be captured under cudaMallocAsync, the host's default allocator.

Their launcher asks the driver about each tensor, which fails for memory that was handed out during a capture. It takes
a bare address on trust. Only the code that Inductor has generated for us is changed.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch._inductor.codecache import PyCodeCache


class _ByAddress:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def run(self, *arguments: Any, **named: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            arguments = tuple(each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments)
        return self._kernel.run(*arguments, **named)


class _WatchedModules(list[ModuleType]):
    """Takes the place of Inductor's list of loaded modules, which all threads share, and notes this thread's."""

    def __init__(self, shared: list[ModuleType]) -> None:
        super().__init__(shared)
        self._shared, self._thread = shared, threading.get_ident()
        self.own: list[ModuleType] = []

    def append(self, module: ModuleType) -> None:
        super().append(module)
        self._shared.append(module)
        if threading.get_ident() == self._thread:
            self.own.append(module)


@contextmanager
def capturable() -> Iterator[None]:
    """Surrounds one build. Dynamo's lock keeps two builds from overlapping."""
    shared = PyCodeCache.modules
    PyCodeCache.modules = watched = _WatchedModules(shared)
    try:
        yield
    finally:
        PyCodeCache.modules = shared
    for generated in map(vars, watched.own):
        if "call" in generated:
            kernels = [name for name, each in generated.items() if name.startswith("triton_") and hasattr(each, "run")]
            generated.update({name: _ByAddress(generated[name]) for name in kernels})
