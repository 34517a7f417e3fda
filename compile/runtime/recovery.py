"""The one table of what follows a failure on the fast path."""

import enum
from dataclasses import dataclass

from ..utils.outcome import Cause, DoesNotFit, PageFaultRefused, Reason, StaleTwin, Unchecked, Unsupported

_MOST_REFUSALS = 2
"""In one run. Each may cost an upload of all the weights."""


class Progress(enum.Enum):
    """What a failed call has left behind."""

    NOTHING = enum.auto()
    CHANGED_INPUTS = enum.auto()
    """A block has written to its inputs, and no copy was kept because no foreign code runs in the step."""
    FOREIGN_CODE_RAN = enum.auto()


class Action(enum.Enum):
    RETRY = enum.auto()
    """Measure memory again, and ask for the weights once more."""
    STREAM = enum.auto()
    """Load each layer as it runs, for the rest of the run."""
    REBUILD = enum.auto()
    RUN_ON_HOST = enum.auto()
    REPEAT_STEP_ON_HOST = enum.auto()
    RAISE = enum.auto()
    """Making the call again would run foreign code twice. A piece of ours has a fallback, and does not get here."""


class Scope(enum.Enum):
    """What stays off afterwards."""

    CALL = enum.auto()
    REGION_FOR_THE_RUN = enum.auto()
    MODEL_FOR_THE_RUN = enum.auto()
    BACKEND = enum.auto()
    """For this kind of region, until its layers change. The next back end is tried."""


@dataclass(frozen=True)
class Failure:
    kind: type[Exception]
    reason: Reason
    progress: Progress = Progress.NOTHING
    refusals: int = 0
    """How often the host has refused the weights in this run, this time included."""
    can_stream: bool = False
    was_rebuilt: bool = False
    """In this call."""


def choose_action(failure: Failure) -> Action:
    if failure.progress is Progress.FOREIGN_CODE_RAN:
        return Action.RAISE
    if failure.progress is Progress.CHANGED_INPUTS:
        return Action.REPEAT_STEP_ON_HOST
    if issubclass(failure.kind, PageFaultRefused) and failure.refusals <= _MOST_REFUSALS:
        return Action.RETRY
    if issubclass(failure.kind, DoesNotFit) and failure.can_stream:
        return Action.STREAM
    if issubclass(failure.kind, StaleTwin) and not failure.was_rebuilt:
        return Action.REBUILD
    return Action.RUN_ON_HOST


def choose_scope(failure: Failure) -> Scope:
    if issubclass(failure.kind, DoesNotFit | Unchecked):
        return Scope.REGION_FOR_THE_RUN
    if issubclass(failure.kind, Unsupported):
        return Scope.CALL
    if failure.reason.cause is not Cause.FAULT:  # Memory or the disk is full.
        return Scope.MODEL_FOR_THE_RUN
    return Scope.CALL if failure.progress is Progress.FOREIGN_CODE_RAN else Scope.BACKEND
