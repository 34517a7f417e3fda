"""Decides when a region runs as a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

from ..backends import Backend
from ..utils.comparing import comparable
from ..utils.nested import fresh_containers, layout_of, mutable_containers, replace_leaves, tensors_in
from ..utils.outcome import Route
from .call import Call, Twin
from .graphs import MOST_GRAPHS, CaptureError, Graphs, math_settings
from .pieces import Pieces
from .run import Step

CALLS_THAT_REPAY_A_CAPTURE = 6
"""A capture takes about three uncaptured calls, and a replay saves about half of one."""

Function = Callable[[Any], Any]
Launch = Callable[[], Any]
"""Makes the call without a graph."""


class ModelReplays:
    """A whole model is one graph. With patches in it, the stretches between them are small ones."""

    def __init__(self, compiler: Backend, pieces: Pieces) -> None:
        self._compiler, self._pieces = compiler, pieces
        self._graphs = Graphs(compiler.target.device, compiler.target.dtype, pieces.graphs.undisturbed)
        self._failure: str | None = None
        self._uncaptured: Counter[Hashable] = Counter()
        self.held_bytes = 0

    def run(self, function: Function, launch: Launch, call: Call, step: Step) -> tuple[Any, Route]:
        """`function` must depend on nothing but the call's inputs, its patches and steady weights."""
        result, is_replay = self._run(function, launch, call, step)
        if is_replay or len(self._pieces.graphs):
            self.held_bytes = max(self.held_bytes, int(call.working_bytes or 0))
        return result, self._compiler.route._replace(graph=is_replay)

    def refuse(self, obstacle: str, step: Step) -> None:
        step.status.note(f"no CUDA graph: {obstacle}")

    def weights_moved(self, step: Step) -> None:
        if len(self._graphs) + len(self._pieces.graphs):
            step.status.note(f"captured again because {step.status.host_name} moved the weights")
            self.clear()

    def end_run(self) -> None:
        self._graphs.end_run()
        self._pieces.end_run()
        if len(self._uncaptured) > MOST_GRAPHS**2:
            self._uncaptured.clear()

    def clear(self) -> None:
        self._graphs.clear()
        self._pieces.graphs.clear()
        self.held_bytes = 0

    def _run(self, function: Function, launch: Launch, call: Call, step: Step) -> tuple[Any, bool]:
        obstacle = self._failure or self._compiler.why_no_graph()
        if call.patches is not None:
            names = ", ".join(call.patches.names)
            step.status.note(f"no graph of the whole model: patches run on every step ({names})")
            with nullcontext() if obstacle else self._pieces.allowed(step.status):
                return launch(), False
        if self._compiler.whole_model:
            with self._compiler.own_graphs():
                return launch(), self._compiler.has_replayed
        try:
            key = (layout_of(call.inputs), math_settings())
        except TypeError as error:
            key, obstacle = None, f"an input is {error}"
        if key in self._graphs:
            return self._graphs.replay(key, call.inputs), True
        if obstacle or not self._graphs.has_room():
            self.refuse(obstacle or f"this run has more than {MOST_GRAPHS} sizes", step)
            return launch(), False
        # A size that comes again and again repays its graph in later runs.
        if step.steps_left + self._uncaptured[key] < CALLS_THAT_REPAY_A_CAPTURE:
            self._uncaptured[key] += 1
            step.status.note("no CUDA graph yet: so few steps would not repay it")
            return launch(), False
        del self._uncaptured[key]
        return self._capture(key, function, call.inputs, step)

    def _capture(self, key: Hashable, function: Function, inputs: Any, step: Step) -> tuple[Any, bool]:
        compiler, status = self._compiler, step.status
        if len(self._graphs):
            status.note("captured a new size or prompt length")
        step.enter(compiler)
        with status.working(compiler.first_call_activity):
            expected = self._graphs.warm_up(function, fresh_containers(inputs))
        compiler.target.poll_cancel()
        if not comparable(expected):
            return expected, False
        with status.working("Capturing a CUDA graph"):
            try:
                outputs = self._graphs.record(key, function, inputs, expected)
            except CaptureError as problem:
                self._failure = f"{problem}; switch cuda_graphs off to skip the attempt"
                self.refuse(self._failure, step)
                return expected, False
        status.captures += 1
        return outputs, True


class BlockReplays(ModelReplays):
    """Each block is a small graph, among the `pieces` of its kind.

    A replay skips the compiler's guards. So in each step the first block of a kind runs under them, and the others
    replay only what they captured when it chose the same code.
    """

    def __init__(self, compiler: Backend, pieces: Pieces, twin: Twin) -> None:
        super().__init__(compiler, pieces)
        self._twin, self._place = twin, object()

    def refuse(self, obstacle: str, step: Step) -> None:
        """Not worth telling, since most cards need no graphs for blocks."""

    def weights_moved(self, step: Step) -> None:
        self._place = object()  # This block's graphs are never found again. The others' stay.

    def _run(self, function: Function, launch: Launch, call: Call, step: Step) -> tuple[Any, bool]:
        block, kind = self._twin.block, (self._pieces, call.task)
        if block is None or not step.repeatable:
            return launch(), False
        if kind not in step.builds:
            result = launch()
            # A replay could not write to a list or a dict that the block is given, such as a cache.
            has_state = len(mutable_containers(call.inputs)) > 1  # One is that of its keywords.
            step.builds[kind] = (block.build, math_settings()) if block.build and not has_state else None
            return result, False
        try:
            code = (step.builds[kind], layout_of(replace_leaves(callable, id, call.constants)))
        except TypeError:
            return launch(), False
        if code[0] is None or tensors_in(call.constants):
            return launch(), False
        if not self.held_bytes and len(self._pieces.graphs):  # Roughly its share of the buffers and the pool.
            self.held_bytes = max(each.nbytes for each in tensors_in(call.inputs)) // 2
        return self._pieces.run(self._place, function, call.inputs, code, step.status, in_place=True), False
