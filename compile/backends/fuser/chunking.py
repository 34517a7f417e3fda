"""Runs the wide middle of a feed-forward in chunks of rows, so that it never exists for all tokens at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

from .buffers import Buffer, View
from .codegen import Launch, Operand
from .record import Op
from .schedule import Schedule, Step, buffers_of, views_in

FEWEST_ROWS = 4096
"""In a chunk. A matmul of fewer would leave a large card partly idle."""
_MOST_CHUNKS = 4
_TILES_IN_FEWEST_ROWS = 16
_MOST_OUTER_ROWS = 8
_ROW_ARGUMENTS = {
    "aten.mm": (0,),
    "aten.addmm": (1,),
    "aten._scaled_mm": (0,),
    "quickstep.int8_matmul": (0, 1),
}
"""The matmuls, each with the places of the arguments that have one row for each row of the result."""


class _NotByRows(Exception):
    pass


def in_chunks(schedule: Schedule) -> Schedule:
    steps, start = schedule.steps, 0
    kept = {*(each.buffer for each in views_in(schedule.outputs)), *filter(None, schedule.inputs)}
    while start < len(steps):
        try:
            end, chunked = _Loop(steps, start, kept).unrolled()
        except _NotByRows:
            start += 1
        else:
            steps, start = [*steps[:start], *chunked, *steps[end:]], start + len(chunked)
    return schedule._replace(steps=steps)


def _rows_of(step: Step) -> int:
    """How many rows a matmul has. It is 0 for any other step."""
    if not isinstance(step, Op) or step.name not in _ROW_ARGUMENTS or step.results[0] is None:
        return 0
    rows, columns = step.results[0].layout.shape
    matrices = sum(len(each.layout.shape) == 2 for each in step.views)  # A bias or a scale may have rows too.
    return rows if matrices == 2 and step.results[0].layout.strides == (columns, 1) else 0


def _row_views(op: Op) -> list[View]:
    return views_in([op.args[place] for place in _ROW_ARGUMENTS[op.name]])


class _Loop:
    """The steps from a matmul that widens its rows to the last use of all that is computed from its result."""

    def __init__(self, steps: Sequence[Step], start: int, kept: set[Buffer]) -> None:
        first = steps[start]
        self._rows = _rows_of(first)
        if not isinstance(first, Op) or self._rows < 2 * FEWEST_ROWS:
            raise _NotByRows
        if views_in(first.results)[0].layout.shape[1] < 2 * _row_views(first)[0].layout.shape[1]:
            raise _NotByRows
        self._uses = uses = [buffers_of(step) for step in steps]
        self._inner: set[Buffer] = set()
        """The buffers that exist for one chunk at a time."""
        self._body: list[Step] = []
        self._before: list[Step] = []
        self._end = start
        while not self._body or any(self._inner & (read | written) for read, written in uses[self._end :]):
            step, (read, written) = steps[self._end], uses[self._end]
            if _rows_of(step) == self._rows or self._inner & (read | written):
                self._body.append(step)
                self._inner |= {each for each in written - kept if isinstance(step, Op) or self._feeds(steps, each)}
            else:
                self._before.append(step)
            self._end += 1
        self._require_independent_chunks(set().union(*(read | written for read, written in uses[:start])))

    def unrolled(self) -> tuple[int, list[Step]]:
        """Where the loop ends among the steps, and the steps that replace it."""
        count, tile = min(_MOST_CHUNKS, self._rows // FEWEST_ROWS), max(1, FEWEST_ROWS // _TILES_IN_FEWEST_ROWS)
        bounds = [*range(0, self._rows, tile * math.ceil(self._rows / count / tile)), self._rows]
        steps = list(self._before)
        for start, end in pairwise(bounds):
            small = {each: each.like(_narrowed(each.whole, 0, end - start).layout) for each in self._inner}
            for step in self._body:
                if isinstance(step, Op):
                    steps.append(self._call_for(step, start, end, small))
                else:
                    steps += [part for each in _by_one_axis(step) for part in self._launch_for(each, start, end, small)]
        return self._end, steps

    def _feeds(self, steps: Sequence[Step], buffer: Buffer) -> bool:
        """Whether only matmuls read the buffer."""
        readers = (step for step, (read, _) in zip(steps, self._uses, strict=True) if buffer in read)
        return all(_rows_of(step) == self._rows for step in readers)

    def _require_independent_chunks(self, older: set[Buffer]) -> None:
        """No chunk may see what another has written, and the steps that go before the loop must not notice that."""
        body, before = ([buffers_of(step) for step in steps] for steps in (self._body, self._before))
        outer = set().union(*(written for _, written in body)) - self._inner
        changed_before = set().union(*(written for _, written in before)) & older
        faults = (
            self._inner & older or changed_before,
            any(each.layout.shape[:1] != (self._rows,) or not _is_by_rows(each) for each in self._inner),
            any((read - written) & outer for read, written in body),
            any((read | written) & (outer | self._inner) for read, written in before),
            any(isinstance(step, Op) and _rows_of(step) != self._rows for step in self._body),
            any(isinstance(step, Op) and (step.written or buffers_of(step)[1] & outer) for step in self._body),
            any(isinstance(step, Op) and step.written for step in self._before),
        )
        if any(faults):
            raise _NotByRows

    def _call_for(self, op: Op, start: int, end: int, small: dict[Buffer, Buffer]) -> Op:
        def chunk_of(view: View) -> View:
            if view.buffer not in small:
                return _narrowed(view, start, end)
            if view.layout.strides[0] != view.buffer.layout.strides[0]:
                raise _NotByRows
            return View(small[view.buffer], _narrowed(view, 0, end - start).layout)

        places = _ROW_ARGUMENTS[op.name]
        args = [
            chunk_of(each) if place in places and isinstance(each, View) else each for place, each in enumerate(op.args)
        ]
        chunk = replace(op, args=tuple(args), results=tuple(map(chunk_of, views_in(op.results))))
        if any(each.buffer in small for each in chunk.views):
            raise _NotByRows
        return chunk

    def _launch_for(self, launch: Launch, start: int, end: int, small: dict[Buffer, Buffer]) -> Iterator[Launch]:
        """A launch may cover only some of the rows, such as a video's but not its prompt's."""
        count = launch.grid[0]
        firsts = {_first_row(each, count) for each in launch.operands if each.buffer in small}
        if len(firsts) != 1:
            raise _NotByRows
        first = firsts.pop()
        skipped, stop = max(start - first, 0), min(end - first, count)

        def moved(operand: Operand) -> Operand:
            offset = operand.offset + skipped * operand.steps[0]
            if operand.buffer not in small:
                return operand._replace(offset=offset)
            return operand._replace(buffer=small[operand.buffer], offset=offset - start * _row_size(operand.buffer))

        if skipped < stop:
            yield Launch(launch.kernel, (stop - skipped, 1, 1), tuple(map(moved, launch.operands)))


def _is_by_rows(buffer: Buffer) -> bool:
    return buffer.layout.end == buffer.layout.shape[0] * _row_size(buffer)


def _row_size(buffer: Buffer) -> int:
    return buffer.layout.strides[0]


def _first_row(operand: Operand, count: int) -> int:
    row, column = divmod(operand.offset, size := _row_size(operand.buffer))
    if column + operand.span > size or (count > 1 and operand.steps[0] != size):
        raise _NotByRows
    return row


def _narrowed(view: View, start: int, end: int) -> View:
    shape, strides, offset = view.layout
    return View(view.buffer, view.layout._replace(shape=(end - start, *shape[1:]), offset=offset + start * strides[0]))


def _by_one_axis(launch: Launch) -> Iterator[Launch]:
    """One launch for each picture of a batch."""
    if math.prod(launch.grid[1:]) > _MOST_OUTER_ROWS:
        raise _NotByRows
    for y, z in product(*map(range, launch.grid[1:])):
        moved = (each._replace(offset=each.offset + y * each.steps[1] + z * each.steps[2]) for each in launch.operands)
        yield Launch(launch.kernel, (launch.grid[0], 1, 1), tuple(moved))
