"""Attention for short keys, such as a prompt's 77, where a general kernel is mostly set-up."""

from functools import partial
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from . import Samples, Shapes, Zeros
from .launch import WIDE_VECTOR, Kernel, ceil_div, next_power_of_two, vector_width

_LOG2_E = 1.4426950408889634
_WIDEST_HEAD = 256


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


TILE = Tile(64, 32, 4, 3)


@Kernel
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    scale: float,
    queries: int,
    keys: int,
    heads: int,
    width_vectors: int,
    query_row_vectors: int,
    key_row_vectors: int,
    value_row_vectors: int,
    VECTOR: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    width, tiles_down = width_vectors * VECTOR, (queries + QUERIES - 1) // QUERIES
    program = tl.program_id(0)
    head, tile, picture = program % heads, program // heads % tiles_down, (program // (heads * tiles_down)).to(tl.int64)
    lane = tl.arange(0, WIDTH)[None, :]
    column = head * width + lane
    row = tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    inside = (row < queries) & (lane < width)
    asked = tl.load(query + (picture * queries + row) * (query_row_vectors * VECTOR) + column, inside, 0.0)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    weight = tl.full((QUERIES,), 0.0, tl.float32)
    mixed = tl.full((QUERIES, WIDTH), 0.0, tl.float32)
    for first in range(0, keys, KEYS):
        token = first + tl.arange(0, KEYS)
        present = (token < keys)[:, None] & (lane < width)
        place = picture * keys + token[:, None]
        offered = tl.load(key + place * (key_row_vectors * VECTOR) + column, present, 0.0)
        values = tl.load(value + place * (value_row_vectors * VECTOR) + column, present, 0.0)
        scores = tl.where((token < keys)[None, :], tl.dot(asked, tl.trans(offered)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * decay[:, None])
        peak = new_peak
    result = (mixed * (1.0 / weight)[:, None]).to(output.dtype.element_ty)
    tl.store(output + (picture * queries + row) * (heads * width) + column, result, inside)


def _tile_width(head_width: int) -> int:
    return max(64, next_power_of_two(head_width))


def variant(query: Tensor, key: Tensor, value: Tensor, heads: int) -> int | None:
    """Heads must be whole vectors of 16-bit numbers, in evenly spaced rows."""
    tensors, width = (query, key, value), query.shape[2] // heads
    even = all(t.stride(2) == 1 and (len(t) == 1 or t.stride(0) == t.shape[1] * t.stride(1)) for t in tensors)
    matching = key.shape == value.shape and key.shape[::2] == query.shape[::2]
    aligned = vector_width((width, *(t.stride(1) for t in tensors)), tensors) == WIDE_VECTOR
    fits = even and matching and aligned and width <= _WIDEST_HEAD and query.element_size() == 2
    return _tile_width(width) if fits else None


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    widths = {_tile_width(width // heads) for width, heads in shapes.transformers}
    return [partial(attention, tokens, tokens, tokens, 1) for tokens in (zeros(1, 1, width) for width in widths)]


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int, tile: Tile = TILE) -> Tensor:
    """See `reference.attention`. The inputs must have a `variant`."""
    pictures, queries, width = len(query), query.shape[1], query.shape[2] // heads
    output = query.new_empty(query.shape)
    _attend.launch(
        pictures * ceil_div(queries, tile.queries) * heads,
        *(query, key, value, output, width**-0.5 * _LOG2_E, queries, key.shape[1], heads, width // WIDE_VECTOR),
        *(tokens.stride(1) // WIDE_VECTOR for tokens in (query, key, value)),
        warps=tile.warps,
        stages=tile.stages,
        VECTOR=WIDE_VECTOR,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        WIDTH=_tile_width(width),
    )
    return output
