"""Attention for short keys, such as a prompt's 77, where a general kernel is mostly set-up.

The first 80 keys are fetched together and need no running softmax. Only longer prompts reach the loop.
"""

from functools import partial

from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import jit, tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, next_power_of_two, vector_width

_LOG2_E = 1.4426950408889634
_WIDEST_HEAD = 256
_TILE_QUERIES, _TILE_KEYS = 64, 32


@jit
def _rows(start: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.load(start + row.to(tl.int64)[:, None] * stride, (row < rows)[:, None] & used, 0.0)


@jit
def _scores(asked: tl.tensor, offered: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.where(present[None, :], tl.dot(asked, tl.trans(offered)), float("-inf"))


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
    query_row, key_row, value_row = query_row_vectors * VECTOR, key_row_vectors * VECTOR, value_row_vectors * VECTOR
    lane = tl.arange(0, WIDTH)[None, :]
    column, used, row = head * width + lane, lane < width, tile * QUERIES + tl.arange(0, QUERIES)
    key, value = key + picture * keys * key_row + column, value + picture * keys * value_row + column
    asked = _rows(query + picture * queries * query_row + column, row, queries, query_row, used)

    most, few = tl.arange(0, 64), 64 + tl.arange(0, 16)
    most_keys, few_keys = _rows(key, most, keys, key_row, used), _rows(key, few, keys, key_row, used)
    most_values, few_values = _rows(value, most, keys, value_row, used), _rows(value, few, keys, value_row, used)
    most_scores, few_scores = _scores(asked, most_keys, most < keys), _scores(asked, few_keys, few < keys)
    peak = tl.maximum(tl.max(most_scores, 1), tl.max(few_scores, 1)) * scale
    most_shares, few_shares = tl.exp2(most_scores * scale - peak[:, None]), tl.exp2(few_scores * scale - peak[:, None])
    weight = tl.sum(most_shares, 1) + tl.sum(few_shares, 1)
    mixed = tl.dot(few_shares.to(asked.dtype), few_values, tl.dot(most_shares.to(asked.dtype), most_values))

    for first in range(80, keys, KEYS):
        token = first + tl.arange(0, KEYS)
        offered, values = _rows(key, token, keys, key_row, used), _rows(value, token, keys, value_row, used)
        scores = _scores(asked, offered, token < keys)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(asked.dtype), values, mixed * decay[:, None])
        peak = new_peak
    place = (picture * queries + row[:, None]) * (heads * width) + column
    tl.store(output + place, mixed * (1.0 / weight)[:, None], (row < queries)[:, None] & used)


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


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """See `reference.attention`. The inputs must have a `variant`."""
    pictures, queries, width = len(query), query.shape[1], query.shape[2] // heads
    output = query.new_empty(query.shape)
    _attend.launch(
        pictures * ceil_div(queries, _TILE_QUERIES) * heads,
        *(query, key, value, output, width**-0.5 * _LOG2_E, queries, key.shape[1], heads, width // WIDE_VECTOR),
        *(tokens.stride(1) // WIDE_VECTOR for tokens in (query, key, value)),
        warps=4,
        stages=2,
        VECTOR=WIDE_VECTOR,
        QUERIES=_TILE_QUERIES,
        KEYS=_TILE_KEYS,
        WIDTH=_tile_width(width),
    )
    return output
