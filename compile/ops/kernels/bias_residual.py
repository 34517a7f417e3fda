"""A layer's bias and a residual connection, added in one pass."""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import Kernel, vector_width
from .tiles import tile, tile_count

_TILE_ROWS = 32
_TILE_COLUMNS = 64


@Kernel
def _add(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    has_bias: int,
    has_residual: int,
    rows: int,
    column_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = column_vectors * VECTOR
    row, column = tile(columns, ROWS, COLUMNS)
    row = row.to(tl.int64)
    inside = (row < rows) & (column < columns)
    place = row * columns + column

    total = tl.load(values + place, inside, 0.0).to(tl.float32)
    total += tl.load(bias + column, (column < columns) & (has_bias != 0), 0.0).to(tl.float32)
    total += tl.load(residual + place, inside & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(output + place, total.to(output.dtype.element_ty), inside)


def samples(_: Shapes, zeros: Zeros) -> Samples:
    return [partial(bias_residual, zeros(1, 256), zeros(256))]


def bias_residual(
    values: Tensor, bias: Tensor | None, residual: Tensor | None = None, *, in_place: bool = False
) -> Tensor:
    """See `reference.bias_residual`."""
    values = values.contiguous()
    residual = None if residual is None else residual.expand_as(values).contiguous()
    output = values if in_place else torch.empty_like(values)
    columns = values.shape[-1]
    rows = values.numel() // columns
    vector = vector_width((columns,), (values, bias, residual))
    _add.launch(
        tile_count(rows, columns, _TILE_ROWS, _TILE_COLUMNS),
        *(values, values if bias is None else bias, values if residual is None else residual, output),
        *(int(bias is not None), int(residual is not None), rows, columns // vector),
        warps=4,
        VECTOR=vector,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return output
