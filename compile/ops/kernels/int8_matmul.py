"""An int8 matmul with its scales and bias as the epilogue, so that the int32 result is never stored."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, vector_width
from .linear_geglu import tile_at


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILES = (Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3), Tile(16, 64, 256, 4, 4))
"""They are timed against each other. On an H200 they win for a prompt, for a picture, and for a single row."""


@Kernel
def _multiply_int8(
    tokens: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: int,
    tiles_across: int,
    depth_steps: int,
    has_bias: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns, depth = tiles_across * COLUMNS, depth_steps * DEPTH
    down, across = tile_at(tl.program_id(0), (rows + ROWS - 1) // ROWS, tiles_across)
    first_row = down * ROWS
    row, column, step = tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    source = tl.minimum(row, rows - 1 - first_row)
    left = tokens + first_row.to(tl.int64) * depth + source[:, None] * depth + step[None, :]
    right = weight + column[None, :] * depth + step[:, None]
    total = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for _ in range(depth_steps):
        total = tl.dot(tl.load(left), tl.load(right), total, out_dtype=tl.int32)
        left += DEPTH
        right += DEPTH
    product = total.to(tl.float32) * tl.load(token_scales + first_row + source)[:, None]
    offset = tl.load(bias + column, mask=has_bias != 0, other=0.0).to(tl.float32)
    product = product * tl.load(scales + column)[None, :] + offset[None, :]
    place = output + first_row.to(tl.int64) * columns + row[:, None] * columns + column[None, :]
    tl.store(place, product.to(output.dtype.element_ty), (row < rows - first_row)[:, None])


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    bias = zeros(256)
    inputs = (zeros(1, 256).char(), zeros(1).float(), zeros(256, 256).char(), bias.float(), bias, bias.dtype)
    return [partial(int8_matmul, *inputs, tile=tile) for tile in TILES]


def int8_matmul(
    rows: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: Tile = TILES[0],
) -> Tensor:
    """See `reference.int8_matmul`. Both sides of `weight` must be multiples of 256."""
    count, (columns, depth) = rows.shape[0], weight.shape
    output = rows.new_empty((count, columns), dtype=dtype)
    tensors = [each.contiguous() for each in (rows, row_scales, weight, scales, output if bias is None else bias)]
    if vector_width((), tensors) != WIDE_VECTOR:
        tensors = [each.clone() for each in tensors]
    _multiply_int8.launch(
        ceil_div(count, tile.rows) * (columns // tile.columns),
        *(*tensors, output, count, columns // tile.columns, depth // tile.depth, int(bias is not None)),
        warps=tile.warps,
        stages=tile.stages,
        VECTOR=WIDE_VECTOR,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
    )
    return output
