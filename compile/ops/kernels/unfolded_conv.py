"""A convolution as one matmul over a copy of each pixel's neighbourhood.

On small pictures cuDNN leaves most of the card idle, and cuBLAS does not.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import WIDE_VECTOR, Kernel, vector_width
from .reference import Pair
from .tiles import tile, tile_count

_TILE_ROWS = 16
_TILE_COLUMNS = 256


@Kernel
def _unfold(
    image: tl.tensor,
    output: tl.tensor,
    rows: int,
    height: int,
    width: int,
    new_height: int,
    new_width: int,
    size: int,
    stride: int,
    padding: int,
    channel_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channels = channel_vectors * VECTOR
    row, column = tile(channels, ROWS, COLUMNS)
    pixel, tap = row // (size * size), row % (size * size)
    x = pixel % new_width * stride + tap % size - padding
    y = pixel // new_width % new_height * stride + tap // size - padding
    source = (pixel // (new_width * new_height) * height + y) * width + x
    inside = (row < rows) & (column < channels)
    values = tl.load(image + source * channels + column, inside & (x >= 0) & (x < width) & (y >= 0) & (y < height), 0.0)
    tl.store(output + row * channels + column, values, inside)


@Kernel
def _unfold_by_channel(
    image: tl.tensor,
    output: tl.tensor,
    rows: int,
    height: int,
    width: int,
    new_height: int,
    new_width: int,
    stride: int,
    channel_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each channel's 3x3 taps lie side by side, as they do in a contiguous weight."""
    channels = channel_vectors * VECTOR
    pixel, column = tile(9 * channels, ROWS, COLUMNS)
    across, down = column % 3 - 1, column // 3 % 3 - 1
    x, y = pixel % new_width * stride, pixel // new_width % new_height * stride
    centre = ((pixel // (new_width * new_height) * height + y) * width + x) * channels
    inside = (pixel < rows) & (column < 9 * channels)
    in_picture = (x + across >= 0) & (x + across < width) & (y + down >= 0) & (y + down < height)
    values = tl.load(image + centre + ((down * width + across) * channels + column // 9), inside & in_picture, 0.0)
    tl.store(output + pixel * (9 * channels) + column, values, inside)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)


def _new_sides(image: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> list[int]:
    return [(side + 2 * padding[0] - weight.shape[2]) // stride[0] + 1 for side in image.shape[2:]]


def variant(image: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> str | None:
    """The copy may be no larger than the weight. Where matmuls sum in fp16, convolutions still must not."""
    if image.dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return None
    square = all(first == second for first, second, *_ in (weight.shape[2:], stride, padding))
    is_usual = weight.is_contiguous() and (weight.shape[2], padding[0]) == (3, 1)
    dense = _is_channels_last(image) and (_is_channels_last(weight) or is_usual)
    if not square or not dense or (dilation, groups) != ((1, 1), 1) or image.shape[1] != weight.shape[1]:
        return None
    height, width = _new_sides(image, weight, stride, padding)
    small = min(height, width) > 0 and len(image) * height * width <= len(weight)
    if not small or vector_width((image.shape[1],), (image,)) != WIDE_VECTOR:
        return None
    return "by tap" if _is_channels_last(weight) else "by channel"


def samples(_: Shapes, zeros: Zeros) -> Samples:
    """Without the matmul, for which cuBLAS would keep a workspace on the building thread."""
    image = zeros(1, WIDE_VECTOR, 1, 1)
    return [
        partial(_unfolded, image, zeros(1, WIDE_VECTOR, size, size), (1, 1), (padding, padding), (1, 1), 1)
        for size, padding in ((1, 0), (3, 1))
    ]


def convolve(image: Tensor, weight: Tensor, stride: Pair, padding: Pair, *_: object) -> Tensor:
    """See `reference.convolve`. The inputs must have a `variant`."""
    rows = (weight.permute(0, 2, 3, 1) if _is_channels_last(weight) else weight).flatten(1)
    return F.linear(_unfolded(image, weight, stride, padding), rows).permute(0, 3, 1, 2)


def _unfolded(image: Tensor, weight: Tensor, stride: Pair, padding: Pair, *_: object) -> Tensor:
    pictures, channels, height, width = image.shape
    size, sides = weight.shape[2], _new_sides(image, weight, stride, padding)
    unfolded = image.new_empty((pictures, *sides, size * size * channels))
    geometry: tuple[int, ...]
    if _is_channels_last(weight):
        kernel, geometry, columns = _unfold, (size, stride[0], padding[0]), channels
    else:
        kernel, geometry, columns = _unfold_by_channel, (stride[0],), unfolded.shape[-1]
    rows = unfolded.numel() // columns
    kernel.launch(
        tile_count(rows, columns, _TILE_ROWS, _TILE_COLUMNS),
        *(image, unfolded, rows, height, width, *sides, *geometry, channels // WIDE_VECTOR),
        warps=4,
        VECTOR=WIDE_VECTOR,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return unfolded
