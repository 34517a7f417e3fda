"""Decides when a function runs as a CUDA graph. One rule serves whole models, and another serves small pieces."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch

from ...status.status import Status
from ...utils.comparing import comparable
from ...utils.nested import fresh_containers, is_broadcast, layout_of, tensors_in
from ...utils.recent import Recent
from ...utils.timing import Timing, timed
from ..host import Host
from ..self_check import InputBackup
from ..step import Step
from .graphs import CaptureError, Graphs, math_settings, same_strides

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")

CALLS_THAT_REPAY_A_CAPTURE = 6
"""A capture takes about three uncaptured calls, and a replay saves about half of one."""
_MOST_MODEL_GRAPHS = 8
_MOST_PIECES = 256  # SDXL has 70 at each size.
_MOST_CAPTURES_OF_ONE = 4
"""In a run. Something in that piece's key changes with every step."""
_TRIALS = 3
_ROOM_FOR_BLOCKS = 64
"""Times their largest input. Their buffers and their pool take about a third of that."""
_REPLAYS_AHEAD = 16


class GraphCache(ABC):
    def __init__(self, device: torch.device, graphs: Graphs, host: Host) -> None:
        self._device, self._graphs, self._host = device, graphs, host
        self._failure: str | None = None
        self._new_layouts: set[Hashable] = set()
        self._earlier_layouts: set[Hashable] = set()
        """The inputs' shapes that have had no graph in this run, and in the runs before."""

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self, name: Hashable, function: Callable[[Inputs], Result], inputs: Inputs, step: Step, in_place: bool = False
    ) -> tuple[Result, bool]:
        """`function(inputs)`, and whether that was a replay. `name` stands for all else that `function` reads."""
        try:
            layout = layout_of(inputs)
        except TypeError as error:
            self._note(f"an input is {error}", step.status)
            return function(inputs), False
        key = (name, layout, math_settings())
        if key in self._graphs:
            self._count(step.status, is_new=False)
            return self._graphs.replay(key, inputs), True
        if self._failure is not None:
            self._note(self._failure, step.status)
            return function(inputs), False
        self._new_layouts.add(layout)
        if not (step.expects_its_sizes_again or layout in self._earlier_layouts):
            self._note("a size may not come again, so it is captured only in its second run", step.status)
            return function(inputs), False
        if not self._should_capture(name, layout, inputs, step, in_place):
            return self._launch(layout, partial(function, inputs)), False
        return self._capture(key, function, inputs, step.status, in_place)

    def end_run(self) -> None:
        self._graphs.end_run()
        if len(self._earlier_layouts) > _MOST_PIECES:
            self._earlier_layouts.clear()
        self._earlier_layouts |= self._new_layouts
        self._new_layouts.clear()

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(
        self, key: Hashable, function: Callable[[Inputs], Result], inputs: Inputs, status: Status, in_place: bool
    ) -> tuple[Result, bool]:
        self._host.end_recording()
        status.spoil_timing()
        backup = InputBackup(inputs if in_place else ())
        try:
            used, expected = self._graphs.warm_up(
                function, partial(same_strides if in_place else fresh_containers, inputs)
            )
            self._host.poll_cancel()
            if comparable(expected):
                with self._capturing(status):
                    result = self._graphs.record(key, function, inputs, expected, used if in_place else None)
                self._count(status, is_new=True)
                return result, True
        except CaptureError as problem:
            self._failure = f"{problem}; switch cuda_graphs off to skip the attempt"
            self._note(self._failure, status)
        except torch.OutOfMemoryError as error:
            self._ran_short(error)
        backup.restore()
        return function(inputs), False

    @abstractmethod
    def _should_capture(self, name: Hashable, layout: Hashable, inputs: object, step: Step, in_place: bool) -> bool: ...

    @abstractmethod
    def _note(self, why_no_graph: str, status: Status) -> None: ...

    @abstractmethod
    def _count(self, status: Status, is_new: bool) -> None: ...

    def _launch(self, layout: Hashable, work: Callable[[], Result]) -> Result:
        return work()

    def _capturing(self, status: Status) -> AbstractContextManager[None]:
        return nullcontext()

    def _ran_short(self, error: Exception) -> None:
        raise error


