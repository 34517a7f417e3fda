"""The operators that can be fused. Any other stays a call of torch.

A rule takes the operator's arguments, with an `Expr` for each tensor, and returns the results in order. The rule for
`aten.add` also serves `aten.add_`. A call whose arguments do not fit the rule's signature is left to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from .codegen import ROUND_TO_WHOLE
from .expressions import ROTATION_SIZE, Expr, Operand, elementwise, filled, joined, repeated
from .indexing import Unfusable

Rule = Callable[..., Expr | tuple[Expr, ...]]


def require(condition: bool) -> None:
    if not condition:
        raise Unfusable("the rule does not cover these arguments")


def _unary(template: str) -> Rule:
    return lambda x: elementwise(template, x)


def _constant(number: float) -> Rule:
    return lambda *_, **__: filled(number)


def _scaled(x: Operand, factor: float) -> Operand:
    return x * factor


def _pow(x: Expr, exponent: float) -> Expr:
    require(isinstance(x, Expr) and exponent in (2, 3))
    return x * x if exponent == 2 else x * x * x


def _clamp(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else elementwise("maximum({0}, {1})", x, min)
    return x if max is None else elementwise("minimum({0}, {1})", x, max)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return elementwise("0.5f * {0} * (1 + erff({0} * {1}))", x, math.sqrt(0.5))
    slope = math.sqrt(8 / math.pi)  # It is the function with `tanh`, in a form that takes fewer instructions.
    return elementwise("{0} * sigmoid({0} * ({1} + {2} * {0} * {0}))", x, slope, slope * 0.044715)


def _nan_to_num(x: Expr, nan: float | None, posinf: float | None, neginf: float | None) -> Expr:
    if posinf is None or neginf is None:
        raise Unfusable("the limits depend on the type")
    template = "{0} != {0} ? {1} : {0} == {4} ? {2} : {0} == -{4} ? {3} : {0}"
    return elementwise(template, x, nan or 0.0, posinf, neginf, math.inf)


def _over_the_last_axis(reduce: Callable[[Expr], Expr]) -> Rule:
    def rule(x: Expr, dim: Sequence[int] | None, keepdim: bool = False, dtype: None = None) -> Expr:
        require(bool(x.shape) and list(dim or ()) in ([-1], [len(x.shape) - 1]))
        return reduce(x) if keepdim else reduce(x).without_last_axis()

    return rule


def rms_norm(x: Expr, shape: Sequence[int], weight: Expr | None = None, eps: float | None = None) -> Expr:
    require(len(shape) == 1)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normed = x * elementwise("rsqrtf({0})", (x * x).mean() + eps)
    return normed if weight is None else normed * weight


def layer_norm(x: Expr, shape: Sequence[int], weight: Expr | None, bias: Expr | None, eps: float) -> Expr:
    normed = rms_norm(x - x.mean(), shape, weight, eps)
    return normed if bias is None else normed + bias


def _cat(parts: Sequence[Expr], dim: int = 0) -> Expr:
    return joined([each for each in parts if 0 not in each.shape], dim)


def _convrot(rows: Expr, rotation: Expr) -> Expr:
    require(rotation.shape[0] == ROTATION_SIZE)
    return rows.rotated()


RULES: dict[str, Rule] = {
    "aten.clone": lambda x, **_: x,
    "aten._to_copy": lambda x, **_: x,
    "aten.copy": lambda _, source, non_blocking=False: source,
    "aten.cat": _cat,
    "aten.stack": lambda parts, dim=0: joined([each.unsqueezed(dim) for each in parts], dim),
    "aten.repeat": repeated,
    **{f"aten.{name}": _constant(0) for name in ("zeros", "zeros_like", "new_zeros", "zero")},
    **{f"aten.{name}": _constant(0) for name in ("empty", "empty_like", "new_empty")},
    **{f"aten.{name}": _constant(1) for name in ("ones", "ones_like", "new_ones")},
    "aten.add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "aten.sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "aten.rsub": lambda x, y, alpha=1: elementwise("{1} - {0}", x * alpha, y),
    "aten.mul": lambda x, y: x * y,
    "aten.div": lambda x, y: elementwise("__fdividef({0}, {1})", x, y),
    "aten.addcmul": lambda x, y, z, value=1: x + y * value * z,
    "aten.pow": _pow,
    "aten.clamp": _clamp,
    "aten.nan_to_num": _nan_to_num,
    "aten.neg": _unary("-{0}"),
    "aten.abs": _unary("fabsf({0})"),
    "aten.round": _unary(ROUND_TO_WHOLE),
    "aten.reciprocal": _unary("1 / {0}"),
    "aten.sqrt": _unary("sqrtf({0})"),
    "aten.rsqrt": _unary("rsqrtf({0})"),
    "aten.exp": _unary("expf({0})"),
    "aten.tanh": _unary("tanhf({0})"),
    "aten.sigmoid": _unary("sigmoid({0})"),
    "aten.silu": _unary("{0} * sigmoid({0})"),
    "aten.relu": partial(_clamp, min=0),
    "aten.gelu": _gelu,
    "aten.sum": _over_the_last_axis(Expr.sum),
    "aten.mean": _over_the_last_axis(Expr.mean),
    "aten.amax": _over_the_last_axis(Expr.amax),
    "aten._fused_rms_norm": rms_norm,
    "aten.native_layer_norm": layer_norm,
    "quickstep.convrot": _convrot,
}
