"""Bias, split and exact GELU: `value * gate * (1 + erf(gate / sqrt(2))) / 2`.

Unlike `activations.gelu` it serves fp32 too, and memory bounds it anyway.
"""

from functools import partial

from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import Kernel, vector_width
from .tiles import tile, tile_count

_TILE_ROWS = 8
_TILE_COLUMNS = 256


@Kernel
def _gate(
    projected: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    has_bias: int,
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
    biased = (column < columns) & (has_bias != 0)

    source = projected + row * 2 * columns + column
    value = tl.load(source, inside, 0.0).to(tl.float32)
    gate = tl.load(source + columns, inside, 0.0).to(tl.float32)
    value += tl.load(bias + column, biased, 0.0).to(tl.float32)
    gate += tl.load(bias + columns + column, biased, 0.0).to(tl.float32)
    gated = value * gate * 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
    tl.store(output + row * columns + column, gated.to(output.dtype.element_ty), inside)


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(geglu, zeros(1, 256))] if shapes.transformers else []


def geglu(projected: Tensor, bias: Tensor | None = None) -> Tensor:
    """See `reference.geglu`."""
    projected = projected.contiguous()
    columns = projected.shape[-1] // 2
    output = projected.new_empty((*projected.shape[:-1], columns))
    rows = output.numel() // columns
    vector = vector_width((columns,), (projected, bias))
    _gate.launch(
        tile_count(rows, columns, _TILE_ROWS, _TILE_COLUMNS),
        *(projected, projected if bias is None else bias, output),
        *(int(bias is not None), rows, columns // vector),
        warps=4,
        VECTOR=vector,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return output
