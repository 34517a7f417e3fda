"""NHWC GroupNorm with a convolution bias and a timestep shift before it and SiLU after it.

Two launches share one tiling: a program takes a run of pixels and a span of whole groups. The
first writes each group's mean and sum of squared deviations for its run. The second merges the
runs and normalises. Every sum is taken around a nearby value, never around zero, so a mean far
larger than the spread costs no accuracy.
"""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import silu
from .language import tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, next_power_of_two, vector_width

_TILE_CHANNELS = 128
_TILE_GROUPS = 32
_TILE_ELEMENTS = 4096
_PROGRAMS_WANTED = 256
_MOST_RUNS = 256


@Kernel
def _measure(
    image: tl.tensor,
    conv_bias: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
    has_conv_bias: int,
    has_shift: int,
    shift_stride: int,
    pixels: int,
    run_length: int,
    groups: int,
    group_size: int,
    channel_vectors: int,
    span_vectors: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    channels, span = channel_vectors * VECTOR, span_vectors * VECTOR
    spans, runs = tl.cdiv(channels, span), tl.cdiv(pixels, run_length)
    program = tl.program_id(0)
    span_index, run, picture = program % spans, program // spans % runs, program // (spans * runs)
    lane = tl.arange(0, CHANNELS)
    channel = span_index * span + lane
    in_span = (lane < span) & (channel < channels)
    count = tl.minimum(run_length, pixels - run * run_length)
    start = image + (picture.to(tl.int64) * pixels + run * run_length) * channels

    pivot = tl.load(start + channel, in_span, 0.0).to(tl.float32)
    sums = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for first in range(0, count, PIXELS):
        pixel = first + tl.arange(0, PIXELS)
        inside = (pixel < count)[:, None] & in_span[None, :]
        values = tl.load(start + pixel.to(tl.int64)[:, None] * channels + channel[None, :], inside, 0.0)
        deviation = tl.where(inside, values.to(tl.float32) - pivot[None, :], 0.0)
        sums += deviation
        squares += deviation * deviation
    channel_sum = tl.sum(sums, 0)
    channel_spread = tl.sum(squares, 0) - channel_sum * channel_sum / count
    channel_mean = pivot + channel_sum / count
    channel_mean += tl.load(conv_bias + channel, in_span & (has_conv_bias != 0), 0.0).to(tl.float32)
    channel_mean += tl.load(shift + picture * shift_stride + channel, in_span & (has_shift != 0), 0.0).to(tl.float32)

    slot = tl.arange(0, GROUPS)
    member = (lane // group_size)[None, :] == slot[:, None]
    mean = tl.sum(tl.where(member, channel_mean[None, :], 0.0), 1) / group_size
    apart = channel_mean[None, :] - mean[:, None]
    spread = tl.sum(tl.where(member, channel_spread[None, :] + count * apart * apart, 0.0), 1)
    group = span_index * (span // group_size) + slot
    owned = (slot < span // group_size) & (group < groups)
    record = moments + (picture.to(tl.int64) * runs + run) * 2 * groups + group
    tl.store(record, mean, owned)
    tl.store(record + groups, spread, owned)


@Kernel
def _normalise(
    image: tl.tensor,
    conv_bias: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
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
    group_size: int,
    channel_vectors: int,
    span_vectors: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    channels, span = channel_vectors * VECTOR, span_vectors * VECTOR
    spans, runs = tl.cdiv(channels, span), tl.cdiv(pixels, run_length)
    program = tl.program_id(0)
    span_index, run, picture = program % spans, program // spans % runs, program // (spans * runs)
    lane = tl.arange(0, CHANNELS)
    channel = span_index * span + lane
    in_span = (lane < span) & (channel < channels)

    slot = tl.arange(0, GROUPS)
    group = span_index * (span // group_size) + slot
    owned = (slot < span // group_size) & (group < groups)
    records = moments + picture.to(tl.int64) * runs * 2 * groups + group
    pivot = tl.load(records, owned, 0.0)
    sums = tl.zeros((64, GROUPS), tl.float32)
    squares = tl.zeros((64, GROUPS), tl.float32)
    for first_run in range(0, runs, 64):
        other = first_run + tl.arange(0, 64)
        present = (other < runs)[:, None] & owned[None, :]
        record = records[None, :] + other[:, None] * 2 * groups
        size = tl.minimum(run_length, pixels - other * run_length).to(tl.float32) * group_size
        apart = tl.where(present, tl.load(record, present, 0.0) - pivot[None, :], 0.0)
        sums += size[:, None] * apart
        squares += tl.load(record + groups, present, 0.0) + size[:, None] * apart * apart
    total = tl.cast(pixels, tl.float32) * group_size
    drift = tl.sum(sums, 0) / total
    variance = tl.maximum(tl.sum(squares, 0) / total - drift * drift, 0.0)

    member = (lane // group_size)[None, :] == slot[:, None]
    centre = tl.sum(tl.where(member, (pivot + drift)[:, None], 0.0), 0)
    scale = tl.sum(tl.where(member, tl.rsqrt(variance + eps)[:, None], 0.0), 0)
    centre -= tl.load(conv_bias + channel, in_span & (has_conv_bias != 0), 0.0).to(tl.float32)
    centre -= tl.load(shift + picture * shift_stride + channel, in_span & (has_shift != 0), 0.0).to(tl.float32)
    scale *= tl.load(weight + channel, in_span, 0.0).to(tl.float32)
    offset = tl.load(bias + channel, in_span, 0.0).to(tl.float32)

    count = tl.minimum(run_length, pixels - run * run_length)
    start = (picture.to(tl.int64) * pixels + run * run_length) * channels
    for first in range(0, count, PIXELS):
        pixel = first + tl.arange(0, PIXELS)
        inside = (pixel < count)[:, None] & in_span[None, :]
        place = start + pixel.to(tl.int64)[:, None] * channels + channel[None, :]
        values = tl.load(image + place, inside, 0.0).to(tl.float32)
        normed = (values - centre[None, :]) * scale[None, :] + offset[None, :]
        if has_silu != 0:
            normed = silu(normed)
        tl.store(output + place, normed.to(output.dtype.element_ty), inside)


def samples(_: Shapes, zeros: Zeros) -> Samples:
    return [partial(group_norm, zeros(1, 256, 2, 2), 32, zeros(256), zeros(256), 1.0)]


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
    """See `reference.group_norm`. The result is channels_last."""
    rows = image.permute(0, 2, 3, 1).contiguous()
    output = torch.empty_like(rows)
    if rows.numel() == 0:
        return output.permute(0, 3, 1, 2)
    pictures, height, width, channels = rows.shape
    if channels != len(weight) or channels % groups:
        raise ValueError(f"{channels} channels do not fit {len(weight)} weights in {groups} groups")
    pixels, group_size = height * width, channels // groups
    if shift is not None:
        shift = (shift if shift.stride(1) == 1 else shift.contiguous()).expand(pictures, channels)

    tile_channels = max(_TILE_CHANNELS, next_power_of_two(group_size))
    tile_pixels = max(1, _TILE_ELEMENTS // tile_channels)
    span = _span(groups, group_size, tile_channels)
    spans = ceil_div(channels, span)
    runs_wanted = min(_MOST_RUNS, ceil_div(_PROGRAMS_WANTED, pictures * spans))
    run_length = ceil_div(pixels, runs_wanted * tile_pixels) * tile_pixels
    runs = ceil_div(pixels, run_length)
    moments = torch.empty((pictures, runs, 2, groups), dtype=torch.float32, device=image.device)

    vector = vector_width((channels, span), (rows, weight, bias, conv_bias, shift))
    inputs = (rows, rows if conv_bias is None else conv_bias, rows if shift is None else shift, moments)
    geometry = (
        *(int(conv_bias is not None), int(shift is not None), 0 if shift is None else shift.stride(0)),
        *(pixels, run_length, groups, group_size, channels // vector, span // vector),
    )
    tile = {"VECTOR": vector, "PIXELS": tile_pixels, "CHANNELS": tile_channels, "GROUPS": _TILE_GROUPS}
    programs = pictures * runs * spans
    _measure.launch(programs, *inputs, *geometry, warps=4, **tile)
    _normalise.launch(programs, *inputs, weight, bias, output, float(eps), int(silu), *geometry, warps=4, **tile)
    return output.permute(0, 3, 1, 2)


def _span(groups: int, group_size: int, tile_channels: int) -> int:
    """The most channels that fit a tile as whole groups, and as whole vectors if they can."""
    most = min(groups, _TILE_GROUPS, tile_channels // group_size)
    spans = range(most * group_size, 0, -group_size)
    return next((span for span in spans if span % WIDE_VECTOR == 0), spans[0])
