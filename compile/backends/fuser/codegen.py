"""Stage 4: writes one kernel as CUDA C. Addresses, row counts and row strides are left out of the text."""

import functools
import math
import struct
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .buffers import ALIGNMENT, Buffer
from .formulas import condition_for, formula_for
from .indexing import ALL_COLUMNS, Columns, Grid, Index, Mask, Unfusable, masked

KERNEL_NAME = "quickstep_rows"
LANES = 8
WARP = 32
WIDEST_ROW = 32768
GRID_LIMITS = (2**31 - 1, 65535, 65535)
_WIDEST_WINDOW = 32
"""Elements that one vector may read of one tensor. Those are RoPE's 2 x 2 matrices for eight columns."""
_MOST_OPERANDS = 128
_ROUNDING = {
    torch.bfloat16: "round_to_bfloat16({0})",
    torch.float16: "round_to_float16({0})",
    torch.int8: "truncf({0})",
}
ROUND_TO_WHOLE = "rintf({0})"


class Kernel(NamedTuple):
    threads: int
    body: str

    @property
    def source(self) -> str:
        return f"#define THREADS {self.threads}\n{_prelude()}\n{self.body}"


class Operand(NamedTuple):
    """In the first row, the kernel reads or writes at most the `span` elements from `offset` on."""

    buffer: Buffer
    offset: int
    span: int
    steps: tuple[int, ...]
    outer_stride: int
    is_written: bool


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    grid: Grid
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Value:
    """One float for each column of a row, or one for the whole row if `width` is 1."""

    text: str
    width: int = 1
    fits: torch.dtype = torch.float32
    """A type that holds the value exactly."""
    unrounded: "Value | None" = None
    """Storing that value as `fits` gives the same bits, with less work."""
    loaded_from: tuple[Buffer, Index] | None = None


def constant(number: float) -> Value:
    with np.errstate(over="ignore"):
        (bits,) = struct.unpack("I", np.float32(number).tobytes())
    return Value(f"__uint_as_float({bits:#x}) /* {number} */")


