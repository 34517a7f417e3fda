"""What is known of each set-up, and which set-ups are worth combining and marking."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from ..benchmark.records import Memory, Pictures

if TYPE_CHECKING:
    from .levers import Lever

VERY_CLOSE = 0.25
"""Of the way to another seed's picture."""
CANCELLED, OUT_OF_TIME = "the job was cancelled", "the time limit came first"


class Outcome(Enum):
    PLAIN = "plain"
    FASTER = "faster"
    NO_GAIN = "no gain"
    INACTIVE = "inactive"
    UNAVAILABLE = "unavailable"
    FAILED = "failed"
    NOT_TRIED = "not tried"


@dataclass(frozen=True)
class Figures:
    seconds: float
    """Of one warm sampling."""
    speedup: float
    memory: Memory
    call_errors: Sequence[float]
    distance: float | None
    """From plain's result, as a share of another seed's distance. None if the seed changes nothing."""
    psnr_db: float | None
    pictures: Pictures | None


@dataclass(frozen=True)
class Row:
    levers: "tuple[Lever, ...]"
    """In the order in which their nodes are chained."""
    outcome: Outcome
    reason: str = ""
    figures: Figures | None = None
    is_exact: bool = False

    @property
    def name(self) -> str:
        return " + ".join(lever.name for lever in self.levers) or "Plain ComfyUI"

    @property
    def is_very_close(self) -> bool:
        distance = self.figures.distance if self.figures else None
        return self.is_exact or (distance is not None and distance <= VERY_CLOSE)


def _speedup(row: Row) -> float:
    return row.figures.speedup if row.figures else 0.0


def combinations(rows: Sequence[Row], noise: float) -> "list[set[Lever]]":
    """The fastest lever of each node, among those that paid alone: first of all such levers, then of the very close.

    The exact lever joins them unless it was slower, since its gain may show only beside another lever.
    """
    alone = (row for row in rows if len(row.levers) == 1)
    useful = (
        row for row in alone if row.outcome is Outcome.FASTER or (row.is_exact and _speedup(row) > 1 / (1 + noise))
    )
    paying = sorted(useful, key=_speedup)
    found: list[set[Lever]] = []
    for chosen in (paying, [row for row in paying if row.is_very_close]):
        levers = set({row.levers[0].node: row.levers[0] for row in chosen}.values())
        if len(levers) > 1 and levers not in found:
            found.append(levers)
    return found


def marks(rows: Sequence[Row]) -> dict[str, int]:
    """For each wish, the place of the fastest set-up that meets it. Plain ComfyUI, in the first row, meets all."""
    if rows[0].figures is None:
        return {}

    def fastest(candidates: Iterable[Row]) -> int:
        usable = (row for row in candidates if row.outcome in (Outcome.PLAIN, Outcome.FASTER))
        best = max(usable, key=_speedup)
        return next(place for place, row in enumerate(rows) if row is best)

    return {
        "The same picture": fastest(row for row in rows if row.is_exact),
        "Very close": fastest(row for row in rows if row.is_very_close),
        "Fastest": fastest(rows),
    }
