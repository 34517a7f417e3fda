"""`linear_geglu` for cards with a tensor memory accelerator (TMA), which copies whole tiles.

One program on each multiprocessor works through many tiles, and fetches the next while it gates one.
"""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from . import linear_geglu as portable
from .activations import gelu
from .language import tl
from .launch import WIDE_VECTOR, Kernel, ceil_div
from .linear_geglu import tile_at

_ROWS = _COLUMNS = 128
_INTERPRETED_PROGRAMS = 3


@Kernel
def _multiply_and_gate_tiles(
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tiles_down: int,
    tiles_across: int,
    depth_steps: int,
    programs: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Fetching runs ahead of gating, which therefore counts the tiles for itself.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles_down * tiles_across, programs, flatten=True):
        down, across = tile_at(tile, tiles_down, tiles_across)
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range(depth_steps):
            left = tokens.load([down * ROWS, step * DEPTH])
            right = weight.load([0, across * COLUMNS, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(left, right.T, total)
        finished += programs
        down, across = tile_at(finished, tiles_down, tiles_across)
        value, gate = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        column = across * COLUMNS + tl.arange(0, COLUMNS)
        value += tl.load(bias + column).to(tl.float32)[None, :]
        gate += tl.load(bias + tiles_across * COLUMNS + column).to(tl.float32)[None, :]
        output.store([down * ROWS, across * COLUMNS], (value * gelu(gate)).to(output.dtype))


def variant(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> bool | None:
    return portable.variant(tokens, weight, bias) if len(weight) % (2 * _COLUMNS) == 0 else None


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(linear_geglu, *sample.args) for sample in portable.samples(shapes, zeros)]


def linear_geglu(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """See `reference.linear_geglu`. The inputs must have a `variant`."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # New in Triton 3.4.

    columns, depth = len(weight) // 2, weight.shape[1]
    output = tokens.new_empty((*tokens.shape[:-1], columns))
    tiles_down, tiles_across = ceil_div(output.numel() // columns, _ROWS), columns // _COLUMNS
    card = torch.cuda.get_device_properties(tokens.device) if tokens.is_cuda else None
    programs = min(tiles_down * tiles_across, card.multi_processor_count if card else _INTERPRETED_PROGRAMS)
    _multiply_and_gate_tiles.launch(
        programs,
        TensorDescriptor.from_tensor(tokens.view(-1, depth), [_ROWS, portable.DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, columns, depth), [2, _COLUMNS, portable.DEPTH]),
        bias,
        TensorDescriptor.from_tensor(output.view(-1, columns), [_ROWS, _COLUMNS]),
        *(tiles_down, tiles_across, depth // portable.DEPTH, programs),
        warps=8,
        stages=3,
        VECTOR=WIDE_VECTOR,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        DEPTH=portable.DEPTH,
    )
    return output
