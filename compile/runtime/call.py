"""One call of a model, described so that a `Runner` can make it on any path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..comfyui.twin import Family


class Patches(NamedTuple):
    """Other nodes' code that must run inside the model."""

    names: Sequence[str]
    on_twin: Callable[[Any, Any], Any]
    """Takes the place of the call's own."""


@dataclass(frozen=True)
class Call:
    module: nn.Module
    family: Family
    patcher: Any
    dtype: torch.dtype
    device: torch.device
    working_bytes: float
    """The host's estimate of the call's activations."""
    inputs: Any
    """Tensors and plain values in nested containers: all that the unpatched model reads."""
    on_host: Callable[[Any], Any]
    """The host's forward over `inputs`, without patches. It has no side effects."""
    on_twin: Callable[[Any, Any], Any]
    """The same, on what the family's `rewrite` returned."""
    fall_back: Callable[[], Any]
    """The call just as ComfyUI would have made it."""
    patches: Patches | None = None
    graph_obstacle: str | None = None
    """Why the call must not be replayed. An empty reason is not worth telling the user."""
    task: str = ""
    """Calls that run different parts of the module each get a self-check."""
    rehearsal: Callable[[], Any] | None = None
    """Makes small inputs for the self-check, where running these twice would take long."""
    least_magnitude: float = 0.0
    """The self-check judges a result whose values are smaller as if they were this large."""
