"""Lets Inductor's kernels be captured under cudaMallocAsync, the host's default allocator.

Their launcher asks the driver about each tensor, which fails for memory that was handed out during a capture. It takes
a bare address on trust. Only the code that Inductor has generated for us is changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def capturable() -> Iterator[None]:
    """Surrounds one build."""
    earlier = len(PyCodeCache.modules)
    yield
    for generated in map(vars, PyCodeCache.modules[earlier:]):
        if "call" in generated:
            kernels = [name for name, each in generated.items() if name.startswith("triton_") and hasattr(each, "run")]
            generated.update({name: _ByAddress(generated[name]) for name in kernels})
