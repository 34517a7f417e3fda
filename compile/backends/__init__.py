"""Compilers, and the order in which they are tried."""

import torch

from ..config.settings import Settings
from ..ops.triton_support import interpreting
from .base import Backend, Fused
from .inductor import Inductor, Traced
from .nexfort import Nexfort
from .onnx import OnnxRuntime

__all__ = ["Backend", "Fused", "Inductor", "Nexfort", "backend_chain", "block_backend_chain"]

_OPTIONAL: tuple[type[Backend], ...] = (Nexfort, OnnxRuntime)


def backend_chain(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """The one that was asked for, then those to fall back on."""
    rungs = [compiler for compiler in _OPTIONAL if compiler.route.name == settings.backend]
    if settings.wants_inductor:
        rungs.append(Inductor)
    if device.type == "cuda" or interpreting():
        rungs.append(Fused)
    return [*rungs, Backend]


def block_backend_chain(device: torch.device) -> list[type[Backend]]:
    """For a transformer's blocks. On a CPU tracing alone gains nothing."""
    return [Inductor, Traced] if device.type == "cuda" else [Inductor]
