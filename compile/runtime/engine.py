"""Replays a function as a CUDA graph where it can."""

from collections.abc import Callable, Hashable
from typing import Any

from ..compilers import Compiler
from ..core.agreement import comparable
from ..core.nested import fresh_containers, layout_of
from ..core.outcome import Route
from .graphs import MOST_GRAPHS, CaptureError, Graphs, math_settings
from .run import Step


class Engine:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._replayed = compiler.route._replace(graph=True)
        self.graphs = Graphs(compiler.target.device, compiler.target.dtype)
        self._failure: str | None = None

    def run(self, function: Callable[[Any], Any], inputs: Any, step: Step) -> tuple[Any, Route] | None:
        """`function(inputs)` and its route, or None if there can be no graph.

        The function must depend on nothing but its inputs and steady weights.
        """
        try:
            key = (layout_of(inputs), math_settings())
        except TypeError as error:
            step.status.note(f"no CUDA graph: an input is {error}")
            return None
        if key in self.graphs:
            return self.graphs.replay(key, inputs), self._replayed
        crowded = None if self.graphs.has_room() else f"this run has more than {MOST_GRAPHS} sizes"
        if obstacle := self._failure or self._compiler.graph_obstacle() or crowded:
            step.status.note(f"no CUDA graph: {obstacle}")
            return None
        return self._capture(key, function, inputs, step)

    def _capture(self, key: Hashable, function: Callable[[Any], Any], inputs: Any, step: Step) -> tuple[Any, Route]:
        compiler, status = self._compiler, step.status
        if len(self.graphs):
            status.note("captured a new size or prompt length")
        step.enter(compiler)
        with status.working(compiler.first_call_activity):
            expected = self.graphs.warm_up(function, fresh_containers(inputs))
        compiler.target.poll_cancel()
        if not comparable(expected):
            return expected, compiler.route
        with status.working("Capturing a CUDA graph"):
            try:
                outputs = self.graphs.record(key, function, inputs, expected)
            except CaptureError as problem:
                self._failure = f"{problem}; switch cuda_graphs off to skip the attempt"
                status.note(f"no CUDA graph: {self._failure}")
                return expected, compiler.route
        status.captures += 1
        return outputs, self._replayed
