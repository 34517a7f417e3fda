"""Back ends, and the order in which they are tried."""

import torch

from ..settings import Settings
from .base import Backend, BackendError, Target
from .fused import FusedBackend
from .inductor import InductorBackend
from .triton_support import interpreting

__all__ = ["Backend", "BackendError", "Target", "ladder"]


def ladder(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """The back end that was asked for, then those to fall back on."""
    rungs: list[type[Backend]] = [InductorBackend] if settings.wants_inductor else []
    if device.type == "cuda" or interpreting():
        rungs.append(FusedBackend)
    return [*rungs, Backend]
