"""Stage 3: computes tensors in as few launches as their rows allow. All that leads to them goes into one kernel."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from .buffers import ALIGNMENT, Buffer, Layout, View
from .codegen import GRID_LIMITS, KernelWriter, Launch, Value
from .expressions import Position
from .indexing import CutGrid, Grid, Index, SplitAxis, Unfusable, masked
from .lowering import Contents

_WIDEST_HEAD = 256
_WIDEST_ROW_OF_HEADS = 16384
_MOST_HEADS = 128
_MOST_ATTEMPTS = 256


class Overwrites(Exception):
    """Written in place, one row would overwrite what another row reads."""


class Request(NamedTuple):
    """The elements of `contents` at `source` are wanted in `destination`, which has the same shape."""

    contents: Contents
    source: Layout
    destination: View


class _Transfer(NamedTuple):
    """A request, as addresses over a grid."""

    contents: Contents
    source: Index
    buffer: Buffer
    destination: Index


def launches_for(requests: Sequence[Request], fixed_sizes: Container[int]) -> list[Launch]:
    """The first request gives the rows. Any other has one value for each row of that matrix, as int8's scales have."""
    first = requests[0]
    rows, columns = ([0], [1]) if requests[1:] else _rows_and_columns(first.destination.layout, fixed_sizes)
    layouts = [layout for each in requests for layout in (each.source, each.destination.layout)]
    grid, rows = _merged(rows, layouts)
    transfers = [
        _Transfer(
            each.contents,
            _addresses(each.source, grid, rows, columns),
            each.destination.buffer,
            _addresses(each.destination.layout, grid, rows, columns),
        )
        for each in requests
    ]
    try:
        return _launches(grid, transfers)
    except Unfusable as error:
        assert first.contents.write is not None
        error.op = error.op or first.contents.write.op
        raise


def as_stored_view(contents: Contents, layout: Layout) -> View | None:
    """If those elements are only a copy of aligned rows that lie in memory, those rows."""
    rows = list(range(len(layout.shape) - 1))
    writer = KernelWriter(layout.shape[:-1])
    try:
        value = contents.read_address(_addresses(layout, writer.grid, rows, [len(rows)]), Position(writer, ()))
    except (Unfusable, CutGrid, SplitAxis):
        return None
    if value.loaded_from is None or contents.write is None:
        return None
    buffer, address = value.loaded_from
    offset, width = int(address.columns[0]), layout.shape[-1]
    is_aligned = math.gcd(buffer.alignment, *(buffer.dtype.itemsize * each for each in (offset, *address.steps)))
    is_dense = np.array_equal(address.columns, offset + np.arange(width))
    if is_aligned != ALIGNMENT or not is_dense or buffer.dtype != contents.write.destination.buffer.dtype:
        return None
    strides = (step or stride for step, stride in zip(address.steps, layout.strides, strict=False))
    is_broadcast = any(count > 1 and not step for count, step in zip(writer.grid, address.steps, strict=True))
    return None if is_broadcast else View(buffer, Layout(layout.shape, (*strides, 1), offset))


def _rows_and_columns(layout: Layout, fixed_sizes: Container[int]) -> tuple[list[int], list[int]]:
    """A row is the innermost axis. If that axis is one head, the row takes in a token's other heads."""
    columns, rows = layout.axes[:1], layout.axes[1:]
    width = math.prod(layout.shape[axis] for axis in columns)
    if width > _WIDEST_HEAD or not rows:
        return rows, columns
    tokens = max(rows, key=lambda axis: (layout.shape[axis] not in fixed_sizes, layout.shape[axis]))
    for axis in rows:
        size = layout.shape[axis]
        counts_tokens = axis in (0, tokens) or size not in fixed_sizes or size > _MOST_HEADS
        if not counts_tokens and width * size <= _WIDEST_ROW_OF_HEADS:
            columns, width = [*columns, axis], width * size
    return [axis for axis in rows if axis not in columns], columns


