"""How much faster a model runs than the host's own code. Nothing is claimed without a time for both."""

import enum
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple, Protocol

_LEAST_GAIN = 1.05
_TIMES_KEPT = 64


class Source(enum.Enum):
    """Of the plain time."""

    WHOLE_CALL = "The plain time is of one warm call at this size"
    BENCHMARK = "Both times are the Benchmark node's"


class Gain(NamedTuple):
    ours_ms: float
    plain_ms: float
    unit: str
    source: Source
    noise: float = 0.0

    @property
    def is_faster(self) -> bool:
        return self.plain_ms / self.ours_ms >= max(_LEAST_GAIN, 1 + self.noise)

    def words(self) -> str:
        scale, name = (1000, "s") if self.ours_ms >= 1000 else (1, "ms")
        ours, plain = (f"{ms / scale:.{0 if ms >= 10 * scale else 1}f}" for ms in (self.ours_ms, self.plain_ms))
        times, ratio = f"({ours} {name} a {self.unit}, was {plain})", self.plain_ms / self.ours_ms
        if self.is_faster:
            return f"{ratio:.1f}× as fast {times}"
        is_slower = 1 / ratio >= max(_LEAST_GAIN, 1 + self.noise)
        return f"{'Slower than plain' if is_slower else 'No clear gain'} {times}"


class Stopwatch(Protocol):
    def milliseconds(self, wait: bool) -> float | None:
        """None while the device is still at work."""


class CallKind(NamedTuple):
    """Calls of one kind take the same time."""

    size: Hashable
    plain_ms: float | None


class StepTimes:
    """One run's model calls, step by step. A step that got something ready, or ran plain, does not count."""

    def __init__(self, unit: str) -> None:
        self.steps, self._unit = 0, unit
        self._calls: Counter[CallKind] = Counter()
        self._times: dict[CallKind, deque[float]] = defaultdict(partial(deque, maxlen=_TIMES_KEPT))
        self._this_step: list[tuple[CallKind, Stopwatch]] = []
        self._unread: deque[tuple[CallKind, Stopwatch]] = deque(maxlen=_TIMES_KEPT)
        self._is_spoiled = False

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy starts empty, because CUDA's events cannot be copied or saved."""
        return StepTimes, (self._unit,)

    def add(self, kind: CallKind, stopwatch: Stopwatch) -> None:
        self._this_step.append((kind, stopwatch))

    def spoil_step(self) -> None:
        self._is_spoiled = True

    def end_step(self) -> None:
        if not self._is_spoiled:
            self.steps += 1
            self._calls.update(kind for kind, _ in self._this_step)
            self._unread += self._this_step
        self._this_step, self._is_spoiled = [], False

    def read(self, wait: bool) -> None:
        while self._unread and (ms := self._unread[0][1].milliseconds(wait)) is not None:
            self._times[self._unread.popleft()[0]].append(ms)

    @property
    def job(self) -> Hashable:
        """Equal for two runs whose steps do the same work."""
        return frozenset(kind.size for kind in self._calls), round(self._calls.total() / max(1, self.steps))

    def gain(self) -> Gain | None:
        if not self._calls or not all(kind.plain_ms and self._times[kind] for kind in self._calls):
            return None
        ours = sum(count * statistics.median(self._times[kind]) for kind, count in self._calls.items())
        plain = sum(count * (kind.plain_ms or 0) for kind, count in self._calls.items())
        return Gain(ours / self.steps, plain / self.steps, self._unit, Source.WHOLE_CALL)
