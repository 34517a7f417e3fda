"""Borrows a model's large layers one at a time, as ComfyUI pages them, where they do not all fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.binder import Binding, WeightBinder, WeightRequest
from ...utils.outcome import StaleTwin
from ..compat.dynamic_vram import Cast, cast
from ..protocols import HostLayer
from .gguf import PackedWeight, is_packed, without_gguf_types
from .quantised_linear import QuantisedLinear
from .resident import Pairs


class _OnUse(NamedTuple):
    """Stands for a weight or a bias in a `Layer`."""

    fetch: Callable[[HostLayer, torch.dtype], Tensor]
    host: HostLayer
    dtype: None = None

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.fetch(self.host, dtype)


class StreamingBinder(WeightBinder):
    """A layer's weight and bias are valid until the next layer is loaded. Reading the weight loads both."""

    def __init__(self, pairs: Pairs, device: torch.device) -> None:
        self._pairs, self._device = pairs, device
        self._cast: Cast | None = None
        self._latest_bias: dict[HostLayer, Tensor] = {}
        self._is_first_call = True
        """Whether the next call is the first of a run. The first call fills the pages of the layers that do fit."""

    def bind(self, call: WeightRequest) -> Binding:
        self.reset()
        for host, layer in self._pairs:
            if host.weight.shape != layer.shape or (getattr(host, "bias", None) is not None) != layer.has_bias:
                raise StaleTwin
            if isinstance(layer, QuantisedLinear):
                layer.on_the_host = partial(self._call_the_host, host)
            elif layer.owned:
                layer.copy_from(*self._fetch(host, layer.dtype))
            else:
                layer.bind(_OnUse(self._weight, host), _OnUse(self._bias, host) if layer.has_bias else None)
        has_loaded, self._is_first_call = self._is_first_call, False
        layers = [layer for _, layer in self._pairs]
        return Binding(layers, why_no_graph="the weights are loaded on each call", has_loaded=has_loaded)

    def unbind(self) -> None:
        latest, self._cast, self._latest_bias = self._cast, None, {}
        if latest is not None:
            latest.release()

    def release_weights(self) -> None:
        self.reset()
        self._is_first_call = True

    def reset(self) -> None:
        self.unbind()
        for _, layer in self._pairs:
            if isinstance(layer, QuantisedLinear):
                layer.on_the_host = None

    def _call_the_host(self, host: Any, tokens: Tensor) -> Tensor:
        self.unbind()
        result: Tensor = host.forward(tokens)
        return result

    def _weight(self, host: HostLayer, dtype: torch.dtype) -> Tensor:
        weight, bias = self._fetch(host, dtype)
        self._latest_bias = {} if bias is None else {host: bias}
        return weight

    def _bias(self, host: HostLayer, dtype: torch.dtype) -> Tensor:
        if host not in self._latest_bias:
            self._weight(host, dtype)
        return self._latest_bias[host]

    def _fetch(self, host: HostLayer, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        self.unbind()
        if is_packed(host.weight):
            bias = without_gguf_types(host.bias)
            return PackedWeight(host, self._device).to(dtype), None if bias is None else bias.to(self._device, dtype)
        self._cast = cast(host, self._device, dtype=dtype, bias_dtype=dtype, compute_dtype=dtype)
        return without_gguf_types(self._cast.weight), without_gguf_types(self._cast.bias)
