"""How far two results are apart. Pictures are (count, height, width, channels), from 0 to 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def latent_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float | None:
    """The norm of the difference over the norm of `expected`. None if the shapes differ or a value is not finite."""
    if [part.shape for part in actual] != [part.shape for part in expected]:
        return None
    ours, theirs = (torch.cat([part.cpu().double().flatten() for part in parts]) for parts in (actual, expected))
    return _finite((ours - theirs).norm() / theirs.norm().clamp_min(1e-12))


def psnr(actual: Tensor, expected: Tensor) -> float | None:
    """In decibels. None for equal pictures, where it is infinite."""
    return _finite(-10 * (actual.double() - expected.double()).square().mean().log10())


def ssim(actual: Tensor, expected: Tensor) -> float | None:
    """Wang et al.'s structural similarity with their Gaussian window, averaged over channels and pictures."""
    planes = (pictures.movedim(-1, 1).flatten(0, 1) for pictures in (actual, expected))
    return _finite(torch.stack([_plane_ssim(x.double(), y.double()) for x, y in zip(*planes, strict=True)]).mean())


def _plane_ssim(x: Tensor, y: Tensor) -> Tensor:
    mean_x, mean_y = _blur(x), _blur(y)
    squares = mean_x.square() + mean_y.square()
    variances = _blur(x * x + y * y) - squares
    covariance = _blur(x * y) - mean_x * mean_y
    return ((2 * mean_x * mean_y + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))).mean()


def _blur(plane: Tensor) -> Tensor:
    size = min(_WINDOW, *plane.shape)
    offsets = torch.arange(size, dtype=plane.dtype) - (size - 1) / 2
    window = (-offsets.square() / (2 * _SIGMA**2)).softmax(0)
    rows = functional.conv2d(plane[None, None], window.view(1, 1, 1, -1))
    return functional.conv2d(rows, window.view(1, 1, -1, 1))[0, 0]


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
