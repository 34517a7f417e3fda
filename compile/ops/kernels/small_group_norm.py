"""GroupNorm in one launch, for pictures so small that a second launch costs more than the work.

Each program measures one whole group, and normalises its own run of that group's pixels. As in
`group_norm`, sums are taken around a nearby value.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import silu
from .language import tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, next_power_of_two, vector_width

_TILE_ELEMENTS = 8192
_PROGRAMS_WANTED = 128
_LARGEST_GROUP = 2**17
_MOST_CHANNELS = 256


@Kernel
def _normalise_group(
    image: tl.tensor,
    conv_bias: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    eps: float,
    has_silu: int,
    has_conv_bias: int,
    has_shift: int,
    shift_stride: int,
    pixels: int,
    run_length: int,
    groups: int,
    group_vectors: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    group_size, runs, program = group_vectors * VECTOR, tl.cdiv(pixels, run_length), tl.program_id(0)
    group, run, picture = program % groups, program // groups % runs, program // (groups * runs)
    channels, first_channel = groups * group_size, group * group_size
    start = picture.to(tl.int64) * pixels * channels + first_channel
    image, output = image + start, output + start
    conv_bias, shift = conv_bias + first_channel, shift + picture * shift_stride + first_channel
    lane = tl.arange(0, CHANNELS)[None, :]
    used = lane < group_size
    added = tl.load(conv_bias + lane, used & (has_conv_bias != 0), 0.0).to(tl.float32)
    added += tl.load(shift + lane, used & (has_shift != 0), 0.0).to(tl.float32)
    scale = tl.load(weight + first_channel + lane, used, 0.0).to(tl.float32)
    offset = tl.load(bias + first_channel + lane, used, 0.0).to(tl.float32)

    # The median of three pixels, so that one outlier cannot be the pivot.
    early = tl.load(image + pixels // 5 * channels).to(tl.float32)
    middle = tl.load(image + pixels // 2 * channels).to(tl.float32)
    late = tl.load(image + pixels * 6 // 7 * channels).to(tl.float32)
    pivot = tl.maximum(tl.minimum(early, middle), tl.minimum(tl.maximum(early, middle), late))
    pivot += tl.load(conv_bias, has_conv_bias != 0, 0.0).to(tl.float32)
    added -= pivot + tl.load(shift, has_shift != 0, 0.0).to(tl.float32)

    sums = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for first in range(0, pixels, PIXELS):
        pixel = first + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < pixels) & used
        deviation = tl.where(inside, tl.load(image + pixel * channels + lane, inside, 0.0).to(tl.float32) + added, 0.0)
        sums += deviation
        squares += deviation * deviation
    total = tl.cast(pixels, tl.float32) * group_size
    drift = tl.sum(sums) / total
    scale *= tl.rsqrt(tl.maximum(tl.sum(squares) / total - drift * drift, 0.0) + eps)
    added -= drift

    end = tl.minimum(pixels, (run + 1) * run_length)
    for first in range(run * run_length, end, PIXELS):
        pixel = first + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < end) & used
        normed = (tl.load(image + pixel * channels + lane, inside, 0.0).to(tl.float32) + added) * scale + offset
        if has_silu != 0:
            normed = silu(normed)
        tl.store(output + pixel * channels + lane, normed.to(output.dtype.element_ty), inside)


def _tile(group_size: int) -> tuple[int, int]:
    """The widest vector that divides a group, and the channels that hold one."""
    return min(WIDE_VECTOR, group_size & -group_size), next_power_of_two(group_size)


def variant(image: Tensor, groups: int, weight: Tensor, bias: Tensor, *_: Any, **folded: Any) -> tuple[int, int] | None:
    pictures, channels, height, width = image.shape
    conv_bias, shift, group_size = folded.get("conv_bias"), folded.get("shift"), channels // groups
    whole = channels == len(weight) == groups * group_size and image.is_contiguous(memory_format=torch.channels_last)
    even_shift = shift is None or (shift.shape == (pictures, channels) and shift.stride(1) == 1)
    aligned = vector_width((), (image, weight, bias, conv_bias, shift)) == WIDE_VECTOR
    small = 0 < height * width * group_size <= _LARGEST_GROUP and group_size <= _MOST_CHANNELS
    return _tile(group_size) if whole and even_shift and aligned and small else None


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    sizes = {_tile(size): size for size in shapes.group_sizes}.values()
    return [partial(group_norm, zeros(1, size, 1, 1), 1, zeros(size), zeros(size), 1.0) for size in sizes]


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
    """See `reference.group_norm`. The inputs must have a `variant`."""
    pictures, channels, height, width = image.shape
    output = image.new_empty((pictures, height, width, channels))
    pixels, group_size = height * width, channels // groups
    vector, tile_channels = _tile(group_size)
    tile_pixels = _TILE_ELEMENTS // tile_channels
    run_length = ceil_div(pixels, ceil_div(_PROGRAMS_WANTED, pictures * groups) * tile_pixels) * tile_pixels
    _normalise_group.launch(
        pictures * groups * ceil_div(pixels, run_length),
        *(image, image if conv_bias is None else conv_bias, image if shift is None else shift, weight, bias, output),
        *(float(eps), int(silu), int(conv_bias is not None), int(shift is not None)),
        *(0 if shift is None else shift.stride(0), pixels, run_length, groups, group_size // vector),
        warps=16,
        VECTOR=vector,
        PIXELS=tile_pixels,
        CHANNELS=tile_channels,
    )
    return output.permute(0, 3, 1, 2)
