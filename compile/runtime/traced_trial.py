"""Times the compiled pieces of a model's blocks against their own traced graphs, within one of our calls.

The host cannot repeat a block that calls foreign code. A piece's traced graph does the piece's work on unfused kernels.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from ..modeling.pieces import TracedPiece
from ..utils.nested import shapes_in
from ..utils.timing import Stopwatch
from .self_check import InputBackup, same_noise
from .speedup import Sample
from .trial import SAMPLES_IN_A_STEP, RunPiece, Trial

_TIMED_CALLS_OF_A_PIECE = (0, SAMPLES_IN_A_STEP, 2 * SAMPLES_IN_A_STEP)
"""The first is among them, because a piece may run only once in a step."""

logger = logging.getLogger(__name__)


class _TimedPiece(NamedTuple):
    ours: Stopwatch
    traced: Stopwatch
    delay: Stopwatch
    """What the trial has added to our call."""


class TracedTrial(Trial):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: Counter[Hashable] = Counter()
        self._timed: dict[Hashable, list[_TimedPiece]] = defaultdict(list)
        self._has_failed = False

    def run_traced(self, piece: TracedPiece, inputs: Sequence[object], run_built: RunPiece) -> Sequence[object]:
        key = (piece, shapes_in(inputs))
        is_chosen = piece.is_repeatable and self._calls[key] in _TIMED_CALLS_OF_A_PIECE
        self._calls[key] += 1
        if self._has_failed or not is_chosen:
            return run_built(piece, inputs)
        delay = Stopwatch(self._device)
        traced = self._time_the_traced_graph(piece, inputs)
        delay.stop()
        ours = delay.next()
        result = run_built(piece, inputs)
        ours.stop()
        if traced is None:
            self._has_failed = True
        else:
            self._timed[key].append(_TimedPiece(ours, traced, delay))
        return result

    def sample(self, our_call: Stopwatch) -> Sample | None:
        """The rest of the call counts on both sides, so that a loss in a few small pieces decides nothing."""
        if self._has_failed or not self._timed:
            return None
        ours = traced = delay = 0.0
        for key, timed in self._timed.items():
            calls_for_each = self._calls[key] / len(timed)
            ours += calls_for_each * sum(each.ours.wait() for each in timed)
            traced += calls_for_each * sum(each.traced.wait() for each in timed)
            delay += sum(each.delay.wait() for each in timed)
        call = max(ours, our_call.wait() - delay)
        return Sample(call, call, between=0.0, host=call - ours + traced, is_rough=True)

    def _time_the_traced_graph(self, piece: TracedPiece, inputs: Sequence[object]) -> Stopwatch | None:
        backup = InputBackup(())
        try:
            backup = InputBackup(tuple(inputs[place] for place in piece.written))
            with same_noise():
                stopwatch = Stopwatch(self._device)
                piece.traced(*inputs)
                stopwatch.stop()
        except Exception as error:  # The traced graph needs more memory than the compiled piece does.
            logger.debug("Quickstep: a traced graph could not be timed.", exc_info=error)
            return None
        finally:
            backup.restore()
        return stopwatch
