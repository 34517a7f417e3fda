"""CUDA graphs over the stretches of a model that lie between other nodes' patches.

Each replay copies its inputs and outputs, which pays only where the GPU would otherwise wait for
Python. That is measured, once for each shape.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..core.agreement import comparable
from ..core.nested import layout_of
from ..core.status import Status
from .graphs import CaptureError, Graphs, math_settings

_MOST_PIECES = 256  # SDXL has 70 at each size.

Piece = Callable[[Any], Any]


class Pieces:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.graphs = Graphs(device, dtype, _MOST_PIECES)
        self._device = device
        self._status: Status | None = None
        self._math: Hashable = None
        self._pays: dict[Hashable, bool] = {}
        self._failure: str | None = None

    @contextmanager
    def allowed(self, status: Status) -> Iterator[None]:
        """Outside this block, pieces are simply called."""
        self._status, self._math = status, math_settings()
        try:
            yield
        finally:
            self._status = None
        if self._failure is not None:
            status.note(f"no graphs between the patches: {self._failure}")

    def run(self, name: Hashable, piece: Piece, inputs: Any) -> Any:
        """`piece(inputs)`. It must read only its inputs and steady weights, and change neither."""
        if self._status is None or self._failure is not None:
            return piece(inputs)
        layout = layout_of(inputs)
        key = (name, layout, self._math)
        if key in self.graphs:
            self._status.piece_replays += 1
            return self.graphs.replay(key, inputs)
        if layout not in self._pays:
            if len(self._pays) >= _MOST_PIECES:
                self._pays.clear()
            self._pays[layout] = waits_for_python(piece, inputs, self._device)
        return self._capture(key, piece, inputs) if self._pays[layout] and self.graphs.has_room() else piece(inputs)

    def _capture(self, key: Hashable, piece: Piece, inputs: Any) -> Any:
        expected = self.graphs.warm_up(piece, inputs)
        if not comparable(expected):
            return expected
        try:
            return self.graphs.record(key, piece, inputs, expected)
        except CaptureError as problem:
            self._failure = str(problem)
        except torch.OutOfMemoryError:
            self._pays[layout_of(inputs)] = False
        return expected


def waits_for_python(piece: Piece, inputs: Any, device: torch.device) -> bool:
    """Whether the GPU is done soon after Python has queued the last of the work."""
    queueing, waiting = [], []
    for _ in range(3):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        piece(inputs)
        queued = time.perf_counter()
        torch.cuda.synchronize(device)
        queueing.append(queued - began)
        waiting.append(time.perf_counter() - queued)
    return min(waiting) < min(queueing) / 2
