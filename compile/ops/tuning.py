"""Picks the fastest of several equal functions by timing them on the user's card."""

import hashlib
import logging
import math
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from ..cache.store import Cache
from ..utils.comparing import comparable, disagreement
from ..utils.outcome import is_out_of_memory
from ..utils.timing import Stopwatch

Candidate = Callable[..., Tensor]

_GAIN_NEEDED = 1.03
_LONG_ENOUGH_MS, _REPEATS = 3.0, 8
_LONGEST_TIMED_TWICE_MS = 200.0
_SOURCE = Path(__file__).parent

logger = logging.getLogger(__name__)


def size_class(count: int, classes_in_a_doubling: int = 1) -> int:
    """Sizes of one class share one timing. By default those are the sizes near one power of two."""
    return round(classes_in_a_doubling * math.log2(max(count, 1)))


class Autotuner:
    """Times its candidates once for each kind of input, and remembers the winner on disk.

    The first candidate must always work. Another takes its place only if it gives the same result and
    is clearly faster.
    """

    def __init__(self, task: str, candidates: Mapping[str, Candidate], cache: Cache, tolerance: float = 0.0) -> None:
        self._task, self._tolerance = task, tolerance
        self._candidates = candidates
        self._cache = cache
        self._winners: dict[Hashable, Candidate] = {}

    def __call__(self, kind: Hashable, *inputs: object, **named: object) -> Tensor:
        return (self._winners.get(kind) or self.winner(kind, *inputs, **named))(*inputs, **named)

    def winner(self, kind: Hashable, *inputs: object, **named: object) -> Candidate:
        if kind not in self._winners:
            if (winner := self._choose(kind, inputs, named)) is None:
                return next(iter(self._candidates.values()))
            self._winners[kind] = self._candidates[winner]
        return self._winners[kind]

    def _choose(self, kind: Hashable, inputs: tuple[object, ...], named: dict[str, object]) -> str | None:
        """None if these inputs cannot show whether another candidate is right."""
        usual, *others = self._candidates
        first = cast(Tensor, inputs[0])
        if not others or not first.is_cuda:
            return usual
        machine = (torch.cuda.get_device_name(first.device), torch.__version__, torch.backends.cudnn.version())
        key = repr((self._task, *self._candidates, *machine, _source_digest(_SOURCE), first.dtype, kind))
        winner = self._cache.recall(key)
        if winner is None or winner not in self._candidates:
            calls = {name: partial(candidate, *inputs, **named) for name, candidate in self._candidates.items()}
            expected = calls[usual]()
            if not comparable(expected):
                return None
            times = {usual: _milliseconds(calls[usual])}
            for name in others:
                try:
                    if wrong := disagreement(calls[name](), expected, expected.dtype, least_tolerance=self._tolerance):
                        raise RuntimeError(f"it gave {wrong}")
                    times[name] = _milliseconds(calls[name])
                except Exception as error:  # Triton has its own class for a card with too little shared memory.
                    if is_out_of_memory(error):
                        raise
                    logger.debug("%s is not available for %s: %s", name, self._task, error)
            # Another program may have had the card during one timing, and the winner is kept for good.
            if len(times) > 1 and min(times.values()) < _LONGEST_TIMED_TWICE_MS:
                times = {name: min(first_ms, _milliseconds(calls[name])) for name, first_ms in times.items()}
            times[usual] /= _GAIN_NEEDED
            winner = min(times, key=times.__getitem__)
            logger.debug("%s %s: %s", self._task, kind, times)
            self._cache.remember(key, winner)
        return winner


@lru_cache
def _source_digest(folder: Path) -> str:
    """A hash of the kernels and of the code that calls them. A changed kernel has to be checked and timed again."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.py")))).hexdigest()[:16]


def _milliseconds(function: Callable[[], Tensor]) -> float:
    """The GPU time of a warm `function`. A video's attention may take seconds, so only a short call is repeated."""
    once = _mean_milliseconds(function, 1)
    return once if once >= _LONG_ENOUGH_MS else _mean_milliseconds(function, _REPEATS)


def _mean_milliseconds(function: Callable[[], Tensor], repeats: int) -> float:
    """The GPU is kept waiting first, so that Python's time is left out."""
    torch.cuda._sleep(6_000_000)
    stopwatch = Stopwatch(torch.device("cuda", torch.cuda.current_device()))
    for _ in range(repeats):
        function()
    stopwatch.stop()
    return stopwatch.wait() / repeats
