"""Back ends, and the order in which they are tried."""

import torch

from ..config.settings import Settings
from ..ops.fused import FusedBackend
from ..ops.triton_support import interpreting
from .base import Backend, BackendError, Target
from .inductor import InductorBackend
from .nexfort import NexfortBackend
from .onnx import OnnxRuntimeBackend

__all__ = ["Backend", "BackendError", "FusedBackend", "NexfortBackend", "Target", "ladder"]

_OPTIONAL: tuple[type[Backend], ...] = (NexfortBackend, OnnxRuntimeBackend)


def ladder(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """The back end that was asked for, then those to fall back on."""
    rungs = [backend for backend in _OPTIONAL if backend.name == settings.backend]
    if settings.wants_inductor:
        rungs.append(InductorBackend)
    if device.type == "cuda" or interpreting():
        rungs.append(FusedBackend)
    return [*rungs, Backend]
