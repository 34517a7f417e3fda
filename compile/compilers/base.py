"""The interface that back ends share. On its own it is the simplest one: torch's own kernels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.overrides import overridden
from ..config.settings import Settings
from ..core.cache import Cache
from ..core.status import Status
from ..model.layers import Layer, LayerNorm, Linear
from ..ops.attention import Attention, FastestAttention
from ..ops.kernels import Shapes, reference

MOST_SHAPES = 64
"""How many shapes Dynamo compiles a block for, before it leaves the block uncompiled."""

Block = TypeVar("Block", bound=Callable[..., Any])
Forward = Callable[[Any], Any]


class BackendError(Exception):
    """A back end cannot run here. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Target:
    """What a back end is made for."""

    settings: Settings
    dtype: torch.dtype
    device: torch.device
    cache: Cache
    poll_cancel: Callable[[], None]
    """Raises if the user has cancelled. Called between the units of a build."""


class Backend:
    name = "torch"
    first_call_activity = "Preparing this size"
    whole_model = False
    """Whether it acts through `compile_model` alone, so that a patched call runs torch's kernels."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.group_norm = reference.group_norm
        self.layer_norm = reference.layer_norm
        self.unit_norm = reference.unit_norm
        self.geglu = reference.geglu
        self.bias_residual = reference.bias_residual
        self.convolve = reference.convolve
        self.weave = reference.weave
        self.shapes = Shapes()
        """Filled in as a twin is made, so that `build` knows what is needed."""

    def add_branch(self, tokens: Tensor, norm: LayerNorm, branch: Callable[[Tensor], Tensor], last: Linear) -> Tensor:
        return tokens + last.forward(branch(norm.forward(tokens)))

    def linear_geglu(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.geglu is reference.geglu:
            return reference.linear_geglu(tokens, weight, bias)
        return self.geglu(F.linear(tokens, weight), bias)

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

    def compile(self, block: Block, kind: Hashable, repeats: int) -> Block:
        """`block`, or a faster equal. The model has `repeats` blocks of the same `kind`."""
        return block

    def compile_model(self, forward: Forward, layers: Sequence[Layer]) -> Forward:
        """The whole unpatched model, or a faster equal. `layers` hold its weights during each call."""
        return forward

    def weights_changed(self, version: Hashable) -> None:
        """Called after the layers are given weights. Equal versions mean equal values; None is unknown."""

    def build(self, status: Status) -> None:
        """Do the work that comes before the first call. Raises `BackendError`."""

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        """Surrounds each call that is not a replay."""
        for note in self.foreign_notes():
            status.note(note)
        with overridden(self.target.settings.overrides):
            yield

    def notes(self) -> list[str]:
        """What the user asked for and does not get."""
        ignored = self.target.settings.inductor_only()
        return listed("ignored here (only the inductor back end reads them)", ignored) + self.foreign_notes()

    def foreign_notes(self) -> list[str]:
        """The part of `notes` that names the settings of the optional back ends."""
        return self._nexfort_notes() + self._onnx_notes()

    def _nexfort_notes(self) -> list[str]:
        return listed("no counterpart outside nexfort", self.target.settings.onediff.without_counterpart)

    def _onnx_notes(self) -> list[str]:
        ignored = self.target.settings.changed("provider", "optimize_unet")
        return listed("ignored here (only the onnxruntime back end reads them)", ignored)

    def graph_obstacle(self) -> str | None:
        """Why this back end cannot run inside a CUDA graph, or None."""
        return None


def listed(heading: str, names: Sequence[str]) -> list[str]:
    """A note that lists `names`, if there are any."""
    return [f"{heading}: {', '.join(names)}"] if names else []
