"""Where Quickstep keeps things when it runs outside ComfyUI and outside a clone."""

import os
import sys
from pathlib import Path


def user_folder() -> Path:
    if chosen := os.environ.get("QUICKSTEP_HOME"):
        return Path(chosen).expanduser()
    caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(caches or Path.home() / ".cache", "quickstep")
