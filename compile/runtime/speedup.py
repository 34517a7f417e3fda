"""What is known of one set-up's speed against the host's: the gain that a status shows, and whether we are slower.

We can be slower, because Windows moves allocations to system memory instead of failing them, and because some cards
are slow in our memory layout.
"""

import json
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import torch

from ..cache.store import Cache
from ..status.gain import ROUGH_ACCURACY
from ..utils.timing import Stopwatch
from .memory import Tier

SHORTEST_JUDGED_MS = 5.0
_SLOWER = 1.03
_AGREEMENT = 1.07
"""Between two samples. Another program may have had the card during one of them."""
_ACCURACY = 1.1
_RATIO_BEYOND_DOUBT = 2.0
_MOST_SAMPLES = 3
MOST_ROUNDS = 3
"""Of samples, until the next restart."""
_MOST_LOST_TRIALS = 16
"""Calls that were readied for a sample and gave none that counts. Each has done without the host's recording."""
_MOST_CALLS_BEFORE_A_GRAPH = 32
"""A graph that has not come after so many calls is not going to come, so the calls are judged as they are."""
_RECENT_CALLS = 9
_CALLS_THAT_SHOW_A_CHANGE = 3


def is_judged(device: torch.device) -> bool:
    return device.type == "cuda"


class Sample(NamedTuple):
    """One call of the model, in milliseconds."""

    call: float
    """From the start of the first region to the end of the call."""
    regions: float
    between: float
    """What the model spent between its regions. The host's step may hide that time, or may not."""
    host: float
    """For the same regions."""
    is_rough: bool = False
    """Whether `host` varies from moment to moment, as it does where the card waits for Python."""

    @property
    def ratio(self) -> float:
        """The host's call over ours. It takes the middle between the host hiding all of `between` and hiding none."""
        return 1 + (self.host - self.regions - self.between / 2) / self.call

    @property
    def is_accurate(self) -> bool:
        return self.between < (_ACCURACY - 1) * self.ratio * self.call

    def takes_longer_than(self, factor: float) -> bool:
        """Whether our regions take over `factor` times as long as the host's."""
        return self.regions > factor * self.host and self.host >= SHORTEST_JUDGED_MS


