"""Tuned operations as operators that Inductor cannot see into, so one compiled block serves whichever kernel wins.

They are registered by hand: `torch.library.custom_op` costs more Python for each call than an attention does.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.cache import Cache
from .attention import FastestAttention, flash_first_attention


def operator(name: str, schema: str, run: Callable[..., Tensor], empty: Callable[..., Tensor]) -> Any:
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
        self.attention = FastestAttention(flash_first_attention, "flash", cache)


_contests: ContextVar[_Contests] = ContextVar("contests")


@functools.cache
def _contests_in(root: Path) -> _Contests:
    return _Contests(Cache(root))


@contextmanager
def timings_in(cache: Cache) -> Iterator[None]:
    """An operator takes no object, so it is called inside this block."""
    before = _contests.set(_contests_in(cache.root))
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
