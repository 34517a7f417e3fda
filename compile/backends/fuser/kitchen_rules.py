"""The rules for comfy-kitchen's norms and rotary embeddings. A rule also serves the operator's variant in place."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .codegen import Value
from .expressions import Expr, Position
from .indexing import Columns
from .rules import Rule, layer_norm, require, rms_norm

_EPS = 1e-6
Rope = Callable[[Expr, Expr], Expr]


def _gathered(x: Expr, column_for: Callable[[Columns], Columns]) -> Expr:
    return Expr(x.shape, lambda at: x.at(at.moved(*at.indexes[:-1], at.indexes[-1].mapped(column_for))))


def _entry(x: Expr, table: Expr, *index_for: Callable[[Columns], Columns]) -> Expr:
    """For each element of `x`, one number of its 2 x 2 matrix. The table may cover more tokens than `x` has."""
    require(len(table.shape) == len(x.shape) + 2 and table.shape[-2:] == (2, 2))
    require(all(rows == 1 or rows >= size for rows, size in zip(table.shape, x.shape[:-1], strict=False)))
    return Expr(x.shape, lambda at: table.at(at.moved(*at.indexes[:-1], *map(at.indexes[-1].mapped, index_for))))


def _rope(x: Expr, table: Expr) -> Expr:
    """Rotates each pair of neighbours."""
    require(2 * table.shape[-3] == x.shape[-1])
    entry = partial(_entry, x, table, lambda column: column // 2, lambda column: column % 2)
    even, odd = _gathered(x, lambda column: column & ~1), _gathered(x, lambda column: column | 1)
    return entry(np.zeros_like) * even + entry(np.ones_like) * odd


def _rope_by_halves(x: Expr, table: Expr, rotated: int = 0) -> Expr:
    """Pairs the two halves of the first `rotated` columns, and leaves the columns after them as they are."""
    rotated = rotated or x.shape[-1]
    half = rotated // 2
    require(table.shape[-3] == half)
    entry = partial(_entry, x, table, lambda column: column % half)
    partner = _gathered(x, lambda column: np.where(column < rotated, (column + half) % rotated, column))
    first = entry(np.zeros_like, np.zeros_like) * x + entry(np.zeros_like, np.ones_like) * partner
    second = entry(np.ones_like, np.zeros_like) * partner + entry(np.ones_like, np.ones_like) * x

    def compute(at: Position) -> Value:
        column = at.indexes[-1].along_columns()
        # Both choices are computed for all columns, so that they share their loads.
        values = [each.at(at) for each in (first, second, x)]
        rest = partial(Position.choose, mask=column < rotated, chosen=lambda _: values[1], other=lambda _: values[2])
        return at.choose(column < half, lambda _: values[0], rest)

    return Expr(x.shape, compute)


def _normed(rope: Rope, x: Expr, table: Expr, scale: Expr, epsilon: float = _EPS) -> Expr:
    return rope(rms_norm(x, x.shape[-1:], scale, epsilon), table)


def _normed_pair(
    rope: Rope, q: Expr, k: Expr, table: Expr, q_scale: Expr, k_scale: Expr | None = None, epsilon: float = _EPS
) -> tuple[Expr, Expr]:
    return _normed(rope, q, table, q_scale, epsilon), _normed(rope, k, table, k_scale or q_scale, epsilon)


def _normed_pair_by_halves(
    q: Expr, k: Expr, table: Expr, q_scale: Expr, k_scale: Expr | None = None, epsilon: float = _EPS, rot_dim: int = 0
) -> tuple[Expr, Expr]:
    return _normed_pair(partial(_rope_by_halves, rotated=rot_dim), q, k, table, q_scale, k_scale, epsilon)


def _adaln(x: Expr, scale: Expr, shift: Expr, eps: float) -> Expr:
    return layer_norm(x, x.shape[-1:], None, None, eps) * (scale + 1) + shift


KITCHEN_RULES: dict[str, Rule] = {
    "comfy_kitchen.apply_rope1": _rope,
    "comfy_kitchen.apply_rope": lambda q, k, table: (_rope(q, table), _rope(k, table)),
    "comfy_kitchen.apply_rope_split_half1": lambda x, table: _rope_by_halves(x, table),
    "comfy_kitchen.apply_rope_split_half": lambda q, k, table: (_rope_by_halves(q, table), _rope_by_halves(k, table)),
    "comfy_kitchen.rms_rope1": partial(_normed, _rope),
    "comfy_kitchen.rms_rope": partial(_normed_pair, _rope),
    "comfy_kitchen.rms_rope_split_half1": partial(_normed, _rope_by_halves),
    "comfy_kitchen.rms_rope_split_half": _normed_pair_by_halves,
    "comfy_kitchen.adaln": _adaln,
    "comfy_kitchen.rms_adaln": lambda x, scale, shift, eps: rms_norm(x, x.shape[-1:], None, eps) * (scale + 1) + shift,
}
