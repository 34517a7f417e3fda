"""Borrows a model's large layers one at a time, as ComfyUI pages them, where they do not all fit."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ...modeling.layers import Layer
from ...runtime.call import Call, WeightBinder
from ...utils.outcome import StaleTwin
from .gguf import PackedWeight, is_packed, without_gguf_types


class _OnUse:
    """Stands for a weight or a bias in a `Layer`."""

    dtype = None

    def __init__(self, fetch: Callable[[torch.dtype], Any]) -> None:
        self.to = fetch


class StreamingBinder(WeightBinder):
    """A weight is valid until the next one is asked for, and blocks use each before that. Biases are kept."""

    why_no_graph = "the weights are loaded on each call"

    def __init__(self, pairs: Sequence[tuple[Any, Layer]], device: torch.device) -> None:
        self._pairs, self._device = pairs, device
        self._tables = [host._parameters for host, _ in pairs]
        self._loan: tuple[Any, Any] | None = None
        self._biases: dict[Layer, Tensor] = {}
        self._seen: tuple[Any, list[Any]] | None = None

    def bind(self, call: Call) -> set[Layer]:
        patcher, parameters = call.patcher, list(chain.from_iterable(map(dict.values, self._tables)))
        addresses = [each.data_ptr() for each in parameters if each is not None and each.device == self._device]
        version = (patcher.model.current_weight_patches_uuid, addresses)
        is_hooked = patcher.hook_patches or patcher.hook_backup
        if self._seen and not is_hooked and self._seen[0] == version and all(map(is_, self._seen[1], parameters)):
            return set()
        self.reset()
        for host, layer in self._pairs:
            self._lend(host, layer)
        self._seen = version, parameters
        return {layer for _, layer in self._pairs}

    def unbind(self) -> None:
        loan, self._loan = self._loan, None
        if loan is not None:
            comfy.ops.uncast_bias_weight(loan[0], *loan[1])

    def release_weights(self) -> None:
        """The host's parameters may be its only copies on the card."""
        self.reset()

    def reset(self) -> None:
        self.unbind()
        self._biases.clear()
        self._seen = None

    def _lend(self, host: Any, layer: Layer) -> None:
        if host.weight.shape != layer.shape or (getattr(host, "bias", None) is not None) != layer.has_bias:
            raise StaleTwin
        if not layer.owned:
            stand_ins: Any = _OnUse(partial(self._weight, host, layer)), _OnUse(partial(self._bias, host, layer))
            layer.bind(stand_ins[0], stand_ins[1] if layer.has_bias else None)
            return
        weight, bias = self._fetch(host, layer.dtype)
        layer.stored_weight.copy_(weight)
        if layer.stored_bias is not None:
            layer.stored_bias.copy_(bias)

    def _weight(self, host: Any, layer: Layer, dtype: torch.dtype) -> Any:
        weight, bias = self._fetch(host, dtype)
        if bias is not None and layer not in self._biases:
            self._biases[layer] = bias.clone()
        return weight

    def _bias(self, host: Any, layer: Layer, dtype: torch.dtype) -> Tensor:
        if layer not in self._biases:
            self._weight(host, layer, dtype)
        return self._biases[layer]

    def _fetch(self, host: Any, dtype: torch.dtype) -> Any:
        self.unbind()
        if is_packed(host.weight):
            bias = without_gguf_types(host.bias)
            return PackedWeight(host, self._device).to(dtype), None if bias is None else bias.to(self._device, dtype)
        types = {"dtype": dtype, "bias_dtype": dtype, "compute_dtype": dtype}
        self._loan = host, comfy.ops.cast_bias_weight(host, device=self._device, offloadable=True, **types)
        return without_gguf_types(self._loan[1][:2])
