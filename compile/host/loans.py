"""Borrows a model's weights from ComfyUI, with its LoRAs applied, and gives them back."""

import weakref
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ..layers import Layer
from .obstacle import Obstacle

DOES_NOT_FIT = "the model does not fit in free memory; a smaller size or closing other programs may help"


class Reshaped(Exception):
    """A patch has changed a weight's shape, so the twin is out of date."""


class Loans:
    """Layers with buffers of their own get a copy. The others point at the host's memory."""

    def __init__(self, pairs: Sequence[tuple[Any, Layer]], device: torch.device) -> None:
        self._pairs = pairs
        self._device = device
        self._parameter_tables = [host._parameters for host, _ in pairs]
        self._pinned: list[Any] = []
        self._lent: list[Layer] = []
        self._parameters: list[Any] | None = None
        self._copied_from: dict[Layer, weakref.ref[Tensor]] = {}
        self.addresses: list[Any] = []
        """Where the latest loans lie. A CUDA graph holds for as long as this stays the same."""

    def are_current(self) -> bool:
        """Whether weights are borrowed, and the host has replaced none of them since."""
        return self._parameters is not None and all(map(is_, self._parameters, self._host_parameters()))

    def paged_bytes(self) -> int:
        """The size of the weights that Dynamic VRAM brings to the GPU on demand."""
        return sum(layer.elements * _storage(host.weight).itemsize for host, layer in self._pairs if "_v" in vars(host))

    def forget_copies(self) -> None:
        """Call when the layers' own buffers are new."""
        self._copied_from.clear()

    def borrow(self) -> None:
        self.give_back()
        self.addresses = []
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for host, layer in self._pairs:
            weight, bias = host._parameters["weight"], host._parameters.get("bias")
            if weight.shape != layer.shape or (bias is not None) != layer.has_bias:
                raise Reshaped
            if weight.device != self._device:
                self._borrow_paged(host, layer)
            elif not layer.owned:
                self._lend(layer, weight.detach(), None if bias is None else bias.detach())
            elif weight.dtype == layer.dtype and weight.stride() == layer.stored_weight.stride():
                targets += [tensor for tensor in (layer.stored_weight, layer.stored_bias) if tensor is not None]
                sources += [tensor for tensor in (weight, bias) if tensor is not None]
            else:
                _copy(layer, weight, bias)
            if layer.owned and weight.device == self._device:
                self._copied_from.pop(layer, None)
        if targets:
            torch._foreach_copy_(targets, sources)
        self._parameters = list(self._host_parameters())

    def give_back(self) -> None:
        for layer in self._lent:
            layer.let_go()
        for host in self._pinned:
            comfy.ops.uncast_bias_weight(host, None, None, (None, self._device, None))
        self._lent, self._pinned, self._parameters = [], [], None

    def _host_parameters(self) -> Any:
        return chain.from_iterable(map(dict.values, self._parameter_tables))

    def _lend(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        layer.hold(weight, bias)
        self._lent.append(layer)
        self.addresses += (weight.data_ptr(), weight.dtype, weight.stride())
        if bias is not None:
            self.addresses += (bias.data_ptr(), bias.dtype)

    def _borrow_paged(self, host: Any, layer: Layer) -> None:
        state = vars(host)
        if "_v" not in state:
            raise Obstacle(DOES_NOT_FIT)
        if layer.owned and self._copy_is_current(state, layer):
            return
        storage = _storage(host.weight)
        weight, bias, loan = comfy.ops.cast_bias_weight(
            host,
            dtype=storage,
            device=self._device,
            bias_dtype=layer.dtype,
            offloadable=True,
            compute_dtype=layer.dtype,
        )
        stream, pinned_on, _ = loan
        # A loan that is not resident lies in scratch memory, which the next but one overwrites.
        resident = pinned_on is not None and "_v_weight" in state
        if resident:
            weight, bias = host._v_weight, host._v_bias
        if resident and not layer.owned:
            self._pinned.append(host)
            self._lend(layer, weight, bias)
            if stream is not None:
                stream.wait_stream(torch.cuda.current_stream(self._device))
            return
        try:
            if not layer.owned:
                raise Obstacle(DOES_NOT_FIT)
            _copy(layer, weight, bias)
            self._copied_from[layer] = weakref.ref(weight)
        finally:
            comfy.ops.uncast_bias_weight(host, weight, bias, loan)

    def _copy_is_current(self, state: dict[str, Any], layer: Layer) -> bool:
        """The host clears the signature when patches change, and makes a new view on each refill."""
        source = self._copied_from.get(layer)
        return source is not None and state.get("_v_signature") is not None and source() is state.get("_v_weight")


def _storage(weight: Tensor) -> torch.dtype:
    return getattr(weight, "_model_dtype", weight.dtype)


def _copy(layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
    layer.stored_weight.copy_(weight)
    if layer.stored_bias is not None and bias is not None:
        layer.stored_bias.copy_(bias)
