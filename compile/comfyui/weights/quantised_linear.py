"""A quantised linear layer in a UNet's twin."""

from collections.abc import Callable, Mapping
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...modeling.copying import copy_module
from ...modeling.layers import Linear
from ..compat.dynamic_vram import is_bookkeeping
from ..protocols import HostLayer
from .formats.weight import BYTE_FORMATS, is_mixed_precision

CopyAndOriginal = tuple[Tensor, Tensor]


def is_quantised_to_bytes(layer: Any) -> bool:
    """Whether it is a linear layer of the host's in int8 or fp8. A whole model in 4 bits is too noisy to be checked."""
    if type(layer) is comfy.ops.fp8_ops.Linear:
        return bool(getattr(layer.weight, "dtype", None) == torch.float8_e4m3fn)
    return is_mixed_precision(layer) and getattr(layer, "quant_format", None) in BYTE_FORMATS


def stored_tensors(weight: Tensor) -> list[Tensor]:
    """A quantised tensor has its values and its scales in tensors of their own."""
    names, _ = getattr(weight, "__tensor_flatten__", lambda: ((), None))()
    return [getattr(weight, name) for name in names] or [weight]


class QuantisedLinear(Linear):
    """Runs the host's own `forward` over the bound weight, so nothing is loaded and a CUDA graph can replay the layer.

    A UNet's blocks are not fused into its linear layers, so the host's kernels are the fastest there.
    """

    is_dense = False
    on_the_host: Callable[[Tensor], Tensor] | None = None
    """Calls the host's own layer, which loads its weight. It is set while the weights do not all fit."""

    def __init__(self, host: Any, dtype: torch.dtype) -> None:
        super().__init__(host.weight.shape, host.bias is not None, dtype)
        copy = copy_module(host, lambda child: child)
        for name in [name for name in vars(copy) if is_bookkeeping(host, name)]:
            del vars(copy)[name]
        vars(copy).update(weight_function=[], bias_function=[], comfy_cast_weights=True)
        self._state = vars(copy)
        self._forward = copy.forward
        self._weight_scales: dict[str, Tensor] = {}

    def copies_of_input_scales(self, host: HostLayer, device: torch.device) -> list[CopyAndOriginal]:
        """The layer reads our copies of the host's other parameters, which the host moves on every load."""
        others = {name: each for name, each in host._parameters.items() if name not in ("weight", "bias")}
        scales = {name: each for name, each in others.items() if isinstance(each, nn.Parameter)}
        return self._copies(self._state, scales, device)

    def with_own_scales(self, weight: Any) -> tuple[Tensor, list[CopyAndOriginal]]:
        """`weight` over our copies of its scales, which the static loader moves on every load too."""
        if not hasattr(weight, "__tensor_flatten__"):
            return weight, []
        (values, *scales), details = weight.__tensor_flatten__()
        copies = self._copies(self._weight_scales, {name: getattr(weight, name) for name in scales}, weight.device)
        tensors = {values: getattr(weight, values), **self._weight_scales}
        return type(weight).__tensor_unflatten__(tensors, details, weight.shape, weight.stride()), copies

    @staticmethod
    def _copies(own: dict[str, Any], originals: Mapping[str, Tensor], device: torch.device) -> list[CopyAndOriginal]:
        for name, each in originals.items():
            if name not in own or (own[name].shape, own[name].dtype) != (each.shape, each.dtype):
                own[name] = torch.empty_like(each, device=device)
        return [(own[name], each) for name, each in originals.items()]

    def forward(self, tokens: Tensor) -> Tensor:
        if self.on_the_host is not None:
            return self.on_the_host(tokens)
        self._state.update(weight=self.stored_weight, bias=self.stored_bias)
        try:
            result: Tensor = self._forward(tokens)
            return result
        finally:
            self._state.update(weight=None, bias=None)
