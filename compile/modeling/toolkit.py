"""Operations, applied to layers. Blocks are written in these terms."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.kernels import reference
from ..ops.operations import Operations
from ..utils.scoped import attributes
from .buffers import Buffers
from .layers import Conv, GroupNorm, Layer, LayerNorm, Linear, per_token

NARROWEST_FOR_KERNELS = 16


class Block:
    """A part of a model that a compiler may take whole. Callers go through `compiled`."""

    compiled: Callable[..., Any]

    def __init__(self, kit: "Toolkit", kind: Hashable) -> None:
        self.kit = kit
        self.kind: Hashable = (type(self).__name__, kind)
        kit.blocks.append(self)

    def __call__(self, *inputs: Any) -> Any:
        raise NotImplementedError


class Toolkit:
    def __init__(self, ops: Operations) -> None:
        self.ops = ops
        self.buffers = Buffers(ops.target.dtype, ops.target.device)
        self.fusions = ops.target.settings.fusions
        self.channels_last = ops.target.settings.channels_last
        self.blocks: list[Block] = []
        self.notes: dict[str, None] = {}
        """What the user is told of this twin."""

    def make_layer(self, source: nn.Module, weight: Tensor, has_bias: bool) -> Layer:
        """Stands in for a linear layer, a 2-D convolution with zero padding, a GroupNorm or a LayerNorm."""
        dtype = self.buffers.dtype
        if isinstance(source, nn.GroupNorm):
            return GroupNorm(weight.shape, dtype, source.eps, source.num_groups)
        if isinstance(source, nn.LayerNorm):
            return LayerNorm(weight.shape, dtype, source.eps)
        if len(weight.shape) == 2:
            return Linear(weight.shape, has_bias, dtype)
        conv = Conv(weight.shape, has_bias, dtype, source)
        vars(conv)["forward"] = partial(self.convolve, conv)
        return conv

    @contextmanager
    def on_torch_kernels(self) -> Iterator[None]:
        """Within it all blocks run as they are written, on torch's own operations."""
        with ExitStack() as scope:
            scope.enter_context(attributes(self, ops=Operations(self.ops.target)))
            for block in self.blocks:
                scope.enter_context(attributes(block, compiled=block))
            yield

    def add_branch(self, tokens: Tensor, norm: LayerNorm, branch: Callable[[Tensor], Tensor], last: Linear) -> Tensor:
        """With our LayerNorm the matmul adds the residual, and cuBLAS is faster without a bias.

        That needs the bias before the branch runs, which would load a streamed layer twice.
        """
        has_its_bias = last.is_dense and isinstance(last.stored_bias, Tensor)
        if self.ops.layer_norm is reference.layer_norm or not has_its_bias or (bias := last.bias) is None:
            # Two statements, since nexfort's Dynamo would trace anew for each bound method that outlives a graph break.
            hidden = branch(norm.forward(tokens))
            return tokens + last.forward(hidden)
        normed, total = self.ops.layer_norm(tokens, *norm.affine, bias)
        total.flatten(0, -2).addmm_(branch(normed).flatten(0, -2), last.weight.T)
        return total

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
        return as_image(self.ops.bias_residual(pixels, conv.bias, None if residual is None else as_pixels(residual)))

    def without_bias(self, conv: Conv, image: Tensor) -> Tensor:
        return self.ops.convolve(image, conv.weight, *conv.geometry)

    def group_norm(self, norm: GroupNorm, image: Tensor, **folded: Any) -> Tensor:
        """See `reference.group_norm` for what can be folded in."""
        return self.ops.group_norm(image, norm.groups, *norm.affine, **folded)


def as_pixels(image: Tensor) -> Tensor:
    """The view of an image with its channels on the last axis."""
    return image.permute(0, 2, 3, 1)


def as_image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
