"""A residual add and the LayerNorm that follows it, in one pass over the tokens."""

import torch
import triton.language as tl
from torch import Tensor

from .launch import Kernel, ceil_div, next_power_of_two, vector_width

_TILE_ELEMENTS = 4096


@Kernel
def _add_and_normalise(
    tokens: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    eps: float,
    has_update: int,
    rows: int,
    column_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = column_vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    place = row[:, None] * columns + column[None, :]
    updated = inside & (has_update != 0)

    values = tl.load(tokens + place, inside, 0.0).to(tl.float32)
    values += tl.load(update + place, updated, 0.0).to(tl.float32)
    scale = tl.load(weight + column[None, :], (column < columns)[None, :], 0.0).to(tl.float32)
    offset = tl.load(bias + column[None, :], (column < columns)[None, :], 0.0).to(tl.float32)
    tl.store(total + place, values.to(total.dtype.element_ty), updated)
    deviation = tl.where(inside, values - (tl.sum(values, 1) / columns)[:, None], 0.0)
    inverse_spread = tl.rsqrt(tl.sum(deviation * deviation, 1) / columns + eps)
    normed = deviation * inverse_spread[:, None] * scale + offset
    tl.store(output + place, normed.to(output.dtype.element_ty), inside)


def layer_norm(
    tokens: Tensor, weight: Tensor, bias: Tensor, eps: float, *, update: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """See `reference.layer_norm`."""
    tokens = tokens.contiguous()
    update = None if update is None else update.expand_as(tokens).contiguous()
    total = tokens if update is None else torch.empty_like(tokens)
    output = torch.empty_like(tokens)
    columns = tokens.shape[-1]
    rows = tokens.numel() // columns
    tile_columns = next_power_of_two(columns)
    tile_rows = max(1, _TILE_ELEMENTS // tile_columns)
    vector = vector_width((columns,), (tokens, update, weight, bias))
    _add_and_normalise.launch(
        ceil_div(rows, tile_rows),
        *(tokens, tokens if update is None else update, weight, bias, total, output),
        *(float(eps), int(update is not None), rows, columns // vector),
        warps=4,
        VECTOR=vector,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return total, output
