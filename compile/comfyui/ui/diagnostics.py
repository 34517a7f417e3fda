"""The checks of `doctor` that a running server can make too. Each returns what it found, or raises with the remedy."""

import importlib
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ...status.status import summary
from ...utils.outcome import BackendError
from ..compat.versions import why_host_is_too_old


def answer(check: Callable[[], str]) -> str:
    try:
        return f"yes  {check()}"
    except ModuleNotFoundError as error:
        remedy = "run this with ComfyUI's Python, or: pip install" if error.name == "torch" else "pip install"
        return f"no   needs {error.name}; {remedy} {error.name}"
    except Exception as error:
        is_ours = type(error).__name__ in ("BackendError", "CommandError")
        return f"no   {error if is_ours else summary(error)}"


def host_version(comfy: Path) -> str:
    version = str(runpy.run_path(str(comfy.parent / "comfyui_version.py"))["__version__"])
    if advice := why_host_is_too_old(version):
        raise BackendError(advice)
    return version


def pytorch() -> str:
    return str(importlib.import_module("torch").__version__)


def gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        built_for_one = torch.version.cuda or torch.version.hip
        remedy = "check the card and its driver" if built_for_one else "install a CUDA or ROCm build of PyTorch"
        raise BackendError(f"PyTorch sees no NVIDIA or AMD GPU; {remedy}")
    return torch.cuda.get_device_name()


def nvrtc() -> str:
    """The fuser's compiler."""
    from ...backends.fuser import require_fuser
    from ...backends.fuser.nvrtc import version

    gpu()
    require_fuser()
    return "version {}.{}, which builds a transformer's fused kernels".format(*version())


def inductor() -> str:
    import torch

    from ...backends.inductor.platform import require_inductor
    from ...ops.triton_support import require_triton

    require_inductor()
    if torch.cuda.is_available():
        require_triton()
        return "with Triton"
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = shutil.which(os.environ.get("CXX", usual))
    if compiler is None:
        raise BackendError(f"on a CPU it needs a C++ compiler; install {usual}, or set CXX to one")
    return f"with {compiler}"
