"""What all regions of one kind share, such as the 19 double blocks of Flux."""

from collections.abc import Hashable
from typing import TypeVar

import torch

from ..utils.outcome import Reason, Route
from .cuda_graphs.cache import PieceGraphs
from .host import Host
from .slowdown import SlowdownCheck

Value = TypeVar("Value")

_MOST_REMEMBERED = 256


class Recent(dict[Hashable, Value]):
    """Forgets all when it is full, so that a server which meets ever new sizes does not grow."""

    def __setitem__(self, key: Hashable, value: Value) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        super().__setitem__(key, value)


class SharedKindState:
    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        self.graphs = PieceGraphs(device, dtype, host)
        self.failed_backends: dict[Route, Reason] = {}
        self.slowdowns: dict[Route, SlowdownCheck] = {}
        self.checked: Recent[bool] = Recent()
        """For each self-check: True if it has passed, False if the call ran in pieces, which are checked one by one."""
        self.checked_pieces: Recent[None] = Recent()
        self.plain_seconds: Recent[float] = Recent()
        """The host's warm time at the sizes of the self-checks."""
        self._sizes: Recent[None] = Recent()
        self._first_step: int | None = None
        self._checks_cleared_in: int | None = None

    def has_run_at(self, size: Hashable) -> bool:
        return size in self._sizes

    def add_size(self, size: Hashable, step: int) -> bool:
        """Returns whether an earlier step had other sizes."""
        self._sizes[size] = None
        if self._first_step is None:
            self._first_step = step
        return step != self._first_step

    def check_anew(self, step: int) -> None:
        """Once in a step for all the blocks of the kind."""
        if step != self._checks_cleared_in:
            self._checks_cleared_in = step
            self.checked.clear()
