"""Figures as people read them."""

import math

NONE = "–"
_GIB = 1024**3


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{value:.{max(0, 2 - math.floor(math.log10(rounded))) if rounded > 0 else 0}f}"


def seconds(value: float) -> str:
    return f"{number(value * 1000)} ms" if value < 0.9995 else f"{number(value)} s"


def gibibytes(value: int | None) -> str:
    return NONE if value is None else f"{value / _GIB:.2f} GiB"


def percent(value: float) -> str:
    return f"{value:.0%}" if value >= 0.1 else f"{value * 100:.2g}%" if value >= 1e-6 or not value else "under 0.0001%"


def times(ratio: float) -> str:
    return f"{number(ratio)}×"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
