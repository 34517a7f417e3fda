"""Plain layers over tensors that are lent to them, or copied into buffers of their own."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NOTHING = torch.empty(0)


class StoredTensor(Protocol):
    """A tensor, or an object that unpacks or fetches one."""

    def to(self, dtype: torch.dtype, /) -> Tensor: ...


class Layer(nn.Module):
    """A weight and an optional bias. Both are empty until `bind` is called.

    They may be stored in a narrower type, such as fp8, and are then cast to `dtype` on each use.
    """

    comfy_force_forward = True
    """Has ComfyUI's fused helpers call this layer, and not load its weight by themselves."""
    is_dense = True
    """Otherwise the weight is quantised, and only `forward` can multiply by it."""
    stored_weight: Tensor
    stored_bias: Tensor | None
    owned: bool

    def __init__(self, shape: torch.Size, has_bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.has_bias = has_bias
        self.dtype = dtype
        self.unbind()

    @property
    def weight(self) -> Tensor:
        weight = self.stored_weight
        return weight if weight.dtype == self.dtype else weight.to(self.dtype)

    @property
    def bias(self) -> Tensor | None:
        bias = self.stored_bias
        return bias if bias is None or bias.dtype == self.dtype else bias.to(self.dtype)

    @property
    def elements(self) -> int:
        return self.shape.numel() + (self.shape[0] if self.has_bias else 0)

    def bind(self, weight: StoredTensor, bias: StoredTensor | None, owned: bool = False) -> None:
        # Module.__setattr__ is slow, and this runs for every layer on every run.
        vars(self).update(stored_weight=weight, stored_bias=bias, owned=owned)

    def copy_from(self, weight: Tensor, bias: Tensor | None) -> None:
        """For a layer that has buffers of its own."""
        self.stored_weight.copy_(weight)
        if self.stored_bias is not None and bias is not None:
            self.stored_bias.copy_(bias)

    def unbind(self) -> None:
        self.bind(_NOTHING, None)


class Linear(Layer):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight, self.bias)


class Conv(Layer):
    """A 2-D convolution with zero padding."""

    def __init__(self, shape: torch.Size, has_bias: bool, dtype: torch.dtype, like: nn.Module) -> None:
        super().__init__(shape, has_bias, dtype)
        stride, padding, dilation = (_pair(getattr(like, name)) for name in ("stride", "padding", "dilation"))
        self.geometry: tuple[Any, ...] = (stride, padding, dilation, like.groups)
        self.pointwise = shape[2:] == (1, 1) and self.geometry == ((1, 1), (0, 0), (1, 1), 1)

    def convolve(self, image: Tensor) -> Tensor:
        return F.conv2d(image, self.weight, self.bias, *self.geometry)

    forward = convolve


class Norm(Layer):
    """A normalisation, which always has both a weight and a bias."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, eps: float) -> None:
        super().__init__(shape, True, dtype)
        self.eps = eps

    @property
    def affine(self) -> tuple[Tensor, Tensor, float]:
        weight, bias = self.weight, self.bias
        assert bias is not None
        return weight, bias, self.eps


class GroupNorm(Norm):
    def __init__(self, shape: torch.Size, dtype: torch.dtype, eps: float, groups: int) -> None:
        super().__init__(shape, dtype, eps)
        self.groups = groups

    def forward(self, image: Tensor) -> Tensor:
        return F.group_norm(image, self.groups, *self.affine)


class LayerNorm(Norm):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, self.shape, *self.affine)


def _pair(size: int | tuple[int, ...] | str) -> tuple[int, ...] | str:
    return (size, size) if isinstance(size, int) else size


def per_token(layer: Linear | Conv, tokens: Tensor) -> Tensor:
    """A linear layer or a pointwise convolution, applied to the last axis."""
    return layer.forward(tokens) if isinstance(layer, Linear) else F.linear(tokens, layer.weight.flatten(1), layer.bias)


def with_bias_apart(layer: Linear | Conv, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """Like `per_token`, for a caller whose kernel adds the bias. A quantised layer has added its own."""
    if not layer.is_dense:
        return layer.forward(tokens), None
    return F.linear(tokens, layer.weight.flatten(1)), layer.bias
