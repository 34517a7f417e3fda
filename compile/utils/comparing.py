"""Whether two results are the same up to rounding."""

import logging
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .nested import layout_of, tensors_in

# A few times the rounding error of a whole UNet. fp32 allows for TF32 convolutions.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_ELEMENTS_AT_ONCE = 2**22

logger = logging.getLogger(__name__)


def comparable(expected: object) -> bool:
    """Whether a wrong result could be told from it: nothing is hidden, most is finite, and not all is zero."""
    try:
        layout_of(expected)
    except TypeError:
        return False
    parts = [part for tensor in tensors_in(expected) for part in _slices(tensor)]
    finite = sum(int(part.float().isfinite().sum()) for part in parts)
    return 2 * finite > sum(part.numel() for part in parts) and any(bool(part.float().any()) for part in parts)


def disagreement(
    actual: object,
    expected: object,
    dtype: torch.dtype,
    least_magnitude: float = 0.0,
    least_tolerance: float = 0.0,
    inputs: Sequence[Tensor] = (),
) -> str | None:
    """How `actual` differs from `expected`, in words, or None. `dtype` is what they were computed in.

    Small values are judged as if they had `least_magnitude`. A result that is one of `inputs` plus something is judged
    by that something, which may be far smaller.
    """
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if not comparable(expected):
        return "a result that cannot be checked"
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return "another shape"
    for got, wanted in zip(ours, theirs, strict=True):
        starts = [None, *(each for each in inputs if each.shape == wanted.shape and wanted.is_floating_point())]
        difference, size = min((_norms(got, wanted, start) for start in starts), key=lambda norms: norms[1])
        if not math.isfinite(difference):
            return "values that are not finite"
        error = difference / max(size, least_magnitude * wanted.numel() ** 0.5, 1e-12)
        logger.debug("Quickstep: %.2g off, in a tensor of %s", error, tuple(wanted.shape))
        if error > max(_TOLERANCE[dtype], least_tolerance):
            return f"a result {error:.1%} off"
    return None


def _slices(tensor: Tensor) -> Sequence[Tensor]:
    """The comparison needs several fp32 copies, which for a whole large picture would take gigabytes."""
    if tensor.numel() <= _ELEMENTS_AT_ONCE:
        return [tensor]
    return tensor.chunk(math.ceil(tensor.numel() / _ELEMENTS_AT_ONCE), dim=tensor.shape.index(max(tensor.shape)))


def _norms(got: Tensor, wanted: Tensor, start: Tensor | None) -> list[float]:
    """Of the difference, and of what `wanted` adds to `start`, where `wanted` is finite."""

    device = wanted.device if got.is_cpu else got.device

    def exact(tensor: Tensor) -> Iterator[Tensor]:
        return (part.to(device).float() for part in _slices(tensor))

    sums, starts = [], None if start is None else exact(start)
    for ours, theirs in zip(exact(got), exact(wanted), strict=True):
        difference, added = (ours - theirs).abs(), theirs
        if starts is not None:  # The sum is rounded at its own size, however little was added.
            added = theirs - next(starts)
            difference = (difference - 2 * torch.finfo(wanted.dtype).eps * theirs.abs()).clamp(min=0)
        finite = added.isfinite()
        sums.append(torch.stack((difference.where(finite, 0.0).norm(), added.where(finite, 0.0).norm())).square())
    return torch.stack(sums).sum(0).sqrt().tolist()
