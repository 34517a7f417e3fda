"""Attention as an operator that Inductor cannot see into, so one compiled block serves whichever kernel wins.

It is registered by hand: `torch.library.custom_op` costs more Python for each call than the attention does.
"""

import torch
from torch import Tensor

from ..core.cache import Cache
from .attention import Attention, FastestAttention, flash_first_attention

_fastest: Attention = flash_first_attention


def keep_timings_in(cache: Cache) -> None:
    """An operator takes no object, so the first cache serves the whole process."""
    global _fastest
    if _fastest is flash_first_attention:
        _fastest = FastestAttention(flash_first_attention, "flash", cache)


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    return _fastest(query, key, value, heads).contiguous()


def _register(name: str) -> Attention:
    # Quickstep may be imported twice, as a pack and as a package. Redefining an operator crashes its first user.
    while hasattr(torch.ops.quickstep, name):
        name += "_again"
    torch.library.define(f"quickstep::{name}", "(Tensor query, Tensor key, Tensor value, SymInt heads) -> Tensor")
    torch.library.impl(f"quickstep::{name}", "default", torch._disable_dynamo(_attend))
    torch.library.register_fake(f"quickstep::{name}", lambda query, *_: query.new_empty(query.shape))
    operator: Attention = getattr(torch.ops.quickstep, name).default
    return operator


tuned_attention = _register("attention")
