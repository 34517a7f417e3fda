"""Linear layers with one input, run as one matmul where their weights lie side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layers import Linear


class _Joint(NamedTuple):
    layer: Linear
    places: Sequence[int]
    """Of its parts in the pack, in the order of its rows."""


class Pack:
    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = layers
        self.widths = [layer.shape[0] for layer in layers]
        self.separate()

    @property
    def is_joined(self) -> bool:
        return len(self._joints) < len(self.layers)

    def __call__(self, tokens: Tensor) -> Sequence[Tensor]:
        parts = [tokens] * len(self.layers)
        for layer, places in self._joints:
            products = layer.forward(tokens).split([self.widths[place] for place in places], dim=-1)
            for index, place in enumerate(places):
                parts[place] = products[index]
        return parts

    def separate(self) -> None:
        self._joints = [_Joint(layer, [place]) for place, layer in enumerate(self.layers)]

    def join_all(self) -> Linear:
        """Returns the layer that must be given all the weights."""
        self._joints = [self._joint(range(len(self.layers)))]
        return self._joints[0].layer

    def join_neighbours(self) -> None:
        """Without a copy. It holds until one of the layers is given another weight."""
        self.separate()
        weights = [layer.stored_weight for layer in self.layers]
        if not all(
            type(each) is Tensor and each.dtype == self.layers[0].dtype and each.is_contiguous() for each in weights
        ):
            return
        runs: list[list[int]] = []
        end = None
        for place in sorted(range(len(weights)), key=lambda place: weights[place].data_ptr()):
            if weights[place].data_ptr() != end:
                runs.append([])
            runs[-1].append(place)
            end = weights[place].data_ptr() + weights[place].nbytes
        self._joints = [self._joint(run) if run[1:] else self._joints[run[0]] for run in runs]
        for layer, places in self._joints:
            if places[1:]:
                layer.bind(_reaching_on(weights[places[0]], layer.shape), None)

    def _joint(self, places: Sequence[int]) -> _Joint:
        first = self.layers[0]
        shape = torch.Size((sum(self.widths[place] for place in places), first.shape[1]))
        return _Joint(Linear(shape, first.has_bias, first.dtype), list(places))


def _reaching_on(first: Tensor, shape: torch.Size) -> Tensor:
    """A view of the memory from `first` on. It does not keep that memory alive."""
    memory = torch._C._construct_storage_from_data_pointer(
        first.data_ptr(), first.device, shape.numel() * first.itemsize
    )
    return first.new_empty(0).set_(memory, 0, shape, (shape[1], 1))
