"""Keeps one region's fast path in step with the host's module: guards the module, and builds on the best back end."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from ..config.target import Target
from ..utils.outcome import BackendError, Cause, Reason, Route, Unsupported
from .call import Call, Inputs, Model
from .fast_path import FastPath
from .guards import ModuleGuards
from .host import Host
from .kind import SharedKindState
from .step import Step
from .step_timer import Outcome

_MOST_REBUILDS = 3
"""In one run."""

logger = logging.getLogger(__name__)


class Kinds:
    """The kinds of region in one model, under one choice of settings."""

    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        self.states: defaultdict[Hashable, SharedKindState] = defaultdict(lambda: SharedKindState(device, dtype, host))
        self.missing_backends: dict[Route, Reason] = {}
        """Those that failed before they had a twin, and so for every kind."""

    def failures(self) -> list[Reason]:
        tables = (self.missing_backends, *(state.failed_backends for state in self.states.values()))
        return [reason for table in tables for reason in table.values()]

    def forget_failures(self) -> None:
        self.missing_backends.clear()
        for state in self.states.values():
            state.failed_backends.clear()


class Region:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._guards: ModuleGuards | None = None
        self.path: FastPath[Any, Any] | None = None
        self._unsupported: Reason | None = None
        """Why there is no path, until the module changes."""
        self.end_run()

    def end_run(self) -> None:
        self._given_up: Reason | None = None
        self._rebuilds = self._refusals = 0

    def run(self, call: Call[Model, Inputs], step: Step, kinds: Kinds) -> Outcome:
        if self._given_up is not None:
            raise Unsupported(*self._given_up)
        step.timer.start_region(call, is_streaming=self.path is not None and self.path.weights.is_streaming)
        guards = self._guards = self._guards or ModuleGuards(self._host.rules, call.is_a_block)
        self._follow_changes(guards, call, step, kinds)
        path = self._best_path(call, step, kinds)
        outcome = path.run(call, step)
        step.add(outcome.route)
        step.timer.end_region(call, outcome, path.kind, guards)
        return outcome

    def discard(self, step: Step, why: str) -> None:
        if self.path is not None:
            self.path.release()
            self.path.kind.check_anew(step.number)
            step.status.note(f"rebuilt because {why}")
        self.path = self._unsupported = None

    def count_refusal(self) -> int:
        self._refusals += 1
        return self._refusals

    def give_up_for_the_run(self, reason: Reason) -> None:
        self._given_up = reason

    def drop_backend(self, reason: Reason) -> None:
        if self.path is None:
            self._unsupported = reason
        else:
            self.path.kind.failed_backends[self.path.backend.route] = reason

    def _follow_changes(self, guards: ModuleGuards, call: Call[Model, Inputs], step: Step, kinds: Kinds) -> None:
        changes = guards.changes_in(call.module)
        if changes is None or not (self.path or self._unsupported):
            return
        if changes.settings and self.path is not None and call.follow(self.path.twin.model, changes.settings):
            return
        self.discard(step, "the model's layers changed")
        kinds.forget_failures()  # What failed before may work now.
        self._rebuilds += 1
        if self._rebuilds > _MOST_REBUILDS:
            self._given_up = Reason("another node changes the model's settings at every step", Cause.FOREIGN_CODE)
            raise Unsupported(*self._given_up)

    def _best_path(self, call: Call[Model, Inputs], step: Step, kinds: Kinds) -> FastPath[Model, Inputs]:
        if self.path is not None and self.path.backend.route in self.path.kind.failed_backends:
            self.path.release()
            self.path = None
        if self.path is None and self._unsupported is None:
            try:
                self.path = self._first_that_builds(call, step, kinds)
            except Unsupported as refusal:
                self._unsupported = refusal.reason
        for reason in kinds.failures():
            step.status.note(*reason)
        if self.path is None:
            assert self._unsupported is not None
            raise Unsupported(*self._unsupported)
        return self.path

    def _first_that_builds(self, call: Call[Model, Inputs], step: Step, kinds: Kinds) -> FastPath[Model, Inputs]:
        host = self._host
        assert self._guards is not None
        host.end_recording()
        target = Target(step.settings, call.dtype, call.device, host.cache, host.poll_cancel, host.end_recording)
        reason = Reason("no back end can run here")
        for backend in call.backends(step.settings):
            failed = kinds.missing_backends
            try:
                if backend.route not in failed:
                    path = FastPath(backend(target), call, host, self._guards, kinds.states)
                    if backend.route not in (failed := path.kind.failed_backends):
                        path.kit.ops.build(step.status)
                        return path
            except BackendError as error:
                logger.warning("Quickstep: %s", error, exc_info=error.__cause__)
                failed[backend.route] = Reason(str(error), Cause.FAULT)
            reason = failed[backend.route]
        raise Unsupported(*reason)
