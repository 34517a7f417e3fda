"""Where Quickstep keeps things when it runs outside ComfyUI and outside a clone."""

import os
import sys
from pathlib import Path


def user_folder() -> Path:
    if chosen := os.environ.get("QUICKSTEP_HOME"):
        return without_tilde(chosen)
    caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(caches or Path.home() / ".cache", "quickstep")


def without_tilde(path: str | os.PathLike[str]) -> Path:
    """As in a shell, the tilde of an unknown user stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
