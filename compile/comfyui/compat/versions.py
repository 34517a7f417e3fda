"""The oldest ComfyUI and PyTorch that Quickstep speeds up."""

import re

import comfyui_version
import torch

_OLDEST_COMFYUI = (0, 30)
_OLDEST_TORCH = (2, 8)
_NEXFORT_TORCH = (2, 4)


def why_too_old(backend: str) -> str | None:
    """What the user has to update before a node with this `backend` can speed anything up."""
    outdated = {}
    if _release(comfyui_version.__version__) < _OLDEST_COMFYUI:
        outdated[f"ComfyUI {comfyui_version.__version__}"] = _OLDEST_COMFYUI
    torch_release = _release(torch.__version__)
    suits_nexfort = backend == "nexfort" and torch_release == _NEXFORT_TORCH
    if torch_release < _OLDEST_TORCH and not suits_nexfort:
        outdated[f"PyTorch {torch.__version__}"] = _OLDEST_TORCH
    steps = [f"{found} is too old; update to {major}.{minor} or later" for found, (major, minor) in outdated.items()]
    return " · ".join(steps) or None


def _release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
