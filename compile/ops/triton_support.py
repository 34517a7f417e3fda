"""Whether Triton can run here, and what to tell the user when it cannot."""

import importlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from ..core.outcome import BackendError
from ..core.status import summary
from .preload import preload


def interpreting() -> bool:
    """Whether Triton runs kernels in Python on the CPU, as the tests do without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def require_triton() -> None:
    preload(inductor=False).join()
    package = "triton-windows" if sys.platform == "win32" else "triton"
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({summary(error)})"
        raise BackendError(f"Triton {state}; for more speed install {package} into ComfyUI's Python") from error
    if tuple(int(part) for part in version.split(".")[:2]) < (3, 3):
        raise BackendError(f"Triton {version} is too old; for more speed update PyTorch and {package}")


def explain_build_failure(error: Exception) -> str:
    compilers = (os.environ["CC"],) if "CC" in os.environ else ("gcc", "clang", "cl")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev, or add include and libs to the portable Python"
    if sys.platform != "win32" and not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc or clang, or set CC to one"
    if torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability() < (7, 5):
        return "Triton does not support this card; nothing to do"
    return f"the kernels did not build ({summary(error)}); reinstall the Triton that matches your PyTorch"
