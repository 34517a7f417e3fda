"""How much faster a model runs than the host's own code. Nothing is claimed without a time for both."""

import copy
import enum
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple, Protocol

_LEAST_GAIN = 1.05
ROUGH_ACCURACY = 1.25
"""How far an unsteady plain time may be from the next one."""
_TIMES_KEPT = 64


class Source(enum.Enum):
    """Of the plain time."""

    SAMPLED = "The plain code was timed between two steps at this size"
    ROUGH = "The plain code's time is unsteady here, so only the Benchmark node gives a figure"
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
        if self.source is Source.ROUGH:
            return f"Faster than plain ({ours} {name} a {self.unit})"
        times, ratio = f"({ours} {name} a {self.unit}, was {plain})", self.plain_ms / self.ours_ms
        if self.is_faster:
            return f"{ratio:.1f}× as fast {times}"
        is_slower = 1 / ratio >= max(_LEAST_GAIN, 1 + self.noise)
        return f"{'Slower than plain' if is_slower else 'No clear gain'} {times}"


class Stopwatch(Protocol):
    def stop(self) -> None: ...

    def next(self) -> "Stopwatch": ...

    def milliseconds(self, wait: bool) -> float | None:
        """None while the device is still at work."""


class Saving(Protocol):
    @property
    def is_rough(self) -> bool:
        """Whether `saved_ms` is too unsteady to be shown."""

    def saved_ms(self) -> float | None:
        """How much longer the host takes for one call, if that is known."""


class CallKind(NamedTuple):
    """Calls of one kind take the same time."""

    size: Hashable
    saving: Saving | None


StepKind = tuple[CallKind, ...]


class StepTimes:
    """One job's steps. A step that got something ready, or ran plain, does not count."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._steps: Counter[StepKind] = Counter()
        self._times: dict[StepKind, deque[float]] = defaultdict(partial(deque, maxlen=_TIMES_KEPT))
        self._unread: deque[tuple[StepKind, Stopwatch]] = deque(maxlen=_TIMES_KEPT)
        self._calls: list[CallKind] = []
        self._stopwatch: Stopwatch | None = None
        self._is_spoiled = False

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy starts empty, because CUDA's events cannot be copied or saved."""
        return StepTimes, (self._unit,)

    @property
    def steps(self) -> int:
        return self._steps.total()

    def add(self, kind: CallKind, stopwatch: Stopwatch) -> None:
        """`stopwatch` has timed the call. Its start is the step's too, unless the step before has just ended."""
        self._calls.append(kind)
        self._stopwatch = self._stopwatch or copy.copy(stopwatch)

    def spoil_step(self) -> None:
        self._is_spoiled = True

    def end_step(self) -> None:
        """A sampler's steps follow each other, so their times include the sampler's own work."""
        if self._stopwatch is not None:
            self._stopwatch.stop()
            if not self._is_spoiled:
                self._steps[tuple(self._calls)] += 1
                self._unread.append((tuple(self._calls), self._stopwatch))
            self._stopwatch = self._stopwatch.next() if self._unit == "step" else None
        self._calls, self._is_spoiled = [], False

    def end_run(self) -> None:
        self._calls, self._stopwatch, self._is_spoiled = [], None, False

    def read(self, wait: bool) -> None:
        while self._unread and (ms := self._unread[0][1].milliseconds(wait)) is not None:
            self._times[self._unread.popleft()[0]].append(ms)

    @property
    def job(self) -> Hashable:
        """Equal for two runs whose steps do the same work."""
        calls = sum(count * len(step) for step, count in self._steps.items())
        return frozenset(call.size for step in self._steps for call in step), round(calls / max(1, self.steps))

    def gain(self) -> Gain | None:
        savings = {call: call.saving and call.saving.saved_ms() for step in self._steps for call in step}
        if not savings or None in savings.values() or not all(self._times[step] for step in self._steps):
            return None
        ours = sum(count * statistics.median(self._times[step]) for step, count in self._steps.items())
        saved = sum(count * (savings[call] or 0) for step, count in self._steps.items() for call in step)
        is_rough = any(call.saving and call.saving.is_rough for call in savings)
        if is_rough and ours + saved < ROUGH_ACCURACY * ours:
            return None
        source = Source.ROUGH if is_rough else Source.SAMPLED
        return Gain(ours / self.steps, (ours + saved) / self.steps, self._unit, source)
