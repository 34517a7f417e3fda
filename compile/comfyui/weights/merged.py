"""Keeps in RAM the weights into which ComfyUI has merged a LoRA, for layers that get no page on the card.

ComfyUI would unpack, patch and round such a layer again at every step. The kept bytes are ComfyUI's own result, so the
picture does not depend on which layers were kept.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import ClassVar

import comfy.model_management as management
import psutil
import torch
from comfy.memory_management import interpret_gathered_like, vram_aligned_size
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...utils.timing import wait_for
from ..compat.dynamic_vram import gets_a_page, has_a_lora, pinned_copy
from ..protocols import HostLayer
from .formats.weight import is_patched_on_each_call

_LEAST_FREE_BYTES = 8 * 2**30
_LEAST_FREE_SHARE = 0.25
_MOST_SHARE_OF_PINNED_MEMORY = 0.5
"""The host can unpin its own copies of an idle model's weights to make room, but not ours."""

WeightAndBias = Sequence[Tensor | None]


class MergedLayer:
    """One layer's weight and bias, side by side in pinned memory."""

    alive: ClassVar["weakref.WeakSet[MergedLayer]"] = weakref.WeakSet()

    def __init__(self, memory: Tensor, device: torch.device) -> None:
        self.memory = memory
        self._views: WeightAndBias = ()
        self._source: Hashable = None
        self.alive.add(self)
        weakref.finalize(self, _unpin, memory, device).atexit = False

    def fill(self, tensors: WeightAndBias, source: Hashable) -> None:
        self._source, self._views = None, interpret_gathered_like(tensors, self.memory)
        for view, tensor in zip(self._views, tensors, strict=True):
            if view is not None and tensor is not None:
                view.copy_(tensor)
        self._source = source

    def comes_from(self, source: Hashable) -> bool:
        return source is not None and source == self._source

    def views_of(self, upload: Tensor) -> WeightAndBias:
        """The weight and the bias in a copy of `memory`."""
        views: WeightAndBias = interpret_gathered_like(self._views, upload)
        return views


class MergedWeights:
    """Serves one block.

    A layer is kept only for as long as ComfyUI keeps its own pinned copy of that layer. ComfyUI drops those copies when
    RAM runs short or the model is unloaded, and so our memory goes back at the same moment.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept = WeakIdKeyDictionary()
        """A `MergedLayer` for each of ComfyUI's copies."""

    def usable(self, layers: Sequence[HostLayer], version: Hashable) -> dict[HostLayer, MergedLayer]:
        """The kept layers that have the LoRAs of this `version`, and that still get no page."""
        found = {}
        for layer in layers if self._kept else ():
            if (hosts_copy := pinned_copy(layer)) is None or (merged := self._kept.get(hosts_copy)) is None:
                continue
            if not has_a_lora(layer):
                del self._kept[hosts_copy]
            elif merged.comes_from(_source(layer, version)) and not gets_a_page(layer):
                found[layer] = merged
        return found

    def keep(self, layer: HostLayer, tensors: WeightAndBias, version: Hashable) -> None:
        """`tensors` are what the host has just made of `layer`. Nothing is kept unless RAM is plentiful."""
        if (source := _source(layer, version)) is None or (hosts_copy := pinned_copy(layer)) is None:
            return
        merged, size = self._kept.pop(hosts_copy, None), vram_aligned_size(list(tensors))
        if merged is None or len(merged.memory) != size:
            merged = self._allocate(size)
        if merged is not None:
            merged.fill(tensors, source)
            self._kept[hosts_copy] = merged

    def _allocate(self, size: int) -> MergedLayer | None:
        ram = psutil.virtual_memory()
        if ram.available - size < max(_LEAST_FREE_BYTES, _LEAST_FREE_SHARE * ram.total):
            return None
        pinned = sum(each.memory.nbytes for each in MergedLayer.alive)
        if pinned + size > _MOST_SHARE_OF_PINNED_MEMORY * management.MAX_PINNED_MEMORY:
            return None
        if not management.ensure_pin_registerable(size, evict_active=False):
            return None
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        return MergedLayer(memory, self._device) if management.pin_memory(memory) else None


def _source(layer: HostLayer, version: Hashable) -> Hashable:
    """None if the weight may change from call to call. The host may hand its pinned memory on to another layer."""
    return None if version is None or is_patched_on_each_call(layer) else (version, id(layer))


def _unpin(memory: Tensor, device: torch.device) -> None:
    wait_for(device)  # An upload may still be reading the memory.
    management.unpin_memory(memory)
