"""Decides how much memory speed may cost."""

import enum
from collections import Counter
from collections.abc import Callable, Hashable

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
        self._tiers: dict[float, Tier] = {}
        self._caution = 1.0
        """Multiplies the estimate of a call's memory. Grows when that proves too low, and fades run by run."""
        self._shortfalls: Counter[Hashable] = Counter()
        """Where there is no estimate: how often memory ran out at each size."""
        self._runs_since_a_shortfall = 0

    def tier(self, working: float | None, size: Hashable, spare_bytes: Callable[[], float]) -> Tier:
        if working is None:
            return (Tier.DERIVED_WEIGHTS, Tier.KERNELS, Tier.PLAIN)[min(2, self._shortfalls[size])]
        if working not in self._tiers:
            self._tiers[working] = best_tier(spare_bytes(), working * self._caution, *self.sizes)
        return self._tiers[working]

    @property
    def lowest_tier(self) -> Tier:
        """Of the sizes in this run. Without an estimate no derived weights are risked."""
        return min(self._tiers.values(), default=Tier.GRAPHS)

    def measure_again(self) -> None:
        self._tiers.clear()

    def ran_short(self, working: float | None, size: Hashable, by_our_estimate: bool) -> None:
        self._caution *= 2 if by_our_estimate else 1
        self._shortfalls[size] += working is None
        self._runs_since_a_shortfall = 0
        self._tiers.clear()

    def end_run(self) -> None:
        self._caution = max(1.0, self._caution * _CAUTION_KEPT)
        self._runs_since_a_shortfall += 1
        if self._runs_since_a_shortfall > _RUNS_TO_FORGET:
            self._shortfalls.clear()
        self._tiers.clear()
