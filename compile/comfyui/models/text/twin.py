"""A private copy of a T5 or a language model: the host's code, around our linear layers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ....modeling.copying import copy_module
from ....modeling.layers import Layer
from ....modeling.toolkit import Toolkit
from ....ops.narrow_matmul import NarrowMatmul
from ....utils.outcome import Unsupported
from ...weights.text_encoder import TextEncoderBinder
from .linear import NarrowLinear, narrow_type, unpacks_its_weight


def stored_types(stack: nn.Module) -> set[torch.dtype]:
    """Those of its narrow weights. Raises `Unsupported` unless most of its weights are narrow."""
    layers = list(_linear_layers(stack))
    if not all(map(unpacks_its_weight, layers)):
        raise Unsupported("the text encoder's format is left to ComfyUI; a 16-bit, fp8 or int8 file can be sped up")
    elements: Counter[torch.dtype | None] = Counter()
    for layer in layers:
        elements[narrow_type(layer.weight)] += layer.in_features * layer.out_features
    if 2 * elements[None] >= elements.total():
        raise Unsupported("the text encoder is left to ComfyUI, since most of its weights are not 16-bit, fp8 or int8")
    return {dtype for dtype in elements if dtype is not None}


def _linear_layers(stack: nn.Module) -> Iterator[Any]:
    """Those of its blocks. A language model's head is no part of encoding."""
    lists = (child for child in stack.children() if isinstance(child, nn.ModuleList))
    return (each for blocks in lists for each in blocks.modules() if hasattr(each, "in_features"))


class StackTwin:
    def __init__(self, stack: nn.Module, kit: Toolkit) -> None:
        target = kit.ops.target
        self.stored, self._notes = stored_types(stack), kit.notes
        self._matmul = NarrowMatmul(target.cache)
        ours: dict[Any, Layer] = {
            host: NarrowLinear(host, self._matmul, target.poll_cancel) for host in _linear_layers(stack)
        }
        self.binder = TextEncoderBinder(list(ours.items()), target.device)
        self._module = _copy(stack, ours)

    def forward(self, **inputs: Any) -> Any:
        self._notes.clear()
        try:
            result = self._module.forward(**inputs)
            if not self._matmul.has_gained:
                self._notes["no faster way to multiply was found, so ComfyUI's is kept"] = None
            return result
        finally:
            self._matmul.forget()


def _copy(module: nn.Module, ours: dict[Any, Layer]) -> nn.Module:
    """Embeddings load their own weights, and norms move theirs."""
    if hasattr(module, "comfy_cast_weights"):
        return ours.get(module, module)
    return copy_module(module, lambda child: _copy(child, ours), shares_weights=True)
