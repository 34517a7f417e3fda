"""Nearest-neighbour doubling, folded into the 3x3 convolution that follows it.

Each of the four pixels that one input pixel becomes sees only a 2x2 patch of the input, because
neighbouring taps fall on the same value. Summing those taps saves five ninths of the arithmetic.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .layers import Conv
from .toolkit import Toolkit, as_image, as_pixels


class FoldedUpsample:
    def __init__(self, kit: Toolkit, conv: Conv, unfolded: Callable[..., Tensor]) -> None:
        """`unfolded` is the host's forward, for other sizes and for when memory is short."""
        self._kit, self._conv, self._unfolded = kit, conv, unfolded
        outputs, inputs = conv.shape[:2]
        self._folded = kit.buffers.derive(conv, torch.Size((4 * outputs, inputs, 2, 2)), _fold)

    @staticmethod
    def suits(kit: Toolkit, conv: Conv) -> bool:
        usual = conv.shape[2:] == (3, 3) and conv.geometry == ((1, 1), (1, 1), (1, 1), 1) and conv.has_bias
        return usual and kit.channels_last and kit.fusions.folded_upsample

    def __call__(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        image = x
        doubles = output_shape is None or tuple(output_shape[2:]) == (2 * image.shape[2], 2 * image.shape[3])
        if self._folded.tensor is None or not doubles:
            return self._unfolded(image, **({} if output_shape is None else {"output_shape": output_shape}))
        ops, bias = self._kit.ops, self._conv.bias
        assert bias is not None
        phases = ops.convolve(self._kit.arrange(image), self._folded.tensor, *self._conv.geometry)
        return as_image(ops.interleave_upsample(as_pixels(phases), bias))


def _fold(weight: Tensor) -> Tensor:
    def phases(taps: Tensor, axis: int) -> list[Tensor]:
        before, centre, after = taps.unbind(axis)
        return [torch.stack((before, centre + after), axis), torch.stack((before + centre, after), axis)]

    return torch.cat([phase for row in phases(weight.float(), 2) for phase in phases(row, 3)])
