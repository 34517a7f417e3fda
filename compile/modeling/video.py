"""Joins, pads, enlarges and norms videos in channels_last, which torch's own 3-D operations would leave."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.operations import Operations
from .toolkit import NARROWEST_FOR_KERNELS

_FRAME_AXIS = 2
_WORD = torch.int64
BORDER_SOURCES = {"replicate": 1, "reflect": 2}
"""For each padding mode: how far inside lies the pixel that the border repeats."""
_NORMALIZE_EPS = 1e-24
"""The square of the shortest length that `F.normalize` divides by."""


def arranged(video: Tensor) -> Tensor:
    """A video or an image, channels_last. Unlike `contiguous`, this also settles the strides of axes of size 1."""
    pixels = video.movedim(1, -1).contiguous()
    return pixels.view(-1).view(pixels.shape).movedim(-1, 1)


def arranging(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda video, *args, **kwargs: forward(arranged(video), *args, **kwargs)


def joined(videos: Sequence[Tensor], border: str | None = None) -> Tensor:
    """The videos one after another. With the padding mode `border`, each frame gains a pixel on every side."""
    batch, channels, _, height, width = videos[0].shape
    lengths, edge = [video.shape[2] for video in videos], 0 if border is None else 1
    pixels = videos[0].new_empty(batch, sum(lengths), height + 2 * edge, width + 2 * edge, channels)
    inside = pixels[:, :, edge : edge + height, edge : edge + width]
    for place, video in zip(inside.split(lengths, 1), videos, strict=True):
        _copy(place, video.movedim(1, -1))
    if border is not None:
        inward = BORDER_SOURCES[border]
        if min(height, width) < inward:
            raise ValueError(f"a frame of {width} by {height} is too small for {border} padding")
        for axis in (2, 3):
            pixels.select(axis, 0).copy_(pixels.select(axis, inward))
            pixels.select(axis, -1).copy_(pixels.select(axis, -1 - inward))
    return pixels.movedim(-1, 1)


def cat(videos: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Stands in for `torch.cat`."""
    return joined(videos) if videos[0].ndim == 5 and dim == _FRAME_AXIS else torch.cat(list(videos), dim)


def enlarged(video: Tensor, factors: Sequence[int]) -> Tensor:
    """Each pixel of a video or an image, repeated along each axis after the channels."""
    source = video.movedim(1, -1)
    shape = [size * factor for size, factor in zip(video.shape[2:], factors, strict=True)]
    target = pixels = video.new_empty(len(video), *shape, video.shape[1])
    for axis, factor in reversed(list(enumerate(factors, start=1))):
        source, target = source.unsqueeze(axis + 1), target.unflatten(axis, (source.shape[axis], factor))
    _copy(target, source)
    return pixels.movedim(-1, 1)


def _copy(target: Tensor, source: Tensor) -> None:
    """torch copies a strided tensor element by element, so wider elements are faster."""
    if _is_whole_words(target) and _is_whole_words(source):
        target, source = target.view(_WORD), source.view(_WORD)
    target.copy_(source)


def _is_whole_words(pixels: Tensor) -> bool:
    *strides, last = pixels.stride()
    counts = (pixels.shape[-1], int(pixels.storage_offset()), *strides)
    return last == 1 and not any(count * pixels.itemsize % _WORD.itemsize for count in counts)


def convolved(ops: Operations, convolve: Callable[[Tensor | None], Tensor], bias: Tensor | None) -> Tensor:
    """`convolve(bias)`. torch's addition of a bias is slow in this layout, so our kernel adds all but a narrow one."""
    if bias is None or len(bias) < NARROWEST_FOR_KERNELS:
        return convolve(bias)
    return ops.bias_residual(arranged(convolve(None)).movedim(1, -1), bias, in_place=True).movedim(-1, 1)


def noise_like(video: Tensor, size: Sequence[int]) -> Tensor:
    """For a self-check. A crop may be flat grey, which decodes to values so small that rounding looks like an error."""
    noise = torch.randn(1, video.shape[1], *size, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.clamp(-1, 1).to(video)


class RMSNorm(nn.Module):
    """For a host's norm that brings each pixel to the length `scale` and multiplies it by `gamma`."""

    def __init__(self, ops: Operations, norm: Any, silu: bool) -> None:
        super().__init__()
        self._ops, self._norm, self._silu = ops, norm, silu
        ops.shapes.rms_norms.add(len(norm.gamma))

    def forward(self, video: Tensor) -> Tensor:
        weight = self._norm.gamma.to(video).flatten()
        pixels = video.movedim(1, -1).contiguous()
        return self._ops.rms_norm(pixels, weight, self._norm.scale, _NORMALIZE_EPS, self._silu).movedim(-1, 1)
