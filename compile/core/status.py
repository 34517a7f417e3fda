"""What a compiled model is doing. The node's status line, the benchmark and the tests read it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

HOST = "host"
_PATH_LABELS = {
    "fused": "Fused kernels",
    "torch": "PyTorch kernels",
    "inductor": "Inductor",
    "nexfort": "nexfort",
    "onnxruntime": "ONNX Runtime",
}


@dataclass
class Status:
    """The record of the latest run. `begin` clears it."""

    listener: Callable[["Status"], None] | None = None
    calls: Counter[str] = field(default_factory=Counter)
    """Model calls by path: a back end's name, that name with "+graph", or "host"."""
    notes: list[str] = field(default_factory=list)
    """Why something was rebuilt, left out or fell back, and what to do about it."""
    builds: int = 0
    cache_loads: int = 0
    captures: int = 0
    checks: int = 0
    piece_replays: int = 0
    """Replays of the small graphs between patches."""
    seconds: float = 0.0
    """Time spent getting ready: building, checking and capturing."""
    held_bytes: int = 0
    activity: str = ""
    host_name: str = "ComfyUI"
    _activity_began: float = 0.0

    @property
    def replays(self) -> int:
        return sum(count for path, count in self.calls.items() if path.endswith("+graph"))

    @property
    def fallbacks(self) -> int:
        return self.calls[HOST]

    @property
    def warm_up(self) -> str:
        """Whether the run "built" code, found it "cached" on disk, or was already "warm"."""
        if self.cache_loads and not self.builds:
            return "cached"
        return "built" if self.builds or self.checks else "warm"

    def begin(self) -> None:
        self.calls, self.notes, self.seconds = Counter(), [], 0.0
        self.builds = self.cache_loads = self.captures = self.checks = self.piece_replays = 0

    def count(self, path: str) -> None:
        self.calls[path] += 1
        if self.calls[path] == 1:
            self.publish()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        """Show `activity` with a running clock."""
        done = threading.Event()

        def tick() -> None:
            while not done.wait(1.0):
                self.publish()

        clock = threading.Thread(target=tick, daemon=True)
        self.activity, self._activity_began = activity, time.perf_counter()
        self.publish()
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
            self.activity = ""
            self.seconds += time.perf_counter() - self._activity_began
            if self.calls:
                self.publish()

    def publish(self) -> None:
        if self.listener is not None:
            self.listener(self)

    def path(self) -> str:
        """The paths that ran, in words, the most used first."""
        return ", partly ".join(self._label(path) for path, _ in Counter(self.calls).most_common())

    def line(self) -> str:
        if self.activity:
            return f"{self.activity}… {time.perf_counter() - self._activity_began:.0f} s"
        parts = [self.path() or "Ready. It speeds up at the first step"]
        if self.piece_replays:
            parts.append("small graphs replay between the patches")
        if self.seconds >= 0.05:
            parts.append(f"ready in {self.seconds:.1f} s")
        return " · ".join(parts + self.notes)

    def as_dict(self) -> dict[str, Any]:
        names = ("builds", "cache_loads", "captures", "checks", "replays", "fallbacks", "seconds")
        return {
            "line": self.line(),
            "path": self.path(),
            "calls": dict(self.calls),
            "notes": list(self.notes),
            "activity": self.activity,
            "warm_up": self.warm_up,
            "held_bytes": self.held_bytes,
            **{name: getattr(self, name) for name in names},
        }

    def _label(self, path: str) -> str:
        name, _, graph = path.partition("+")
        return f"Plain {self.host_name}" if name == HOST else _PATH_LABELS[name] + (" + CUDA graph" if graph else "")


def summary(error: BaseException) -> str:
    """An error as a few words on one line."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= 120 else text[:119] + "…"
