"""Decides how much memory speed may cost."""

import enum
from collections import Counter
from collections.abc import Callable, Hashable

from ..utils.nested import tensors_in
from .call import Call

_CAUTION_KEPT = 0.9
_RUNS_TO_FORGET = 100


class Tier(enum.IntEnum):
    """What fits. Each adds to the one before."""

    PLAIN = enum.auto()
    KERNELS = enum.auto()
    GRAPHS = enum.auto()
    DERIVED_WEIGHTS = enum.auto()


def best_tier(spare: float, working: float, required: int, derived: int) -> Tier:
    """`working` is one call's activations. A graph keeps a second set of them to itself."""
    costs = {
        Tier.DERIVED_WEIGHTS: derived + 2.5 * working,
        Tier.GRAPHS: required + 2.5 * working,
        Tier.KERNELS: required + 1.5 * working,
    }
    return next((tier for tier, cost in costs.items() if cost <= spare), Tier.PLAIN)


class Budget:
    """One region's. A tier is chosen once for each size in a run."""

    def __init__(self, required: int, derived: int) -> None:
        """The bytes of the twin's own copies, without and with derived weights."""
        self.sizes = (required, derived)
        self.tiers: dict[float, Tier] = {}
        self._caution = 1.0
        """Multiplies the estimate of a call's memory. Grows when that proves too low, and fades run by run."""
        self._shortfalls: Counter[Hashable] = Counter()
        """Where there is no estimate: how often memory ran out at each size."""
        self._runs_since_a_shortfall = 0

    def tier(self, call: Call, spare_bytes: Callable[[], float]) -> Tier:
        if (working := call.working_bytes) is None:
            return (Tier.DERIVED_WEIGHTS, Tier.KERNELS, Tier.PLAIN)[min(2, self._shortfalls[_size(call)])]
        if working not in self.tiers:
            self.tiers[working] = best_tier(spare_bytes(), working * self._caution, *self.sizes)
        return self.tiers[working]

    def ran_short(self, call: Call, by_our_estimate: bool) -> None:
        self._caution *= 2 if by_our_estimate else 1
        self._shortfalls[_size(call)] += call.working_bytes is None
        self._runs_since_a_shortfall = 0
        self.tiers.clear()

    def end_run(self) -> None:
        self._caution = max(1.0, self._caution * _CAUTION_KEPT)
        self._runs_since_a_shortfall += 1
        if self._runs_since_a_shortfall > _RUNS_TO_FORGET:
            self._shortfalls.clear()
        self.tiers.clear()


def _size(call: Call) -> Hashable:
    return tuple(tensor.shape for tensor in tensors_in(call.inputs))
