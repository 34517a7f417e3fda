"""Weights in 16 or 32 bits."""

import torch.nn.functional as F
from torch import Tensor, nn

from ...protocols import HostLayer
from .weight import Borrow, Weight, is_ordinary, storage_type


class Dense(Weight):
    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        """Not fp8 storage: Triton cannot read it on most cards, and a whole block's casts at once cost memory."""
        is_plain = type(layer.weight) in (Tensor, nn.Parameter)
        return is_ordinary(layer) and is_plain and min(storage_type(layer.weight).itemsize, layer.weight.itemsize) > 1

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        stored = storage_type(layer.weight)
        weight, bias = borrow(dtype=stored)
        return {"weight": weight.to(stored), "bias": bias}

    def originals(self, layer: HostLayer) -> dict[str, Tensor | None]:
        return {"weight": layer.weight, "bias": layer.bias}

    def multiply(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight.to(tokens.dtype), None if self.bias is None else self.bias.to(tokens.dtype))
