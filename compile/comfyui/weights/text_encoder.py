"""Binds all of a text encoder's weights at once, if they are on the card already."""

import math

import comfy.model_management as management
import torch

from ...runtime.binder import Binding, WeightRequest
from ...utils.outcome import DoesNotFit
from ..compat.dynamic_vram import is_paged, paged_views
from ..protocols import HostLayer
from .fingerprint import patcher_of
from .formats.weight import load_once, storage_type
from .resident import Pairs, ResidentBinder


class TextEncoderBinder(ResidentBinder):
    """Otherwise each layer borrows its own weight. Then uploads overlap the work, and the encoder need not fit."""

    def __init__(self, pairs: Pairs, device: torch.device) -> None:
        super().__init__(pairs, device)
        self._bytes = sum(_stored_bytes(host) for host, _ in pairs)
        self.binds_all = False

    def spare_bytes(self, call: WeightRequest) -> float:
        """Neither way brings a weight to the card that the host would not."""
        return math.inf

    def bind(self, call: WeightRequest) -> Binding:
        self.binds_all = self._are_on_the_card(call)
        if self.binds_all:
            try:
                return super().bind(call)
            except DoesNotFit:
                self.binds_all = False
                self.unbind()
                self.prioritize()
        self.reset()
        for _, layer in self._pairs:
            layer.unbind()
        return Binding()

    def preload(self, call: WeightRequest) -> None:
        for host, layer in self._pairs:
            if not self.binds_all and getattr(host, "weight_lowvram_function", None) is not None:
                load_once(host, call.device, layer.dtype)

    def _are_on_the_card(self, call: WeightRequest) -> bool:
        """One pin also takes the pages between the layers', such as a vision tower's, so these must fit too."""
        paged, patcher = [host for host, _ in self._pairs if is_paged(host)], patcher_of(call)
        if not paged:
            return True
        loaded = patcher.loaded_size()
        if loaded < self._bytes or not all(map(paged_views, paged)):
            return False
        needed = patcher.model_size() - loaded + (call.working_bytes or 0)
        return bool(needed < management.get_free_memory(self._device))


def _stored_bytes(layer: HostLayer) -> int:
    weight = layer.weight
    return int(weight._qdata.nbytes if hasattr(weight, "_qdata") else weight.numel() * storage_type(weight).itemsize)
