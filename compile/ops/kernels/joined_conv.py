"""A 3x3 convolution in TF32 that reads its input's parts where they lie, and applies the epilogue before it stores.

A program makes four lines of the picture at once. Each line that it loads serves up to three of them, which halves
what a narrow convolution reads from the cache.
"""

import os
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .conv_epilogue import arguments, for_channels, store_with_epilogue
from .language import jit, tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, vector_width
from .reference import Epilogue

_MOST_PARTS = 5
_LINES, _PIXELS, _COLUMNS, _DEPTH = 4, 64, 32, 16
_WARPS, _STAGES = 4, 2
_HALF_A_TF32_STEP = 0x1000
"""Tensor cores cut off a number's last 13 bits. Without this added first, each layer would darken the picture."""


@jit
def _line(start: tl.tensor, y: tl.tensor, height: int, step: int, inside: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    values = tl.load(start + y.to(tl.int64) * step, inside & (y >= 0) & (y < height), 0.0)
    return (values.to(tl.int32, bitcast=True) + HALF).to(tl.float32, bitcast=True)


@jit
def _part_at(
    at: int, part: tl.tensor, begin: int, end: int, next_part: tl.tensor, next_end: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`part` and its range of channels, or the next if `at` lies beyond it."""
    return tl.where(at < end, part, next_part), tl.where(at < end, begin, end), tl.where(at < end, end, next_end)


@Kernel
def _convolve_joined(
    part0: tl.tensor,
    part1: tl.tensor,
    part2: tl.tensor,
    part3: tl.tensor,
    part4: tl.tensor,
    end0: int,
    end1: int,
    end2: int,
    end3: int,
    end4: int,
    weight: tl.tensor,
    output: tl.tensor,
    height: int,
    width: int,
    column_vectors: int,
    biases: tl.tensor,
    slopes: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    has_biases: int,
    has_slopes: int,
    has_silu: int,
    residuals: int,
    one_slope: float,
    scale: float,
    first_share: float,
    second_share: float,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    columns, depth, program = column_vectors * VECTOR, end4 * DEPTH, tl.program_id(0)
    deep, across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(width, PIXELS), tl.cdiv(height, 4)
    column = program % deep * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = program // deep % across * PIXELS + tl.arange(0, PIXELS)[:, None]
    y = program // (deep * across) % down * 4
    origin = (program // (deep * across * down)).to(tl.int64) * height * width

    sum0 = tl.full((PIXELS, COLUMNS), 0.0, tl.float32)
    sum1, sum2, sum3 = sum0, sum0, sum0
    for index in range(3 * end4):
        at, shift = index // 3, index % 3
        part, begin, end = _part_at(at, part0, 0, end0, part1, end1)
        part, begin, end = _part_at(at, part, begin, end, part2, end2)
        part, begin, end = _part_at(at, part, begin, end, part3, end3)
        part, begin, end = _part_at(at, part, begin, end, part4, end4)
        channels, source = (end - begin) * DEPTH, x + shift - 1
        start = part + origin * channels + (source * channels + (at - begin) * DEPTH + tl.arange(0, DEPTH)[None, :])
        step, within = width * channels, (source >= 0) & (source < width)
        taps = weight + ((column * 9 + shift) * depth + at * DEPTH + tl.arange(0, DEPTH)[:, None])
        above = tl.load(taps, column < columns, 0.0)
        level = tl.load(taps + 3 * depth, column < columns, 0.0)
        below = tl.load(taps + 6 * depth, column < columns, 0.0)

        line = _line(start, y - 1, height, step, within, HALF)
        sum0 = tl.dot(line, above, sum0)
        line = _line(start, y, height, step, within, HALF)
        sum0, sum1 = tl.dot(line, level, sum0), tl.dot(line, above, sum1)
        line = _line(start, y + 1, height, step, within, HALF)
        sum0, sum1, sum2 = tl.dot(line, below, sum0), tl.dot(line, level, sum1), tl.dot(line, above, sum2)
        line = _line(start, y + 2, height, step, within, HALF)
        sum1, sum2, sum3 = tl.dot(line, below, sum1), tl.dot(line, level, sum2), tl.dot(line, above, sum3)
        line = _line(start, y + 3, height, step, within, HALF)
        sum2, sum3 = tl.dot(line, below, sum2), tl.dot(line, level, sum3)
        line = _line(start, y + 4, height, step, within, HALF)
        sum3 = tl.dot(line, below, sum3)

    bias = for_channels(biases, has_biases, 0.0, column, columns)
    slope = for_channels(slopes, has_slopes, one_slope, column, columns)
    for offset in tl.static_range(4):
        total = sum0 if offset == 0 else sum1 if offset == 1 else sum2 if offset == 2 else sum3
        place = (origin + (y + offset) * width + x) * columns + column
        inside = (x < width) & (column < columns) & (y + offset < height)
        store_with_epilogue(
            total,
            place,
            inside,
            output,
            bias,
            slope,
            first,
            second,
            has_silu,
            residuals,
            scale,
            first_share,
            second_share,
        )


def _cudnn_uses_tf32() -> bool:
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    try:
        return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # It was set through torch's newer switches, for some operators only.
        return False


def variant(weight: Tensor, parts: Sequence[Tensor], epilogue: Epilogue) -> bool | None:
    """Only where the host's own convolution may round to TF32."""
    whole = len(parts) <= _MOST_PARTS and all(part.shape[1] % _DEPTH == 0 for part in parts)
    aligned = vector_width((len(weight),), (*parts, *epilogue.tensors())) == WIDE_VECTOR
    return True if whole and aligned and weight.dtype == torch.float32 and _cudnn_uses_tf32() else None


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    sample = partial(convolve_joined, zeros(_COLUMNS, _DEPTH, 3, 3), (zeros(1, _DEPTH, 1, 1),), Epilogue())
    return [sample] if shapes.has_epilogues else []


def convolve_joined(weight: Tensor, parts: Sequence[Tensor], epilogue: Epilogue) -> Tensor:
    """See `reference.convolve_joined`. The inputs must have a `variant`."""
    like: dict[str, Any] = {"device": weight.device, "memory_format": torch.channels_last}
    rounded = torch.empty(weight.shape, dtype=torch.int32, **like)
    torch.add(weight.detach().view(torch.int32), _HALF_A_TF32_STEP, out=rounded)
    (pictures, _, height, width), columns, absent = parts[0].shape, len(weight), _MOST_PARTS - len(parts)
    output = torch.empty((pictures, columns, height, width), dtype=weight.dtype, **like)
    ends = accumulate([part.shape[1] // _DEPTH for part in parts] + [0] * absent)
    _convolve_joined.launch(
        pictures * ceil_div(height, _LINES) * ceil_div(width, _PIXELS) * ceil_div(columns, _COLUMNS),
        *(*parts, *[parts[0]] * absent, *ends, rounded.view(torch.float32), output),
        *(height, width, columns // WIDE_VECTOR, *arguments(epilogue, output)),
        warps=_WARPS,
        stages=_STAGES,
        VECTOR=WIDE_VECTOR,
        PIXELS=_PIXELS,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH,
        HALF=_HALF_A_TF32_STEP,
    )
    return output
