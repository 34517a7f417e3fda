"""fp8 weights on cards that multiply in fp8. The layer's input is rounded to fp8 too."""

import functools

import comfy.model_management as management
import comfy.ops
import torch
from torch import Tensor

from ....config.target import Target
from ...protocols import HostLayer
from .weight import (
    Borrow,
    Weight,
    borrow_quantised,
    has_a_known_layout,
    is_patched_on_each_call,
    quantised_matmul,
    shape_of,
)

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_TILE = 16


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device, dtype=torch.float32)


def _is_tiled(layer: HostLayer) -> bool:
    return all(size % _TILE == 0 for size in shape_of(layer))


class ScaledFp8(Weight):
    """With one scale for the weight, and perhaps one for the input."""

    tolerance = 0.08
    input_scale: Tensor | None

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__(layer, target)
        self.one = _one(target.device)

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        is_fp8 = quantised_matmul(layer) == "float8_e4m3fn" and has_a_known_layout(layer.weight)
        return is_fp8 and _is_tiled(layer) and layer.weight._params.scale.numel() == 1

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        weight, bias = borrow_quantised(layer, borrow)
        data, given = weight._qdata, getattr(layer, "input_scale", None)
        input_scale = None if given is None else given.to(data.device, torch.float32).reshape(())
        scale = weight._params.scale.reshape(())
        return {"data": data, "scale": scale, "bias": bias, "input_scale": input_scale}

    def multiply(self, tokens: Tensor) -> Tensor:
        rows, scale = tokens.reshape(-1, tokens.shape[-1]), self.input_scale
        rounded = (rows if scale is None else rows.float() / scale).clamp(-_LARGEST, _LARGEST).to(_FP8).contiguous()
        bias = None if self.bias is None else self.bias.to(tokens.dtype)
        is_fused = tokens.dtype != torch.float32  # cuBLAS adds no bias to an fp32 result.
        operands = (rounded, self.data.t(), self.one if scale is None else scale, self.scale)
        product = torch._scaled_mm(*operands, bias if is_fused else None, out_dtype=tokens.dtype)
        return (product if is_fused or bias is None else product + bias).view(*tokens.shape[:-1], self.out_features)


class FastFp8(ScaledFp8):
    """`fp8_e4m3fn_fast`, which has no scales."""

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        is_fp8 = type(layer) is comfy.ops.fp8_ops.Linear and layer.weight.dtype == _FP8
        return is_fp8 and _is_tiled(layer) and not is_patched_on_each_call(layer)

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__(layer, target)
        self.scale = self.one

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        lora_type = management.lora_compute_dtype(self.weight.device)
        data, bias = borrow(dtype=_FP8, compute_dtype=lora_type, want_requant=True)
        return {"data": data, "bias": bias, "input_scale": None}

    def multiply(self, tokens: Tensor) -> Tensor:
        if tokens.ndim not in (2, 3):
            bias = None if self.bias is None else self.bias.to(tokens.dtype)
            return torch.nn.functional.linear(tokens, self.data.to(tokens.dtype), bias)
        # The host clamps the caller's own tensor.
        return super().multiply(tokens.reshape(-1, tokens.shape[-1]).clamp_(-_LARGEST, _LARGEST).view(tokens.shape))
