"""Exact attention by whichever kernel is fastest on this card."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cache import Cache
from .kernels import reference
from .tuning import Fastest

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Query, key and value as (batch, tokens, width), and the number of heads."""

# cuDNN plans each new shape for some tenths of a second. Short keys never repay that, and leaving
# them out makes a new prompt length free.
_FEWEST_KEYS_FOR_CUDNN = 1024


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference.attention(query, key, value, heads)


def flash_first_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """On some cards torch would choose cuDNN for every shape, and plan each one."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return reference.attention(query, key, value, heads)


class FastestAttention:
    """`usual`, or cuDNN for long keys, or `short` for short ones."""

    def __init__(self, usual: Attention, name: str, cache: Cache, short: Attention | None = None) -> None:
        self._usual = usual
        self._long = Fastest("attention", {name: usual, "cudnn": cudnn_attention}, cache)
        self._short = Fastest("attention", {name: usual, "short": short} if short else {name: usual}, cache)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        if query.dtype == torch.float32:
            return self._usual(query, key, value, heads)
        choice = self._long if key.shape[1] >= _FEWEST_KEYS_FOR_CUDNN else self._short
        kind = (query.shape[2] // heads, (len(query) * query.shape[1]).bit_length(), key.shape[1].bit_length())
        return choice(kind, query, key, value, heads)
