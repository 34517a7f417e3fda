"""A matmul with bias, split and GELU as its epilogue, so that the wide result is never stored.

A tile's columns alternate between value and gate, which puts each pair in one thread's registers.
"""

from functools import partial

from torch import Tensor

from . import Samples, Shapes, Zeros
from .activations import gelu
from .language import jit, tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, vector_width

DEPTH = 64
_ROWS, _COLUMNS = 128, 64


@jit
def tile_at(index: tl.tensor, tiles_down: tl.tensor, tiles_across: tl.tensor) -> tl.tensor:
    """Row and column. Programs that run together share eight rows of tiles, which keeps their inputs in the cache."""
    band, within = index // (8 * tiles_across), index % (8 * tiles_across)
    band_height = tl.minimum(8, tiles_down - band * 8)
    return band * 8 + within % band_height, within // band_height


@Kernel
def _multiply_and_gate(
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: int,
    tiles_across: int,
    depth_steps: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns, depth = tiles_across * COLUMNS, depth_steps * DEPTH
    down, across = tile_at(tl.program_id(0), (rows + ROWS - 1) // ROWS, tiles_across)
    first_row, first_column = down * ROWS, across * COLUMNS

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
    total += tl.load(bias + source).to(tl.float32)[None, :]

    value, gate = tl.split(tl.reshape(total, (ROWS, COLUMNS, 2)))
    gated = value * gelu(gate)
    place = row[:, None] * columns + first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows - first_row)[:, None]
    tl.store(output + first_row.to(tl.int64) * columns + place, gated.to(output.dtype.element_ty), inside)


def variant(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> bool | None:
    """The layer must have a bias, and be made of whole tiles of 16-bit numbers."""
    whole = tokens.shape[-1] == weight.shape[1] and weight.shape[1] % DEPTH == 0 and len(weight) % (2 * _COLUMNS) == 0
    dense = tokens.is_contiguous() and weight.is_contiguous() and tokens.numel() > 0
    aligned = vector_width((), (tokens, weight, bias)) == WIDE_VECTOR
    halves = bias is not None and tokens.dtype == weight.dtype == bias.dtype and weight.element_size() == 2
    return True if whole and dense and aligned and halves else None


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(linear_geglu, zeros(1, DEPTH), zeros(256, DEPTH), zeros(256))] if shapes.transformers else []


def linear_geglu(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """See `reference.linear_geglu`. The inputs must have a `variant`."""
    columns, depth = len(weight) // 2, weight.shape[1]
    output = tokens.new_empty((*tokens.shape[:-1], columns))
    rows, tiles_across = output.numel() // columns, columns // _COLUMNS
    _multiply_and_gate.launch(
        ceil_div(rows, _ROWS) * tiles_across,
        *(tokens, weight, bias, output, rows, tiles_across, depth // DEPTH),
        warps=8,
        stages=3,
        VECTOR=WIDE_VECTOR,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        DEPTH=DEPTH,
    )
    return output
