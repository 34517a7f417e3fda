"""Tuned operations as operators that Inductor cannot see into, so one compiled block serves whichever kernel wins.

They are registered by hand: `torch.library.custom_op` costs more Python for each call than an attention does.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ..cache.store import Cache
from .attention import FastestAttention, flash_first_attention
from .kernels import reference
from .tuning import Autotuner, size_class


def operator(name: str, schema: str, run: Callable[..., Tensor], empty: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`empty` makes a tensor with the shape, type and strides of `run`'s result."""
    # Quickstep may be imported twice, as a pack and as a package. Redefining an operator crashes its first user.
    while hasattr(torch.ops.quickstep, name):
        name += "_again"
    torch.library.define(f"quickstep::{name}", schema)
    torch.library.impl(f"quickstep::{name}", "default", torch._disable_dynamo(run))
    torch.library.register_fake(f"quickstep::{name}", empty)
    return getattr(torch.ops.quickstep, name).default


class _Contests:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.attention = FastestAttention(flash_first_attention, "flash", cache)

    @functools.cached_property
    def _int8_tiles(self) -> Autotuner:
        from .kernels import int8_matmul as kernel

        tiles = {repr(tile): functools.partial(kernel.int8_matmul, tile=tile) for tile in kernel.TILES}
        return Autotuner("int8_matmul", tiles, self._cache)

    def int8_matmul(
        self, rows: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        inputs = (rows, row_scales, weight, scales, bias, dtype)
        if not rows.is_cuda:
            return reference.int8_matmul(*inputs)
        return self._int8_tiles((weight.shape, size_class(len(rows)), dtype), *inputs)


_contests: ContextVar[_Contests] = ContextVar("contests")
_contests_in = functools.cache(_Contests)


@contextmanager
def timings_in(cache: Cache) -> Iterator[None]:
    """An operator takes no object, so it is called inside this block."""
    before = _contests.set(_contests_in(cache))
    try:
        yield
    finally:
        _contests.reset(before)


tuned_attention = operator(
    "attention",
    "(Tensor query, Tensor key, Tensor value, SymInt heads) -> Tensor",
    lambda *inputs: _contests.get().attention(*inputs).contiguous(),
    lambda query, *_: query.new_empty(query.shape),
)
tuned_int8_matmul = operator(
    "int8_matmul",
    "(Tensor rows, Tensor row_scales, Tensor weight, Tensor scales, Tensor? bias, ScalarType dtype) -> Tensor",
    lambda *inputs: _contests.get().int8_matmul(*inputs),
    lambda rows, _, weight, scales, bias, dtype: rows.new_empty((rows.shape[0], weight.shape[0]), dtype=dtype),
)
