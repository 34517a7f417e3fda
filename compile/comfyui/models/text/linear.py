"""A text encoder's linear layer, which multiplies by its weight as that is stored."""

from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.model_management import is_device_cpu
from torch import Tensor, nn

from ....modeling.layers import Layer
from ....ops.narrow_matmul import NarrowMatmul
from ...compat.dynamic_vram import is_paged
from ...int8 import hadamard_matrix
from ...weights.formats.weight import (
    borrowed,
    has_a_known_layout,
    is_ordinary,
    is_patched_on_each_call,
    quantised_matmul,
    storage_type,
)

_SCALED_FP8 = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")
_INT8 = "TensorWiseINT8Layout"
_DENSE = (Tensor, nn.Parameter)


def unpacks_its_weight(layer: Any) -> bool:
    """Whether the host's layer only casts or unpacks its weight to the input's type, and multiplies by that."""
    is_readable = is_ordinary(layer) and (type(layer.weight) in _DENSE or hasattr(layer.weight, "_qdata"))
    return is_readable and type(layer) is not comfy.ops.fp8_ops.Linear and quantised_matmul(layer) is None


def narrow_type(weight: Any) -> torch.dtype | None:
    """The type in which a weight can be multiplied without an fp32 copy, if there is one."""
    if type(weight) in _DENSE:
        return stored if (stored := storage_type(weight)).itemsize < 4 else None
    data: Tensor = weight._qdata
    return data.dtype if _is_scaled_bytes(weight) else None


def _is_scaled_bytes(weight: Any) -> bool:
    """Whether it is fp8 or int8 values, with one scale for all of them or for each output."""
    if weight._layout_cls == _INT8:
        return has_a_known_layout(weight) and weight._params.scale.shape[1:].numel() == 1
    return weight._layout_cls in _SCALED_FP8 and weight._params.scale.numel() == 1


class NarrowLinear(Layer):
    """Unless it has been lent its weight, it borrows that for each use, as the host's layer does."""

    def __init__(self, host: Any, matmul: NarrowMatmul, poll_cancel: Callable[[], None]) -> None:
        super().__init__(host.weight.shape, host.bias is not None, torch.float32)
        vars(self).update(_host=host)
        self._matmul, self._poll_cancel = matmul, poll_cancel

    def forward(self, tokens: Tensor) -> Tensor:
        self._poll_cancel()
        if self.stored_weight.ndim == 2:
            return self._multiply(tokens, self.stored_weight, self.stored_bias)
        host = vars(self)["_host"]
        # In these cases the host computes the weight, and would round it to the type that is asked for.
        is_computed = is_patched_on_each_call(host) or (is_device_cpu(tokens.device) and is_paged(host))
        with borrowed(host, tokens.device, self.dtype, as_stored=not is_computed) as (weight, bias):
            return self._multiply(tokens, weight, bias)

    def _multiply(self, tokens: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if type(weight) in _DENSE:
            product = self._matmul(tokens, weight)
        elif _is_scaled_bytes(weight):
            details = weight._params
            if getattr(details, "convrot", False):
                matrix = hadamard_matrix(details.convrot_groupsize, tokens.dtype, tokens.device)
                tokens = self._matmul.rotated(tokens, matrix)
            product = self._matmul(tokens, weight._qdata).mul_(details.scale.flatten())
        else:
            product = F.linear(tokens, weight.to(self.dtype).dequantize())
        return product if bias is None else product.add_(bias.to(self.dtype))
