"""Exact attention by whichever kernel is fastest on this card."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..cache.store import Cache
from .kernels import reference
from .tuning import Autotuner, size_class

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Query, key and value as (batch, tokens, width), and the number of heads."""

# cuDNN plans each new shape for some tenths of a second. Short keys never repay that, and leaving
# them out makes a new prompt length free. A video has queries enough to repay it anyway.
_FEWEST_KEYS_FOR_CUDNN = 1024
_FEWEST_SCORES_FOR_CUDNN = 2**23
_TAKES_AN_ORDER = "set_priority" in inspect.signature(sdpa_kernel).parameters  # nexfort's torch 2.4 does not.


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Called by name, because selecting it with `sdpa_kernel` takes longer than launching it."""
    query, key, value = (each.view(*each.shape[:2], heads, -1).transpose(1, 2) for each in (query, key, value))
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, False)):
        raise RuntimeError("cuDNN has no attention for these inputs")
    return torch._scaled_dot_product_cudnn_attention(query, key, value, None, False)[0].transpose(1, 2).flatten(2)


def flash_first_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """On some cards torch would choose cuDNN for every shape, and plan each one."""
    with _usual_kernels():
        return reference.attention(query, key, value, heads)


def _usual_kernels() -> AbstractContextManager[object]:
    """Windows builds of torch have no flash attention. ComfyUI's next choice is cuDNN, so ours is too."""
    rest = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not _TAKES_AN_ORDER or cuda.is_flash_attention_available() or not cuda.cudnn_sdp_enabled():
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, *rest])
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *rest], set_priority=True)


def attention_kind(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Hashable:
    """Equal for the inputs that share one timing."""
    return query.shape[2] // heads, size_class(len(query) * query.shape[1]), size_class(key.shape[1])


class FastestAttention:
    """`usual`, or cuDNN for long keys, or `short` for short ones."""

    def __init__(self, usual: Attention, name: str, cache: Cache, short: Attention | None = None) -> None:
        self._usual, self._short = usual, short or usual
        self._long = Autotuner("attention", {name: usual, "cudnn": cudnn_attention}, cache)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        inputs = (query, key, value, heads)
        if query.dtype == torch.float32:
            return self._usual(*inputs)
        if key.shape[1] < _FEWEST_KEYS_FOR_CUDNN and query.shape[1] * key.shape[1] < _FEWEST_SCORES_FOR_CUDNN:
            return self._short(*inputs)
        # nexfort's torch 2.4 cannot be asked, and another pack may switch cuDNN's attention off.
        if not hasattr(cuda, "can_use_cudnn_attention") or not cuda.cudnn_sdp_enabled():
            return self._usual(*inputs)
        return self._long(attention_kind(*inputs), *inputs)
