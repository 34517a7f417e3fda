"""Tells whether ComfyUI has changed some layers' weights."""

from collections.abc import Hashable, Sequence
from itertools import chain, repeat
from operator import is_
from typing import cast

import torch
from torch import nn

from ...runtime.binder import WeightFingerprint, WeightRequest
from ..compat.dynamic_vram import signatures
from ..protocols import HostLayer, Patcher


class HostFingerprint(WeightFingerprint):
    def __init__(self, layers: Sequence[HostLayer]) -> None:
        super().__init__(cast(Sequence[nn.Module], layers))
        self._states = list(map(vars, layers))
        self._signatures: list[object] = []

    def record(self, version: Hashable = (), device: torch.device | None = None) -> None:
        super().record(version, device)
        self._signatures = list(signatures(self._states))

    def matches(self, version: Hashable = ()) -> bool:
        """The pages' signatures count only between calls. Within a call, the end of our own transfer changes them."""
        return super().matches(version) and all(map(is_, signatures(self._states), self._signatures))

    def _objects(self) -> list[object]:
        functions = (map(dict.get, self._states, repeat(name)) for name in ("weight_function", "bias_function"))
        return [*super()._objects(), *map(bool, chain(*functions))]


def patcher_of(call: WeightRequest) -> Patcher:
    return cast(Patcher, call.patcher)


def values_version(patcher: Patcher) -> Hashable:
    """Names the LoRAs in the weights. Hooks rewrite weights even between the halves of a step, so they give None."""
    is_hooked = patcher.hook_patches or patcher.hook_backup
    return None if is_hooked else (patcher.model.current_weight_patches_uuid,)


def load_version(patcher: Patcher) -> Hashable:
    """Like `values_version`, and it also changes when the host loads or unloads a part of the model."""
    values = values_version(patcher)
    return values and (values, patcher.model.model_loaded_weight_memory)
