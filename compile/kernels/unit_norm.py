"""Scales each row to unit length and by a weight, then applies SiLU: the RMSNorm of Wan's VAE."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import silu
from .launch import Kernel, ceil_div, next_power_of_two, vector_width

_TILE_ELEMENTS = 4096


@Kernel
def _unit_norm(
    pixels: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    scale: float,
    rows: int,
    column_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = column_vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(pixels + row * columns + column, inside, 0.0).to(tl.float32)
    factor = scale * tl.rsqrt(tl.maximum(tl.sum(values * values, 1), 1e-24))[:, None]
    normed = values * factor * tl.load(weight + column, column < columns, 0.0).to(tl.float32)
    tl.store(output + row * columns + column, silu(normed).to(output.dtype.element_ty), inside)


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(unit_norm, zeros(1, width), zeros(width), 1.0) for width in shapes.unit_norms]


def unit_norm(pixels: Tensor, weight: Tensor, scale: float) -> Tensor:
    """See `reference.unit_norm`."""
    pixels, columns = pixels.contiguous(), len(weight)
    if pixels.shape[-1] != columns:
        raise ValueError(f"{pixels.shape[-1]} channels do not fit {columns} weights")
    output = torch.empty_like(pixels)
    rows, tile_columns = pixels.numel() // columns, next_power_of_two(columns)
    tile_rows, vector = max(1, _TILE_ELEMENTS // tile_columns), vector_width((columns,), (pixels, weight))
    _unit_norm.launch(
        ceil_div(rows, tile_rows),
        *(pixels, weight, output, float(scale), rows, columns // vector),
        warps=4,
        VECTOR=vector,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return output
