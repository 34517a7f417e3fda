"""The memory that a twin keeps for itself: copies of weights, some of them rearranged."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layers import Conv, Layer, Linear
from .packs import Pack

_MOST_CHANNELS_LAST_VALUES = 400_000_000
_WIDEST = 1280
"""Past that many values, as in SD1.5, convolutions with this many outputs get no copy. They hold most of the weights,
and see such small pictures that a matmul can run them over the host's own layout."""


@dataclass
class Derived:
    """A channels_last tensor computed from a layer's weight. None while memory is short."""

    source: Layer
    shape: torch.Size
    compute: Callable[[Tensor], Tensor]
    tensor: Tensor | None = None


class Buffers:
    """Blocks say what they would like copied; nothing is allocated before `allocate`.

    Required copies stand in for weights that have no steady address. Derived copies only add
    speed, and are the first thing given up when memory is short.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.derived: bool | None = None
        """Whether derived copies are allocated. None while nothing is."""
        self.weights_are_neighbours = False
        """Whether the host lays weights of one size end to end. Without biases they are then packed where they lie."""
        self._required: list[Layer] = []
        self._channels_last: list[Conv] = []
        self._packs: list[Pack] = []
        self._packs_in_place: list[Pack] = []
        self._computed: list[Derived] = []

    def require(self, layer: Layer) -> None:
        self._required.append(layer)

    def channels_last(self, conv: Conv) -> None:
        if conv.shape[2:] != (1, 1):
            self._channels_last.append(conv)

    def pack(self, layers: Sequence[Linear], wanted: bool) -> Pack:
        pack = Pack(layers)
        if (
            wanted
            and all(layer.is_dense for layer in layers)
            and len({(layer.shape[1], layer.has_bias) for layer in layers}) == 1
        ):
            is_in_place = self.weights_are_neighbours and not layers[0].has_bias
            (self._packs_in_place if is_in_place else self._packs).append(pack)
        return pack

    def derive(self, conv: Conv, shape: torch.Size, compute: Callable[[Tensor], Tensor]) -> Derived:
        """The result takes the place of the convolution's channels_last copy."""
        self._channels_last.remove(conv)
        self._computed.append(Derived(conv, shape, compute))
        return self._computed[-1]

    def recompute(self, *changed: Collection[Layer]) -> None:
        """Call with the layers whose weights may have other values."""
        for each in self._computed:
            if each.tensor is not None and any(each.source in layers for layers in changed):
                each.tensor.copy_(each.compute(each.source.weight))

    def rejoin(self, moved: Collection[Layer]) -> None:
        """Call with the layers that have been given other weights."""
        for pack in self._packs_in_place:
            if any(layer in moved for layer in pack.layers):
                pack.join_neighbours()

    def size(self, derived: bool) -> int:
        """The bytes that `allocate(derived)` takes."""
        computed = sum(each.shape.numel() for each in self._computed) if derived else 0
        return (computed + sum(layer.elements for layer in self._layers(derived))) * self.dtype.itemsize

    def allocate(self, derived: bool) -> None:
        self.free()
        if derived:
            for conv in self._copied_convolutions():
                self._own(conv, torch.channels_last)
            for pack in self._packs:
                self._join(pack)
            for each in self._computed:
                each.tensor = self._empty(each.shape, torch.channels_last)
        for layer in self._required:
            if not layer.owned:
                self._own(layer, torch.contiguous_format)
        self.derived = derived

    def free(self) -> None:
        for layer in self._layers(derived=True):
            layer.unbind()
        for pack in (*self._packs, *self._packs_in_place):
            pack.separate()
        for each in self._computed:
            each.tensor = None
        self.derived = None

    def _copied_convolutions(self) -> list[Conv]:
        is_too_much = sum(conv.elements for conv in self._channels_last) > _MOST_CHANNELS_LAST_VALUES
        return [conv for conv in self._channels_last if not (is_too_much and conv.shape[0] >= _WIDEST)]

    def _layers(self, derived: bool) -> set[Layer]:
        packed = [layer for pack in self._packs for layer in pack.layers]
        return {*self._required, *self._copied_convolutions(), *packed} if derived else set(self._required)

    def _empty(self, shape: torch.Size, layout: torch.memory_format) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=layout)

    def _own(self, layer: Layer, layout: torch.memory_format) -> None:
        weight = self._empty(layer.shape, layout)
        layer.bind(weight, weight.new_empty(layer.shape[0]) if layer.has_bias else None, owned=True)

    def _join(self, pack: Pack) -> None:
        joined = pack.join_all()
        self._own(joined, torch.contiguous_format)
        biases = [None] * len(pack.layers) if joined.bias is None else joined.bias.split(pack.widths)
        for layer, weight, bias in zip(pack.layers, joined.weight.split(pack.widths), biases, strict=True):
            layer.bind(weight, bias, owned=True)
