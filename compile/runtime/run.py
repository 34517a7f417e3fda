"""The spans that the Runner works in: a node's life, and a run."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import torch

from ..config.settings import Settings
from ..status.status import Forecast, Status, summary
from ..utils.outcome import PLAIN, Cause, Reason, Unsupported
from ..utils.scoped import attributes, variable_set

_repeating = ContextVar("repeating", default=False)

logger = logging.getLogger(__name__)


def runs_that_repeat() -> AbstractContextManager[None]:
    """For a benchmark. Within it even a short run prepares all that it can, and no run times the host."""
    return variable_set(_repeating, True)


@contextmanager
def logging_errors() -> Iterator[None]:
    """Surrounds our own bookkeeping, whose failure must not cost the job."""
    try:
        yield
    except Exception as error:
        logger.warning("Quickstep: an error was ignored, and the job goes on.", exc_info=error)


def fault_from(error: Exception) -> Reason:
    return Reason(f"a fast path failed and is off ({summary(error)}); the console has details", Cause.FAULT)


class Participant(Protocol):
    def release_weights(self) -> None: ...

    def end_run(self) -> None: ...


class Run:
    """A sampler's whole run, or one call of a model that has none. Use it in a `with` block."""

    def __init__(self, expects_its_sizes_again: bool = True) -> None:
        self._participants: dict[Participant, None] = {}
        self._expects_its_sizes_again = expects_its_sizes_again
        self._steps_left = math.inf

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        while self._participants:
            with logging_errors():
                self._participants.popitem()[0].end_run()

    @property
    def steps_left(self) -> float:
        """The present one included, if that is known."""
        return math.inf if _repeating.get() else self._steps_left

    @property
    def expects_its_sizes_again(self) -> bool:
        """A job's first run makes the base picture. A later one may be a detailer's, whose crops come only once."""
        return self._expects_its_sizes_again or _repeating.get()

    @property
    def is_being_timed(self) -> bool:
        return _repeating.get() or torch.autograd.profiler._is_profiler_enabled

    def expect_steps(self, count: int) -> None:
        self._steps_left = count

    def join(self, participant: Participant) -> None:
        self._participants[participant] = None

    def release_weights(self) -> None:
        for participant in list(self._participants):
            participant.release_weights()


@dataclass(eq=False)
class NodeState:
    """What a Compile node attaches to a model. All clones of its output share it."""

    settings: Settings
    status: Status
    run: Run | None = None
    """That of the sampler which is using the model."""
    _job: str | None = None

    def __deepcopy__(self, memo: object) -> "NodeState":
        return self

    def within(self, run: Run) -> AbstractContextManager[None]:
        return attributes(self, run=run)

    @contextmanager
    def error_boundary(self) -> Iterator[None]:
        """Surrounds the work that prepares a call. If that work fails, the caller must have the host make the call."""
        try:
            yield
        except Unsupported as refusal:
            self.stay_plain(*refusal.reason)
        except Exception as error:
            logger.warning("Quickstep: the fast path failed, so the plain one runs.", exc_info=error)
            self.stay_plain(*fault_from(error))

    def begin_for(self, job: str | None) -> None:
        """The status covers one whole job, with all the nodes that use the model in that job."""
        if job != self._job:
            self._job = job
            self.status.begin()

    def expect(self, forecast: Forecast) -> None:
        self.status.forecast = forecast
        self.status.publish()

    def stay_plain(self, words: str, cause: Cause = Cause.UNSUPPORTED) -> None:
        """Record a call that never reaches the Runner. The weights are released, since the host will use them."""
        with logging_errors():
            if self.run is not None:
                self.run.release_weights()
            self.status.note(words, cause)
            self.status.count(Counter([PLAIN]))
