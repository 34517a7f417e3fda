"""Unpacks a GGUF weight in one pass.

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
    source = tl.minimum(row, groups - 1)
    block, group = data + (source // (VALUES // 16)).to(tl.int64) * BYTES, source % (VALUES // 16)
    if VALUES == 32:
        values = _small_block(block, group, lane, BITS, BYTES)
    else:
        values = _large_block(block, group, lane, BITS, BYTES)
    tl.store(output + row.to(tl.int64) * 16 + lane, values.to(output.dtype.element_ty), row < groups)


def samples(shapes: Shapes, zeros: Zeros) -> Samples:
    return [partial(unpack, zeros(size).byte(), name, zeros(1).dtype) for name, (_, _, size) in BLOCKS.items()]


def unpack(data: Tensor, packing: str, dtype: torch.dtype) -> Tensor:
    """The values in `data`, whose bytes are whole blocks of the type `packing`, as one row."""
    bits, values, size = BLOCKS[packing]
    data = data.contiguous().view(torch.uint8)
    if vector_width((), (data,)) != WIDE_VECTOR:
        data = data.clone()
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
