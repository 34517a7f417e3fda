"""What a compiled model is doing. The node's status line, the benchmark and the tests read it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..utils.outcome import PLAIN, Cause, Reason, Route
from .gain import Gain, StepTimes

STOPPED = "Stopped before it was ready"


class Forecast(NamedTuple):
    """What to expect, as far as the model shows it before it runs."""

    is_fast: bool = True
    words: str = "Ready. It speeds up at the first step"


@dataclass
class Status:
    """The record of the latest job. `begin` clears it."""

    listener: Callable[["Status"], None] | None = None
    routes: Counter[Route] = field(default_factory=Counter)
    """Model calls by route. A call whose blocks took several counts for each."""
    reasons: list[Reason] = field(default_factory=list)
    """Why something was rebuilt, left out or fell back, and what to do about it."""
    plain_blocks: int = 0
    blocks: int = 0
    """Both are of the call that mixed in the most plain blocks."""
    builds: int = 0
    cache_loads: int = 0
    captures: int = 0
    checks: int = 0
    piece_replays: int = 0
    """Replays of small graphs: of blocks, or between patches."""
    seconds: float = 0.0
    """Time spent getting ready: building, checking and capturing."""
    preparations: int = 0
    """How often that was done."""
    untimed: int = 0
    """Grows whenever a call does work that later calls will not repeat."""
    held_bytes: int = 0
    activity: str = ""
    host_name: str = "ComfyUI"
    compiled_blocks: int = 0
    """Of the latest call, if the model is compiled block by block."""
    forecast: Forecast = field(default_factory=Forecast)
    is_stopped: bool = False
    """Whether the run ended while it was getting ready."""
    unit: str = "call"
    """What a gain is given for: one call, or one of a sampler's steps."""
    times: StepTimes = field(default_factory=lambda: StepTimes("call"))
    gain: Gain | None = None
    _benchmarks: dict[Hashable, Gain] = field(default_factory=dict)
    _activity_began: float = 0.0

    @property
    def calls(self) -> Counter[str]:
        return Counter({str(route): count for route, count in list(self.routes.items())})

    @property
    def notes(self) -> list[str]:
        share = [f"{self.plain_blocks} of {self.blocks} blocks plain"] if self.plain_blocks else []
        return share + [reason.words for reason in self.reasons]

    @property
    def replays(self) -> int:
        return sum(count for route, count in list(self.routes.items()) if route.graph)

    @property
    def fallbacks(self) -> int:
        return self.routes[PLAIN]

    @property
    def warm_up(self) -> str:
        """Whether the run "built" code, found it "cached" on disk, or was already "warm"."""
        if self.cache_loads and not self.builds:
            return "cached"
        return "built" if self.builds or self.checks else "warm"

    def begin(self) -> None:
        self.routes, self.reasons, self.seconds, self.plain_blocks, self.blocks = Counter(), [], 0.0, 0, 0
        self.builds = self.cache_loads = self.captures = self.checks = self.piece_replays = self.compiled_blocks = 0
        self.times, self.gain, self.is_stopped = StepTimes(self.unit), None, False

    def count(self, regions: Counter[Route]) -> None:
        """Record one model call, by the routes that its regions took."""
        if self.plain_blocks < regions[PLAIN] < regions.total():
            self.plain_blocks, self.blocks = regions[PLAIN], regions.total()
        self.compiled_blocks = regions.total() - regions[PLAIN] if regions.total() > 1 else 0
        if regions.keys() == {PLAIN}:
            self.times.spoil_step()
        has_changed, self.is_stopped = self.is_stopped or not self.routes.keys() >= regions.keys(), False
        self.routes.update(route for route, _ in regions.most_common())
        if has_changed:
            self.publish()

    def spoil_timing(self) -> None:
        self.untimed += 1
        self.times.spoil_step()

    def end_step(self, wait: bool = False) -> None:
        """To `wait` for the device costs nothing where the result is needed next."""
        self.times.end_step()
        self.reckon_gain(wait)

    def reckon_gain(self, wait: bool) -> None:
        self.times.read(wait)
        steps = self.times.steps
        if wait or self.gain is None or steps & (steps - 1) == 0:  # Ever more rarely.
            benchmark = self._benchmarks.get(self._job()) if steps else None
            before, self.gain = self.gain, benchmark or self.times.gain()
            if self.gain != before:
                self.publish()

    def set_benchmark(self, gain: Gain) -> None:
        """For the latest run, and for later ones that do the same work on the same routes."""
        self._benchmarks[self._job()] = gain
        self.show_gain(gain)

    def show_gain(self, gain: Gain | None) -> None:
        self.gain = gain
        self.publish()

    def stop(self) -> None:
        self.is_stopped = True
        self.publish()

    def note(self, words: str, cause: Cause = Cause.REMARK) -> None:
        if (reason := Reason(words, cause)) not in self.reasons:
            self.reasons.append(reason)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        """Show `activity` with a running clock."""
        done = threading.Event()

        def tick() -> None:
            while not done.wait(1.0):
                self.publish()

        clock = threading.Thread(target=tick, daemon=True)
        self.activity, self._activity_began, self.is_stopped = activity, time.perf_counter(), False
        self.publish()
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
            self.activity = ""
            self.seconds += time.perf_counter() - self._activity_began
            self.preparations += 1
            self.spoil_timing()
            self.publish()

    def publish(self) -> None:
        if self.listener is not None:
            self.listener(self)

    def path(self) -> str:
        """The paths that ran, in words, the most used first."""
        return ", partly ".join(self._label(route) for route, _ in Counter(self.routes).most_common())

    def line(self) -> str:
        if self.activity:
            return f"{self.activity}… {time.perf_counter() - self._activity_began:.0f} s"
        if self.is_stopped:
            return " · ".join([STOPPED, *self.notes])
        if not self.routes:
            return " · ".join(["Getting ready…" if self.seconds else self.forecast.words, *self.notes])
        parts = [self.path()]
        if self.piece_replays:
            parts.append("small CUDA graphs replay")
        if self.seconds >= 0.05:
            parts.append(f"ready in {self.seconds:.1f} s")
        return " · ".join(parts + self.notes)

    def as_dict(self) -> dict[str, Any]:
        names = ("builds", "cache_loads", "captures", "checks", "replays", "fallbacks", "seconds", "plain_blocks")
        return {
            "line": self.line(),
            "path": self.path(),
            "calls": dict(self.calls),
            "notes": self.notes,
            "activity": self.activity,
            "warm_up": self.warm_up,
            "held_bytes": self.held_bytes,
            **{name: getattr(self, name) for name in names},
        }

    def _job(self) -> Hashable:
        return self.times.job, frozenset(self.routes)

    def _label(self, route: Route) -> str:
        return f"{route.label} {self.host_name}" if route == PLAIN else route.label + " + CUDA graph" * route.graph


def summary(error: BaseException) -> str:
    """An error as a few words on one line."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= 120 else text[:119] + "…"
