"""The card and the versions that a report was measured with."""

import platform
from importlib import metadata
from typing import Any

import comfy.model_management as management
import comfyui_version
import torch

from ..compile.utils.version import own_version


def describe_machine(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    other = "CPU" if device.type == "cpu" else None
    return {
        "device": card.name if card else other or management.get_torch_device_name(device),
        "gpu_bytes": card.total_memory if card else None,
        "system": platform.system(),
        "comfyui": comfyui_version.__version__,
        "quickstep": own_version(),
        "torch": str(torch.__version__),
        "triton": installed("triton", "triton-windows", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
        "python": platform.python_version(),
    }


def installed(*names: str) -> str | None:
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)
