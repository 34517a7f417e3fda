"""Triton kernels, one operation to a module. Each has a plain-torch twin of the same name in `reference`.

A module's `samples` are the small calls that build it for a model. A kernel that suits only some inputs
also has `variant`, which names the build that they need, or is None where they do not fit. It takes the
operation's arguments, and so must each of that kernel's samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

Zeros = Callable[..., Tensor]
"""Makes a tensor of the given shape, in the model's type and on its device."""
Samples = list[partial[Any]]


@dataclass
class Shapes:
    """What a model's kernels depend on. The picture's size is not among it."""

    transformers: set[tuple[int, int]] = field(default_factory=set)
    """The width and the heads of each transformer block."""
    group_sizes: set[int] = field(default_factory=set)
    """The channels in a group of each GroupNorm."""
    rms_norms: set[int] = field(default_factory=set)
    """The width of each RMSNorm in a video VAE."""
    has_epilogues: bool = False
    """Whether its convolutions come with an `Epilogue`, as an upscale model's do."""
