"""Goes through a recording in order, and decides what is stored: only what a call or the graph's caller needs.

Memory is written once. It is overwritten only where the recording writes in place and nothing needs the old values.
"""

from collections.abc import Container, Hashable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .buffers import Buffer, Layout, View
from .codegen import Launch
from .grouping import Overwrites, Request, as_stored_view, launches_for
from .indexing import Unfusable
from .lowering import Contents, Write, lower
from .record import CannotRecord, Op, Recording

Step = Launch | Op

_READS_STRIDED_ROWS = ("quickstep.attention", "comfy_kitchen.int8_attention")
"""These operators are given rows where they lie, in place of a copy."""


class Schedule(NamedTuple):
    inputs: list[Buffer | None]
    steps: list[Step]
    outputs: list[object]


def buffers_of(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """Those that the step reads, and those that it makes or writes to."""
    if isinstance(step, Op):
        return {each.buffer for each in step.views}, {each.buffer for each in (*step.written, *step.results) if each}
    read, written = ({each.buffer for each in step.operands if each.is_written == flag} for flag in (False, True))
    return read, written


def views_in(outputs: object) -> list[View]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, View)]


def schedule(recording: Recording, device: torch.device, fixed_sizes: Container[int]) -> Schedule:
    """Whether an operator can be fused shows only when its result is needed. If it cannot, we begin again."""
    left_to_torch: set[Hashable] = set()
    while True:
        try:
            return _Scheduler(recording, device, fixed_sizes, left_to_torch).run()
        except Unfusable as error:
            assert error.op is not None and error.op not in left_to_torch
            left_to_torch.add(error.op)


