"""A back end's operations, applied to layers. Blocks are written in these terms."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..compilers import Backend
from ..runtime.pieces import Pieces
from .buffers import Buffers
from .layers import Conv, GroupNorm, per_token

NARROWEST_FOR_KERNELS = 16


class Block:
    """A part of a model that a back end may compile whole. Callers go through `compiled`."""

    compiled: Callable[..., Any]

    def __init__(self, kit: "Toolkit", kind: Hashable) -> None:
        self.kit = kit
        self.kind = (type(self).__name__, kind)
        kit.blocks.append(self)

    def __call__(self, *inputs: Any) -> Any:
        raise NotImplementedError


class Toolkit:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.buffers = Buffers(backend.target.dtype, backend.target.device)
        self.pieces = Pieces(backend.target.device, backend.target.dtype)
        self.fusions = backend.target.settings.fusions
        self.channels_last = backend.target.settings.channels_last
        self.blocks: list[Block] = []

    def compile_blocks(self) -> None:
        """Call once, after the last block is made."""
        repeats = Counter(block.kind for block in self.blocks)
        for block in self.blocks:
            block.compiled = self.backend.compile(block, block.kind, repeats[block.kind])

    def arrange(self, image: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return image.contiguous(memory_format=layout)

    def convolve(self, conv: Conv, image: Tensor, residual: Tensor | None = None) -> Tensor:
        """`conv(image) + residual`."""
        image = self.arrange(image)
        if self.channels_last and conv.pointwise and residual is None:
            return as_image(per_token(conv, as_pixels(image)))
        if not self.channels_last or conv.shape[0] < NARROWEST_FOR_KERNELS:
            return conv.convolve(image) if residual is None else conv.convolve(image) + residual
        pixels = as_pixels(self.without_bias(conv, image))
        del image
        return as_image(
            self.backend.bias_residual(pixels, conv.bias, None if residual is None else as_pixels(residual))
        )

    def without_bias(self, conv: Conv, image: Tensor) -> Tensor:
        return self.backend.convolve(image, conv.weight, *conv.geometry)

    def group_norm(self, norm: GroupNorm, image: Tensor, **folded: Any) -> Tensor:
        """See `reference.group_norm` for what can be folded in."""
        return self.backend.group_norm(image, norm.groups, *norm.affine, **folded)


def as_pixels(image: Tensor) -> Tensor:
    """The view of an image with its channels on the last axis."""
    return image.permute(0, 2, 3, 1)


def as_image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
