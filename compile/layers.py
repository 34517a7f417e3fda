"""Plain layers over tensors that are lent to them, or copied into buffers of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NOTHING = torch.empty(0)


class Layer(nn.Module):
    """A weight and an optional bias. Both are empty until `hold` is called."""

    weight: Tensor
    bias: Tensor | None
    owned: bool

    def __init__(self, shape: torch.Size, has_bias: bool) -> None:
        super().__init__()
        self.shape = shape
        self.has_bias = has_bias
        self.let_go()

    @property
    def elements(self) -> int:
        return self.shape.numel() + (self.shape[0] if self.has_bias else 0)

    def hold(self, weight: Tensor, bias: Tensor | None, owned: bool = False) -> None:
        # Module.__setattr__ is slow, and this runs for every layer on every run.
        vars(self).update(weight=weight, bias=bias, owned=owned)

    def let_go(self) -> None:
        self.hold(_NOTHING, None)


class Linear(Layer):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight, self.bias)

    def without_bias(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight)


class Conv(Layer):
    """A 2-D convolution with zero padding."""

    def __init__(self, shape: torch.Size, has_bias: bool, like: nn.Conv2d) -> None:
        super().__init__(shape, has_bias)
        self.geometry = (like.stride, like.padding, like.dilation, like.groups)
        self.pointwise = shape[2:] == (1, 1) and self.geometry == ((1, 1), (0, 0), (1, 1), 1)

    def forward(self, image: Tensor) -> Tensor:
        return F.conv2d(image, self.weight, self.bias, *self.geometry)

    def without_bias(self, image: Tensor) -> Tensor:
        return F.conv2d(image, self.weight, None, *self.geometry)


class GroupNorm(Layer):
    bias: Tensor

    def __init__(self, shape: torch.Size, groups: int, eps: float) -> None:
        super().__init__(shape, has_bias=True)
        self.groups = groups
        self.eps = eps

    def forward(self, image: Tensor) -> Tensor:
        return F.group_norm(image, self.groups, self.weight, self.bias, self.eps)


class LayerNorm(Layer):
    bias: Tensor

    def __init__(self, shape: torch.Size, eps: float) -> None:
        super().__init__(shape, has_bias=True)
        self.eps = eps

    def forward(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, self.shape, self.weight, self.bias, self.eps)


def per_token(layer: Linear | Conv, tokens: Tensor) -> Tensor:
    """A linear layer or a pointwise convolution, applied to the last axis."""
    return F.linear(tokens, layer.weight.flatten(1), layer.bias)
