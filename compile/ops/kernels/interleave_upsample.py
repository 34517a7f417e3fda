"""Interleaves the four phases of a folded upsample, and adds the bias."""

from functools import partial

from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import tl
from .launch import WIDE_VECTOR, Kernel, vector_width
from .tiles import tile, tile_count

_TILE_ROWS = 32
_TILE_COLUMNS = 128


@Kernel
def _interleave_upsample(
    phases: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: int,
    height: int,
    width: int,
    channel_vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channels = channel_vectors * VECTOR
    row, column = tile(channels, ROWS, COLUMNS)
    x, y, picture = row % (2 * width), row // (2 * width) % (2 * height), row // (4 * width * height)
    pixel = (picture * (height + 1) + (y + 1) // 2) * (width + 1) + (x + 1) // 2
    source = (pixel.to(tl.int64) * 4 + y % 2 * 2 + x % 2) * channels + column
    inside = (row < rows) & (column < channels)
    total = tl.load(phases + source, inside, 0.0).to(tl.float32)
    total += tl.load(bias + column, column < channels, 0.0).to(tl.float32)
    tl.store(output + row.to(tl.int64) * channels + column, total.to(output.dtype.element_ty), inside)


def samples(_: Shapes, zeros: Zeros) -> Samples:
    return [partial(interleave_upsample, zeros(1, 2, 2, 4 * WIDE_VECTOR), zeros(WIDE_VECTOR))]


def interleave_upsample(phases: Tensor, bias: Tensor) -> Tensor:
    """See `reference.interleave_upsample`."""
    phases = phases.contiguous()
    pictures, height, width, channels = len(phases), phases.shape[1] - 1, phases.shape[2] - 1, len(bias)
    output = phases.new_empty((pictures, 2 * height, 2 * width, channels))
    rows, vector = output.numel() // channels, vector_width((channels,), (phases, bias))
    _interleave_upsample.launch(
        tile_count(rows, channels, _TILE_ROWS, _TILE_COLUMNS),
        *(phases, bias, output, rows, height, width, channels // vector),
        warps=4,
        VECTOR=vector,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return output
