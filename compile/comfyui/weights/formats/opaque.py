"""Any other format, and any call with keywords: the host's own layer, as one operation in a compiled block."""

import ast
import functools
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....config.target import Target
from ....ops.operators import HOST_CALLERS, operator
from ....utils.outcome import StaleTwin
from ....utils.scoped import attributes
from ...protocols import HostLayer
from .fp8 import ScaledFp8
from .weight import Borrow, Weight, is_patched_on_each_call, quantised_matmul

_FOUR_BITS = ("nvfp4", "convrot_w4a4")


def _call(tokens: Tensor, handle: Any, width: int, tensors: list[Tensor], keywords: str) -> Tensor:
    """An operator takes no dict, so `keywords` is the text of the names of `tensors` and of the plain keywords."""
    names, plain = _parsed(keywords)
    values = (each.module() if hasattr(each, "module") else each for each in tensors)
    result: Tensor = handle.layer.forward(tokens, **dict(zip(names, values, strict=True)), **dict(plain))
    return result.to(tokens.dtype).contiguous()


_parsed = functools.lru_cache(maxsize=64)(ast.literal_eval)
_call_layer = operator(
    "host_layer",
    "(Tensor tokens, Tensor handle, int width, Tensor[] tensors, str keywords) -> Tensor",
    _call,
    lambda tokens, _, width, *__: tokens.new_empty((*tokens.shape[:-1], width)),
)
HOST_CALLERS.add(_call_layer)


def _multiply_unpacked(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(tokens, (weight.dequantize() if hasattr(weight, "_qdata") else weight).to(tokens.dtype), bias)


def allow_as_keyword(module: nn.Module, target: Target) -> None:
    """Lets a block hand a twin's `module`, such as a norm, to an opaque layer. A tensor carries it there."""
    handle = vars(module)["quickstep_handle"] = torch.empty(1, dtype=target.dtype, device=target.device)
    vars(handle)["module"] = weakref.ref(module)


class Opaque(Weight):
    loads_itself = True

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__(layer, target)
        # An operator takes no object. As a tensor's attribute the layer is an input, so blocks share their build.
        self.handle = self.weight.new_empty(1)
        vars(self.handle)["layer"] = layer
        self._is_patched = is_patched_on_each_call(layer)
        rounds_to = quantised_matmul(layer)
        self.rounds_coarsely = rounds_to in _FOUR_BITS
        """A right block may then be 13% off. So for a check the host's layer is told not to round its input."""
        if not self.rounds_coarsely and (rounds_to or hasattr(layer, "scale_input")):
            self.tolerance = ScaledFp8.tolerance

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        return True

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        if is_patched_on_each_call(layer) != self._is_patched:
            raise StaleTwin
        return {}

    def without_coarse_rounding(self) -> AbstractContextManager[None]:
        if not self.rounds_coarsely:
            return nullcontext()
        return attributes(vars(self.handle)["layer"], _full_precision_mm=True, _forward=_multiply_unpacked)

    def forward(self, tokens: Tensor, **keywords: object) -> Tensor:
        values = {name: getattr(each, "quickstep_handle", each) for name, each in keywords.items()}
        tensors = {name: each for name, each in values.items() if isinstance(each, Tensor)}
        plain = tuple((name, each) for name, each in keywords.items() if name not in tensors)
        text = f"{(tuple(tensors), plain)}"
        result: Tensor = _call_layer(tokens, self.handle, self.out_features, list(tensors.values()), text)
        return result
