"""One call of a whole model, in which each of its regions is called."""

import itertools
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from ..backends import Backend
from ..status.gain import CallKind
from ..utils.outcome import PLAIN, Route
from ..utils.timing import Stopwatch
from .run import NodeState, Run

_numbers = itertools.count()


class Outcome(NamedTuple):
    """Of one region's call on a fast path."""

    result: object
    route: Route
    kind: CallKind
    """Its size, and what the host takes for it if that is known."""
    is_alone: bool = False
    """Whether no further call follows, so that waiting for the device costs nothing."""


class Step:
    def __init__(self, node: NodeState, run: Run, is_repeatable: bool) -> None:
        """A step `is_repeatable` if no foreign code, which may keep state, is known to run in it."""
        self.settings, self.status, self.steps_left = node.settings, node.status, run.steps_left
        self.expects_its_sizes_again = run.expects_its_sizes_again
        self.number = next(_numbers)
        self._is_repeatable = is_repeatable
        self._routes: Counter[Route] = Counter()
        self._entered: set[Hashable] = set()
        self._backends = ExitStack()
        self._has_new_size = False
        self._stopwatch: Stopwatch | None = None
        self._kind: CallKind | None = None
        self._is_alone = False

    @property
    def is_repeatable(self) -> bool:
        return self._is_repeatable

    def note_foreign_code(self) -> None:
        self._is_repeatable = False

    def note_new_size(self) -> None:
        self._has_new_size = True

    def start_clock(self, device: torch.device) -> None:
        """At the first region."""
        self._stopwatch = self._stopwatch or Stopwatch(device)

    def enter(self, backend: Backend) -> None:
        """Once for all regions, since that takes longer than a block does."""
        if backend.route not in self._entered:
            self._entered.add(backend.route)
            for note in backend.notes():
                self.status.note(note)
            self._backends.enter_context(backend.running(self.status))

    def leave_backends(self) -> None:
        builds = self.status.builds
        self._entered.clear()
        self._backends.close()
        if self._has_new_size and self.status.builds > builds:
            self.status.note("compiled again for inputs of a new form")

    def add(self, outcome: Outcome) -> None:
        self._routes[outcome.route] += 1
        self._is_alone, self._kind = outcome.is_alone, self._kind or outcome.kind

    def add_plain(self) -> None:
        self._routes[PLAIN] += 1

    def start_over(self) -> None:
        self._routes.clear()

    def finish(self, held_bytes: int) -> None:
        status = self.status
        status.held_bytes = held_bytes
        status.count(self._routes)
        if self._stopwatch is not None and self._kind is not None:
            self._stopwatch.stop()
            status.times.add(
                self._kind._replace(plain_ms=None) if PLAIN in self._routes else self._kind, self._stopwatch
            )
        if status.unit == "call":
            status.end_step(wait=self._is_alone)
