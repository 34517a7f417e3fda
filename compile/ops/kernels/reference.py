"""What each kernel computes, in plain torch. These run wherever a kernel is off or cannot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
MOST_RESIDUALS = 2


class Epilogue(NamedTuple):
    """What follows a convolution, in this order."""

    bias: Tensor | None = None
    slope: Tensor | float = 1.0
    """Multiplies what is below zero. A tensor has one value per channel."""
    silu: bool = False
    """Takes the place of `slope`."""
    scale: float = 1.0
    residuals: tuple[tuple[Tensor, float], ...] = ()
    """channels_last images of the result's shape, each with the factor that it is added with."""

    def is_only_a_bias(self) -> bool:
        return not isinstance(self.slope, Tensor) and self[1:] == Epilogue()[1:]

    def tensors(self) -> list[Tensor]:
        values = (self.bias, self.slope, *(residual for residual, _ in self.residuals))
        return [each for each in values if isinstance(each, Tensor)]


def group_norm(
    image: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    silu: bool = False,
    conv_bias: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """GroupNorm of `image + conv_bias + shift`, then SiLU if asked.

    `conv_bias` has one value per channel; `shift` has one per picture and channel.
    """
    offset = conv_bias
    if shift is not None:
        offset = shift if conv_bias is None else shift + conv_bias
    if offset is not None:
        image = image + offset[..., None, None]
    normed = F.group_norm(image, groups, weight, bias, eps)
    return F.silu(normed, inplace=True) if silu else normed


def layer_norm(tokens: Tensor, weight: Tensor, bias: Tensor, eps: float, next_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The LayerNorm of `tokens`, and `tokens + next_bias`."""
    return F.layer_norm(tokens, tokens.shape[-1:], weight, bias, eps), tokens + next_bias


def rms_norm(pixels: Tensor, weight: Tensor | None, scale: float, eps: float, silu: bool) -> Tensor:
    """The last axis brought to the length `scale`, times `weight`, then SiLU if asked. `eps` adds to its square."""
    wide = torch.promote_types(pixels.dtype, torch.float32)
    length = torch.linalg.vector_norm(pixels, dim=-1, keepdim=True, dtype=wide)
    normed: Tensor = pixels / length.square_().add_(eps).sqrt_().div_(scale).to(pixels.dtype)
    normed = normed if weight is None else normed.mul_(weight)
    return F.silu(normed, inplace=True) if silu else normed


def geglu(projected: Tensor, bias: Tensor | None = None) -> Tensor:
    """Add the bias, split the last axis into value and gate, and return `value * gelu(gate)`."""
    value, gate = (projected if bias is None else projected + bias).chunk(2, dim=-1)
    return value * F.gelu(gate)


def bias_residual(
    values: Tensor, bias: Tensor | None, residual: Tensor | None = None, *, in_place: bool = False
) -> Tensor:
    """`values + bias + residual`, with the bias along the last axis. `in_place` allows overwriting `values`."""
    total = values if bias is None else values.add_(bias) if in_place else values + bias
    return total if residual is None else total + residual


def linear_geglu(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer, then `geglu`."""
    return geglu(F.linear(tokens, weight, bias))


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Softmax attention over tensors of shape (batch, tokens, heads * width)."""
    query, key, value = (tokens.unflatten(-1, (heads, -1)).transpose(1, 2) for tokens in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def convolve(image: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> Tensor:
    """A convolution without a bias."""
    return F.conv2d(image, weight, None, stride, padding, dilation, groups)


def conv_epilogue(sums: Tensor, epilogue: Epilogue) -> Tensor:
    """Applies `epilogue` to an image, which it may overwrite."""
    total = sums if epilogue.bias is None else sums.add_(epilogue.bias[:, None, None])
    if epilogue.silu:
        total = F.silu(total, inplace=True)
    elif isinstance(epilogue.slope, Tensor):
        total = F.prelu(total, epilogue.slope)
    elif epilogue.slope != 1:
        total = F.leaky_relu_(total, epilogue.slope)
    total = total if epilogue.scale == 1 else total.mul_(epilogue.scale)
    for residual, share in epilogue.residuals:
        total.add_(residual, alpha=share)
    return total


def convolve_joined(
    weight: Tensor,
    parts: Sequence[Tensor],
    epilogue: Epilogue,
    conv_epilogue: Callable[[Tensor, Epilogue], Tensor] = conv_epilogue,
) -> Tensor:
    """A 3x3 convolution that keeps the size, over the channels of all the channels_last `parts`. Then `epilogue`."""
    image = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), 1)
    return conv_epilogue(F.conv2d(image, weight, padding=1), epilogue)


def interleave_upsample(phases: Tensor, bias: Tensor) -> Tensor:
    """Pixel (2y + dy, 2x + dx) of the result is phase (dy, dx) of `phases` at (y + dy, x + dx), plus the bias.

    `phases` has shape (pictures, height + 1, width + 1, 4 * channels).
    """
    phases = phases.contiguous()
    pictures, height, width, channels = len(phases), phases.shape[1] - 1, phases.shape[2] - 1, len(bias)
    picture, down, across, _ = phases.stride()
    shape = (pictures, height, 2, width, 2, channels)
    interleaved = phases.as_strided(shape, (picture, down, down + 2 * channels, across, across + channels, 1))
    return torch.add(interleaved, bias, out=phases.new_empty(shape)).view(pictures, 2 * height, 2 * width, channels)


def int8_matmul(
    rows: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`rows @ weight.T + bias`. Both are int8, with an fp32 scale for each of their rows."""
    product = (rows.double() @ weight.double().T).float() * (row_scales[:, None] * scales)
    return (product if bias is None else product + bias).to(dtype)
