"""What all regions of one kind share, such as the 19 double blocks of Flux."""

from collections.abc import Hashable

import torch

from ..utils.outcome import Reason, Route
from ..utils.recent import Recent
from .cuda_graphs.cache import PieceGraphs
from .host import Host


class SharedKindState:
    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host) -> None:
        self.graphs = PieceGraphs(device, dtype, host)
        self.failed_backends: dict[Route, Reason] = {}
        self.checked: Recent[bool] = Recent()
        """For each self-check: True if it has passed, False if the call ran in pieces, which are checked one by one."""
        self.checked_pieces: Recent[None] = Recent()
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
