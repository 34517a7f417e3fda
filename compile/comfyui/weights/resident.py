"""Borrows a model's weights from ComfyUI, with its LoRAs applied, and gives them back."""

import weakref
from collections.abc import Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...modeling.layers import Layer
from ...runtime.call import Call, WeightBinder
from ...utils.outcome import DoesNotFit, PageFaultRefused, StaleTwin, Unsupported
from ..compat.dynamic_vram import Pages
from .formats.weight import borrowed, is_patched_on_each_call, storage_type
from .gguf import PackedWeight, is_packed, why_not_replayable, without_gguf_types


class ResidentBinder(WeightBinder):
    """Layers with buffers of their own get a copy. The others point at the host's memory.

    Weights that Dynamic VRAM pages are views, which hold no memory. They are kept from run to run,
    and are valid between `bind` and `unbind`.
    """

    def __init__(self, pairs: Sequence[tuple[Any, Layer]], device: torch.device, why_no_graph: str | None) -> None:
        self._lasting_obstacle = why_no_graph
        self._pairs = pairs
        self._device = device
        self._states = [vars(host) for host, _ in pairs]
        self._parameter_tables = [host._parameters for host, _ in pairs]
        self._parameters: list[Any] | None = None
        self._on_device: list[Tensor] = []
        self._pointers: list[int] = []
        self._allocations: list[Any] = []
        self._pages: Pages | None = None
        self._lent_outright: set[Layer] = set()
        self._sources: dict[Layer, weakref.ref[Tensor]] = {}
        """The host's view of a paged weight that each layer was last given."""
        self._addresses: dict[Layer, tuple[Any, ...]] = {}
        self._loaded: Any = None
        self._paged_bytes: int | None = None

    def spare_bytes(self, call: Call) -> float:
        if self._paged_bytes is None:
            paged = [(host, layer) for host, layer in self._pairs if "_v" in vars(host)]
            self._paged_bytes = sum(layer.elements * storage_type(host.weight).itemsize for host, layer in paged)
        return _spare_bytes(call.patcher, self._paged_bytes, self._device)

    def bind(self, call: Call) -> set[Layer]:
        patcher = call.patcher
        loaded = (patcher.model.current_weight_patches_uuid, patcher.model.model_loaded_weight_memory)
        # Hooks rewrite weights in place, even between the two halves of a step, and leave no trace.
        hooked = bool(patcher.hook_patches or patcher.hook_backup)
        if hooked or loaded != self._loaded or self._host_replaced_some():
            self._loaded, self.version = loaded, None if hooked else loaded[0]
            self._parameters = None
            self._find_pages()
        if self._pages is not None and not self._pages.pin():
            self._parameters = None
            self._sources = {layer: source for layer, source in self._sources.items() if layer.owned}
        if self._parameters is not None:
            return set()
        changed = self._borrow()
        unpacked = (host for host, layer in self._pairs if isinstance(layer.stored_weight, PackedWeight))
        obstacles = (why_not_replayable(host, self._device) for host in unpacked)
        self.why_no_graph = self._lasting_obstacle or next(filter(None, obstacles), None)
        # In older hosts a pin is a flag, which returning a single layer has cleared.
        if changed and self._pages is not None and not self._pages.pin():
            self.reset()
            raise PageFaultRefused
        self._parameters = list(self._host_parameters())
        self._on_device = [
            each for each in self._parameters if isinstance(each, Tensor) and each.device == self._device
        ]
        self._pointers = list(map(Tensor.data_ptr, self._on_device))
        return changed

    def unbind(self) -> None:
        if self._pages is not None:
            self._pages.unpin()

    def prioritize(self) -> None:
        if self._pages is not None:
            self._pages.prioritize()

    def release_weights(self) -> None:
        self.unbind()
        for layer in self._lent_outright:
            layer.unbind()
        if self._lent_outright or self._pages is None:
            self._lent_outright, self._parameters, self._on_device = set(), None, []

    def reset(self) -> None:
        self.release_weights()
        self._sources.clear()
        self._parameters, self._on_device = None, []

    def _host_replaced_some(self) -> bool:
        """Other packs also assign to a parameter's `data`, which changes only its address."""
        if self._parameters is None or not all(map(is_, self._parameters, self._host_parameters())):
            return True
        return list(map(Tensor.data_ptr, self._on_device)) != self._pointers

    def _host_parameters(self) -> Any:
        """The host replaces one of these objects whenever it loads, patches or refills a weight."""
        signatures = map(dict.get, self._states, repeat("_v_signature"))
        return chain(chain.from_iterable(map(dict.values, self._parameter_tables)), signatures)

    def _find_pages(self) -> None:
        allocations = list(filter(None, map(dict.get, self._states, repeat("_v"))))
        if allocations != self._allocations:
            self.unbind()
            self._pages = Pages(allocations) if allocations and not management.is_device_cpu(self._device) else None
            self._allocations = allocations

    def _borrow(self) -> set[Layer]:
        changed: set[Layer] = set()
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for (host, layer), state in zip(self._pairs, self._states, strict=True):
            if is_patched_on_each_call(host):
                raise DoesNotFit
            if self._is_current(state, layer):
                continue
            changed.add(layer)
            self._sources.pop(layer, None)
            weight, bias = without_gguf_types((state["_parameters"]["weight"], state["_parameters"].get("bias")))
            if weight.shape != layer.shape or (bias is not None) != layer.has_bias:
                raise StaleTwin
            if weight.device != self._device:
                self._borrow_paged(host, layer)
            elif is_packed(weight) or is_packed(bias):
                self._borrow_packed(host, layer, bias)
            elif not layer.owned:
                self._lend(layer, weight.detach(), None if bias is None else bias.detach())
                self._lent_outright.add(layer)
            elif weight.dtype == layer.dtype and weight.stride() == layer.stored_weight.stride():
                targets += [tensor for tensor in (layer.stored_weight, layer.stored_bias) if tensor is not None]
                sources += [tensor for tensor in (weight, bias) if tensor is not None]
            else:
                _copy(layer, weight, bias)
        if targets:
            torch._foreach_copy_(targets, sources)
        return changed

    def _is_current(self, state: dict[str, Any], layer: Layer) -> bool:
        """The host clears the signature when patches change, and makes a new view on each refill."""
        source = self._sources.get(layer)
        if source is None or "_v" not in state or state.get("_v_signature") is None:
            return False
        return source() is state["_v_weight"]

    def _borrow_packed(self, host: Any, layer: Layer, bias: Tensor | None) -> None:
        if is_packed(bias):
            raise Unsupported("the model has quantised biases")
        packed: Any = PackedWeight(host, self._device)
        if layer.owned:
            _copy(layer, packed.to(layer.dtype), bias)
        else:
            self._lend(layer, host.weight, bias)
            layer.bind(packed, bias)
            self._lent_outright.add(layer)

    def _lend(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        layer.bind(weight, bias)
        address = (
            weight.data_ptr(),
            weight.dtype,
            weight.stride(),
            None if bias is None else (bias.data_ptr(), bias.dtype),
        )
        self.moved |= self._addresses.get(layer) != address
        self._addresses[layer] = address

    def _borrow_paged(self, host: Any, layer: Layer) -> None:
        if "_v" not in vars(host):
            raise DoesNotFit
        with borrowed(host, self._device, layer.dtype):
            # A loan that is not resident lies in scratch memory, which the next but one overwrites.
            if vars(host).get("_v_signature") is None or "_v_weight" not in vars(host):
                raise PageFaultRefused
            (_copy if layer.owned else self._lend)(layer, host._v_weight, host._v_bias)
            self._sources[layer] = weakref.ref(host._v_weight)


def _copy(layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
    layer.stored_weight.copy_(weight)
    if layer.stored_bias is not None and bias is not None:
        layer.stored_bias.copy_(bias)


def _spare_bytes(patcher: Any, paged_bytes: int, device: torch.device) -> float:
    """The memory left once this model and its companions in the job have all their weights loaded."""
    companions = [other for other in management.loaded_models(only_currently_used=True) if other is not None]
    needed = [patcher, *companions]
    idle = sum(
        other.loaded_size()
        for other in management.loaded_models()
        if other is not None and other.is_dynamic() and other.load_device == device
        if not any(other.model is each.model for each in needed)
    )
    missing = max(0, paged_bytes - patcher.loaded_size()) + sum(
        max(0, other.model_size() - other.loaded_size())
        for other in companions
        if other.is_dynamic() and other.load_device == device and other.model is not patcher.model
    )
    return float(management.get_free_memory(device) + idle - missing - management.extra_reserved_memory())
