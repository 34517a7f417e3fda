"""The spans that the Runner works in: a node's life, a run, and one call of a model."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from ..backends import Backend
from ..config.settings import Settings
from ..status.gain import CallKind, Source
from ..status.status import Forecast, Status
from ..utils.outcome import PLAIN, Cause, Route
from .call import Call
from .slowdown import Stopwatch

_repeating = ContextVar("repeating", default=False)


@contextmanager
def runs_that_repeat() -> Iterator[None]:
    """Within it even a short run prepares all that it can, as a benchmark's first must."""
    before = _repeating.set(True)
    try:
        yield
    finally:
        _repeating.reset(before)


class Participant(Protocol):
    def release_weights(self) -> None: ...

    def end_run(self) -> None: ...


class Run:
    """A sampler's whole run, or one call of a model that has none. Use it in a `with` block."""

    def __init__(self) -> None:
        self.participants: dict[Participant, None] = {}
        self.steps_left = math.inf
        """The present one included, if that is known."""

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        while self.participants:
            self.participants.popitem()[0].end_run()


@dataclass(eq=False)
class NodeState:
    """What a Compile node attaches to a model. All clones of its output share it."""

    settings: Settings
    status: Status
    run: Run | None = None
    """That of the sampler which is using the model."""
    user: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "NodeState":
        return self

    @contextmanager
    def within(self, run: Run) -> Iterator[None]:
        outer, self.run = self.run, run
        try:
            yield
        finally:
            self.run = outer

    def begin_for(self, user: object) -> None:
        """Start a new record when another node, or another job, begins to use the model."""
        if user is not None and user != self.user:
            self.user = user
            self.status.begin()

    def expect(self, forecast: Forecast) -> None:
        self.status.forecast = forecast
        self.status.publish()

    def stay_plain(self, words: str, cause: Cause = Cause.UNSUPPORTED) -> None:
        """Record a call that never reaches the Runner. Loans are returned, since the host will use the weights."""
        for participant in () if self.run is None else list(self.run.participants):
            participant.release_weights()
        self.status.note(words, cause)
        self.status.count(Counter([PLAIN]))


class Step:
    """One call of a whole model, in which each of its regions is called."""

    def __init__(self, node: NodeState, repeatable: bool) -> None:
        """It is `repeatable` if it runs no foreign code, which may keep state, and until it meets some."""
        self.settings, self.status, self.repeatable = node.settings, node.status, repeatable
        self.steps_left = math.inf if node.run is None or _repeating.get() else node.run.steps_left
        self.routes: Counter[Route] = Counter()
        self.restore_inputs: Callable[[], None] | None = None
        """Undoes what the region at work has done to its inputs. None if that is impossible."""
        self.is_new_size = False
        self.first_run: set[int] = set()
        """The ids of the records that had no size before this step."""
        self.builds: dict[Hashable, Hashable] = {}
        """For each kind of block and task, the compiled code that its guards have chosen in this step."""
        self.checked_anew: set[int] = set()
        self._introduced: set[Route] = set()
        self._entered: set[Route] = set()
        self._stack = ExitStack()
        self.stopwatch: Stopwatch | None = None
        """Runs from the first region on."""
        self._kind: CallKind | None = None
        self._is_lone = False

    def add_region(self, call: Call, size: Hashable, plain_seconds: float | None) -> None:
        """It has run on a fast path. `plain_seconds` is what the host takes for it, if that is known."""
        if self._kind is None:
            patches = (tuple(call.patches.names) if call.patches else (), call.journal is not None)
            self._kind = CallKind((size, patches), 0.0, Source.BLOCKS if call.part.in_place else Source.WHOLE_CALL)
            self._is_lone = not call.part.replays
        size, so_far, source = self._kind
        self._kind = CallKind(
            size, None if so_far is None or plain_seconds is None else so_far + 1000 * plain_seconds, source
        )

    def finish(self) -> None:
        self.status.count(self.routes)
        if self.stopwatch is not None and self._kind is not None:
            self.stopwatch.stop()
            self.status.times.add(
                self._kind._replace(plain_ms=None) if PLAIN in self.routes else self._kind, self.stopwatch
            )
        if self.status.unit == "call":
            self.status.end_step(wait=self._is_lone)

    def introduce(self, compiler: Backend) -> None:
        if compiler.route not in self._introduced:
            self._introduced.add(compiler.route)
            for note in compiler.notes():
                self.status.note(note)

    def enter(self, compiler: Backend) -> None:
        """Once for all regions, since that takes longer than a block does."""
        if compiler.route not in self._entered:
            self._entered.add(compiler.route)
            self._stack.enter_context(compiler.running(self.status))

    def leave_compilers(self) -> None:
        builds = self.status.builds
        self._entered.clear()
        self.builds.clear()
        self._stack.close()
        if self.is_new_size and self.status.builds > builds:
            self.status.note("compiled again for a new size or prompt length")
