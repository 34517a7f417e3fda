"""Joins, pads and enlarges videos into channels_last, which torch's own 3-D operations would leave."""

from collections.abc import Sequence

import torch
from torch import Tensor

_FRAME_AXIS = 2
_WORD = torch.int64
BORDER_SOURCES = {"replicate": 1, "reflect": 2}
"""For each padding mode: how far inside lies the pixel that the border repeats."""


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
