"""Unpacks a GGUF weight in one pass, and can add a LoRA in that pass.

Every type is cut into groups of 16 values, each a small whole number times the group's scale, plus its offset.
"""

from functools import partial

import torch
from torch import Tensor

from . import Samples, Shapes, Zeros
from .language import jit, tl
from .launch import WIDE_VECTOR, Kernel, ceil_div, vector_width

BLOCKS = {
    "Q4_0": (4, 32, 18),
    "Q4_1": (4, 32, 20),
    "Q5_0": (5, 32, 22),
    "Q5_1": (5, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q2_K": (2, 256, 84),
    "Q3_K": (3, 256, 110),
    "Q4_K": (4, 256, 144),
    "Q5_K": (5, 256, 176),
    "Q6_K": (6, 256, 210),
}
"""The bits of a value, and the values and the bytes in a block."""
_GROUP = 16
_GROUPS_OF_A_PROGRAM = 256
TILE_ROWS, TILE_COLUMNS = 32, 256
"""With a LoRA, the weight's sides must be multiples of these."""


@jit
def _bits(place: tl.tensor, shift: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (tl.load(place).to(tl.int32) >> shift) & ((1 << COUNT) - 1)


@jit
def _signed(place: tl.tensor) -> tl.tensor:
    return (_bits(place, 0, 8) ^ 128) - 128


@jit
def _half(place: tl.tensor) -> tl.tensor:
    both = _bits(place, 0, 8) | (_bits(place + 1, 0, 8) << 8)
    return both.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _small_block(
    block: tl.tensor, group: tl.tensor, lane: tl.tensor, BITS: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """A scale, perhaps an offset, perhaps 32 fifth bits, and the values."""
    if BITS == 8:
        values = _signed(block + 2 + group * 16 + lane) * _half(block)
    else:
        steps = _bits(block + BYTES - 16 + lane, group * 4, 4)
        if BITS == 5:
            steps |= _bits(block + BYTES - 20 + group * 2 + lane // 8, lane % 8, 1) << 4
        if BYTES == BITS * 4 + 4:
            values = steps * _half(block) + _half(block + 2)
        else:
            values = (steps - (1 << (BITS - 1))) * _half(block)
    return values


@jit
def _large_block(
    block: tl.tensor, group: tl.tensor, lane: tl.tensor, BITS: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """A K type, whose groups have small scales of their own."""
    run, column = group // 2, group % 2 * 16 + lane
    half, quarter = run // 4, run % 4
    if BITS == 2:
        steps = _bits(block + 16 + half * 32 + column, quarter * 2, 2)
        scale, offset = _bits(block + group, 0, 4) * _half(block + 80), _bits(block + group, 4, 4) * _half(block + 82)
        values = steps * scale - offset
    elif BITS == 3:
        steps = _bits(block + 32 + half * 32 + column, quarter * 2, 2) | (_bits(block + column, run, 1) << 2)
        small = _bits(block + 96 + group % 8, half * 4, 4) | (_bits(block + 104 + group % 4, group // 4 * 2, 2) << 4)
        values = (steps - 4) * ((small - 32) * _half(block + 108))
    elif BITS == 6:
        low = _bits(block + half * 64 + quarter % 2 * 32 + column, quarter // 2 * 4, 4)
        steps = low | (_bits(block + 128 + half * 32 + column, quarter * 2, 2) << 4)
        values = (steps - 32) * (_signed(block + 192 + group) * _half(block + 208))
    else:
        steps = _bits(block + BYTES - 128 + run // 2 * 32 + column, run % 2 * 4, 4)
        if BITS == 5:
            steps |= _bits(block + 16 + column, run, 1) << 4
        scales, offsets = _bits(block + 4 + quarter, 0, 8), _bits(block + 8 + quarter, 0, 8)
        later = _bits(block + 12 + quarter, 0, 8)
        scale = tl.where(half == 0, scales & 63, (later & 15) | (scales >> 6 << 4)) * _half(block)
        offset = tl.where(half == 0, offsets & 63, (later >> 4) | (offsets >> 6 << 4)) * _half(block + 2)
        values = steps * scale - offset
    return values


@jit
def _values(
    data: tl.tensor, source: tl.tensor, BITS: tl.constexpr, VALUES: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """One row of 16 for each of the groups in the column `source`."""
    lane = tl.arange(0, 16)[None, :]
    block, group = data + (source // (VALUES // 16)).to(tl.int64) * BYTES, source % (VALUES // 16)
    if VALUES == 32:
        values = _small_block(block, group, lane, BITS, BYTES)
    else:
        values = _large_block(block, group, lane, BITS, BYTES)
    return values


@Kernel
def _unpack_gguf(
    data: tl.tensor,
    output: tl.tensor,
    groups: int,
    VECTOR: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, 16)[None, :]
    values = _values(data, tl.minimum(row, groups - 1), BITS, VALUES, BYTES)
    tl.store(output + row.to(tl.int64) * 16 + lane, values.to(output.dtype.element_ty), row < groups)


@Kernel
def _unpack_gguf_with_lora(
    data: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    output: tl.tensor,
    tiles_across: int,
    rank: int,
    strength: float,
    VECTOR: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tiles_across * COLUMNS
    first_row, first_column = tl.program_id(0) // tiles_across * ROWS, tl.program_id(0) % tiles_across * COLUMNS
    row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    change = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, rank, 16):
        step = first + tl.arange(0, 16)
        ups = tl.load(up + row * rank + step[None, :], step[None, :] < rank, 0.0)
        change = tl.dot(ups, tl.load(down + step[:, None] * columns + column, step[:, None] < rank, 0.0), change)
    # The tile is then seen as the groups that it is made of, so that each group's scale is read once.
    group = tl.arange(0, ROWS * COLUMNS // 16)[:, None]
    source = (first_row + group // (COLUMNS // 16)) * (columns // 16) + first_column // 16 + group % (COLUMNS // 16)
    change = tl.reshape((change * strength).to(output.dtype.element_ty), (ROWS * COLUMNS // 16, 16))
    values = _values(data, source, BITS, VALUES, BYTES) + change.to(tl.float32)
    tl.store(output + source.to(tl.int64) * 16 + tl.arange(0, 16)[None, :], values.to(output.dtype.element_ty))


def lora_samples(zeros: Zeros) -> Samples:
    up, down = zeros(TILE_ROWS, 1), zeros(1, TILE_COLUMNS)
    stored = {name: zeros(TILE_ROWS * TILE_COLUMNS // values * size) for name, (_, values, size) in BLOCKS.items()}
    return [partial(unpack_with_lora, data.byte(), name, up, down, 1.0) for name, data in stored.items()]


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(unpack, zeros(size).byte(), name, zeros(1).dtype) for name, (_, _, size) in BLOCKS.items()]


def unpack(data: Tensor, packing: str, dtype: torch.dtype) -> Tensor:
    """The values in `data`, whose bytes are whole blocks of the type `packing`, as one row."""
    bits, values, size = BLOCKS[packing]
    data = _aligned(data).view(torch.uint8)
    output = data.new_empty(data.numel() // size * values, dtype=dtype)
    groups = len(output) // _GROUP
    _unpack_gguf.launch(
        ceil_div(groups, _GROUPS_OF_A_PROGRAM),
        *(data, output, groups),
        warps=8,
        VECTOR=WIDE_VECTOR,
        BITS=bits,
        VALUES=values,
        BYTES=size,
        GROUPS=_GROUPS_OF_A_PROGRAM,
    )
    return output


def unpack_with_lora(data: Tensor, packing: str, up: Tensor, down: Tensor, strength: float) -> Tensor:
    """The matrix in `data` plus `strength * up @ down`, in the type of those two."""
    bits, values, size = BLOCKS[packing]
    output, across = up.new_empty(len(up), down.shape[1]), down.shape[1] // TILE_COLUMNS
    _unpack_gguf_with_lora.launch(
        len(up) // TILE_ROWS * across,
        *(_aligned(data).view(torch.uint8), _aligned(up), _aligned(down), output, across, len(down), float(strength)),
        warps=8,
        VECTOR=WIDE_VECTOR,
        BITS=bits,
        VALUES=values,
        BYTES=size,
        ROWS=TILE_ROWS,
        COLUMNS=TILE_COLUMNS,
    )
    return output


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if vector_width((), (tensor,)) == WIDE_VECTOR else tensor.clone()
