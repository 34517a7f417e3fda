"""What a back end is made for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..cache.store import Cache
from .settings import Settings


@dataclass(frozen=True)
class Target:
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    cache: Cache
    poll_cancel: Callable[[], None]
    """Raises if the user has cancelled, and not an `Exception`. Called between the units of a build."""
    before_build: Callable[[], None] = lambda: None
    """Is called when a compiler starts to build in the middle of a step."""
