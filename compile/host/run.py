"""What a Compile node attaches to a model, and the span for which its weights stay borrowed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..settings import Settings
from ..status import Status


class Participant(Protocol):
    def give_back(self) -> None: ...

    def end_run(self) -> None: ...


class Run:
    """One sampler run. `companions` gives the other models that it keeps loaded."""

    def __init__(self, companions: Callable[[], Sequence[Any]] = tuple) -> None:
        self.companions = companions
        self.participants: list[Participant] = []

    def give_back(self) -> None:
        """Return all loans early, because the host is about to use the weights itself."""
        for participant in self.participants:
            participant.give_back()

    def end(self) -> None:
        while self.participants:
            self.participants.pop().end_run()


@dataclass(eq=False)
class Compiled:
    """Shared by all clones of the node's output."""

    settings: Settings
    status: Status
    run: Run | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return self