class _Scheduler:
    def __init__(
        self, recording: Recording, device: torch.device, fixed_sizes: Container[int], left_to_torch: set[Hashable]
    ) -> None:
        self._fixed_sizes = fixed_sizes
        self._recording, self._device, self._left_to_torch = recording, device, left_to_torch
        self._inputs = [each for each in recording.inputs if each is not None]
        self._contents = {each: Contents(stored_in=each) for each in self._inputs}
        self._steps: list[Step] = []
        self._equal_calls: dict[Hashable, Contents] = {}
        """So that Q, K and V share one rounded input."""
        self._computed: dict[tuple[Contents, Layout], View] = {}
        self._now, end = 0, len(recording.ops)
        self._last_use = {view.buffer: place for place, op in enumerate(recording.ops) for view in op.views}
        self._last_use |= dict.fromkeys((*self._inputs, *(each.buffer for each in views_in(recording.outputs))), end)

    def run(self) -> Schedule:
        for op in self._recording.ops:
            if op in self._left_to_torch or not self._defer(op):
                self._call(op)
            self._now += 1
        results = dict.fromkeys(each.buffer for each in views_in(self._recording.outputs))
        for buffer in results:  # Afterwards no result is still to be computed from another's memory.
            self._store(buffer)
        homes = {each: self._store_unshared(each) for each in results if each not in self._inputs}
        for buffer, home in [(each, self._store(each)) for each in self._inputs]:
            if home is not buffer:
                both = (buffer.whole, View(home, buffer.layout))
                self._steps.append(Op(torch.ops.aten.copy_.default, both, {}, (None,), both[:1]))
        outputs = tree_map_only(
            View, lambda view: View(homes.get(view.buffer, view.buffer), view.layout), self._recording.outputs
        )
        return Schedule(self._recording.inputs, self._steps, outputs)

    def _defer(self, op: Op) -> bool:
        """Notes the operator's results as expressions, if it can."""
        try:
            results = lower(op, self._contents, self._device)
        except Unfusable:
            return False
        if any(each and each.buffer in self._last_use for each in op.results[len(results) :]):
            return False
        reads = tuple(self._contents[each.buffer] for each in op.views)
        call = (op.target, *reads, repr(tree_map_only(View, lambda each: each.layout, (op.args, op.kwargs))))
        for place, (view, value) in enumerate(results):
            contents = Contents(write=Write(op, view, value, reads, self._contents.get(view.buffer)))
            if not op.written:
                contents = self._equal_calls.setdefault((call, place), contents)
            self._contents[view.buffer] = contents
        return True

    def _call(self, op: Op) -> None:
        for buffer in dict.fromkeys(each.buffer for each in op.written):
            self._contents[buffer] = Contents(stored_in=self._store_unshared(buffer))
            self._equal_calls.clear()
        for view in op.views:
            self._store_in_place(view.buffer)
        places = self._arguments(op.views, op.name in _READS_STRIDED_ROWS)
        args, kwargs, written = tree_map_only(View, places.__getitem__, (op.args, op.kwargs, op.written))
        results = tuple(each if each and each.buffer in self._last_use else None for each in op.results)
        self._steps.append(Op(op.target, args, kwargs, results, written))
        self._contents |= {each.buffer: Contents(stored_in=each.buffer) for each in results if each}

    def _arguments(self, views: Sequence[View], takes_strided_rows: bool) -> dict[View, View]:
        """Where the call finds each of its tensors."""
        places: dict[View, View] = {}
        groups: list[list[Request]] = []
        for view in views:
            contents, layout = self._contents[view.buffer], view.layout
            if contents.stored_in is not None:
                places[view] = View(contents.stored_in, layout)
            elif (contents, layout) in self._computed:
                places[view] = self._computed[contents, layout]
            elif layout.is_empty:
                places[view] = View(self._store(view.buffer), layout)
            elif takes_strided_rows and (found := as_stored_view(contents, layout)):
                places[view] = found
            else:
                places[view] = self._computed[contents, layout] = view.buffer.like(layout.packed()).whole
                request = Request(contents, layout, places[view])
                if groups and _has_a_value_for_each_row(request.source, groups[-1][0].source):
                    groups[-1].append(request)
                else:
                    groups.append([request])
        for requests in groups:
            self._steps += launches_for(requests, self._fixed_sizes)
            for contents, source, destination in requests:
                assert contents.write is not None
                if source == destination.layout and source.end == contents.write.destination.buffer.layout.end:
                    del self._computed[contents, source]
                    contents.stored_in = contents.stored_in or destination.buffer
        return places

    def _store(self, buffer: Buffer) -> Buffer:
        """Memory that holds all that the recorded `buffer` holds now."""
        contents = self._contents[buffer]
        self._store_in_place(buffer)
        if contents.stored_in is None:
            if buffer.layout.overlaps_itself:
                raise CannotRecord("a tensor that overlaps itself is written to")
            home = buffer.like(buffer.layout)
            self._steps += launches_for([Request(contents, buffer.layout, home.whole)], self._fixed_sizes)
            contents.stored_in = home
        return contents.stored_in

    def _store_unshared(self, buffer: Buffer) -> Buffer:
        """Like `_store`, in memory that may be changed: no other tensor is read from there."""
        home = self._store(buffer)
        if self._is_read(home, (each for other, each in self._live().items() if other is not buffer)):
            copy = buffer.like(buffer.layout)
            self._steps.append(Op(torch.ops.aten.clone.default, (View(home, buffer.layout),), {}, (copy.whole,)))
            self._contents[buffer], home = Contents(stored_in=copy), copy
        return home

    def _store_in_place(self, buffer: Buffer) -> None:
        """If the buffer was in memory before its pending writes, makes those writes there, where that is safe."""
        contents = self._contents[buffer]
        *pending, oldest = contents.history()
        home = oldest.stored_in
        if not pending or home is None or self._is_read(home, self._live().values(), but_through=contents):
            return
        regions = list(dict.fromkeys(each.write.destination.layout for each in pending if each.write))
        if not all(first.is_apart_from(second) for first, second in combinations(regions, 2)):
            regions = [buffer.layout]
        if any(each.overlaps_itself for each in regions):
            return
        requests = (Request(contents, each, View(home, each)) for each in regions)
        try:
            self._steps += [launch for each in requests for launch in launches_for([each], self._fixed_sizes)]
        except Overwrites:
            return
        contents.stored_in = home
        self._equal_calls.clear()

    def _live(self) -> dict[Buffer, Contents]:
        return {buffer: each for buffer, each in self._contents.items() if self._last_use.get(buffer, -1) >= self._now}

    def _is_read(self, memory: Buffer, live: Iterable[Contents], but_through: Contents | None = None) -> bool:
        seen, unseen = {but_through}, list(live)
        while unseen:
            if (contents := unseen.pop()) in seen:
                continue
            seen.add(contents)
            if contents.stored_in is memory:
                return True
            if write := contents.pending:
                unseen += [*write.reads, *([write.earlier] if write.earlier else [])]
        return False


def _has_a_value_for_each_row(layout: Layout, matrix: Layout) -> bool:
    is_a_matrix = len(matrix.shape) == 2 and matrix.strides[1] == 1 and all(matrix.strides)
    return is_a_matrix and layout.shape == matrix.shape[:1] and all(layout.strides)
