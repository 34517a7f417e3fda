"""Whether two results are the same up to rounding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .nested import tensors_in

# Several times the rounding error of a whole UNet. fp32 allows for TF32 convolutions.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_ELEMENTS_AT_ONCE = 2**22


def disagreement(actual: Any, expected: Any, dtype: torch.dtype, least_magnitude: float = 0.0) -> str | None:
    """How `actual` differs from `expected`, in words, or None. `dtype` is what they were computed in."""
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return "another shape"
    for got, wanted in zip(ours, theirs, strict=True):
        sums = [_sums_of_squares(*parts) for parts in zip(_slices(got), _slices(wanted), strict=True)]
        difference, size = torch.stack(sums).sum(0).sqrt().tolist()
        if not math.isfinite(difference):
            return "values that are not finite"
        if (error := difference / max(size, least_magnitude * wanted.numel() ** 0.5, 1e-12)) > _TOLERANCE[dtype]:
            return f"a result {error:.1%} off"
    return None


def _slices(tensor: Tensor) -> Sequence[Tensor]:
    """The comparison needs several fp32 copies, which for a whole large picture would take gigabytes."""
    if tensor.numel() <= _ELEMENTS_AT_ONCE:
        return [tensor]
    return tensor.chunk(math.ceil(tensor.numel() / _ELEMENTS_AT_ONCE), dim=tensor.shape.index(max(tensor.shape)))


def _sums_of_squares(got: Tensor, wanted: Tensor) -> Tensor:
    """Of the difference and of `wanted`, where that is finite."""
    finite = wanted.isfinite()
    got, wanted = got.float().where(finite, 0.0), wanted.float().where(finite, 0.0)
    return torch.stack(((got - wanted).norm(), wanted.norm())).square()
