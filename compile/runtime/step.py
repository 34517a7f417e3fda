"""One call of a whole model, in which each of its regions is called."""

import itertools
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack

from ..backends import Backend
from ..utils.outcome import PLAIN, Route
from .run import NodeState, Run
from .step_timer import StepTimer

_numbers = itertools.count()


class Step:
    def __init__(self, node: NodeState, run: Run, timer: StepTimer, is_repeatable: bool) -> None:
        """A step `is_repeatable` if no foreign code, which may keep state, is known to run in it."""
        self.settings, self.status, self.steps_left = node.settings, node.status, run.steps_left
        self.expects_its_sizes_again = run.expects_its_sizes_again
        self.number, self.timer = next(_numbers), timer
        self._is_repeatable = is_repeatable
        self._routes: Counter[Route] = Counter()
        self._entered: set[Hashable] = set()
        self._backends = ExitStack()
        self._has_new_size = False

    @property
    def is_repeatable(self) -> bool:
        return self._is_repeatable

    def note_foreign_code(self) -> None:
        self._is_repeatable = False

    def note_new_size(self) -> None:
        self._has_new_size = True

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

    def add(self, route: Route) -> None:
        self._routes[route] += 1

    def add_plain(self) -> None:
        self._routes[PLAIN] += 1

    def start_over(self) -> None:
        self._routes.clear()

    def finish(self, held_bytes: int) -> None:
        self.status.held_bytes = held_bytes
        self.status.count(self._routes)
        self.timer.finish(is_all_fast=PLAIN not in self._routes)
