"""Compilers, and the order in which they are tried."""

import torch

from ..config.settings import Settings
from ..ops.triton_support import interpreting
from .base import Backend, Fused
from .fuser import Fuser
from .inductor import Inductor
from .nexfort import Nexfort
from .onnx import OnnxRuntime

__all__ = ["Backend", "Fused", "Inductor", "Nexfort", "backend_chain", "block_backend_chain", "can_fuse"]

_OPTIONAL: tuple[type[Backend], ...] = (Nexfort, OnnxRuntime)


def backend_chain(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """The one that was asked for, then those to fall back on."""
    chain = [each for each in _OPTIONAL if each.route.name == settings.backend]
    if settings.wants_inductor:
        chain.append(Inductor)
    if device.type == "cuda" or interpreting():
        chain.append(Fused)
    return [*chain, Backend]


def block_backend_chain(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """For a transformer's blocks."""
    if not can_fuse(device):
        return [Inductor]
    return [Inductor, Fuser] if settings.wants_inductor else [Fuser, Inductor]


def can_fuse(device: torch.device) -> bool:
    """Whether the device is one for the fuser. ROCm's devices are called "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None
