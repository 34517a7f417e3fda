"""A matmul with bias, split and GELU as its epilogue, so that the wide result is never stored.

A tile's columns alternate between value and gate, which puts each pair in one thread's registers.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .launch import WIDE_VECTOR, Kernel, ceil_div, vector_width

_DEPTH = 64


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


TILES = (Tile(128, 64, 8, 3), Tile(128, 128, 8, 3))


@Kernel
def _multiply_and_gate(
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    has_bias: int,
    rows: int,
    tiles_across: int,
    depth_steps: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns, depth = tiles_across * COLUMNS, depth_steps * DEPTH
    # Programs that run together share eight rows of tiles, which keeps their inputs in the cache.
    band, within = tl.program_id(0) // (8 * tiles_across), tl.program_id(0) % (8 * tiles_across)
    band_height = tl.minimum(8, (rows + ROWS - 1) // ROWS - band * 8)
    first_row = (band * 8 + within % band_height) * ROWS
    first_column = within // band_height * COLUMNS

    row, pair, step = tl.arange(0, ROWS), tl.arange(0, 2 * COLUMNS), tl.arange(0, DEPTH)
    source = pair % 2 * columns + first_column + pair // 2
    left = (
        tokens + first_row.to(tl.int64) * depth + tl.minimum(row, rows - 1 - first_row)[:, None] * depth + step[None, :]
    )
    right = weight + source[None, :] * depth + step[:, None]
    total = tl.full((ROWS, 2 * COLUMNS), 0.0, tl.float32)
    for _ in range(depth_steps):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += DEPTH
        right += DEPTH
    total += tl.load(bias + source, (pair >= 0) & (has_bias != 0), 0.0).to(tl.float32)[None, :]

    value, gate = tl.split(tl.reshape(total, (ROWS, COLUMNS, 2)))
    gated = value * gate * 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
    place = row[:, None] * columns + first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows - first_row)[:, None]
    tl.store(output + first_row.to(tl.int64) * columns + place, gated.to(output.dtype.element_ty), inside)


def fits(tokens: Tensor, weight: Tensor) -> bool:
    """Whether the layer is made of whole tiles of 16-bit numbers."""
    whole = weight.shape[1] % _DEPTH == 0 and all(len(weight) % (2 * tile.columns) == 0 for tile in TILES)
    dense = tokens.is_contiguous() and weight.is_contiguous() and vector_width((), (tokens, weight)) == WIDE_VECTOR
    return whole and dense and weight.element_size() == 2


def linear_geglu(tokens: Tensor, weight: Tensor, bias: Tensor | None = None, tile: Tile = TILES[0]) -> Tensor:
    """See `reference.linear_geglu`. The layer must be one that `fits`."""
    columns, depth = len(weight) // 2, weight.shape[1]
    output = tokens.new_empty((*tokens.shape[:-1], columns))
    rows, tiles_across = output.numel() // columns, columns // tile.columns
    _multiply_and_gate.launch(
        ceil_div(rows, tile.rows) * tiles_across,
        *(tokens, weight, weight if bias is None else bias, output),
        *(int(bias is not None), rows, tiles_across, depth // _DEPTH),
        warps=tile.warps,
        stages=tile.stages,
        VECTOR=WIDE_VECTOR,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=_DEPTH,
    )
    return output
