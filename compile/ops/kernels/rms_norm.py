"""Scales each row to unit length and by a weight, then applies SiLU: the RMSNorm of video VAEs."""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import silu
from .language import tl
from .launch import Kernel, ceil_div, next_power_of_two, vector_width

_TILE_ELEMENTS = 4096


@Kernel
def _rms_norm(
    pixels: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    scale: float,
    eps: float,
    has_weight: int,
    has_silu: int,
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
    factor = scale * tl.rsqrt(tl.sum(values * values, 1) + eps)[:, None]
    normed = values * factor * tl.load(weight + column, (column < columns) & (has_weight != 0), 1.0).to(tl.float32)
    if has_silu != 0:
        normed = silu(normed)
    tl.store(output + row * columns + column, normed.to(output.dtype.element_ty), inside)


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(rms_norm, zeros(1, width), zeros(width), 1.0, 1.0, True) for width in shapes.rms_norms]


def rms_norm(pixels: Tensor, weight: Tensor | None, scale: float, eps: float, silu: bool) -> Tensor:
    """See `reference.rms_norm`."""
    pixels, columns = pixels.contiguous(), pixels.shape[-1]
    if weight is not None and len(weight) != columns:
        raise ValueError(f"{columns} channels do not fit {len(weight)} weights")
    output = torch.empty_like(pixels)
    rows, tile_columns = pixels.numel() // columns, next_power_of_two(columns)
    tile_rows, vector = max(1, _TILE_ELEMENTS // tile_columns), vector_width((columns,), (pixels, weight))
    _rms_norm.launch(
        ceil_div(rows, tile_rows),
        *(pixels, pixels if weight is None else weight, output, float(scale), float(eps)),
        *(int(weight is not None), int(silu), rows, columns // vector),
        warps=4,
        VECTOR=vector,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return output
