"""What a Compile node attaches to a model, and the span for which weights stay borrowed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from comfy_execution.utils import get_executing_context

from ..config.settings import Settings
from ..core.status import HOST, Status


class Participant(Protocol):
    def give_back(self) -> None: ...

    def end_run(self) -> None: ...


class Run:
    """A sampler's whole run, or one call of a model that has none. Use it in a `with` block."""

    sampling: ClassVar["Run | None"] = None
    """The run of the sampler that is at work, if its model is compiled."""

    def __init__(self) -> None:
        self.participants: list[Participant] = []

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        while self.participants:
            self.participants.pop().end_run()

    @classmethod
    @contextmanager
    def of_sampler(cls) -> Iterator[None]:
        outer = cls.sampling
        try:
            with cls() as cls.sampling:
                yield
        finally:
            cls.sampling = outer

    def join(self, participant: Participant) -> None:
        if participant not in self.participants:
            self.participants.append(participant)

    def give_back(self) -> None:
        """Return all loans early, because the host is about to use the weights itself."""
        for participant in self.participants:
            participant.give_back()


@dataclass(eq=False)
class Compiled:
    """Shared by all clones of the node's output."""

    settings: Settings
    status: Status
    _user: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return self

    def begin_once_per_node(self) -> None:
        """Start a new record when another node, or another job, begins to use the model."""
        user = get_executing_context()
        if user is not None and user != self._user:
            self._user = user
            self.status.begin()

    def stay_on_host(self, reason: str) -> None:
        self.status.note(reason)
        self.status.count(HOST)
