"""Where the pack and its scratch files are. Uses the standard library only."""

import os
import sys
from pathlib import Path

from ..compile.utils.user_folder import user_folder, without_tilde

PACK = Path(__file__).resolve().parents[1]
COMMAND = (sys.executable, str(PACK / "cli" / "__main__.py"))


class CommandError(Exception):
    """A command cannot go on. The message is shown without a traceback."""


def work_folder() -> Path:
    """Holds the virtual environment, the test host and the random models. Safe to delete."""
    in_clone = (PACK / "run.py").is_file() and not os.environ.get("QUICKSTEP_HOME")
    return (PACK / ".quickstep" if in_clone else user_folder()).resolve()


def is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy" / "model_patcher.py").is_file()


def typed_path(text: str) -> Path:
    """A path as people paste it: with spaces or quotes around it, or a tilde."""
    return without_tilde(text.strip().strip('"')).absolute()
