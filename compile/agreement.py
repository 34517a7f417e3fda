"""Whether two results are the same up to rounding."""

from typing import Any

import torch

from .nested import tensors_in

# Several times the rounding error of a whole UNet. fp32 allows for TF32 convolutions.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def disagreement(actual: Any, expected: Any, dtype: torch.dtype) -> str | None:
    """How `actual` differs from `expected`, in words, or None. `dtype` is what they were computed in."""
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return "another shape"
    for got, wanted in zip(ours, theirs, strict=True):
        finite = wanted.isfinite()
        got, wanted = got.float().where(finite, 0.0), wanted.float().where(finite, 0.0)
        if not got.isfinite().all():
            return "values that are not finite"
        error = float((got - wanted).norm() / wanted.norm().clamp_min(1e-12))
        if error > _TOLERANCE[dtype]:
            return f"a result {error:.1%} off"
    return None
