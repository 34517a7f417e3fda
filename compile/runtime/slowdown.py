"""Notices a route that is slower than the host's on this card.

Windows moves allocations to system memory instead of failing them, and some cards are slow in our memory layout.
"""

import datetime
from collections.abc import Hashable

import torch

from ..cache.store import Cache
from ..ops.tuning import size_class
from ..utils.nested import shapes_in, tensors_in
from .call import Call, Inputs, Model
from .memory import Tier

SHORTEST_JUDGED_SECONDS = 0.005
_SLOWER = 1.15
_TRIALS = 3
_FINDINGS_NEEDED = 2
"""Each with a new time for the host, since another program may have had the card for a while."""


def is_judged(device: torch.device) -> bool:
    return device.type == "cuda"


class SlowdownCheck:
    """Of one kind of region on one route, at the size of its first self-check."""

    def __init__(self, cache: Cache, route: str, call: Call[Model, Inputs]) -> None:
        self._cache, self._size = cache, shapes_in(call.inputs)
        card = torch.cuda.get_device_name(call.device) if call.device.type == "cuda" else "CPU"
        region = (type(call.module).__name__, sum(1 for _ in call.module.modules()), call.dtype)
        elements = size_class(sum(each.numel() for each in tensors_in(call.inputs)))
        week = datetime.date.today().isocalendar()[:2]  # A new driver may mend it.
        self._question = repr(("pace", card, torch.__version__, route, region, elements, week))
        known = Tier.__members__.get(cache.recall(self._question) or "")
        self.best = known or max(Tier)
        """The highest tier that is not known to be slower than the host."""
        self.is_open = known is None and is_judged(call.device)
        self.has_begun = not self.is_open
        self._host_seconds: float | None = None
        self._trials: list[float] = []
        self._findings = 0

    def wants_the_hosts_time(self, size: Hashable) -> bool:
        return self.is_open and self._host_seconds is None and size == self._size

    def set_the_hosts_time(self, seconds: float) -> None:
        self._host_seconds, self._trials, self.has_begun = seconds, [], True
        self.is_open = seconds >= SHORTEST_JUDGED_SECONDS

    def wants_our_time(self, size: Hashable) -> bool:
        return self.is_open and self._host_seconds is not None and size == self._size

    def add_our_time(self, seconds: float, tier: Tier) -> None:
        self._trials.append(seconds)
        if seconds <= _SLOWER * (self._host_seconds or 0):
            self._close()
        elif len(self._trials) == _TRIALS:
            self._host_seconds, self._findings = None, self._findings + 1
            if self._findings == _FINDINGS_NEEDED:
                self.best, self._findings = Tier(tier - 1), 0
                if self.best is Tier.PLAIN:
                    self._close()

    def _close(self) -> None:
        self.is_open = False
        self._cache.remember(self._question, self.best.name)
