"""LoRAs that are loaded and not fused. Their strengths are tensors, so a new strength compiles and captures nothing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PLAIN_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Conv2d")


def is_plain_lora(module: Any) -> bool:
    """Whether it is a layer of peft's that adds nothing but low-rank products. DoRA, for one, does more."""
    if f"{type(module).__module__}.{type(module).__name__}" not in _PLAIN_LAYERS:
        return False
    drops = any(each.training and isinstance(each, nn.Dropout) for each in module.lora_dropout.values())
    is_other = getattr(module, "lora_variant", None) or any(getattr(module, "use_dora", {}).values())
    has_more = (
        any(each.bias is not None for each in module.lora_B.values()) or getattr(module.base_layer, "groups", 1) > 1
    )
    return not (drops or is_other or has_more or (module.merged and module.disable_adapters))


class Adapter:
    """One LoRA of one layer. It holds no name, so another LoRA of the same rank runs the same compiled code."""

    def __init__(self, layer: Any, name: str, device: torch.device) -> None:
        self.down, self.up = layer.lora_A[name], layer.lora_B[name]
        self.scale = torch.zeros((), dtype=torch.float32, device=device)
        self._layer, self._name, self._value = layer, name, 0.0

    def update(self, factor: float) -> None:
        """`factor` is the call's own scale for all LoRAs."""
        if (value := self._layer.scaling[self._name] * factor) != self._value:
            self.scale.fill_(value)
            self._value = value


def adapters_of(layer: Any, device: torch.device) -> list[Adapter]:
    """Those that a plain LoRA layer now adds to its base layer."""
    names = () if layer.merged or layer.disable_adapters else layer.active_adapters
    return [Adapter(layer, name, device) for name in names if name in layer.lora_A]


class LoraLinear(nn.Module):
    """For a transformer. As peft does, it adds each product to the result, since bf16 weights would round it away."""

    def __init__(self, base_layer: nn.Module, adapters: list[Adapter]) -> None:
        super().__init__()
        self.base_layer, self.adapters = base_layer, adapters

    @property
    def weight(self) -> object:
        return self.base_layer.weight

    def forward(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.base_layer(tokens)
        for each in self.adapters:
            narrow = F.linear(tokens, each.down.weight.to(tokens.dtype))
            result = result + F.linear(narrow, each.up.weight.to(tokens.dtype)) * each.scale
        return result


class WeightWithLoras:
    """For a UNet, whose kernels read the weights themselves. The sum is made at each use, so no copy is kept."""

    dtype = None

    def __init__(self, weight: Tensor, adapters: list[Adapter]) -> None:
        self._weight, self._adapters = weight, adapters

    def to(self, dtype: torch.dtype) -> Tensor:
        total = self._weight.to(dtype).flatten(1)
        for each in self._adapters:
            up, down = (layer.weight.to(dtype).flatten(1) for layer in (each.up, each.down))
            total = torch.addmm(total, up * each.scale, down)
        return total.view(self._weight.shape)