def _merged(axes: Sequence[int], layouts: Sequence[Layout]) -> tuple[Grid, list[int]]:
    """The grid, and for each of its axes the tensors' innermost one. Axes that follow on in memory become one."""
    grid: list[int] = []
    kept: list[int] = []
    for axis in axes:
        if kept and all(each.strides[axis] == each.strides[kept[-1]] * grid[-1] for each in layouts):
            grid[-1] *= layouts[0].shape[axis]
        else:
            grid, kept = [*grid, layouts[0].shape[axis]], [*kept, axis]
    return tuple(grid), kept


def _addresses(layout: Layout, grid: Grid, rows: Sequence[int], columns: Sequence[int]) -> Index:
    offsets = np.array([layout.offset], dtype=np.int64)
    for axis in (each for each in columns if each < len(layout.shape)):
        offsets = (np.arange(layout.shape[axis])[:, None] * layout.strides[axis] + offsets).ravel()
    return Index(offsets, tuple(layout.strides[axis] * (count > 1) for axis, count in zip(rows, grid, strict=True)))


def _launches(grid: Grid, transfers: list[_Transfer]) -> list[Launch]:
    """Parts of a grid that differ only in their addresses get the same source, and so share one build."""
    launches, parts = [], [(grid, transfers)]
    for _ in range(_MOST_ATTEMPTS):
        grid, transfers = parts.pop()
        try:
            launches += _launch(grid, transfers)
        except CutGrid as cut:
            parts += [_part(grid, transfers, cut.axis, *ends) for ends in ((cut.at, grid[cut.axis]), (0, cut.at))]
        except SplitAxis as split:
            parts.append(_split(grid, transfers, split.axis, split.size))
        if not parts:
            return launches
    raise Unfusable("the rows fall into too many parts")


def _launch(grid: Grid, transfers: Sequence[_Transfer]) -> list[Launch]:
    if len(grid) > len(GRID_LIMITS):
        raise Unfusable("the rows have too many axes")
    writer = KernelWriter(grid)
    values = [each.contents.read_address(each.source, Position(writer, ())) for each in transfers]
    changed = [(each, value) for each, value in zip(transfers, values, strict=True) if not _is_there(value, each)]
    for each, value in changed:
        for buffer, address, mask in writer.reads:
            if buffer is each.buffer and not _is_in_the_row(masked(address.columns, mask), address.steps, each):
                raise Overwrites
        writer.store(each.buffer, each.destination, value)
    return [writer.finish()] if changed else []


def _is_there(value: Value, transfer: _Transfer) -> bool:
    buffer, address = value.loaded_from or (None, None)
    return buffer is transfer.buffer and address is not None and address.key == transfer.destination.key


def _is_in_the_row(columns: np.ndarray, steps: tuple[int, ...], transfer: _Transfer) -> bool:
    return steps == transfer.destination.steps and bool(np.isin(columns, transfer.destination.columns).all())


def _part(grid: Grid, transfers: Sequence[_Transfer], axis: int, start: int, end: int) -> tuple[Grid, list[_Transfer]]:
    def moved(index: Index) -> Index:
        steps = _replaced(index.steps, axis, index.steps[axis] * (end - start > 1))
        return Index(index.columns + start * index.steps[axis], steps)

    parts = [each._replace(source=moved(each.source), destination=moved(each.destination)) for each in transfers]
    return _replaced(grid, axis, end - start), parts


def _split(grid: Grid, transfers: Sequence[_Transfer], axis: int, size: int) -> tuple[Grid, list[_Transfer]]:
    def split(index: Index) -> Index:
        return Index(index.columns, _replaced(index.steps, axis, index.steps[axis], index.steps[axis] * size))

    parts = [each._replace(source=split(each.source), destination=split(each.destination)) for each in transfers]
    return _replaced(grid, axis, size, grid[axis] // size), parts


def _replaced(numbers: tuple[int, ...], place: int, *new: int) -> tuple[int, ...]:
    return (*numbers[:place], *new, *numbers[place + 1 :])
