"""A private copy of a diffusers model that reads the original's weights where they lie.

diffusers fuses a LoRA by writing into the weights, and leaves no trace of it. So a twin keeps no
copy of a weight, packed or otherwise, that could go stale.
"""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core.outcome import Obstacle
from ..core.replaced import replacement
from ..model.layers import Conv, GroupNorm, Layer, LayerNorm, Linear
from ..model.toolkit import Toolkit

_CONTAINERS = (dict, OrderedDict, list, set)
_LORA_REMEDY = "a LoRA is not fused; call fuse_lora() for full speed"


class Snapshot:
    """The attributes of every module: its children, hooks, processors, adapters, settings and weights' types."""

    def __init__(self, root: nn.Module) -> None:
        self._states = [vars(module) for module in root.modules()]
        self._then = [
            {name: copy.copy(value) if type(value) in _CONTAINERS else value for name, value in state.items()}
            for state in self._states
        ]
        self._weights = list(root.parameters())
        self._dtypes = [weight.dtype for weight in self._weights]

    def is_current(self) -> bool:
        try:
            return self._states == self._then and self._dtypes == [weight.dtype for weight in self._weights]
        except (RuntimeError, ValueError):  # A tensor or an array was replaced.
            return False


class Twin:
    """With `plain_layers`, ours stand in for torch's. Otherwise all modules keep their classes."""

    def __init__(self, root: nn.Module, kit: Toolkit, plain_layers: bool) -> None:
        self._root, self._kit, self._plain_layers = root, kit, plain_layers
        self.pairs: list[tuple[Any, Layer]] = []
        self.module: Any = self._copy(root)
        self._tensors = [*root.parameters(), *root.buffers()]
        self._addresses: list[int] = []

    def lend_weights(self) -> bool:
        """Returns whether they have moved since the last call."""
        if self._addresses == [tensor.data_ptr() for tensor in self._tensors]:
            return False
        if any(tensor.device != self._kit.buffers.device for tensor in self._tensors):
            raise Obstacle("the model is not all on the device of its input")
        for source, layer in self.pairs:
            if isinstance(layer, Conv) and self._kit.channels_last:
                with torch.inference_mode(source.weight.is_inference()):
                    source.weight.data = source.weight.data.contiguous(memory_format=torch.channels_last)
            layer.hold(source.weight, source.bias)
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        return True

    def _copy(self, module: Any) -> nn.Module:
        kind, is_root = type(module), module is self._root
        hooked = module._forward_hooks or module._forward_pre_hooks
        if not is_root and (hooked or replacement(vars(module), kind, "forward")):
            raise Obstacle("a layer has a hook or a replaced forward, as for offloading or caching")
        if not kind.__module__.startswith(("diffusers.", "torch.nn.", "peft.")):
            raise Obstacle(f"the model has a layer that cannot be sped up ({kind.__qualname__})")
        if module.training and isinstance(module, nn.Dropout) and module.p > 0:
            raise Obstacle("the model is in training mode")
        if self._plain_layers and hasattr(module, "base_layer"):
            if not module.merged or module.disable_adapters:
                raise Obstacle(_LORA_REMEDY)
            return self._copy(module.base_layer)
        if self._plain_layers and (module._parameters or module._buffers):
            self.pairs.append((module, self._stand_in(module)))
            return self.pairs[-1][1]
        twin: nn.Module = object.__new__(kind)
        children = {name: child if child is None else self._copy(child) for name, child in module._modules.items()}
        vars(twin).update(vars(module), _modules=children)
        vars(twin).pop("forward", None)
        return twin

    def _stand_in(self, source: Any) -> Layer:
        kind, dtype, has_bias = type(source), self._kit.buffers.dtype, getattr(source, "bias", None) is not None
        if type(getattr(source, "weight", None)) is nn.Parameter:
            shape = source.weight.shape
            if source.weight.dtype != dtype:
                raise Obstacle(f"the model has {source.weight.dtype} weights and a {dtype} input; give it all one type")
            if kind is nn.Linear:
                return Linear(shape, has_bias, dtype)
            if kind is nn.GroupNorm and has_bias:
                return GroupNorm(shape, dtype, source.eps, source.num_groups)
            if kind is nn.LayerNorm and has_bias:
                return LayerNorm(shape, dtype, source.eps)
            zero_padded = kind is nn.Conv2d and source.padding_mode == "zeros"
            if zero_padded and not replacement(vars(source), kind, "_conv_forward"):
                conv = Conv(shape, has_bias, dtype, source)
                vars(conv)["forward"] = partial(self._kit.convolve, conv)
                return conv
        raise Obstacle(f"the model has a quantised or unusual layer ({kind.__qualname__})")
