"""What the host gives a back end, and the modes in which none may run."""

from pathlib import Path

import comfy.model_management as management
import folder_paths
import torch

from ..compilers import Target
from ..config.settings import Settings
from ..core.cache import Cache
from ..core.outcome import Obstacle

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Cancelled(BaseException):
    """Carries the host's interrupt past our handlers. In older hosts it is an ordinary `Exception`."""


def _poll_cancel() -> None:
    try:
        management.throw_exception_if_processing_interrupted()
    except management.InterruptProcessingException as interrupt:
        raise Cancelled from interrupt


def host_target(settings: Settings, dtype: torch.dtype, device: torch.device) -> Target:
    cache = Cache(Path(folder_paths.get_system_user_directory("quickstep")))
    return Target(settings, dtype, device, cache, _poll_cancel)


def refuse_unusual_modes(dtype: torch.dtype, device: torch.device) -> None:
    if device.type not in ("cuda", "cpu"):
        raise Obstacle(f"there is no speed-up for {device.type} devices")
    if torch.is_grad_enabled() or torch.is_autocast_enabled(device.type):
        raise Obstacle("gradients or autocast are on, as in training")
    if dtype not in _DTYPES:
        raise Obstacle(f"there is no speed-up for {dtype}")
