"""What a node can say of a model that it has not yet run. It builds nothing, and waits for no import."""

import importlib.util

import torch
from torch import nn

from ...backends import can_fuse
from ...config.settings import Settings
from ...ops.triton_support import why_triton_is_evidently_missing
from ...status.status import Forecast
from ..host import has_run

_OPTIONAL = ("nexfort", "onnxruntime")


def forecast(
    settings: Settings, device: torch.device, module: nn.Module, by_blocks: bool = False, has_back_ends: bool = True
) -> Forecast:
    """For a `module` that has a fast path."""
    if device.type not in ("cuda", "cpu"):
        return Forecast(False, f"there is no speed-up on {device.type} devices")
    notes, builds = [], (by_blocks and not can_fuse(device)) or (has_back_ends and settings.wants_inductor)
    if settings.backend in _OPTIONAL and has_back_ends and not by_blocks:
        if importlib.util.find_spec(settings.backend):
            builds = True
        else:
            notes.append(f"{settings.backend} is not installed, so auto runs")
    elif builds and device.type == "cuda" and (reason := why_triton_is_evidently_missing()):
        notes.append(reason)
    if device.type == "cpu" and not builds:
        notes.append("most of the gain needs a GPU")
    if has_run(module, device, settings):
        wait = "Ready, though a new size may need a build" if builds else "Ready"
    else:
        wait = (
            "A build comes first, which is quicker if it is cached" if builds else "No long build, only a short check"
        )
    return Forecast(True, " · ".join([wait, *notes]))
