"""Tuned operations as operators that a compiler cannot see into, so one compiled block serves whichever kernel wins.

They are registered by hand: `torch.library.custom_op` costs more Python for each call than an attention does.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

from ..cache.store import Cache
from ..utils.scoped import variable_set
from .attention import FastestAttention, flash_first_attention

HOST_CALLERS: set[Callable[..., Tensor]] = set()
"""Our operators that call a layer of the host's, in which another pack's code may run."""


def operator(name: str, schema: str, run: Callable[..., Tensor], empty: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`empty` makes a tensor with the shape, type and strides of `run`'s result."""
    # Quickstep may be imported twice, as a pack and as a package. Redefining an operator crashes its first user.
    while hasattr(torch.ops.quickstep, name):
        name += "_again"
    torch.library.define(f"quickstep::{name}", schema)
    torch.library.impl(f"quickstep::{name}", "default", torch._disable_dynamo(run))
    torch.library.register_fake(f"quickstep::{name}", empty)
    return getattr(torch.ops.quickstep, name).default


_cache: ContextVar[Cache] = ContextVar("cache")


def timings_in(cache: Cache) -> AbstractContextManager[None]:
    """An operator takes no object, so it is called inside this block."""
    return variable_set(_cache, cache)


def cache_for_timings() -> Cache:
    return _cache.get()


@functools.cache
def _attention(cache: Cache) -> FastestAttention:
    return FastestAttention(flash_first_attention, "flash", cache)


tuned_attention = operator(
    "attention",
    "(Tensor query, Tensor key, Tensor value, SymInt heads) -> Tensor",
    lambda *inputs: _attention(cache_for_timings())(*inputs).contiguous(),
    lambda query, *_: query.new_empty(query.shape),
)
