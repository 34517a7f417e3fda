"""Exact attention by whichever kernel is fastest on this card."""

import functools
import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cache import Cache

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Query, key and value as (batch, tokens, width), and the number of heads."""

# cuDNN plans each new shape for some tenths of a second. Short keys never repay that, and leaving
# them out makes a new prompt length free.
_FEWEST_KEYS_FOR_CUDNN = 1024
_GAIN_NEEDED = 1.05

logger = logging.getLogger(__name__)


def torch_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    split = [tokens.unflatten(-1, (heads, -1)).transpose(1, 2) for tokens in (query, key, value)]
    return F.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)  # type: ignore[arg-type]


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch_attention(query, key, value, heads)


class FastestAttention:
    """Times cuDNN against `usual` once for each kind of shape, and remembers the winner on disk."""

    def __init__(self, usual: Attention, usual_name: str, cache: Cache) -> None:
        self._usual = usual
        self._usual_name = usual_name
        self._cache = cache
        self._winners: dict[tuple[int, int], Attention] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        if key.shape[1] < _FEWEST_KEYS_FOR_CUDNN or query.dtype == torch.float32:
            return self._usual(query, key, value, heads)
        kind = (query.shape[2] // heads, key.shape[1].bit_length())
        if kind not in self._winners:
            self._winners[kind] = self._choose(kind, query, key, value, heads)
        return self._winners[kind](query, key, value, heads)

    def _choose(self, kind: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, heads: int) -> Attention:
        machine = (torch.cuda.get_device_name(query.device), torch.__version__, torch.backends.cudnn.version())
        question = repr(("attention", self._usual_name, *machine, query.dtype, *kind))
        winner = self._cache.recall(question)
        if winner not in ("cudnn", "usual"):
            usual = _milliseconds(functools.partial(self._usual, query, key, value, heads))
            try:
                cudnn = _milliseconds(functools.partial(cudnn_attention, query, key, value, heads))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                logger.debug("cuDNN attention is not available: %s", error)
                cudnn = float("inf")
            winner = "cudnn" if cudnn * _GAIN_NEEDED < usual else "usual"
            self._cache.remember(question, winner)
        return cudnn_attention if winner == "cudnn" else self._usual


def _milliseconds(function: Callable[[], object], repeats: int = 5) -> float:
    """The GPU time of `function`. The GPU is kept waiting first, so that Python's time is left out."""
    function()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10_000_000)
    start.record()
    for _ in range(repeats):
        function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats
