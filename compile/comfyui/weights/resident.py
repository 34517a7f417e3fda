"""Binds all of a model's weights at once, with its LoRAs applied."""

import weakref
from collections.abc import Sequence

import comfy.model_management as management
import torch
from torch import Tensor

from ...modeling.layers import Layer
from ...runtime.binder import Binding, WeightBinder, WeightRequest
from ...utils.outcome import DoesNotFit, PageFaultRefused, StaleTwin, Unsupported
from ..compat.dynamic_vram import Pages, is_paged, paged_views
from ..protocols import HostLayer, Patcher
from .fingerprint import HostFingerprint, load_version, patcher_of, values_version
from .formats.weight import borrowed, is_patched_on_each_call, storage_type
from .gguf import PackedWeight, is_packed, why_not_replayable, without_gguf_types
from .quantised_linear import QuantisedLinear, stored_tensors

Pairs = Sequence[tuple[HostLayer, Layer]]
"""Each of the host's layers, with the one that stands in for it."""


class Copies:
    """Our copies of tensors that other code can write to, which leaves no trace. So they are made for each call."""

    def __init__(self) -> None:
        self._alike: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        self._others: list[tuple[Tensor, Tensor]] = []

    def add(self, copy: Tensor, original: Tensor) -> None:
        if copy.stride() != original.stride():
            self._others.append((copy, original))
            return
        copies, originals = self._alike.setdefault((copy.dtype, original.dtype), ([], []))
        copies.append(copy)
        originals.append(original)

    def make(self) -> None:
        for copies, originals in self._alike.values():
            torch._foreach_copy_(copies, originals)
        for copy, original in self._others:
            copy.copy_(original)


class ResidentBinder(WeightBinder):
    """Layers with buffers of their own get a copy. The others point at the host's memory.

    Weights that Dynamic VRAM pages are views, which hold no memory. They are kept from run to run.
    """

    def __init__(self, pairs: Pairs, device: torch.device, why_no_graph: str | None = None) -> None:
        self._pairs, self._device, self._why_never_a_graph = pairs, device, why_no_graph
        self._fingerprint = HostFingerprint([host for host, _ in pairs])
        self._pages: Pages | None = None
        self._copies = Copies()
        self._binding = Binding()
        """For the calls that find nothing changed."""
        self._unpaged: set[Layer] = set()
        """The layers that keep the host's memory alive."""
        self._sources: dict[Layer, weakref.ref[Tensor]] = {}
        """The host's view of a paged weight that each layer was last given."""
        self._addresses: dict[Layer, tuple[object, ...]] = {}
        self._address_epoch = 0

    def spare_bytes(self, call: WeightRequest) -> float:
        pairs = ((stored_tensors(host.weight)[0], layer) for host, layer in self._pairs if is_paged(host))
        paged = (layer.elements * storage_type(values).itemsize for values, layer in pairs)
        return _spare_bytes(patcher_of(call), sum(paged), self._device)

    def bind(self, call: WeightRequest) -> Binding:
        patcher = patcher_of(call)
        is_current = self._fingerprint.matches(version := load_version(patcher))
        if not is_current:
            self._find_pages()
        if self._pages is not None and not self._pages.pin():
            is_current = False
            self._sources = {layer: source for layer, source in self._sources.items() if layer.owned}
        if is_current:
            self._copies.make()
            return self._binding
        self._fingerprint.reset()
        replaced, writable = self._borrow()
        self._copies.make()
        self._fingerprint.record(version, self._device)
        packed = (host for host, layer in self._pairs if isinstance(layer.stored_weight, PackedWeight))
        reasons = (why_not_replayable(host, self._device) for host in packed)
        why_no_graph = self._why_never_a_graph or next(filter(None, reasons), None)
        self._binding = Binding((), writable, values_version(patcher), self._address_epoch, why_no_graph)
        return self._binding._replace(replaced=replaced, has_loaded=bool(replaced))

    def unbind(self) -> None:
        if self._pages is not None:
            self._pages.unpin()

    def prioritize(self) -> None:
        if self._pages is not None:
            self._pages.prioritize()

    def release_weights(self) -> None:
        self.unbind()
        for layer in self._unpaged:
            layer.unbind()
        if self._unpaged or self._pages is None:
            self._unpaged, self._copies = set(), Copies()
            self._fingerprint.reset()

    def reset(self) -> None:
        self.release_weights()
        self._sources.clear()
        self._copies = Copies()
        self._fingerprint.reset()

    def _find_pages(self) -> None:
        paged = [] if management.is_device_cpu(self._device) else [host for host, _ in self._pairs if is_paged(host)]
        if self._pages is None or not self._pages.covers(paged):
            self.unbind()
            self._pages = Pages(paged) if paged else None

    def _borrow(self) -> tuple[set[Layer], set[Layer]]:
        """Returns the layers that were given weights anew, and those among them whose weights are not paged."""
        replaced: set[Layer] = set()
        writable: set[Layer] = set()
        self._copies = Copies()
        for host, layer in self._pairs:
            if is_patched_on_each_call(host):
                raise DoesNotFit
            if isinstance(layer, QuantisedLinear):
                for copy, scale in layer.copies_of_input_scales(host, self._device):
                    self._copies.add(copy, scale)
            if self._has_its_page(host, layer):
                continue
            replaced.add(layer)
            self._sources.pop(layer, None)
            weight, bias = without_gguf_types((host.weight, getattr(host, "bias", None)))
            if weight.shape != layer.shape or (bias is not None) != layer.has_bias:
                raise StaleTwin
            if weight.device != self._device:
                self._borrow_paged(host, layer)
                continue
            if is_packed(weight) or is_packed(bias):
                self._borrow_packed(host, layer, bias)
                continue
            writable.add(layer)
            if not layer.owned:
                self._borrow_unpaged(layer, weight.detach() if layer.is_dense else weight, bias)
            else:
                self._copies.add(layer.stored_weight, weight)
                if layer.stored_bias is not None and bias is not None:
                    self._copies.add(layer.stored_bias, bias)
        return replaced, writable

    def _borrow_unpaged(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        if isinstance(layer, QuantisedLinear):
            weight, scales = layer.with_own_scales(weight)
            for copy, scale in scales:
                self._copies.add(copy, scale)
        self._point(layer, weight, None if bias is None else bias.detach())
        self._unpaged.add(layer)

    def _has_its_page(self, host: HostLayer, layer: Layer) -> bool:
        source, views = self._sources.get(layer), paged_views(host)
        return source is not None and views is not None and source() is views[0]

    def _borrow_packed(self, host: HostLayer, layer: Layer, bias: Tensor | None) -> None:
        if is_packed(bias):
            raise Unsupported("the model has quantised biases")
        packed = PackedWeight(host, self._device)
        if layer.owned:
            layer.copy_from(packed.to(layer.dtype), bias)
        else:
            self._point(layer, host.weight, bias)
            layer.bind(packed, bias)
            self._unpaged.add(layer)

    def _borrow_paged(self, host: HostLayer, layer: Layer) -> None:
        if not is_paged(host):
            raise DoesNotFit
        with borrowed(host, self._device, layer.dtype):
            # A weight that is not resident lies in scratch memory, which the next but one overwrites.
            if (views := paged_views(host)) is None:
                raise PageFaultRefused
            layer.copy_from(*views) if layer.owned else self._point(layer, *views)
            self._sources[layer] = weakref.ref(views[0])

    def _point(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        layer.bind(weight, bias)
        tensors = (*stored_tensors(weight), *(() if bias is None else (bias,)))
        address = tuple((each.data_ptr(), each.dtype, each.stride()) for each in tensors)
        self._address_epoch += self._addresses.get(layer) != address
        self._addresses[layer] = address


def _spare_bytes(patcher: Patcher, paged_bytes: int, device: torch.device) -> float:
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