class KernelWriter:
    """Each method adds statements and returns their value. A statement that is already there is not added again."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.known: dict[Hashable, Value] = {}
        """For callers, so that they work out each value once."""
        self.reads: list[tuple[Buffer, Index, Mask]] = []
        self._names: dict[str, str] = {}
        self._statements: list[str] = []
        self._stores: list[str] = []
        self._operands: dict[Operand, int] = {}
        self._widest = LANES

    def apply(self, template: str, *values: Value) -> Value:
        """`template` is a C expression, with `{0}` for the first value."""
        result = self._define(template.format(*(each.text for each in values)), max(each.width for each in values))
        return replace(result, fits=torch.int8, unrounded=values[0]) if template == ROUND_TO_WHOLE else result

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        """As if the value were stored as `dtype`. Nothing reads fp8, so that rounding is left to the store."""
        if dtype == value.fits or dtype not in _ROUNDING:
            return value
        unrounded = value if dtype.is_floating_point else None
        return replace(self.apply(_ROUNDING[dtype], value), fits=dtype, unrounded=unrounded)

    def select(self, mask: Mask, chosen: Value, other: Value) -> Value:
        lanes = self._by_vector(mask)
        if (lanes.all(1) == lanes.any(1)).all():
            condition = condition_for(lanes[:, 0])
        else:
            bits = lanes @ (1 << np.arange(LANES))
            condition = f"({formula_for(bits, np.ones_like(lanes[:, 0])).text()} >> j & 1)"
        result = self._define(f"{condition} ? {chosen.text} : {other.text}", len(mask))
        return replace(result, fits=chosen.fits) if chosen.fits == other.fits else result

    def reduce_row(self, reduction: str, value: Value, width: int) -> Value:
        """`reduction` is `Sum` or `Max`."""
        self._require_width(width)
        name = self._add(
            f"float @ = {reduction}::start(); __shared__ float @_warps[THREADS / 32];",
            f"EACH({width}) if (IS_WITHIN({width})) @ = {reduction}::join(@, {value.text});",
            f"@ = across_row<{reduction}>(@, @_warps);",
        )
        return Value(name)

    def reduce_groups(self, reduction: str, value: Value, width: int, group: int) -> Value:
        """Each column gets the result of its own `group` of neighbouring columns, such as a head."""
        if group % LANES or WARP % (group // LANES):
            raise Unfusable("a group of columns does not divide a warp")
        self._require_width(width)
        name = self._add(
            f"float @[CHUNKS({width})]; EACH_CHUNK({width}) @[c] = {reduction}::start();",
            f"EACH({width}) @[c] = {reduction}::join(@[c], {value.text});",
            f"EACH_CHUNK({width}) @[c] = across_threads<{reduction}, {group // LANES}>(@[c]);",
        )
        return Value(f"{name}[c]", width)

    def rotate(self, value: Value, width: int) -> Value:
        return self._define(value.text, width, f"EACH_CHUNK({width}) rotate256(@[c]);")

    def load(self, buffer: Buffer, address: Index, mask: Mask) -> Value:
        """Each vector loads an aligned window of elements, from which its lanes pick in one order for all vectors."""
        address, kind = address.simplified(mask), _type_name(buffer)
        self.reads.append((buffer, address, mask))
        if address.is_uniform:
            value = self._define(f"to_float(*{self._pointer(buffer, address.columns, address.steps, 1)})", 1)
            return replace(value, fits=buffer.dtype)
        width, offsets = len(address.columns), self._by_vector(address.columns)
        lanes = np.broadcast_to(mask, width).reshape(offsets.shape)
        used, starts = np.asarray(lanes.any(1)), offsets.min(1, where=lanes, initial=buffer.layout.end)
        picks = (offsets - starts[:, None]).max(0, where=lanes, initial=0)
        if ((offsets != starts[:, None] + picks) & lanes).any() or picks.max() >= _WIDEST_WINDOW:
            raise Unfusable("neighbouring columns lie far apart in memory")
        first = int(starts[used][0])
        per_pack = math.gcd(
            *(buffer.alignment // buffer.dtype.itemsize, buffer.layout.end, *address.steps),
            *(int(np.gcd.reduce(starts[used] - first)), 1 << int(picks.max()).bit_length()),
        )
        picks, starts = picks + first % per_pack, starts - first % per_pack
        packs = int(picks.max()) // per_pack + 1
        pointer = self._pointer(buffer, starts, address.steps, packs * per_pack, used)
        window = self._add(
            f"Pack<{kind}, {per_pack}> @[CHUNKS({width})][{packs}] = {{}};",
            f"EACH_CHUNK({width}) if (IS_WITHIN({width}) && {condition_for(used)}) load(@[c], {pointer});",
        )
        pick = self._add(f"constexpr int @[] = {{{', '.join(map(str, picks))}}};") + "[j]"
        value = self._define(f"{window}[c][{pick} / {per_pack}][{pick} % {per_pack}]", width)
        return replace(value, fits=buffer.dtype, loaded_from=(buffer, address) if mask.all() else None)

    def store(self, buffer: Buffer, address: Index, value: Value) -> None:
        value = value.unrounded if value.unrounded and value.fits == buffer.dtype else value
        if address.is_uniform:
            pointer = self._pointer(buffer, address.columns, address.steps, 1, is_written=True)
            self._stores.append(f"if (threadIdx.x == 0) store_one({pointer}, {value.text});")
            return
        width, offsets = len(address.columns), self._by_vector(address.columns)
        starts, per_pack = offsets[:, 0], min(LANES, ALIGNMENT // buffer.dtype.itemsize)
        aligned = math.gcd(buffer.alignment // buffer.dtype.itemsize, int(np.gcd.reduce(starts)), *address.steps)
        if (offsets != starts[:, None] + np.arange(LANES)).any() or aligned % per_pack:
            raise Unfusable("a result is not written in aligned vectors")
        pointer = self._pointer(buffer, starts, address.steps, LANES, is_written=True)
        vector = self._define(value.text, width).text.removesuffix("[j]")
        self._stores.append(f"EACH_CHUNK({width}) if (IS_WITHIN({width})) store({pointer}, {vector});")

    def finish(self) -> Launch:
        """All stores come last. In place they wait for all loads, since threads read each other's columns."""
        spare = len(GRID_LIMITS) - len(self.grid)
        if spare < 0 or any(map(int.__gt__, self.grid, GRID_LIMITS)) or len(self._operands) > _MOST_OPERANDS:
            raise Unfusable("a launch has too many rows or operands")
        is_in_place = any(each.is_written and each.buffer is read[0] for each in self._operands for read in self.reads)
        statements = (*self._statements, *["__syncthreads();"] * is_in_place, *self._stores)
        head = f"void __launch_bounds__(THREADS) {KERNEL_NAME}(const Operands<{len(self._operands)}> operands)"
        body = f'extern "C" __global__ {head} {{\n' + "".join(f"  {line}\n" for line in statements) + "}\n"
        operands = tuple(each._replace(steps=each.steps + (0,) * spare) for each in self._operands)
        return Launch(Kernel(_threads_for(self._widest), body), self.grid + (1,) * spare, operands)

    def _pointer(
        self,
        buffer: Buffer,
        starts: Columns,
        steps: tuple[int, ...],
        window: int,
        used: Mask = ALL_COLUMNS,
        is_written: bool = False,
    ) -> str:
        """The address of each vector's `window` of elements. No launch can leave its buffer, as is checked here."""
        offset, end = int(masked(starts, used).min()), int(masked(starts, used).max()) + window
        if offset < 0 or end + Index(starts, steps).reach(self.grid) > buffer.layout.end or max(steps, default=0) >> 32:
            raise Unfusable("a vector would reach past the end of a tensor")
        formula = formula_for(starts - offset, np.broadcast_to(used, len(starts)))
        outer_stride = formula.stride if formula.period > 1 else 0
        operand = Operand(buffer, offset, end - offset, steps, outer_stride, is_written)
        name = f"operands.at[{self._operands.setdefault(operand, len(self._operands))}]"
        within = formula.text(f"(long long){name}.outer" if outer_stride else None)
        return f"(row_of<{_type_name(buffer)}>({name}) + {within})"

    def _by_vector(self, columns: np.ndarray) -> np.ndarray:
        self._require_width(len(columns))
        return columns.reshape(-1, LANES)

    def _require_width(self, width: int) -> None:
        if width % LANES or not 0 < width <= WIDEST_ROW:
            raise Unfusable(f"a row is {width} wide")
        self._widest = max(self._widest, width)

    def _define(self, expression: str, width: int, *more: str) -> Value:
        if width == 1:
            return Value(self._add(f"const float @ = {expression};"))
        name = self._add(f"float @[CHUNKS({width})][8]; EACH({width}) @[c][j] = {expression};", *more)
        return Value(f"{name}[c][j]", width)

    def _add(self, *statements: str) -> str:
        """`@` stands for the name that the statements define."""
        if (text := "".join(statements)) not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self._statements += [each.replace("@", self._names[text]) for each in statements]
        return self._names[text]


def _threads_for(width: int) -> int:
    """Up to four chunks for each thread, at least four warps if the row has work for them, and few idle threads."""
    warps = math.ceil(width / (LANES * WARP))
    choices = [(math.ceil(warps / chunks), chunks) for chunks in (4, 3, 2, 1)]
    possible = [(count, chunks) for count, chunks in choices if min(warps, 4) <= count <= WARP]
    return WARP * min(possible, key=lambda choice: math.prod(choice) > 1.1 * warps)[0]


def _type_name(buffer: Buffer) -> str:
    return str(buffer.dtype).removeprefix("torch.")


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text("utf-8")
