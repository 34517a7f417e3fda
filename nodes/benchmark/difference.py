"""How far two results are apart. Pictures are (count, height, width, channels), from 0 to 1.

kornia comes with ComfyUI. It is imported on use, so that a broken install of kornia removes no node.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WINDOW = 11


def latent_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float | None:
    """The norm of the difference over the norm of `expected`. None if the shapes differ or a value is not finite."""
    if [part.shape for part in actual] != [part.shape for part in expected]:
        return None
    ours, theirs = (torch.cat([part.cpu().double().flatten() for part in parts]) for parts in (actual, expected))
    return _finite((ours - theirs).norm() / theirs.norm().clamp_min(1e-12))


def psnr(actual: Tensor, expected: Tensor) -> float | None:
    """In decibels. None for equal pictures, where it is infinite."""
    from kornia import metrics

    return _finite(metrics.psnr(actual.double(), expected.double(), max_val=1.0))


def ssim(actual: Tensor, expected: Tensor) -> float | None:
    """Wang et al.'s structural similarity with their Gaussian window, averaged over channels and pictures."""
    from kornia import metrics

    side = min(_WINDOW, *actual.shape[1:3])
    window = side if side % 2 else side - 1
    # One plane at a time, because the intermediate results of large pictures would take gigabytes.
    planes = (pictures.movedim(-1, 1).flatten(0, 1)[:, None, None] for pictures in (actual, expected))
    means = [
        metrics.ssim(ours.double(), theirs.double(), window, eps=0.0, padding="valid").mean()
        for ours, theirs in zip(*planes, strict=True)
    ]
    return _finite(torch.stack(means).mean())


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
