"""Runs a function on a back end: as a graph replay where it can, else call by call."""

from collections.abc import Callable, Hashable
from typing import Any

from ..compilers import Backend
from ..core.nested import fresh_containers, layout_of
from ..core.status import Status
from .graphs import MOST_GRAPHS, CaptureError, Graphs, math_settings

_MOST_LAYOUTS_REMEMBERED = 256


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs = Graphs(backend.target.device, backend.target.dtype)
        self._graph_failure: str | None = None
        self._layouts_seen: set[Hashable] = set()

    def run(self, function: Callable[[Any], Any], inputs: Any, status: Status, graph: bool) -> tuple[Any, str]:
        """`function(inputs)`, and the name of the path that it took.

        Pass `graph` only if the function depends on nothing but its inputs and steady weights.
        """
        try:
            key = (layout_of(inputs), math_settings())
        except TypeError as error:
            status.note(f"no CUDA graph: {error}")
            key, graph = None, False
        if graph and (key in self.graphs or self._may_capture(status)):
            if key in self.graphs:
                return self.graphs.replay(key, inputs), f"{self.backend.name}+graph"
            return self._capture(key, function, inputs, status)
        if key in self._layouts_seen:
            with self.backend.running(status):
                return function(fresh_containers(inputs)), self.backend.name
        if len(self._layouts_seen) >= _MOST_LAYOUTS_REMEMBERED:
            self._layouts_seen.clear()
        self._layouts_seen.add(key)
        with status.working(self.backend.first_call_activity), self.backend.running(status):
            return function(fresh_containers(inputs)), self.backend.name

    def _may_capture(self, status: Status) -> bool:
        target = self.backend.target
        if target.device.type != "cuda" or not target.settings.cuda_graphs:
            return False
        obstacle = self._graph_failure or self.backend.graph_obstacle()
        if obstacle is None and not self.graphs.has_room():
            obstacle = f"this run has more than {MOST_GRAPHS} sizes"
        if obstacle is not None:
            status.note(f"no CUDA graph: {obstacle}")
        return obstacle is None

    def _capture(self, key: Hashable, function: Callable[[Any], Any], inputs: Any, status: Status) -> tuple[Any, str]:
        if len(self.graphs):
            status.note("captured a new size or prompt length")
        with status.working(self.backend.first_call_activity), self.backend.running(status):
            expected = self.graphs.warm_up(function, fresh_containers(inputs))
        self.backend.target.poll_cancel()
        with status.working("Capturing a CUDA graph"), self.backend.running(status):
            try:
                outputs = self.graphs.record(key, function, inputs, expected)
            except CaptureError as problem:
                self._graph_failure = f"{problem}; switch cuda_graphs off to skip the attempt"
                status.note(f"no CUDA graph: {self._graph_failure}")
                return expected, self.backend.name
        status.captures += 1
        return outputs, f"{self.backend.name}+graph"
