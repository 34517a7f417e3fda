"""Tensors that are functions from an index to a value. The rules are written with them, much as with torch's."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .buffers import Layout
from .codegen import LANES, WARP, KernelWriter, Value, constant
from .indexing import ALL_COLUMNS, Index, Mask, Unfusable, locate, simplified_mask

ROTATION_SIZE = LANES * WARP


class Position(NamedTuple):
    """The element of a tensor that each column of a kernel's row asks for."""

    writer: KernelWriter
    indexes: tuple[Index, ...]
    mask: Mask = ALL_COLUMNS
    """The columns that ask at all. The indexes of the others may be out of range."""

    @property
    def key(self) -> Hashable:
        return *(index.key for index in self.indexes), self.mask.tobytes()

    def moved(self, *indexes: Index) -> "Position":
        return self._replace(indexes=tuple(index.simplified(self.mask) for index in indexes))

    def constant(self, value: int) -> Index:
        return Index.constant(value, self.writer.grid)

    def choose(self, mask: Mask, chosen: "Compute", other: "Compute") -> Value:
        """`chosen` in the columns of `mask`, and `other` in the rest. Neither loads anything for the other's."""
        inside, outside = self.mask & mask, self.mask & ~mask
        if not (inside.any() and outside.any()):
            return chosen(self) if inside.any() else other(self)
        return self.writer.select(inside, chosen(self._replace(mask=inside)), other(self._replace(mask=outside)))


Compute = Callable[[Position], Value]


@dataclass(frozen=True, eq=False)
class Expr:
    """It computes in fp32, and broadcasts as a tensor does."""

    shape: tuple[int, ...]
    compute: Compute

    def at(self, position: Position) -> Value:
        own = position.indexes[len(position.indexes) - len(self.shape) :]
        indexes = tuple(position.constant(0) if size == 1 else each for size, each in zip(self.shape, own, strict=True))
        is_uniform = all(index.is_uniform for index in indexes)
        position = Position(position.writer, indexes, ALL_COLUMNS if is_uniform else position.mask)
        known, key = position.writer.known, (self, position.key)
        if key not in known:
            known[key] = self.compute(position)
        return known[key]

    def __add__(self, other: "Operand") -> "Expr":
        return elementwise("{0} + {1}", self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return elementwise("{0} - {1}", self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        return self if other == 1 else elementwise("{0} * {1}", self, other)

    def sum(self) -> "Expr":
        """Like all reductions here, it is over the last axis, which is kept."""
        return self._reduced("Sum")

    def mean(self) -> "Expr":
        return self.sum() * (1 / self.shape[-1])

    def amax(self) -> "Expr":
        return self._reduced("Max")

    def without_last_axis(self) -> "Expr":
        return Expr(self.shape[:-1], lambda at: self.at(at.moved(*at.indexes, at.constant(0))))

    def unsqueezed(self, axis: int) -> "Expr":
        axis %= len(self.shape) + 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return Expr(shape, lambda at: self.at(at.moved(*at.indexes[:axis], *at.indexes[axis + 1 :])))

    def rotated(self) -> "Expr":
        """Each group of 256 along the last axis, times ConvRot's Hadamard matrix."""

        def compute(at: Position) -> Value:
            *outer, last = at.indexes
            width = len(last.along_columns())
            if width % ROTATION_SIZE or ((last.columns - np.arange(width)) % ROTATION_SIZE).any() or not at.mask.all():
                raise Unfusable("a rotated group is not one warp")
            _by_groups(at.moved(*outer, last.mapped(lambda column: column // ROTATION_SIZE)), ROTATION_SIZE)
            return at.writer.rotate(self.at(at), width)

        return Expr(self.shape, compute)

    def _reduced(self, reduction: str) -> "Expr":
        size = self.shape[-1]

        def compute(at: Position) -> Value:
            at, steps = at.moved(*at.indexes[:-1]), at.constant(0).steps
            width = max((len(index.columns) for index in at.indexes), default=1)
            if width == 1:
                row = Position(at.writer, (*at.indexes, Index(np.arange(size, dtype=np.int64), steps)))
                return at.writer.reduce_row(reduction, self.at(row), size)
            groups = _by_groups(at, size)
            within = Index(np.arange(width, dtype=np.int64) % size, steps)
            return at.writer.reduce_groups(reduction, self.at(groups.moved(*groups.indexes, within)), width, size)

        return Expr((*self.shape[:-1], 1), compute)


Operand = Expr | float


def filled(number: float) -> Expr:
    return Expr((), lambda _: constant(number))


def elementwise(template: str, *operands: Operand) -> Expr:
    """`template` is a C expression, with `{0}` for the first operand."""
    tensors = [each if isinstance(each, Expr) else filled(each) for each in operands]
    shape = np.broadcast_shapes(*(each.shape for each in tensors))
    return Expr(shape, lambda at: at.writer.apply(template, *(each.at(at) for each in tensors)))


def joined(parts: Sequence[Expr], axis: int) -> Expr:
    """Like `torch.cat`."""
    first, *rest = parts
    if not rest:
        return first
    others, axis = joined(rest, axis), axis % len(first.shape)
    size = first.shape[axis]

    def compute(at: Position) -> Value:
        before, index, after = at.indexes[:axis], at.indexes[axis], at.indexes[axis + 1 :]
        inside, _ = locate(Layout((size,), (1,)), index, at.writer.grid, at.mask)
        shifted = Index(index.columns - size, index.steps)
        return at.choose(inside, first.at, lambda there: others.at(there.moved(*before, shifted, *after)))

    return Expr((*first.shape[:axis], size + others.shape[axis], *first.shape[axis + 1 :]), compute)


def repeated(tensor: Expr, counts: Sequence[int]) -> Expr:
    """Like `Tensor.repeat`."""
    shape = (1,) * (len(counts) - len(tensor.shape)) + tensor.shape

    def compute(at: Position) -> Value:
        copies = (Layout((count, size), (size, 1)) for count, size in zip(counts, shape, strict=True))
        found = (locate(each, index, at.writer.grid, at.mask) for each, index in zip(copies, at.indexes, strict=True))
        return tensor.at(at.moved(*(indexes[1] for _, indexes in found)))

    return Expr(tuple(count * size for count, size in zip(counts, shape, strict=True)), compute)


def _by_groups(at: Position, size: int) -> Position:
    """The same position, for whole groups of `size` columns. Within a group all indexes must be equal."""
    width = max(len(index.columns) for index in at.indexes)
    if width == 1:
        return at
    if width % size:
        raise Unfusable("a row does not hold whole groups")
    asking = np.broadcast_to(at.mask, width).reshape(-1, size)
    leaders = np.repeat(np.arange(0, width, size) + asking.argmax(1), size)
    indexes = tuple(each if each.is_uniform else Index(each.columns[leaders], each.steps) for each in at.indexes)
    if any(((old.columns != new.columns) & at.mask).any() for old, new in zip(at.indexes, indexes, strict=True)):
        raise Unfusable("the columns of a group are not neighbours")
    return Position(at.writer, indexes, simplified_mask(np.repeat(asking.any(1), size)))
