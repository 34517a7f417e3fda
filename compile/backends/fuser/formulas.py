"""Turns a table with one number for each vector of a row into a short C expression in `VECTOR`."""

from typing import NamedTuple

import numpy as np

from .indexing import Columns, Mask, Unfusable

_MOST_PIECES = 16


class Formula(NamedTuple):
    """Its value is `VECTOR / period * stride + within`."""

    period: int
    stride: int
    within: str

    def text(self, stride: str | None = None) -> str:
        """`stride` names an argument that holds the stride, so that the text is the same at any number of tokens."""
        if not self.stride:
            return f"({self.within})"
        return f"((int)(VECTOR / {self.period}) * {stride or self.stride} + ({self.within}))"


def formula_for(values: Columns, used: Mask) -> Formula:
    """The formula is right wherever `used` is set. The whole row as one period always fits."""
    for period in (each for each in range(1, len(values) + 1) if len(values) % each == 0):
        table, known = values.reshape(-1, period), used.reshape(-1, period)
        first, last = known.argmax(0), len(known) - 1 - known[::-1].argmax(0)
        place = (known.any(0) * (last - first)).argmax()
        rise, run = table[last[place], place] - table[first[place], place], last[place] - first[place]
        stride = int(rise // run) if run and known[:, place].any() else 0
        within = table[first, np.arange(period)] - stride * first
        if ((table == within + stride * np.arange(len(table))[:, None]) | ~known).all():
            break
    points = [(int(place), int(within[place])) for place in np.flatnonzero(known.any(0))]
    return Formula(period, stride, _piecewise_linear(points, f"(int)(VECTOR % {period})"))


def condition_for(chosen: Mask) -> str:
    return formula_for(chosen.astype(np.int64), np.ones_like(chosen)).text()


def _piecewise_linear(points: list[tuple[int, int]], variable: str) -> str:
    pieces: list[tuple[int, int, int]] = []
    for (x, y), (next_x, next_y) in zip(points, [*points[1:], (points[-1][0] + 1, points[-1][1])], strict=True):
        if not pieces or y != pieces[-1][1] * x + pieces[-1][2]:
            slope = (next_y - y) // (next_x - x)
            pieces.append((x, slope, y - slope * x))
    if len(pieces) > _MOST_PIECES:
        raise Unfusable("a row is read in too irregular an order")
    lines = [f"{variable} * {slope} + {intercept}" if slope else str(intercept) for _, slope, intercept in pieces]
    choices = (f"{variable} < {end} ? {line} : " for (end, _, _), line in zip(pieces[1:], lines, strict=False))
    return "".join(choices) + lines[-1]
