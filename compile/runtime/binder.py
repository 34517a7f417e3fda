"""Points a twin at the host's weights for the length of one call."""

import math
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..modeling.layers import Layer


@dataclass(frozen=True, kw_only=True)
class WeightRequest:
    """The part of a `Call` that a binder reads."""

    dtype: torch.dtype
    device: torch.device
    patcher: object = None
    """What the binder needs to know of the host's state."""
    working_bytes: float | None = 0.0
    """An estimate of the call's activations, if there is one."""


class Binding(NamedTuple):
    replaced: Collection[Layer] = ()
    """The layers that were given other weights."""
    writable: Collection[Layer] = ()
    """The layers to whose weights other code may have written. What is computed from those is out of date."""
    version: Hashable = None
    """Equal versions mean equal values. None is unknown."""
    address_epoch: int = 0
    """Grows when a weight gets another address, which makes CUDA graphs invalid."""
    why_no_graph: str | None = None
    has_loaded: bool = False
    """Whether weights were fetched that the next call will find in place."""


class WeightBinder:
    """The twin's weights are valid from `bind` to `unbind`. This class serves a twin that has none."""

    def bind(self, call: WeightRequest) -> Binding:
        """Raises `DoesNotFit`, `PageFaultRefused` or `StaleTwin`."""
        return Binding()

    def unbind(self) -> None: ...

    def preload(self, call: WeightRequest) -> None:
        """Comes before a self-check, since the host rounds a LoRA into a weight only after its first use."""

    def before_foreign_code(self) -> None:
        """Makes the bound weights safe from code that has the host load other layers."""

    def is_current(self) -> bool:
        """Whether the host's modules still have the weights that were bound."""
        return True

    def abandon_step(self) -> None:
        """The model's forward is about to be unwound, and will not release what it has fetched for this region."""

    def release_weights(self) -> None:
        """Drops what keeps the host's memory alive."""

    def reset(self) -> None:
        """The layers' own buffers have been made or freed, so the next `bind` starts anew."""

    def prioritize(self) -> None:
        """Lets the weights come back to the card after a shortage."""

    def spare_bytes(self, call: WeightRequest) -> float:
        """The memory left once all weights are present."""
        return math.inf

    def own_tensor_ids(self) -> Container[int]:
        """Of the inputs of a traced graph that belong to the twin. A CUDA graph can read those where they lie."""
        return ()


class WeightFingerprint:
    """Tells whether some modules still have the weights that they had at `record`.

    Torch keeps no count of writes to a tensor made for inference. So a write in place never shows here, and a binder
    copies again, at each call, whatever it has copied from a tensor that others can write to.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = (table for module in modules for table in (module._parameters, module._buffers) if table)
        self._weights: list[Iterable[object]] = [table.values() for table in tables]
        self.reset()

    def reset(self) -> None:
        """Drops the references to the weights."""
        self._recorded: list[object] | None = None
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._version: Hashable = None

    def record(self, version: Hashable = (), device: torch.device | None = None) -> None:
        """With a `device`, the addresses of tensors elsewhere do not count, as a paged weight's in RAM does not."""
        self._recorded, self._version = self._objects(), version
        tensors = (each for each in self._recorded if isinstance(each, Tensor))
        self._tensors = [each for each in tensors if device in (None, each.device)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def matches(self, version: Hashable = ()) -> bool:
        """`version` is the host's name for the weights' values. None is unknown, and never matches."""
        return version is not None and version == self._version and self.has_the_same_tensors()

    def has_the_same_tensors(self) -> bool:
        if self._recorded is None:
            return False
        objects = self._objects()
        if len(objects) != len(self._recorded) or not all(map(is_, objects, self._recorded)):
            return False
        return self._addresses == list(map(Tensor.data_ptr, self._tensors))  # Packs assign to a parameter's `data`.

    def _objects(self) -> list[object]:
        """The host replaces one of these whenever it loads or patches a weight."""
        return list(chain.from_iterable(self._weights))
