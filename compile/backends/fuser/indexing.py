"""Indexes as functions of a kernel's row and column.

One thread block works on one row, and the rows form a grid of up to three axes. An index is linear in the row's
coordinates, so row counts and strides can be a kernel's arguments. Along the columns an index is a plain array of
numbers, so any view of a row is worked out exactly, with no algebra.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .buffers import Layout

Columns = NDArray[np.int64]
Mask = NDArray[np.bool_]
Grid = tuple[int, ...]
"""The number of rows along each axis. The first axis is the innermost."""

ALL_COLUMNS: Mask = np.ones(1, dtype=np.bool_)


class Unfusable(Exception):
    """No row kernel can compute this value. The operator at fault is left to torch."""

    op: Hashable = None


@dataclass
class CutGrid(Exception):
    """The rows from `at` on read other tensors than those before, as in a join. Each part gets its own launch."""

    axis: int
    at: int


@dataclass
class SplitAxis(Exception):
    """One axis of the grid runs over two of a tensor's, such as batch and token. The inner one has this `size`."""

    axis: int
    size: int


@dataclass(frozen=True, eq=False)
class Index:
    """Its value is `columns[column] + sum(steps * row)`."""

    columns: Columns
    """It has one element if all columns have the same index."""
    steps: tuple[int, ...]

    @classmethod
    def constant(cls, value: int, grid: Grid) -> "Index":
        return cls(np.array([value], dtype=np.int64), (0,) * len(grid))

    @cached_property
    def key(self) -> Hashable:
        return self.columns.tobytes(), self.steps

    @property
    def is_uniform(self) -> bool:
        return len(self.columns) == 1

    def reach(self, grid: Grid) -> int:
        """What the last row adds."""
        return sum(step * (count - 1) for step, count in zip(self.steps, grid, strict=True))

    def along_columns(self) -> Columns:
        if any(self.steps):
            raise Unfusable("an axis that must lie within a row differs from row to row")
        return self.columns

    def mapped(self, function: Callable[[Columns], Columns]) -> "Index":
        return Index(function(self.along_columns()), self.steps)

    def simplified(self, mask: Mask) -> "Index":
        used = masked(self.columns, mask)
        return Index(used[:1], self.steps) if used.min() == used.max() else self


def masked(columns: Columns, mask: Mask) -> Columns:
    return columns[mask] if len(columns) > 1 and len(mask) > 1 else columns


def simplified_mask(mask: Mask) -> Mask:
    return ALL_COLUMNS if mask.all() else mask


def address_of(layout: Layout, indexes: Sequence[Index], grid: Grid) -> Index:
    address = Index.constant(layout.offset, grid)
    for axis in layout.axes:
        index, stride = indexes[axis], layout.strides[axis]
        steps = tuple(old + stride * new for old, new in zip(address.steps, index.steps, strict=True))
        address = Index(address.columns + stride * index.columns, steps)
    return address


def locate(layout: Layout, address: Index, grid: Grid, mask: Mask) -> tuple[Mask, list[Index]]:
    """The columns of `mask` whose address is an element of `layout`, and that element's indexes.

    The answer holds for all rows. If no answer does, `CutGrid` or `SplitAxis` says how to change the grid.
    """
    rest, indexes = Index(address.columns - layout.offset, address.steps), [Index.constant(0, grid)] * len(layout.shape)
    inside = mask & (rest.columns + rest.reach(grid) >= 0) & (address.columns < layout.end)
    if not inside.any():
        return inside, indexes
    if layout.overlaps_itself:
        raise Unfusable("a tensor that overlaps itself is written to")
    for axis in reversed(layout.axes):
        stride = layout.strides[axis]
        quotients, remainders = np.divmod(rest.columns, stride)
        indexes[axis] = Index(quotients, tuple(step // stride for step in rest.steps))
        rest = Index(remainders, tuple(step % stride for step in rest.steps))
        _require_one_side(rest, stride, grid, inside, wraps=True)
    bounded = [(rest, 1), *((indexes[axis], layout.shape[axis]) for axis in layout.axes)]
    for index, size in bounded:
        inside = inside & (index.columns + index.reach(grid) >= 0) & (index.columns < size)
    if not inside.any():
        return inside, indexes
    for index, size in bounded:
        _require_one_side(index, 0, grid, inside)
        _require_one_side(index, size, grid, inside)
    return inside, [index.simplified(inside) for index in indexes]


def _require_one_side(index: Index, limit: int, grid: Grid, mask: Mask, wraps: bool = False) -> None:
    """In each column, `index` must be below `limit` in all rows, or in none."""
    reach = index.reach(grid)
    if not reach or not (crosses := mask & (index.columns < limit) & (index.columns + reach >= limit)).any():
        return
    axis = max((axis for axis, count in enumerate(grid) if count > 1), key=index.steps.__getitem__)
    step, count = index.steps[axis], grid[axis]
    period = limit // step
    if wraps and limit % step == 0 and 1 < period < count and count % period == 0:
        raise SplitAxis(axis, period)
    highest_in_first_row = int(masked(index.columns, crosses).max()) + reach - step * (count - 1)
    raise CutGrid(axis, max(1, -((highest_in_first_row - limit) // step)))
