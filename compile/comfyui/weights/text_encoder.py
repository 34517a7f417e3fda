"""Lends a text encoder all its weights at once, if they are on the card already."""

import math
from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import torch

from ...modeling.layers import Layer
from ...runtime.call import Call
from ...utils.outcome import DoesNotFit
from .formats.weight import load_once, storage_type
from .resident import ResidentBinder


class TextEncoderBinder(ResidentBinder):
    """Otherwise each layer borrows its own. Then uploads overlap the work, and the encoder need not fit."""

    def __init__(self, pairs: Sequence[tuple[Any, Layer]], device: torch.device) -> None:
        super().__init__(pairs, device, why_no_graph=None)
        self._bytes = sum(_stored_bytes(host.weight) for host, _ in pairs)
        self.is_lending = False

    def spare_bytes(self, call: Call) -> float:
        """Neither way brings a weight to the card that the host would not."""
        return math.inf

    def bind(self, call: Call) -> set[Layer]:
        self.is_lending = self._are_on_the_card(call)
        if self.is_lending:
            try:
                return super().bind(call)
            except DoesNotFit:
                self.is_lending = False
                self.unbind()
                self.prioritize()
        self.reset()
        for _, layer in self._pairs:
            layer.unbind()
        return set()

    def preload(self, call: Call) -> None:
        for host, layer in self._pairs:
            if not self.is_lending and getattr(host, "weight_lowvram_function", None) is not None:
                load_once(host, call.device, layer.dtype)

    def _are_on_the_card(self, call: Call) -> bool:
        """One pin also takes the pages between the layers', such as a vision tower's, so these must fit too."""
        paged = [state for state in self._states if "_v" in state]
        if not paged:
            return True
        loaded = call.patcher.loaded_size()
        if loaded < self._bytes or any(state.get("_v_signature") is None for state in paged):
            return False
        needed = call.patcher.model_size() - loaded + (call.working_bytes or 0)
        return bool(needed < management.get_free_memory(self._device))


def _stored_bytes(weight: Any) -> int:
    return int(weight._qdata.nbytes if hasattr(weight, "_qdata") else weight.numel() * storage_type(weight).itemsize)
