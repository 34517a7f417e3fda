"""The operations that blocks are written in. On its own this class runs torch's kernels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.target import Target
from ..status.status import Status
from .attention import Attention, FastestAttention
from .kernels import Shapes, reference


class Operations:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.group_norm = reference.group_norm
        self.layer_norm = reference.layer_norm
        self.rms_norm = reference.rms_norm
        self.geglu = reference.geglu
        self.bias_residual = reference.bias_residual
        self.convolve = reference.convolve
        self.interleave_upsample = reference.interleave_upsample
        self.conv_epilogue = reference.conv_epilogue
        self.shapes = Shapes()
        """Filled in as a twin is made, so that `build` knows what is needed."""

    def build(self, status: Status) -> None:
        """Do the work that comes before the first call. Raises `BackendError`."""

    def linear_geglu(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.geglu is reference.geglu:
            return reference.linear_geglu(tokens, weight, bias)
        return self.geglu(F.linear(tokens, weight), bias)

    def convolve_joined(self, weight: Tensor, parts: Sequence[Tensor], epilogue: reference.Epilogue) -> Tensor:
        return reference.convolve_joined(weight, parts, epilogue, self.conv_epilogue)

    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        """The attention to use in place of `usual`, which must stay unless it is `replaceable`."""
        if not replaceable or not self.target.settings.fusions.attention:
            return usual
        if self.target.device.type == "cpu":
            return reference.attention
        if torch.version.hip:
            return usual
        return FastestAttention(usual, name, self.target.cache, self._for_short_keys(usual, name))

    def _for_short_keys(self, usual: Attention, name: str) -> Attention:
        return usual
