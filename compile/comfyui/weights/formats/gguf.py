"""The weights of ComfyUI-GGUF, which are unpacked for each call."""

import torch.nn.functional as F
from torch import Tensor

from ....config.target import Target
from ...protocols import HostLayer
from ..gguf import PackedWeight, is_gguf_layer, is_packed, why_not_replayable
from .weight import Borrow, Weight, is_patched_on_each_call


class Gguf(Weight):
    """Its type and its LoRAs are read at run time, so one build serves a file that mixes types."""

    loads_itself = True

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__(layer, target)
        self.packed = PackedWeight(layer, target.device)

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        is_usual = is_gguf_layer(layer) and not is_packed(layer.bias)
        return is_usual and (is_packed(layer.weight) or not is_patched_on_each_call(layer))

    def is_replayable(self, layer: HostLayer) -> bool:
        return why_not_replayable(layer, self.weight.device) is None

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        data, bias = borrow(patched=False)
        self.packed.lies_in(data)
        return {"data": data, "bias": bias}

    def multiply(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.packed.to(tokens.dtype), None if self.bias is None else self.bias.to(tokens.dtype))