class ModelGraphs(GraphCache):
    """A whole model is captured where enough calls will use the graph."""

    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        super().__init__(device, Graphs(device, dtype, host, _MOST_MODEL_GRAPHS), host)
        self._uncaptured: Recent[int] = Recent()

    def clear(self) -> None:
        """The calls so far would have repaid no graph, since that graph would be dropped now."""
        super().clear()
        self._uncaptured.clear()

    def _should_capture(self, name: Hashable, layout: Hashable, inputs: object, step: Step, in_place: bool) -> bool:
        if not self._graphs.has_room():
            self._note(f"this run has more than {_MOST_MODEL_GRAPHS} sizes", step.status)
            return False
        # A size that comes again and again repays its graph in later runs.
        calls = self._uncaptured.pop(layout, 0)
        if step.steps_left + calls < CALLS_THAT_REPAY_A_CAPTURE:
            self._uncaptured[layout] = calls + 1
            step.status.note("no CUDA graph yet: so few steps would not repay it")
            return False
        if len(self):
            step.status.note("captured another graph, as for a new size or prompt length")
        return True

    def _note(self, why_no_graph: str, status: Status) -> None:
        status.note(f"no CUDA graph: {why_no_graph}")

    def _count(self, status: Status, is_new: bool) -> None:
        status.captures += is_new

    def _capturing(self, status: Status) -> AbstractContextManager[None]:
        return status.working("Capturing a CUDA graph")


class PieceGraphs(GraphCache):
    """A transformer's blocks, or the stretches of a UNet between patches.

    Each replay copies its inputs and outputs, which pays only where the GPU would otherwise wait for Python. That is
    measured, in the first calls at each shape.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        super().__init__(device, Graphs(device, dtype, host, _MOST_PIECES, _REPLAYS_AHEAD), host)
        self._trials: dict[Hashable, list[Timing]] = defaultdict(list)
        self._timed_in_this_run: set[Hashable] = set()
        self._captures: Counter[Hashable] = Counter()
        self._is_short = False

    def end_run(self) -> None:
        super().end_run()
        self._captures.clear()
        self._timed_in_this_run.clear()
        self._is_short = False
        if len(self._trials) > _MOST_PIECES:
            self._trials.clear()

    def _needs_timing(self, layout: Hashable) -> bool:
        """Another program may have had the GPU at the time, so a verdict against graphs is tried again in each run."""
        trials = self._trials[layout]
        return len(trials) < _TRIALS or (layout not in self._timed_in_this_run and not waits_for_python(trials))

    def _should_capture(self, name: Hashable, layout: Hashable, inputs: object, step: Step, in_place: bool) -> bool:
        has_room = not self._is_short and self._graphs.has_room() and self._captures[name] < _MOST_CAPTURES_OF_ONE
        if self._needs_timing(layout) or not has_room or not waits_for_python(self._trials[layout]):
            return False
        if in_place:
            tensors = tensors_in(inputs)
            if any(map(is_broadcast, tensors)):
                return False
            largest = max(each.nbytes for each in tensors)
            self._is_short = not len(self) and torch.cuda.mem_get_info(self._device)[0] < _ROOM_FOR_BLOCKS * largest
        self._captures[name] += 1
        return not self._is_short

    def _launch(self, layout: Hashable, work: Callable[[], Result]) -> Result:
        if not self._needs_timing(layout):
            return work()
        self._timed_in_this_run.add(layout)
        result, timing = timed(work, self._device)
        self._trials[layout] = [*self._trials[layout][-_TRIALS:], timing]
        return result

    def _note(self, why_no_graph: str, status: Status) -> None:
        if self._failure is not None:
            status.note(f"no small CUDA graphs: {why_no_graph}")

    def _count(self, status: Status, is_new: bool) -> None:
        status.piece_replays += not is_new

    def _ran_short(self, error: Exception) -> None:
        self._is_short = True


def waits_for_python(trials: list[Timing]) -> bool:
    """Judges by the trials' shortest times."""
    return Timing(*map(min, zip(*trials, strict=True))).waits_for_python(least_backlog=1 / 3)
