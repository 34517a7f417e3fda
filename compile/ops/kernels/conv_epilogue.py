"""All that follows a convolution, in one pass: its bias, an activation, a factor and residuals."""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import silu
from .language import jit, tl
from .launch import WIDE_VECTOR, Argument, Kernel, vector_width
from .reference import MOST_RESIDUALS, Epilogue
from .tiles import tile, tile_count

_TILE_ROWS = 64
_TILE_COLUMNS = 32


@jit
def for_channels(values: tl.tensor, has_values: int, other: float, column: tl.tensor, columns: int) -> tl.tensor:
    return tl.where(has_values != 0, tl.load(values + column, (column < columns) & (has_values != 0), 0.0), other)


@jit
def store_with_epilogue(
    total: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    output: tl.tensor,
    bias: tl.tensor,
    slope: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    has_silu: int,
    residuals: int,
    scale: float,
    first_share: float,
    second_share: float,
) -> None:
    total += bias
    total = scale * (silu(total) if has_silu != 0 else tl.where(total < 0, total * slope, total))
    if residuals > 0:
        total += first_share * tl.load(first + place, inside, 0.0).to(tl.float32)
    if residuals > 1:
        total += second_share * tl.load(second + place, inside, 0.0).to(tl.float32)
    tl.store(output + place, total.to(output.dtype.element_ty), inside)


@Kernel
def _conv_epilogue(
    sums: tl.tensor,
    rows: int,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = column_vectors * VECTOR
    row, column = tile(columns, ROWS, COLUMNS)
    place, inside = row.to(tl.int64) * columns + column, (row < rows) & (column < columns)
    bias = for_channels(biases, has_biases, 0.0, column, columns)
    slope = for_channels(slopes, has_slopes, one_slope, column, columns)
    total = tl.load(sums + place, inside, 0.0).to(tl.float32)
    store_with_epilogue(
        total, place, inside, sums, bias, slope, first, second, has_silu, residuals, scale, first_share, second_share
    )


def arguments(epilogue: Epilogue, unread: Tensor) -> tuple[Argument, ...]:
    """As a kernel takes them. `unread` stands in for the tensors that `epilogue` lacks."""
    bias, slope = epilogue.bias, epilogue.slope
    slopes, one_slope = (slope, 1.0) if isinstance(slope, Tensor) else (None, slope)
    (first, first_share), (second, second_share), *_ = (*epilogue.residuals, *[(unread, 0.0)] * MOST_RESIDUALS)
    return (
        *(unread if bias is None else bias, unread if slopes is None else slopes, first, second),
        *(int(bias is not None), int(slopes is not None), int(epilogue.silu), len(epilogue.residuals)),
        *map(float, (one_slope, epilogue.scale, first_share, second_share)),
    )


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    widths = (WIDE_VECTOR, 1) if shapes.has_epilogues else ()
    return [partial(conv_epilogue, zeros(1, width, 1, 1), Epilogue()) for width in widths]


def conv_epilogue(sums: Tensor, epilogue: Epilogue) -> Tensor:
    """See `reference.conv_epilogue`."""
    sums = sums.contiguous(memory_format=torch.channels_last)
    columns = sums.shape[1]
    rows, vector = sums.numel() // columns, vector_width((columns,), (sums, *epilogue.tensors()))
    _conv_epilogue.launch(
        tile_count(rows, columns, _TILE_ROWS, _TILE_COLUMNS),
        *(sums, rows, columns // vector, *arguments(epilogue, sums)),
        warps=4,
        VECTOR=vector,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return sums
