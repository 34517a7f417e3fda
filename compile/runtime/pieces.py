"""Small CUDA graphs: over a transformer's blocks, and over the stretches of a UNet between other nodes' patches.

Each replay copies its inputs and outputs, which pays only where the GPU would otherwise wait for
Python. That is measured, in the first calls at each shape.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..status.status import Status
from ..utils.comparing import comparable
from ..utils.nested import is_broadcast, layout_of, tensors_in
from .call import Host
from .graphs import CaptureError, Graphs, math_settings, same_strides

_MOST_PIECES = 256  # SDXL has 70 at each size.
_MOST_CAPTURES_OF_ONE = 4
"""In a run. Something in its key changes with every step."""
_TRIALS = 3
_ROOM_FOR_BLOCKS = 64
"""Times their largest input. Their buffers and their pool take about a third of that."""
_REPLAYS_AHEAD = 16

Piece = Callable[[Any], Any]


class Pieces:
    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        self.graphs = Graphs(device, dtype, host.without_evictions, _MOST_PIECES, _REPLAYS_AHEAD)
        self._device, self._recording = device, host.recording
        self._allowed: tuple[Hashable, Status] | None = None
        self._trials: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
        """At each layout, the seconds that Python took to queue the work, and that the GPU took after that."""
        self._timed_in_this_run: set[Hashable] = set()
        self._captures: Counter[Hashable] = Counter()
        self._is_short = False
        self._failure: str | None = None

    @contextmanager
    def allowed(self, status: Status) -> Iterator[None]:
        """Outside this block, `between_patches` simply calls."""
        self._allowed = math_settings(), status
        try:
            yield
        finally:
            self._allowed = None

    def between_patches(self, name: Hashable, piece: Piece, inputs: Any) -> Any:
        return piece(inputs) if self._allowed is None else self.run(name, piece, inputs, *self._allowed)

    def run(
        self, name: Hashable, piece: Piece, inputs: Any, code: Hashable, status: Status, in_place: bool = False
    ) -> Any:
        """`piece(inputs)`. It must read only its inputs, steady weights, and what `code` names."""
        try:
            layout = layout_of(inputs)
        except TypeError:
            return piece(inputs)
        key = (name, layout, code)
        if key in self.graphs:
            status.piece_replays += 1
            return self.graphs.replay(key, inputs)
        if self._failure is not None:
            status.note(f"no small CUDA graphs: {self._failure}")
            return piece(inputs)
        # Another program may have had the GPU at the time, so a verdict against graphs is tried again in each run.
        trials = self._trials[layout]
        if len(trials) < _TRIALS or (layout not in self._timed_in_this_run and not waits_for_python(trials)):
            self._timed_in_this_run.add(layout)
            return self._timed(piece, inputs, trials)
        has_room = not self._is_short and self.graphs.has_room() and self._captures[name] < _MOST_CAPTURES_OF_ONE
        if not has_room or not waits_for_python(trials) or (in_place and any(map(is_broadcast, tensors_in(inputs)))):
            return piece(inputs)
        if in_place and not len(self.graphs) and _free_bytes(self._device) < _ROOM_FOR_BLOCKS * _largest(inputs):
            self._is_short = True
            return piece(inputs)
        self._captures[name] += 1
        return self._capture(key, piece, inputs, in_place)

    def end_run(self) -> None:
        self.graphs.end_run()
        self._captures.clear()
        self._timed_in_this_run.clear()
        self._is_short = False
        if len(self._trials) > _MOST_PIECES:
            self._trials.clear()

    def _timed(self, piece: Piece, inputs: Any, trials: list[tuple[float, float]]) -> Any:
        torch.cuda.synchronize(self._device)
        began = time.perf_counter()
        result = piece(inputs)
        queued = time.perf_counter()
        torch.cuda.synchronize(self._device)
        trials[:] = [*trials[-_TRIALS:], (queued - began, time.perf_counter() - queued)]
        return result

    def _capture(self, key: Hashable, piece: Piece, inputs: Any, in_place: bool) -> Any:
        self._recording.end_early()
        used, before = (same_strides(inputs), same_strides(inputs)) if in_place else (None, None)
        expected = self.graphs.warm_up(piece, inputs if used is None else used)
        try:
            if comparable(expected):
                return self.graphs.record(key, piece, inputs, expected, used)
        except CaptureError as problem:
            self._failure = str(problem)
        except torch.OutOfMemoryError:
            self._is_short = True
        for tensor, saved in zip(tensors_in(inputs), tensors_in(before), strict=False):
            tensor.copy_(saved)
        return piece(inputs)


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def _largest(inputs: Any) -> int:
    return max(each.nbytes for each in tensors_in(inputs))


def waits_for_python(trials: list[tuple[float, float]]) -> bool:
    """Whether the GPU was done soon after Python had queued the last of the work."""
    queueing, waiting = map(min, zip(*trials, strict=True))
    return bool(waiting < queueing / 2)
