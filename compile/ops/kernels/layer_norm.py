"""LayerNorm, which also starts the residual sum that the next matmul accumulates into.

A row is held as a power of two and the rest, because the usual widths are 5/8 of the next one.
"""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, next_power_of_two, vector_width

_HEAD_ELEMENTS_PER_WARP = 1024


@Kernel
def _layer_norm(
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    next_bias: tl.tensor,
    output: tl.tensor,
    residual: tl.tensor,
    eps: float,
    rows: int,
    column_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    columns = column_vectors * VECTOR
    first_row = tl.program_id(0) * ROWS
    start, row = first_row.to(tl.int64) * columns, tl.arange(0, ROWS)[:, None]
    tokens, output, residual = tokens + start, output + start, residual + start
    head, tail = tl.arange(0, HEAD)[None, :], HEAD + tl.arange(0, TAIL)[None, :]
    in_head, in_row = row < rows - first_row, tail < columns
    in_tail = in_head & in_row

    front = tl.load(tokens + row * columns + head, in_head, 0.0).to(tl.float32)
    back = tl.load(tokens + row * columns + tail, in_tail, 0.0).to(tl.float32)
    front_scale, back_scale = tl.load(weight + head), tl.load(weight + tail, in_row, 0.0)
    front_offset, back_offset = tl.load(bias + head), tl.load(bias + tail, in_row, 0.0)
    front_next, back_next = tl.load(next_bias + head), tl.load(next_bias + tail, in_row, 0.0)
    tl.store(residual + row * columns + head, front + front_next, in_head)
    tl.store(residual + row * columns + tail, back + back_next, in_tail)

    mean = ((tl.sum(front, 1) + tl.sum(back, 1)) / columns)[:, None]
    front, back = front - mean, tl.where(in_row, back - mean, 0.0)
    inverse_spread = tl.rsqrt((tl.sum(front * front, 1) + tl.sum(back * back, 1)) / columns + eps)[:, None]
    tl.store(output + row * columns + head, front * inverse_spread * front_scale + front_offset, in_head)
    tl.store(output + row * columns + tail, back * inverse_spread * back_scale + back_offset, in_tail)


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    widths = {width for width, _ in shapes.transformers}
    return [partial(layer_norm, zeros(1, width), zeros(width), zeros(width), 1.0, zeros(width)) for width in widths]


def layer_norm(tokens: Tensor, weight: Tensor, bias: Tensor, eps: float, next_bias: Tensor) -> tuple[Tensor, Tensor]:
    """See `reference.layer_norm`."""
    tokens, columns = tokens.contiguous(), len(weight)
    if tokens.shape[-1] != columns:
        raise ValueError(f"{tokens.shape[-1]} channels do not fit {columns} weights")
    output, residual = torch.empty_like(tokens), torch.empty_like(tokens)
    rows, head = tokens.numel() // columns, next_power_of_two(columns + 1) // 2
    tile_rows = max(2, _HEAD_ELEMENTS_PER_WARP // head)
    vector = vector_width((columns,), (tokens, weight, bias, next_bias))
    _layer_norm.launch(
        ceil_div(rows, tile_rows),
        *(tokens, weight, bias, next_bias, output, residual, float(eps), rows, columns // vector),
        warps=min(8, ceil_div(tile_rows * head, _HEAD_ELEMENTS_PER_WARP)),
        VECTOR=vector,
        ROWS=tile_rows,
        HEAD=head,
        TAIL=next_power_of_two(max(WIDE_VECTOR, columns - head)),
    )
    return output, residual
