"""The oldest ComfyUI and PyTorch that Quickstep speeds up."""

from ...utils.version import release_of

_OLDEST_COMFYUI = (0, 30)
_OLDEST_TORCH = (2, 8)
_NEXFORT_TORCH = (2, 4)


def why_too_old(backend: str) -> str | None:
    """What the user has to update before a node with this `backend` can speed anything up."""
    import comfyui_version
    import torch

    suits_nexfort = backend == "nexfort" and release_of(torch.__version__) == _NEXFORT_TORCH
    of_torch = None if suits_nexfort else _advice("PyTorch", torch.__version__, _OLDEST_TORCH)
    return " · ".join(filter(None, (why_host_is_too_old(comfyui_version.__version__), of_torch))) or None


def why_host_is_too_old(version: str) -> str | None:
    return _advice("ComfyUI", version, _OLDEST_COMFYUI)


def _advice(name: str, version: str, oldest: tuple[int, int]) -> str | None:
    is_too_old = release_of(version) < oldest
    return f"{name} {version} is too old; update to {oldest[0]}.{oldest[1]} or later" if is_too_old else None