class Speedup:
    """Two samples must agree to give a figure. The result holds for as long as our own calls take as long."""

    def __init__(self, cache: Cache, key: str, device: torch.device, is_against_the_host: bool = True) -> None:
        """`key` names the set-up in the cache."""
        self._cache, self._key, self._device = cache, key, device
        self.is_against_the_host = is_against_the_host
        """Whether the host's own code is the reference. If not, each piece's traced graph is the reference."""
        self.slower_tiers, self._result = _parse(cache.recall(key))
        """The tiers that have measured slower than the host, and the sample that counts."""
        self.samples: list[Sample] = []
        self._sampled_tier: Tier | None = None
        self._is_slow_without_a_graph = False
        self.has_had_a_run = False
        self.has_waited = True
        """Whether the latest call has left the device idle, as building and timing do."""
        self._rounds = self._lost_trials = self._most_regions = self._calls_without_a_graph = 0
        self._unread: deque[Stopwatch] = deque(maxlen=_RECENT_CALLS)
        self._recent_ms: deque[float] = deque(maxlen=_RECENT_CALLS)

    @property
    def wants_a_sample(self) -> bool:
        if self._rounds >= MOST_ROUNDS or self._lost_trials >= _MOST_LOST_TRIALS:
            return False
        if self._result is None or self.samples:
            return True
        return not self._still_holds(self._result) and len(self._recent_ms) >= _CALLS_THAT_SHOW_A_CHANGE

    def is_a_full_call(self, regions: int) -> bool:
        """A step cache may skip most of a model's blocks in some calls."""
        self._most_regions = max(self._most_regions, regions)
        return regions == self._most_regions

    def count_graph_call(self, was_replayed: bool) -> None:
        """Counts a call that was planned as one CUDA graph."""
        self._calls_without_a_graph = 0 if was_replayed else self._calls_without_a_graph + 1

    @property
    def has_yet_to_capture(self) -> bool:
        return 0 < self._calls_without_a_graph <= _MOST_CALLS_BEFORE_A_GRAPH

    def count_lost_trial(self) -> None:
        self._lost_trials += 1

    def add_our_call(self, stopwatch: Stopwatch, tier: Tier | None) -> None:
        if tier is not None and self._is_slow_without_a_graph:  # Only now can that be judged.
            self._result, self._is_slow_without_a_graph = None, False
        self._unread.append(stopwatch)

    def add_sample(self, sample: Sample, tier: Tier | None) -> None:
        """A call that has yet to capture its graph has no `tier`, and its sample counts against none."""
        if tier is not self._sampled_tier:
            self._lost_trials += len(self.samples)
            self.samples, self._sampled_tier = [], tier
        self.samples.append(sample)
        if agreeing := next((pair for pair in combinations(self.samples, 2) if _agree(*pair)), None):
            self._settle(_mean(*agreeing), agreeing, tier)
        elif len(self.samples) == _MOST_SAMPLES or self._is_a_gain_beyond_doubt:
            self._settle(self._worst._replace(is_rough=True), self.samples, tier)

    def give_up(self) -> None:
        """Until the next restart."""
        self.samples, self._rounds = [], MOST_ROUNDS

    def saved_ms(self) -> float | None:
        """How much longer the host takes for one call, if that is known well."""
        if self._result is None or not self._result.is_accurate or not self._still_holds(self._result):
            return None
        return statistics.median(self._recent_ms) * (self._result.ratio - 1)

    @property
    def is_rough(self) -> bool:
        return self._result is not None and self._result.is_rough

    @property
    def _worst(self) -> Sample:
        return min(self.samples, key=lambda each: each.ratio)

    @property
    def _is_a_gain_beyond_doubt(self) -> bool:
        """One sample is never enough, since the host's first call at a size may prepare its kernels."""
        return len(self.samples) > 1 and self.samples[-1].is_rough and self._worst.ratio >= _RATIO_BEYOND_DOUBT

    def _settle(self, result: Sample, evidence: Sequence[Sample], tier: Tier | None) -> None:
        self.samples, self._result = [], result
        self._unread.clear()
        self._recent_ms = deque((each.call for each in evidence), _RECENT_CALLS)
        # Once a tier has been slower, a tie with the host is more likely noise than a cure.
        factor = 1 / _SLOWER if self.slower_tiers and self.is_against_the_host else _SLOWER
        is_slower = is_judged(self._device) and all(each.takes_longer_than(factor) for each in evidence)
        self._is_slow_without_a_graph = is_slower and tier is None
        if is_slower and tier is not None:
            self.slower_tiers, self._result = self.slower_tiers | {tier}, None
        else:
            self._rounds += 1
        lasting = None if is_slower else result
        self._cache.remember(self._key, json.dumps([[each.name for each in self.slower_tiers], lasting]))

    def _still_holds(self, result: Sample) -> bool:
        while self._unread and (ms := self._unread[0].milliseconds(wait=False)) is not None:
            self._unread.popleft()
            self._recent_ms.append(ms)
        accuracy = ROUGH_ACCURACY if result.is_rough else _ACCURACY
        return bool(self._recent_ms) and _are_close(statistics.median(self._recent_ms), result.call, accuracy)


def _mean(first: Sample, second: Sample) -> Sample:
    call, regions, between, host, _ = map(statistics.fmean, zip(first, second, strict=True))
    return Sample(call, regions, between, host, first.is_rough or second.is_rough)


def _agree(first: Sample, second: Sample) -> bool:
    return _are_close(first.ratio, second.ratio, _AGREEMENT)


def _are_close(first: float, second: float, factor: float) -> bool:
    return max(first, second) <= factor * min(first, second)


def _parse(stored: str | None) -> tuple[frozenset[Tier], Sample | None]:
    try:
        tiers, fields = json.loads(stored or "")
        slower_tiers = frozenset(Tier[each] for each in tiers)
        if fields is None:
            return slower_tiers, None
        call, regions, between, host, is_rough = map(float, fields)
        return slower_tiers, Sample(call, regions, between, host, bool(is_rough))
    except (ValueError, KeyError, TypeError):
        return frozenset(), None
